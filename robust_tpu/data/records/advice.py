"""Warnings of an order that mixes the records badly, or that makes a host read far more than its share."""

from __future__ import annotations

from typing import Sequence

from ...base.output import log
from ...datafiles import tfrecord
from ..batches import Share
from .schedule import FEWEST_READERS, WIDE, WIDE_LANES, Layout
from .shards import RecordShard

_FEW_RECORDS = 1000  # Reading so many in vain is not worth a warning.
_USE_WIDE = f"For a new run, pass shuffle={WIDE!r}. It changes the order."


def warn_of_order(shards: Sequence[RecordShard], layout: Layout, share: Share) -> None:
    _warn_of_few_readers(shards, layout)
    _warn_of_shared_lanes(layout, share)
    _warn_of_skipping(shards, layout)


def _warn_of_few_readers(shards: Sequence[RecordShard], layout: Layout) -> None:
    readers = layout.lanes * layout.strands
    if readers < FEWEST_READERS and layout.windows > 2:
        log.warning(
            "The %d records are barely shuffled: their %d file(s) are read at only %d place(s) at once. %s",
            layout.records,
            len(shards),
            readers,
            _USE_WIDE,
        )


def _warn_of_shared_lanes(layout: Layout, share: Share) -> None:
    rows_read = len(layout.lanes_of(share.rows)) * layout.lane_rows
    in_vain = (rows_read - share.batch_size) * layout.steps
    if rows_read >= 2 * share.batch_size and in_vain > _FEW_RECORDS:
        fix = _USE_WIDE
        if layout.is_wide:
            fix = f"Use a global batch that is a multiple of {WIDE_LANES}, and at most that many hosts."
        log.warning(
            "Host %d of %d reads %.1f times its share of the records, since other hosts read the same ones. %s",
            share.host_index,
            share.host_count,
            rows_read / share.batch_size,
            fix,
        )


def _warn_of_skipping(shards: Sequence[RecordShard], layout: Layout) -> None:
    """A reader begins at a random record, and must read up to it from the last place that it can seek to."""
    mean_skip = sum(shard.records * _unseekable_run(shard) / 2 for shard in shards) / layout.records
    in_vain = layout.lanes * layout.strands * mean_skip
    if in_vain > max(2 * layout.records, 100 * _FEW_RECORDS):
        log.warning(
            "Each epoch reads about %.0f times the records, since a reader cannot seek in a compressed file, or in any "
            "with TensorFlow 1. Write at least %d files, or uncompressed ones.",
            1 + in_vain / layout.records,
            layout.lanes * layout.strands,
        )


def _unseekable_run(shard: RecordShard) -> float:
    if shard.compression or not tfrecord.can_seek():
        return shard.records
    return shard.records / len(shard.marks)
