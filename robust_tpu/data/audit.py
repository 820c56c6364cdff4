"""What is suspicious about a dataset's files as a set: gaps in their numbers, copies, and files that are no data.

All of these are warnings. Leaving a file out would change the order, on which a resumed job depends.
"""

from __future__ import annotations

import collections
import glob
import itertools
import os
import re
from typing import Callable, Hashable, Iterable, Mapping, Sequence

from ..base import storage
from ..base.output import log
from ..datafiles import access
from ..datafiles.access import File
from ..errors import CorpusError, Problem
from .indexing import abridged

_NUMBERED = re.compile(r"(?P<stem>.*?)(?P<number>\d{2,9})(?P<total>-of-\d{2,9})(?!\d)[^/]*", re.DOTALL)
_MARKER = re.compile(r"_SUCCESS(\..*)?|_DONE|_(started|committed)_\w+|.*_\$folder\$")
_PARQUET_SUMMARIES = ("_metadata", "_common_metadata")
_NO_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|manifest|checksums?|(md5|sha\d+)sums?)(\.\w+)?"
    r"|(dataset_infos?|dataset_dict|features|state|index|metadata|tokenizer(_config)?)\.json"
    r"|.*\.(md5|sha\d+|crc|idx|lock|tmp|part|incomplete|crdownload|gstmp|aria2)"
)
_NUMBERS_LISTED = 10


def is_marker(file: File) -> bool:
    """Whether Hadoop, Spark or the like wrote it beside their data."""
    name = os.path.basename(file.path)
    return name in _PARQUET_SUMMARIES or _MARKER.fullmatch(name) is not None


def may_be_text(file: File) -> bool:
    """Released orders include a marker that holds text, so such a marker is named instead of being left out."""
    if not is_marker(file):
        return True
    return file.size > 0 and os.path.basename(file.path) not in _PARQUET_SUMMARIES


def require_data(found: list[File], matches: Sequence[File]) -> list[File]:
    """`found`, which is what remains of a pattern's `matches`, unless that is nothing."""
    if not found:
        names = ", ".join(abridged([file.path for file in matches])) or "files in index_dir"
        raise CorpusError(f"The pattern matches no data, only {names}. Check the step that wrote it.")
    return found


def gaps(found: Iterable[File], in_bucket: Callable[[str], list[File]] = access.remote_matches) -> list[Problem]:
    """Files named like `train-00003-of-00008` that do not exist. Those that a pattern leaves out are no gap."""
    problems = []
    for (stem, total), numbers in _series(file.path for file in found).items():
        count = int(total[len("-of-") :])
        if len(numbers) >= count:
            continue
        pattern = f"{glob.escape(stem)}*{total}*"
        if storage.is_remote(stem):
            paths = [file.path for file in in_bucket(pattern)]
        else:
            paths = glob.glob(pattern)
        existing = numbers.union(_series(paths).get((stem, total), ()))
        if len(existing) < count:
            problems.append(_gap(f"{stem}*{total}", existing, count, width=len(total) - len("-of-")))
    return problems


def _series(paths: Iterable[str]) -> dict[tuple[str, str], set[int]]:
    """The files' numbers, by what stands before the number and by the "-of-00008" after it."""
    series = collections.defaultdict(set)
    for path in paths:
        match = _NUMBERED.fullmatch(path)
        if match:
            series[match["stem"], match["total"]].add(int(match["number"]))
    return series


def _gap(pattern: str, existing: set[int], count: int, width: int) -> Problem:
    first = 1 if count in existing and 0 not in existing else 0
    absent = (f"{number:0{width}}" for number in range(first, first + count) if number not in existing)
    listed = list(itertools.islice(absent, _NUMBERS_LISTED))
    missing = count - len(existing)
    if missing > len(listed):
        listed.append("...")
    rule = f"{missing:,} of the {count:,} shards are missing: {', '.join(listed)}"
    return Problem("missing-shard", "files", pattern, rule, "Copy or write them, unless that is meant.", "warning")


def copies(contents: Mapping[str, Hashable]) -> list[Problem]:
    """`contents` has a digest for each path."""
    paths = collections.defaultdict(list)
    for path, digest in contents.items():
        paths[digest].append(path)
    problems = []
    for original, *others in paths.values():
        if others:
            rule = f"has the same content as {', '.join(abridged(others))}, so each epoch repeats it"
            fix = "Keep one of them, unless that is meant."
            problems.append(Problem("duplicate-shard", "file", original, rule, fix, "warning"))
    return problems


def named_like_no_data(file: File) -> bool:
    return is_marker(file) or _NO_DATA.fullmatch(os.path.basename(file.path).lower()) is not None


def warn(problems: Sequence[Problem]) -> None:
    for line in abridged([str(problem) for problem in problems]):
        log.warning("%s", line)
