"""What the supervisor is told of an uncaught error: its kind, exit code and place, and the files it may be about."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import traceback
from typing import Iterator, NamedTuple

from ..base import error_texts, failures, heartbeat, storage
from ..base.messages import ErrorKind, Failure, Meeting, Resource
from ..base.stacks import Frame, is_library, is_own_function
from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, EXIT_STALLED, RobustTPUError, StallError
from ..model_dir import reports
from ..watch import requested

_KIND_BY_EXIT_CODE = {
    EXIT_BAD_CONFIG: ErrorKind.BAD_CONFIG,
    EXIT_BAD_DATA: ErrorKind.BAD_DATA,
    EXIT_STALLED: ErrorKind.TRANSIENT,
}
_BAD_DATA_TYPE = re.compile(
    r"\.(DataLossError|BadZipFile|BadGzipFile|LZMAError|UnpicklingError|UnidentifiedImageError|UnicodeDecodeError)$"
    r"|^(zlib\.error|tarfile\.ReadError|google\.protobuf\.message\.DecodeError)$"
)
_JAX_RUNTIME_ERRORS = ("JaxRuntimeError", "XlaRuntimeError")
_RUNTIME_ERRORS = (*_JAX_RUNTIME_ERRORS, "OpError", "DistError")  # Also TensorFlow's, and torch.distributed's.
_WORD = re.compile(r"""[^\s"'`,;()\[\]{}<>]+""")

# A heartbeat must fit into one write to a pipe.
_MAX_PLACE_LENGTH = 100
_MAX_SOURCE_LENGTH = 200
_MAX_PATH_LENGTH = 150
_MAX_PATHS = 4


class Classified(NamedTuple):
    kind: ErrorKind
    error: BaseException  # The error in the chain that decided the kind.
    exit_code: int | None = None  # None leaves the exit code to Python.


class _Origin(NamedTuple):
    """The last line of the user's own code that an error passed through."""

    place: str  # The error's type, the function and the line.
    source: str | None  # The file, the line and the function.


def classify(uncaught: BaseException) -> Classified:
    """The kind of an error, and the exit code that it gets."""
    ours = _our_error_behind(uncaught)
    if ours is not None:
        kind = _KIND_BY_EXIT_CODE.get(ours.exit_code, ErrorKind.UNCLASSIFIED)
        return Classified(kind, ours, ours.exit_code)
    foreign = [error for error in failures.chain(uncaught) if not isinstance(error, RobustTPUError)]
    if failures.is_transient(uncaught) or any(_is_lost_slice(error) for error in foreign):
        return Classified(ErrorKind.TRANSIENT, uncaught)
    for error in foreign:
        if _is_bad_data(error):
            return Classified(ErrorKind.BAD_DATA, error, EXIT_BAD_DATA)
    if type(uncaught).__module__.startswith("absl.flags"):
        return Classified(ErrorKind.BAD_CONFIG, uncaught)
    return Classified(ErrorKind.UNCLASSIFIED, uncaught)


def describe(uncaught: BaseException) -> Failure:
    """All that the supervisor is told of an error."""
    kind, error, exit_code = classify(uncaught)
    origin = _origin(uncaught)
    failure = Failure("", kind, origin.place, exit_code, meeting=_meeting(error), source=origin.source)
    if isinstance(error, StallError):
        summary = failures.shorten(error.report.summary, failures.LINE_LIMIT)
        return failure._replace(error=summary, cause=error.report.code)

    summary = _summary_line(error)
    failure = failure._replace(
        error=summary,
        lost_peer=_is_lost_slice(error) or error_texts.LOST_PEER.search(summary) is not None,
        from_runtime=any(_has_class_named(link, _RUNTIME_ERRORS) for link in failures.chain(error)),
        exhausted=_exhausted_resource(error),
    )
    if _is_nan(error):
        return failure._replace(is_nan=True)
    if reports.supervised_dir is None or isinstance(error, RobustTPUError):
        return failure
    paths = _suspect_paths(uncaught, reports.supervised_dir, is_bad_data=kind is ErrorKind.BAD_DATA)
    return failure._replace(paths=paths)


# The kind of an error


def _our_error_behind(uncaught: BaseException) -> RobustTPUError | None:
    """The error itself or an explicit cause of it. One of ours that the script was only handling is not at fault."""
    for error in failures.chain(uncaught):
        if isinstance(error, RobustTPUError):
            return error
        if error.__cause__ is None:
            break
    return None


def _has_class_named(error: BaseException, class_names: tuple[str, ...]) -> bool:
    """Like `isinstance`, for the classes of a library that must not be imported."""
    return any(cls.__name__ in class_names for cls in type(error).__mro__)


def _is_lost_slice(error: BaseException) -> bool:
    if not _has_class_named(error, _JAX_RUNTIME_ERRORS):
        return False
    message = str(error)
    return bool(error_texts.DATA_LOSS.search(message) or error_texts.HALTED_SLICE.search(message))


