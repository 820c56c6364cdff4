"""The checkpoints that this process is writing. None is cut off by the script's end, or fails in silence.

Adapters report the saves of the libraries that they know. Any other save is recognized by its thread's stack.
"""

from __future__ import annotations

import contextlib
import io
import os
import threading
import time
from types import FrameType
from typing import Iterator

from ..base import failures, heartbeat
from ..base.output import log
from ..base.stacks import describe, read_frames
from . import diagnosis
from .first_batch import first_batch
from .monitor import TICK_SECONDS, Monitor
from .options import Options

KEPT_FOR_ROLLBACK = 2  # The weights can be NaN a step before the loss is, so the newest checkpoint may be spoilt.
_MAX_PATH_LENGTH = 100
_WRITABLE_FILE_TYPES = (io.BufferedWriter, io.BufferedRandom)

_unfinished_paths: dict[object, str] = {}  # Of the saves that have begun, by key.
# The failures since the latest save began.
_background_failures: list[str] = []  # The script may never hear of these.
_raised_failures: list[str] = []  # These were raised in the script, which may have caught them.


def begin(key: object, path: object) -> None:
    """A save has begun. `key` is any hashable object, to be passed to `end` as well."""
    first_batch.note_save()
    with heartbeat.lock:
        _unfinished_paths[key] = failures.shorten(failures.printable(str(path)), _MAX_PATH_LENGTH)
        _background_failures.clear()
        _raised_failures.clear()
        _report_unsaved()


def end(key: object, error: BaseException | None, in_background: bool) -> None:
    """A save has ended. It has succeeded if `error` is None."""
    with heartbeat.lock:
        path = _unfinished_paths.pop(key, "a checkpoint")
        if error is not None:
            failure = f"the save of {path} failed: {failures.summary_line(error)}"
            if in_background:
                _background_failures.append(failure)
            else:
                _raised_failures.append(failure)
        _report_unsaved()


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """Calls `begin` and `end` around a save that is complete when the block ends."""
    key = object()
    in_background = threading.current_thread().daemon
    begin(key, path)
    try:
        yield
    except BaseException as error:
        end(key, error, in_background)
        raise
    end(key, None, in_background)


def wait(options: Options) -> None:
    """Wait under the long deadline until no thread is saving. Raises StallError."""
    if not _is_any_thread_saving():
        return
    with Monitor(options) as monitor:
        monitor.expect(diagnosis.CHECKPOINT, options.slow_timeout)
        while _is_any_thread_saving():
            time.sleep(TICK_SECONDS)


def are_complete() -> bool:
    """Whether no save is under way, and the latest has not failed."""
    return not (_is_any_thread_saving() or _background_failures or _raised_failures)


def warn_of_caught_failure() -> None:
    """At the script's end, warn if its last save raised an error that it caught."""
    for failure in _raised_failures:
        log.warning("The script has ended without its last checkpoint: %s", failure)


def _report_unsaved() -> None:
    """Tell the supervisor what the process would leave unsaved if it exited now."""
    unfinished = [f"the save of {path} never finished" for path in _unfinished_paths.values()]
    problems = _background_failures + unfinished
    unsaved = problems[0] if problems else None
    heartbeat.report_lifecycle(unsaved=unsaved)


def _is_any_thread_saving() -> bool:
    other_threads = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    return bool(_unfinished_paths) or any(_is_saving(thread) for thread in other_threads)


def _is_saving(thread: threading.Thread) -> bool:
    thread_id = thread.ident or -1
    entries = read_frames(thread_id).get(thread_id, [])
    stack = [describe(frame, line) for frame, line in reversed(entries)]
    if not thread.daemon:
        return diagnosis.is_library_saving(stack)
    # A daemon may sleep forever in a function that is named like a save, so it must also hold an open file.
    return diagnosis.is_saving(stack) and any(_holds_open_file(frame) for frame, _ in entries)


def _holds_open_file(frame: FrameType) -> bool:
    values = list(frame.f_locals.values())
    return any(type(value) in _WRITABLE_FILE_TYPES and not value.closed for value in values)


os.register_at_fork(after_in_child=_unfinished_paths.clear)
