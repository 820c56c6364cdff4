"""Noticing a loss of NaN without waiting for the device."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from typing import Any

from ..base.losses import NAN_ADVICE, describe_nan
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
        self._due: str | None = None  # A NaN that has been read, and is yet to be raised.
        self._raised: str | None = None  # One that was raised, and that no healthy loss has followed.

    def offer(self, loss: Any, step: int | None, stop: bool) -> None:
        """With `stop`, raise a TrainingError if this loss or an earlier one was found to be NaN. Otherwise warn."""
        self._stop = stop
        self._raise_if_due()
        if isinstance(loss, float):
            self.latest = None
            self._judge(loss != loss, step)
            self._raise_if_due()
            return
        self.latest = loss, step
        if time.monotonic() >= self._next_read:
            self._next_read = float("inf")
            self._reader.put(self._read)

    def finish(self) -> None:
        """Check the last loss too."""
        if self.latest is not None:
            self._reader.put(self._read)
        self._reader.flush(LAST_READ_SECONDS)
        self._raise_if_due()

    def end_script(self) -> None:
        """A script that caught the error has still failed, unless it trained on with a healthy loss."""
        self.finish()
        self._due = self._raised
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self._due is not None:
            self._raised, self._due = self._due, None
            self.latest = None  # If the error is caught, the next training must not be stopped for this one's loss.
            raise TrainingError(f"{self._raised}. {NAN_ADVICE}")

    def _read(self) -> None:
        unread, self.latest = self.latest, None
        with contextlib.suppress(Exception):  # It may have been donated.
            if unread is not None:
                self._judge(_has_nan(unread[0]), unread[1])
        self._next_read = time.monotonic() + READ_EVERY_SECONDS

    def _judge(self, is_nan: bool, step: int | None) -> None:
        if not is_nan:
            self._forgive()
        elif self._stop:
            self._due = self._due or describe_nan(step)
        elif not self._warned:
            self._warned = True
            text = "%s. %s To stop at this point, pass --stop-on-nan."
            log_later(logging.WARNING, text, describe_nan(step), NAN_ADVICE)

    def _forgive(self) -> None:
        caught, self._raised = self._raised, None
        if caught is not None:
            log_later(logging.WARNING, "the script caught the error %r, and trains on with a healthy loss.", caught)


def _has_nan(loss: Any) -> bool:
    if isinstance(loss, float):
        return loss != loss
    if isinstance(getattr(loss, "values", None), tuple):  # One for each replica of a tf.distribute strategy.
        return any(map(_has_nan, loss.values))
    if not getattr(loss, "is_fully_addressable", True):  # A JAX array that lies partly on other hosts.
        return any(_has_nan(shard.data) for shard in loss.addressable_shards)
    if hasattr(loss, "isnan"):  # NumPy refuses a PyTorch tensor that has a gradient or is on a device.
        return bool(loss.isnan().any())
    numpy = sys.modules["numpy"]
    return bool(numpy.isnan(numpy.asarray(loss).astype("float32")).any())
