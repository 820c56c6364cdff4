"""Telling the supervisor when a StallError is held up on its way out, in a `with` or a `finally`.

Such cleanup often waits for the very thing that has hung. A script that has caught the error is left alone.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import time
from types import FrameType, TracebackType

from ..base import heartbeat, threads
from ..base.stacks import read_frames

_POLL_SECONDS = 0.25


def report_while_held_up(error: BaseException) -> None:
    """Start a thread that follows `error` on its way out. Call this as the error is raised."""
    with contextlib.suppress(RuntimeError):  # Python is exiting.
        threads.start_unlisted(_poll, error)


def _poll(error: BaseException) -> None:
    while True:
        _stand_by()
        is_held_up = _is_held_up(error)
        heartbeat.report_liveness(cleaning_up=is_held_up)
        if not is_held_up:
            return


def _stand_by() -> None:
    """Its name keeps this thread out of stall reports: see `stacks.STANDING_BY`."""
    time.sleep(_POLL_SECONDS)


def _is_held_up(error: BaseException) -> bool:
    live_frames: list[FrameType] = []
    for stack in read_frames().values():
        live_frames += [frame for frame, _ in stack]
    if any(_is_exit_method_for(error, frame) for frame in live_frames):
        return True

    outermost = error.__traceback__  # A traceback begins with the outermost frame that the error has reached.
    return outermost is not None and outermost.tb_frame in live_frames and _is_in_finally(outermost)


def _is_exit_method_for(error: BaseException, frame: FrameType) -> bool:
    """Whether `frame` is that of a context manager's `__exit__`, which was given `error` by name or in `*args`."""
    if frame.f_code.co_name != "__exit__":
        return False
    for value in list(frame.f_locals.values()):
        if value is error:
            return True
        if type(value) is tuple and any(item is error for item in value):
            return True
    return False


def _is_in_finally(traceback: TracebackType) -> bool:
    """Whether the traceback's frame is now in the `finally` of a `try` inside which the error came."""
    frame = traceback.tb_frame
    for statement in _try_statements(frame.f_code.co_filename):
        if frame.f_lineno in _line_numbers(statement.finalbody) and traceback.tb_lineno in _line_numbers([statement]):
            return True
    return False


@functools.lru_cache(maxsize=8)
def _try_statements(file: str) -> list[ast.Try]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # The file has changed since it was imported.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Try)]


def _line_numbers(statements: list[ast.stmt]) -> set[int]:
    numbers: set[int] = set()
    for statement in statements:
        numbers.update(getattr(node, "lineno", 0) for node in ast.walk(statement))
    return numbers
