"""Instruments eager TensorFlow 2: its tf.functions, its iterators and its connection to a cluster."""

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
from ...base.stacks import read_frames
from ...watch import requested
from ...watch.diagnosis import Evidence
from ...watch.first_batch import first_batch
from ...watch.implicit import watchdog
from ...watch.implicit.iterator_gaps import iterators_in
from ...watch.implicit.loss_search import Function, Library, Results
from ...watch.implicit.result_tree import Leaf
from . import tf_internals

_PROBE_SECONDS = 0.5
_UPDATE_OP_TYPE = re.compile(r"Assign(Add|Sub)VariableOp|Resource(Sparse)?Apply")
_GRADIENT_NAME_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")
_PLAUSIBLE_PATH = re.compile(rb"[^\0-\x1f]{1,1024}")
_MAX_LISTED_FILES = 100_000
_DEVICE_FIX = "Connect to the TPU before building the model, or check the GPU's driver and TensorFlow's log."

listed_files: dict[str, None] = {}  # An ordered set of the strings in the script's datasets that may be paths.
_trained_variables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By id.


def install(tf: ModuleType, _options: object) -> None:
    if tf.__version__.startswith("1."):
        return
    runtime = tf_internals.EagerRuntime()
    counted = functools.partial(_counted, is_eager=runtime.is_eager, device_check=_DeviceCheck(runtime))
    runtime.decorate_function_calls(functools.partial(counted, results=_results))
    runtime.decorate_next_batch(functools.partial(counted, results=None))
    runtime.wrap_start_of_tracing(_note_tracing)
    runtime.wrap_connecting_to_cluster(watchdog.arm_and_call)
    runtime.wrap_tensor_slice_dataset(_record_listed_files)


def follow_preemption(module: ModuleType, _options: object) -> None:
    """PreemptionCheckpointHandler may learn of a notice from another worker, and then saves and exits."""

    def save(stock: Callable[..., Any], handler: Any, *args: Any, **kwargs: Any) -> Any:
        heartbeat.report_lifecycle(notice="PreemptionCheckpointHandler got a notice")
        return stock(handler, *args, **kwargs)

    tf_internals.wrap_preemption_save(module, save)


# Calls.


def _counted(
    stock: Callable[..., Any], *, is_eager: Callable[[], bool], device_check: _DeviceCheck, results: Results | None
) -> Callable[..., Any]:
    """Report each eager call of a method. This is on the path of every step, so it is one frame and does little."""

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        if watchdog.armed is None or requested.unchecked:
            device_check.install_if_due()
            if is_eager():
                watchdog.arm()
        result = stock(*args, **kwargs)
        # If no graph has been begun since the last eager call, this call is eager too. That is faster than asking.
        is_surely_eager = watchdog.armed is not None and not watchdog.is_tracing
        if not is_surely_eager and not is_eager():
            return result
        if watchdog.is_tracing and hasattr(args[0], "experimental_get_tracing_count"):
            watchdog.note_compilations(args[0].experimental_get_tracing_count())
        watchdog.called()
        if results is not None and (not watchdog.has_named_loss or first_batch.calls_wanted):
            results.offer(args[0], args[1:], result)
        return result

    return call


