"""The batches of a corpus as a function of the step, for any host."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, Dict, Iterator, Sequence, Tuple

import numpy as np

from ...base.arrays import Array
from ...base.output import log
from ...errors import CorpusError
from .. import fingerprint
from ..batches import Batches, Share
from .epoch import BlockStore, Stream
from .formats import Encoder, Tokens
from .schedule import Layout, Order

Batch = Dict[str, Any]
Spec = Dict[str, Tuple[str, Tuple[int, ...]]]
_TOKENS_AT_ONCE = 1 << 15
_SUFFIXES = ("", "_reverse")


class TokenBatches(Batches):
    """Rows of tokens that Python makes: of one corpus, or of a mixture."""

    @abc.abstractmethod
    def spec(self, share: Share) -> Spec:
        """The dtype and shape of each array of a batch."""

    @abc.abstractmethod
    def read(self, share: Share, start_step: int) -> Iterator[Batch]: ...


@dataclass
class TextBatches(TokenBatches):
    corpus: BlockStore
    encoder: Encoder
    order: Order  # Of the first epoch.
    reversals: tuple[bool, ...]
    epochs: int
    padded: bool
    segmented: bool
    epoch: int = 0  # The one that was begun last.

    @property
    def is_shuffled(self) -> bool:
        return self.order.shuffle_shards

    def layout(self, share: Share) -> Layout:
        self.corpus.check_rows(share.batch_size)
        layout = Layout(self.corpus.inventory.num_tokens, share.global_rows, share.num_steps, self.padded)
        if not layout.batches:
            raise CorpusError(
                f"The corpus has {layout.num_tokens:,} tokens, fewer than one batch of {layout.rows} rows x "
                f"{layout.num_steps} steps. Use a smaller batch or more text, or evaluate with pad_last_batch=True."
            )
        return layout

    def per_epoch(self, share: Share) -> int:
        return self.layout(share).batches

    def spec(self, share: Share) -> Spec:
        shape = (share.batch_size, share.num_steps)
        one = {"token_ids": ("int32", shape), "next_token_id": ("int32", shape)}
        spec: Spec = dict(one)
        if self.encoder.max_word_length:
            spec["tokens_characters"] = ("int32", (*shape, self.encoder.max_word_length))
        if self.segmented:
            spec.update(segment_ids=("int32", shape), positions=("int32", shape))
        if self.padded:
            spec["weights"] = ("float32", shape)
        return {key + suffix: kind for suffix in _SUFFIXES[: len(self.reversals)] for key, kind in spec.items()}

    def fingerprint(self, share: Share) -> str:
        inventory = self.corpus.inventory
        return fingerprint.make(
            fingerprint.make(segments=True) if self.segmented else "{}",
            corpus=f"{inventory.num_tokens} tokens, digest {inventory.digest}",
            vocabulary=self.encoder.describe(),
            order=self.corpus.describe(self.order),
            directions=" and ".join("reverse" if reverse else "forward" for reverse in self.reversals),
            batch=f"{share.global_rows} rows x {share.num_steps} steps, pad_last_batch={self.padded}",
        )

    def sentences(self) -> Iterator[tuple[Array, Array | None]]:
        for epoch in range(self.epochs):
            for piece in self._begin(epoch).pieces():
                yield from self.encoder.sentences(piece, self.reversals[0])

    def read(self, share: Share, start_step: int) -> Iterator[Batch]:
        for epoch, step in self._epochs(share, start_step):
            yield from self._epoch(epoch, share, step)

    def stacks(self, share: Share, start_step: int) -> Iterator[Batch]:
        """The unpadded batches, several at a time along a new first axis, for a caller that copies them."""
        for epoch, step in self._epochs(share, start_step):
            for columns in self._columns(epoch, share, step):
                directions = zip(columns, self.reversals)
                yield _join([self._stack(tokens, share.num_steps, reverse) for tokens, reverse in directions])

    def _epochs(self, share: Share, start_step: int) -> Iterator[tuple[int, int]]:
        """Each epoch that is left, with the step within it to begin at. Logs what the epochs leave out."""
        layout = self.layout(share)
        if layout.dropped and not self.order.shuffle_shards:
            log.warning(
                "Leaving out the last %d of %d tokens, which do not fill a batch. pad_last_batch=True covers them.",
                layout.dropped,
                layout.num_tokens,
            )
        first_epoch, step = divmod(start_step, layout.batches)
        for epoch in range(first_epoch, self.epochs):
            log.info(
                "Epoch %d of %d: %d batches, leaving out %d of %d tokens",
                epoch + 1,
                self.epochs,
                layout.batches,
                layout.dropped,
                layout.num_tokens,
            )
            yield epoch, step
            step = 0

    def _begin(self, epoch: int) -> Stream:
        self.epoch = epoch
        return Stream(self.corpus, self.encoder, self.order._replace(epoch=epoch), self.reversals)

    def _columns(self, epoch: int, share: Share, step: int) -> Iterator[list[Tokens]]:
        """This host's tokens from `step` on, for one or more batches at a time, in each direction."""
        layout = self.layout(share)
        positions = layout.lanes()[:-1][share.rows] + step * share.num_steps
        length = (layout.batches - step) * share.num_steps
        return self._begin(epoch).columns(positions, length, batches_at_once(share) * share.num_steps)

    def _epoch(self, epoch: int, share: Share, step: int) -> Iterator[Batch]:
        num_steps = share.num_steps
        lane_sizes = np.diff(self.layout(share).lanes())[share.rows]
        for columns in self._columns(epoch, share, step):
            directions = [self._cut(tokens, num_steps, reverse) for tokens, reverse in zip(columns, self.reversals)]
            for parts in zip(*directions):
                if self.padded:
                    padding = step * num_steps + np.arange(num_steps) >= lane_sizes[:, None]
                    for part in parts:
                        _weigh(part, padding)
                yield _join(parts)
                step += 1

    def _cut(self, tokens: Tokens, num_steps: int, reverse: bool) -> Iterator[Batch]:
        batches = self.encoder.batches(tokens, num_steps, reverse)
        if not self.segmented:
            return batches
        openings = self._openings(tokens, num_steps, reverse)
        return ({**batch, **_segments(opens)} for batch, opens in zip(batches, openings))

    def _stack(self, tokens: Tokens, num_steps: int, reverse: bool) -> Batch:
        stack = self.encoder.wide_batch(tokens, reverse)
        for key, array in stack.items():
            if array is not None:
                stack[key] = _by_batch(array, num_steps)
        if self.segmented:
            stack.update(_segments(self._openings(tokens, num_steps, reverse)))
        return stack

    def _openings(self, tokens: Tokens, num_steps: int, reverse: bool) -> Array:
        """By batch, row and position, whether the input opens a document."""
        return _by_batch(self.encoder.openings(tokens, reverse)[:, :-1], num_steps)


