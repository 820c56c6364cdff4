"""What the paths in a model folder say about its checkpoints. No I/O.

A *series* is the checkpoints whose names differ only in their numbers. Names decide only what counts as a checkpoint,
and never whether a job is alive.
"""

from __future__ import annotations

import functools
import heapq
import re
from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Sequence

from .listing import Listing

OWN_FILES = re.compile(r"(^|/)(robust_tpu_|stall-\d{8}-|checkpoint\.before-)")  # What robust_tpu itself writes.
ORBAX_METADATA = "_CHECKPOINT_METADATA"
ORBAX_COMMIT = "commit_success.txt"
_ZARR_METADATA = ("/.zarray", "/zarr.json")  # The numbered files beside such a file are chunks of one array.

# What the number in a checkpoint's name stands for.
STEP = "step"
LIKELY_STEP = "likely step"
COUNT = "count"  # Of epochs or saves.
OTHER = "other"

_MAX_SIMILAR_PATHS = 200
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)

# Kinds of file. These patterns match names in lower case.
_UNFINISHED = re.compile(r"(?<![a-z])(te?mp|tempstate\d*|partial|incomplete)(?![a-z])|\.(bkp|meta|data-\d+-of-\d+)$")
_WEIGHTS = re.compile(r"\.(keras|h5|hdf5|pt|pth|safetensors|msgpack|eqx|index)$")
_STATE_WORD = re.compile(
    r"ckpt|checkpoint|snapshot|(?<![a-z])(step|iter|epoch|state|weights|params|la(te)?st|best)|(?<!\.)model"
)
_DOCUMENT = re.compile(
    r"\.(txt|json|jsonl|ya?ml|toml|gin|cfg|ini|pbtxt|pyc?|sh|pid|lock|log|out|err|[ct]sv|md|html|png|jpe?g|svg|wav)$"
    r"|tfevents|\.wandb$"
)
_NO_STATE = re.compile(r"config|args|hparams|flags|eval|result|sample|tfevents|\.(log|out|err|png|jpe?g|svg|wav)$")
_STATE_DOCUMENT = re.compile(r"(ckpt|checkpoint|state|step).*\.(json|txt)$")

# Numbers that do not say how far training has come.
_IDENTIFIER = re.compile(r"\d+-of-\d+|(rank|fold|shard|seed|worker|host|process|run|trial|version|lr)[-_.=]?\d+")
_TIME = re.compile(r"(?<!\d)(20\d\d-?[01]\d-?[0-3]\d([-_:T./]?\d\d){0,3}|\d{10,})(?!\d)")


class _NumberPattern(NamedTuple):
    regex: re.Pattern[str]  # Its first group is the number.
    meaning: str


_LABELLED_NUMBERS = [
    _NumberPattern(re.compile(r"(?<![a-z])(?:steps?|iter[a-z]*)[-_.=]?(\d+)"), STEP),
    _NumberPattern(re.compile(r"(?<![a-z])(?:epochs?|ep)[-_.=]?(\d+)"), COUNT),
    _NumberPattern(re.compile(r"(?:ckpt|checkpoint)[-_.=]?(\d+)"), LIKELY_STEP),
]
_BARE_NUMBER = _NumberPattern(re.compile(r"^(\d+)(?:\.[a-z][a-z0-9.]*)?$"), LIKELY_STEP)
_ANY_NUMBER = _NumberPattern(re.compile(r"(?:^|[-_.=]|model|weights)(\d+)(?![a-z0-9])"), OTHER)


class Saved(NamedTuple):
    """One checkpoint: a file, a folder, or the prefix of TensorFlow's files."""

    name: str  # Its path within the model folder.
    number: int | None = None
    meaning: str = OTHER
    written: Any = None
    gap: int | None = None  # From the number of the checkpoint before it.

    @property
    def step(self) -> int | None:
        if self.meaning in (STEP, LIKELY_STEP):
            return self.number
        return None


Series = Dict[str, List[Saved]]  # By `series_of` their names, the checkpoints of each series, oldest first.


def series_of(name: str) -> str:
    """What successive checkpoints have in common: all but their own numbers, and the dates in their folders."""
    folder, _, base_name = name.rpartition("/")
    return _TIME.sub("#", folder) + "/" + re.sub("[0-9]+", "#", base_name)


def is_at_top(series: str) -> bool:
    """Whether the checkpoints of a series are in the model folder itself."""
    return series.startswith("/")


def is_document(path: str) -> bool:
    """Whether a file is a configuration, a log, a table or a picture, and so holds no training state."""
    name = _lower_base_name(path)
    if not _DOCUMENT.search(name):
        return False
    holds_state = _STATE_DOCUMENT.search(name) and not _NO_STATE.search(name)
    return not holds_state


def find(listing: Listing, paths: Iterable[str], remote: bool) -> Series:
    """The finished checkpoints among `paths`, which are some of those in `listing`."""
    all_series: Series = {}
    for saved in _checkpoints_among(paths, listing):
        all_series.setdefault(series_of(saved.name), []).append(saved)
    finished: Series = {}
    for key, members in all_series.items():
        if remote:
            members = _without_uncommitted(members, listing)
        if members:
            finished[key] = _sorted_with_gaps(members)
    return finished


