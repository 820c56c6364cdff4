"""The supervisor of one host of a pod. It carries out the actions that the pod's protocol asks for."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from typing import Iterator

from ...base.messages import ErrorKind, Failure
from ...base.output import log
from ...errors import RobustTPUError
from ...model_dir.attempts import Attempt, Outcome
from .. import attempt_records, outcomes
from ..cloud.tpu import CloudTpu
from ..outcomes import Ending
from ..policy import Decision
from ..settings import RunSettings
from ..signals import FROM_A_KEYBOARD, Interrupted
from ..supervisor import EndedAttempt, Supervisor
from . import operations
from .driver import PodPeers
from .pod_status import Verdict


class PodSupervisor(Supervisor):
    """Replaces the restart loop of a single host with the pod's protocol."""

    def __init__(self, settings: RunSettings, tpu: CloudTpu | None = None) -> None:
        self._pod = PodPeers(settings)
        super().__init__(settings, tpu, self._pod)
        self._unlogged: EndedAttempt | None = None  # This host's attempt, while it awaits the pod's verdict.
        self._has_logged_giving_up = False

    def _loop(self) -> Ending:
        log.info("This is host %d of %d, by %s.", *self._settings.host)
        try:
            verdict = self._join_pod()
            if verdict is None:
                verdict = self._pod.take_part(self._perform)
        except Interrupted:
            return self._leave_after_signal()
        ending = self._ending_of(verdict)
        if ending.outcome != Outcome.FINISHED and not self._has_logged_giving_up:
            reasons = [text for text in (ending.cause, verdict.reason) if text]
            log.error("Giving up: %s.", "; ".join(reasons))
        return ending

    def _join_pod(self) -> Verdict | None:
        """Returns a verdict if this supervisor must exit instead."""
        with self._signals.interrupting():
            verdict = self._pod.arrive()
            if verdict is None:
                self._folder.open()
            return verdict

    def _leave_after_signal(self) -> Ending:
        """A scheduler's signal takes only this host away. A signal from a keyboard stops the entire pod."""
        ending = outcomes.of_signal(self._signals.received[0])
        ran = self._unlogged
        if ran is not None:
            if ran.ending.outcome == Outcome.INTERRUPTED:
                ending = ran.ending
            self._log_and_announce(ran.state, ran.record(ending), Decision(restart=False))
        if ending.cause in FROM_A_KEYBOARD:
            what = f"was stopped: {ending.cause}"
            self._pod.give_up(Verdict(ending.outcome, ending.exit_code, self._settings.host.number, what))
            self._pod.update_status(final=True)
        return ending

    def _perform(self, action: operations.Action) -> Verdict | None:
        if self._signals.received:
            raise Interrupted
        if isinstance(action, operations.Run):
            self._folder.refresh()
            self._unlogged = self._run_attempt()
        elif isinstance(action, operations.LogAttempt):
            self._log_round(action.verdict)
        else:
            with self._signals.interrupting():
                return self._perform_interruptible(action)
        return None

    def _perform_interruptible(self, action: operations.Action) -> Verdict | None:
        if isinstance(action, operations.Decide):
            return self._decide_for_pod(action.verdict)
        if isinstance(action, operations.BackOff):
            time.sleep(action.seconds)
        elif isinstance(action, operations.RecreateTpu):
            with self._ending_pod_on_error():
                self._recreate_tpu()
        elif isinstance(action, operations.RunBeforeRestart):
            self._before_restart.run(self._journal.own[-1])
        elif isinstance(action, operations.PrepareRound):
            with self._ending_pod_on_error():
                self._await_tpu_and_repair()
        else:
            self._pod.wait()
        return None

    @contextlib.contextmanager
    def _ending_pod_on_error(self) -> Iterator[None]:
        """For work that the leader does on behalf of all hosts."""
        try:
            yield
        except RobustTPUError as error:
            self._pod.give_up(Verdict(outcomes.outcome_of(error.exit_code), error.exit_code, what=str(error)))
            raise

    def _log_round(self, verdict: Verdict) -> None:
        """Log this host's attempt in the round, whether this supervisor or a lost one has made it."""
        self._folder.refresh()
        attempt = self._record_with_culprit(verdict)
        ran = self._unlogged
        self._unlogged = None
        if ran is not None:
            self._log_and_announce(ran.state, attempt, Decision(verdict.restart, verdict.delay, verdict.reason))
            self._has_logged_giving_up = bool(verdict.reason)
        elif self._pod.status.open_attempt is not None:
            log.warning("This host's last supervisor was lost during an attempt. Taking its place.")
            self._folder.log_lost(dataclasses.replace(attempt, final=not verdict.restart))

    def _decide_for_pod(self, verdict: Verdict) -> Verdict:
        """Apply the restart policy of a single host to the pod's verdict."""
        self._folder.refresh()
        verdict = self._reconsider_verdict(verdict)
        history = [attempt for attempt in self._journal.past.attempts if attempt.run == self._pod.status.run]
        history.append(self._record_with_culprit(verdict))
        decision = self._decide([_with_culprits_steps(attempt) for attempt in history])
        return dataclasses.replace(verdict, **decision._asdict())

    def _reconsider_verdict(self, verdict: Verdict) -> Verdict:
        """The step, a checkpoint or the TPU's state may explain the round's end better than the culprit does."""
        original = self._ending_of(verdict)
        ending = self._repair_and_reclassify(original, self._own_record)
        if ending.cause != original.cause:
            verdict = dataclasses.replace(verdict, host=None, what=ending.cause)
        error_kind = ending.failure.kind if ending.failure else None
        return dataclasses.replace(
            verdict, outcome=ending.outcome, error_kind=error_kind, exit_code=ending.exit_code, rollback=ending.rollback
        )

    def _record_with_culprit(self, verdict: Verdict) -> Attempt:
        culprit_steps = None
        if verdict.first_step is not None and verdict.step is not None:
            culprit_steps = (verdict.first_step, verdict.step)
        attempt = self._own_record(self._ending_of(verdict))
        return dataclasses.replace(attempt, culprit=verdict.host, culprit_steps=culprit_steps)

    def _own_record(self, ending: Ending) -> Attempt:
        if self._unlogged is not None:
            return self._unlogged.record(ending)
        return attempt_records.inherited(self._pod.status, ending)

    def _ending_of(self, verdict: Verdict) -> Ending:
        """The pod's verdict, as this host reports it."""
        failure = None
        error_kind = ErrorKind.known(verdict.error_kind)
        if error_kind:
            failure = Failure(verdict.what, error_kind, verdict.error_place, source=verdict.error_source)
        return Ending(
            outcome=verdict.outcome,
            cause=verdict.cause(self._settings.host.number),
            exit_code=verdict.exit_code,
            failure=failure,
            is_early=verdict.is_early,
            suspicion=verdict.suspicion,
            rollback=verdict.rollback,
        )


def _with_culprits_steps(attempt: Attempt) -> Attempt:
    """The policy recognizes a deterministic error by its steps, so it must see the culprit's, not the leader's."""
    if attempt.culprit_steps is None:
        return attempt
    first, last = attempt.culprit_steps
    return dataclasses.replace(attempt, first_step=first, last_step=last, steps_made=last - first)
