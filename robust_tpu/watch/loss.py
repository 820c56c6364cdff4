"""Noticing a loss of NaN without waiting for the device."""

from __future__ import annotations

import logging
import math
import numbers
import sys
import time
from typing import Any, Callable, Iterable, TypeVar

from ..base import heartbeat
from ..base.losses import NAN_ADVICE, describe_nan
from ..base.messages import Losses
from ..base.output import Outbox, log_later
from ..errors import StallError, TrainingError

T = TypeVar("T")
READ_EVERY_SECONDS = 0.5
LAST_READ_SECONDS = 5.0
_REPORT_EVERY_SECONDS = 0.05


class LossCheck:
    """A number is checked at once. A tensor is read on another thread, and only the latest one when several wait.

    If it `is_exact`, every tensor is read, each when the next one comes. So the device still has a step to work on.
    """

    def __init__(self) -> None:
        self.is_exact = False
        self._reader = Outbox()
        self._latest: tuple[Any, int | None] | None = None  # The loss that is to be read next, and its step.
        self._next_read = self._next_report = 0.0
        self._seen = Losses()
        self._stop = self._warned = self._has_read = False
        self._due: str | None = None  # A NaN that has been read, and is yet to be raised.
        self._raised: str | None = None  # One that was raised, and that no healthy loss has followed.

    def note(self, loss: Any, step: int | None) -> None:
        """For the steps between two calls of `offer`."""
        if self.is_exact:
            self._check_in_order(loss, step)
        else:
            self._latest = loss, step

    def offer(self, loss: Any, step: int | None, stop: bool) -> None:
        """With `stop`, raise a TrainingError if this loss or an earlier one was found to be NaN. Otherwise warn."""
        self._stop = stop
        self._raise_if_due()
        if self.is_exact or isinstance(loss, float):
            self._check_in_order(loss, step)
        elif not self._has_read:  # Whether the very first is NaN tells if a restored checkpoint is at fault.
            self._has_read, self._latest = True, None
            self._reader.put(self._read, loss, step)
        else:
            self._latest = loss, step
            if time.monotonic() >= self._next_read:
                self._next_read = float("inf")
                self._reader.put(self._read_latest)

    def before_save(self, save: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call `save` unless the latest loss is NaN: it may delete the last checkpoint from before that."""
        if self.is_exact:
            self._read_latest()
            self._raise_if_due()
        return save(*args, **kwargs)

    def check_weights(self, weights: Iterable[Any], step: int | None) -> None:
        """They can be NaN a step before the loss is, which matters where a save replaces the only checkpoint."""
        if any(math.isnan(_mean(weight)) for weight in weights):
            self.record(math.nan, step)
            self._due = self._due or "the weights are NaN" + ("" if step is None else f" at step {step}")
            self._raise_if_due()

    def finish(self) -> None:
        """Check the last loss too."""
        if self._latest is not None:
            self._reader.put(self._read_latest)
        self._reader.flush(LAST_READ_SECONDS)
        if self._seen != heartbeat.current().losses:
            heartbeat.report_losses(self._seen)
        self._raise_if_due()

    def end_script(self) -> None:
        """A script that caught the error has still failed, unless it trained on with a healthy loss."""
        self.finish()
        self._due = self._raised
        self._raise_if_due()

    def record(self, value: float, step: int | None) -> None:
        """Keep the supervisor informed. Call this for a loss that a framework checks itself."""
        is_nan = math.isnan(value)
        if not is_nan:
            self._seen = Losses(self._seen.finite + 1, step, float(value))
        elif not self._seen.is_nan:
            self._seen = self._seen._replace(is_nan=True, nan_step=step)
        has_changed = is_nan != heartbeat.current().losses.is_nan
        if has_changed or time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_EVERY_SECONDS
            heartbeat.report_losses(self._seen)

    def _check_in_order(self, loss: Any, step: int | None) -> None:
        if self._latest is not None and self._latest[0] is loss:
            return
        if self.is_exact:
            self._read_latest()
        self._latest = None
        if isinstance(loss, float):
            self._judge(loss, step)
        else:
            self._latest = loss, step
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self._due is not None:
            self._raised, self._due = self._due, None
            self._latest = None  # If the error is caught, the next training must not be stopped for this one's loss.
            raise TrainingError(f"{self._raised}. {NAN_ADVICE}")

    def _read_latest(self) -> None:
        unread, self._latest = self._latest, None
        if unread is not None:
            self._read(*unread)
        self._next_read = time.monotonic() + READ_EVERY_SECONDS

    def _read(self, loss: Any, step: int | None) -> None:
        try:
            self._judge(_mean(loss), step)
        except StallError:
            raise
        except Exception:  # It may have been donated.
            return

    def _judge(self, value: float, step: int | None) -> None:
        if self._due is not None:
            return
        self.record(value, step)
        if not math.isnan(value):
            self._forgive()
        elif self._stop:
            self._due = describe_nan(step)
        elif not self._warned:
            self._warned = True
            text = "%s. %s To stop at this point, pass --stop-on-nan."
            log_later(logging.WARNING, text, describe_nan(step), NAN_ADVICE)

    def _forgive(self) -> None:
        caught, self._raised = self._raised, None
        if caught is not None:
            log_later(logging.WARNING, "the script caught the error %r, and trains on with a healthy loss.", caught)


def _mean(loss: Any) -> float:
    if isinstance(loss, numbers.Real):
        return float(loss)
    if isinstance(getattr(loss, "values", None), tuple):  # One for each replica of a tf.distribute strategy.
        return sum(map(_mean, loss.values)) / len(loss.values)
    if not getattr(loss, "is_fully_addressable", True):  # A JAX array that lies partly on other hosts.
        return sum(_mean(shard.data) for shard in loss.addressable_shards) / len(loss.addressable_shards)
    if hasattr(loss, "detach"):  # NumPy refuses a PyTorch tensor that has a gradient or is on a device.
        return float(loss.detach().float().mean())
    return float(sys.modules["numpy"].asarray(loss).astype("float32", copy=False).mean(dtype="float64"))
