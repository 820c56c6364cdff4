"""Leaving alone a resumed job that reads and drops old batches for longer than the start-up timeout.

Such a loop makes no call that an adapter sees, so it looks like a hang. Until the first step, a thread therefore reads
the integers on the main thread's stack now and then. If one of them keeps rising towards another that stands still, as
`step` does towards `start_step`, the loop is going to end, and it counts as progress. A loop that only spins does not.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import numbers
import os
import sys
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING, Any, Dict, Iterable, Iterator, NamedTuple

from ..base import heartbeat, threads
from ..base.deadline import AwakeClock
from ..base.messages import PhaseKind
from ..base.stacks import PACKAGE_FOLDER, is_standard, read_frames
from ..model_dir import layouts, listing, reports
from ..units import format_seconds
from . import requested

if TYPE_CHECKING:
    from .monitor import Monitor

_MAX_TIMEOUTS = 10  # Skipping may take this many times the start-up timeout.
_CHECKS_PER_TIMEOUT = 8
_MIN_IDLE_CHECKS = 3  # The stack is not read until this many checks in a row have found no progress.
_MIN_RISES = 2  # An integer is a counter once it has risen this many times in a row.
_MAX_FIELD_NAMES = 100
_FUNCTIONS_THAT_USE_LOCALS = {"locals", "vars", "eval", "exec"}


class Variable(NamedTuple):
    """A variable, a field such as `args.start`, or a constant in a function."""

    name: str
    function: str
    file: str


Integers = Dict[Variable, int]


class RisingCounter(NamedTuple):
    variable: Variable
    value: int


class SkipDetector:
    """Until the first step, keeps the start-up timeout from ending a script whose loop counts towards an end."""

    def __init__(self) -> None:
        self._is_started = False
        self._has_warned = False
        self._monitor: Monitor | None = None
        self._clock = AwakeClock(max_gap=2.0)
        self._seen_activity = 0  # The heartbeat's count, at the last check.
        self._first_checkpoints: listing.Listing | None = None

    def start(self, monitor: Monitor | None = None) -> None:
        """Report progress to the implicit watchdog's `monitor` or, while there is none, to the supervisor."""
        self._monitor = monitor
        if not self._is_started:
            self._is_started = True
            with contextlib.suppress(RuntimeError):  # Python is exiting.
                threads.start_unlisted(self._run)

    def reset(self) -> None:
        """Start afresh in a forked child, which does not have the thread."""
        vars(self).update(vars(SkipDetector()))

    def _run(self) -> None:
        threads.block_signals()
        while not _has_stepped() and not requested.is_worker_process():
            with contextlib.suppress(Exception):  # The script may change what is being read.
                self._check_while_idle()

    def _check_while_idle(self) -> None:
        """Report any rising counter as progress. Returns once there is progress of another kind."""
        tracker = CounterTracker()
        idle_since = self._clock()
        idle_checks = 0
        while True:
            self._stand_by()
            if _has_stepped() or not self._check_is_idle():
                return
            idle_checks += 1
            if idle_checks < _MIN_IDLE_CHECKS:
                continue
            now = self._clock()
            due_at = idle_since + _max_skipping_seconds()
            counter = tracker.update(integers_in(_main_thread_frames()), now, due_at)
            if counter is not None:
                self._report_progress()
                self._warn_once(counter, waited=now - idle_since)

    def _stand_by(self) -> None:
        """Sleep until the next check, in short stretches, because the script may change the timeout meanwhile."""
        began = self._clock()
        while self._clock() - began < _check_interval():
            time.sleep(min(_check_interval() / 10, 1.0))

    def _running_monitor(self) -> Monitor | None:
        monitor = self._monitor
        if monitor is None or monitor.stopped:
            return None
        return monitor

    def _check_is_idle(self) -> bool:
        """Whether the script has made no progress of late, outside a step loop, with no watchdog of its own."""
        beat = heartbeat.current()
        monitor = self._running_monitor()
        if monitor is not None:
            is_idle = monitor.read().idle > _check_interval() / 2
            return is_idle and beat.liveness.phase_kind is not PhaseKind.STEP

        has_been_active = beat.liveness.activity != self._seen_activity
        self._seen_activity = beat.liveness.activity
        has_own_watchdog = beat.liveness.phase is not None
        if has_been_active or has_own_watchdog or beat.lifecycle.waiting or beat.lifecycle.held_by:
            return False
        return reports.supervised_dir is not None and not self._has_saved(reports.supervised_dir)

    def _has_saved(self, folder: str) -> bool:
        """A script whose steps cannot be observed shows by its checkpoints that it trains."""
        files = listing.list_folder(folder)
        checkpoints = {path: files[path] for path in files if _may_be_checkpoint(path)}
        if self._first_checkpoints is None:
            self._first_checkpoints = checkpoints
        return checkpoints != self._first_checkpoints

    def _report_progress(self) -> None:
        monitor = self._running_monitor()
        if monitor is not None:
            monitor.touch()
        else:
            heartbeat.report_liveness(active=True)
            self._seen_activity = heartbeat.current().liveness.activity  # This report is not the script's activity.

    def _warn_once(self, counter: RisingCounter, waited: float) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        from ..base.output import log, logs  # Importing logging takes a while.

        name, function, file = counter.variable
        warning = (
            f"no step for {format_seconds(waited)}, but a loop is advancing, as when a resume is skipping old batches: "
            f"`{name}` is at {counter.value} in {function} ({file}). It may go on for "
            f"{format_seconds(_max_skipping_seconds())} in all. To resume faster, start the input at the saved step."
        )
        logs.put(log.warning, "%s", warning)