def _note_tracing(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    watchdog.is_tracing = True
    stock(*args, **kwargs)


# The required device.


def check_device() -> None:
    devices = sys.modules["tensorflow"].config.list_logical_devices()
    device_types = sorted({device.device_type for device in devices})
    requested.check_device("TensorFlow", device_types, _DEVICE_FIX)


class _DeviceCheck:
    """Checks for the required device before a function that trains runs for the first time.

    Other functions are not checked: beside JAX, TensorFlow prepares data on the CPU.
    """

    def __init__(self, runtime: tf_internals.EagerRuntime) -> None:
        self._runtime = runtime
        self._can_install = runtime.can_wrap_graph_runs()  # If it cannot, the check is reported as not made.
        self._seen_functions: weakref.WeakSet[Any] = weakref.WeakSet()

    def install_if_due(self) -> None:
        if self._can_install and "require_device" in requested.unchecked:
            self._can_install = False
            self._runtime.wrap_graph_runs(self._check_and_run)

    def _check_and_run(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if "require_device" in requested.unchecked:
            self._check(function=args[0])
        return stock(*args, **kwargs)

    def _check(self, function: Any) -> None:
        if function in self._seen_functions or not self._runtime.is_eager():
            return
        if _seems_to_train(function.graph):
            check_device()
        self._seen_functions.add(function)


def _seems_to_train(graph: Any) -> bool:
    if requested.is_training_step(graph.name):
        return True
    return any(_UPDATE_OP_TYPE.match(node.op) for node in _all_nodes(graph))


def _all_nodes(graph: Any) -> list[Any]:
    """The nodes of a graph, and of the functions that it calls."""
    try:
        graph_def = graph.as_graph_def()
    except ValueError:  # The graph is over 2 GB.
        return []
    nodes = list(graph_def.node)
    for function in graph_def.library.function:
        nodes.extend(function.node_def)
    return nodes


# Finding the loss among a function's results.


def offer_metric(name: str, total: Any, value: Any) -> None:
    """The script has read a mean of losses, whose sum is kept in the variable `total`."""
    tf = sys.modules.get("tensorflow")
    is_training_metric = "train" in name.lower() or id(total) in _trained_variables
    if tf is None or not is_training_metric:
        return
    if tf.is_tensor(value) and tf.executing_eagerly():
        _results.offer_metric(name, value)


def _is_container(value: Any) -> bool:
    tf = sys.modules["tensorflow"]
    return tf.nest.is_nested(value) or isinstance(value, tf.experimental.ExtensionType)


def _float_rank(value: Any) -> int | None:
    """The number of axes of an eager floating-point tensor. None for any other value."""
    tf = sys.modules["tensorflow"]
    if isinstance(getattr(value, "values", None), tuple):  # A tf.distribute strategy gives a value for each replica.
        value = value.values[0]
    is_eager_tensor = isinstance(value, tf.Tensor) and hasattr(value, "numpy")
    if is_eager_tensor and value.dtype.is_floating:
        return value.shape.rank
    return None


def _describe(function: Any, _arguments: Any, _arrays: list[Leaf]) -> Function:
    """Describe a tf.function. If it trains, also remember its variables, which include those of its metrics."""
    graphs = _graphs_of(function)
    training_graphs = [graph for graph in graphs if graph.trainable_variables and _takes_gradients(graph)]
    for graph in training_graphs:
        for variable in graph.variables:
            _trained_variables[id(variable)] = variable
    source = getattr(function, "python_function", None)
    name = getattr(function, "__name__", None) or graphs[0].name
    is_from_keras = str(getattr(source, "__module__", "")).startswith(("keras.", "tf_keras."))
    if is_from_keras and not training_graphs:  # Keras gives its training step and its test step the same name.
        name = ""
    return Function(name, bool(training_graphs), source)


def _graphs_of(function: Any) -> list[Any]:
    if hasattr(function, "graph"):  # It is a concrete function.
        return [function.graph]
    if sys.modules["tensorflow"].config.functions_run_eagerly():  # Asking for the graphs would trace the function.
        return []
    return tf_internals.traced_graphs(function)


def _takes_gradients(graph: Any) -> bool:
    return any(_GRADIENT_NAME_SCOPE.search(node.name) for node in _all_nodes(graph))


_results = Results(Library(_is_container, _float_rank, _describe))


# The files that datasets read.


def _record_listed_files(stock: Callable[..., Any], components: Any, *args: Any, **kwargs: Any) -> Any:
    """Remember the newest paths that datasets are made from, because an error about a record names no file."""
    with contextlib.suppress(Exception):  # Data of any kind must pass.
        for tensor in components:
            if _may_be_paths(tensor):
                paths = [os.fsdecode(path) for path in tensor.numpy()]
                listed_files.update(dict.fromkeys(paths))
        for old_path in list(listed_files)[:-_MAX_LISTED_FILES]:
            del listed_files[old_path]
    return stock(components, *args, **kwargs)


def _may_be_paths(tensor: Any) -> bool:
    tf = sys.modules["tensorflow"]
    if tensor.dtype != tf.string or not tf.executing_eagerly() or tensor.shape.rank != 1:
        return False
    if not 0 < len(tensor) <= _MAX_LISTED_FILES:
        return False
    return _PLAUSIBLE_PATH.fullmatch(tensor[0].numpy()) is not None


# Diagnosing a stall.


def add_evidence(evidence: Evidence) -> None:
    """A tf.function does not tell where it is blocked, so its workers and its iterator are probed from here."""
    context = tf_internals.eager_context()
    stalled_stack = next(iter(evidence.stacks.values()), [])
    if context is None or not stalled_stack:
        return
    if not stalled_stack[-1].file.endswith(tf_internals.RUNTIME_FILES):
        return
    frames = [frame for frame, _line in read_frames(evidence.thread).get(evidence.thread, [])]
    if tf_internals.has_remote_workers(context) and not returns_within(_ping_workers, _PROBE_SECONDS):
        evidence.worker_silent = True
        return
    iterators = iterators_in(frames)
    if iterators and not returns_within(iterators[0].get_next_as_optional, _PROBE_SECONDS):
        evidence.blocked_on_input = True
    elif tf_internals.has_collective_ops(context):
        evidence.in_collective = True


def _ping_workers() -> None:
    tf = sys.modules["tensorflow"]
    for device in tf.config.list_logical_devices("CPU"):
        with tf.device(device.name):
            tf.add(0, 0).numpy()
