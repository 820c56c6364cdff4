"""The step of a fit, which is its optimizer's count."""

from __future__ import annotations

import contextlib
from typing import Any

from ...watch import shortfall


class StepCount:
    """Reading the optimizer waits for the device, so within an epoch the step is worked out from the batches."""

    def __init__(self, callback: Any, epoch: int) -> None:
        """`callback` is a Keras callback, or a list of them, at the start of the fit's first epoch."""
        self._model = callback.model
        self._per_epoch: int | None = (getattr(callback, "params", None) or {}).get("steps")
        self._per_execution = int(getattr(self._model, "steps_per_execution", None) or 1)
        self._per_update = getattr(self._optimizer, "gradient_accumulation_steps", None) or 1
        self._applied = 0  # The optimizer's last reading.
        self._applied = self._read()
        self._start = self._applied or int(epoch) * (self._per_epoch or 0)  # In batches, as are the other counts.
        self._epochs = self._longest_epoch = 0
        self._before_epoch = self._in_epoch = 0  # The batches of this fit.
        self._skipped = 0  # Those of its first epoch that an earlier run had made.
        self._read_at = 0  # How many it had made at the last reading.
        self._offset = self._start  # The optimizer's count, less the batches of this epoch.
        self._doubtful = 0  # Of the last execution's batches, those that an epoch of unknown length may have lacked.
        self._floor = 0  # A supervisor takes a step that falls for the start of another training.
        self._is_simple = False  # Each execution adds one step.

    @property
    def step(self) -> int:
        return max((self._offset + self._in_epoch - self._doubtful) // self._per_update, self._floor)

    @property
    def _batches(self) -> int:
        return self._before_epoch + self._in_epoch - self._skipped

    def begin_epoch(self) -> None:
        self._longest_epoch = max(self._longest_epoch, self._in_epoch)
        self._epochs += 1
        self._before_epoch += self._in_epoch
        self._offset += self._in_epoch
        self._in_epoch = 0

    def reach(self, in_epoch: int) -> int:
        """An execution has ended at this batch of the epoch. Returns the step."""
        if self._is_simple:
            self._in_epoch = in_epoch
            return self._offset + in_epoch
        if self._per_epoch:
            in_epoch = min(in_epoch, self._per_epoch)  # Keras 3 numbers a short last execution as a full one.
        else:
            self._doubtful = self._per_execution - 1
        if not self._batches and in_epoch > self._per_execution:  # tf-keras has resumed in the middle of an epoch.
            self._skipped = in_epoch - self._per_execution
            self._offset -= self._skipped
        self._in_epoch = in_epoch
        self._is_simple = self._per_execution == self._per_update == 1 and self._offset + in_epoch >= self._floor
        return self.step

    def add_execution(self) -> int:
        return self.reach(self._in_epoch + self._per_execution)

    def settle(self) -> bool:
        """Read the optimizer, after an epoch's last batch. Returns whether that has changed the step."""
        counted = self._batches - self._read_at
        if not counted:
            return False
        estimate, applied = self.step, self._read()
        if applied != self._applied:  # Otherwise a custom train_step uses other optimizers.
            self._offset += applied - self._applied - counted
        self._floor = estimate if applied > self._applied else 0  # Loss scaling may have skipped some updates.
        self._applied, self._read_at = applied, self._batches
        self._doubtful = 0
        self._is_simple = False
        return self.step != estimate

    def finish(self) -> None:
        """Make the step exact, even if it falls."""
        self.settle()
        self._floor = 0

    def report_shortfall(self) -> None:
        """Warn or raise if the input ended before the steps that were asked for."""
        per_epoch = self._per_epoch or (0 if self._in_epoch else self._longest_epoch)
        reached = (self._start + self._batches) // self._per_update
        target = (self._start + self._epochs * per_epoch - self._skipped) // self._per_update
        shortfall.input_ended(reached, target if per_epoch else None, made_none=not self._batches)

    @property
    def _optimizer(self) -> Any:
        optimizer = getattr(self._model, "optimizer", None)
        return getattr(optimizer, "inner_optimizer", optimizer)  # That of a LossScaleOptimizer.

    def _read(self) -> int:
        """How many batches' gradients the optimizer has been given. A restored model keeps that count."""
        with contextlib.suppress(Exception):  # A custom train_step may have no optimizer, or several.
            if self._per_update > 1:
                return int(self._optimizer._iterations.numpy())
            return int(self._optimizer.iterations.numpy())
        return self._applied
