"""Instruments JAX and Orbax. Every private name of theirs that a watchdog relies on is here."""

from __future__ import annotations

import contextlib
import functools
import importlib
import numbers
import sys
from types import ModuleType
from typing import Any, Callable, ContextManager, Iterator

from ..base import heartbeat
from ..base.patches import Patches
from ..base.stacks import read_frames
from ..watch.diagnosis import Evidence, awaits_devices
from . import requested
from .implicit import PROFILER, SAVER, watchdog
from .implicit.call_sites import named_in_statement
from .implicit.results import Results

_COMPILED = "/jax/core/compile/backend_compile_duration"
_DEVICE_FIX = "Install jax[tpu] or jax[cuda], unset JAX_PLATFORMS, and look in JAX's log for why the backend failed."
_SETTINGS_MODULES = ("config", "mesh", "layout", "api")


def install(jax: ModuleType, _options: object) -> None:
    results = Results(lambda value: isinstance(value, jax.Array) and not value.ndim)

    def after_call(function: Any, _args: Any, _kwargs: Any, output: Any) -> None:
        if watchdog.stacks_left > 0:
            watchdog.loops.note_site(sys._getframe(1))
        watchdog.called()
        scalar = results.offer(function, output)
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


def follow_orbax(module: ModuleType, _options: object) -> None:
    def save(stock: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
        _stepped(args[0] if args else kwargs.get("step"), SAVER)
        return stock(manager, *args, **kwargs)

    for name in ("save", "should_save"):
        Patches().wrap(module.CheckpointManager, name, save)


def follow_preemption(module: ModuleType, _options: object) -> None:
    """`jax.distributed` handles TERM in native code. The script then saves and exits with 0, unfinished."""

    def reached(stock: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        is_due = stock(*args, **kwargs)
        if is_due:
            heartbeat.update(notice="JAX reached its preemption sync point")
        return is_due

    Patches().wrap(module, "reached_preemption_sync_point", reached)


def check_device() -> None:
    """Only once JAX has started its backends: asking sooner would break `jax.distributed.initialize`."""
    if _private("xla_bridge").backends_are_initialized():
        platform = sys.modules["jax"].default_backend().upper()
        requested.check_device("JAX", [platform], _DEVICE_FIX)


def add_evidence(evidence: Evidence) -> None:
    jax = sys.modules["jax"]
    if not _private("xla_bridge").backends_are_initialized():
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


def thread_scopes() -> list[Callable[[], ContextManager[Any]]]:
    """Makers of the scopes that give another thread this one's mesh, precision and other settings."""
    config = _private("config")
    if not hasattr(config, "config_ext"):  # Before JAX 0.4.36.
        given = dict(vars(config._thread_local_state))
        return [lambda name=name: config.config._value_holders[name](given[name]) for name in given]  # type: ignore[misc]
    unset = config.config_ext.unset
    values = [(setting, setting.get_local()) for setting in _settings(config)]
    return [lambda: _swapped([(setting, value) for setting, value in values if value is not unset])]


@functools.lru_cache(maxsize=None)
def _settings(config: Any) -> list[Any]:
    modules = [sys.modules.get(f"jax._src.{name}", config) for name in _SETTINGS_MODULES]
    values = [*config.config._value_holders.values(), *(value for module in modules for value in vars(module).values())]
    return list({id(value): value for value in values if isinstance(value, config.config_ext.Config)}.values())


@contextlib.contextmanager
def _swapped(values: list[tuple[Any, Any]]) -> Iterator[None]:
    before = [(setting, setting.swap_local(value)) for setting, value in values]
    try:
        yield
    finally:
        for setting, value in before:
            setting.set_local(value)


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


def _on_compiled(event: str, _seconds: float, fun_name: object = "", **_: object) -> None:
    """This comes before the function runs. Beside TensorFlow, JAX may be only a helper on the CPU."""
    if event == _COMPILED:
        is_trainer = "tensorflow" not in sys.modules or requested.is_training_step(str(fun_name))
        if is_trainer and "require_device" in requested.unchecked:
            check_device()
        watchdog.arm()


def _stepped(step: Any, source: int) -> None:
    """Reading a number that is on the device would wait for the device."""
    watchdog.stepped(int(step) if isinstance(step, (int, numbers.Integral)) else None, source)


def _private(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")
