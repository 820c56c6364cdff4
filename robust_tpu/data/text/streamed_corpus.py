"""A corpus that stays in `index_dir`. Each row fetches its own blocks a little ahead of their use, into memory.

A request is for consecutive blocks. So with `shuffle_on_load` an epoch permutes spans instead of single blocks.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import zlib
from typing import Callable, Iterator, NamedTuple

import numpy as np

from ...base import arguments, storage
from ...base.arrays import Array
from ...datafiles import access
from ...datafiles.read_pool import ReadPool
from ...errors import CorpusError
from .catalog import SPAN_BLOCKS, Catalog
from .epoch import Blocks, BlockStore, Reader
from .schedule import Order
from .shard import BLOCK

LEAST_ROW_BYTES = 128 << 10
_SPAN_INDEX_BYTES = SPAN_BLOCKS * BLOCK.itemsize
_LARGEST_PIECE_BYTES = 4 << 20
_FIRST_TOKENS = 40_000  # Of a row. They are fetched before all others, so that the first batch comes soon.
_FEWEST_PIECES = 4  # For each row. One is in use, and the next may be the short end of a span.
_REQUESTS = 32  # At once.
_SAMPLED_SPANS = 16
_SAMPLED_TOKENS = 4096


class StreamedCorpus(BlockStore):
    """`limit` bounds the bytes that one iterator has fetched and not yet used."""

    def __init__(self, catalog: Catalog, limit: int) -> None:
        self.inventory = catalog.inventory
        self.catalog = catalog
        self._limit = limit
        blocks = np.array([one.blocks for one in self.inventory.shards], np.int64)
        self._shard_spans = -(-blocks // SPAN_BLOCKS)
        self._first_blocks = np.cumsum(blocks) - blocks
        self._first_spans = np.cumsum(self._shard_spans) - self._shard_spans

    def describe(self, order: Order) -> str:
        spans = f", by spans of {SPAN_BLOCKS} blocks as with cache_limit" if order.shuffle_sentences else ""
        return super().describe(order) + spans

    def check_rows(self, rows: int) -> None:
        if self._limit < rows * LEAST_ROW_BYTES:
            rule = f"too few bytes to read ahead for this host's {rows:,} rows"
            arguments.refuse("cache_limit", self._limit, rule, f"Pass at least {rows * LEAST_ROW_BYTES}.")

    def reader(self, order: Order, positions: Array, length: int) -> Reader:
        return _Reader(self, order.blocks(self._shard_spans), positions, length, self._limit)

    def sample(self) -> list[bytes]:
        count = len(self.catalog.spans)
        spans = [self.span(number, 0) for number in range(0, count, -(-count // _SAMPLED_SPANS))]
        with contextlib.closing(ReadPool(len(spans))) as pool:
            waits = [pool.submit(span.files, span.fetch, 0, _SAMPLED_TOKENS) for span in spans]
            return [wait().content for wait in waits]

    def span(self, number: int, position: int) -> Span:
        """The span of that number in the corpus, which begins at `position` in an epoch's stream."""
        shard = int(np.searchsorted(self._first_spans, number, "right")) - 1
        first_block = (number - int(self._first_spans[shard])) * SPAN_BLOCKS
        return Span(self.catalog, shard, first_block, int(self._first_blocks[shard]), number, position)


class Piece(NamedTuple):
    """Consecutive blocks. Both arrays have an entry for each block's start, and one for the last block's end."""

    first_number: int
    positions: Array  # In the epoch's stream.
    offsets: Array  # In `content`.
    content: bytes

    def between(self, start: int, end: int) -> tuple[Blocks, int]:
        """The blocks that overlap these positions, and the position of the first."""
        low = max(int(self.positions.searchsorted(start, "right")) - 1, 0)
        high = min(int(self.positions.searchsorted(end)), len(self.positions) - 1)
        tokens = self.positions[low + 1 : high + 1] - self.positions[low:high]
        content = self.content[self.offsets[low] : self.offsets[high]]
        return Blocks(self.first_number + np.arange(low, high), tokens, [content]), int(self.positions[low])


class Span:
    """Its reads have no deadline of their own, so they belong on a ReadPool."""

    def __init__(self, catalog: Catalog, shard: int, first: int, blocks_before: int, number: int, start: int) -> None:
        self._summary = catalog.inventory.shards[shard]
        self._stored = catalog.stored[shard]
        self._folder = catalog.folder
        self.files = f"{self._summary.path} or its scan in {self._folder}"
        self._first = first
        self._first_number = blocks_before + first
        tokens, self._checksum = catalog.spans.item(number)
        self.start = start
        self.end = start + tokens
        self.bytes_a_token = self._stored.size / self._summary.tokens
        self._blocks: Array | None = None
        self._lock = threading.Lock()

    def fetch(self, start: int, end: int, with_begun: bool = False) -> Piece:
        """The blocks that begin between these positions, and with `with_begun` the one that holds `start`."""
        blocks = self._load_blocks()
        positions = self.start + np.concatenate([[0], np.cumsum(blocks["tokens"], dtype=np.int64)])
        if with_begun:
            low = int(positions.searchsorted(start, "right")) - 1
        else:
            low = int(positions.searchsorted(start))
        high = min(int(positions.searchsorted(end)), len(blocks))
        wanted = blocks[low:high]
        offsets = np.concatenate([[0], np.cumsum(wanted["size"])])
        content = self._read(wanted, offsets) if len(wanted) else b""
        return Piece(self._first_number + low, positions[low : high + 1], offsets, content)

    def _load_blocks(self) -> Array:
        with self._lock:
            if self._blocks is None:
                path = storage.join(self._folder, self._stored.index_file)
                start = self._stored.body_offset + self._first * BLOCK.itemsize
                size = min(SPAN_BLOCKS, self._summary.blocks - self._first) * BLOCK.itemsize
                content = self._read_range(path, start, size)
                if zlib.crc32(content) != self._checksum:
                    raise self._changed(path, f"differs at bytes {start:,} to {start + size:,}")
                self._blocks = np.frombuffer(content, BLOCK)
            return self._blocks

    def _read(self, blocks: Array, offsets: Array) -> bytes:
        path = storage.join(self._folder, self._stored.copy) if self._stored.copy else self._summary.path
        first = int(blocks["offset"][0])
        content = self._read_range(path, first, int(offsets[-1]))
        view = memoryview(content)
        bounds = offsets.tolist()
        for start, end, checksum in zip(bounds, bounds[1:], blocks["checksum"].tolist()):
            if zlib.crc32(view[start:end]) != checksum:
                raise self._changed(path, f"differs at bytes {first + start:,} to {first + end:,}")
        return content

    def _read_range(self, path: str, start: int, size: int) -> bytes:
        with access.naming_errors(path):
            try:
                return storage.read_range(path, start, start + size)
            except FileNotFoundError:
                raise self._changed(path, "is gone") from None

    def _changed(self, path: str, how: str) -> CorpusError:
        if path == self._summary.path:
            return CorpusError(f"{path} {how} since it was scanned. Put the file back and resume, or start a new run.")
        index = storage.join(self._folder, self._stored.index_file)
        fix = f"Delete {index}, and run `robust-tpu corpus` with --host 0/1 to scan that file again."
        return CorpusError(f"{path}, which holds the scan of {self._summary.path}, {how}. {fix}")


