"""Instruments JAX. Every private name of its that a watchdog relies on is here."""

from __future__ import annotations

import functools
import importlib
import inspect
import numbers
import re
import sys
from types import ModuleType
from typing import Any, Callable

from ..base import heartbeat
from ..base.patches import Patches
from ..base.stacks import read_frames
from ..errors import StallError
from ..watch import requested
from ..watch.diagnosis import Evidence, awaits_devices
from ..watch.implicit import PROFILER, watchdog
from ..watch.implicit.bytecode import named_in_statement
from ..watch.implicit.call_sites import walk
from ..watch.implicit.results import Function, Library, Results
from ..watch.implicit.structure import Leaf

_COMPILED = "/jax/core/compile/backend_compile_duration"
_DEVICE_FIX = "Install jax[tpu] or jax[cuda], unset JAX_PLATFORMS, and look in JAX's log for why the backend failed."
_PMAP_NAMES = ("_fun", "parallel computation")  # What JAX calls a function under `pmap`, from JAX 0.8 and before.
_MOST_ARGUMENTS_PER_WEIGHT = 4
_compilations: dict[str, tuple[int, int | None]] = {}  # By function, how many, and the step of the last.


class _Stalled(BaseException):
    """Carries a StallError past JAX, which takes any Exception for a missing backend and may go on with the CPU."""


def install(jax: ModuleType, _options: object) -> None:
    results = Results(Library(_is_container, _axes, _describe))

    def after_call(function: Any, args: Any, kwargs: Any, output: Any) -> None:
        if watchdog.stacks_left > 0:
            watchdog.loops.note_site(sys._getframe(1))
        watchdog.called()
        scalar = results.offer(function, args or kwargs, output)
        if scalar is not None:
            watchdog.in_flight.append(scalar)
        if "require_device" in requested.unchecked and watchdog.loops.found:
            check_device()

    def execute(stock: Callable[..., Any], *args: Any) -> Any:
        """The path of a first call, and of every call of a function with ordered effects."""
        output = stock(*args)
        watchdog.called()
        return output

    def annotate(stock: Callable[..., None], annotation: Any, name: str, **fields: Any) -> None:
        stock(annotation, name, **fields)
        if "train" in name or requested.is_training_step(name):
            _stepped(fields.get("step_num"), PROFILER)

    _set_post_hook(_private("api"), after_call)
    Patches().wrap(_private("interpreters.pxla").ExecuteReplicated, "__call__", execute)
    Patches().wrap(jax.profiler.StepTraceAnnotation, "__init__", annotate)
    Patches().wrap(jax.distributed, "initialize", watchdog.armed_call)
    jax.monitoring.register_event_duration_secs_listener(_on_compiled)
    _watch_backend_start(_private("xla_bridge"))
    _offer_other_results(jax, results)


def _offer_other_results(jax: ModuleType, results: Results) -> None:
    """The post hook misses a first call and every call with a callback, and has no name for a `Compiled`."""

    def after_slow_call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = sys._getframe(2).f_locals  # Those of `cache_miss`.
        if call.get("executable") is not None and "fun" in call:  # Otherwise the call is being traced.
            results.offer(call["fun"], call.get("args_flat"), call.get("outs"))
        return stock(*args, **kwargs)

    call_compiled = jax.stages.Compiled.__call__

    @functools.wraps(call_compiled)
    def after_compiled_call(*args: Any, **kwargs: Any) -> Any:
        output = call_compiled(*args, **kwargs)
        results.offer(args[0], args[1:] or kwargs, output)
        return output

    Patches().wrap(_private("pjit"), "_get_fastpath_data", after_slow_call)
    Patches().replace(jax.stages.Compiled, __call__=after_compiled_call)


def _is_container(value: Any) -> bool:
    return not sys.modules["jax"].tree_util.all_leaves([value])


def _axes(value: Any) -> int | None:
    is_array = isinstance(value, (sys.modules["jax"].Array, sys.modules["numpy"].ndarray))
    return value.ndim if is_array and "float" in str(value.dtype) else None


def _describe(function: Any, arguments: Any, results: list[Leaf]) -> Function:
    is_mapped = type(function).__name__ == "PmapFunction"
    source = _unwrapped(function)
    name = _name(source)
    if name in _PMAP_NAMES:
        is_mapped = True
        source = _mapped_function(source)
        name = _name(source)
    elif str(getattr(source, "__module__", "")).startswith("jax._src.") and inspect.isfunction(source):
        name = ""
    if name in _PMAP_NAMES:
        name = "a function under pmap"
    device_axes = int(is_mapped)
    return Function(name, _returns_weights(arguments, results, device_axes), source, device_axes)


def _unwrapped(function: Any) -> Any:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _unwrapped(function.func)
    return function


def _name(function: Any) -> str:
    jax = sys.modules["jax"]
    if isinstance(function, jax.stages.Compiled):
        return re.sub(r"^p?jit\((.*)\)$", r"\1", function._executable.unsafe_call.name)
    if type(function).__name__ == "PjitFunction":  # The one inside a `Compiled`.
        return ""
    return str(getattr(function, "__name__", type(function).__name__))


def _mapped_function(wrapper: Any) -> Any:
    """The user's function inside `pmap`'s wrapper. One that was compiled ahead of time no longer has it."""
    if not inspect.isfunction(wrapper):
        return wrapper
    mapped = inspect.getclosurevars(wrapper).nonlocals.get("fun")
    return _unwrapped(getattr(mapped, "f", wrapper))


