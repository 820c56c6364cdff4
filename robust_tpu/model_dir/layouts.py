"""What the paths in a model folder say about its checkpoints. No I/O.

Names decide only what counts as a checkpoint, and never whether a job is alive.
"""

from __future__ import annotations

import functools
import heapq
import re
from typing import Any, Iterable, Iterator, NamedTuple

from .activity import OURS
from .listing import Listing

ORBAX_METADATA, ORBAX_COMMIT = "_CHECKPOINT_METADATA", "commit_success.txt"
STEP, LIKELY_STEP, COUNT, OTHER = "step", "likely step", "count", "other"  # What the number in a name stands for.

_ZARR_METADATA = ("/.zarray", "/zarr.json")  # The numbered files beside it are chunks of one array.
_ALIKE = 200  # Of the paths that differ only in their digits, this many of the last by name and by time are read.
_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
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
_LABELLED = [
    (re.compile(r"(?<![a-z])(?:steps?|iter[a-z]*)[-_.=]?(\d+)"), STEP),
    (re.compile(r"(?<![a-z])(?:epochs?|ep)[-_.=]?(\d+)"), COUNT),
    (re.compile(r"(?:ckpt|checkpoint)[-_.=]?(\d+)"), LIKELY_STEP),
]
_BARE = re.compile(r"^(\d+)(?:\.[a-z][a-z0-9.]*)?$")
_ANY_NUMBER = re.compile(r"(?:^|[-_.=]|model|weights)(\d+)(?![a-z0-9])")
_NO_POSITION = re.compile(r"\d+-of-\d+|(rank|fold|shard|seed|worker|host|process|run|trial|version|lr)[-_.=]?\d+")
_TIME = re.compile(r"(?<!\d)(20\d\d-?[01]\d-?[0-3]\d([-_:T./]?\d\d){0,3}|\d{10,})(?!\d)")


class Saved(NamedTuple):
    """One checkpoint: a file, a folder, or the prefix of TensorFlow's files."""

    name: str  # Its path within the model folder.
    number: int | None = None
    meaning: str = OTHER
    written: Any = None
    gap: int | None = None  # From the number of the one before.

    @property
    def step(self) -> int | None:
        return self.number if self.meaning in (STEP, LIKELY_STEP) else None


def series_of(name: str) -> str:
    """What successive checkpoints have in common: all but their own numbers, and the dates in their folders."""
    folder, _, last = name.rpartition("/")
    return f"{_TIME.sub('#', folder)}/{re.sub('[0-9]+', '#', last)}"


def is_at_top(series: str) -> bool:
    """Whether its checkpoints are in the model folder itself."""
    return series.startswith("/")


def is_document(path: str) -> bool:
    """A configuration, a log, a table or a picture."""
    name = path.rpartition("/")[2].lower()
    return bool(_DOCUMENT.search(name)) and not (_STATE_DOCUMENT.search(name) and not _NO_STATE.search(name))


def find(listing: Listing, paths: Iterable[str], remote: bool) -> dict[str, list[Saved]]:
    """The finished checkpoints among `paths`, by series, oldest first."""
    marked = {path.rpartition("/")[0] for path in listing if path.endswith((ORBAX_METADATA, ORBAX_COMMIT))}
    arrays = {path.rpartition("/")[0] for path in listing if path.endswith(_ZARR_METADATA)}
    found: dict[str, Saved] = {}
    for path in _latest(paths, listing):
        saved = _marked_folder(path, marked) or _named(_enclosing(path, arrays) or path)
        if saved is not None and not (OURS.search(path) or _UNFINISHED.search(path.lower())):
            written = listing[path].written
            if saved.name not in found or written < found[saved.name].written:  # A folder counts as written once.
                found[saved.name] = saved._replace(written=written)
    series: dict[str, list[Saved]] = {}
    for saved in found.values():
        series.setdefault(series_of(saved.name), []).append(saved)
    finished = {key: _committed(members, listing, remote) for key, members in series.items()}
    return {key: _in_order(members) for key, members in finished.items() if members}


def _latest(paths: Iterable[str], listing: Listing) -> Iterator[str]:
    """The latest of each group of similar paths, which bounds the work in a folder of many numbered files."""
    alike: dict[bytes, list[str]] = {}
    for path in paths:
        alike.setdefault(path.encode(errors="replace").translate(_DIGITS), []).append(path)
    for group in alike.values():
        if len(group) > 2 * _ALIKE:
            group = [*{*sorted(group)[-_ALIKE:], *heapq.nlargest(_ALIKE, group, lambda path: listing[path].written)}]
        yield from group


def _enclosing(path: str, folders: set[str]) -> str | None:
    """The outermost of `folders` that holds `path`."""
    if not folders:
        return None
    parents = (path[: slash.start()] for slash in re.finditer("/", path))
    return next((parent for parent in parents if parent in folders), None)


def _marked_folder(path: str, marked: set[str]) -> Saved | None:
    """Orbax's folders may have any prefix, and are numbered by step."""
    name = _enclosing(path, marked)
    if name is None:
        return None
    number = re.search(r"(\d+)$", name)
    plain = Saved(name, int(number[1]), LIKELY_STEP) if number and not _TIME.search(number[1]) else Saved(name)
    return _numbered(name, _LABELLED) or plain


@functools.lru_cache(maxsize=100_000)
def _named(path: str) -> Saved | None:
    prefixes = [path[: end.start()] for end in re.finditer("/|$", path.rstrip("/"))]
    name, document = prefixes[-1].rpartition("/")[2].lower(), is_document(path)
    if document:  # A small file of text may be all that a numbered folder holds.
        prefixes = [] if _NO_STATE.search(name) else prefixes[:-1]
    for patterns in (_LABELLED, [(_BARE, LIKELY_STEP)]):
        for saved in filter(None, (_numbered(prefix, patterns) for prefix in prefixes)):
            return saved
    if document or not (_WEIGHTS.search(name) or _STATE_WORD.search(name)):
        return None
    numbered = (_numbered(prefix, [(_ANY_NUMBER, OTHER)]) for prefix in prefixes[:-3:-1])
    return next(filter(None, numbered), Saved(prefixes[-1]))


def _numbered(name: str, patterns: list[tuple[re.Pattern[str], str]]) -> Saved | None:
    last = _TIME.sub("", _NO_POSITION.sub("", name.rpartition("/")[2].lower()))
    for pattern, meaning in patterns:
        number = pattern.search(last)
        if number:
            return Saved(name, int(number[1]), meaning)
    return None


def _committed(members: list[Saved], listing: Listing, remote: bool) -> list[Saved]:
    """A bucket cannot rename a folder, so there Orbax writes in place, and marks the folder when it has finished."""
    committed = [saved for saved in members if f"{saved.name}/{ORBAX_COMMIT}" in listing]
    is_orbax = committed or any(f"{saved.name}/{ORBAX_METADATA}" in listing for saved in members)
    return committed if remote and is_orbax else members


def _in_order(members: list[Saved]) -> list[Saved]:
    """A number with no label is a step if it rises by a regular interval above 1, as no epoch or save count does."""
    members.sort(key=lambda saved: (saved.number or 0, saved.written))
    numbers = [saved.number or 0 for saved in members]
    gaps = [after - before for before, after in zip(numbers, numbers[1:])]
    is_regular = bool(gaps) and gaps[0] > 1 and numbers[0] % gaps[0] == 0 and 0 not in gaps
    return [
        saved._replace(gap=gap, meaning=LIKELY_STEP if is_regular and saved.meaning == OTHER else saved.meaning)
        for saved, gap in zip(members, [None, *gaps])
    ]
