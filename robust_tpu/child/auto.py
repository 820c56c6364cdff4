"""`guard_all`, and the table of adapters that it installs as the program imports their libraries.

This is imported before a supervised script's first line, so it imports nothing heavy.
"""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Iterable

from ..adapters.t5 import repairs
from ..base import heartbeat, storage, threads
from ..base.imports import after_import
from ..base.patches import at_script_end
from ..base.storage import PathLike
from ..model_dir import reports
from ..watch import requested
from ..watch.options import GRACE, REPORT_EVERY, STARTUP_TIMEOUT, STEP_TIMEOUT, OnStall, Options, StepTimeout
from . import uncaught
from .threads import follow_deaths

# By import name, the function that is called with that module and the options.
_ADAPTERS = {
    "tensorflow_estimator.python.estimator.estimator": "estimator.guard:guard_estimators",
    "tensorflow_estimator.python.estimator.tpu.tpu_estimator": "estimator.guard:guard_estimators",
    "tensorflow_estimator.python.estimator.training": "evaluators:follow_evaluator_task",
    "tensorflow.python.training.checkpoint_utils": "evaluators:follow_waits",
    "tensorflow.contrib.training.python.training.evaluation": "evaluators:follow_waits",
    "orbax.checkpoint.checkpoint_utils": "evaluators:follow_waits",
    "tensorflow.python.tpu.preempted_hook": "estimator.preemption:follow_preempted_hook",
    "tensorflow.python.distribute.failure_handling.failure_handling": "tf2.eager:follow_preemption",
    "tensorflow": "tf2.eager:install",
    "tensorflow.python.checkpoint.checkpoint": "tf2.checkpoints:follow_saves",
    "tensorflow.python.checkpoint.checkpoint_management": "tf2.checkpoints:follow_manager",
    "keras": "keras.hooks:install",
    "tf_keras": "keras.hooks:install",
    "jax": "jax:install",
    "jax.experimental.multihost_utils": "jax:follow_preemption",
    "orbax.checkpoint.checkpoint_manager": "orbax:follow_manager",
    "orbax.checkpoint._src.checkpointers.checkpointer": "orbax:follow_saves",
    "orbax.checkpoint._src.checkpointers.async_checkpointer": "orbax:follow_async_saves",
    "torch": "torch:install",
    "robust_tpu.data.batches": "datasets:install",
    "mesh_tensorflow.transformer.utils": "t5.checks:check_runs",
    "t5.models.mtf_model": "t5.checks:check_models",
    "seqio.utils": "t5.datasets:prepare_visibly",
}

# Likewise, those that change when a library saves or what it keeps. Only the supervisor's flags ask for that.
_SAVE_CONTROLS = {
    "orbax.checkpoint.checkpoint_manager": "orbax:control_manager",
    "orbax.checkpoint.experimental.v1._src.training.checkpointer": "orbax:control_checkpointer",
    "tensorflow.python.checkpoint.checkpoint_management": "tf2.checkpoints:control_manager",
    "tensorflow.python.training.basic_session_run_hooks": "estimator.saver_hook:control_saves",
}


class _Default(float):
    """A default, which can be told from the same number when a caller passes that."""


_STEP_TIMEOUT, _STARTUP_TIMEOUT = _Default(STEP_TIMEOUT), _Default(STARTUP_TIMEOUT)
_GRACE, _REPORT_EVERY = _Default(GRACE), _Default(REPORT_EVERY)


