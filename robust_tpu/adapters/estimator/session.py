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
from ...watch import interrupt, shortfall
from ...watch.diagnosis import EVALUATION, RESETS_IN_A_LOOP, Evidence
from ...watch.monitor import Adapter, Monitor
from ...watch.options import Options
from ...watch.timers import FIRST_STEP, RECOVERY
from . import input_pipelines, signal_handlers, tf_internals, workers
from .progress import PaceSummaries, StepTracker, fetches_key
from .raw_session import RawSessionWatch
from .tf_internals import tf

_CLOSE_AFTER_ERROR_SECONDS = 5.0
_MAX_UNMOVED_STEPS = 10_000  # So many runs of a train op that leave `global_step` unchanged are a stall at once.
_MAX_ERROR_CHARACTERS = 300


class SessionWatch(Adapter):
    """Watches a MonitoredSession. Time counts only inside the session's methods, not in the code between them.

    Under `guard`, it uses guard's monitor instead of making one, and that monitor watches the code in between too.
    """

    monitor: Monitor  # Set when the first tf.Session is about to be created.

    def __init__(self, context: tf_internals.SessionContext, options: Options, guard_monitor: Monitor | None) -> None:
        self._context = context
        self._session = context.session
        self._options = dataclasses.replace(options, model_dir=options.model_dir or context.model_dir)
        self._guard_monitor = guard_monitor
        self._owns_monitor = guard_monitor is None
        self._global_step = tf.train.get_global_step() if context.is_training else None
        self._is_endless = context.is_unbounded_evaluation and input_pipelines.is_endless(tf.get_default_graph())

        self._is_armed = False
        self._has_started = False  # The MonitoredSession's constructor has succeeded. Any further start is a recovery.
        self._has_run = False
        self._is_local = False
        self._raw: RawSessionWatch | None = None
        self._last_error: BaseException | None = None

        self._steps = StepTracker()
        self._summaries = PaceSummaries(self._options.model_dir)
        self._watched_thread_lock = threading.Lock()
        self._restore_ctrl_c = signal_handlers.remember_ctrl_c()
        self._patches = Patches()

    def install(self) -> None:
        """Wrap the session's methods. The wrappers keep this object alive until the session is closed."""
        if self._is_endless:
            shortfall.warn_of_endless_evaluation("steps")
        tf_internals.wrap_life_cycle(
            self._patches, self._context, start=self._start, connect=self._connect, save=self._save, close=self._close
        )

    # What the monitor asks of an adapter.

    def cancel(self) -> None:
        raw = self._raw
        if raw is not None:
            raw.cancel()

    def add_evidence(self, evidence: Evidence) -> None:
        raw = self._raw  # Read once, since the watched thread may replace it.
        evidence.endless = self._is_endless
        evidence.resets = self._steps.resets
        error = self._last_error
        if raw is not None and raw.last_error is not None:
            error = raw.last_error
        if error is not None:
            message = str(error).strip()[:_MAX_ERROR_CHARACTERS]
            evidence.details["last error"] = f"{type(error).__name__}: {message}"
        if self._steps.resets:
            evidence.details["session resets"] = self._steps.resets
        if raw is not None:
            raw.cancel_and_add_evidence(evidence)

    # Arming the monitor, and running its clock.

    def _arm(self) -> None:
        self._is_armed = True
        self.monitor = self._guard_monitor or Monitor(self._options, work="session")
        self.monitor.attach(self, self._options)
        self.monitor.expect("session creation", self._options.startup_timeout)
        if self._owns_monitor:
            self.monitor.pause()
        for method in ("run", "run_step_fn"):
            self._patches.wrap(self._session, method, functools.partial(self._call_with_clock_running, self._run))
        for hook, method in tf_internals.calls_in_other_sessions(self._context.hooks):
            self._patches.wrap(hook, method, self._call_on_call_thread)

    def _disarm(self, finished: bool = False) -> None:
        self._patches.undo()
        self._restore_ctrl_c()
        if self._owns_monitor:
            self.monitor.stop(finished)

    def _call_on_call_thread(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make the call in such a way that a stall raises here, even if the call never returns."""
        return self.monitor.call(scopes.carry(lambda: function(*args, **kwargs)))

    def _call_with_clock_running(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a method of the session. One thread at a time is watched, and nested calls go straight through."""
        monitor = self.monitor
        if not self._watched_thread_lock.acquire(blocking=False):
            return method(*args, **kwargs)
        try:
            if self._raw is not None:
                self._raw.watched_thread = threading.get_ident()
            if self._owns_monitor:
                monitor.resume()
            try:
                return method(*args, **kwargs)
            except SystemError as error:
                interrupt.raise_if_wrapped(error)
                raise
        except StallError as error:
            is_own_stall = monitor.error is not None and error.report is monitor.error.report
            if self._owns_monitor and is_own_stall:
                monitor.stop()
            raise
        finally:
            if self._raw is not None:
                self._raw.watched_thread = None
            if self._owns_monitor:
                monitor.pause()
            self._watched_thread_lock.release()

    def _raise_if_stalled(self) -> None:
        """Keep training from going on after a stall.

        TensorFlow swallows the errors of `close`, and a thread that was abandoned may wake up.
        """
        if self.monitor.error is not None:
            self.monitor.check()
            raise self.monitor.error
        if not self._owns_monitor and self.monitor.stopped:
            raise tf.errors.CancelledError(None, None, "The run was interrupted.")

    # Creating a session, at the start and for each recovery.

    def _start(self, start: Callable[[], Any]) -> Any:
        """Wraps the creation of a tf.Session together with the hooks' `after_create_session`."""
        if self._is_armed:
            self._steps.resets += 1
        else:
            self._arm()
        try:
            session = self._call_with_clock_running(self._start_and_read_step, start)
        except BaseException as error:
            self._last_error = error
            if not self._has_started and not self._will_retry(error):
                self._disarm()  # The constructor fails, so nobody will close the session.
            raise
        if not self._has_started:
            self._has_started = True
            self._steps.note_progress(self.monitor.clock())
        return session

    def _will_retry(self, error: BaseException) -> bool:
        """Whether TensorFlow will answer this error by creating another session."""
        if isinstance(self._session, tf.train.SingularMonitoredSession):
            return False
        return isinstance(error, (tf.errors.AbortedError, tf.errors.UnavailableError))

    def _start_and_read_step(self, start: Callable[[], Any]) -> Any:
        session = start()
        # Even `should_stop` may close the session, in order to recover.
        Patches().wrap(session, "close", self._call_with_clock_running)
        step = self._read_step()
        self._steps.begin_session(step or 0)
        self.monitor.resumed_at(step)
        return session

    def _connect(self, connect: Callable[[], Any], master: str, config: Any) -> Any:
        """Wraps the creation of a tf.Session alone."""
        self._raise_if_stalled()
        self._close_old_session()
        self._is_local = not workers.is_remote(master)
        if not self._is_local:
            workers.wait_for(master, config, self.monitor)
        if self._has_started:  # The worker is back. Restoring and compiling take as long as at the start.
            self.monitor.expect(RECOVERY, self._options.slow_timeout)
            self._give_up_if_in_reset_loop()
        session = self._call_on_call_thread(connect)
        self._raw = self._call_on_call_thread(RawSessionWatch, session, master, config, self.monitor)
        self._raw.watched_thread = threading.get_ident()
        if not self._has_started:
            self.monitor.expect(FIRST_STEP, self._options.startup_timeout)
        return session

    def _give_up_if_in_reset_loop(self) -> None:
        """Redoing lost steps is progress, so a loop is judged only at a reset: a working session is left alone."""
        idle = self.monitor.clock() - self._steps.best_at
        deadline = self.monitor.timers.step_deadline
        if self._steps.resets >= RESETS_IN_A_LOOP and idle > deadline:
            self.monitor.declare_stall(RECOVERY, idle, deadline)

    def _close_old_session(self) -> None:
        """TensorFlow leaves a session open if a hook's `after_create_session` has failed."""
        if self._raw is None:
            return
        with contextlib.suppress(tf.errors.OpError):
            self._raw.close()
        self._last_error = self._raw.last_error or self._last_error
        self._raw.watched_thread = None
        self._raw = None

    # Running and saving.

    def _run(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._raise_if_stalled()
        if self._global_step is None:
            result = run(*args, **kwargs)
            self._report_unnumbered_run()
            return result
        fetches = args[0] if args else kwargs.get("fetches")
        key = fetches_key(fetches)
        if self._steps.is_side_run(key):
            with self.monitor.phase("run", None, endless=True):
                result = run(*args, **kwargs)
        else:
            result = run(*args, **kwargs)
        self._has_run = True
        self._steps.count_run()
        if self._steps.should_read_step():
            self._read_and_report_step(key)
        return result

    def _report_unnumbered_run(self) -> None:
        self._steps.count_unnumbered_run(self.monitor.clock())
        if self._is_endless:
            self.monitor.expect(EVALUATION, self._options.slow_timeout)
        else:
            self.monitor.beat()

    def _read_and_report_step(self, fetches: Hashable) -> None:
        runs = self._steps.unread_runs
        step = self._read_step()
        if step is None:
            return
        self._steps.note_step(step, fetches, self.monitor.clock())
        if step != self.monitor.timers.step or not self._steps.is_side_run(fetches):
            self.monitor.beat(step, runs)
        if self.monitor.timers.unmoved_steps >= _MAX_UNMOVED_STEPS:
            self.monitor.declare_stall(*self.monitor.read())
        self._summaries.write(self.monitor.pace.period, step)

    def _read_step(self) -> int | None:
        """Read the step in a run of its own. Fetched with the train op, it could be the value before or after."""
        if self._global_step is None or self._raw is None:
            return None
        try:
            return int(self._raw.run(self._global_step))
        except (tf.errors.OpError, RuntimeError):  # The next run gets the error too, and there TensorFlow can recover.
            return None

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps the work of a CheckpointSaverHook."""
        if self._raw is None or self._raw.watched_thread != threading.get_ident():
            return save(*args, **kwargs)
        with self.monitor.phase("checkpoint", self._options.slow_timeout):
            return save(*args, **kwargs)

    # Closing.

    def _close(self, close: Callable[..., None], exception_type: type | None = None) -> None:
        """Wraps the hooks' `end` and the final close."""
        if self.monitor.error is not None:
            exception_type = StallError  # TensorFlow then skips the hooks' `end`, which could use the closed session.
            tf_internals.abandon_queue_runners(self._session)
        has_failed = exception_type is not None
        self._set_close_timeout(has_failed)
        input_has_ended = not has_failed and self._last_run_was_out_of_range()
        can_read_step = self.monitor.error is None and (self._is_local or input_has_ended)
        if self._steps.unread_runs and can_read_step:
            self._read_and_report_step(fetches=None)  # The supervisor compares the exact steps at which attempts fail.
        self.monitor.touch()
        self.monitor.expect("end", self._options.slow_timeout)
        try:
            self._call_with_clock_running(close, exception_type)
            if not has_failed:
                self._summaries.flush()
                if input_has_ended and self._global_step is not None:
                    self._report_end_of_input()
                self._disarm(finished=True)
        finally:
            self._disarm()

    def _set_close_timeout(self, has_failed: bool) -> None:
        if self._raw is None:
            return
        timeout = self.monitor.timers.step_deadline
        if has_failed:
            timeout = min(timeout, _CLOSE_AFTER_ERROR_SECONDS)
        self._raw.close_timeout = timeout

    def _last_run_was_out_of_range(self) -> bool:
        return self._raw is not None and isinstance(self._raw.last_error, tf.errors.OutOfRangeError)

    def _report_end_of_input(self) -> None:
        """An input that resumes at the checkpoint's step has nothing left when a finished job is run again."""
        step = self.monitor.timers.step or 0
        if step and not self._has_run and self._input_resumes():
            shortfall.warn_of_no_steps(f"the checkpoint, at step {step}, is at the end of the data")
        else:
            shortfall.report_input_ended(step, tf_internals.last_step(self._context.hooks), made_none=not self._has_run)

    def _input_resumes(self) -> bool:
        """Whether the input is a dataset of ours that resumes. Those leave a fingerprint in the model folder."""
        folder = self._options.model_dir
        if not folder:
            return False
        return bool(storage.read_if_there(storage.join(folder, FINGERPRINT_FILE)))