def _is_nan(error: BaseException) -> bool:
    """An Estimator checks its loss for NaN itself, and a TPUEstimator its gradients too."""
    class_name = type(error).__name__
    if class_name == "InvalidArgumentError":
        return error_texts.NAN_TENSOR.search(str(error)) is not None
    return class_name == "NanLossDuringTrainingError"


def _is_bad_data(error: BaseException) -> bool:
    if _is_nan(error):
        return requested.options is not None and requested.options.stop_on_nan
    class_names = [f"{cls.__module__}.{cls.__name__}" for cls in type(error).__mro__]
    if any(_BAD_DATA_TYPE.search(name) for name in class_names):
        return True
    if type(error).__module__.startswith("tensorflow."):
        message = str(getattr(error, "message", error))
        return error_texts.UNPARSED_DATA.search(message) is not None
    message = str(error)
    return bool(error_texts.DATA_LOSS.search(message) or error_texts.TRUNCATED_FILE.search(message))


def _exhausted_resource(error: BaseException) -> Resource | None:
    for link in failures.chain(error):
        message = str(link)
        if error_texts.FULL_DISK.search(message):
            return Resource.DISK
        if error_texts.DEVICE_MEMORY.search(message):
            return Resource.DEVICE_MEMORY
        if isinstance(link, MemoryError):
            return Resource.HOST_MEMORY
    return None


# Its text and its place


def _summary_line(error: BaseException) -> str:
    """For a DataLossError of TensorFlow, this searches the input files for the damage."""
    if type(error).__name__ == "DataLossError" and "tensorflow" in sys.modules:
        from ..adapters.estimator.data_loss import find_damage

        heartbeat.report_liveness(active=True)  # The search takes a while.
        damage = find_damage(error)
        if damage is not None:
            return failures.shorten(f"DataLossError: {damage}", failures.LINE_LIMIT)
    line = failures.summary_line(error)
    if "CorpusError: " in line:  # A library has wrapped it in an error of its own.
        return line[line.index("CorpusError: ") :]
    return line


def _origin(error: BaseException) -> _Origin:
    class_name = type(error).__name__
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return _Origin(class_name[:_MAX_PLACE_LENGTH], source=None)
    own_frames = [frame for frame in frames if is_own_function(frame.filename, frame.name)]
    last = own_frames[-1] if own_frames else frames[-1]
    place = f"{class_name} in {last.name}, line {last.lineno}"
    source = failures.printable(f"{last.filename}:{last.lineno} in {last.name}")
    return _Origin(place[:_MAX_PLACE_LENGTH], failures.shorten(source, _MAX_SOURCE_LENGTH))


def _meeting(error: BaseException) -> Meeting | None:
    """The kind of wait for the other hosts in which the error was raised, if any."""
    from ..watch import diagnosis

    frames = traceback.extract_tb(error.__traceback__)
    return diagnosis.meeting_in([Frame(frame.filename, frame.lineno or 0, frame.name) for frame in frames])


# The checkpoints that it may be about


def _suspect_paths(uncaught: BaseException, model_dir: str, is_bad_data: bool) -> list[str]:
    """The paths in `model_dir` that the error's messages name, or that the failing code was working on."""
    paths: list[str] = []
    with contextlib.suppress(Exception):  # Objects of any kind must pass.
        for error in failures.chain(uncaught):
            values = [*_WORD.findall(str(error)), *_values_at_fault(error, is_bad_data)]
            found = [_as_checkpoint_path(value, model_dir) for value in values]
            paths.extend(path for path in found if path is not None and len(path) <= _MAX_PATH_LENGTH)
    distinct_paths = list(dict.fromkeys(paths))
    return distinct_paths[:_MAX_PATHS]


def _values_at_fault(error: BaseException, is_bad_data: bool) -> Iterator[object]:
    """The values of the variables along the error's traceback, from the innermost frame outwards.

    In the script's own frames, only those of the failing statement count, unless the error is bad data. Its other
    variables may name a checkpoint that it restored long ago.
    """
    from ..watch.implicit.bytecode import values_in_statement

    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        if is_bad_data or is_library(frame.f_code.co_filename):
            yield from list(frame.f_locals.values())
        else:
            yield from values_in_statement(frame)


def _as_checkpoint_path(value: object, model_dir: str) -> str | None:
    """If `value` is a path or an open file in `model_dir` that may be a checkpoint, its path relative to that."""
    if isinstance(value, io.IOBase):
        value = getattr(value, "name", None)
    if not isinstance(value, (str, os.PathLike)):
        return None
    path = str(os.fspath(value)).rstrip(".:/")
    if "\0" in path:
        return None
    root = storage.join(_resolve(model_dir), "")
    path = _resolve(path)
    if not path.startswith(root):
        return None
    relative_path = path[len(root) :]
    if not re.search(r"\d", relative_path):  # Without a number, it has no older checkpoint to go back to.
        return None
    return relative_path


def _resolve(path: str) -> str:
    if storage.is_remote(path):
        return path
    return os.path.realpath(path)
