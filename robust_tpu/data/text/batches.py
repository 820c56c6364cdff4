"""The batches of a corpus as a function of the step, for any host."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, Dict, Iterator, Tuple

import numpy as np

from ...base.arrays import Array
from ...base.output import log
from ...errors import CorpusError
from .. import fingerprint
from ..batches import Batches, Share
from .formats import Encoder, Tokens
from .schedule import Layout, Order
from .stream import BlockStore, Stream

Batch = Dict[str, Any]
Spec = Dict[str, Tuple[str, Tuple[int, ...]]]
_TOKENS_AT_ONCE = 1 << 15  # Small batches are looked up several at a time.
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
    gives_views: bool = False  # See `Encoder.views`.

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
        layout = self.layout(share)
        if layout.dropped and not self.order.shuffle_shards:
            log.warning(
                "Leaving out the last %d of %d tokens, which do not fill a batch. pad_last_batch=True covers them.",
                *(layout.dropped, layout.num_tokens),
            )
        first_epoch, skipped = divmod(start_step, layout.batches)
        for epoch in range(first_epoch, self.epochs):
            log.info(
                "Epoch %d of %d: %d batches, leaving out %d of %d tokens",
                *(epoch + 1, self.epochs, layout.batches, layout.dropped, layout.num_tokens),
            )
            yield from self._epoch(epoch, layout, share, skipped if epoch == first_epoch else 0)

    def _begin(self, epoch: int) -> Stream:
        self.epoch = epoch
        return Stream(self.corpus, self.encoder, self.order._replace(epoch=epoch), self.reversals)

    def _epoch(self, epoch: int, layout: Layout, share: Share, step: int) -> Iterator[Batch]:
        rows, num_steps = share.batch_size, share.num_steps
        lanes = layout.lanes()
        starts, sizes = lanes[:-1][share.rows], np.diff(lanes)[share.rows]
        width = max(_TOKENS_AT_ONCE // (rows * num_steps), 1) * num_steps
        columns = self._begin(epoch).columns(starts + step * num_steps, (layout.batches - step) * num_steps, width)
        for tokens in columns:
            directions = [self._cut(one, num_steps, reverse) for one, reverse in zip(tokens, self.reversals)]
            for parts in zip(*directions):
                if self.padded:
                    for part in parts:
                        _weigh(part, step * num_steps + np.arange(num_steps) >= sizes[:, None])
                yield {key + suffix: array for suffix, part in zip(_SUFFIXES, parts) for key, array in part.items()}
                step += 1

    def _cut(self, tokens: Tokens, num_steps: int, reverse: bool) -> Iterator[Batch]:
        cut = self.encoder.views if self.gives_views else self.encoder.batches
        batches = cut(tokens, num_steps, reverse)
        if not self.segmented:
            return batches
        firsts = self.encoder.openings(tokens, reverse)[:, :-1]
        openings = np.split(firsts, firsts.shape[1] // num_steps, axis=1)
        return ({**batch, **_segments(opens)} for batch, opens in zip(batches, openings))


def _segments(opens: Array) -> Batch:
    """A segment begins at each input that opens a document, and at the start of a row."""
    opens, columns = opens.copy(), np.arange(opens.shape[1], dtype=np.int32)
    opens[:, 0] = True
    positions = columns - np.maximum.accumulate(opens * columns, axis=1)
    return {"segment_ids": np.cumsum(opens, axis=1, dtype=np.int32), "positions": positions}


def _weigh(batch: Batch, padding: Array) -> None:
    batch["weights"] = np.ones(padding.shape, np.float32)
    for array in batch.values():
        if array is not None:
            array[padding] = 0
