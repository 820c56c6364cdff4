"""The restart loop."""

from __future__ import annotations

import contextlib
import logging
import random
import time
import uuid
from typing import Callable, Iterator, TypeVar

from .. import arguments
from ..blocking import call_with_deadline
from ..clock import AwakeClock, format_seconds
from ..errors import RobustTPUError, StallError
from ..tree import ProcessTree
from . import ledger, model_dir, policy
from .attempt import Watch
from .cloud import CloudTpu
from .model_dir import Saved
from .policy import Attempt
from .settings import Settings
from .signals import Interrupted, Signals

T = TypeVar("T")
_STORAGE_SECONDS = 120.0

log = logging.getLogger("robust_tpu")


class Supervisor:
    """Runs a command until it finishes, or until restarting it is of no use. Use it on the main thread."""

    def __init__(self, settings: Settings, tpu: CloudTpu | None = None) -> None:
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
                    helper.end(self._settings.timeouts.grace)
                    helper.close()
                if self._attempts:
                    log.info("Summary\n%s", ledger.table(self._attempts, time.monotonic() - self._started))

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
            ended = f"Attempt {attempt.number} ended ({ledger.describe(attempt)})"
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
        watch = Watch(self._settings, resumed_from, self._signals, self._tpu, self._said)
        outcome, cause, exit_code = watch.run()
        ended, awake = time.monotonic(), watch.elapsed()
        self._saved = watch.saved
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
        with self._signals.interrupting(), _survived("write the log of attempts"):
            self._bounded(lambda folder: ledger.append(folder, self._run_id, attempt))
        return attempt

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
            with _survived("check the newest checkpoint"):
                self._bounded(model_dir.repair)
        with _survived("read the checkpoints"):
            self._saved = self._bounded(model_dir.newest)

    def _bounded(self, function: Callable[[str], T]) -> T:
        folder = self._settings.model_dir
        return call_with_deadline(
            lambda: function(folder), _STORAGE_SECONDS, phase="model folder", cause=f"{folder} does not answer"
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
        clock = AwakeClock()
        with self._signals.forwarded_to(helper):
            while helper.wait(0.1) is None and clock() < self._settings.recovery_timeout:
                pass
        code = helper.wait(0)
        if code is None:
            log.warning("Ending --before-restart, which has run for %s.", format_seconds(clock()))
            helper.end(self._settings.timeouts.grace)
        elif code:
            log.warning("--before-restart failed with exit code %d. Restarting all the same.", code)


@contextlib.contextmanager
def _survived(what: str) -> Iterator[None]:
    """Trouble with the supervisor's own reading and writing is no reason to stop the training."""
    try:
        yield
    except Exception as error:
        log.warning("Could not %s: %s", what, error.report.cause if isinstance(error, StallError) else error)
