"""The kind of an uncaught error, and the exit code that it gets."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from types import TracebackType
from typing import Callable, NamedTuple

from ..base import causes, error_texts, failures, heartbeat
from ..base.messages import ErrorKind, Failure, Meeting, Resource
from ..base.stacks import Frame, is_own_function
from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, EXIT_STALLED, RobustTPUError, StallError
from ..model_dir import reports
from ..watch import requested
from . import suspects

_KINDS = {EXIT_BAD_CONFIG: ErrorKind.BAD_CONFIG, EXIT_BAD_DATA: ErrorKind.BAD_DATA, EXIT_STALLED: ErrorKind.TRANSIENT}
_BAD_DATA_TYPE = re.compile(
    r"\.(DataLossError|BadZipFile|BadGzipFile|LZMAError|UnpicklingError|UnidentifiedImageError|UnicodeDecodeError)$"
    r"|^(zlib\.error|tarfile\.ReadError|google\.protobuf\.message\.DecodeError)$"
)
_JAX_RUNTIME_ERRORS = ("JaxRuntimeError", "XlaRuntimeError")
_RUNTIME_ERRORS = (*_JAX_RUNTIME_ERRORS, "OpError", "DistError")  # Also TensorFlow's, and torch.distributed's.
listeners: list[Callable[[BaseException, int], None]] = []  # Each is told of an uncaught error and its exit code.


class Classified(NamedTuple):
    kind: ErrorKind
    error: BaseException  # The one in the chain that decided the kind.
    exit_code: int | None = None  # None leaves it to Python.


def classify(uncaught: BaseException) -> Classified:
    for error in failures.chain(uncaught):
        if isinstance(error, RobustTPUError):
            return Classified(_KINDS.get(error.exit_code, ErrorKind.UNCLASSIFIED), error, error.exit_code)
        if error.__cause__ is None:  # One of ours that the script was only handling is not at fault.
            break
    foreign = [error for error in failures.chain(uncaught) if not isinstance(error, RobustTPUError)]
    if failures.is_transient(uncaught) or any(map(_is_lost_slice, foreign)):
        return Classified(ErrorKind.TRANSIENT, uncaught)
    bad_data = next(filter(_is_bad_data, foreign), None)
    if bad_data is not None:
        return Classified(ErrorKind.BAD_DATA, bad_data, EXIT_BAD_DATA)
    if type(uncaught).__module__.startswith("absl.flags"):
        return Classified(ErrorKind.BAD_CONFIG, uncaught)
    return Classified(ErrorKind.UNCLASSIFIED, uncaught)


def describe(uncaught: BaseException) -> Failure:
    """All that the supervisor is told of an error."""
    kind, error, exit_code = classify(uncaught)
    place, source = _place(uncaught)
    meeting = _meeting(error)
    if isinstance(error, StallError):
        summary = failures.shorten(error.report.summary, failures.LINE_LIMIT)
        return Failure(summary, kind, place, exit_code, cause=error.report.code, meeting=meeting, source=source)
    line = _summary_line(error)
    lost_peer = _is_lost_slice(error) or error_texts.LOST_PEER.search(line) is not None
    from_runtime = any(_is_one_of(link, _RUNTIME_ERRORS) for link in failures.chain(error))
    failure = Failure(line, kind, place, exit_code, lost_peer=lost_peer, from_runtime=from_runtime, meeting=meeting)
    failure = failure._replace(
        source=source, exhausted=next(filter(None, map(_exhausted, failures.chain(error))), None)
    )
    if _is_nan(error):
        return failure._replace(is_nan=True)
    if reports.supervised_dir is None or isinstance(error, RobustTPUError):
        return failure
    return failure._replace(paths=suspects.paths_in(uncaught, reports.supervised_dir, kind is ErrorKind.BAD_DATA))


def _meeting(error: BaseException) -> Meeting | None:
    from ..watch import diagnosis

    calls = traceback.extract_tb(error.__traceback__)
    return diagnosis.meeting_in([Frame(call.filename, call.lineno or 0, call.name) for call in calls])


def _summary_line(error: BaseException) -> str:
    if type(error).__name__ == "DataLossError" and "tensorflow" in sys.modules:
        from ..adapters.estimator.data_loss import find_damage

        heartbeat.report_liveness(active=True)  # The search takes a while.
        damage = find_damage(error)
        if damage is not None:
            return failures.shorten(f"DataLossError: {damage}", failures.LINE_LIMIT)
    line = failures.summary_line(error)
    return line[max(line.find("CorpusError: "), 0) :]


def _place(error: BaseException) -> tuple[str, str | None]:
    """The error's type with the last line of the user's own code that it passed through, and that line's file."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_own_function(frame.filename, frame.name)] or frames
    if not own:
        return type(error).__name__[:100], None
    last = own[-1]
    source = failures.shorten(failures.printable(f"{last.filename}:{last.lineno} in {last.name}"), 200)
    return f"{type(error).__name__} in {last.name}, line {last.lineno}"[:100], source


def _exhausted(error: BaseException) -> Resource | None:
    if error_texts.FULL_DISK.search(str(error)):
        return Resource.DISK
    if error_texts.DEVICE_MEMORY.search(str(error)):
        return Resource.DEVICE_MEMORY
    return Resource.HOST_MEMORY if isinstance(error, MemoryError) else None


def _is_one_of(error: BaseException, class_names: tuple[str, ...]) -> bool:
    return any(parent.__name__ in class_names for parent in type(error).__mro__)


def _is_lost_slice(error: BaseException) -> bool:
    texts = (error_texts.DATA_LOSS, error_texts.HALTED_SLICE)
    return _is_one_of(error, _JAX_RUNTIME_ERRORS) and any(text.search(str(error)) for text in texts)


def _is_nan(error: BaseException) -> bool:
    """An Estimator checks its loss itself, and a TPUEstimator its gradients too."""
    name = type(error).__name__
    is_in_tensor = name == "InvalidArgumentError" and error_texts.NAN_TENSOR.search(str(error)) is not None
    return is_in_tensor or name == "NanLossDuringTrainingError"


def _is_bad_data(error: BaseException) -> bool:
    if _is_nan(error):
        return requested.options is not None and requested.options.stop_on_nan
    if any(_BAD_DATA_TYPE.search(f"{parent.__module__}.{parent.__name__}") for parent in type(error).__mro__):
        return True
    if type(error).__module__.startswith("tensorflow."):
        return error_texts.UNPARSED_DATA.search(str(getattr(error, "message", error))) is not None
    return any(text.search(str(error)) for text in (error_texts.DATA_LOSS, error_texts.TRUNCATED_FILE))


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
        _finish_writing(error)
        failures.exit_at_once(code)  # A normal exit would wait for the threads that are stuck.


def _finish_writing(stall: StallError) -> None:
    """Wait for the stall's report, and for a checkpoint that is being written unless that is what has stalled."""
    from ..watch import implicit, reporting, saves

    reporting.finish(stall.report)
    implicit.watchdog.close()
    if stall.report.code != causes.CHECKPOINT.code and requested.options is not None:
        with contextlib.suppress(StallError):
            saves.wait(requested.options)
