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
from . import excepthooks

# By the name of a library's module, the adapter's function that gets that module and the options once it has
# been imported. Each is written as "module:function", relative to `robust_tpu.adapters`.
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
    "robust_tpu.data.batches": "own_datasets:install",
    "mesh_tensorflow.transformer.utils": "t5.checks:check_runs",
    "t5.models.mtf_model": "t5.checks:check_models",
    "seqio.utils": "t5.datasets:prepare_visibly",
}

# Likewise, the adapters that change when a library saves or what it keeps. Only the supervisor's flags ask for that.
_SAVE_CONTROLS = {
    "orbax.checkpoint.checkpoint_manager": "orbax:control_manager",
    "orbax.checkpoint.experimental.v1._src.training.checkpointer": "orbax:control_checkpointer",
    "tensorflow.python.checkpoint.checkpoint_management": "tf2.checkpoints:control_manager",
    "tensorflow.python.training.basic_session_run_hooks": "estimator.saver_hook:control_saves",
}

# TensorFlow may import these adapters' libraries in the middle of its own import. The adapters need both complete.
_ADAPTERS_NEEDING_TENSORFLOW = ("estimator.guard", "estimator.saver_hook")


class _Default(float):
    """Marks an argument's default, so that `guard_all` can tell it from the same number passed by the caller."""


_STEP_TIMEOUT = _Default(STEP_TIMEOUT)
_STARTUP_TIMEOUT = _Default(STARTUP_TIMEOUT)
_GRACE = _Default(GRACE)
_REPORT_EVERY = _Default(REPORT_EVERY)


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
    arguments = dict(locals())
    defaulted = [name for name, value in arguments.items() if isinstance(value, _Default)]
    install(Options.pick_from(arguments), defaulted)
    is_status_written = bool(heartbeat.subscribers)  # By a supervisor, or since an earlier call.
    if model_dir is not None and not is_status_written:
        _publish_status(storage.absolute(model_dir))


def install(options: Options, defaulted: Iterable[str] = ()) -> None:
    """Guard this process. A later call only updates the options, except for those that are named in `defaulted`."""
    is_first_call = requested.options is None
    requested.add(options, defaulted)
    if is_first_call:
        repairs.install()
        excepthooks.report_thread_deaths()
        if threads.REFUSED_AT_EXIT:
            threads.reserve()
        at_script_end(_warn_of_unmade_checks)
        for library, adapter in _ADAPTERS.items():
            _install_when_imported(library, adapter)
    if not isinstance(sys.excepthook, excepthooks.ExitOnKnownErrors):
        sys.excepthook = excepthooks.ExitOnKnownErrors()


def install_save_controls() -> None:
    for library, adapter in _SAVE_CONTROLS.items():
        _install_when_imported(library, adapter)


def _publish_status(model_dir: str) -> None:
    from .publisher import StatusPublisher

    publisher = StatusPublisher(model_dir)
    heartbeat.subscribers.append(publisher.on_heartbeat)
    excepthooks.listeners.append(publisher.on_uncaught)


def _install_when_imported(library: str, adapter: str) -> None:
    awaited = {library}
    if adapter.startswith(_ADAPTERS_NEEDING_TENSORFLOW):
        awaited.add("tensorflow")

    def on_imported(name: str, _module: ModuleType) -> None:
        awaited.remove(name)
        if not awaited:
            _install_adapter(library, adapter)

    for name in tuple(awaited):  # A copy, since the callback runs at once if the module has been imported already.
        after_import(name, functools.partial(on_imported, name))


def _install_adapter(library: str, adapter: str) -> None:
    module_name, _, function_name = adapter.partition(":")
    try:
        module = importlib.import_module(f"robust_tpu.adapters.{module_name}")
        instrument = getattr(module, function_name)
        instrument(sys.modules[library], requested.options)
    except Exception as error:
        requested.all_adapters_installed = False
        _warn(
            f"cannot instrument this version of {library} ({type(error).__name__}: {error}). The job continues. "
            "To have its steps watched, call robust_tpu.beat(step)."
        )


def _warn_of_unmade_checks() -> None:
    has_failed = hasattr(sys, "last_value")
    if has_failed or requested.is_worker_process():
        return
    # A helper script that trains nothing is left to the supervisor, which knows if another Python made the checks.
    if reports.supervised_dir and not heartbeat.current().liveness.activity:
        return
    for warning in requested.take_unchecked_warnings():
        _warn(warning)


def _warn(text: str) -> None:
    from ..base.output import log  # Importing logging takes a while.

    log.warning("%s", text)
