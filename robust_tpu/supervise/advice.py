"""Slow waste, named as hangs are: with a stable code, the time that it has cost, and the fix. No I/O."""

from __future__ import annotations

from typing import Callable, NamedTuple

from ..units import format_seconds
from ..watch.pace import SLOW_INPUT_SHARE
from ..watch.time_split import COMPILATION, INPUT, REDONE, STEPS
from . import resources
from .account import Account, Entry

_LEAST_SECONDS = 5.0  # Less waste than this is not worth a word.
_MANY_COMPILATIONS = 12
_LONG_UNSAVED_SECONDS = 3 * 3600.0


class Advice(NamedTuple):
    code: str
    finding: str
    seconds: float  # What it has cost so far.
    fix: str

    @property
    def text(self) -> str:
        cost = f" That has cost {format_seconds(self.seconds)}." if self.seconds else ""
        return f"{self.finding}.{cost} {self.fix}"


def advise(account: Account) -> list[Advice]:
    found = [rule(account) for rule in _RULES] if account.entries else []
    return sorted(filter(None, found), key=lambda advice: -advice.seconds)


def _recompiling(account: Account) -> Advice | None:
    entries = [entry for entry in account.entries if entry.attempt.compilations >= _MANY_COMPILATIONS]
    seconds = _sum(entries, COMPILATION)
    if seconds < max(_LEAST_SECONDS, _sum(entries, STEPS, REDONE, INPUT) / 4):
        return None
    return Advice(
        "recompiling",
        f"A function is compiled again and again, {max(entry.attempt.compilations for entry in entries)} times so far",
        seconds,
        "Pad the batches to a few fixed shapes, pass changing values as arrays, and wrap the function only once.",
    )


def _input_bound(account: Account) -> Advice | None:
    waited, in_steps = account.seconds[INPUT], _sum(account.entries, STEPS, REDONE, INPUT)
    has_stepped = any(entry.attempt.waits.get("step") for entry in account.entries)
    if waited < max(2 * _LEAST_SECONDS, SLOW_INPUT_SHARE * in_steps) or not has_stepped:
        return None
    return Advice(
        "input-bound",
        f"The steps spend {waited / in_steps:.0%} of their time waiting for input",
        waited,
        "Read and transform in parallel, prefetch, and keep the data in the TPU's region.",
    )


def _compiling_at_restarts(account: Account) -> Advice | None:
    """With a cache, a restart compiles for much less time than the first attempt."""
    compiled = [entry for entry in account.entries if entry.attempt.compilations < _MANY_COMPILATIONS]
    first, *restarts = [entry.seconds[COMPILATION] for entry in compiled if entry.seconds[COMPILATION]] or [0.0]
    seconds = sum(restarts)
    if seconds < max(_LEAST_SECONDS, account.total / 200, first * len(restarts) / 2):
        return None
    return Advice(
        "no-compilation-cache",
        "Each restart compiles again",
        seconds,
        "Keep a compilation cache in a folder that outlives the machine: set JAX_COMPILATION_CACHE_DIR, or for "
        "TensorFlow TF_XLA_FLAGS=--tf_xla_persistent_cache_directory=DIR.",
    )


def _rare_checkpoints(account: Account) -> Advice | None:
    """One failure may be bad luck, unless it has cost much. With extra saves, the interval has been chosen."""
    last, fix = account.entries[-1].attempt, "Save more often, or pass --save-every auto."
    if last.save_seconds is not None:
        return None
    losses = [entry.unsaved for entry in account.entries if entry.unsaved]
    share = 0.05 if len(losses) > 1 else 0.2
    if sum(losses) >= max(_LEAST_SECONDS, share * account.total):
        return Advice(
            "rare-checkpoints", "Checkpoints are too far apart, so failures lose many steps", sum(losses), fix
        )
    at_risk = last.course.get("unsaved_seconds", 0.0)
    if at_risk > _LONG_UNSAVED_SECONDS and not last.final:
        return Advice(
            "rare-checkpoints", f"No checkpoint has been seen for {format_seconds(at_risk)} of steps", 0.0, fix
        )
    return None


def _input_restarts(account: Account) -> Advice | None:
    repeating = []
    first_met: dict[int, Entry] = {}  # By the digest of one of its arrays.
    for entry in account.entries:
        earlier = [first_met.setdefault(digest, entry) for digest in entry.attempt.first_batch]
        if any(_repeats_the_input(entry, one) for one in earlier):
            repeating.append(entry)
    if not repeating:
        return None
    return Advice(
        "input-restarts",
        "The job resumed from a checkpoint, but its input began again with the same batches",
        _sum(repeating, STEPS, REDONE),
        "Start the input at the restored step, or save its position with the weights.",
    )


def _repeats_the_input(entry: Entry, earlier: Entry) -> bool:
    attempt, before = entry.attempt, earlier.attempt
    if entry is earlier or attempt.began_anew or before.batch_may_recur or before.trained:
        return False
    if attempt.first_step is not None and before.first_step is not None:
        return attempt.first_step > before.first_step
    return (attempt.from_step or 0) > (before.from_step or 0)


def _short_of_memory(account: Account) -> Advice | None:
    fix = "Look for batches or results that the loop keeps, and for caches and buffers that grow."
    return _shortage(account, resources.MEMORY, "The host's memory is running out", fix)


def _short_of_disk(account: Account) -> Advice | None:
    fix = "Free some space, keep fewer checkpoints, or save to a bucket."
    return _shortage(account, resources.DISK, "The model folder's disk is filling up", fix)


def _shortage(account: Account, code: str, finding: str, fix: str) -> Advice | None:
    """That of the latest attempt, or of the one that it has replaced."""
    recent = [entry.attempt.shortages[code] for entry in account.entries[-2:] if code in entry.attempt.shortages]
    if not recent:
        return None
    ended_by_it = [entry for entry in account.entries if code in entry.attempt.shortages]
    return Advice(code, f"{finding}: {recent[-1]}", _sum(ended_by_it, REDONE), fix)


def _sum(entries: list[Entry], *kinds: str) -> float:
    return sum(entry.seconds[kind] for entry in entries for kind in kinds)


_RULES: list[Callable[[Account], Advice | None]] = [
    _recompiling,
    _input_bound,
    _compiling_at_restarts,
    _rare_checkpoints,
    _input_restarts,
    _short_of_memory,
    _short_of_disk,
]
