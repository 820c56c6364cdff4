"""The options that every watchdog shares, and that `robust-tpu run` passes to its command."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Mapping, Union

from ..base import arguments
from ..base.storage import PathLike
from ..report import StallReport

# The defaults, in seconds.
STEP_TIMEOUT = 600.0
STARTUP_TIMEOUT = 1800.0
GRACE = 60.0
REPORT_EVERY = 60.0

AUTO = "auto"
OnStall = Callable[[StallReport], object]
StepTimeout = Union[float, str]  # Seconds, or "auto".


@dataclass
class Options:
    """A watchdog's settings, checked on creation. Durations become plain floats.

    `Watchdog` documents the first six, and `guard_all` or the flags of `robust-tpu run` the rest.
    """

    step_timeout: float = STEP_TIMEOUT
    startup_timeout: float = STARTUP_TIMEOUT
    grace: float | None = GRACE
    report_every: float = REPORT_EVERY
    model_dir: PathLike | None = None
    on_stall: OnStall | None = None
    require_device: str | None = None
    tpu_type: str | None = None
    ignore: Iterable[str] = ()
    stop_on_nan: bool = False
    substitute_versions: bool = False
    learns_deadlines: bool = False  # `step_timeout` was "auto". The supervisor may end the job before the timeouts.
    rollback_on_nan: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.step_timeout, str) and self.step_timeout == AUTO:
            self.step_timeout = STEP_TIMEOUT
            self.learns_deadlines = True
        self.step_timeout = arguments.seconds("step_timeout", self.step_timeout)
        self.startup_timeout = arguments.seconds("startup_timeout", self.startup_timeout)
        self.report_every = arguments.seconds("report_every", self.report_every)
        if self.grace is not None:
            self.grace = arguments.seconds("grace", self.grace)

        if self.model_dir is not None and not isinstance(self.model_dir, (str, os.PathLike)):
            arguments.refuse(
                "model_dir", self.model_dir, "must be a folder's path", "For example, pass 'gs://bucket/model'."
            )
        if self.on_stall is not None and not callable(self.on_stall):
            arguments.refuse("on_stall", self.on_stall, "must be callable", "Pass a function that takes the report.")
        if self.require_device is not None:
            self.require_device = arguments.device_type("require_device", self.require_device)

        if isinstance(self.ignore, str):
            self.ignore = [self.ignore]
        else:
            self.ignore = list(self.ignore)

    @classmethod
    def pick_from(cls, values: Mapping[str, Any]) -> Options:
        """Pick the options out of a function's `locals()` or parsed flags, by name. Other keys are ignored."""
        return arguments.collect(cls, values)

    @property
    def slow_timeout(self) -> float:
        """The timeout of what may take as long as starting up: checkpoints, recovery, the end of an epoch."""
        return max(self.startup_timeout, self.step_timeout)
