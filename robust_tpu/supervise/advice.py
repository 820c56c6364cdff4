"""Slow waste, named as hangs are: with a stable code, the time that it has cost, and the fix. No I/O."""

from __future__ import annotations

from typing import Callable, NamedTuple

from ..model_dir.attempts import Attempt
from ..units import format_seconds
from ..watch.pace import SLOW_INPUT_SHARE
from ..watch.time_split import COMPILATION, INPUT, REDONE, STEPS
from . import resources
from .account import Account, Entry, total_seconds

_LEAST_SECONDS = 5.0  # Less waste than this is not worth a word.
_MANY_COMPILATIONS = 12
_LONG_UNSAVED_SECONDS = 3 * 3600.0


class Advice(NamedTuple):
    code: str
    finding: str
    seconds: float  # What the waste has cost so far.
    fix: str

    @property
    def text(self) -> str:
        if not self.seconds:
            return f"{self.finding}. {self.fix}"
        return f"{self.finding}. That has cost {format_seconds(self.seconds)}. {self.fix}"


def advise(account: Account) -> list[Advice]:
    """All advice that applies, the costliest waste first."""
    if not account.entries:
        return []
    found = []
    for rule in _RULES:
        advice = rule(account)
        if advice is not None:
            found.append(advice)
    return sorted(found, key=lambda advice: -advice.seconds)


def _recompiling(account: Account) -> Advice | None:
    entries = [entry for entry in account.entries if entry.attempt.compilations >= _MANY_COMPILATIONS]
    compiling = total_seconds(entries, COMPILATION)
    stepping = total_seconds(entries, STEPS, REDONE, INPUT)
    if compiling < max(_LEAST_SECONDS, stepping / 4):
        return None
    times = max(entry.attempt.compilations for entry in entries)
    return Advice(
        code="recompiling",
        finding=f"A function is compiled again and again, {times} times so far",
        seconds=compiling,
        fix="Pad the batches to a few fixed shapes, pass changing values as arrays, and wrap the function only once.",
    )


def _input_bound(account: Account) -> Advice | None:
    waiting = account.seconds[INPUT]
    stepping = total_seconds(account.entries, STEPS, REDONE, INPUT)
    has_stepped = any(entry.attempt.waits.get("step") for entry in account.entries)
    if not has_stepped or waiting < max(2 * _LEAST_SECONDS, SLOW_INPUT_SHARE * stepping):
        return None
    return Advice(
        code="input-bound",
        finding=f"The steps spend {waiting / stepping:.0%} of their time waiting for input",
        seconds=waiting,
        fix="Read and transform in parallel, prefetch, and keep the data in the TPU's region.",
    )


def _compiling_at_restarts(account: Account) -> Advice | None:
    entries = [entry for entry in account.entries if entry.attempt.compilations < _MANY_COMPILATIONS]
    times = [entry.seconds[COMPILATION] for entry in entries if entry.seconds[COMPILATION]]
    if not times:
        return None
    first, *at_restarts = times
    seconds = sum(at_restarts)
    # With a cache, a restart compiles for much less time than the first attempt.
    most_with_a_cache = first * len(at_restarts) / 2
    if seconds < max(_LEAST_SECONDS, account.total / 200, most_with_a_cache):
        return None
    return Advice(
        code="no-compilation-cache",
        finding="Each restart compiles again",
        seconds=seconds,
        fix="Keep a compilation cache in a folder that outlives the machine: set JAX_COMPILATION_CACHE_DIR, or for "
        "TensorFlow TF_XLA_FLAGS=--tf_xla_persistent_cache_directory=DIR.",
    )


def _rare_checkpoints(account: Account) -> Advice | None:
    last = account.entries[-1].attempt
    if last.save_seconds is not None:  # The job makes extra saves, so the interval has been chosen.
        return None
    fix = "Save more often, or pass --save-every auto."
    losses = [entry.unsaved for entry in account.entries if entry.unsaved]
    least_share = 0.05 if len(losses) > 1 else 0.2  # One failure may be bad luck, unless it has cost much.
    if sum(losses) >= max(_LEAST_SECONDS, least_share * account.total):
        finding = "Checkpoints are too far apart, so failures lose many steps"
        return Advice("rare-checkpoints", finding, sum(losses), fix)
    at_risk = last.course.get("unsaved_seconds", 0.0)
    if at_risk > _LONG_UNSAVED_SECONDS and not last.final:
        finding = f"No checkpoint has been seen for {format_seconds(at_risk)} of steps"
        return Advice("rare-checkpoints", finding, 0.0, fix)
    return None


def _input_restarts(account: Account) -> Advice | None:
    repeating = []
    first_with_digest: dict[int, Entry] = {}  # By the digest of an array in an attempt's first batch.
    for entry in account.entries:
        digests = entry.attempt.first_batch
        same_start = [first_with_digest[digest] for digest in digests if digest in first_with_digest]
        if any(_resumed_further_on(entry.attempt, earlier.attempt) for earlier in same_start):
            repeating.append(entry)
        for digest in digests:
            first_with_digest.setdefault(digest, entry)
    if not repeating:
        return None
    return Advice(
        code="input-restarts",
        finding="The job resumed from a checkpoint, but its input began again with the same batches",
        seconds=total_seconds(repeating, STEPS, REDONE),
        fix="Start the input at the restored step, or save its position with the weights.",
    )


def _resumed_further_on(attempt: Attempt, earlier: Attempt) -> bool:
    """Whether the attempt began further into the same training than the earlier attempt, and so needs other batches."""
    if attempt.began_anew or earlier.batch_may_recur or earlier.trained:
        return False
    if attempt.first_step is not None and earlier.first_step is not None:
        return attempt.first_step > earlier.first_step
    return (attempt.from_step or 0) > (earlier.from_step or 0)


def _short_of_memory(account: Account) -> Advice | None:
    fix = "Look for batches or results that the loop keeps, and for caches and buffers that grow."
    return _shortage(account, resources.MEMORY, "The host's memory is running out", fix)


def _short_of_disk(account: Account) -> Advice | None:
    fix = "Free some space, keep fewer checkpoints, or save to a bucket."
    return _shortage(account, resources.DISK, "The model folder's disk is filling up", fix)


def _shortage(account: Account, code: str, finding: str, fix: str) -> Advice | None:
    """Advice on a shortage that one of the last two attempts has shown."""
    if not any(code in entry.attempt.shortages for entry in account.entries[-2:]):
        return None
    affected = [entry for entry in account.entries if code in entry.attempt.shortages]
    evidence = affected[-1].attempt.shortages[code]
    return Advice(code, f"{finding}: {evidence}", total_seconds(affected, REDONE), fix)


_RULES: list[Callable[[Account], Advice | None]] = [
    _recompiling,
    _input_bound,
    _compiling_at_restarts,
    _rare_checkpoints,
    _input_restarts,
    _short_of_memory,
    _short_of_disk,
]
