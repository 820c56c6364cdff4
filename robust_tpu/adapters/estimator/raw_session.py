"""One tf.Session under a monitor: its calls can be abandoned, and it can be probed for why it is stuck."""

from __future__ import annotations

import contextlib
import logging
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
from . import cpu, tf_internals, workers
from .input_wait import InputSampler
from .pipelines import hidden_iterators, input_ops, take_next
from .tf_internals import INFEED_THREAD, OUTFEED_THREAD, tf

# What a stall's diagnosis may take. The error is due within 2 s.
PING_SECONDS = 0.35
PROBE_SECONDS = 0.3  # For the input to give one more element.
CANCEL_SECONDS = 0.15
ANSWER_SECONDS = 0.9  # For a cancelled run to say where it was.
_ROUND_TRIPS = 6  # A ping or a probe takes several.
_RUNS_ON_A_TPU = 3  # The steps, the infeed and the outfeed.


class RawSession:
    def __init__(self, session: Any, master: str, config: Any, monitor: Monitor) -> None:
        self.watched_thread: int | None = None  # The one inside the MonitoredSession.
        self.close_within: float | None = None  # Set for the final close, which may be abandoned without an error.
        self.last_error: Exception | None = None
        self._close, self._graph = session.close, session.graph
        self._master, self._config, self._monitor = master, config, monitor
        self._stock_run, self._is_remote = session.run, workers.is_remote(master)
        began = time.monotonic()
        self._devices = session.list_devices()
        self._round_trip = time.monotonic() - began if self._is_remote else 0.0
        hidden = hidden_iterators(session.graph)
        self._input_ops = {op.name for op in [*input_ops(session.graph), *hidden]}
        self._errors_name_the_input = not self._is_remote and not hidden
        self._sampler = InputSampler(self._input_ops, monitor.pace, self._is_remote)
        self._has_infeed = self._cancelled = self._in_call = False
        self._blocked_in: queue.Queue[str | None] = queue.Queue()  # The op, for each cancelled run.
        self._patches = Patches()
        self._patches.wrap(session, "run", self._run)
        self._patches.wrap(session, "close", self._close_bounded)
        self.run = session.run
        self.close = session.close

    def cancel(self) -> None:
        """Close the session from outside, which ends the runs that can be ended."""
        if not self._cancelled:
            self._cancelled = True
            with contextlib.suppress(StallError, tf.errors.OpError):
                call_with_deadline(self._close, CANCEL_SECONDS, phase="cancel")

    def add_evidence(self, evidence: Evidence) -> None:
        """This cancels the session. Unless that is remote, the run's error then names the op that was blocked."""
        evidence.in_session_call = self._in_call
        evidence.details["devices"] = ", ".join(sorted({device.device_type for device in self._devices}))
        if self._is_remote:
            evidence.worker_silent = not self._master_answers()
        if evidence.worker_silent:
            evidence.details["master"] = self._master
        elif self._in_call and not workers.has_accelerator(self._devices):
            evidence.busy_without_accelerator = cpu.is_busy()
        may_be_input = evidence.in_session_call and not evidence.worker_silent and not input_thread(evidence.stacks)
        is_dry = may_be_input and self._input_is_dry()
        self.cancel()
        if may_be_input:
            evidence.blocked_on_input = self._was_in_input(is_dry) if self._errors_name_the_input else is_dry

    def _was_in_input(self, is_dry: bool) -> bool:
        try:
            for _ in range(_RUNS_ON_A_TPU if self._has_infeed else 1):
                if self._blocked_in.get(timeout=ANSWER_SECONDS) in self._input_ops:
                    return True
        except queue.Empty:  # A pipeline that spins may be slow to notice. So may one huge op.
            return is_dry
        return False

    def _input_is_dry(self) -> bool:
        """Whether asking for one more element blocks too. A run that takes nothing shows how slow the worker is."""
        if not self._input_ops or self._cancelled:
            return False
        nothing, element = tf_internals.add_to_finalized(self._graph, lambda: (tf.no_op(), take_next(self._graph)))
        began = time.monotonic()
        if not returns_within(lambda: self._stock_run(nothing), PROBE_SECONDS + _ROUND_TRIPS * self._round_trip):
            return False
        return not returns_within(lambda: self._stock_run(element), PROBE_SECONDS + time.monotonic() - began)

    def _master_answers(self) -> bool:
        patience = PING_SECONDS + _ROUND_TRIPS * self._round_trip
        try:
            call_with_deadline(lambda: workers.ping(self._master, self._config), patience, phase="ping")
        except (StallError, tf.errors.OpError):
            return False
        return True

    def _run(
        self,
        run: Callable[..., Any],
        fetches: Any,
        feed_dict: Any = None,
        options: Any = None,
        run_metadata: Any = None,
    ) -> Any:
        request = (fetches, feed_dict, options, run_metadata)
        if threading.get_ident() != self.watched_thread:
            return self._run_elsewhere(run, request)
        if self._sampler.is_due() and not self._has_infeed and tf_internals.is_hooked_run(fetches):
            return self._call(self._sampler.run, run, *request)
        if tf_internals.is_saver_run(fetches):
            with self._monitor.phase("checkpoint", self._monitor.options.slow_timeout):
                return self._call(run, *request)
        return self._call(run, *request)

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._cancelled:
            raise self._monitor.error or tf.errors.CancelledError(None, None, "The run was interrupted.")
        self._in_call = True
        try:
            return self._monitor.call(self._noting_errors, function, args)
        finally:
            self._in_call = False

    def _noting_errors(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            return function(*args)
        except Exception as error:
            self._note(error)
            raise

    def _note(self, error: Exception) -> None:
        if not self._cancelled:
            self.last_error = error
        else:
            self._blocked_in.put(getattr(getattr(error, "node_def", None), "name", None))

    def _run_elsewhere(self, run: Callable[..., Any], request: tuple[Any, ...]) -> Any:
        """On a TPU one run is many steps, and each batch that the feed threads move shows that it advances."""
        thread = threading.current_thread().name
        if thread not in (INFEED_THREAD, OUTFEED_THREAD):
            return run(*request)
        self._has_infeed = True
        try:
            sampled = thread == INFEED_THREAD and self._sampler.is_due()
            result = self._sampler.run(run, *request) if sampled else run(*request)
        except Exception as error:
            self._note(error)
            if self._cancelled:  # TPUEstimator ignores this error. Any other could be raised in place of ours.
                raise tf.errors.AbortedError(None, None, "The session was cancelled.") from error
            raise
        if not self._monitor.timers.unmoved_steps:
            self._monitor.touch()
        if thread == OUTFEED_THREAD and tf.nest.flatten(request[0]):  # With nothing to fetch, it waits for no step.
            self._monitor.warmed_up()
        return result

    def _close_bounded(self, close: Callable[[], None]) -> None:
        """With a dead worker `close` never returns: this is where a preempted job freezes."""
        if threading.get_ident() != self.watched_thread:
            return close()
        if self._cancelled:
            return self.cancel()
        self._patches.undo()
        if self.close_within is None:
            return self._call(close)
        try:
            with self._monitor.phase("close", float("inf")):
                call_with_deadline(close, self.close_within, phase="close")
        except StallError:
            log_later(logging.WARNING, "the session on %r did not close, and is left behind", self._master)
