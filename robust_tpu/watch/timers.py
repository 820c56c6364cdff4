"""The watchdog's clock arithmetic. Every method is told the time."""

from __future__ import annotations

from dataclasses import dataclass

GROWTH = 3.0  # The step deadline is at least this many times the longest step seen.
STEP, FIRST_STEP, RECOVERY = "step", "first step", "recovery"


@dataclass
class _Timer:
    phase: str
    timeout: float | None  # None: the step deadline.
    since: float
    held_idle: float = 0.0  # How far it had run when an inner phase stopped it.


class Timers:
    """A stack of phases. Only the innermost one's time runs.

    Leaving a phase is no progress: the outer timer goes on from where it was. Otherwise regular checkpoints would
    hide a step that stands still.
    """

    def __init__(self, step_timeout: float, startup_timeout: float, now: float) -> None:
        self.step_timeout = step_timeout
        self._longest_step = 0.0
        self._step_so_far = 0.0  # The part of this step's time that came before a restart.
        self._stack = [_Timer("startup", startup_timeout, now)]

    @property
    def phase(self) -> str:
        return self._stack[-1].phase

    @property
    def step_deadline(self) -> float:
        return max(self.step_timeout, GROWTH * self._longest_step)

    @property
    def deadline(self) -> float:
        timeout = self._stack[-1].timeout
        return self.step_deadline if timeout is None else timeout

    def idle(self, now: float) -> float:
        return now - self._stack[-1].since

    def expect(self, phase: str, timeout: float | None) -> None:
        """Rename the wait for the next step, and change its deadline. The time already waited still counts."""
        self._stack[0].phase, self._stack[0].timeout = phase, timeout

    def enter(self, phase: str, timeout: float | None, now: float) -> None:
        self._stack[-1].held_idle = self.idle(now)
        self._stack.append(_Timer(phase, timeout, now))

    def leave(self, now: float) -> None:
        self._stack.pop()
        self._stack[-1].since = now - self._stack[-1].held_idle

    def restart(self, now: float) -> None:
        """Something advanced, so every timer starts again."""
        self._step_so_far += self._waited_for_step(now)
        for timer in self._stack:
            timer.since, timer.held_idle = now, 0.0

    def warmed_up(self) -> None:
        """A TPU has made a step, so the rest of its first run needs no time for compiling."""
        if self._stack[0].phase in (FIRST_STEP, RECOVERY):
            self.expect("first run", None)

    def step_done(self, now: float) -> float | None:
        """Restart, and wait for the next step. Returns this one's duration, unless it included a start-up."""
        timed = self._stack[0].phase == STEP
        if timed:
            self._longest_step = max(self._longest_step, self._waited_for_step(now))
        self.expect(STEP, None)
        self.restart(now)
        took, self._step_so_far = self._step_so_far, 0.0
        return took if timed else None

    def _waited_for_step(self, now: float) -> float:
        return self.idle(now) if len(self._stack) == 1 else self._stack[0].held_idle
