"""One tf.Session under a monitor: its calls can be abandoned, and it can be probed for why it is stuck."""

from __future__ import annotations

import contextlib
import logging
import math
import queue
import threading
import time
from typing import Any, Callable

from ...base.blocking import call_with_deadline, returns_within
from ...base.output import log_later
from ...base.patches import Patches
from ...errors import StallError
from ...watch.diagnosis import Evidence, input_thread
from ...watch.monitor import Monitor
from . import input_pipelines, tf_internals, workers
from .tf_internals import INFEED_THREAD, OUTFEED_THREAD, tf

# The time that each part of a stall's diagnosis may take. The StallError is due within 2 s of the deadline.
_PING_SECONDS = 0.35
_PROBE_SECONDS = 0.3  # For the input to give one more element.
_CANCEL_SECONDS = 0.15
_CANCELLED_RUN_SECONDS = 0.9  # For a cancelled run to fail, and so to name the op in which it was blocked.

_ROUND_TRIPS_PER_PROBE = 6  # A ping or a probe of a remote worker takes several.
_CONCURRENT_RUNS_ON_TPU = 3  # The steps, the infeed and the outfeed.


class RawSessionWatch:
    """Wraps `run` and `close` of the tf.Session that is inside a MonitoredSession."""

    def __init__(self, session: Any, master: str, config: Any, monitor: Monitor) -> None:
        self.watched_thread: int | None = None  # The thread that is in a method of the MonitoredSession.
        self.close_timeout: float | None = None  # Set for the final close, which may be abandoned without an error.
        self.last_error: Exception | None = None

        self._master = master
        self._config = config
        self._monitor = monitor
        self._graph = session.graph
        self._stock_run = session.run
        self._stock_close = session.close
        self._is_remote = workers.is_remote(master)

        began = time.monotonic()
        self._devices = session.list_devices()
        round_trip = time.monotonic() - began if self._is_remote else 0.0
        self._network_allowance = _ROUND_TRIPS_PER_PROBE * round_trip

        in_functions = input_pipelines.iterators_read_in_functions(self._graph)
        self._input_op_names = {op.name for op in input_pipelines.input_ops(self._graph) + in_functions}
        self._errors_name_input_ops = not self._is_remote and not in_functions
        self._sampler = input_pipelines.InputWaitSampler(self._input_op_names, monitor.pace, self._is_remote)

        self._has_infeed = False
        self._is_cancelled = False
        self._is_in_call = False
        self._blocked_ops: queue.Queue[str | None] = queue.Queue()  # For each cancelled run, the name of its op.

        self._patches = Patches()
        self._patches.wrap(session, "run", self._run)
        self._patches.wrap(session, "close", self._close)
        self.run = session.run
        self.close = session.close

    def cancel(self) -> None:
        """Close the session from outside, which ends the runs that can be ended."""
        if self._is_cancelled:
            return
        self._is_cancelled = True
        with contextlib.suppress(StallError, tf.errors.OpError):
            call_with_deadline(self._stock_close, _CANCEL_SECONDS, phase="cancel")

    # Running and closing.

    def _run(
        self,
        run: Callable[..., Any],
        fetches: Any,
        feed_dict: Any = None,
        options: Any = None,
        run_metadata: Any = None,
    ) -> Any:
        arguments = (fetches, feed_dict, options, run_metadata)
        if threading.get_ident() != self.watched_thread:
            return self._run_on_other_thread(run, *arguments)
        if self._sampler.is_due() and not self._has_infeed and tf_internals.is_users_run(fetches):
            return self._call_watched(self._sampler.run, run, *arguments)
        if tf_internals.is_saver_run(fetches):
            with self._monitor.phase("checkpoint", self._monitor.options.slow_timeout):
                return self._call_watched(run, *arguments)
        return self._call_watched(run, *arguments)

    def _run_on_other_thread(self, run: Callable[..., Any], fetches: Any, *args: Any) -> Any:
        """On a TPU one run is many steps, and each batch that the feed threads move shows that the run advances."""
        thread_name = threading.current_thread().name
        if thread_name not in (INFEED_THREAD, OUTFEED_THREAD):
            return run(fetches, *args)
        self._has_infeed = True
        try:
            if thread_name == INFEED_THREAD and self._sampler.is_due():
                result = self._sampler.run(run, fetches, *args)
            else:
                result = run(fetches, *args)
        except Exception as error:
            self._record_error(error)
            if self._is_cancelled:
                # TPUEstimator ignores an AbortedError. It could raise any other error in place of the StallError.
                raise tf.errors.AbortedError(None, None, "The session was cancelled.") from error
            raise
        if not self._monitor.timers.unmoved_steps:
            self._monitor.touch()
        if thread_name == OUTFEED_THREAD and tf.nest.flatten(fetches):  # An empty outfeed waits for no step.
            self._monitor.warmed_up()
        return result

    def _close(self, close: Callable[[], None]) -> None:
        """With a dead worker, `close` never returns: this is where a preempted job freezes."""
        if threading.get_ident() != self.watched_thread:
            close()
            return
        if self._is_cancelled:  # Cancelling has closed the session.
            return
        self._patches.undo()
        if self.close_timeout is None:
            self._call_watched(close)
            return
        try:
            with self._monitor.phase("close", math.inf):
                call_with_deadline(close, self.close_timeout, phase="close")
        except StallError:
            log_later(logging.WARNING, "the session on %r did not close, and is left behind", self._master)

    def _call_watched(self, function: Callable[..., Any], *args: Any) -> Any:
        """Make the call on the monitor's call thread, so that it can be abandoned."""
        if self._is_cancelled:
            raise self._monitor.error or tf.errors.CancelledError(None, None, "The run was interrupted.")
        self._is_in_call = True
        try:
            return self._monitor.call(self._call_and_record_error, function, args)
        finally:
            self._is_in_call = False

    def _call_and_record_error(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            return function(*args)
        except Exception as error:
            self._record_error(error)
            raise

    def _record_error(self, error: Exception) -> None:
        if self._is_cancelled:
            node = getattr(error, "node_def", None)
            self._blocked_ops.put(getattr(node, "name", None))
        else:
            self.last_error = error

    # Diagnosing a stall.

    def cancel_and_add_evidence(self, evidence: Evidence) -> None:
        """Cancelling is part of the diagnosis: in a local session, the run's error names the op that was blocked."""
        evidence.in_session_call = self._is_in_call
        self._add_evidence_about_worker(evidence)
        if not evidence.in_session_call or evidence.worker_silent or input_thread(evidence.stacks):
            self.cancel()
            return
        probe_blocks = self._input_probe_blocks()
        self.cancel()
        if self._errors_name_input_ops:
            evidence.blocked_on_input = self._was_blocked_in_input_op(default=probe_blocks)
        else:
            evidence.blocked_on_input = probe_blocks

    def _add_evidence_about_worker(self, evidence: Evidence) -> None:
        device_types = {device.device_type for device in self._devices}
        evidence.details["devices"] = ", ".join(sorted(device_types))
        if self._is_remote:
            evidence.worker_silent = not self._master_answers()
        if evidence.worker_silent:
            evidence.details["master"] = self._master
        elif self._is_in_call and not workers.has_accelerator(self._devices):
            evidence.busy_without_accelerator = workers.is_cpu_busy()

    def _master_answers(self) -> bool:
        timeout = _PING_SECONDS + self._network_allowance
        try:
            call_with_deadline(lambda: workers.ping(self._master, self._config), timeout, phase="ping")
        except (StallError, tf.errors.OpError):
            return False
        return True

    def _input_probe_blocks(self) -> bool:
        """Whether asking the input for one more element blocks too."""
        if not self._input_op_names or self._is_cancelled:
            return False
        tf_internals.unfinalize(self._graph)
        with self._graph.as_default():
            no_op = tf.no_op()
            probes = input_pipelines.add_probe_ops(self._graph)
        # A run that takes no input shows how slow the worker is.
        began = time.monotonic()
        if not returns_within(lambda: self._stock_run(no_op), _PROBE_SECONDS + self._network_allowance):
            return False
        no_op_seconds = time.monotonic() - began
        return not returns_within(lambda: self._stock_run(probes), _PROBE_SECONDS + no_op_seconds)

    def _was_blocked_in_input_op(self, default: bool) -> bool:
        """Whether the error of a cancelled run names an input op. `default` applies if a run does not end in time."""
        runs = _CONCURRENT_RUNS_ON_TPU if self._has_infeed else 1
        for _ in range(runs):
            try:
                op_name = self._blocked_ops.get(timeout=_CANCELLED_RUN_SECONDS)
            except queue.Empty:  # A spinning pipeline, or one huge op, may be slow to notice the cancellation.
                return default
            if op_name in self._input_op_names:
                return True
        return False
