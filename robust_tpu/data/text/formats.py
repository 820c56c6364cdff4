"""What the core needs to know of words or of subwords: how to index a file, and how to make batches of its blocks."""

from __future__ import annotations

import abc
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from ...base.arrays import Array
from ...datafiles.access import File
from .. import parallel
from ..budget import ScanProgress
from ..cache import CacheEntry, Header
from .documents import ReadOptions


class Scanner(abc.ABC):
    """It is sent to other processes if its pool has any."""

    copy_suffix: str
    reading: ReadOptions

    @property
    def reuses(self) -> bool:
        """Whether an index from an earlier start can be trusted."""
        return True

    @property
    @abc.abstractmethod
    def pool(self) -> parallel.Pool: ...

    @abc.abstractmethod
    def cache_keys(self, path: str) -> list[list[Any]]:
        """All that decides the file's index, apart from its content. Further keys are those of earlier releases."""

    @abc.abstractmethod
    def __call__(self, file: File, entry: CacheEntry, report: Callable[[ScanProgress], None]) -> tuple[Header, bytes]:
        """Index the file, and write its copy if it needs one."""


class Located(NamedTuple):
    """The tokens of some blocks. An item stands for a token: an id, or a word's bounds in `text`."""

    text: Array
    items: Array  # The last is the marker, which stands between two sentences.
    firsts: Array  # Each sentence's first item.
    sizes: Array  # Each sentence's tokens, counting one marker.


class Tokens(NamedTuple):
    """Rows of items. A row's bounds in `text` count from its offset."""

    text: Array
    offsets: Array
    items: Array


class Encoder(abc.ABC):
    max_word_length: int | None = None  # None if there are no character ids.
    id_type: Any = np.int32  # Of the ids in a wide batch.
    window_blocks = 4  # How far a row reads ahead. The blocks at a window's ends are read twice.

    @abc.abstractmethod
    def describe(self) -> str:
        """For the fingerprint."""

    @abc.abstractmethod
    def locate(self, blocks: list[bytes]) -> Located: ...

    @abc.abstractmethod
    def markers(self, tokens: Tokens) -> Array:
        """Whether each item is a marker."""

    def openings(self, tokens: Tokens, reverse: bool) -> Array:
        """Whether each item, as an input, is the first of its sentence."""
        return self.markers(tokens)

    @abc.abstractmethod
    def batches(self, tokens: Tokens, num_steps: int, reverse: bool) -> Iterator[dict[str, Any]]:
        """Cut rows that are one token longer than a multiple of `num_steps` into batches."""

    def wide_batch(self, tokens: Tokens, reverse: bool) -> dict[str, Any]:
        """All the tokens as one batch, for a caller that copies it. Arrays may overlap, and ids have `id_type`."""
        num_steps = tokens.items.shape[1] - 1
        return next(self.batches(tokens, num_steps, reverse))

    @abc.abstractmethod
    def sentences(self, tokens: Tokens, reverse: bool) -> Iterator[tuple[Array, Array | None]]:
        """The ids and character ids of each sentence in one row that begins and ends with a marker."""
