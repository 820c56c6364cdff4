"""The kind of an uncaught error, and the exit code that it gets."""

from __future__ import annotations

import re
import sys
import traceback
from types import TracebackType
from typing import Callable, NamedTuple

from ..base import failures
from ..base.heartbeat import BAD_CONFIG, BAD_DATA, TRANSIENT, UNCLASSIFIED
from ..base.stacks import is_library
from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, EXIT_STALLED, RobustTPUError, StallError
from . import requested

_KINDS = {EXIT_BAD_CONFIG: BAD_CONFIG, EXIT_BAD_DATA: BAD_DATA, EXIT_STALLED: TRANSIENT}
_BAD_DATA_TYPE = re.compile(
    r"\.(DataLossError|BadZipFile|BadGzipFile|LZMAError|UnpicklingError|UnidentifiedImageError|UnicodeDecodeError)$"
    r"|^(zlib\.error|tarfile\.ReadError|google\.protobuf\.message\.DecodeError)$"
)
# TensorFlow's parsers and decoders raise InvalidArgumentError, and a generator's CorpusError arrives as text.
_BAD_DATA_TEXT = re.compile(
    rf"\bCorpusError: |{failures.EXAMPLE_PARSE_ERRORS}"
    r"|Invalid (JPEG|PNG)|jpeg::Uncompress failed|Unknown image file format"
    r"|Expect \d+ fields but have|could not correctly convert string"
)
listeners: list[Callable[[BaseException, int], None]] = []  # Each is told of an uncaught error and its exit code.


class Failure(NamedTuple):
    kind: str
    error: BaseException  # The one in the chain that decided the kind.
    exit_code: int | None = None  # None leaves it to Python.


def classify(uncaught: BaseException) -> Failure:
    for error in failures.chain(uncaught):
        if isinstance(error, RobustTPUError):
            return Failure(_KINDS.get(error.exit_code, UNCLASSIFIED), error, error.exit_code)
        if error.__cause__ is None:  # One of ours that the script was only handling is not at fault.
            break
    foreign = [error for error in failures.chain(uncaught) if not isinstance(error, RobustTPUError)]
    if failures.is_transient(uncaught):
        return Failure(TRANSIENT, uncaught)
    bad_data = next(filter(_is_bad_data, foreign), None)
    if bad_data is not None:
        return Failure(BAD_DATA, bad_data, EXIT_BAD_DATA)
    return Failure(BAD_CONFIG if type(uncaught).__module__.startswith("absl.flags") else UNCLASSIFIED, uncaught)


def place(error: BaseException) -> str:
    """The error's type, and the last line of the user's own code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_own_function(frame.filename, frame.name)] or frames
    return type(error).__name__ + "".join(f" in {frame.name}, line {frame.lineno}" for frame in own[-1:])


def is_own_function(file: str, function: str) -> bool:
    """Whether a frame is in the user's code. A comprehension is part of the function around it."""
    return not is_library(file) and function not in ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")


def _is_bad_data(error: BaseException) -> bool:
    if type(error).__name__ == "NanLossDuringTrainingError":  # An Estimator checks its loss itself.
        return requested.options is not None and requested.options.stop_on_nan
    if any(_BAD_DATA_TYPE.search(f"{parent.__module__}.{parent.__name__}") for parent in type(error).__mro__):
        return True
    if type(error).__module__.startswith("tensorflow."):
        return _BAD_DATA_TEXT.search(str(getattr(error, "message", error))) is not None
    return str(error).startswith(("DATA_LOSS:", "Compressed file ended before"))


class ExitOnKnownErrors:
    """An excepthook, which calls the one before it."""

    def __init__(self) -> None:
        self._previous = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._previous(kind, error, trace)
        _, error, code = classify(error)
        if hasattr(sys, "ps1") or sys.flags.inspect:
            return
        for tell in listeners:
            tell(error, code or 1)
        if code is None:
            return
        if not isinstance(error, StallError):
            sys.exit(code)
        from ..watch import reporting

        reporting.finish(error.report)
        failures.exit_at_once(code)  # A normal exit would wait for the threads that are stuck.
