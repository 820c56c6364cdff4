"""The supervisor of one host of a pod. It carries out what the pod's protocol asks for."""

from __future__ import annotations

import dataclasses
import time
from typing import Callable

from ...base.messages import ErrorKind, Failure
from ...base.output import log
from ...errors import RobustTPUError
from ...model_dir.attempts import Attempt, Outcome
from .. import attempt_records, outcomes
from ..cloud import CloudTpu
from ..outcomes import Ending
from ..policy import Decision
from ..settings import RunSettings
from ..signals import FROM_A_KEYBOARD, Interrupted
from ..supervisor import Ran, Supervisor
from . import actions
from .culprit import Verdict
from .driver import PodPeers


class PodSupervisor(Supervisor):
    def __init__(self, settings: RunSettings, tpu: CloudTpu | None = None) -> None:
        self._pod = PodPeers(settings)
        super().__init__(settings, tpu, self._pod)
        self._unlogged: Ran | None = None  # This host's attempt, while it awaits the pod's verdict.
        self._has_said_why = False

    def _loop(self) -> Ending:
        log.info("This is host %d of %d, by %s.", *self._settings.host)
        try:
            verdict = self._arrive() or self._pod.live(self._perform)
        except Interrupted:
            return self._stop()
        ending = self._ending(verdict)
        if ending.outcome != Outcome.FINISHED and not self._has_said_why:
            log.error("Giving up: %s.", "; ".join(filter(None, [ending.cause, verdict.reason])))
        return ending

    def _arrive(self) -> Verdict | None:
        with self._signals.interrupting():
            verdict = self._pod.arrive()
            if verdict is None:
                self._folder.open()
            return verdict

    def _stop(self) -> Ending:
        """A scheduler's signal takes this host away. One from a keyboard stops the entire pod."""
        ran, ending = self._unlogged, outcomes.of_signal(self._signals.received[0])
        if ran is not None:
            ending = ran.ending if ran.ending.outcome == Outcome.INTERRUPTED else ending
            self._conclude(ran.state, ran.record(ending), Decision(False))
        if ending.cause in FROM_A_KEYBOARD:
            what = f"was stopped: {ending.cause}"
            self._pod.give_up(Verdict(ending.outcome, ending.exit_code, self._settings.host.number, what))
            self._pod.update_status(final=True)
        return ending

    def _perform(self, action: actions.Action) -> Verdict | None:
        if self._signals.received:
            raise Interrupted
        if isinstance(action, actions.Run):
            self._folder.refresh()
            self._unlogged = self._run_command()
        elif isinstance(action, actions.Conclude):
            self._log(action.verdict)
        else:
            with self._signals.interrupting():
                return self._perform_between_attempts(action)
        return None

    def _perform_between_attempts(self, action: actions.Action) -> Verdict | None:
        if isinstance(action, actions.Decide):
            return self._decide_for_all(action.verdict)
        if isinstance(action, actions.BackOff):
            time.sleep(action.seconds)
        elif isinstance(action, actions.BringBack):
            self._for_all(self._recreate_tpu)
        elif isinstance(action, actions.BeforeRestart):
            self._before_restart.run(self._journal.own[-1])
        elif isinstance(action, actions.Prepare):
            self._for_all(self._make_ready)
        else:
            self._pod.wait()
        return None

    def _for_all(self, duty: Callable[[], None]) -> None:
        try:
            duty()
        except RobustTPUError as error:
            self._pod.give_up(Verdict(outcomes.outcome_of(error.exit_code), error.exit_code, None, str(error)))
            raise

    def _log(self, verdict: Verdict) -> None:
        self._folder.refresh()
        attempt = self._record(verdict)
        ran, self._unlogged = self._unlogged, None
        if ran is not None:
            self._conclude(ran.state, attempt, Decision(verdict.restart, verdict.delay, verdict.reason))
            self._has_said_why = bool(verdict.reason)
        elif self._pod.status.open_attempt is not None:
            log.warning("This host's last supervisor was lost during an attempt. Taking its place.")
            self._folder.log_lost(dataclasses.replace(attempt, final=not verdict.restart))

    def _decide_for_all(self, verdict: Verdict) -> Verdict:
        self._folder.refresh()
        before = self._ending(verdict)
        ending = self._reconsider(before, self._own_record)
        if ending.cause != before.cause:  # The step, a checkpoint or the TPU's state explains it.
            verdict = dataclasses.replace(verdict, host=None, what=ending.cause)
        kind = ending.failure.kind if ending.failure else None
        verdict = dataclasses.replace(
            verdict, outcome=ending.outcome, error_kind=kind, exit_code=ending.exit_code, rollback=ending.rollback
        )
        history = [one for one in self._journal.past.attempts if one.run == self._pod.status.run]
        decision = self._decide([_with_culprits_steps(one) for one in [*history, self._record(verdict)]])
        return dataclasses.replace(verdict, **decision._asdict())

    def _record(self, verdict: Verdict) -> Attempt:
        steps = None if verdict.first_step is None or verdict.step is None else (verdict.first_step, verdict.step)
        return dataclasses.replace(self._own_record(self._ending(verdict)), culprit=verdict.host, culprit_steps=steps)

    def _own_record(self, ending: Ending) -> Attempt:
        if self._unlogged is not None:
            return self._unlogged.record(ending)
        return attempt_records.inherited(self._pod.status, ending)

    def _ending(self, verdict: Verdict) -> Ending:
        kind = ErrorKind.known(verdict.error_kind)
        failure = Failure(verdict.what, kind, verdict.error_place, source=verdict.error_source) if kind else None
        ending = Ending(verdict.outcome, verdict.cause(self._settings.host.number), verdict.exit_code, failure)
        return ending._replace(is_early=verdict.is_early, suspicion=verdict.suspicion, rollback=verdict.rollback)


def _with_culprits_steps(attempt: Attempt) -> Attempt:
    """By these, a deterministic error is known."""
    if attempt.culprit_steps is None:
        return attempt
    first, last = attempt.culprit_steps
    return dataclasses.replace(attempt, first_step=first, last_step=last, steps_made=last - first)
