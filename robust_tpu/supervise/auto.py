"""One call that guards every Estimator of a program."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from types import ModuleType, TracebackType
from typing import Any, Iterable

from .. import arguments
from ..errors import EXIT_BAD_DATA, EXIT_STALLED, RobustTPUError
from ..imports import after_import
from ..t5 import auto as t5

_ESTIMATORS = {
    "tensorflow_estimator.python.estimator.estimator": "Estimator",
    "tensorflow_estimator.python.estimator.tpu.tpu_estimator": "TPUEstimator",
}


def guard_all(
    *,
    step_timeout: float = 600,
    startup_timeout: float = 1800,
    grace: float | None = 60,
    require_device: str | None = None,
    tpu_type: str | None = None,
    ignore: Iterable[str] = (),
) -> None:
    """Guard and validate every Estimator and TPUEstimator of this process, as `robust-tpu run` does.

    The options are those of `guard`, which covers one estimator. Call this at the top of the script: it imports no
    TensorFlow, and T5's repairs must come before T5's import. From here on, an uncaught StallError ends the process
    at once with 75, a ConfigError with 78 and a CorpusError with 65. Nothing restarts it: `robust-tpu run` does.
    """
    ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    options: dict[str, Any] = {
        "step_timeout": arguments.seconds("step_timeout", step_timeout),
        "startup_timeout": arguments.seconds("startup_timeout", startup_timeout),
        "grace": None if grace is None else arguments.seconds("grace", grace),
        "require_device": None if require_device is None else arguments.device_type("require_device", require_device),
        "tpu_type": tpu_type,
        "ignore": ignore,
    }

    t5.install(tpu_type=tpu_type, ignore=ignore)
    for module_name, class_name in _ESTIMATORS.items():
        _guard_when_imported(module_name, class_name, options)
    if not isinstance(sys.excepthook, _ExitOnOurErrors):
        sys.excepthook = _ExitOnOurErrors()


def _guard_when_imported(module_name: str, class_name: str, options: dict[str, Any]) -> None:
    """The guard needs both modules whole, and either may be imported in the middle of the other."""
    awaited = {"tensorflow", module_name}

    def arrive(name: str, _: ModuleType) -> None:
        awaited.remove(name)
        if not awaited:
            from ..watch.guard import guard_class

            guard_class(getattr(sys.modules[module_name], class_name), **options)

    for name in tuple(awaited):
        after_import(name, functools.partial(arrive, name))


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


class _ExitOnOurErrors:
    """An excepthook that gives the library's errors their own exit codes."""

    def __init__(self) -> None:
        self._previous = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        self._previous(kind, error, traceback)
        ours = our_error(error)
        if ours is None or hasattr(sys, "ps1") or sys.flags.inspect:
            return
        code = ours[0]
        if code != EXIT_STALLED:
            sys.exit(code)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be None, or closed.
                stream.flush()
        os._exit(code)  # A normal exit would wait for the threads that are stuck.
