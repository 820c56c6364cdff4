"""Detects a process that a thread or an exit handler keeps alive after its script has ended. No I/O.

A script may also start threads or processes that do all the training, and end at once. Those must be left to it.
"""

from __future__ import annotations

from ..base.deadline import Clock, Deadline
from ..base.heartbeat import Heartbeat
from .script_end import RELEASE_SECONDS

_BUSY_SHARE = 0.05  # Of a core.
_LAST_SAVES = 1  # A save that was under way may still finish after the script.


class Lingering:
    """Follows one such process. `saves` counts the attempt's checkpoints, and `cpu` is its processes' CPU time."""

    def __init__(self, exit_timeout: float, clock: Clock, has_trained: bool, saves: int, cpu: float) -> None:
        self._clock, self._exit_timeout = clock, Deadline(exit_timeout, clock)
        self._has_trained, self._saves, self._cpu = has_trained, saves, cpu
        self._goes_on = False
        self.released: Deadline | None = None  # Runs from when the process was asked to exit.

    def on_progress(self, saves: int, is_watched: bool) -> None:
        self._exit_timeout.restart()
        self._goes_on |= is_watched or saves - self._saves > _LAST_SAVES or not self._has_trained

    def wait_on(self) -> None:
        self._exit_timeout.restart()

    def is_over(self, beat: Heartbeat) -> bool:
        """Whether the script's work is done, so that the ordinary deadlines no longer apply."""
        return bool(beat.error or beat.status or beat.trained) or not self._goes_on

    def is_due(self, beat: Heartbeat) -> bool:
        return self.released is None and self.is_over(beat) and self._exit_timeout.expired

    def is_computing(self, beat: Heartbeat, cpu: float) -> bool:
        """Whether the grace period that has just passed went into what may be training. It then begins again."""
        used, self._cpu = cpu - self._cpu, cpu
        if beat.error or beat.status or beat.trained or used < _BUSY_SHARE * self._exit_timeout.idle:
            return False
        self._exit_timeout.restart()
        self._goes_on |= not self._has_trained
        return True

    def release(self) -> None:
        self.released = Deadline(2 * RELEASE_SECONDS, self._clock)