def _checkpoints_among(paths: Iterable[str], listing: Listing) -> list[Saved]:
    orbax_folders = _folders_with((ORBAX_METADATA, ORBAX_COMMIT), listing)
    zarr_folders = _folders_with(_ZARR_METADATA, listing)
    by_name: dict[str, Saved] = {}
    for path in _latest_of_similar(paths, listing):
        saved = _checkpoint_of(path, orbax_folders, zarr_folders)
        if saved is None or OWN_FILES.search(path) or _UNFINISHED.search(path.lower()):
            continue
        # A folder counts as written once: when its first file was.
        written = listing[path].written
        if saved.name not in by_name or written < by_name[saved.name].written:
            by_name[saved.name] = saved._replace(written=written)
    return list(by_name.values())


def _folders_with(suffixes: tuple[str, ...], listing: Listing) -> set[str]:
    return {path.rpartition("/")[0] for path in listing if path.endswith(suffixes)}


def _latest_of_similar(paths: Iterable[str], listing: Listing) -> Iterator[str]:
    """Of many paths that differ only in their digits, only the last by name and the last by time.

    This bounds the work in a folder of many numbered files.
    """
    groups: dict[bytes, list[str]] = {}
    for path in paths:
        without_digits = path.encode(errors="replace").translate(_DIGITS_TO_ZERO)
        groups.setdefault(without_digits, []).append(path)
    for group in groups.values():
        if len(group) <= 2 * _MAX_SIMILAR_PATHS:
            yield from group
        else:
            last_by_name = sorted(group)[-_MAX_SIMILAR_PATHS:]
            last_by_time = heapq.nlargest(_MAX_SIMILAR_PATHS, group, key=lambda path: listing[path].written)
            yield from {*last_by_name, *last_by_time}


def _checkpoint_of(path: str, orbax_folders: set[str], zarr_folders: set[str]) -> Saved | None:
    """The checkpoint to which a file belongs."""
    orbax_folder = _outermost_parent(path, orbax_folders)
    if orbax_folder is not None:
        return _orbax_checkpoint(orbax_folder)
    return _checkpoint_by_name(_outermost_parent(path, zarr_folders) or path)


def _outermost_parent(path: str, folders: set[str]) -> str | None:
    """The outermost of `folders` that holds `path`."""
    if not folders:
        return None
    for slash in re.finditer("/", path):
        parent = path[: slash.start()]
        if parent in folders:
            return parent
    return None


def _orbax_checkpoint(folder: str) -> Saved:
    """Orbax's folders may have any prefix, and are numbered by step."""
    labelled = _first_numbered([folder], _LABELLED_NUMBERS)
    if labelled is not None:
        return labelled
    number = re.search(r"(\d+)$", folder)
    if number and not _TIME.search(number[1]):
        return Saved(folder, int(number[1]), LIKELY_STEP)
    return Saved(folder)


@functools.lru_cache(maxsize=100_000)
def _checkpoint_by_name(path: str) -> Saved | None:
    """The file itself, or one of its folders, if the name is that of a checkpoint."""
    prefixes = [path[: end.start()] for end in re.finditer("/|$", path.rstrip("/"))]  # As in "a", "a/b", "a/b/c".
    name = _lower_base_name(prefixes[-1])
    if is_document(path):
        if _NO_STATE.search(name):
            return None
        return _clearly_numbered(prefixes[:-1])  # A small file of text may be all that a numbered folder holds.
    saved = _clearly_numbered(prefixes)
    if saved is not None:
        return saved
    if not _WEIGHTS.search(name) and not _STATE_WORD.search(name):
        return None
    file_then_folder = reversed(prefixes[-2:])
    return _first_numbered(file_then_folder, [_ANY_NUMBER]) or Saved(prefixes[-1])


def _clearly_numbered(paths: Sequence[str]) -> Saved | None:
    """The first of `paths` with a name like "step-100", or else the first with a name like "100"."""
    return _first_numbered(paths, _LABELLED_NUMBERS) or _first_numbered(paths, [_BARE_NUMBER])


def _first_numbered(paths: Iterable[str], patterns: Sequence[_NumberPattern]) -> Saved | None:
    """The first of `paths` whose base name matches any of the patterns."""
    for path in paths:
        name = _IDENTIFIER.sub("", _lower_base_name(path))
        name = _TIME.sub("", name)
        for pattern in patterns:
            match = pattern.regex.search(name)
            if match:
                return Saved(path, int(match[1]), pattern.meaning)
    return None


def _lower_base_name(path: str) -> str:
    return path.rpartition("/")[2].lower()


def _without_uncommitted(members: list[Saved], listing: Listing) -> list[Saved]:
    """A bucket cannot rename a folder, so there Orbax writes in place, and marks the folder when it has finished."""
    committed = [saved for saved in members if f"{saved.name}/{ORBAX_COMMIT}" in listing]
    if committed or any(f"{saved.name}/{ORBAX_METADATA}" in listing for saved in members):
        return committed
    return members


def _sorted_with_gaps(members: list[Saved]) -> list[Saved]:
    """Sort a series, and fill in each checkpoint's `gap` and likely meaning."""
    members = sorted(members, key=lambda saved: (saved.number or 0, saved.written))
    numbers = [saved.number or 0 for saved in members]
    gaps = [after - before for before, after in zip(numbers, numbers[1:])]
    looks_like_steps = _rises_like_steps(numbers[0], gaps)
    result = []
    for saved, gap in zip(members, [None, *gaps]):
        meaning = saved.meaning
        if looks_like_steps and meaning == OTHER:
            meaning = LIKELY_STEP
        result.append(saved._replace(gap=gap, meaning=meaning))
    return result


def _rises_like_steps(first_number: int, gaps: list[int]) -> bool:
    """A number with no label is a step if it rises by a regular interval above 1, as no epoch or save count does."""
    if not gaps or 0 in gaps:
        return False
    interval = gaps[0]
    return interval > 1 and first_number % interval == 0
