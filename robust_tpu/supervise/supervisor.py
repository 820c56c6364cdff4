"""The restart loop."""

from __future__ import annotations

import dataclasses
import random
import time
from typing import Callable, NamedTuple, Sequence

from ..base import failures
from ..base.messages import ErrorKind, Failure
from ..base.output import WarnOnce, log
from ..child.link import output_pipe
from ..errors import EXIT_BAD_DATA, RobustTPUError
from ..model_dir import attempts, set_aside
from ..model_dir.attempts import Attempt, Outcome
from ..units import format_seconds
from . import advice, attempt_records, hooks, outcomes, policy, remarks, rollback
from .account import Account
from .attempt import AttemptRunner
from .cloud.tpu import CloudTpu
from .job_folder import JobFolder
from .outcomes import Ending, GaveUp
from .peers import NoPeers, Peers
from .policy import Decision
from .settings import RunSettings
from .signals import Interrupted, Signals
from .state import AttemptState, Start

_ADVICE_SECONDS = 2.0  # During an attempt, the time between two searches for advice.

# Makes the record of the attempt that has just ended, with the given ending and the folder's checkpoints as of now.
MakeRecord = Callable[[Ending], Attempt]


class EndedAttempt(NamedTuple):
    """An attempt that has ended, and has yet to be logged."""

    state: AttemptState
    ending: Ending
    record: MakeRecord


