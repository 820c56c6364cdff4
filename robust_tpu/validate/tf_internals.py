"""Everything in the validator that touches a private name of TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from typing import Any, Callable, ContextManager, Iterator

from ..base import arguments
from ..base.extras import is_tensorflow_2, tensorflow
from .settings import MODES, TpuSettings

_REPLICATED_ATTRIBUTE = "_tpu_replicate"
_OUTSIDE_COMPILED_ATTRIBUTE = "_xla_outside_compilation"
# The attributes of a node that say where it runs, or only repeat what the graph shows.
PLACEMENT_ATTRIBUTES = ("_class", "_output_shapes", _REPLICATED_ATTRIBUTE, _OUTSIDE_COMPILED_ATTRIBUTE)

_TPU_OP_MODULES = ("ops.gen_tpu_ops", "ops.gen_tpu_partition_ops", "tpu.ops.tpu_ops")


# Estimators and their configs.


def read_settings(config: Any) -> dict[str, Any]:
    """The fields of TpuSettings that a TPUConfig, a RunConfig or a TPUEstimator decides. No resolver is called."""
    if is_tpu_estimator(config):
        return {**_read_run_config(config._config), **_read_estimator(config)}
    if hasattr(config, "tpu_config"):
        return _read_run_config(config)
    if _is_tpu_config(config):
        return _read_tpu_config(config)
    is_estimator_or_run_config = hasattr(config, "model_fn") or hasattr(config, "session_config")
    if not is_estimator_or_run_config or not hasattr(config, "model_dir"):
        arguments.refuse("config", config, "not a TPUConfig, a RunConfig or an estimator", "Pass one of those.")
    return {"model_dir": config.model_dir, "use_tpu": None}  # A plain Estimator or RunConfig has no TPU settings.


def is_tpu_estimator(value: Any) -> bool:
    return hasattr(value, "_ctx") and hasattr(value, "_config")


def _is_tpu_config(config: Any) -> bool:
    return hasattr(config, "_asdict") and hasattr(config, "iterations_per_loop")


def _read_tpu_config(config: Any) -> dict[str, Any]:
    return {name: value for name, value in config._asdict().items() if name in TpuSettings.__dataclass_fields__}


def _read_run_config(config: Any) -> dict[str, Any]:
    jobs = config.session_config.cluster_def.job if config.session_config else ()
    settings = {
        "master": config.master,
        "evaluation_master": config.evaluation_master,
        "model_dir": config.model_dir,
        "save_checkpoints_steps": config.save_checkpoints_steps,
        "save_checkpoints_secs": config.save_checkpoints_secs,
        "cluster": {job.name: len(job.tasks) for job in jobs},
    }
    if _is_tpu_config(config.tpu_config):
        settings.update(_read_tpu_config(config.tpu_config))
    else:
        settings["stray_tpu_config"] = config.tpu_config
    return settings


def _read_estimator(estimator: Any) -> dict[str, Any]:
    context = estimator._ctx
    batch_sizes = {mode: getattr(context, f"_{mode}_batch_size") for mode in MODES}
    closure = _closure_of_model_fn(estimator)
    settings = {
        "use_tpu": context._use_tpu or False,
        "eval_on_tpu": context._eval_on_tpu,
        "batch_sizes": {mode: size for mode, size in batch_sizes.items() if size is not None},
        "batch_axis": closure.get("batch_axis"),
        "paths": {"warm_start_from": getattr(estimator._warm_start_settings, "ckpt_to_initialize_from", None)},
    }
    if "batch_axis" in closure:  # Otherwise the closure is not TPUEstimator's.
        settings["model_fn_arguments"] = argument_names(closure["model_fn"])
    return settings


def _closure_of_model_fn(estimator: Any) -> dict[str, Any]:
    """TPUEstimator keeps the user's model_fn and batch_axis only in the closure of its own model_fn."""
    model_fn = inspect.unwrap(estimator._model_fn)
    if not inspect.isfunction(model_fn):
        return {}
    return dict(inspect.getclosurevars(model_fn).nonlocals)


def model_fn_of(estimator: Any) -> Callable[..., Any]:
    """The model_fn that the user gave a TPUEstimator."""
    return _closure_of_model_fn(estimator)["model_fn"]


def has_tpu_embeddings(estimator: Any) -> bool:
    return estimator._ctx._embedding_config_spec is not None


def loaded_version() -> str | None:
    return getattr(sys.modules.get("tensorflow"), "__version__", None)


