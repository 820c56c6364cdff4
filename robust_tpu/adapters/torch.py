"""Instruments PyTorch. Every private name of PyTorch that the watchdog relies on is in this file."""

from __future__ import annotations

import importlib
import weakref
from types import ModuleType
from typing import Any, Callable

from ..base.patches import Patches
from ..watch.implicit import OPTIMIZER, watchdog

_MAX_STEPS_WITHOUT_LEADER = 20  # After so many steps by other optimizers, one of them gives the step.
_MAX_SEARCHES = 20  # For a count in an optimizer's state. A search is slow, and plain SGD never has a count.
_EAGER_DEVICES = ("cpu", "cuda", "mps")  # On a lazy device such as XLA, reading a tensor would run its graph again.


def install(torch: ModuleType, _options: object) -> None:
    optimizer_module = importlib.import_module("torch.optim.optimizer")
    training = _Training(torch)
    optimizer_module.register_optimizer_step_post_hook(training.after_step)
    Patches().wrap(torch.autograd, "backward", training.backward)


class _Training:
    """Reports steps, losses and batches.

    Nothing is reported before an optimizer's first step, so a script that only loads data with PyTorch is unchanged.
    """

    def __init__(self, torch: ModuleType) -> None:
        compiler = getattr(torch, "compiler", None)
        self._is_compiling = getattr(compiler, "is_compiling", lambda: False)
        self._is_tensor = torch.is_tensor
        self._loader_iterator_class = torch.utils.data.dataloader._BaseDataLoaderIter
        self._has_stepped = False
        self._optimizers = _Optimizers()
        self._first_step: int | None = None
        self._loss: Any = None

    def backward(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The loss is the scalar that is differentiated."""
        stock(*args, **kwargs)
        if args and not self._is_compiling() and self._is_readable_scalar(args[0]):
            self._loss = args[0].detach()

    def _is_readable_scalar(self, value: Any) -> bool:
        return self._is_tensor(value) and value.ndim == 0 and value.device.type in _EAGER_DEVICES

    def after_step(self, optimizer: Any, *_: object) -> None:
        """A GradScaler skips the step after an overflow, so the loss that overflowed is not checked."""
        if self._is_compiling():
            return
        if not self._has_stepped:
            self._has_stepped = True
            Patches().wrap(self._loader_iterator_class, "__next__", _take_batch)
        self._report_step(self._optimizers.step_after(optimizer))
        loss, self._loss = self._loss, None
        if loss is not None and not watchdog.has_named_loss:
            watchdog.check_loss(loss, watchdog.step, "the tensor that backward() is called on", is_guess=True)

    def _report_step(self, step: int | None) -> None:
        """The first step's number is held back until the second step.

        By then a loop that calls `beat` has done so, and only the numbers that it gives are used.
        """
        if step is None or watchdog.step is not None:
            watchdog.stepped(step, OPTIMIZER)
            return
        if self._first_step is None:
            self._first_step = step
        if step == self._first_step:
            watchdog.stepped(None, OPTIMIZER)
        else:
            watchdog.stepped(self._first_step, OPTIMIZER)
            watchdog.stepped(step, OPTIMIZER)


def _take_batch(stock: Callable[[Any], Any], iterator: Any) -> Any:
    """An evaluation makes no steps, so its batches show that it is alive."""
    batch = stock(iterator)
    watchdog.took_batch()
    return batch


class _Optimizers:
    """The job's step is the count that an optimizer keeps in its state, since only that count survives a resume.

    Of the optimizers in use, the one with the highest count is the leader, and gives the step.
    """

    def __init__(self) -> None:
        self._counts: weakref.WeakKeyDictionary[Any, _OptimizerCount] = weakref.WeakKeyDictionary()
        self._leader: weakref.ref[_OptimizerCount] | None = None
        self._steps_without_leader = 0

    def step_after(self, optimizer: Any) -> int | None:
        """Note that the optimizer has stepped. Returns its count if it is the leader, and otherwise None."""
        count = self._counts.get(optimizer)
        if count is None:
            count = self._counts.setdefault(optimizer, _OptimizerCount())
        count.update(optimizer.state)
        self._steps_without_leader += 1
        if count.value == 0 or not self._should_lead(count):
            return None
        self._leader = weakref.ref(count)
        self._steps_without_leader = 0
        return count.value

    def _should_lead(self, count: _OptimizerCount) -> bool:
        if self._leader is None or self._steps_without_leader > _MAX_STEPS_WITHOUT_LEADER:
            return True
        leader = self._leader()
        return leader is None or count.value >= leader.value


class _OptimizerCount:
    """The highest "step" among an optimizer's parameters, or 0. A parameter with no gradient falls behind."""

    def __init__(self) -> None:
        self.value = 0
        self._parameter: Any = None  # The one with the highest "step" at the last search.
        self._searches = 0

    def update(self, states: dict[Any, Any]) -> None:
        value = _step_in(states.get(self._parameter))
        has_advanced = value == self.value + 1
        may_have_count = self.value != 0 or self._searches < _MAX_SEARCHES
        if may_have_count and not has_advanced:
            self._searches += 1
            self._parameter = max(states, key=lambda parameter: _step_in(states[parameter]), default=None)
            value = _step_in(states.get(self._parameter))
        self.value = value


def _step_in(state: Any) -> int:
    """The count in a parameter's state. It is 0 if there is none, or if reading it would wait for a device."""
    if not isinstance(state, dict):
        return 0
    step: Any = state.get("step")
    if isinstance(step, (int, float)):
        return int(step)
    if getattr(step, "is_cpu", False) and step.numel() == 1:
        return int(step)
    return 0
