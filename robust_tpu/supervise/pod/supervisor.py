"""The restart loop of one host of a pod. The leader alone repairs, recreates and decides."""

from __future__ import annotations

import dataclasses
import time
from typing import Callable

from ...base.heartbeat import Heartbeat
from ...base.output import log
from ...errors import RobustTPUError
from ...model_dir.attempts import Attempt
from .. import policy
from ..cloud import CloudTpu
from ..endings import Ending, interrupted_by
from ..policy import Decision
from ..settings import RunSettings
from ..signals import Interrupted
from ..supervisor import GaveUp, Supervisor
from .culprit import FROM_A_KEYBOARD, Verdict
from .member import OUT_OF_REACH, Member


class PodSupervisor(Supervisor):
    def __init__(self, settings: RunSettings, tpu: CloudTpu | None = None) -> None:
        patience = min(settings.recovery_timeout, settings.options.startup_timeout)
        self._pod = Member(settings.model_dir, settings.host, patience)
        super().__init__(settings, tpu, self._pod)
        self._joint: list[Attempt] = []  # With the culprit's steps, by which a deterministic error is known.

    def _begin(self) -> None:
        log.info("This is host %d of %d, by %s.", *self._settings.host)
        self._open_model_dir(self._pod.join)
        if self._pod.is_new:
            log.warning("Joining the pod, whose attempt has ended without this host.")
            verdict = self._pod.settle(lambda verdict: dataclasses.replace(verdict, restart=True)) or OUT_OF_REACH
            if verdict.restart:
                self._recover()
            else:
                self._accept(verdict)
        self._gather()

    def _conclude(self, ending: Ending, record: Callable[[Ending], Attempt]) -> tuple[Attempt, Decision]:
        if ending.outcome == policy.INTERRUPTED:
            if ending.cause in FROM_A_KEYBOARD:
                what = f"was stopped: {ending.cause}"
                self._pod.give_up(Verdict(ending.outcome, ending.exit_code, self._settings.host.number, what))
            return record(ending), Decision(False)
        try:
            with self._signals.interrupting():
                verdict = self._pod.settle(lambda verdict: self._decide_for_all(verdict, record))
        except Interrupted:  # The attempt is still logged.
            return self._conclude(interrupted_by(self._signals.received[0]), record)
        if verdict is None:
            log.warning("How the other hosts ended is unknown, as --model-dir is unreachable.")
            return record(ending), Decision(False, reason="the pod is unreachable" if ending.exit_code else "")
        self._try("read the model folder", self._folder.refresh)
        attempt = dataclasses.replace(record(self._ending(verdict)), culprit=verdict.host)
        self._joint.append(_with_steps_of(verdict, attempt))
        return attempt, Decision(verdict.restart, verdict.delay, verdict.reason)

    def _decide_for_all(self, verdict: Verdict, record: Callable[[Ending], Attempt]) -> Verdict:
        self._try("read the model folder", self._folder.refresh)
        before = self._ending(verdict)
        ending = self._reconsider(before)
        if ending.cause != before.cause:  # The TPU's state explains it.
            verdict = dataclasses.replace(verdict, host=None, what=ending.cause)
        decision = self._decide([*self._joint, _with_steps_of(verdict, record(ending))])
        kind = ending.failure.kind if ending.failure else None
        return dataclasses.replace(verdict, outcome=ending.outcome, error_kind=kind, **decision._asdict())

    def _ending(self, verdict: Verdict) -> Ending:
        failure = Heartbeat(0, kind=verdict.error_kind, place=verdict.error_place) if verdict.error_kind else None
        return Ending(verdict.outcome, verdict.cause(self._settings.host.number), verdict.exit_code, failure)

    def _prepare_restart(self, attempt: Attempt, delay: float) -> None:
        time.sleep(delay)
        self._recover()
        self._before_restart(attempt)
        self._gather()

    def _recover(self) -> None:
        if not self._pod.recover(self._recreate_tpu):
            self._accept(OUT_OF_REACH)

    def _gather(self) -> None:
        for verdict in iter(lambda: self._pod.gather(self._make_ready), None):
            self._accept(verdict)
        self._try("read the model folder", self._folder.refresh)

    def _accept(self, verdict: Verdict) -> None:
        """The pod is over. That is not success for a host whose command has not run."""
        if verdict.outcome != policy.FINISHED:
            raise GaveUp(self._ending(verdict))
        self._pod.start_anew()

    def _wait_for_tpu(self) -> None:
        try:
            super()._wait_for_tpu()
        except RobustTPUError as error:
            self._pod.give_up(Verdict(policy.outcome_of(error.exit_code), error.exit_code, None, str(error)))
            raise


def _with_steps_of(verdict: Verdict, attempt: Attempt) -> Attempt:
    made = None if verdict.step is None or verdict.first_step is None else verdict.step - verdict.first_step
    return dataclasses.replace(attempt, last_step=verdict.step, steps_made=made)
