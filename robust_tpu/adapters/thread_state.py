"""Making a function behave on a call thread as it would on its caller's."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import importlib
import signal
import sys
import threading
from typing import Any, Callable, ContextManager, Iterator, TypeVar

from ..base.output import WarnOnce
from ..base.patches import Patches
from ..watch import interrupt

T = TypeVar("T")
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
        return importlib.import_module(f"{__package__}.jax").thread_scopes()
    except (AttributeError, ImportError) as error:
        _warn_once(f"cannot instrument this version of jax ({error}). Set its mesh and precision inside the call.")
        return []


def _thread_local_scopes(module: Any) -> list[Callable[[], ContextManager[Any]]]:
    """For a module that keeps "global" settings for each thread, such as Keras's dtype policy."""
    stores = [value for value in vars(module).values() if isinstance(value, threading.local)]
    settings = [dict(vars(store)) for store in stores]

    def adopt() -> ContextManager[None]:
        for store, values in zip(stores, settings):
            vars(store).update(values)
        return contextlib.nullcontext()

    return [adopt]


_LIBRARIES: dict[str, Callable[[], list[Callable[[], ContextManager[Any]]]]] = {
    "gin": _gin_scopes,
    "tensorflow": lambda: importlib.import_module(f"{__package__}.tf_internals").thread_scopes(),
    "jax": _jax_scopes,
}
_THREAD_LOCAL_MODULES = ("keras.src.backend.common.global_state", "jax._src.mesh", "flax.core.spmd")


@contextlib.contextmanager
def signal_handlers_settable() -> Iterator[None]:
    """Let other threads call `signal.signal`, as TPUEstimator and users' hooks do, by passing it to the main one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    stock = signal.signal

    def set_handler(number: int, handler: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            return stock(number, handler)
        previous = signal.getsignal(number)
        if previous is not handler:
            _on_main_thread(lambda: stock(number, handler))
        return previous

    with Patches().replace(signal, signal=set_handler):
        yield


def remember_ctrl_c() -> Callable[[], None]:
    """TPUEstimator makes Ctrl-C kill the process, and undoes that only on success. The function returned undoes it."""
    handler = signal.getsignal(signal.SIGINT)

    def restore() -> None:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and callable(handler) and signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
            signal.signal(signal.SIGINT, handler)

    return restore


def _on_main_thread(function: Callable[[], object]) -> None:
    outcome: concurrent.futures.Future[object] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    interrupt.call_on_main_thread(run)
    outcome.result()
