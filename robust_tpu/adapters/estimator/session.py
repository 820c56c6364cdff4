"""One MonitoredSession under a monitor, from its creation through every recovery to its close."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from typing import Any, Callable, Hashable

from ...base import scopes, storage
from ...base.patches import Patches
from ...data.resume import FINGERPRINT_FILE
from ...errors import StallError
from ...watch import shortfall
from ...watch.diagnosis import EVALUATION, RESETS_IN_A_LOOP, Evidence
from ...watch.monitor import Adapter, Monitor
from ...watch.options import Options
from ...watch.timers import FIRST_STEP, RECOVERY
from . import signal_handlers, tf_internals, workers
from .pipelines import is_endless
from .raw_session import RawSession
from .steps import StepTracker
from .tensorboard import PaceSummaries
from .tf_internals import tf

CLOSE_AFTER_ERROR_SECONDS = 5.0
RUNS_STANDING_STILL = 10_000  # So many runs of a train op that leave `global_step` as it is are a stall at once.
_flatten = tf.nest.flatten  # Looking it up takes longer than calling it.


class SessionWatch(Adapter):
    """Time counts only inside the session's methods, not in the caller's code between them.

    Under `guard` it borrows guard's monitor, which also watches what lies between.
    """

    monitor: Monitor

    def __init__(self, origin: tf_internals.Origin, options: Options, borrowed: Monitor | None) -> None:
        self._session, self._hooks = origin.session, origin.hooks
        self._options = dataclasses.replace(options, model_dir=options.model_dir or origin.model_dir)
        self._borrowed = borrowed
        self._global_step = tf.train.get_global_step() if origin.training else None
        self._steps, self._has_run = StepTracker(), False
        self._endless = origin.unbounded_evaluation and is_endless(tf.get_default_graph())
        if self._endless:
            shortfall.endless_evaluation("steps")
        self._raw: RawSession | None = None
        self._armed = self._made = self._is_local = False
        self._last_error: BaseException | None = None
        self._summaries = PaceSummaries(self._options.model_dir)
        self._inside = threading.Lock()
        self._restore_ctrl_c = signal_handlers.remember_ctrl_c()
        self._patches = Patches()
        tf_internals.wrap_life_cycle(
            self._patches, origin, start=self._start, connect=self._connect, save=self._save, close=self._close
        )

    def cancel(self) -> None:
        if self._raw is not None:
            self._raw.cancel()

    def _arm(self) -> None:
        self._armed = True
        self.monitor = self._borrowed or Monitor(self._options, work="session")
        self.monitor.attach(self, self._options)
        self.monitor.expect("session creation", self._options.startup_timeout)
        if not self._borrowed:
            self.monitor.pause()
        for method in ("run", "run_step_fn"):
            self._patches.wrap(self._session, method, functools.partial(self._enter, self._run))
        for hook, method in tf_internals.calls_in_other_sessions(self._hooks):
            self._patches.wrap(hook, method, self._call)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.monitor.call(scopes.carry(lambda: function(*args, **kwargs)))

    def _disarm(self, finished: bool = False) -> None:
        self._patches.undo()
        self._restore_ctrl_c()
        if not self._borrowed:
            self.monitor.stop(finished)

    def _enter(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a method of the session with the clock running. One thread at a time is watched."""
        monitor = self.monitor
        if not self._inside.acquire(blocking=False):
            return method(*args, **kwargs)
        try:
            if self._raw is not None:
                self._raw.watched_thread = threading.get_ident()
            if not self._borrowed:
                monitor.resume()
            return method(*args, **kwargs)
        except StallError as error:
            if not self._borrowed and monitor.error is not None and error.report is monitor.error.report:
                monitor.stop()
            raise
        finally:
            if self._raw is not None:
                self._raw.watched_thread = None
            if not self._borrowed:
                monitor.pause()
            self._inside.release()

    def _refuse_after_stall(self) -> None:
        """TensorFlow swallows the errors of `close`, and an abandoned thread may wake: neither may train on."""
        if self.monitor.error is not None:
            self.monitor.check()
            raise self.monitor.error
        if self._borrowed and self.monitor.stopped:
            raise tf.errors.CancelledError(None, None, "The run was interrupted.")

    def _start(self, start: Callable[[], Any]) -> Any:
        """Make a session, for the first time or again, and run the hooks' `after_create_session`."""
        if self._armed:
            self._steps.resets += 1
        else:
            self._arm()
        try:
            session = self._enter(self._start_and_read_step, start)
        except BaseException as error:
            self._last_error = error
            if not self._made and not self._will_retry(error):
                self._disarm()  # The constructor fails, so nobody will close the session.
            raise
        if not self._made:
            self._made, self._steps.resets, self._steps.best_at = True, 0, self.monitor.clock()
        return session

    def _will_retry(self, error: BaseException) -> bool:
        recovers = not isinstance(self._session, tf.train.SingularMonitoredSession)
        return recovers and isinstance(error, (tf.errors.AbortedError, tf.errors.UnavailableError))

    def _start_and_read_step(self, start: Callable[[], Any]) -> Any:
        session = start()
        Patches().wrap(session, "close", self._enter)  # Even `should_stop` may close it, to recover.
        step = self._read_step()
        self._steps.session_started(step or 0)
        self.monitor.resumed_at(step)
        return session

    def _connect(self, connect: Callable[[], Any], master: str, config: Any) -> Any:
        monitor = self.monitor
        self._refuse_after_stall()
        self._drop_old_session()
        self._is_local = not workers.is_remote(master)
        if not self._is_local:
            workers.wait_for(master, config, monitor)
        if self._made:  # The worker is back, and restoring and compiling take as long as at the start.
            monitor.expect(RECOVERY, self._options.slow_timeout)
            self._end_reset_loop()
        session = self._call(connect)
        self._raw = self._call(RawSession, session, master, config, monitor)
        self._raw.watched_thread = threading.get_ident()
        if not self._made:
            monitor.expect(FIRST_STEP, self._options.startup_timeout)
        return session

    def _end_reset_loop(self) -> None:
        """Redoing lost steps is progress, so a loop is judged here: a session that goes on working is left alone."""
        idle, deadline = self.monitor.clock() - self._steps.best_at, self.monitor.timers.step_deadline
        if self._steps.resets >= RESETS_IN_A_LOOP and idle > deadline:
            self.monitor.give_up(RECOVERY, idle, deadline)

    def _drop_old_session(self) -> None:
        if self._raw is not None:
            with contextlib.suppress(tf.errors.OpError):
                self._raw.close()  # TensorFlow has not, if a hook's `after_create_session` failed.
            self._last_error = self._raw.last_error or self._last_error
            self._raw.watched_thread = None
            self._raw = None

    def _run(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._refuse_after_stall()
        if self._global_step is None:
            result = run(*args, **kwargs)
            self._steps.unnumbered_run_returned(self.monitor.clock())
            if self._endless:
                self.monitor.expect(EVALUATION, self._options.slow_timeout)
            else:
                self.monitor.beat()
            return result
        fetches = _identity(args[0] if args else kwargs.get("fetches"))
        if self._steps.is_aside(fetches):
            with self.monitor.phase("run", None, endless=True):
                result = run(*args, **kwargs)
        else:
            result = run(*args, **kwargs)
        self._has_run = True
        if self._steps.run_returned():
            self._count_steps(fetches)
        return result

    def _count_steps(self, fetches: Hashable) -> None:
        runs, step = self._steps.unread_runs, self._read_step()
        if step is None:
            return
        self._steps.step_read(step, fetches, self.monitor.clock())
        if step != self.monitor.timers.step or not self._steps.is_aside(fetches):
            self.monitor.beat(step, runs)
        if self.monitor.timers.unmoved_steps >= RUNS_STANDING_STILL:
            self.monitor.give_up(*self.monitor.read())
        self._summaries.write(self.monitor.pace.period, step)

    def _read_step(self) -> int | None:
        """Read in a run of its own: fetched with the train op, it could be the value before or after."""
        if self._global_step is None or self._raw is None:
            return None
        try:
            return int(self._raw.run(self._global_step))
        except (tf.errors.OpError, RuntimeError):  # The next run meets this too, where TensorFlow can recover.
            return None

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._raw is None or self._raw.watched_thread != threading.get_ident():
            return save(*args, **kwargs)
        with self.monitor.phase("checkpoint", self._options.slow_timeout):
            return save(*args, **kwargs)

    def _close(self, close: Callable[..., None], exception_type: type | None = None) -> None:
        if self.monitor.error is not None:
            exception_type = StallError  # So that no hook's `end` uses the cancelled session.
            tf_internals.abandon_queue_runners(self._session)
        if self._raw is not None:
            deadline = self.monitor.timers.step_deadline
            self._raw.close_within = min(deadline, CLOSE_AFTER_ERROR_SECONDS) if exception_type else deadline
        last_error = self._raw and self._raw.last_error
        ran_out = exception_type is None and isinstance(last_error, tf.errors.OutOfRangeError)
        if self._steps.unread_runs and self.monitor.error is None and (self._is_local or ran_out):
            self._count_steps(None)  # The supervisor compares the exact steps at which attempts fail.
        self.monitor.touch()
        self.monitor.expect("end", self._options.slow_timeout)
        try:
            self._enter(close, exception_type)
            if exception_type is None:
                self._summaries.flush()
                if ran_out and self._global_step is not None:
                    self._report_shortfall()
                self._disarm(finished=True)
        finally:
            self._disarm()

    def _report_shortfall(self) -> None:
        """An input that resumes at the checkpoint's step has nothing left when a finished job is run again."""
        folder, step = self._options.model_dir, self.monitor.timers.step or 0
        if not self._has_run and step and folder and storage.read_if_there(storage.join(folder, FINGERPRINT_FILE)):
            shortfall.nothing_to_do(f"the checkpoint, at step {step}, is at the end of the data")
        else:
            shortfall.input_ended(step, tf_internals.last_step(self._hooks), made_none=not self._has_run)

    def add_evidence(self, evidence: Evidence) -> None:
        raw, evidence.endless = self._raw, self._endless
        evidence.resets = self._steps.resets
        error = (raw and raw.last_error) or self._last_error
        if error is not None:
            evidence.details["last error"] = f"{type(error).__name__}: {str(error).strip()[:300]}"
        if self._steps.resets:
            evidence.details["session resets"] = self._steps.resets
        if raw is not None:
            raw.add_evidence(evidence)


def _identity(fetches: Any) -> Hashable:
    return tuple([fetch if isinstance(fetch, str) else id(fetch) for fetch in _flatten(fetches)])
