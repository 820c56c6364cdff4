"""Instruments eager TensorFlow 2. Every private name that this needs is here."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import weakref
from types import ModuleType
from typing import Any, Callable

from ...base import heartbeat
from ...base.blocking import returns_within
from ...base.patches import Patches
from ...base.stacks import read_frames
from ...watch import requested
from ...watch.diagnosis import Evidence
from ...watch.first_batch import first_batch
from ...watch.implicit import watchdog
from ...watch.implicit.iterator_gaps import iterators_in
from ...watch.implicit.results import Function, Library, Results
from ...watch.implicit.structure import Leaf

PROBE_SECONDS = 0.5
_UPDATES = re.compile(r"Assign(Add|Sub)VariableOp|Resource(Sparse)?Apply")
_GRADIENTS = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")  # The name scopes of the nodes that compute them.
_PATH = re.compile(rb"[^\0-\x1f]{1,1024}")
_MOST_FILES = 100_000
_DEVICE_FIX = "Connect to the TPU before building the model, or check the GPU's driver and TensorFlow's log."

listed_files: dict[str, None] = {}  # The strings in the script's datasets that may be paths, the latest last.
_trained_variables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By id.


def install(tf: ModuleType, _options: object) -> None:
    if tf.__version__.startswith("1."):
        return
    from tensorflow.python.data.ops.iterator_ops import OwnedIterator
    from tensorflow.python.eager import context
    from tensorflow.python.eager.def_function import Function as TfFunction
    from tensorflow.python.eager.function import ConcreteFunction
    from tensorflow.python.framework.func_graph import FuncGraph
    from tensorflow.python.ops import gen_dataset_ops

    is_eager = context.executing_eagerly
    device_check = _DeviceCheck(ConcreteFunction, is_eager)

    def before() -> None:
        device_check.install_if_due()
        if is_eager():
            watchdog.arm()

    def build_graph(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        watchdog.tracing = True
        stock(*args, **kwargs)

    patches = Patches()
    for cls in (TfFunction, ConcreteFunction):
        patches.replace(cls, __call__=_counted(cls.__call__, before, is_eager, _results))
    patches.replace(OwnedIterator, _next_internal=_counted(OwnedIterator._next_internal, before, is_eager, None))
    patches.wrap(FuncGraph, "__init__", build_graph)
    patches.wrap(context.Context, "set_server_def", watchdog.armed_call)
    patches.wrap(context.Context, "enable_collective_ops", watchdog.armed_call)
    patches.wrap(gen_dataset_ops, "tensor_slice_dataset", _list_files)


def offer_metric(name: str, total: Any, value: Any) -> None:
    """The script has read a mean of losses, whose sum is kept in the variable `total`."""
    tf = sys.modules.get("tensorflow")
    is_of_training = "train" in name.lower() or id(total) in _trained_variables
    if is_of_training and tf is not None and tf.is_tensor(value) and tf.executing_eagerly():
        _results.offer_metric(name, value)


def follow_preemption(module: ModuleType, _options: object) -> None:
    """PreemptionCheckpointHandler may learn of a notice from another worker, and then saves and exits."""

    def save(stock: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> Any:
        heartbeat.report_lifecycle(notice="PreemptionCheckpointHandler got a notice")
        return stock(handler, *args, **kwargs)

    Patches().wrap(module.PreemptionCheckpointHandler, "_save_checkpoint", save)


def check_device() -> None:
    devices = sys.modules["tensorflow"].config.list_logical_devices()
    requested.check_device("TensorFlow", sorted({device.device_type for device in devices}), _DEVICE_FIX)


def add_evidence(evidence: Evidence) -> None:
    """A tf.function does not tell where it is blocked, so its workers and its iterators are tried from here."""
    from tensorflow.python.eager import context

    state, stack = context.context_safe(), next(iter(evidence.stacks.values()), [])
    if state is None or not stack or not stack[-1].file.endswith(("eager/execute.py", "eager/context.py", "/ops.py")):
        return
    frames = [frame for frame, _ in read_frames(evidence.thread).get(evidence.thread, [])]
    if state._server_def is not None and not returns_within(_ping_workers, PROBE_SECONDS):
        evidence.worker_silent = True
    elif any(not returns_within(it.get_next_as_optional, PROBE_SECONDS) for it in iterators_in(frames)[:1]):
        evidence.blocked_on_input = True
    elif state._collective_leader or state._collective_ops_server_def is not None:
        evidence.in_collective = True


def _ping_workers() -> None:
    tf = sys.modules["tensorflow"]
    for device in tf.config.list_logical_devices("CPU"):
        with tf.device(device.name):
            tf.add(0, 0).numpy()


def _counted(
    stock: Callable[..., Any], before: Callable[[], None], is_eager: Callable[[], bool], results: Results | None
) -> Callable[..., Any]:
    """This is on the path of every step, so it is one frame and does little."""

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        if watchdog.armed is None or requested.unchecked:
            before()
        result = stock(*args, **kwargs)
        if (watchdog.armed is not None and not watchdog.tracing) or is_eager():
            if watchdog.tracing and hasattr(args[0], "experimental_get_tracing_count"):
                watchdog.note_compilations(args[0].experimental_get_tracing_count())
            watchdog.called()
            if results is not None and (not watchdog.has_named_loss or first_batch.calls_wanted):
                results.offer(args[0], args[1:], result)
        return result

    return call


class _DeviceCheck:
    """Only a function that trains is checked: beside JAX, TensorFlow prepares data on the CPU."""

    def __init__(self, concrete_function: Any, is_eager: Callable[[], bool]) -> None:
        self._class, self._is_eager = concrete_function, is_eager
        self._can_check = hasattr(concrete_function, "_call_flat")  # If not, the check is reported as not made.
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def install_if_due(self) -> None:
        if self._can_check and "require_device" in requested.unchecked:
            self._can_check = False
            Patches().wrap(self._class, "_call_flat", self._run)

    def _run(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """This comes after the tracing, and before the first run."""
        if "require_device" in requested.unchecked and args[0] not in self._seen and self._is_eager():
            if _trains(args[0].graph):
                check_device()
            self._seen.add(args[0])
        return stock(*args, **kwargs)


def _trains(graph: Any) -> bool:
    if requested.is_training_step(graph.name):
        return True
    return any(_UPDATES.match(node.op) for node in _nodes(graph))


def _nodes(graph: Any) -> list[Any]:
    try:
        definition = graph.as_graph_def()
    except ValueError:  # It is over 2 GB.
        return []
    return [*definition.node, *(node for function in definition.library.function for node in function.node_def)]


def _is_container(value: Any) -> bool:
    tf = sys.modules["tensorflow"]
    return tf.nest.is_nested(value) or isinstance(value, tf.experimental.ExtensionType)


def _axes(value: Any) -> int | None:
    tf = sys.modules["tensorflow"]
    if isinstance(getattr(value, "values", None), tuple):  # One for each replica of a tf.distribute strategy.
        value = value.values[0]
    is_eager = isinstance(value, tf.Tensor) and hasattr(value, "numpy")
    return value.shape.rank if is_eager and value.dtype.is_floating else None


def _describe(function: Any, _arguments: Any, _arrays: list[Leaf]) -> Function:
    """Also notes the variables that a training step uses, among which are those of its metrics."""
    graphs = _graphs(function)
    training = [graph for graph in graphs if graph.trainable_variables and _takes_gradients(graph)]
    _trained_variables.update((id(variable), variable) for graph in training for variable in graph.variables)
    source = getattr(function, "python_function", None)
    name = getattr(function, "__name__", None) or graphs[0].name
    is_of_keras = str(getattr(source, "__module__", "")).startswith(("keras.", "tf_keras."))
    if is_of_keras and not training:  # Keras gives its training and test steps one name.
        name = ""
    return Function(name, bool(training), source)


def _graphs(function: Any) -> list[Any]:
    if hasattr(function, "graph"):
        return [function.graph]
    if sys.modules["tensorflow"].config.functions_run_eagerly():  # Asking would trace it.
        return []
    return [concrete.graph for concrete in function._list_all_concrete_functions()]


def _takes_gradients(graph: Any) -> bool:
    return any(_GRADIENTS.search(node.name) for node in _nodes(graph))


def _list_files(stock: Callable[..., Any], components: Any, *args: Any, **kwargs: Any) -> Any:
    """Under `from_tensor_slices`, `list_files` and `TFRecordDataset`. An error about a record will name no file."""
    with contextlib.suppress(Exception):  # Data of any kind must pass.
        for tensor in filter(_may_be_paths, components):
            listed_files.update(dict.fromkeys(map(os.fsdecode, tensor.numpy())))
        for path in list(listed_files)[:-_MOST_FILES]:
            del listed_files[path]
    return stock(components, *args, **kwargs)


def _may_be_paths(tensor: Any) -> bool:
    tf = sys.modules["tensorflow"]
    if tensor.dtype != tf.string or not tf.executing_eagerly() or tensor.shape.rank != 1:
        return False
    return 0 < len(tensor) <= _MOST_FILES and _PATH.fullmatch(tensor[0].numpy()) is not None


_results = Results(Library(_is_container, _axes, _describe))
