"""Telling the supervisor when a StallError is held up on its way out, in a `with` or a `finally`.

Such cleanup often waits for the very thing that has hung. A script that has caught the error is left alone.
"""

from __future__ import annotations

import _thread
import ast
import contextlib
import functools
import linecache
import time
from types import FrameType, TracebackType

from ..base import heartbeat
from ..base.stacks import read_frames

_LOOK_SECONDS = 0.25


def follow(error: BaseException) -> None:
    """Call this as the error is raised."""
    with contextlib.suppress(RuntimeError):  # Python is exiting.
        _thread.start_new_thread(_keep_looking, (error,))


def _keep_looking(error: BaseException) -> None:
    while True:
        _stand_by()
        is_held_up = _is_held_up(error)
        heartbeat.report_liveness(cleaning_up=is_held_up)
        if not is_held_up:
            return


def _stand_by() -> None:
    time.sleep(_LOOK_SECONDS)


def _is_held_up(error: BaseException) -> bool:
    frames = [frame for stack in read_frames().values() for frame, _ in stack]
    if any(_exits_with(frame, error) for frame in frames):
        return True
    reached = error.__traceback__  # It begins with the outermost frame that the error has got to.
    return reached is not None and reached.tb_frame in frames and _is_in_finally(reached)


def _exits_with(frame: FrameType, error: BaseException) -> bool:
    if frame.f_code.co_name != "__exit__":
        return False
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]
    return any(value is error for value in values)


def _is_in_finally(reached: TracebackType) -> bool:
    frame = reached.tb_frame
    for statement in _tries_in(frame.f_code.co_filename):
        if frame.f_lineno in _lines(statement.finalbody) and reached.tb_lineno in _lines([statement]):
            return True
    return False


@functools.lru_cache(maxsize=8)
def _tries_in(file: str) -> list[ast.Try]:
    with contextlib.suppress(SyntaxError, ValueError):  # The file has changed since it was imported.
        return [node for node in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(node, ast.Try)]
    return []


def _lines(statements: list[ast.stmt]) -> set[int]:
    return {getattr(node, "lineno", 0) for statement in statements for node in ast.walk(statement)}
