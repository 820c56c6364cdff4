"""Instruments PyTorch. Every private name of its that a watchdog relies on is here."""

from __future__ import annotations

import importlib
import weakref
from types import ModuleType
from typing import Any, Callable

from ..base.patches import Patches
from ..watch.implicit import OPTIMIZER, watchdog

_PATIENCE = 20  # The optimizer that gives the step is replaced once others have made this many steps without it.
_EAGER_DEVICES = ("cpu", "cuda", "mps")  # On a lazy device such as XLA, reading a tensor would run its graph again.


def install(torch: ModuleType, _options: object) -> None:
    hooks = importlib.import_module("torch.optim.optimizer")
    training = _Training(torch)
    hooks.register_optimizer_step_post_hook(training.after_step)
    Patches().wrap(torch.autograd, "backward", training.backward)


class _Training:
    """Nothing is reported before an optimizer's step, so a script that only loads data with PyTorch is unchanged."""

    def __init__(self, torch: ModuleType) -> None:
        self._is_tensor = torch.is_tensor
        self._is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)
        self._loader_iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        self._has_stepped = False
        self._steps = _Steps()
        self._first_step: int | None = None
        self._loss: Any = None

    def backward(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The loss is the scalar that is differentiated."""
        stock(*args, **kwargs)
        loss: Any = args[0] if args else None
        if not self._is_compiling() and self._is_tensor(loss) and not loss.ndim and loss.device.type in _EAGER_DEVICES:
            self._loss = loss.detach()

    def after_step(self, optimizer: Any, *_: object) -> None:
        """A GradScaler skips the step after an overflow, so that loss is not checked."""
        if self._is_compiling():
            return
        if not self._has_stepped:
            self._has_stepped = True
            Patches().wrap(self._loader_iterator, "__next__", _take_batch)
        self._report(self._steps.after(optimizer))
        loss, self._loss = self._loss, None
        if loss is not None and not watchdog.has_named_loss:
            watchdog.saw_loss(loss, watchdog.step, "the tensor that backward() is called on", is_guess=True)

    def _report(self, step: int | None) -> None:
        """The first number waits for the second, so that a loop that calls `beat` is known only by its own numbers."""
        if watchdog.step is None and step is not None:
            self._first_step = self._first_step or step
            if step == self._first_step:
                step = None
            else:
                watchdog.stepped(self._first_step, OPTIMIZER)
        watchdog.stepped(step, OPTIMIZER)


def _take_batch(stock: Callable[[Any], Any], iterator: Any) -> Any:
    """An evaluation makes no steps, so its batches show that it is alive."""
    batch = stock(iterator)
    watchdog.took_batch()
    return batch


class _Steps:
    """The step is the count that an optimizer keeps in its state, since only that survives a resume."""

    def __init__(self) -> None:
        self._counts: weakref.WeakKeyDictionary[Any, _Count] = weakref.WeakKeyDictionary()
        self._leader: Callable[[], _Count | None] = lambda: None  # A weak reference.
        self._steps_of_others = 0

    def after(self, optimizer: Any) -> int | None:
        """None unless this optimizer is the one that gives the step: of those in use, the one that is furthest."""
        count = self._counts.get(optimizer) or self._counts.setdefault(optimizer, _Count())
        count.read(optimizer.state)
        leader = self._leader()
        self._steps_of_others += 1
        if not count.value:
            return None
        if leader is None or count.value >= leader.value or self._steps_of_others > _PATIENCE:
            self._leader, self._steps_of_others = weakref.ref(count), 0
            return count.value
        return None


class _Count:
    """The highest "step" among an optimizer's parameters, or 0. A parameter with no gradient falls behind."""

    def __init__(self) -> None:
        self.value = 0
        self._parameter: Any = None
        self._searches_left = _PATIENCE  # Searching takes long, and plain SGD will never have a count.

    def read(self, states: dict[Any, Any]) -> None:
        value = _step_in(states.get(self._parameter))
        if value != self.value + 1 and (self.value or self._searches_left):
            self._searches_left = max(self._searches_left - 1, 0)
            self._parameter = max(states, key=lambda parameter: _step_in(states[parameter]), default=None)
            value = _step_in(states.get(self._parameter))
        self.value = value


def _step_in(state: Any) -> int:
    """0 if there is no count, or if reading it would wait for a device."""
    step: Any = state.get("step") if isinstance(state, dict) else None
    if isinstance(step, (int, float)) or (getattr(step, "is_cpu", False) and step.numel() == 1):
        return int(step)
    return 0
