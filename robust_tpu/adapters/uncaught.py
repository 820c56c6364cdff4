"""Giving the library's uncaught errors their own exit codes."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from types import TracebackType

from ..errors import EXIT_BAD_DATA, RobustTPUError, StallError


def our_error(error: BaseException | None) -> tuple[int, BaseException] | None:
    """If `error` is the library's, or was raised from one that is: the exit code, and that error."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, RobustTPUError):
            return error.exit_code, error
        # Of an error in a dataset's generator, TensorFlow passes on only the text.
        if type(error).__module__.startswith("tensorflow.") and re.search(r"\bCorpusError: ", str(error)):
            return EXIT_BAD_DATA, error
        error = error.__cause__
    return None


class ExitOnOurErrors:
    """An excepthook, which calls the one before it."""

    def __init__(self) -> None:
        self._previous = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        self._previous(kind, error, traceback)
        ours = our_error(error)
        if ours is None or hasattr(sys, "ps1") or sys.flags.inspect:
            return
        code, error = ours
        if not isinstance(error, StallError):
            sys.exit(code)
        from ..watch import errands

        errands.finish(error.report)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be None, or closed.
                stream.flush()
        os._exit(code)  # A normal exit would wait for the threads that are stuck.
