"""Reading an epoch's stream of tokens at any position.

A sentence appears in the stream as a marker and then its tokens. As an input the marker opens a sentence, and as a
target it closes the one before.
"""

from __future__ import annotations

import abc
import contextlib
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from ...base.arrays import Array
from .formats import Encoder, Tokens
from .inventory import Inventory
from .schedule import BLOCK_TOKENS, Order

_GROUP_WINDOWS = 16  # How many are read at once: enough to hide NumPy's cost per call, too few for a pause.
_LONG_SENTENCE_TOKENS = 128  # From this mean length on, copying whole sentences is faster than copying tokens.


class Blocks(NamedTuple):
    numbers: Array  # In the corpus.
    tokens: Array  # Of each block.
    contents: list[bytes]  # Each holds one block, or several.


class Reader(abc.ABC):
    """Finds the blocks of one epoch for rows that advance through its stream."""

    @abc.abstractmethod
    def covering(self, first_row: int, positions: Array, size: int) -> tuple[Blocks, Array]:
        """The blocks with `size` tokens from each position on, and where in them each row's tokens begin.

        A row's next position is never before its last token here. A position past the end gets the last block.
        """

    @abc.abstractmethod
    def everything(self, blocks_at_once: int) -> Iterator[Blocks]:
        """All blocks, in the epoch's order."""

    @abc.abstractmethod
    def close(self) -> None: ...


class BlockStore(abc.ABC):
    """A scanned corpus, on this host or streamed to it."""

    inventory: Inventory

    @abc.abstractmethod
    def reader(self, order: Order, positions: Array, length: int) -> Reader:
        """For rows that will read `length` tokens from `positions` on."""

    @abc.abstractmethod
    def sample(self) -> list[bytes]:
        """Blocks from all over the corpus."""

    def describe(self, order: Order) -> str:
        """For the fingerprint."""
        return f"seed={order.seed}, test={not order.shuffle_shards}, shuffle_on_load={order.shuffle_sentences}"

    def check_rows(self, rows: int) -> None:  # noqa: B027
        """Raise ConfigError if so many rows cannot be read at once."""


class Stream:
    """One epoch. `reversals` says for each direction that is wanted whether it reverses the sentences."""

    def __init__(self, corpus: BlockStore, encoder: Encoder, order: Order, reversals: Sequence[bool]) -> None:
        self._corpus = corpus
        self._encoder = encoder
        self._order = order
        self._reversals = reversals
        self._window_tokens = encoder.window_blocks * BLOCK_TOKENS

    def pieces(self) -> Iterator[Tokens]:
        """The entire stream in the first direction, as runs of complete sentences between two markers."""
        reader = self._corpus.reader(self._order, np.zeros(1, np.int64), self._corpus.inventory.num_tokens)
        with contextlib.closing(reader):
            for blocks in reader.everything(2 * self._encoder.window_blocks):
                text, streams = self._arrange(blocks)
                yield Tokens(text, np.zeros((1, 1), np.intp), streams[0][None])

    def columns(self, positions: Array, length: int, width: int) -> Iterator[list[Tokens]]:
        """Advance from each of `positions` by `length` tokens, `width` at a time.

        Yields the next `width` + 1 tokens of all rows, for each direction; they are valid until the
        next are asked for. Rows read ahead in groups, which take turns so that no batch waits for all of them.
        """
        window = max(self._window_tokens, self._corpus.inventory.typical_block_tokens)  # Long lines make big blocks.
        turns = -(-window // width)
        group_rows = max(_GROUP_WINDOWS * self._window_tokens // (turns * width), 1)
        first_rows = range(0, len(positions), group_rows)
        pool = _TextPool(len(first_rows))
        owners = np.arange(len(positions))[:, None] // group_rows

        def read_ahead(reader: Reader, group: int, first_row: int) -> Iterator[Array]:
            starts = positions[first_row : first_row + group_rows]
            done = 0
            columns = turns - group * turns // len(first_rows)
            while done < length:
                size = min(columns * width, length - done)
                text, items = self._window(*reader.covering(first_row, starts + done, size + 1), size + 1)
                pool.put(group, text)
                for column in range(0, size, width):
                    yield items[:, :, column : column + width + 1]
                done, columns = done + size, turns

        with contextlib.closing(self._corpus.reader(self._order, positions, length + 1)) as reader:
            groups = [read_ahead(reader, group, first_row) for group, first_row in enumerate(first_rows)]
            for parts in zip(*groups):
                yield [Tokens(pool.text, owners * pool.room, items) for items in np.concatenate(parts, axis=1)]

    def _window(self, blocks: Blocks, firsts: Array, size: int) -> tuple[Array, Array]:
        """A text, and items by direction, row and position. A marker follows the stream's end."""
        text, streams = self._arrange(blocks, padding=size)
        return text, np.array([[stream[first : first + size] for first in firsts.tolist()] for stream in streams])

    def _arrange(self, blocks: Blocks, padding: int = 1) -> tuple[Array, list[Array]]:
        """The blocks' text, and each direction's items, which end in `padding` markers."""
        text, items, firsts, sizes = self._encoder.locate(blocks.contents)
        block_ends = np.cumsum(blocks.tokens, dtype=np.int64)
        counts = np.diff(np.searchsorted(np.cumsum(sizes), block_ends, "right"), prepend=0)
        order = self._order.sentences(blocks.numbers, counts)
        join = _join_sentences if block_ends[-1] >= _LONG_SENTENCE_TOKENS * len(sizes) else _join_tokens
        return text, [join(items, firsts[order], sizes[order], reverse, padding) for reverse in self._reversals]


def _join_sentences(items: Array, firsts: Array, sizes: Array, reverse: bool, padding: int) -> Array:
    marker = items[-1:]
    step = -1 if reverse else 1
    parts = []
    for first, size in zip(firsts.tolist(), sizes.tolist()):
        parts += [marker, items[first : first + size - 1][::step]]
    return np.concatenate([*parts, marker.repeat(padding, axis=0)])


def _join_tokens(items: Array, firsts: Array, sizes: Array, reverse: bool, padding: int) -> Array:
    """The items' numbers are a sum of steps to the neighbouring item, with a jump at each sentence's marker."""
    marks = np.cumsum(sizes) - sizes
    end = sizes.sum()
    step, origins = (-1, firsts + sizes - 1 + marks) if reverse else (1, firsts - 1 - marks)
    numbers = np.full(end + padding, step, np.intp)
    numbers[marks] += np.diff(origins, prepend=step)
    np.cumsum(numbers, out=numbers)
    numbers[marks] = numbers[end:] = len(items) - 1
    return items.take(numbers, axis=0)


class _TextPool:
    """The groups' current texts in one array, `room` bytes apart, so that one operation can reach all rows' words."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.room = 0
        self.text = np.zeros(0, np.uint8)

    def put(self, number: int, text: Array) -> None:
        if len(text) > self.room:
            old = self.text.reshape(self._count, self.room)
            self.room = len(text) * 5 // 4
            self.text = np.zeros(self._count * self.room, np.uint8)
            self.text.reshape(self._count, self.room)[:, : old.shape[1]] = old
        self.text[number * self.room :][: len(text)] = text