class Supervisor:
    """Runs a command until it finishes, or until restarting it is of no use. Use it on the main thread.

    `PodSupervisor` replaces `_loop`, and calls the other methods in the order that the pod agrees on.
    """

    def __init__(self, settings: RunSettings, tpu: CloudTpu | None = None, peers: Peers | None = None) -> None:
        self._settings = settings
        self._tpu = tpu
        self._peers = peers or NoPeers(settings.model_dir)
        self._signals = Signals()
        self._notifier = hooks.Notifier(settings)
        self._before_restart = hooks.BeforeRestart(settings, self._signals)
        self._folder = JobFolder(settings, self._signals)
        self._journal = self._folder.journal
        self._warn_once = WarnOnce()
        self._is_evaluator = False
        self._earlier_attempts: list[Attempt] = []  # The attempts before the current one.
        self._stalls_reported = 0  # How many of the stalls that the current attempt has survived.
        self._advised_at = 0.0
        self._last_attempt_ended_at = time.monotonic()

    def run(self) -> Ending:
        ending = Ending(Outcome.FAILED, "the supervisor failed", 1)
        with self._signals:
            try:
                ending = self._loop()
            except Interrupted:
                ending = outcomes.of_signal(self._signals.received[0])
            except GaveUp as gave_up:
                ending = gave_up.ending
                log.error("Giving up: %s.", ending.cause)
            except RobustTPUError as error:
                ending = Ending(outcomes.outcome_of(error.exit_code), failures.summary_line(error), error.exit_code)
                raise
            finally:
                self._finish_run(ending)
        return ending

    def _loop(self) -> Ending:
        with self._signals.interrupting():
            self._folder.open()
            self._repair_checkpoints()
            self._wait_for_tpu()
        while True:
            ran = self._run_attempt()
            ending = self._repair_and_reclassify(ran.ending, ran.record)
            attempt = ran.record(ending)
            decision = self._decide(self._history_with(attempt))
            self._log_and_announce(ran.state, attempt, decision)
            if not decision.restart:
                return Ending(attempt.outcome, attempt.cause, attempt.exit_code)
            with self._signals.interrupting():
                if self._signals.received:  # The signal came while the attempt was ending for another reason.
                    raise Interrupted
                self._prepare_restart(attempt, decision.delay)

    # Running an attempt.

    def _run_attempt(self) -> EndedAttempt:
        """Run one attempt, and save a stall report if it needs one."""
        old_reports = self._folder.report_names()
        self._stalls_reported = 0
        self._earlier_attempts = self._journal.all_attempts(as_evaluator=False)
        state = AttemptState(self._settings, self._start_of_attempt())
        runner = AttemptRunner(state, self._settings, self._folder.files, self._peers, self._signals)
        ending = runner.run(self._tpu, self._inform_user)
        self._last_attempt_ended_at = time.monotonic()
        self._folder.refresh()
        runner.apply_last_changes()
        self._inform_user(state, runner.seconds, ending)
        if self._is_evaluator and state.steps.last is None:  # An evaluator may fail before its first wait shows it.
            state.is_evaluator = True
        self._is_evaluator = state.is_evaluator
        new_reports = self._folder.report_names() - old_reports
        if attempt_records.needs_stall_report(ending, watchdog_has_reported=bool(new_reports)):
            self._folder.save_report(attempt_records.stall_report(state, ending, runner.seconds))

        def make_record(ending: Ending) -> Attempt:
            runner.apply_last_changes()
            return attempt_records.attempt(state, self._settings, ending, runner.seconds, self._folder.files.newest)

        return EndedAttempt(state, ending, make_record)

    def _start_of_attempt(self) -> Start:
        return Start(
            run=self._peers.status.run,
            number=len(self._journal.own) + 1,
            past=self._journal.past,
            checkpoints=self._folder.files.newest,
            started_at=time.time(),
            waited_seconds=time.monotonic() - self._last_attempt_ended_at,
            round=self._peers.status.round,
            own_pipe=output_pipe(),
        )

    def _inform_user(self, state: AttemptState, now: float, ending: Ending | None = None) -> None:
        """Log any new remarks, advice and survived stalls. `ending` is given once the attempt has ended."""
        for remark in remarks.during(state, self._settings, now):
            self._warn_once(remark.text, remark.key, remark.level)
        is_advice_due = time.monotonic() - self._advised_at > _ADVICE_SECONDS
        if is_advice_due and ending is None and not state.is_evaluator:
            self._advised_at = time.monotonic()
            current = attempt_records.so_far(state, self._settings, now)
            self._log_advice(Account([*self._earlier_attempts, current], is_live=True))
        survived = attempt_records.survived_stalls(state, ending)
        for stall in survived[self._stalls_reported :]:
            log.warning("The script caught a stall (%s), and went on.", stall.summary)
            self._notifier.send_survived(self._peers.status.run, state.start.number, stall)
        self._stalls_reported = len(survived)

    def _log_advice(self, account: Account) -> None:
        for item in advice.advise(account):
            self._warn_once(f"{item.text} [{item.code}]", key=item.code)

    # Deciding what follows an attempt.

    def _history_with(self, attempt: Attempt) -> list[Attempt]:
        return [*self._journal.past.attempts, attempt]

    def _repair_and_reclassify(self, ending: Ending, make_record: MakeRecord) -> Ending:
        """Repair or roll back the checkpoints if need be, and return the ending in the light of all that is known.

        The step may show that the job has not finished, and the checkpoints or the TPU may explain a failure.
        """
        until_step = self._settings.until_step
        if ending.outcome == Outcome.FINISHED and until_step is not None:
            history = self._history_with(make_record(ending))
            ending = outcomes.of_shortfall(history, until_step) or ending
        if ending.outcome in (Outcome.FINISHED, Outcome.INTERRUPTED):
            return ending
        has_repaired = self._repair_checkpoints()
        if ending.outcome in (Outcome.BAD_DATA, Outcome.FAILED):
            ending = self._recover_from_bad_checkpoint(ending, make_record, has_repaired)
        if self._tpu is not None and ending.outcome in (Outcome.FAILED, Outcome.STALLED):
            with self._signals.interrupting():
                tpu_loss = self._tpu.why_unavailable()
            if tpu_loss:
                return Ending(Outcome.PREEMPTED, tpu_loss, ending.exit_code)
        return ending

    def _recover_from_bad_checkpoint(self, ending: Ending, make_record: MakeRecord, has_repaired: bool) -> Ending:
        """Carry out any rollback. After a repair or a rollback the error counts as transient, as it may not recur."""
        is_nan = rollback.Suspicion.of(ending.suspicion).is_nan
        if has_repaired and not is_nan:
            return _as_transient(ending) if ending.failure else ending
        rollback_on_nan = self._settings.options.rollback_on_nan
        history = self._history_with(make_record(ending))
        series = set_aside.all_checkpoints(self._folder.files)
        plan = rollback.plan(history, series, on_nan=rollback_on_nan)
        if isinstance(plan, rollback.PutBack):
            undone = self._folder.put_back(plan, self._peers)
            ending = ending._replace(rollback=undone._asdict())
        elif isinstance(plan, rollback.Stay):
            ending = ending._replace(cause=f"{ending.cause.rstrip('.')}; {plan.remark}")
        elif isinstance(plan, rollback.GoBack) and not policy.is_out_of_restarts(history, self._settings.max_restarts):
            done = self._folder.go_back(plan, self._peers)
            if done is not None:
                return _as_transient(ending)._replace(rollback=done._asdict())
        if is_nan and rollback_on_nan:
            return ending._replace(outcome=Outcome.BAD_DATA, exit_code=EXIT_BAD_DATA)
        return ending

    def _repair_checkpoints(self) -> bool:
        """Returns whether something was repaired."""
        if self._is_evaluator:  # The trainer's supervisor does the repairs.
            return False
        return self._folder.repair(self._peers)

    def _decide(self, history: Sequence[Attempt]) -> Decision:
        return policy.decide(
            history, max_restarts=self._settings.max_restarts, backoff=self._settings.backoff, jitter=random.random()
        )

    def _log_and_announce(self, state: AttemptState, attempt: Attempt, decision: Decision) -> None:
        """Add the attempt to the journal, and tell the user what follows."""
        logged = attempt_records.with_notice(attempt, self._settings)
        is_final = policy.is_final(attempt, decision)
        self._folder.log(dataclasses.replace(logged, final=is_final, gave_up=decision.reason or None))
        self._peers.update_status(open_attempt=None)
        ending = Ending(attempt.outcome, attempt.cause, attempt.exit_code)
        summary = f"Attempt {attempt.number} ended ({failures.printable(attempts.describe(logged))})"
        if attempt.outcome == Outcome.STALLED:
            self._notify(hooks.STALL, ending)
        if decision.reason:
            log.error("%s. Giving up: %s.", summary, decision.reason)
        if decision.restart and not self._signals.received:
            log.warning("%s. Restarting in %s.", summary, format_seconds(decision.delay))
            self._notify(hooks.RESTART, ending)
            for warning in remarks.before_restart(state, self._journal.past.attempts):
                self._warn_once(warning)

    def _notify(self, event: str, ending: Ending) -> None:
        if self._peers.leads:
            self._notifier.send(event, self._peers.status.run, self._journal.own, ending)

    # Between two attempts.

    def _prepare_restart(self, attempt: Attempt, delay: float) -> None:
        time.sleep(delay)
        # The user's command may set up a TPU that the supervisor has recreated, or else recreate the TPU itself.
        self._recreate_tpu()
        self._before_restart.run(attempt)
        self._await_tpu_and_repair()

    def _recreate_tpu(self) -> None:
        if self._tpu is not None and self._tpu.recreates:
            self._wait_for_tpu()

    def _await_tpu_and_repair(self) -> None:
        self._wait_for_tpu()
        self._folder.refresh()
        self._repair_checkpoints()

    def _wait_for_tpu(self) -> None:
        if self._tpu is not None:
            self._tpu.ensure_ready(self._settings.recovery_timeout)

    # After the last attempt.

    def _finish_run(self, ending: Ending) -> None:
        self._before_restart.close()
        if ending.outcome == Outcome.FINISHED:
            self._notify(hooks.FINISH, ending)
        elif ending.outcome != Outcome.INTERRUPTED:
            self._notify(hooks.GIVE_UP, ending)
        if self._journal.own:
            self._log_summary(ending)
            self._peers.start_writing()
        self._peers.close(outcome=ending.outcome, cause=ending.cause, exit_code=ending.exit_code)
        self._notifier.close()

    def _log_summary(self, ending: Ending) -> None:
        account = Account(self._journal.all_attempts(self._is_evaluator))
        self._log_advice(account)
        log.info("Summary\n%s", account.table())
        if ending.outcome not in (Outcome.FINISHED, Outcome.INTERRUPTED):
            for damage in self._folder.damage:
                log.error("%s", damage)


def _as_transient(ending: Ending) -> Ending:
    failure = ending.failure or Failure(ending.cause)
    return ending._replace(outcome=Outcome.FAILED, failure=failure._replace(kind=ErrorKind.TRANSIENT))
