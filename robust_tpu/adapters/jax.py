"""Instruments JAX. Every private name of JAX that the watchdog relies on is in this file."""

from __future__ import annotations

import functools
import importlib
import inspect
import numbers
import re
import sys
from types import ModuleType
from typing import Any, Callable, NamedTuple

from ..base import heartbeat
from ..base.patches import Patches
from ..base.stacks import read_frames
from ..errors import StallError
from ..watch import requested
from ..watch.diagnosis import Evidence, awaits_devices
from ..watch.implicit import PROFILER, watchdog
from ..watch.implicit.bytecode import values_in_statement
from ..watch.implicit.loss_search import Function, Library, Results
from ..watch.implicit.result_tree import Leaf
from ..watch.implicit.step_loops import walk

_COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"
_DEVICE_FIX = "Install jax[tpu] or jax[cuda], unset JAX_PLATFORMS, and look in JAX's log for why the backend failed."
_PMAP_NAMES = ("_fun", "parallel computation")  # JAX's names for any function under `pmap`: from JAX 0.8, and before.
_MAX_ARGUMENTS_PER_WEIGHT = 4


def install(jax: ModuleType, _options: object) -> None:
    results = Results(Library(_is_container, _float_rank, _describe))
    _count_calls(results)
    Patches().wrap(jax.profiler.StepTraceAnnotation, "__init__", _report_annotated_step)
    Patches().wrap(jax.distributed, "initialize", watchdog.arm_and_call)
    jax.monitoring.register_event_duration_secs_listener(_on_duration_event)
    _watch_backend_start()
    _offer_results_of_slow_calls(results)
    _offer_results_of_precompiled_calls(jax, results)


