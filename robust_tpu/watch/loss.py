"""Noticing a loss of NaN without waiting for the device."""

from __future__ import annotations

import logging
import math
import numbers
import sys
import time
from typing import Any, Callable, Iterable, Sequence, TypeVar

from ..base import heartbeat
from ..base.loss_names import NAN_ADVICE, describe_nan
from ..base.messages import Losses
from ..base.output import Outbox, log_later
from ..errors import StallError, TrainingError

T = TypeVar("T")
READ_EVERY_SECONDS = 0.5
_LAST_READ_SECONDS = 5.0
_REPORT_EVERY_SECONDS = 0.05


class LossCheck:
    """Checks a run's losses for NaN, and reports them in the heartbeat.

    A number is checked at once. A tensor is read on another thread, and only the latest one when several wait.

    With `is_exact`, every tensor is read on the caller's thread. Each is read when the next one comes, so that the
    device still has a step to work on.
    """

    def __init__(self) -> None:
        self.is_exact = False
        self._stops_on_nan = False

        self._reader = Outbox()
        # The loss that is to be read next, and its step. A plain tuple, because `note` runs at every step.
        self._unread: tuple[Any, int | None] | None = None
        self._has_read_a_tensor = False
        self._next_read_at = 0.0

        self._seen = Losses()
        self._next_report_at = 0.0
        self._has_warned = False
        self._pending_error: str | None = None  # About a NaN that has been read, and is yet to be raised.
        self._raised_error: str | None = None  # One that was raised, and that no healthy loss has followed.

    def note(self, loss: Any, step: int | None) -> None:
        """A cheaper `offer`, for the steps between two calls of that. It starts no read on another thread."""
        if self.is_exact:
            self._check_in_order(loss, step)
        else:
            self._unread = (loss, step)

    def offer(self, loss: Any, step: int | None, stop: bool) -> None:
        """With `stop`, raise a TrainingError if this loss or an earlier one was found to be NaN. Otherwise warn."""
        self._stops_on_nan = stop
        self._raise_pending_error()
        if self.is_exact or isinstance(loss, float):
            self._check_in_order(loss, step)
        elif not self._has_read_a_tensor:  # Never skip the first: a NaN there shows that the checkpoint is at fault.
            self._has_read_a_tensor = True
            self._unread = None
            self._reader.put(self._read_and_check, loss, step)
        else:
            self._unread = (loss, step)
            if time.monotonic() >= self._next_read_at:
                self._next_read_at = math.inf  # Until this read is done.
                self._reader.put(self._check_unread)

    def before_save(self, save: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call `save` unless the latest loss is NaN: the save may delete the last healthy checkpoint."""
        if self.is_exact:
            self._check_unread()
            self._raise_pending_error()
        return save(*args, **kwargs)

    def check_weights(self, weights: Iterable[Any], step: int | None) -> None:
        """Raise if a weight is NaN, as it can be a step before the loss. A save may replace the only checkpoint."""
        if not any(math.isnan(_mean(weight)) for weight in weights):
            return
        self.record(math.nan, step)
        if self._pending_error is None:
            self._pending_error = _describe_nan_weights(step)
        self._raise_pending_error()

    def finish(self) -> None:
        """Check the last loss too."""
        if self._unread is not None:
            self._reader.put(self._check_unread)
        self._reader.flush(_LAST_READ_SECONDS)
        if self._seen != heartbeat.current().losses:
            heartbeat.report_losses(self._seen)
        self._raise_pending_error()

    def end_script(self) -> None:
        """Finish, and raise a caught error again: the script has failed, unless it trained on with a healthy loss."""
        self.finish()
        self._pending_error = self._raised_error
        self._raise_pending_error()

    def record(self, value: float, step: int | None) -> None:
        """Keep the supervisor informed. Call this for a loss that a framework checks itself."""
        is_nan = math.isnan(value)
        if not is_nan:
            self._seen = Losses(finite=self._seen.finite + 1, finite_step=step, value=float(value))
        elif not self._seen.is_nan:
            self._seen = self._seen._replace(is_nan=True, nan_step=step)

        has_changed = is_nan != heartbeat.current().losses.is_nan
        if has_changed or time.monotonic() >= self._next_report_at:
            self._next_report_at = time.monotonic() + _REPORT_EVERY_SECONDS
            heartbeat.report_losses(self._seen)

    def _check_in_order(self, loss: Any, step: int | None) -> None:
        """On the caller's thread, check a number now. A tensor waits for the next call."""
        previous = self._unread
        if previous is not None and previous[0] is loss:
            return
        if self.is_exact:
            self._check_unread()
        self._unread = None
        if isinstance(loss, float):
            self._check(loss, step)
        else:
            self._unread = (loss, step)
        self._raise_pending_error()

    def _check_unread(self) -> None:
        unread, self._unread = self._unread, None
        if unread is not None:
            self._read_and_check(*unread)
        self._next_read_at = time.monotonic() + READ_EVERY_SECONDS

    def _read_and_check(self, loss: Any, step: int | None) -> None:
        try:
            self._check(_mean(loss), step)
        except StallError:
            raise
        except Exception:  # The tensor's buffer may have been donated to a later step.
            return

    def _check(self, value: float, step: int | None) -> None:
        """This may run on the reader's thread, so it leaves the raising to `_raise_pending_error`."""
        if self._pending_error is not None:
            return
        self.record(value, step)
        if not math.isnan(value):
            self._forget_raised_error()
        elif self._stops_on_nan:
            self._pending_error = describe_nan(step)
        elif not self._has_warned:
            self._has_warned = True
            text = "%s. %s To stop at this point, pass --stop-on-nan."
            log_later(logging.WARNING, text, describe_nan(step), NAN_ADVICE)

    def _raise_pending_error(self) -> None:
        if self._pending_error is None:
            return
        self._raised_error, self._pending_error = self._pending_error, None
        self._unread = None  # If the error is caught, the next training must not be stopped for this one's loss.
        raise TrainingError(f"{self._raised_error}. {NAN_ADVICE}")

    def _forget_raised_error(self) -> None:
        caught, self._raised_error = self._raised_error, None
        if caught is not None:
            log_later(logging.WARNING, "the script caught the error %r, and trains on with a healthy loss.", caught)


def _describe_nan_weights(step: int | None) -> str:
    if step is None:
        return "the weights are NaN"
    return f"the weights are NaN at step {step}"


def _mean(loss: Any) -> float:
    """The mean of a number, or of a tensor of any framework. It waits for the device."""
    if isinstance(loss, numbers.Real):
        return float(loss)
    if isinstance(getattr(loss, "values", None), tuple):  # One for each replica of a tf.distribute strategy.
        return _mean_of_parts(loss.values)
    if not getattr(loss, "is_fully_addressable", True):  # A JAX array that lies partly on other hosts.
        return _mean_of_parts([shard.data for shard in loss.addressable_shards])
    if hasattr(loss, "detach"):  # NumPy refuses a PyTorch tensor that has a gradient or is on a device.
        return float(loss.detach().float().mean())
    array = sys.modules["numpy"].asarray(loss).astype("float32", copy=False)
    return float(array.mean(dtype="float64"))


def _mean_of_parts(parts: Sequence[Any]) -> float:
    return sum(_mean(part) for part in parts) / len(parts)
