"""Which files in the model folder an uncaught error may be about."""

from __future__ import annotations

import contextlib
import io
import os
import re
import traceback
from typing import Iterator

from ..base import failures, storage
from ..base.stacks import is_library

_MOST_PATHS, _LONGEST_PATH = 4, 150  # A heartbeat must fit into one write to a pipe.
_WORD = re.compile(r"""[^\s"'`,;()\[\]{}<>]+""")


def paths_in(uncaught: BaseException, model_dir: str, is_bad_data: bool) -> list[str]:
    """Those that its messages name, or that the failing code was working on, relative to the folder."""
    found: dict[str, None] = {}
    with contextlib.suppress(Exception):  # Objects of any kind must pass.
        for error in failures.chain(uncaught):
            values = [*_WORD.findall(str(error)), *_values_at_fault(error, is_bad_data)]
            found.update(dict.fromkeys(filter(None, (_within(model_dir, value) for value in values))))
    return [path for path in found if len(path) <= _LONGEST_PATH][:_MOST_PATHS]


def _values_at_fault(error: BaseException, is_bad_data: bool) -> Iterator[object]:
    """The script's other variables may name a checkpoint that it restored long ago, so they count only for bad data."""
    from ..watch.implicit.bytecode import named_in_statement

    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_bad_data or is_library(frame.f_code.co_filename):
            yield from list(frame.f_locals.values())
        else:
            yield from named_in_statement(frame)


def _within(model_dir: str, value: object) -> str | None:
    if isinstance(value, io.IOBase):
        value = getattr(value, "name", None)
    if not isinstance(value, (str, os.PathLike)):
        return None
    path = str(os.fspath(value)).rstrip(".:/")
    if "\0" in path:
        return None
    root = storage.join(_resolved(model_dir), "")
    path = _resolved(path)
    name = path[len(root) :] if path.startswith(root) else ""
    return name if re.search(r"\d", name) else None  # Without a number, it has no older checkpoint.


def _resolved(path: str) -> str:
    return path if storage.is_remote(path) else os.path.realpath(path)
