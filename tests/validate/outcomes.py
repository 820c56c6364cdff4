"""What a check found, whether it raised or returned."""

from robust_tpu import ConfigError


def problems(check, *args, **options):
    try:
        return check(*args, **options)
    except ConfigError as refusal:
        return refusal.problems


def errors(check, *args, **options):
    return [problem for problem in problems(check, *args, **options) if problem.severity == "error"]


def summary(found):
    """Each problem as "code field", with a "?" after a warning."""
    return sorted(f"{problem.code} {problem.field}{'?' * (problem.severity == 'warning')}" for problem in found)
