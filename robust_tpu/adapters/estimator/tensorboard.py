"""Putting a training run's pace on TensorBoard."""

from __future__ import annotations

import os
from typing import Any

from ...base.storage import PathLike
from ...watch.pace import Period
from .tf_internals import tf


class PaceSummaries:
    def __init__(self, model_dir: PathLike | None) -> None:
        self._model_dir = model_dir
        self._writer: Any = None
        self._written: Period | None = None

    def write(self, period: Period | None, step: int) -> None:
        """Write each period once."""
        if period is None or period is self._written or self._model_dir is None:
            return
        self._written = period
        if self._writer is None:
            with tf.Graph().as_default():  # It refuses to be made in eager mode.
                self._writer = tf.summary.FileWriterCache.get(os.fspath(self._model_dir))
        scalars = {"robust_tpu/step_seconds": period.step_seconds, "robust_tpu/input_wait_share": period.input_share}
        values = [tf.Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items() if value is not None]
        self._writer.add_summary(tf.Summary(value=values), step)

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()
