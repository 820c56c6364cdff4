"""Noticing a loss of NaN without waiting for the device."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from typing import Any

from ..base.output import Outbox, log_later
from ..errors import TrainingError

READ_EVERY_SECONDS = 0.5
LAST_READ_SECONDS = 5.0


class LossCheck:
    """A number is checked at once. A tensor is read on another thread, and only the latest one when several wait."""

    def __init__(self) -> None:
        self._reader = Outbox()
        self.latest: tuple[Any, int | None] | None = None  # The loss that is to be read next, and its step.
        self._next_read = 0.0
        self._stop = self._warned = False
        self._error: TrainingError | None = None

    def offer(self, loss: Any, step: int | None, stop: bool) -> None:
        """With `stop`, raise a TrainingError if this loss or an earlier one was found to be NaN. Otherwise warn."""
        self._stop = stop
        if isinstance(loss, float):
            self.latest = None
            self._judge(loss != loss, step)
        else:
            self.latest = loss, step
            if time.monotonic() >= self._next_read:
                self._next_read = float("inf")
                self._reader.put(self._read)
        if self._error is not None:
            self._raise()

    def finish(self) -> None:
        """Check the last loss too."""
        if self.latest is not None:
            self._reader.put(self._read)
        self._reader.flush(LAST_READ_SECONDS)
        self._raise()

    def _raise(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _read(self) -> None:
        unread, self.latest = self.latest, None
        with contextlib.suppress(Exception):  # It may have been donated, or lie on another host.
            if unread is not None:
                self._judge(_has_nan(unread[0]), unread[1])
        self._next_read = time.monotonic() + READ_EVERY_SECONDS

    def _judge(self, is_nan: bool, step: int | None) -> None:
        if not is_nan:
            return
        text = "the loss is NaN" + ("" if step is None else f" at step {step}")
        text += ". Lower the learning rate, clip the gradients, and look for NaNs in the input."
        if self._stop:
            self._error = TrainingError(text)
        elif not self._warned:
            self._warned = True
            log_later(logging.WARNING, "%s To stop at this point, pass --stop-on-nan.", text)


def _has_nan(loss: Any) -> bool:
    if isinstance(getattr(loss, "values", None), tuple):  # One for each replica of a tf.distribute strategy.
        return any(map(_has_nan, loss.values))
    numpy = sys.modules["numpy"]
    return bool(numpy.isnan(numpy.asarray(loss).astype("float32")).any())
