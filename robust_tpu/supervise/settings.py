"""What the user asked `robust-tpu run` to do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ..model_dir import journal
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
    until_step: int | None = None
    save_every: float | str | None = None  # Or "auto".
    save_on_notice: bool = False
    host: Host = Host()  # noqa: RUF009

    @property
    def model_dir(self) -> str:
        return str(self.options.model_dir)

    @property
    def asks_for_saves(self) -> bool:
        return self.save_every is not None or self.save_on_notice

    @property
    def patience(self) -> float:
        """How long to wait for the storage, or for a lost host, to come back."""
        return min(self.recovery_timeout, self.options.startup_timeout)

    @property
    def job(self) -> str:
        return journal.job_id(self.command)

    @property
    def checks(self) -> str:
        """The flags that ask the guard for a check, if any, with their verb: "--tpu-type was"."""
        names = [name for name in ("require_device", "tpu_type") if getattr(self.options, name)]
        flags = [f"--{name.replace('_', '-')}" for name in names]
        if not flags:
            return ""
        return f"{' and '.join(flags)} {'were' if len(flags) > 1 else 'was'}"