def _has_stepped() -> bool:
    liveness = heartbeat.current().liveness
    return liveness.step != liveness.first_step


def _may_be_checkpoint(path: str) -> bool:
    return not (layouts.OWN_FILES.search(path) or layouts.is_document(path) or path.endswith("/"))


def _startup_timeout() -> float:
    if requested.options is None:
        return math.inf
    return requested.options.startup_timeout


def _check_interval() -> float:
    return _startup_timeout() / _CHECKS_PER_TIMEOUT


def _max_skipping_seconds() -> float:
    return _MAX_TIMEOUTS * _startup_timeout()


def _main_thread_frames() -> list[FrameType]:
    main_thread = threading.main_thread().ident or 0
    return [frame for frame, _ in read_frames().get(main_thread, [])]


class CounterTracker:
    """Follows the integers on a stack from one reading to the next. It does no I/O, and reads no clock."""

    def __init__(self) -> None:
        self._previous: Integers = {}
        self._previous_at = 0.0
        self._rises: dict[Variable, int] = {}  # How many times in a row each has risen.
        self._fallen: set[Variable] = set()  # Such as the index of a loop that starts again and again.

    def update(self, integers: Integers, now: float, due_at: float) -> RisingCounter | None:
        """Take a new reading. Returns a counter that will reach one of the unchanged integers before `due_at`."""
        changes = {}
        for variable, value in integers.items():
            if variable in self._previous:
                changes[variable] = value - self._previous[variable]
        seconds = now - self._previous_at
        self._previous = integers
        self._previous_at = now

        self._fallen.update(variable for variable, change in changes.items() if change < 0)
        risen = [variable for variable, change in changes.items() if change > 0]
        self._rises = {variable: self._rises.get(variable, 0) + 1 for variable in risen}
        possible_ends = [integers[variable] for variable, change in changes.items() if change == 0]

        for variable in risen:
            if self._rises[variable] < _MIN_RISES or variable in self._fallen:
                continue
            value = integers[variable]
            value_when_due = value + changes[variable] * (due_at - now) / seconds
            if any(value < end <= value_when_due for end in possible_ends):
                return RisingCounter(variable, value)
        return None


def integers_in(frames: Iterable[FrameType]) -> Integers:
    """The integers that these frames' functions use. Python's own frames and this package's are left out."""
    integers = {}
    for frame in frames:
        code = frame.f_code
        if is_standard(code.co_filename) or code.co_filename.startswith(PACKAGE_FOLDER):
            continue
        for name, value in _named_values(frame):
            if issubclass(type(value), numbers.Integral):
                integers[Variable(name, code.co_name, code.co_filename)] = int(value)
    return integers


def _named_values(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """The constants and variables that a frame's code mentions, and such fields as `args.start` or `state["step"]`."""
    code = frame.f_code
    variables = {**frame.f_globals, **_locals_of(frame)}
    for constant in code.co_consts:
        if isinstance(constant, int):
            yield str(constant), constant

    strings = [constant for constant in code.co_consts if isinstance(constant, str)]
    field_names = [*code.co_names, *strings][:_MAX_FIELD_NAMES]
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names):
        if name not in variables:
            continue
        yield name, variables[name]
        fields = _fields_of(variables[name])
        for field_name in field_names:
            if field_name in fields:
                yield f"{name}.{field_name}", fields[field_name]


def _locals_of(frame: FrameType) -> dict[str, object]:
    """Read a frame's variables without keeping their values alive.

    Before Python 3.13, reading `f_locals` leaves a snapshot in the frame, which would keep old arrays on the device.
    """
    snapshot = frame.f_locals
    variables = dict(snapshot)
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED  # In a module, `f_locals` is the real namespace.
    is_in_use = frame.f_trace is not None or _FUNCTIONS_THAT_USE_LOCALS.intersection(frame.f_code.co_names)
    if sys.version_info < (3, 13) and is_function and not is_in_use:
        snapshot.clear()
    return variables


def _fields_of(value: object) -> dict[str, object]:
    """A dictionary's items or an object's attributes, read without running any of the object's own code."""
    if type(value) is dict:
        return value
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")
    return {}


skip_detector = SkipDetector()
os.register_at_fork(after_in_child=skip_detector.reset)