def argument_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """The arguments that an Estimator sees in a model_fn or an input_fn."""
    from tensorflow.python.util import function_utils

    return function_utils.fn_args(function)


# Input pipelines.


def infeed_dtypes() -> frozenset[Any]:
    from tensorflow.python.tpu.ops import tpu_ops

    return frozenset(tpu_ops._SUPPORTED_INFEED_DTYPES)


def cancellation_manager() -> Any:
    from tensorflow.python.eager import cancellation

    return cancellation.CancellationManager()


def serialize_dataset(dataset: Any) -> bytes:
    """An eager dataset's GraphDef."""
    if not is_tensorflow_2():
        return dataset._as_serialized_graph().numpy()
    ignore_state = tensorflow().data.experimental.ExternalStatePolicy.IGNORE
    return dataset._as_serialized_graph(external_state_policy=ignore_state).numpy()


def iterator_as_arguments(iterator: Any) -> list[Any]:
    """The arguments with which a concrete function takes an iterator."""
    return tensorflow().nest.flatten(iterator, expand_composites=not is_tensorflow_2())


# Tracing and lowering a step.


def eager_mode() -> ContextManager[None]:
    """A context in which ops run eagerly. It works after `disable_eager_execution`, too."""
    from tensorflow.python.eager import context

    return context.eager_mode()


def soft_placement() -> bool | None:
    """What `set_soft_device_placement` was given, if it was called. A TPU's step has it only if that is True."""
    from tensorflow.python.eager import context

    return context.context()._soft_device_placement


def is_replicated(op: Any) -> bool:
    """Whether `tpu.replicate` marked the op as part of its computation. It does not mark the ops of inner functions."""
    return _REPLICATED_ATTRIBUTE in op.node_def.attr


def is_outside_compiled(op: Any) -> bool:
    return _OUTSIDE_COMPILED_ATTRIBUTE in op.node_def.attr


def is_tpu_op(op_type: str) -> bool:
    """Whether TensorFlow defines the op for TPUs."""
    return any(hasattr(importlib.import_module(f"tensorflow.python.{name}"), op_type) for name in _TPU_OP_MODULES)


@functools.lru_cache(maxsize=None)
def xla_kernels(op_type: str) -> list[Any]:
    """The op's KernelDefs in the CPU's XLA. Call it eagerly."""
    from tensorflow.python.framework import kernels

    _register_xla_kernels()
    all_kernels = kernels.get_registered_kernels_for_op(op_type).kernel
    return [kernel for kernel in all_kernels if kernel.device_type == "XLA_CPU_JIT"]


@functools.lru_cache(maxsize=None)
def _register_xla_kernels() -> None:
    """TensorFlow registers XLA's kernels when it first lowers something."""
    tf = tensorflow()
    trivial = tf.function(lambda: tf.constant(0), jit_compile=True, autograph=False)
    with tf.device("/device:CPU:0"):
        trivial.experimental_get_compiler_ir()(stage="hlo")


def function_of(graph: Any, name: str) -> Any:
    """A function that the graph calls, with its `definition` and its own `graph`."""
    return graph._get_function(name)


def is_defun(graph: Any, op_type: str) -> bool:
    """Whether the op is a call of a TensorFlow 1 Defun."""
    return graph._is_function(op_type)


def variable_spec(handle: Any) -> Any:
    """The TensorSpec of the variable behind a resource. None for another resource, or if the shape is not known."""
    from tensorflow.python.ops import handle_data_util

    tf = tensorflow()
    contents = handle_data_util.get_resource_handle_data(handle).shape_and_type
    if len(contents) != 1 or not tf.TensorShape(contents[0].shape).is_fully_defined():
        return None
    return tf.TensorSpec(contents[0].shape, contents[0].dtype)


def new_variable_handle(spec: Any) -> Any:
    """The handle of an eager variable that has no value yet, and is freed with its last reference."""
    from tensorflow.python.eager import context

    return tensorflow().raw_ops.VarHandleOp(dtype=spec.dtype, shape=spec.shape, shared_name=context.anonymous_name())


@contextlib.contextmanager
def registered_functions(definitions: list[Any]) -> Iterator[None]:
    """Let eager code call these FunctionDefs by name."""
    from tensorflow.python.eager import context

    with contextlib.ExitStack() as stack:
        for definition in definitions:
            context.context().add_function_def(definition)
            stack.callback(context.context().remove_function, definition.signature.name)
        yield
