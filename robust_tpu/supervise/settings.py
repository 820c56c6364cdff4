"""What the user asked `robust-tpu run` to do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ..model_dir import journal
from ..watch.options import Options
from .hosts import Host


@dataclass(frozen=True)
class RunSettings:
    """Durations are seconds. The help of the flags with the same names says what the fields mean."""

    command: Sequence[str]
    options: Options  # The settings that the command's watchdogs get too.
    checkpoint_timeout: float
    exit_timeout: float = 30.0  # --grace
    max_restarts: int = 1000
    backoff: float = 2.0
    before_restart: Sequence[str] = ()
    recovery_timeout: float = 3600.0
    on_event: Sequence[str] = ()
    until_step: int | None = None
    save_every: float | str | None = None  # Seconds, or "auto".
    save_on_notice: bool = False
    host: Host = Host()  # noqa: RUF009

    @property
    def model_dir(self) -> str:
        return str(self.options.model_dir)

    @property
    def job(self) -> str:
        """The id by which the journal knows this command's attempts."""
        return journal.job_id(self.command)

    @property
    def is_on_pod(self) -> bool:
        return self.host.total > 1

    @property
    def asks_for_saves(self) -> bool:
        return self.save_every is not None or self.save_on_notice

    @property
    def patience(self) -> float:
        """How long to wait for the storage, or for a lost host, to come back."""
        return min(self.recovery_timeout, self.options.startup_timeout)

    @property
    def check_flags(self) -> list[str]:
        """The flags that were given and that only a guarded Python can check."""
        flags = []
        if self.options.require_device:
            flags.append("--require-device")
        if self.options.tpu_type:
            flags.append("--tpu-type")
        return flags

    def describe_unchecked(self) -> str:
        """For example, "--tpu-type was not checked"."""
        flags = self.check_flags
        verb = "were" if len(flags) > 1 else "was"
        return f"{' and '.join(flags)} {verb} not checked"
