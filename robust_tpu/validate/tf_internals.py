"""Everything in the validator that touches a private name of TensorFlow."""

from __future__ import annotations

import inspect
import sys
from typing import Any, Callable

from ..base import arguments
from ..base.extras import is_tensorflow_2, tensorflow
from .settings import MODES, TpuSettings


def read_settings(config: Any) -> dict[str, Any]:
    """The fields of TpuSettings that a TPUConfig, a RunConfig or a TPUEstimator decides. No resolver is called."""
    if hasattr(config, "_ctx") and hasattr(config, "_config"):
        return {**_read_run_config(config._config), **_read_estimator(config)}
    if hasattr(config, "tpu_config"):
        return _read_run_config(config)
    if _is_tpu_config(config):
        return _read_tpu_config(config)
    if not (hasattr(config, "model_fn") or hasattr(config, "session_config")) or not hasattr(config, "model_dir"):
        arguments.refuse("config", config, "not a TPUConfig, a RunConfig or an estimator", "Pass one of those.")
    return {"model_dir": config.model_dir, "use_tpu": None}  # A plain Estimator or RunConfig has no TPU settings.


def loaded_version() -> str | None:
    return getattr(sys.modules.get("tensorflow"), "__version__", None)


def argument_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """The arguments that an Estimator sees in a model_fn or an input_fn."""
    from tensorflow.python.util import function_utils

    return function_utils.fn_args(function)


def infeed_dtypes() -> frozenset[Any]:
    from tensorflow.python.tpu.ops import tpu_ops

    return frozenset(tpu_ops._SUPPORTED_INFEED_DTYPES)


def cancellation_manager() -> Any:
    from tensorflow.python.eager import cancellation

    return cancellation.CancellationManager()


def serialized(dataset: Any) -> bytes:
    """An eager dataset's GraphDef."""
    if not is_tensorflow_2():
        return dataset._as_serialized_graph().numpy()
    ignore_state = tensorflow().data.experimental.ExternalStatePolicy.IGNORE
    return dataset._as_serialized_graph(external_state_policy=ignore_state).numpy()


def as_arguments(iterator: Any) -> list[Any]:
    """How a concrete function takes an iterator."""
    return tensorflow().nest.flatten(iterator, expand_composites=not is_tensorflow_2())


def _is_tpu_config(config: Any) -> bool:
    return hasattr(config, "_asdict") and hasattr(config, "iterations_per_loop")


def _read_tpu_config(config: Any) -> dict[str, Any]:
    return {name: value for name, value in config._asdict().items() if name in TpuSettings.__dataclass_fields__}


def _read_run_config(config: Any) -> dict[str, Any]:
    tpu_config = config.tpu_config
    jobs = config.session_config.cluster_def.job if config.session_config else ()
    names = ("master", "evaluation_master", "model_dir", "save_checkpoints_steps", "save_checkpoints_secs")
    return {
        **(_read_tpu_config(tpu_config) if _is_tpu_config(tpu_config) else {"stray_tpu_config": tpu_config}),
        **{name: getattr(config, name) for name in names},
        "cluster": {job.name: len(job.tasks) for job in jobs},
    }


def _read_estimator(estimator: Any) -> dict[str, Any]:
    context = estimator._ctx
    sizes = {mode: getattr(context, f"_{mode}_batch_size") for mode in MODES}
    warm_start = getattr(estimator._warm_start_settings, "ckpt_to_initialize_from", None)
    given = _enclosed(estimator._model_fn)
    return {
        "use_tpu": context._use_tpu or False,
        "eval_on_tpu": context._eval_on_tpu,
        "batch_sizes": {mode: size for mode, size in sizes.items() if size is not None},
        "batch_axis": given.get("batch_axis"),
        "model_fn_arguments": argument_names(given["model_fn"]) if "batch_axis" in given else None,
        "paths": {"warm_start_from": warm_start},
    }


def _enclosed(model_fn: Any) -> dict[str, Any]:
    """TPUEstimator keeps the user's model_fn and batch_axis only in the closure of its own model_fn."""
    model_fn = inspect.unwrap(model_fn)
    return dict(inspect.getclosurevars(model_fn).nonlocals) if inspect.isfunction(model_fn) else {}
