"""The settings that Watchdog, StallHook, StallCallback and guard share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

from .. import arguments
from ..report import StallReport
from ..storage import PathLike

STEP_TIMEOUT = 600.0
STARTUP_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Options:
    """See `Watchdog` for what each means."""

    step_timeout: float = STEP_TIMEOUT
    startup_timeout: float = STARTUP_TIMEOUT
    grace: float | None = 60.0
    report_every: float = 60.0
    model_dir: PathLike | None = None
    on_stall: Callable[[StallReport], object] | None = None

    def __post_init__(self) -> None:
        for name in ("step_timeout", "startup_timeout", "report_every"):
            arguments.seconds(name, getattr(self, name))
        if self.grace is not None:
            arguments.seconds("grace", self.grace)
        if self.on_stall is not None and not callable(self.on_stall):
            arguments.refuse("on_stall", self.on_stall, "must be callable", "Pass a function that takes the report.")

    @property
    def slow_timeout(self) -> float:
        """For what may take as long as starting up: checkpoints, recovery, the turn of an epoch."""
        return max(self.startup_timeout, self.step_timeout)