class _Request(NamedTuple):
    wait: Callable[[], Piece]
    ends_first_tokens: bool


class _Reader(Reader):
    def __init__(self, corpus: StreamedCorpus, spans: Array, positions: Array, length: int, limit: int) -> None:
        self._corpus = corpus
        self._spans = spans  # In the epoch's order.
        self._ends = np.cumsum(corpus.catalog.spans["tokens"][spans])
        self._total = int(self._ends[-1])
        self._pool = ReadPool(_REQUESTS)

        row_bytes = limit // len(positions)
        pieces = max(min(_REQUESTS // len(positions), row_bytes // _LARGEST_PIECE_BYTES), _FEWEST_PIECES)
        self._piece_bytes = min(row_bytes // pieces - _SPAN_INDEX_BYTES, _LARGEST_PIECE_BYTES)
        bounds = [self._within_stream(start, length) for start in positions.tolist()]
        self._rows = [_Row(self._requests(start, end), pieces - 1) for start, end in bounds]

    def covering(self, first_row: int, positions: Array, size: int) -> tuple[Blocks, Array]:
        parts: list[Blocks] = []
        firsts = []
        before = 0
        for row, position in zip(self._rows[first_row:], positions.tolist()):
            found = row.take(*self._within_stream(position, size))
            firsts.append(before + min(position, self._total) - found[0][1])
            parts += [blocks for blocks, _ in found]
            before += sum(int(blocks.tokens.sum()) for blocks, _ in found)
        numbers, tokens, contents = zip(*parts)
        joined = Blocks(np.concatenate(numbers), np.concatenate(tokens), list(itertools.chain.from_iterable(contents)))
        return joined, np.array(firsts)

    def everything(self, blocks_at_once: int) -> Iterator[Blocks]:
        for piece in self._rows[0].pieces():
            edges = [*piece.positions[:-1:blocks_at_once].tolist(), int(piece.positions[-1])]
            for start, end in zip(edges, edges[1:]):
                yield piece.between(start, end)[0]

    def close(self) -> None:
        self._pool.close()

    def _within_stream(self, start: int, size: int) -> tuple[int, int]:
        return min(start, self._total - 1), min(start + size, self._total)

    def _requests(self, start: int, end: int) -> Iterator[_Request]:
        """A row's requests in order. Taking one from the iterator begins its transfer."""
        position = start
        first_end = start + _FIRST_TOKENS
        for place in itertools.count(int(self._ends.searchsorted(start, "right"))):
            span_start = int(self._ends[place - 1]) if place else 0
            span = self._corpus.span(int(self._spans[place]), span_start)
            while position < min(span.end, end):
                tokens = max(int(self._piece_bytes / span.bytes_a_token), 1)
                stop = min(position + tokens, span.end, end)
                if position < first_end:
                    stop = min(stop, first_end)
                wait = self._pool.submit(span.files, span.fetch, position, stop, position == start)
                yield _Request(wait, ends_first_tokens=stop >= first_end)
                position = stop
            if position == end:
                return


class _Row:
    """One row's pieces in order, with `ahead` of them on their way."""

    def __init__(self, requests: Iterator[_Request], ahead: int) -> None:
        self._requests = requests
        self._ahead = ahead
        self._coming: collections.deque[_Request] = collections.deque()
        self._piece: Piece | None = None
        for request in itertools.islice(requests, ahead):
            self._coming.append(request)
            if request.ends_first_tokens:
                break

    def take(self, start: int, end: int) -> list[tuple[Blocks, int]]:
        """What `Piece.between` gives for each piece that overlaps these positions."""
        found = []
        while True:
            reached = int(self._piece.positions[-1]) if self._piece else 0
            if self._piece and self._piece.content and reached > start:
                found.append(self._piece.between(start, end))
            if reached >= end:
                return found
            self._advance()

    def pieces(self) -> Iterator[Piece]:
        while self._coming:
            yield self._advance()

    def _advance(self) -> Piece:
        self._piece = self._coming.popleft().wait()
        self._coming.extend(itertools.islice(self._requests, self._ahead - len(self._coming)))
        return self._piece
