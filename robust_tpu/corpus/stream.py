"""Reading an epoch's stream of tokens at any position.

A sentence appears in the stream as a marker and then its tokens. As an input the marker opens a sentence, and as a
target it closes the one before.
"""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np

from ..base.arrays import Array
from .formats import Encoder, Tokens
from .index import Corpus
from .schedule import BLOCK_TOKENS, Order

_GROUP_WINDOWS = 16  # How many are read at once: enough to hide NumPy's cost per call, too few for a pause.


class Stream:
    """One epoch. `reversals` says for each direction that is wanted whether it reverses the sentences."""

    def __init__(self, corpus: Corpus, encoder: Encoder, order: Order, reversals: Sequence[bool]) -> None:
        self._corpus = corpus
        self._encoder = encoder
        self._order = order
        self._reversals = reversals
        self._window_tokens = encoder.window_blocks * BLOCK_TOKENS
        self._blocks = order.blocks(corpus.shard_blocks)
        self._ends = np.cumsum(corpus.block_tokens[self._blocks], dtype=np.int64)

    def pieces(self) -> Iterator[Tokens]:
        """The entire stream in the first direction, as runs of complete sentences between two markers."""
        step = 2 * self._encoder.window_blocks
        for first in range(0, len(self._blocks), step):
            text, items, streams = self._arrange(self._blocks[first : first + step])
            yield Tokens(text, np.zeros((1, 1), np.intp), items[streams[0]][None])

    def columns(self, positions: Array, length: int, width: int) -> Iterator[list[Tokens]]:
        """Advance from each of `positions` by `length` tokens, `width` at a time.

        Yields the next `width` + 1 tokens of all rows, for each direction; they are valid until the
        next are asked for. Rows read ahead in groups, which take turns so that no batch waits for all of them.
        """
        window = max(self._window_tokens, self._corpus.typical_block_tokens)  # Very long lines make big blocks.
        turns = -(-window // width)
        group_rows = max(_GROUP_WINDOWS * self._window_tokens // (turns * width), 1)
        groups = [positions[first : first + group_rows] for first in range(0, len(positions), group_rows)]
        pool = _TextPool(len(groups))
        readers = [
            self._read_ahead(group, length, width, turns, turns - number * turns // len(groups), pool, number)
            for number, group in enumerate(groups)
        ]
        owners = np.arange(len(positions))[:, None] // group_rows
        for parts in zip(*readers):
            yield [Tokens(pool.text, owners * pool.room, items) for items in np.concatenate(parts, axis=1)]

    def _read_ahead(
        self, positions: Array, length: int, width: int, turns: int, first_turns: int, pool: _TextPool, number: int
    ) -> Iterator[Array]:
        done = 0
        while done < length:
            size = min((turns if done else first_turns) * width, length - done)
            text, items = self._window(positions + done, size + 1)
            pool.put(number, text)
            for column in range(0, size, width):
                yield items[:, :, column : column + width + 1]
            done += size

    def _window(self, positions: Array, size: int) -> tuple[Array, Array]:
        """A text, and items by direction, row and position. Past the stream's end all is markers."""
        last = self._ends[-1] - 1
        lows = np.searchsorted(self._ends, np.minimum(positions, last), "right")
        highs = np.searchsorted(self._ends, np.minimum(positions + size - 1, last), "right")
        places = np.array(sorted({p for low, high in zip(lows.tolist(), highs.tolist()) for p in range(low, high + 1)}))
        blocks = self._blocks[places]
        text, items, streams = self._arrange(blocks, padding=size)
        local_ends = np.cumsum(self._corpus.block_tokens[blocks], dtype=np.int64)
        firsts = np.minimum(positions, last + 1) - self._ends[lows] + local_ends[np.searchsorted(places, lows)]
        window = np.empty((len(streams), len(firsts), size, *items.shape[1:]), items.dtype)
        for stream, rows in zip(streams, window):
            for first, row in zip(firsts.tolist(), rows):
                items.take(stream[first : first + size], axis=0, out=row, mode="clip")  # "raise" would copy twice.
        return text, window

    def _arrange(self, blocks: Array, padding: int = 1) -> tuple[Array, Array, list[Array]]:
        """The blocks' text, their items, and each direction's tokens as numbers of items."""
        text, items, firsts, sizes = self._encoder.locate(self._corpus.read(blocks))
        block_ends = np.cumsum(self._corpus.block_tokens[blocks], dtype=np.int64)
        counts = np.diff(np.searchsorted(np.cumsum(sizes), block_ends, "right"), prepend=0)
        order = self._order.sentences(blocks, counts)
        firsts, sizes = firsts[order], sizes[order]

        marks, end = np.cumsum(sizes) - sizes, block_ends[-1]
        streams = []
        for reverse in self._reversals:
            # A sum of steps to the neighbouring item, with a jump at each sentence's marker.
            step, origins = (-1, firsts + sizes - 1 + marks) if reverse else (1, firsts - 1 - marks)
            stream = np.full(end + padding, step, np.intp)
            stream[marks] += np.diff(origins, prepend=step)
            np.cumsum(stream, out=stream)
            stream[marks] = stream[end:] = len(items) - 1
            streams.append(stream)
        return text, items, streams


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
