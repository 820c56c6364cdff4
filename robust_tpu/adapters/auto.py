"""`guard_all`, and the table of adapters that it installs as the program imports their libraries.

This is imported before a supervised script's first line, so it imports nothing heavy.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from types import ModuleType
from typing import Iterable

from ..base import arguments
from ..base.imports import after_import
from ..base.storage import PathLike
from ..watch.options import GRACE, REPORT_EVERY, STARTUP_TIMEOUT, STEP_TIMEOUT, OnStall, Options
from . import uncaught
from .t5 import repairs

# By import name, the function that is called with that module and the options.
_ADAPTERS = {
    "tensorflow_estimator.python.estimator.estimator": "estimator.guard:guard_estimators",
    "tensorflow_estimator.python.estimator.tpu.tpu_estimator": "estimator.guard:guard_estimators",
    "tensorflow_estimator.python.estimator.training": "evaluators:follow_evaluator_task",
    "tensorflow.python.training.checkpoint_utils": "evaluators:follow_waits",
    "tensorflow.contrib.training.python.training.evaluation": "evaluators:follow_waits",
    "orbax.checkpoint.checkpoint_utils": "evaluators:follow_waits",
    "tensorflow.python.tpu.preempted_hook": "preemption:follow_preempted_hook",
    "mesh_tensorflow.transformer.utils": "t5.checks:check_runs",
    "t5.models.mtf_model": "t5.checks:check_models",
    "seqio.utils": "t5.datasets:prepare_visibly",
}
_options: Options | None = None


def guard_all(
    *,
    step_timeout: float = STEP_TIMEOUT,
    startup_timeout: float = STARTUP_TIMEOUT,
    grace: float | None = GRACE,
    report_every: float = REPORT_EVERY,
    model_dir: PathLike | None = None,
    on_stall: OnStall | None = None,
    require_device: str | None = None,
    tpu_type: str | None = None,
    ignore: Iterable[str] = (),
) -> None:
    """Guard and validate every Estimator and TPUEstimator of this process, as `robust-tpu run` does.

    The options are those of `guard`, which covers one estimator. Call this at the top of the script: it imports no
    TensorFlow, and T5's repairs must come before T5's import. From here on, an uncaught StallError ends the process
    at once with 75, a ConfigError with 78 and bad data with 65. Nothing restarts it: `robust-tpu run` does.
    """
    install(arguments.collect(Options, locals()))


def install(options: Options) -> None:
    """A later call replaces the timeouts, and adds to the checks."""
    global _options
    if _options is None:
        _options = dataclasses.replace(options)
        repairs.install()
        for name, adapter in _ADAPTERS.items():
            _install_when_imported(name, adapter)
    else:
        checks = {name: getattr(options, name) or getattr(_options, name) for name in ("require_device", "tpu_type")}
        vars(_options).update(vars(options), **checks, ignore=[*_options.ignore, *options.ignore])
    if not isinstance(sys.excepthook, uncaught.ExitOnKnownErrors):
        sys.excepthook = uncaught.ExitOnKnownErrors()


def _install_when_imported(library: str, adapter: str) -> None:
    # TensorFlow may import its Estimator in the middle of its own import, and the guard needs both complete.
    awaited = {library, "tensorflow"} if adapter.startswith("estimator.") else {library}

    def arrive(name: str, _: ModuleType) -> None:
        awaited.remove(name)
        if not awaited:
            module, _colon, function = adapter.partition(":")
            getattr(importlib.import_module(f"{__package__}.{module}"), function)(sys.modules[library], _options)

    for name in tuple(awaited):
        after_import(name, functools.partial(arrive, name))
