"""The restart loop."""

from __future__ import annotations

import random
import time
import uuid
from typing import Callable, TypeVar

from ..base import arguments, causes
from ..base.blocking import call_with_deadline
from ..base.deadline import Deadline
from ..base.output import log
from ..base.process_tree import ProcessTree
from ..errors import RobustTPUError, StallError
from ..model_dir import attempts, repair as model_dir, reports
from ..model_dir.attempts import Attempt
from ..model_dir.repair import Saved
from ..units import format_seconds
from . import policy
from .attempt import Watch
from .cloud import CloudTpu
from .settings import RunSettings
from .signals import Interrupted, Signals

T = TypeVar("T")
_STORAGE_SECONDS = 120.0


class Supervisor:
    """Runs a command until it finishes, or until restarting it is of no use. Use it on the main thread."""

    def __init__(self, settings: RunSettings, tpu: CloudTpu | None = None) -> None:
        self._settings, self._tpu = settings, tpu
        self._run_id = uuid.uuid4().hex[:12]
        self._signals = Signals()
        self._attempts: list[Attempt] = []
        self._helpers: list[ProcessTree] = []  # What --before-restart left running, such as a tunnel.
        self._saved: Saved | None = None
        self._said: set[str] = set()
        self._started = self._last_ended = time.monotonic()

    def run(self) -> int:
        """Returns the exit code."""
        with self._signals:
            try:
                return self._loop()
            except Interrupted:
                return 128 + self._signals.received[0]
            finally:
                for helper in self._helpers:
                    helper.end(self._settings.exit_timeout)
                    helper.close()
                if self._attempts:
                    log.info("Summary\n%s", attempts.table(self._attempts, time.monotonic() - self._started))

    def _loop(self) -> int:
        with self._signals.interrupting():
            self._open_model_dir()
            self._wait_for_tpu()
        while True:
            attempt = self._attempt()
            decision = policy.decide(
                self._attempts,
                max_restarts=self._settings.max_restarts,
                backoff=self._settings.backoff,
                jitter=random.random(),
            )
            ended = f"Attempt {attempt.number} ended ({attempts.describe(attempt)})"
            if not decision.restart:
                if decision.reason:
                    log.error("%s. Giving up: %s.", ended, decision.reason)
                return attempt.exit_code
            with self._signals.interrupting():
                if self._signals.received:  # It came while the attempt was ending for another reason.
                    raise Interrupted
                log.warning("%s. Restarting in %s.", ended, format_seconds(decision.delay))
                time.sleep(decision.delay)
                self._prepare_restart(attempt)

    def _attempt(self) -> Attempt:
        resumed_from, started_at, started = self._saved, time.time(), time.monotonic()
        old_reports: set[str] = self._try("list the stall reports", reports.names, set())
        watch = Watch(self._settings, resumed_from, self._signals, self._tpu, self._said)
        outcome, cause, exit_code = watch.run()
        ended, awake = time.monotonic(), watch.elapsed()
        self._saved = watch.saved
        if outcome == policy.STALLED:
            self._try("save the stall report", lambda _: self._save_report(watch, cause, old_reports), None)
        with self._signals.interrupting():
            self._find_checkpoint(repair=outcome != policy.FINISHED)
            loss = self._tpu.why_unavailable() if self._tpu and outcome in (policy.FAILED, policy.STALLED) else None
        if loss:
            outcome, cause = policy.PREEMPTED, loss
        attempt = Attempt(
            number=len(self._attempts) + 1,
            outcome=outcome,
            cause=cause,
            exit_code=exit_code,
            advanced=model_dir.is_advance(resumed_from, self._saved),
            from_step=resumed_from.step if resumed_from else None,
            to_step=self._saved.step if self._saved else None,
            last_step=watch.timeline.last_step,
            started_at=started_at,
            waited_seconds=started - self._last_ended,
            seconds=ended - started,
            kept_seconds=min(watch.timeline.kept_seconds(self._saved, awake), ended - started),
        )
        self._last_ended = ended
        self._attempts.append(attempt)
        self._try("write the log of attempts", lambda folder: attempts.append(folder, self._run_id, attempt), None)
        return attempt

    def _save_report(self, watch: Watch, cause: str, old_reports: set[str]) -> None:
        """Unless a watchdog has reported this stall."""
        folder, report = self._settings.model_dir, watch.report or causes.UNKNOWN.report("unknown", 0, 0, {})
        if report.code in (causes.FROZEN.code, causes.NO_PROGRESS.code) or reports.names(folder) <= old_reports:
            report.last_step, report.details["supervisor"] = watch.timeline.last_step, cause
            reports.save(report, folder)

    def _open_model_dir(self) -> None:
        """Later faults of the storage may pass, but one at the start is most likely a wrong path or missing rights."""
        try:
            self._bounded(model_dir.newest)
        except RobustTPUError:
            raise
        except Exception as error:
            rule = f"cannot be read ({type(error).__name__}: {error})"
            arguments.refuse("--model-dir", self._settings.model_dir, rule, "Name the command's checkpoint folder.")
        self._find_checkpoint()

    def _find_checkpoint(self, repair: bool = True) -> None:
        if repair:
            self._try("check the newest checkpoint", model_dir.repair, None)
        self._saved = self._try("read the checkpoints", model_dir.newest, self._saved)

    def _try(self, what: str, function: Callable[[str], T], otherwise: T) -> T:
        """Trouble with the supervisor's own reading and writing is no reason to stop the training."""
        try:
            with self._signals.interrupting():
                return self._bounded(function)
        except Exception as error:
            log.warning("Could not %s: %s", what, error.report.cause if isinstance(error, StallError) else error)
            return otherwise

    def _bounded(self, function: Callable[[str], T]) -> T:
        folder = self._settings.model_dir
        return call_with_deadline(
            lambda: function(folder), _STORAGE_SECONDS, phase="model folder", cause=causes.STORAGE
        )

    def _prepare_restart(self, attempt: Attempt) -> None:
        """The user's command may set up a TPU that we recreate, or else recreate the one that we wait for."""
        if self._tpu is not None and self._tpu.recreates:
            self._wait_for_tpu()
        self._before_restart(attempt)
        self._wait_for_tpu()
        self._find_checkpoint()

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
            log.warning("--before-restart failed with exit code %d. Restarting all the same.", code)
