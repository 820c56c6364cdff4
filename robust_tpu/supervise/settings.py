"""What the user asked `robust-tpu run` to do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

from .deadlines import Timeouts


@dataclass(frozen=True)
class Settings:
    """Durations are seconds. The flags of the same names say what these mean."""

    command: Sequence[str]
    model_dir: str
    timeouts: Timeouts = field(default_factory=Timeouts)
    max_restarts: int = 1000
    backoff: float = 2.0
    before_restart: Sequence[str] = ()
    recovery_timeout: float = 3600.0
    require_device: str | None = None
    tpu_type: str | None = None
    ignore: Sequence[str] = ()

    @property
    def asks_for_checks(self) -> bool:
        return bool(self.require_device or self.tpu_type)

    def guard_options(self) -> dict[str, Any]:
        """The arguments of `guard_all` in the child."""
        return {
            "step_timeout": self.timeouts.step,
            "startup_timeout": self.timeouts.startup,
            "require_device": self.require_device,
            "tpu_type": self.tpu_type,
            "ignore": list(self.ignore),
        }