def batches_at_once(share: Share) -> int:
    """Small batches are made several at a time, which spreads NumPy's cost per call."""
    return max(_TOKENS_AT_ONCE // (share.batch_size * share.num_steps), 1)


def _by_batch(rows: Array, num_steps: int) -> Array:
    """A view of long rows as a stack of batches."""
    return rows.reshape(len(rows), -1, num_steps, *rows.shape[2:]).swapaxes(0, 1)


def _join(directions: Sequence[Batch]) -> Batch:
    """One batch from the forward one and, if there is one, the reverse one."""
    batch = {}
    for suffix, direction in zip(_SUFFIXES, directions):
        for key, array in direction.items():
            batch[key + suffix] = array
    return batch


def _segments(opens: Array) -> Batch:
    """A segment begins at each input that opens a document, and at the start of a row."""
    opens = opens.copy()
    opens[..., 0] = True
    columns = np.arange(opens.shape[-1], dtype=np.int32)
    positions = columns - np.maximum.accumulate(opens * columns, axis=-1)
    return {"segment_ids": np.cumsum(opens, axis=-1, dtype=np.int32), "positions": positions}


def _weigh(batch: Batch, padding: Array) -> None:
    batch["weights"] = np.ones(padding.shape, np.float32)
    for array in batch.values():
        if array is not None:
            array[padding] = 0
