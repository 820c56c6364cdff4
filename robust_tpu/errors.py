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
    """The base class of the library's errors.

    Attributes:
        exit_code (int): What `robust-tpu` exits with: 65 for bad data, 75 for a stall or a transient fault, and 78 for
            a bad config.

    Examples:
        >>> try:
        ...     robust_tpu.validate_device_spec("/job:my job")
        ... except robust_tpu.RobustTPUError as error:
        ...     print(error.exit_code)
        78
    """

    exit_code = 1


@dataclass(frozen=True)
class Problem:
    """One invalid or suspicious setting. The checks return these as warnings, and a ConfigError lists them.

    Attributes:
        code: A stable name, such as "indivisible-batch". Pass it as `ignore` to silence the problem.
        field: The name of the setting.
        value: Its value.
        rule: What is wrong, as a sentence.
        fix: What to do, as a sentence.
        severity: "error" or "warning".

    Examples:
        >>> [warning] = robust_tpu.validate_mesh("data:8")
        >>> warning.code, warning.field, warning.severity
        ('not-checked', 'tpu_type', 'warning')
    """

    code: str
    field: str
    value: Any
    rule: str
    fix: str
    severity: str = "error"

    def __str__(self) -> str:
        return f"{self.field}={self.value!r}: {self.rule.rstrip('.')}. {self.fix} [{self.code}]"


class ConfigError(RobustTPUError, ValueError):
    """Settings that cannot work. A restart will not help. The exit code is 78.

    Args:
        problems: Every error that was found.

    Attributes:
        problems (list[Problem]): The same, as a list.

    Examples:
        >>> try:
        ...     robust_tpu.validate_mesh("data:8", tpu_type="v6e-8", batch_size=100)
        ... except robust_tpu.ConfigError as error:
        ...     print(error.problems[0].fix)
        Use 96 or 104.
    """

    exit_code = EXIT_BAD_CONFIG

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        count = len(self.problems)
        heading = "1 problem" if count == 1 else f"{count} problems"
        return "\n  ".join([heading, *map(str, self.problems)])


class MissingExtraError(RobustTPUError, ImportError):
    """A feature needs a package that is not installed."""

    exit_code = EXIT_BAD_CONFIG


class CorpusError(RobustTPUError):
    """Text, records, a vocabulary or a tokenizer that cannot be used. The message names the file and the fix.

    Attributes:
        exit_code (int): 65, or 75 if the fault is transient, such as a network error.

    Examples:
        >>> try:
        ...     robust_tpu.Vocabulary("missing.txt")
        ... except robust_tpu.CorpusError as error:
        ...     print(error)
        missing.txt: no such file. Check the path.
    """

    exit_code = EXIT_BAD_DATA


class PrepareError(RobustTPUError):
    """A TFDS dataset that could not be prepared.

    Attributes:
        exit_code (int): 65, or 75 if the fault is transient, such as a download whose retries ran out.

    Examples:
        >>> try:
        ...     robust_tpu.prepare_tfds("glue/cola:1.0.0", data_dir="tfds", offline=True)
        ... except robust_tpu.PrepareError as error:
        ...     print("cannot be generated" in str(error))
        True
    """

    exit_code = EXIT_BAD_DATA


class TrainingError(RobustTPUError):
    """Training that cannot succeed: its input gave no batch, or its loss is NaN. A restart will not help."""

    exit_code = EXIT_BAD_DATA


class StallError(RobustTPUError):
    """Work stopped advancing. A restart may help. The exit code is 75.

    It is deliberately not a TensorFlow error: MonitoredSession retries some of those forever, and treats others as the
    end of the input.

    Args:
        report: Where the work stopped and, if known, why.

    Attributes:
        report (StallReport): The same report.

    Examples:
        >>> try:
        ...     with robust_tpu.Watchdog(startup_timeout=0.5) as watchdog:
        ...         watchdog.call(time.sleep, 2)
        ... except robust_tpu.StallError as error:
        ...     print(error.report.phase)
        startup
    """

    exit_code = EXIT_STALLED

    def __init__(self, report: StallReport) -> None:
        super().__init__(report)
        self.report = report
