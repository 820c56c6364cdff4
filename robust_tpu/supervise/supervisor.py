"""The restart loop."""

from __future__ import annotations

import random
import time
from typing import Callable, Sequence, TypeVar

from ..base import arguments, causes
from ..base.blocking import call_with_deadline
from ..base.deadline import Deadline
from ..base.failures import summary_line, why_it_failed
from ..base.heartbeat import TRANSIENT
from ..base.output import WarnOnce, log
from ..base.process_tree import ProcessTree
from ..errors import RobustTPUError
from ..model_dir import attempts, repair, reports
from ..model_dir.attempts import Attempt
from ..model_dir.folder import ModelFolder
from ..model_dir.status import HostStatus, StatusWriter
from ..units import format_seconds
from . import events, policy
from .attempt import STORAGE_SECONDS, AttemptRunner
from .cloud import CloudTpu
from .endings import Ending, interrupted_by
from .peers import Peers
from .policy import Decision
from .settings import RunSettings
from .signals import Interrupted, Signals
from .timeline import Gain, Timeline

T = TypeVar("T")


class GaveUp(Exception):
    """The run ended between two attempts."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class Supervisor:
    """Runs a command until it finishes, or until restarting it is of no use. Use it on the main thread."""

    def __init__(self, settings: RunSettings, tpu: CloudTpu | None = None, peers: Peers | None = None) -> None:
        self._settings, self._tpu = settings, tpu
        self._peers = peers or Peers(StatusWriter(settings.model_dir, HostStatus()))
        self._events = events.Events(settings.on_event, settings.exit_timeout)
        self._signals = Signals()
        self._attempts: list[Attempt] = []
        self._helpers: list[ProcessTree] = []  # What --before-restart left running, such as a tunnel.
        self._folder = ModelFolder(settings.model_dir)
        self._warn_once = WarnOnce()
        self._is_evaluator = False
        self._started = self._last_ended = time.monotonic()

    def run(self) -> int:
        """Returns the exit code."""
        ending = Ending(policy.FAILED, "the supervisor failed", 1)
        with self._signals:
            try:
                ending = self._loop()
            except Interrupted:
                ending = interrupted_by(self._signals.received[0])
            except GaveUp as end:
                ending = end.ending
                log.error("Giving up: %s.", ending.cause)
            except RobustTPUError as error:
                ending = Ending(policy.outcome_of(error.exit_code), summary_line(error), error.exit_code)
                raise
            finally:
                self._finish(ending)
        return ending.exit_code

    def _finish(self, ending: Ending) -> None:
        for helper in self._helpers:
            helper.end(self._settings.exit_timeout)
            helper.close()
        if ending.outcome != policy.INTERRUPTED:
            self._send(events.FINISH if ending.outcome == policy.FINISHED else events.GIVE_UP, ending)
        if self._attempts:
            log.info("Summary\n%s", attempts.table(self._attempts, time.monotonic() - self._started))
            self._peers.start_writing()
        self._peers.close(**self._final_status(ending))
        self._events.close()

    def _final_status(self, ending: Ending) -> dict[str, object]:
        return {"outcome": ending.outcome, "cause": ending.cause, "exit_code": ending.exit_code}

    def _loop(self) -> Ending:
        with self._signals.interrupting():
            self._begin()
        while True:
            attempt, decision = self._attempt()
            ending = Ending(attempt.outcome, attempt.cause, attempt.exit_code)
            ended = f"Attempt {attempt.number} ended ({attempts.describe(attempt)})"
            if attempt.outcome == policy.STALLED:
                self._send(events.STALL, ending)
            if not decision.restart:
                if decision.reason:
                    log.error("%s. Giving up: %s.", ended, decision.reason)
                return ending
            with self._signals.interrupting():
                if self._signals.received:  # It came while the attempt was ending for another reason.
                    raise Interrupted
                log.warning("%s. Restarting in %s.", ended, format_seconds(decision.delay))
                self._send(events.RESTART, ending)
                if attempt.relative_steps:
                    self._warn_once("The script calls train(steps=N), so each restart adds N steps. Pass max_steps.")
                self._prepare_restart(attempt, decision.delay)

    def _send(self, event: str, ending: Ending) -> None:
        if self._peers.leads:
            last = self._attempts[-1] if self._attempts else None
            facts = {name: getattr(last, name, None) for name in ("last_step", "culprit")}
            facts.update(model_dir=self._settings.model_dir, run=self._peers.status.run, attempt=len(self._attempts))
            self._events.send(event, **facts, **self._final_status(ending))

    def _begin(self) -> None:
        self._open_model_dir()
        self._repair()
        self._wait_for_tpu()

    def _attempt(self) -> tuple[Attempt, Decision]:
        started_at, started, old_reports = time.time(), time.monotonic(), reports.names(self._folder.listing)
        reached = max((attempt.last_step or 0 for attempt in self._attempts), default=None)
        timeline = Timeline(self._folder.newest, reached)
        runner = AttemptRunner(
            self._settings, self._folder, timeline, self._signals, self._warn_once, self._peers, reached
        )
        self._folder.changes.clear()
        ending = runner.run(self._tpu)
        ended = time.monotonic()
        self._try("read the model folder", self._folder.refresh)
        runner.take_changes()
        # An evaluator may fail before its first wait.
        self._is_evaluator = runner.is_evaluator or (self._is_evaluator and runner.timeline.last_step is None)
        if not ending.bystander and (ending.outcome == policy.STALLED or (ending.failure and ending.failure.cause)):
            self._try("save the stall report", lambda: self._save_report(runner, ending, old_reports))

        def record(ending: Ending) -> Attempt:
            runner.take_changes()
            return self._record(runner, ending, started_at, started - self._last_ended, ended - started)

        attempt, decision = self._conclude(ending, record)
        self._last_ended = ended
        self._attempts.append(attempt)
        self._try(
            "write the log of attempts", lambda: attempts.append(self._folder.path, self._peers.status.run, attempt)
        )
        return attempt, decision

    def _conclude(self, ending: Ending, record: Callable[[Ending], Attempt]) -> tuple[Attempt, Decision]:
        attempt = record(self._reconsider(ending))
        return attempt, self._decide([*self._attempts, attempt])

    def _decide(self, history: Sequence[Attempt]) -> Decision:
        limits = self._settings
        return policy.decide(history, max_restarts=limits.max_restarts, backoff=limits.backoff, jitter=random.random())

    def _reconsider(self, ending: Ending) -> Ending:
        """The checkpoints and the TPU may explain a failure."""
        repaired = ending.outcome != policy.FINISHED and self._repair()
        if repaired and ending.failure and ending.outcome in (policy.BAD_DATA, policy.FAILED):
            ending = ending._replace(outcome=policy.FAILED, failure=ending.failure._replace(kind=TRANSIENT))
        if self._tpu is None or ending.outcome not in (policy.FAILED, policy.STALLED):
            return ending
        with self._signals.interrupting():
            loss = self._tpu.why_unavailable()
        return Ending(policy.PREEMPTED, loss, ending.exit_code) if loss else ending

    def _record(
        self, runner: AttemptRunner, ending: Ending, started_at: float, waited: float, seconds: float
    ) -> Attempt:
        timeline, first, last = runner.timeline, runner.timeline.first_step, runner.timeline.last_step
        gain = Gain() if self._is_evaluator else timeline.gain(self._folder.newest)
        return Attempt(
            number=len(self._attempts) + 1,
            outcome=ending.outcome,
            cause=ending.cause,
            exit_code=ending.exit_code,
            last_step=last,
            started_at=started_at,
            waited_seconds=waited,
            seconds=seconds,
            error_kind=ending.failure.kind if ending.failure else None,
            error_place=ending.failure.place if ending.failure else None,
            steps_made=None if first is None or last is None else last - first,
            trained=runner.exit_evidence.trained,
            relative_steps=runner.exit_evidence.relative_steps,
            host=self._settings.host.number,
            host_count=self._settings.host.total,
            relays=self._peers.status.relays,
            split=self._peers.status.split,
            spans=self._peers.status.spans,
            **gain._replace(kept_seconds=min(gain.kept_seconds, seconds))._asdict(),
        )

    def _save_report(self, runner: AttemptRunner, ending: Ending, old_reports: set[str]) -> None:
        """Save a stall report, unless a watchdog already has."""
        report = runner.report or causes.UNKNOWN.report("unknown", 0, 0, {})
        if runner.found_stall or reports.names(self._folder.listing) <= old_reports:
            report.last_step, report.details["supervisor"] = runner.timeline.last_step, ending.cause
            reports.save(report, self._folder.path)

    def _open_model_dir(self, also: Callable[[], object] = bool) -> None:
        """Later storage errors may be transient, but one at the start is most likely a wrong path or missing rights."""
        try:
            _bounded(self._folder.refresh)
            _bounded(also)
        except RobustTPUError:
            raise
        except Exception as error:
            rule = f"cannot be read ({type(error).__name__}: {error})"
            arguments.refuse("--model-dir", self._settings.model_dir, rule, "Name the command's checkpoint folder.")

    def _repair(self) -> bool:
        """An evaluator's supervisor must not touch a checkpoint that the trainer is still writing."""
        if self._is_evaluator or not self._try(
            "check the checkpoints", lambda: repair.repair(self._folder, self._warn_once)
        ):
            return False
        self._try("read the model folder", self._folder.refresh)
        return True

    def _try(self, what: str, function: Callable[[], T]) -> T | None:
        """Trouble with the supervisor's own reading and writing is not a reason to stop the training."""
        try:
            with self._signals.interrupting():
                return _bounded(function)
        except Exception as error:
            log.warning("Could not %s: %s", what, why_it_failed(error))
            return None

    def _prepare_restart(self, attempt: Attempt, delay: float) -> None:
        """The user's command may set up a TPU that we recreate, or else recreate the one that we wait for."""
        time.sleep(delay)
        self._recreate_tpu()
        self._before_restart(attempt)
        self._make_ready()

    def _recreate_tpu(self) -> None:
        if self._tpu is not None and self._tpu.recreates:
            self._wait_for_tpu()

    def _make_ready(self) -> None:
        self._wait_for_tpu()
        self._try("read the model folder", self._folder.refresh)
        self._repair()

    def _wait_for_tpu(self) -> None:
        if self._tpu is not None:
            self._tpu.bring_back(self._settings.recovery_timeout)

    def _before_restart(self, attempt: Attempt) -> None:
        """Run the user's command. If it fails, the next attempt shows whether that matters."""
        if not self._settings.before_restart:
            return
        for helper in [helper for helper in self._helpers if not helper.members()]:
            self._helpers.remove(helper)
            helper.close()
        env = {"ROBUST_TPU_ATTEMPT": str(attempt.number), "ROBUST_TPU_OUTCOME": attempt.outcome}
        helper = ProcessTree(self._settings.before_restart, env)
        self._helpers.append(helper)
        deadline = Deadline(self._settings.recovery_timeout)
        with self._signals.forwarded_to(helper):
            while helper.wait(0.1) is None and not deadline.expired:
                pass
        code = helper.wait(0)
        if code is None:
            log.warning("Ending --before-restart, which has run for %s.", format_seconds(deadline.idle))
            helper.end(self._settings.exit_timeout)
        elif code:
            log.warning("--before-restart failed with exit code %d. Restarting anyway.", code)


def _bounded(function: Callable[[], T]) -> T:
    return call_with_deadline(function, STORAGE_SECONDS, phase="model folder", cause=causes.STORAGE)
