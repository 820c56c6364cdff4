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
_JAX_SETTINGS_MODULES = ("config", "mesh", "layout", "api")
_warn_once = WarnOnce()


def capture() -> ContextManager[None]:
    """This thread's context variables and its scopes of TensorFlow, Keras, JAX and gin, to be entered on another."""
    scopes = [scope for library, read in _LIBRARIES.items() if library in sys.modules for scope in read()]
    modules = [sys.modules[name] for name in _THREAD_LOCAL_MODULES if name in sys.modules]
    scopes += [scope for module in modules for scope in _thread_local_scopes(module)]
    return _entered(contextvars.copy_context(), scopes)


def carry(function: Callable[[], T]) -> Callable[[], T]:
    """Wrap `function` to run once, in the state that this thread has now."""
    state = capture()

    def carried() -> T:
        with state:
            return function()

    return carried


@contextlib.contextmanager
def _entered(variables: contextvars.Context, scopes: list[Callable[[], ContextManager[Any]]]) -> Iterator[None]:
    for variable, value in variables.items():
        variable.set(value)
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(scope())
        yield


def _gin_scopes() -> list[Callable[[], ContextManager[Any]]]:
    gin = sys.modules["gin"]
    names = gin.current_scope()
    return [lambda: gin.config_scope(names)] if names else []


def _jax_scopes() -> list[Callable[[], ContextManager[Any]]]:
    try:
        return _jax_settings_scopes()
    except (AttributeError, ImportError) as error:
        _warn_once(f"cannot instrument this version of jax ({error}). Set its mesh and precision inside the call.")
        return []


def _jax_settings_scopes() -> list[Callable[[], ContextManager[Any]]]:
    """Makers of the scopes that give another thread this one's mesh, precision and other settings."""
    config = importlib.import_module("jax._src.config")
    if not hasattr(config, "config_ext"):  # Before JAX 0.4.36.
        given = dict(vars(config._thread_local_state))
        return [lambda name=name: config.config._value_holders[name](given[name]) for name in given]  # type: ignore[misc]
    unset = config.config_ext.unset
    values = [(setting, setting.get_local()) for setting in _jax_settings(config)]
    return [lambda: _swapped([(setting, value) for setting, value in values if value is not unset])]


@functools.lru_cache(maxsize=None)
def _jax_settings(config: Any) -> list[Any]:
    modules = [sys.modules.get(f"jax._src.{name}", config) for name in _JAX_SETTINGS_MODULES]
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


def _tensorflow_scopes() -> list[Callable[[], ContextManager[Any]]]:
    """Makers of the scopes that give another thread this one's graph, session, device and strategy."""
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


def _thread_local_scopes(module: Any) -> list[Callable[[], ContextManager[Any]]]:
    """For a module that keeps "global" settings for each thread, such as Keras's dtype policy."""
    stores = [value for value in vars(module).values() if isinstance(value, threading.local)]
    settings = [{name: _unshared(value) for name, value in vars(store).items()} for store in stores]

    def adopt() -> ContextManager[None]:
        for store, values in zip(stores, settings):
            vars(store).update(values)
        return contextlib.nullcontext()

    return [adopt]


def _unshared(value: Any) -> Any:
    """Keras appends to its list of new variables, and later replaces it. A shared one would stay full here."""
    return list(value) if type(value) is list else value


_LIBRARIES: dict[str, Callable[[], list[Callable[[], ContextManager[Any]]]]] = {
    "gin": _gin_scopes,
    "tensorflow": _tensorflow_scopes,
    "jax": _jax_scopes,
}
_THREAD_LOCAL_MODULES = ("keras.src.backend.common.global_state", "jax._src.mesh", "flax.core.spmd")
