"""Every private name of eager TensorFlow 2 that this package relies on. Importing this does not import TensorFlow."""

from __future__ import annotations

from types import ModuleType
from typing import Any, Callable

from ...base.patches import Patches

Wrapper = Callable[..., Any]  # As for `Patches.wrap`, its first argument is the original function.
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]  # Unlike a Wrapper, it costs no extra frame.

# A thread whose innermost frame is in one of these files waits for TensorFlow's native runtime.
RUNTIME_FILES = ("eager/execute.py", "eager/context.py", "/ops.py")


class EagerRuntime:
    """The parts of TensorFlow that eager calls go through. If a module has moved, this fails before any is patched."""

    def __init__(self) -> None:
        from tensorflow.python.data.ops.iterator_ops import OwnedIterator
        from tensorflow.python.eager import context
        from tensorflow.python.eager.def_function import Function
        from tensorflow.python.eager.function import ConcreteFunction
        from tensorflow.python.framework.func_graph import FuncGraph
        from tensorflow.python.ops import gen_dataset_ops

        self.is_eager: Callable[[], bool] = context.executing_eagerly
        self._context_class = context.Context
        self._iterator_class = OwnedIterator
        self._function_class = Function
        self._concrete_function_class = ConcreteFunction
        self._graph_class = FuncGraph
        self._dataset_ops = gen_dataset_ops

    def decorate_function_calls(self, decorator: Decorator) -> None:
        for cls in (self._function_class, self._concrete_function_class):
            Patches().replace(cls, __call__=decorator(cls.__call__))

    def decorate_next_batch(self, decorator: Decorator) -> None:
        Patches().replace(self._iterator_class, _next_internal=decorator(self._iterator_class._next_internal))

    def wrap_start_of_tracing(self, wrapper: Wrapper) -> None:
        Patches().wrap(self._graph_class, "__init__", wrapper)

    def wrap_connecting_to_cluster(self, wrapper: Wrapper) -> None:
        Patches().wrap(self._context_class, "set_server_def", wrapper)
        Patches().wrap(self._context_class, "enable_collective_ops", wrapper)

    def wrap_tensor_slice_dataset(self, wrapper: Wrapper) -> None:
        """The op is under `from_tensor_slices`, `list_files` and `TFRecordDataset`."""
        Patches().wrap(self._dataset_ops, "tensor_slice_dataset", wrapper)

    def can_wrap_graph_runs(self) -> bool:
        return hasattr(self._concrete_function_class, "_call_flat")

    def wrap_graph_runs(self, wrapper: Wrapper) -> None:
        """Wrap the method of a concrete function that comes after the tracing, and runs the graph."""
        Patches().wrap(self._concrete_function_class, "_call_flat", wrapper)


def eager_context() -> Any:
    """None until TensorFlow has needed a context."""
    from tensorflow.python.eager import context

    return context.context_safe()


def has_remote_workers(context: Any) -> bool:
    return context._server_def is not None


def has_collective_ops(context: Any) -> bool:
    return bool(context._collective_leader) or context._collective_ops_server_def is not None


def traced_graphs(function: Any) -> list[Any]:
    return [concrete.graph for concrete in function._list_all_concrete_functions()]


def wrap_preemption_save(module: ModuleType, wrapper: Wrapper) -> None:
    Patches().wrap(module.PreemptionCheckpointHandler, "_save_checkpoint", wrapper)


def wrap_checkpoint_write(module: ModuleType, wrapper: Wrapper) -> None:
    Patches().wrap(module.Checkpoint, "_write", wrapper)


def step_counter(manager: Any) -> Any:
    return manager._step_counter


def last_checkpoint_step(manager: Any) -> Any:
    return manager._last_checkpoint_step


def keeps_all_checkpoints(manager: Any) -> bool:
    return not manager._max_to_keep


def keep_at_least(manager: Any, checkpoints: int) -> None:
    if not keeps_all_checkpoints(manager):
        manager._max_to_keep = max(manager._max_to_keep, checkpoints)