def _returns_weights(arguments: Any, results: list[Leaf], device_axes: int) -> bool:
    """Whether the results have arrays like the first argument's and many others: new weights, or their gradients."""
    arrays = sys.modules["jax"].tree_util.tree_leaves(arguments)
    returned = {leaf.value.shape for leaf in results}
    matches = [array.shape in returned for array in arrays if (_axes(array) or 0) > device_axes]
    return any(matches[:1]) and sum(matches) * _MOST_ARGUMENTS_PER_WEIGHT >= len(matches)


def _watch_backend_start(bridge: Any) -> None:
    """On a TPU, this waits for the other hosts. The work that follows it has no deadline until a function is called."""
    has_started = bridge.backends_are_initialized

    def start_all(stock: Callable[[], Any]) -> Any:
        was_idle = watchdog.armed is None and not has_started()
        if was_idle:
            watchdog.arm()
        try:
            return stock()
        except _Stalled as stalled:
            raise stalled.args[0] from None
        finally:
            if was_idle:
                watchdog.disarm()

    def start_one(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except StallError as error:
            raise _Stalled(error) from None

    Patches().wrap(bridge, "backends", start_all)
    Patches().wrap(bridge, "_init_backend", start_one)


def follow_preemption(module: ModuleType, _options: object) -> None:
    """`jax.distributed` handles TERM in native code. The script then saves and exits with 0, unfinished."""

    def reached(stock: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        is_due = stock(*args, **kwargs)
        if is_due:
            heartbeat.report_lifecycle(notice="JAX reached its preemption sync point")
        return is_due

    Patches().wrap(module, "reached_preemption_sync_point", reached)


def check_device() -> None:
    """Only once JAX has started its backends: asking sooner would break `jax.distributed.initialize`."""
    if _private("xla_bridge").backends_are_initialized():
        platform = sys.modules["jax"].default_backend().upper()
        requested.check_device("JAX", [platform], _DEVICE_FIX)


def add_evidence(evidence: Evidence) -> None:
    jax = sys.modules["jax"]
    bridge = _private("xla_bridge")
    if bridge._backend_lock.locked() or not bridge.backends_are_initialized():  # A backend that starts has the lock.
        return
    evidence.details["devices"] = jax.default_backend().upper()
    if jax.process_count() > 1:
        evidence.details["process"] = f"{jax.process_index()} of {jax.process_count()}"
        is_computing = any(not array.is_deleted() and not array.is_ready() for array in jax.live_arrays())
        evidence.in_collective = is_computing or _is_in_a_call(evidence)


def _is_in_a_call(evidence: Evidence) -> bool:
    """On the CPU, a call may do its computing before it returns."""
    frames = read_frames(evidence.thread).get(evidence.thread, [])
    if not frames:
        return False
    is_compiled = any(type(value).__name__ == "PjitFunction" for value in named_in_statement(frames[0][0]))
    at_site = is_compiled or watchdog.loops.is_at_site(frames[0][0])
    return at_site or awaits_devices(next(iter(evidence.stacks.values()), []))


def _set_post_hook(api: Any, hook: Callable[..., None]) -> None:
    """JAX has one slot, which it rewrites whenever `debug_nans` changes, as it does inside many `jnp` functions."""

    def check_and_hook(*call: Any) -> None:
        api._nan_check_posthook(*call)
        hook(*call)

    def refill(scope: str) -> None:
        if hasattr(api, "_post_hook_state"):
            is_checking = getattr(api._post_hook_state, f"get_{scope}")() is api._nan_check_posthook
            getattr(api._post_hook_state, f"set_{scope}")(check_and_hook if is_checking else hook)
        else:  # Before JAX 0.8.
            state = api.jax_jit.global_state() if scope == "global" else api.jax_jit.thread_local_state()
            state.post_hook = check_and_hook if state.post_hook is api._nan_check_posthook else hook

    def on_global_change(value: Any) -> None:
        api._update_debug_special_global(value)
        refill("global")

    def on_local_change(value: Any) -> None:
        api._update_debug_special_thread_local(value)
        refill("local")

    on_global_change(None)
    if hasattr(api, "_post_hook_state") and api._post_hook_state.get_local() is None:  # It hides the global one.
        refill("local")
    for setting in (api.config.debug_nans, api.config.debug_infs):
        setting._add_hooks(on_global_change, on_local_change)


def _count_compilation(name: str) -> None:
    """JAX's own functions compile for each new shape while a model is set up, so those count only across steps."""
    misses = [frame for frame in walk(sys._getframe()) if frame.f_code.co_name == "cache_miss"]
    function = misses[0].f_locals.get("fun") if misses else None
    is_library = str(getattr(function, "__module__", "jax.")).startswith("jax.")
    count, step = _compilations.get(name, (0, None))
    if not is_library or watchdog.step != step:
        _compilations[name] = count + 1, watchdog.step
        watchdog.note_compilations(count + 1)


def _on_compiled(event: str, _seconds: float, fun_name: object = "", **_: object) -> None:
    """This comes before the function runs. Beside TensorFlow, JAX may be only a helper on the CPU."""
    if event == _COMPILED:
        is_trainer = "tensorflow" not in sys.modules or requested.is_training_step(str(fun_name))
        if is_trainer and "require_device" in requested.unchecked:
            check_device()
        _count_compilation(str(fun_name))
        watchdog.arm()


def _stepped(step: Any, source: int) -> None:
    """Reading a number that is on the device would wait for the device."""
    watchdog.stepped(int(step) if isinstance(step, (int, numbers.Integral)) else None, source)


def _private(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")