def follow_preemption(module: ModuleType, _options: object) -> None:
    """`jax.distributed` handles SIGTERM in native code. The script then saves and exits with 0, unfinished."""

    def reached_sync_point(stock: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        has_reached = stock(*args, **kwargs)
        if has_reached:
            heartbeat.report_lifecycle(notice="JAX reached its preemption sync point")
        return has_reached

    Patches().wrap(module, "reached_preemption_sync_point", reached_sync_point)


def check_device() -> None:
    """Do nothing until JAX has started its backends: asking sooner would break `jax.distributed.initialize`."""
    if _private_module("xla_bridge").backends_are_initialized():
        platform = sys.modules["jax"].default_backend().upper()
        requested.check_device("JAX", [platform], _DEVICE_FIX)


def _private_module(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


# Calls and steps.


def _count_calls(results: Results) -> None:
    def after_call(function: Any, args: Any, kwargs: Any, output: Any) -> None:
        """This runs after every call that takes JAX's fast path, so it does little."""
        if watchdog.call_searches_left > 0:
            watchdog.loops.note_jax_call_site(sys._getframe(1))
        watchdog.called()
        scalar = results.offer(function, args or kwargs, output)
        if scalar is not None:
            watchdog.in_flight.append(scalar)
        if "require_device" in requested.unchecked and watchdog.loops.step_loops:
            check_device()

    def execute(stock: Callable[..., Any], *args: Any) -> Any:
        """The slow path, which a first call takes, and every call of a function with ordered effects."""
        output = stock(*args)
        watchdog.called()
        return output

    _PostHook(after_call).install()
    Patches().wrap(_private_module("interpreters.pxla").ExecuteReplicated, "__call__", execute)


class _PostHook:
    """Keeps a function in JAX's one slot for a hook that runs after each call.

    JAX uses the slot for its NaN check, and rewrites it whenever `debug_nans` changes, as happens inside many `jnp`
    functions. The slot has a global value and a value for each thread.
    """

    def __init__(self, hook: Callable[..., None]) -> None:
        self._hook = hook
        self._api = _private_module("api")
        self._slot = getattr(self._api, "_post_hook_state", None)  # It is None before JAX 0.8.

    def install(self) -> None:
        self._on_global_change(None)
        if self._slot is not None and self._slot.get_local() is None:  # A thread's None hides the global value.
            self._fill_local_slot()
        for setting in (self._api.config.debug_nans, self._api.config.debug_infs):
            setting._add_hooks(self._on_global_change, self._on_local_change)

    def _on_global_change(self, value: Any) -> None:
        self._api._update_debug_special_global(value)
        self._fill_global_slot()

    def _on_local_change(self, value: Any) -> None:
        self._api._update_debug_special_thread_local(value)
        self._fill_local_slot()

    def _fill_global_slot(self) -> None:
        if self._slot is None:
            state = self._api.jax_jit.global_state()
            state.post_hook = self._replacement_for(state.post_hook)
        else:
            self._slot.set_global(self._replacement_for(self._slot.get_global()))

    def _fill_local_slot(self) -> None:
        if self._slot is None:
            state = self._api.jax_jit.thread_local_state()
            state.post_hook = self._replacement_for(state.post_hook)
        else:
            self._slot.set_local(self._replacement_for(self._slot.get_local()))

    def _replacement_for(self, current_hook: Any) -> Callable[..., None]:
        if current_hook is self._api._nan_check_posthook:
            return self._check_nans_and_call_hook
        return self._hook

    def _check_nans_and_call_hook(self, *call: Any) -> None:
        self._api._nan_check_posthook(*call)
        self._hook(*call)


def _report_annotated_step(stock: Callable[..., None], annotation: Any, name: str, **fields: Any) -> None:
    stock(annotation, name, **fields)
    if "train" not in name and not requested.is_training_step(name):
        return
    number = fields.get("step_num")
    # Reading a number that is on the device would wait for the device.
    step = int(number) if isinstance(number, (int, numbers.Integral)) else None
    watchdog.stepped(step, PROFILER)


# Finding the loss among a function's results.


def _offer_results_of_slow_calls(results: Results) -> None:
    """The post hook misses a function's first call, and every call of a function with a callback."""

    def after_slow_call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        variables = sys._getframe(2).f_locals  # Frame 1 is the wrapper from `Patches`, and 2 is JAX's `cache_miss`.
        if variables.get("executable") is not None and "fun" in variables:  # Otherwise the call is being traced.
            results.offer(variables["fun"], variables.get("args_flat"), variables.get("outs"))
        return stock(*args, **kwargs)

    Patches().wrap(_private_module("pjit"), "_get_fastpath_data", after_slow_call)


def _offer_results_of_precompiled_calls(jax: ModuleType, results: Results) -> None:
    """The post hook gets no name for a function that was compiled ahead of time."""
    stock = jax.stages.Compiled.__call__

    @functools.wraps(stock)
    def call_compiled(*args: Any, **kwargs: Any) -> Any:
        output = stock(*args, **kwargs)
        results.offer(args[0], args[1:] or kwargs, output)
        return output

    Patches().replace(jax.stages.Compiled, __call__=call_compiled)


def _is_container(value: Any) -> bool:
    return not sys.modules["jax"].tree_util.all_leaves([value])


def _float_rank(value: Any) -> int | None:
    """The number of axes of a floating-point array. None for any other value."""
    is_array = isinstance(value, (sys.modules["jax"].Array, sys.modules["numpy"].ndarray))
    if is_array and "float" in str(value.dtype):
        return value.ndim
    return None


def _describe(function: Any, arguments: Any, results: list[Leaf]) -> Function:
    is_pmapped = type(function).__name__ == "PmapFunction"
    source = _unwrap(function)
    name = _name_of(source)
    if name in _PMAP_NAMES:
        is_pmapped = True
        source = _function_under_pmap(source)
        name = _name_of(source)
        if name in _PMAP_NAMES:
            name = "a function under pmap"
    elif inspect.isfunction(source) and str(source.__module__).startswith("jax._src."):
        name = ""  # JAX's own functions are never training steps.
    device_axes = 1 if is_pmapped else 0
    return Function(name, _returns_weights(arguments, results, device_axes), source, device_axes)


def _unwrap(function: Any) -> Any:
    """The function inside any decorators and partials."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _unwrap(function.func)
    return function


def _name_of(function: Any) -> str:
    if isinstance(function, sys.modules["jax"].stages.Compiled):
        return re.sub(r"^p?jit\((.*)\)$", r"\1", function._executable.unsafe_call.name)
    if type(function).__name__ == "PjitFunction":  # Only the function inside a `Compiled` wraps no Python function.
        return ""
    return str(getattr(function, "__name__", type(function).__name__))


def _function_under_pmap(wrapper: Any) -> Any:
    """The user's function inside `pmap`'s wrapper. A wrapper that was compiled ahead of time no longer holds it."""
    if not inspect.isfunction(wrapper):
        return wrapper
    mapped = inspect.getclosurevars(wrapper).nonlocals.get("fun")
    return _unwrap(getattr(mapped, "f", wrapper))


def _returns_weights(arguments: Any, results: list[Leaf], device_axes: int) -> bool:
    """Whether a function returns new weights, or their gradients.

    It does if its results have the shape of the first array among its arguments, and of many of the others.
    """
    result_shapes = {leaf.value.shape for leaf in results}
    argument_shapes = []
    for array in sys.modules["jax"].tree_util.tree_leaves(arguments):
        rank = _float_rank(array)
        if rank is not None and rank > device_axes:
            argument_shapes.append(array.shape)
    if not argument_shapes or argument_shapes[0] not in result_shapes:
        return False
    matches = sum(shape in result_shapes for shape in argument_shapes)
    return matches * _MAX_ARGUMENTS_PER_WEIGHT >= len(argument_shapes)


# Compilations.


class _Compilations(NamedTuple):
    """How often one function has been compiled."""

    total: int = 0
    last_step: int | None = None


_compilations: dict[str, _Compilations] = {}  # By the function's name.


def _on_duration_event(event: str, _seconds: float, fun_name: object = "", **_: object) -> None:
    """JAX reports a compilation before the compiled function runs."""
    if event != _COMPILATION_EVENT:
        return
    name = str(fun_name)
    # Beside TensorFlow, JAX may be only a helper on the CPU.
    is_trainer = "tensorflow" not in sys.modules or requested.is_training_step(name)
    if is_trainer and "require_device" in requested.unchecked:
        check_device()
    _count_compilation(name)
    watchdog.arm()


def _count_compilation(name: str) -> None:
    """JAX's own functions compile for each new shape while a model is set up, so they count once a step at most."""
    so_far = _compilations.get(name, _Compilations())
    if _is_compiling_jax_function() and watchdog.step == so_far.last_step:
        return
    _compilations[name] = _Compilations(so_far.total + 1, watchdog.step)
    watchdog.note_compilations(so_far.total + 1)


def _is_compiling_jax_function() -> bool:
    """Whether the function that this thread compiles is part of JAX. A function that cannot be found counts as one."""
    for frame in walk(sys._getframe(1)):
        if frame.f_code.co_name == "cache_miss":
            function = frame.f_locals.get("fun")
            return str(getattr(function, "__module__", "jax.")).startswith("jax.")
    return True


# The start of the backends.


class _Stalled(BaseException):
    """Carries a StallError past JAX, which takes any Exception for a missing backend and may go on with the CPU."""


def _watch_backend_start() -> None:
    """On a TPU, starting the backend waits for the other hosts.

    The watchdog is armed for the start alone: the work that follows has no deadline until a function is called.
    """
    bridge = _private_module("xla_bridge")
    has_started = bridge.backends_are_initialized

    def start_all(stock: Callable[[], Any]) -> Any:
        should_arm = watchdog.armed is None and not has_started()
        if should_arm:
            watchdog.arm()
        try:
            return stock()
        except _Stalled as stalled:
            raise stalled.args[0] from None
        finally:
            if should_arm:
                watchdog.disarm()

    def start_one(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except StallError as error:
            raise _Stalled(error) from None

    Patches().wrap(bridge, "backends", start_all)
    Patches().wrap(bridge, "_init_backend", start_one)


# Diagnosing a stall.


def add_evidence(evidence: Evidence) -> None:
    jax = sys.modules["jax"]
    bridge = _private_module("xla_bridge")
    is_starting = bridge._backend_lock.locked()
    if is_starting or not bridge.backends_are_initialized():
        return
    evidence.details["devices"] = jax.default_backend().upper()
    if jax.process_count() > 1:
        evidence.details["process"] = f"{jax.process_index()} of {jax.process_count()}"
        is_computing = any(not array.is_deleted() and not array.is_ready() for array in jax.live_arrays())
        evidence.in_collective = is_computing or _is_blocked_in_call(evidence)


def _is_blocked_in_call(evidence: Evidence) -> bool:
    """Whether the stalled thread is in a compiled function. On the CPU, a call may compute before it returns."""
    frames = read_frames(evidence.thread).get(evidence.thread, [])
    if not frames:
        return False
    innermost, _line = frames[0]
    if any(type(value).__name__ == "PjitFunction" for value in values_in_statement(innermost)):
        return True
    if watchdog.loops.is_at_jax_call_site(innermost):
        return True
    stalled_stack = next(iter(evidence.stacks.values()), [])
    return awaits_devices(stalled_stack)
