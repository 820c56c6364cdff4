"""Making a function behave on a call thread as it would on its caller's, by the libraries' private thread state."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import sys
import threading
from typing import Any, Callable, ContextManager, Iterator, TypeVar

from .output import WarnOnce

T = TypeVar("T")
Scope = Callable[[], ContextManager[Any]]  # Called on the other thread, which then enters the result.

_JAX_SETTINGS_MODULES = ("config", "mesh", "layout", "api")
# These keep "global" settings for each thread, such as Keras's dtype policy.
_THREAD_LOCAL_MODULES = ("keras.src.backend.common.global_state", "jax._src.mesh", "flax.core.spmd")
_warn_once = WarnOnce()


def capture() -> ContextManager[None]:
    """This thread's context variables and its scopes of TensorFlow, Keras, JAX and gin, to be entered on another."""
    scopes: list[Scope] = []
    if "gin" in sys.modules:
        scopes += _gin_scopes()
    if "tensorflow" in sys.modules:
        scopes += _tensorflow_scopes()
    if "jax" in sys.modules:
        scopes += _jax_scopes()
    for name in _THREAD_LOCAL_MODULES:
        if name in sys.modules:
            scopes.append(_thread_local_scope(sys.modules[name]))
    return _entered(contextvars.copy_context(), scopes)


def carry(function: Callable[[], T]) -> Callable[[], T]:
    """Wrap `function` to run once, in the state that this thread has now."""
    state = capture()

    def carried() -> T:
        with state:
            return function()

    return carried


@contextlib.contextmanager
def _entered(variables: contextvars.Context, scopes: list[Scope]) -> Iterator[None]:
    for variable, value in variables.items():
        variable.set(value)
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(scope())
        yield


def _gin_scopes() -> list[Scope]:
    gin = sys.modules["gin"]
    names = gin.current_scope()
    if not names:
        return []
    return [lambda: gin.config_scope(names)]


def _tensorflow_scopes() -> list[Scope]:
    """This thread's graph, session, device and strategy."""
    from tensorflow.python.eager import context
    from tensorflow.python.framework import ops

    tf = sys.modules["tensorflow"].compat.v1
    scopes = []
    if ops.has_default_graph():
        scopes.append(tf.get_default_graph().as_default)
    if tf.get_default_session() is not None:
        scopes.append(tf.get_default_session().as_default)
    if tf.executing_eagerly() and context.context().device_name:
        device = context.context().device_name
        scopes.append(lambda: tf.device(device))
    if tf.distribute.has_strategy():
        scopes.append(tf.distribute.get_strategy().scope)
    return scopes


def _jax_scopes() -> list[Scope]:
    """This thread's mesh, precision and other settings."""
    try:
        config = importlib.import_module("jax._src.config")
        if hasattr(config, "config_ext"):
            return [_jax_settings_scope(config)]
        return _old_jax_scopes(config)
    except (AttributeError, ImportError) as error:
        _warn_once(f"cannot instrument this version of jax ({error}). Set its mesh and precision inside the call.")
        return []


def _old_jax_scopes(config: Any) -> list[Scope]:
    """Before JAX 0.4.36, the values are in a `threading.local`, and calling a setting gives its context manager."""

    def enter(name: str, value: Any) -> ContextManager[Any]:
        return config.config._value_holders[name](value)

    return [functools.partial(enter, name, value) for name, value in vars(config._thread_local_state).items()]


def _jax_settings_scope(config: Any) -> Scope:
    unset = config.config_ext.unset
    local_values = []
    for setting in _all_jax_settings(config):
        value = setting.get_local()
        if value is not unset:
            local_values.append((setting, value))
    return lambda: _jax_settings_applied(local_values)


@functools.lru_cache(maxsize=None)
def _all_jax_settings(config: Any) -> list[Any]:
    candidates = list(config.config._value_holders.values())
    for name in _JAX_SETTINGS_MODULES:
        module = sys.modules.get(f"jax._src.{name}", config)
        candidates += vars(module).values()
    settings_by_id = {id(value): value for value in candidates if isinstance(value, config.config_ext.Config)}
    return list(settings_by_id.values())


@contextlib.contextmanager
def _jax_settings_applied(values: list[tuple[Any, Any]]) -> Iterator[None]:
    previous_values = [(setting, setting.swap_local(value)) for setting, value in values]
    try:
        yield
    finally:
        for setting, value in previous_values:
            setting.set_local(value)


def _thread_local_scope(module: Any) -> Scope:
    """Copies this thread's values in the module's `threading.local` objects to the other thread, for good."""
    stores = [value for value in vars(module).values() if isinstance(value, threading.local)]
    snapshots = [_snapshot(store) for store in stores]

    def adopt() -> ContextManager[None]:
        for store, snapshot in zip(stores, snapshots):
            vars(store).update(snapshot)
        return contextlib.nullcontext()

    return adopt


def _snapshot(store: threading.local) -> dict[str, Any]:
    """This thread's values in `store`, with lists copied.

    Keras appends to its list of new variables, and later replaces the list. A shared one would stay full here.
    """
    values = dict(vars(store))
    for name, value in values.items():
        if type(value) is list:
            values[name] = list(value)
    return values
