"""What the user asked `robust-tpu run` to do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ..watch.options import Options
from .hosts import Host


@dataclass(frozen=True)
class RunSettings:
    """Durations are seconds. The flags of the same names say what these mean."""

    command: Sequence[str]
    options: Options  # Those that the command's watchdogs get.
    checkpoint_timeout: float
    exit_timeout: float = 30.0  # --grace
    max_restarts: int = 1000
    backoff: float = 2.0
    before_restart: Sequence[str] = ()
    recovery_timeout: float = 3600.0
    on_event: Sequence[str] = ()
    host: Host = Host()  # noqa: RUF009

    @property
    def model_dir(self) -> str:
        return str(self.options.model_dir)

    @property
    def checks(self) -> str:
        """The flags that ask for a check, with their verb, as in "--tpu-type was". Empty if there are none."""
        names = [name for name in ("require_device", "tpu_type", "stop_on_nan") if getattr(self.options, name)]
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in names)
        return flags and f"{flags} {'were' if names[1:] else 'was'}"
