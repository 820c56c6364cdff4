"""What is known about each Python process of an attempt. No I/O.

Times are seconds from the attempt's start.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..base.messages import Heartbeat
from ..base.stacks import Frame, Stacks

_BUSY_SHARE = 0.05  # Of a core.
_SAVES_UNDER_WAY = 1  # A save that was under way may still finish after the script.


@dataclass
class Lingering:
    """The state of a process that outlives its script.

    The process may be stuck on its way out, or the script may have left the training to its threads.
    """

    quiet_since: float  # The start of its grace period.
    had_trained: bool  # The attempt had made a step or saved when the script ended.
    saves: int  # The attempt's count of saves when the script ended.
    cpu_seconds: float  # The command's total at the last reading.
    threads_are_training: bool = False
    released_at: float | None = None  # When the process was asked to exit.

    def on_sign_of_life(self, is_watched: bool, saves: int, now: float) -> None:
        """`saves` is the attempt's count so far."""
        self.quiet_since = now
        has_saved_again = saves - self.saves > _SAVES_UNDER_WAY
        if is_watched or has_saved_again or not self.had_trained:
            self.threads_are_training = True


@dataclass
class Process:
    """A Python that sends heartbeats."""

    beat: Heartbeat  # The latest.
    heard_at: float
    is_running: bool = True
    has_seen_a_success: bool = False  # A script of the command has ended with 0 since this process started.
    setback_at: float = 0.0  # When the heartbeat's `setback` last changed.
    stalled_at: float = 0.0  # When the heartbeat's `stall` last changed.
    lingering: Lingering | None = None

    @property
    def pid(self) -> int:
        return self.beat.pid

    @property
    def script_has_ended(self) -> bool:
        return self.beat.lifecycle.held_by is not None or self.beat.failure is not None

    @property
    def has_failed(self) -> bool:
        return self.beat.failure is not None or bool(self.beat.lifecycle.status)

    @property
    def has_nothing_left_to_do(self) -> bool:
        return self.has_failed or self.beat.lifecycle.trained

    @property
    def is_done(self) -> bool:
        """Whether the script has ended, and has not left the training to threads."""
        if self.lingering is None:
            return False
        return self.has_nothing_left_to_do or not self.lingering.threads_are_training

    @property
    def was_released(self) -> bool:
        return self.lingering is not None and self.lingering.released_at is not None

    @property
    def why_lingering(self) -> str:
        holder = self.beat.lifecycle.held_by or "something"
        return f"the script ended, but {holder} kept the process alive"

    def on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        if beat.setback != self.beat.setback:
            self.setback_at = now
        if beat.liveness.stall != self.beat.liveness.stall:
            self.stalled_at = now
        self.beat = beat
        self.heard_at = now
        self.is_running = True

    def renew_grace_if_busy(self, cpu_seconds: float, grace: float, deadline: float, now: float) -> None:
        """Give a lingering process another grace period if it spent the last one computing, which may be training.

        `cpu_seconds` is the command's total. No grace period is renewed after the `deadline`.
        """
        lingering = self.lingering
        if lingering is None:
            return
        quiet_seconds = now - lingering.quiet_since
        if quiet_seconds <= grace:
            return
        is_busy = cpu_seconds - lingering.cpu_seconds >= _BUSY_SHARE * quiet_seconds
        lingering.cpu_seconds = cpu_seconds
        if not is_busy or self.has_nothing_left_to_do:
            return
        if not lingering.had_trained:
            lingering.threads_are_training = True
        if now < deadline:
            lingering.quiet_since = now


def first_stack(stacks: Stacks) -> list[Frame]:
    """The stack of a process's most relevant thread. It is empty if the process gave no stacks."""
    for stack in stacks.values():
        return stack
    return []