def guard_all(
    *,
    step_timeout: StepTimeout = _STEP_TIMEOUT,
    startup_timeout: float = _STARTUP_TIMEOUT,
    grace: float | None = _GRACE,
    report_every: float = _REPORT_EVERY,
    model_dir: PathLike | None = None,
    on_stall: OnStall | None = None,
    require_device: str | None = None,
    tpu_type: str | None = None,
    ignore: Iterable[str] = (),
    stop_on_nan: bool = False,
    substitute_versions: bool = False,
) -> None:
    """Watch this process's Estimators, Keras models, tf.functions, JAX and PyTorch, as `robust-tpu run` does.

    Call it at the top of the script, before T5 is imported. It imports no framework. From then on, an uncaught
    StallError ends the process at once with exit code 75, a ConfigError with 78 and bad data with 65. It does not
    restart the script. Under `robust-tpu run`, or after an earlier call, it changes only the options that it is given.

    Args:
        step_timeout: Seconds allowed between two steps, or "auto", as for `Watchdog`.
        startup_timeout: Seconds allowed until the first step is done.
        grace: Seconds after a deadline until the process exits, if no error could be raised. None turns that off.
        report_every: Seconds between the log lines about a slow run or a long wait.
        model_dir: Where the stall report is saved, and the job's status for `robust-tpu status`.
        on_stall: Called with the report, on another thread.
        require_device: "GPU" or "TPU": refuse to train without one.
        tpu_type: The TPU to check each TPUEstimator and T5 mesh against, such as "v3-8".
        ignore: Problem codes to silence.
        stop_on_nan: Raise instead of warning when the loss is NaN.
        substitute_versions: Give seqio tasks a dataset's current version if the pinned one cannot be built.

    Raises:
        ConfigError: An argument is invalid.

    Examples:
        >>> robust_tpu.guard_all(step_timeout=600, stop_on_nan=True)
    """
    values = dict(locals())
    defaulted = [name for name, value in values.items() if isinstance(value, _Default)]
    install(Options.of(values), defaulted)
    if model_dir is not None and not heartbeat.subscribers:
        from .publisher import Publisher

        publisher = Publisher(storage.absolute(model_dir))
        heartbeat.subscribers.append(publisher)
        uncaught.listeners.append(publisher.fail)


def install(options: Options, defaulted: Iterable[str] = ()) -> None:
    is_first = requested.options is None
    requested.add(options, defaulted)
    if is_first:
        repairs.install()
        follow_deaths()
        if threads.REFUSED_AT_EXIT:
            threads.reserve()
        at_script_end(_warn_of_unmade_checks)
        for name, adapter in _ADAPTERS.items():
            _install_when_imported(name, adapter)
    if not isinstance(sys.excepthook, uncaught.ExitOnKnownErrors):
        sys.excepthook = uncaught.ExitOnKnownErrors()


def control_saves() -> None:
    for name, adapter in _SAVE_CONTROLS.items():
        _install_when_imported(name, adapter)


def _install_when_imported(library: str, adapter: str) -> None:
    # TensorFlow may import these libraries in the middle of its own import, and their adapters need both complete.
    needs_tensorflow = adapter.startswith(("estimator.guard", "estimator.saver_hook"))
    awaited = {library, "tensorflow"} if needs_tensorflow else {library}

    def arrive(name: str, _: ModuleType) -> None:
        awaited.remove(name)
        if not awaited:
            _install_adapter(library, adapter)

    for name in tuple(awaited):
        after_import(name, functools.partial(arrive, name))


def _install_adapter(library: str, adapter: str) -> None:
    module, _, function = adapter.partition(":")
    try:
        instrument = getattr(importlib.import_module(f"robust_tpu.adapters.{module}"), function)
        instrument(sys.modules[library], requested.options)
    except Exception as error:
        requested.all_adapters_installed = False
        _warn(
            f"cannot instrument this version of {library} ({type(error).__name__}: {error}). The job continues. "
            "To have its steps watched, call robust_tpu.beat(step)."
        )


def _warn_of_unmade_checks() -> None:
    """A helper script that trains nothing is left to the supervisor, which knows if another Python did."""
    is_trainer = heartbeat.current().liveness.activity or not reports.supervised_dir
    if is_trainer and not requested.is_worker_process() and not hasattr(sys, "last_value"):
        for warning in requested.new_warnings():
            _warn(warning)


def _warn(text: str) -> None:
    from ..base.output import log  # Importing logging takes a while.

    log.warning("%s", text)
