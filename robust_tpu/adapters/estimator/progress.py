"""A session's progress: which of its runs are training steps, and their pace on TensorBoard."""

from __future__ import annotations

import os
import time
from typing import Any, Hashable

from ...base.storage import PathLike
from ...watch.pace import Period
from .tf_internals import tf

# The global step is read after each of a session's first runs. Later it is read at intervals, so that short steps pay
# little for it.
_EXACT_RUNS = 100
_READ_EVERY_SECONDS = 0.1

_flatten = tf.nest.flatten  # Looking the function up takes longer than calling it.


def fetches_key(fetches: Any) -> Hashable:
    """A key that is equal for two runs that fetch the same things."""
    key: list[object] = []
    for fetch in _flatten(fetches):
        if isinstance(fetch, str):
            key.append(fetch)
        else:
            key.append(id(fetch))
    return tuple(key)


class StepTracker:
    """Follows the step of one MonitoredSession through all the tf.Sessions that it makes to recover."""

    def __init__(self) -> None:
        self.resets = 0  # The sessions that have been made since the best step was reached.
        self.best_at = 0.0  # When the best step was reached, on the monitor's clock.
        self.unread_runs = 0  # The runs since the step was last read.
        self._runs = 0  # The runs of the current session.
        self._best_step = -1
        self._last_step = -1
        self._read_at = 0.0
        self._training_fetches: set[Hashable] = set()  # Those that have been seen to change the step.

    def begin_session(self, step: int) -> None:
        self._runs = 0
        self.unread_runs = 0
        self._last_step = step
        self._best_step = max(self._best_step, step)

    def note_progress(self, now: float) -> None:
        """Count the resets and the idle time from now on."""
        self.best_at = now
        self.resets = 0

    def is_side_run(self, fetches: Hashable) -> bool:
        """Whether a run is not meant to train, like a validation batch in the training session."""
        return bool(self._training_fetches) and fetches not in self._training_fetches

    def count_unnumbered_run(self, now: float) -> None:
        """Outside training there is no step to read, so the best step is the most runs that one session has made."""
        self._runs += 1
        if self._runs > self._best_step:
            self._best_step = self._runs
            self.note_progress(now)

    def count_run(self) -> None:
        self._runs += 1
        self.unread_runs += 1

    def should_read_step(self) -> bool:
        return self._runs <= _EXACT_RUNS or time.monotonic() - self._read_at >= _READ_EVERY_SECONDS

    def note_step(self, step: int, fetches: Hashable, now: float) -> None:
        """Record the step that was read after a run of these fetches."""
        if step != self._last_step and self.unread_runs == 1:
            self._training_fetches.add(fetches)
        if step > self._best_step:
            self._best_step = step
            self.note_progress(now)
        self._last_step = step
        self._read_at = time.monotonic()
        self.unread_runs = 0


class PaceSummaries:
    """Writes the time that a step takes, and the share of it that is spent waiting for input, for TensorBoard."""

    def __init__(self, model_dir: PathLike | None) -> None:
        self._model_dir = model_dir
        self._writer: Any = None
        self._last_period: Period | None = None

    def write(self, period: Period | None, step: int) -> None:
        """Write the period's figures, unless they have been written already."""
        if period is None or period is self._last_period or self._model_dir is None:
            return
        self._last_period = period
        if self._writer is None:
            with tf.Graph().as_default():  # A FileWriter cannot be made in eager mode.
                self._writer = tf.summary.FileWriterCache.get(os.fspath(self._model_dir))
        scalars = {
            "robust_tpu/step_seconds": period.step_seconds,
            "robust_tpu/input_wait_share": period.input_share,
        }
        summary = tf.Summary()
        for tag, value in scalars.items():
            if value is not None:
                summary.value.add(tag=tag, simple_value=value)
        self._writer.add_summary(summary, step)

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()
