"""The step of a fit, which is its optimizer's count of updates."""

from __future__ import annotations

from typing import Any

from ...watch import shortfall
from . import keras_internals


class StepCount:
    """Counts the steps of one fit.

    Reading the optimizer waits for the device. So within an epoch the step is estimated from the batches, and at the
    end of the epoch the optimizer corrects it.

    An execution is one call of the model's step function, and takes `steps_per_execution` batches. A step is one
    update of the weights, and takes `gradient_accumulation_steps` batches.
    """

    def __init__(self, callback: Any, epoch: int) -> None:
        """`callback` is a Keras callback or a CallbackList, at the start of the fit's first epoch."""
        params = getattr(callback, "params", None) or {}
        self._model = callback.model
        self._batches_per_epoch: int | None = params.get("steps")
        self._batches_per_execution = int(getattr(self._model, "steps_per_execution", None) or 1)
        self._batches_per_step = getattr(self._optimizer(), "gradient_accumulation_steps", None) or 1

        # The following are counts of batches.
        self._last_reading = self._read_optimizer(default=0)
        self._before_fit = self._last_reading or int(epoch) * (self._batches_per_epoch or 0)
        self._in_earlier_epochs = 0  # Of this fit.
        self._in_epoch = 0
        self._longest_epoch = 0
        self._skipped = 0  # The part of the fit's first epoch that an earlier run had made.
        self._in_fit_at_last_reading = 0
        self._offset = self._before_fit  # The optimizer's count, less the batches of this epoch.
        self._uncertain = 0  # The batches that the last execution may have lacked, if the epoch's length is unknown.

        self._epochs = 0
        self._min_step = 0  # The supervisor takes a step that falls for the start of another training.
        self._is_one_batch_per_step = False  # Then `advance_to` can take a fast path.

    @property
    def step(self) -> int:
        batches = self._offset + self._in_epoch - self._uncertain
        return max(batches // self._batches_per_step, self._min_step)

    @property
    def _in_fit(self) -> int:
        """The batches that this fit has trained on."""
        return self._in_earlier_epochs + self._in_epoch - self._skipped

    def begin_epoch(self) -> None:
        self._longest_epoch = max(self._longest_epoch, self._in_epoch)
        self._epochs += 1
        self._in_earlier_epochs += self._in_epoch
        self._offset += self._in_epoch
        self._in_epoch = 0

    def advance_to(self, in_epoch: int) -> int:
        """An execution has ended after so many batches of the epoch. Returns the step."""
        if self._is_one_batch_per_step:
            self._in_epoch = in_epoch
            return self._offset + in_epoch
        if self._batches_per_epoch:
            in_epoch = min(in_epoch, self._batches_per_epoch)  # Keras 3 numbers a short last execution as a full one.
        else:
            self._uncertain = self._batches_per_execution - 1
        has_resumed_mid_epoch = self._in_fit == 0 and in_epoch > self._batches_per_execution  # Only tf-keras does.
        if has_resumed_mid_epoch:
            self._skipped = in_epoch - self._batches_per_execution
            self._offset -= self._skipped
        self._in_epoch = in_epoch
        if self._batches_per_execution == 1 and self._batches_per_step == 1:
            self._is_one_batch_per_step = self._offset + in_epoch >= self._min_step
        return self.step

    def advance_one_execution(self) -> int:
        return self.advance_to(self._in_epoch + self._batches_per_execution)

    def sync_with_optimizer(self) -> bool:
        """Correct the estimate, after an epoch's last batch. Returns whether that has changed the step."""
        counted = self._in_fit - self._in_fit_at_last_reading
        if counted == 0:
            return False
        estimate = self.step
        reading = self._read_optimizer(default=self._last_reading)
        applied = reading - self._last_reading
        if applied != 0:  # Otherwise a custom train_step uses other optimizers.
            self._offset += applied - counted
        self._min_step = estimate if applied > 0 else 0  # Loss scaling may have skipped some updates.
        self._last_reading = reading
        self._in_fit_at_last_reading = self._in_fit
        self._uncertain = 0
        self._is_one_batch_per_step = False
        return self.step != estimate

    def finish(self) -> None:
        """Make the step exact, even if it falls."""
        self.sync_with_optimizer()
        self._min_step = 0

    def report_shortfall(self) -> None:
        """Warn or raise if the input ended before the steps that were asked for."""
        batches_per_epoch = self._batches_per_epoch
        if not batches_per_epoch and self._in_epoch == 0:  # The input gave nothing in the last epoch.
            batches_per_epoch = self._longest_epoch
        target = None
        if batches_per_epoch:
            wanted = self._epochs * batches_per_epoch - self._skipped
            target = (self._before_fit + wanted) // self._batches_per_step
        reached = (self._before_fit + self._in_fit) // self._batches_per_step
        shortfall.report_input_ended(reached, target, made_none=self._in_fit == 0)

    def _optimizer(self) -> Any:
        optimizer = getattr(self._model, "optimizer", None)
        return getattr(optimizer, "inner_optimizer", optimizer)  # A LossScaleOptimizer wraps the real one.

    def _read_optimizer(self, default: int) -> int:
        """How many batches' gradients the optimizer has been given. A restored model keeps that count."""
        try:
            if self._batches_per_step > 1:
                return keras_internals.accumulated_batches(self._optimizer())
            return int(self._optimizer().iterations.numpy())
        except Exception:  # A custom train_step may have no optimizer, or several.
            return default
