"""The checkpoints that this process is writing. None is cut off by the script's end, or fails in silence."""

from __future__ import annotations

import contextlib
import io
import os
import threading
import time
from typing import Iterator

from ..base import failures, heartbeat
from ..base.output import log
from ..base.stacks import describe, read_frames
from . import diagnosis
from .first_batch import first_batch
from .monitor import TICK_SECONDS, Monitor
from .options import Options

KEPT_FOR_ROLLBACK = 2  # The weights can be NaN a step before the loss is, so the newest may be spoilt.
_OPEN_FOR_WRITING = (io.BufferedWriter, io.BufferedRandom)
_under_way: dict[object, str] = {}  # The paths of the saves that libraries have begun.
_unseen: list[str] = []  # Since the last of them began: the failures in the background,
_caught: list[str] = []  # and those that were raised in the script.


def begin(key: object, path: object) -> None:
    first_batch.note_save()
    with heartbeat.lock:
        _under_way[key] = failures.shorten(failures.printable(str(path)), 100)
        _unseen.clear()
        _caught.clear()
        _report()


def end(key: object, error: BaseException | None, in_background: bool) -> None:
    with heartbeat.lock:
        path = _under_way.pop(key, "a checkpoint")
        if error is not None:
            failed = _unseen if in_background else _caught
            failed.append(f"the save of {path} failed: {failures.summary_line(error)}")
        _report()


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """For a save that is complete when the block ends."""
    key, in_background = object(), threading.current_thread().daemon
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
    """Whether every save that has begun has also succeeded."""
    return not (_is_any_thread_saving() or _unseen or _caught)


def warn_of_caught_failure() -> None:
    for failure in _caught:
        log.warning("The script has ended without its last checkpoint: %s", failure)


def _report() -> None:
    """If the process exits now, the supervisor must know what it has left unsaved."""
    unfinished = [f"the save of {path} never finished" for path in _under_way.values()]
    heartbeat.report_lifecycle(unsaved=next(iter(_unseen + unfinished), None))


def _is_any_thread_saving() -> bool:
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    return bool(_under_way) or any(map(_is_saving, others))


def _is_saving(thread: threading.Thread) -> bool:
    """A daemon may sleep forever in a function that is named like a save, so it must also hold an open file."""
    frames = next(iter(read_frames(thread.ident or -1).values()), [])
    stack = [describe(*entry) for entry in reversed(frames)]
    if not thread.daemon:
        return diagnosis.is_library_saving(stack)
    if not diagnosis.is_saving(stack):
        return False
    variables = [value for frame, _ in frames for value in list(frame.f_locals.values())]
    return any(type(value) in _OPEN_FOR_WRITING and not value.closed for value in variables)


os.register_at_fork(after_in_child=_under_way.clear)
