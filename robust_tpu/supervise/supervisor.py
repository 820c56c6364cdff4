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
from . import advice, attempt_records, notifier, outcomes, policy, remarks, rollback, target
from .account import Account
from .attempt import AttemptRunner
from .before_restart import BeforeRestart
from .cloud import CloudTpu
from .job_folder import JobFolder
from .outcomes import Ending, GaveUp
from .peers import NoPeers, Peers
from .policy import Decision
from .settings import RunSettings
from .signals import Interrupted, Signals
from .state import AttemptState, Start
from .suspicion import Suspicion

_ADVICE_SECONDS = 2.0
Record = Callable[[Ending], Attempt]  # Makes the record of the attempt that has just ended.


class Ran(NamedTuple):
    """An attempt that has ended, and has yet to be logged."""

    state: AttemptState
    ending: Ending
    record: Record


class Supervisor:
    """Runs a command until it finishes, or until restarting it is of no use. Use it on the main thread."""

    def __init__(self, settings: RunSettings, tpu: CloudTpu | None = None, peers: Peers | None = None) -> None:
        self._settings, self._tpu = settings, tpu
        self._peers = peers or NoPeers(settings.model_dir)
        self._notifier = notifier.Notifier(settings)
        self._signals = Signals()
        self._before_restart = BeforeRestart(settings, self._signals)
        self._folder = JobFolder(settings, self._signals)
        self._journal = self._folder.journal
        self._warn_once = WarnOnce()
        self._is_evaluator = False
        self._earlier: list[Attempt] = []  # Those before the current attempt.
        self._stalls_sent = 0  # Of those that the current attempt has survived.
        self._advised_at = 0.0
        self._last_ended = time.monotonic()

    def run(self) -> Ending:
        ending = Ending(Outcome.FAILED, "the supervisor failed", 1)
        with self._signals:
            try:
                ending = self._loop()
            except Interrupted:
                ending = outcomes.of_signal(self._signals.received[0])
            except GaveUp as end:
                ending = end.ending
                log.error("Giving up: %s.", ending.cause)
            except RobustTPUError as error:
                ending = Ending(outcomes.outcome_of(error.exit_code), failures.summary_line(error), error.exit_code)
                raise
            finally:
                self._finish(ending)
        return ending

    def _loop(self) -> Ending:
        with self._signals.interrupting():
            self._folder.open()
            self._repair()
            self._wait_for_tpu()
        while True:
            state, ending, record = self._run_command()
            attempt = record(self._reconsider(ending, record))
            decision = self._decide([*self._journal.past.attempts, attempt])
            self._conclude(state, attempt, decision)
            if not decision.restart:
                return Ending(attempt.outcome, attempt.cause, attempt.exit_code)
            with self._signals.interrupting():
                if self._signals.received:  # It came while the attempt was ending for another reason.
                    raise Interrupted
                self._prepare_restart(attempt, decision.delay)

    def _conclude(self, state: AttemptState, attempt: Attempt, decision: Decision) -> None:
        """Log the attempt, and say what follows."""
        logged = attempt_records.as_logged(attempt, self._settings)
        is_final = policy.is_final(attempt, decision)
        self._folder.log(dataclasses.replace(logged, final=is_final, gave_up=decision.reason or None))
        self._peers.update_status(open_attempt=None)
        ending = Ending(attempt.outcome, attempt.cause, attempt.exit_code)
        ended = f"Attempt {attempt.number} ended ({failures.printable(attempts.describe(logged))})"
        if attempt.outcome == Outcome.STALLED:
            self._send(notifier.STALL, ending)
        if decision.reason:
            log.error("%s. Giving up: %s.", ended, decision.reason)
        if decision.restart and not self._signals.received:
            log.warning("%s. Restarting in %s.", ended, format_seconds(decision.delay))
            self._send(notifier.RESTART, ending)
            for warning in remarks.before_restart(state, self._journal.past.attempts):
                self._warn_once(warning)

    def _finish(self, ending: Ending) -> None:
        self._before_restart.close()
        if ending.outcome == Outcome.FINISHED:
            self._send(notifier.FINISH, ending)
        elif ending.outcome != Outcome.INTERRUPTED:
            self._send(notifier.GIVE_UP, ending)
        if self._journal.own:
            self._log_summary(ending)
            self._peers.start_writing()
        self._peers.close(outcome=ending.outcome, cause=ending.cause, exit_code=ending.exit_code)
        self._notifier.close()

    def _log_summary(self, ending: Ending) -> None:
        account = Account(self._journal.all_attempts(self._is_evaluator))
        self._advise(account)
        log.info("Summary\n%s", account.table())
        if ending.outcome not in (Outcome.FINISHED, Outcome.INTERRUPTED):
            for damage in self._folder.damage:
                log.error("%s", damage)

    def _run_command(self) -> Ran:
        old_reports, self._stalls_sent = self._folder.report_names(), 0
        self._earlier = self._journal.all_attempts(as_evaluator=False)
        state = AttemptState(self._settings, self._start_of_attempt())
        runner = AttemptRunner(state, self._settings, self._folder.files, self._peers, self._signals)
        ending = runner.run(self._tpu, self._inform)
        self._last_ended = time.monotonic()
        self._folder.refresh()
        runner.take_last_changes()
        self._inform(state, runner.seconds, ending)
        # An evaluator may fail before its first wait.
        state.is_evaluator |= self._is_evaluator and state.steps.last is None
        self._is_evaluator = state.is_evaluator
        if attempt_records.needs_report(ending, has_one=bool(self._folder.report_names() - old_reports)):
            self._folder.save_report(attempt_records.stall_report(state, ending, runner.seconds))

        def record(ending: Ending) -> Attempt:
            runner.take_last_changes()
            return attempt_records.attempt(state, self._settings, ending, runner.seconds, self._folder.files.newest)

        return Ran(state, ending, record)

    def _start_of_attempt(self) -> Start:
        return Start(
            run=self._peers.status.run,
            number=len(self._journal.own) + 1,
            past=self._journal.past,
            checkpoints=self._folder.files.newest,
            started_at=time.time(),
            waited_seconds=time.monotonic() - self._last_ended,
            round=self._peers.status.round,
            own_pipe=output_pipe(),
        )

    def _inform(self, state: AttemptState, now: float, ending: Ending | None = None) -> None:
        for remark in remarks.during(state, self._settings, now):
            self._warn_once(*remark)
        if time.monotonic() - self._advised_at > _ADVICE_SECONDS and ending is None and not state.is_evaluator:
            self._advised_at = time.monotonic()
            self._advise(Account([*self._earlier, attempt_records.so_far(state, self._settings, now)], is_live=True))
        survived = attempt_records.survived_stalls(state, ending)
        for stall in survived[self._stalls_sent :]:
            log.warning("The script caught a stall (%s), and went on.", stall.summary)
            self._notifier.send_survived(self._peers.status.run, state.start.number, stall)
        self._stalls_sent = len(survived)

    def _advise(self, account: Account) -> None:
        for one in advice.advise(account):
            self._warn_once(f"{one.text} [{one.code}]", key=one.code)

    def _send(self, event: str, ending: Ending) -> None:
        if self._peers.leads:
            self._notifier.send(event, self._peers.status.run, self._journal.own, ending)

    def _decide(self, history: Sequence[Attempt]) -> Decision:
        limits = self._settings
        return policy.decide(history, max_restarts=limits.max_restarts, backoff=limits.backoff, jitter=random.random())

    def _reconsider(self, ending: Ending, record: Record) -> Ending:
        """The step may show that the job has not finished, and the checkpoints or the TPU may explain a failure."""
        until_step = self._settings.until_step
        if ending.outcome == Outcome.FINISHED and until_step is not None:
            ending = target.shortfall([*self._journal.past.attempts, record(ending)], until_step) or ending
        repaired = ending.outcome not in (Outcome.FINISHED, Outcome.INTERRUPTED) and self._repair()
        if ending.outcome in (Outcome.BAD_DATA, Outcome.FAILED):
            ending = self._blame_checkpoints(ending, record, repaired)
        if self._tpu is None or ending.outcome not in (Outcome.FAILED, Outcome.STALLED):
            return ending
        with self._signals.interrupting():
            loss = self._tpu.why_unavailable()
        return Ending(Outcome.PREEMPTED, loss, ending.exit_code) if loss else ending

    def _blame_checkpoints(self, ending: Ending, record: Record, has_repaired: bool) -> Ending:
        """After a repair or a rollback, the error may well not come again."""
        is_nan = Suspicion.of(ending.suspicion).is_nan
        if has_repaired and not is_nan:
            return _as_transient(ending) if ending.failure else ending
        history = [*self._journal.past.attempts, record(ending)]
        series = set_aside.all_checkpoints(self._folder.files)
        plan = rollback.plan(history, series, on_nan=self._settings.options.rollback_on_nan)
        if isinstance(plan, rollback.PutBack):
            ending = ending._replace(rollback=self._folder.put_back(plan, self._peers)._asdict())
        elif isinstance(plan, rollback.Stay):
            ending = ending._replace(cause=f"{ending.cause.rstrip('.')}; {plan.remark}")
        elif plan is not None and not policy.is_out_of_restarts(history, self._settings.max_restarts):
            done = self._folder.go_back(plan, self._peers)
            if done is not None:
                return _as_transient(ending)._replace(rollback=done._asdict())
        if is_nan and self._settings.options.rollback_on_nan:
            return ending._replace(outcome=Outcome.BAD_DATA, exit_code=EXIT_BAD_DATA)
        return ending

    def _repair(self) -> bool:
        """An evaluator's supervisor leaves that to the trainer's."""
        return not self._is_evaluator and self._folder.repair(self._peers)

    def _prepare_restart(self, attempt: Attempt, delay: float) -> None:
        """The user's command may set up a TPU that we recreate, or else recreate the one that we wait for."""
        time.sleep(delay)
        self._recreate_tpu()
        self._before_restart.run(attempt)
        self._make_ready()

    def _recreate_tpu(self) -> None:
        if self._tpu is not None and self._tpu.recreates:
            self._wait_for_tpu()

    def _make_ready(self) -> None:
        self._wait_for_tpu()
        self._folder.refresh()
        self._repair()

    def _wait_for_tpu(self) -> None:
        if self._tpu is not None:
            self._tpu.bring_back(self._settings.recovery_timeout)


def _as_transient(ending: Ending) -> Ending:
    failure = ending.failure or Failure(ending.cause)
    return ending._replace(outcome=Outcome.FAILED, failure=failure._replace(kind=ErrorKind.TRANSIENT))
