"""Every error that the library raises. Each says what is wrong and what to do about it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Iterable

if TYPE_CHECKING:
    from .report import StallReport

# Exit codes, from sysexits.h.
EXIT_BAD_DATA = 65
EXIT_STALLED = 75
EXIT_BAD_CONFIG = 78


class RobustTPUError(Exception):
    """The base of the library's errors. `exit_code` is what `robust-tpu` exits with."""

    exit_code = 1


@dataclass(frozen=True)
class Problem:
    """One bad or doubtful setting. `code` is stable; `rule` and `fix` are sentences for people."""

    code: str
    field: str
    value: Any
    rule: str
    fix: str
    severity: str = "error"  # or "warning"

    def __str__(self) -> str:
        return f"{self.field}={self.value!r}: {self.rule.rstrip('.')}. {self.fix} [{self.code}]"


class ConfigError(RobustTPUError, ValueError):
    """Settings that cannot work, all listed in `problems`. A restart will not help."""

    exit_code = EXIT_BAD_CONFIG

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        count = len(self.problems)
        return "\n  ".join([f"{count} problem{'' if count == 1 else 's'}", *map(str, self.problems)])


class MissingExtraError(RobustTPUError, ImportError):
    """A feature needs a package that is not installed."""

    exit_code = EXIT_BAD_CONFIG


class CorpusError(RobustTPUError):
    """A corpus or vocabulary that cannot be used. `exit_code` is 75 if the fault is transient, as a network's is."""

    exit_code = EXIT_BAD_DATA


class PrepareError(RobustTPUError):
    """A dataset that could not be prepared. `exit_code` is 75 if the fault is transient."""

    exit_code = EXIT_BAD_DATA


class TrainingError(RobustTPUError):
    """Training that leads nowhere: its input gave no batch, or its loss is NaN. A restart will not help."""

    exit_code = EXIT_BAD_DATA


class StallError(RobustTPUError):
    """Work stopped advancing. `report` says where and, as far as is known, why.

    This is no TensorFlow error on purpose: MonitoredSession retries some of those for ever, and takes others for
    the end of the input.
    """

    exit_code = EXIT_STALLED

    def __init__(self, report: StallReport) -> None:
        super().__init__(report)
        self.report = report
