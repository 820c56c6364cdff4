"""The batches of some shards as a function of the step, for any host."""

from __future__ import annotations

import contextlib
import hashlib
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator

from ...base.extras import tensorflow
from ...base.output import log
from ...datafiles import tfrecord
from ...errors import CorpusError
from .. import fingerprint
from ..batches import Batches, Share
from ..feed import Feed
from . import advice, parsing
from .parsing import Parse
from .pipeline import Pipeline, as_is
from .schedule import Layout, Order
from .shards import RecordShard

ORDER_VERSION = 1


@dataclass
class RecordBatches(Batches):
    shards: list[RecordShard]
    order: Order
    epochs: int
    padded: bool
    _advised: set[Share] = field(default_factory=set)

    @property
    def records(self) -> int:
        return sum(shard.records for shard in self.shards)

    @property
    def is_shuffled(self) -> bool:
        return self.order.shuffle

    def layout(self, share: Share) -> Layout:
        layout = Layout.of(self.records, len(self.shards), share.global_rows, self.padded, self.order)
        if not layout.steps:
            raise CorpusError(
                f"The data has {layout.records:,} records, fewer than one global batch of {layout.rows:,}. "
                "Use a smaller batch or more data, or evaluate with pad_last_batch=True."
            )
        return layout

    def per_epoch(self, share: Share) -> int:
        return self.layout(share).steps

    def fingerprint(self, share: Share) -> str:
        content = repr([(shard.first, shard.records, shard.checksum) for shard in self.shards])
        digest = hashlib.sha256(content.encode()).hexdigest()[:16]
        return fingerprint.make(
            records=f"{self.records} in {len(self.shards)} shards, digest {digest}",
            order=f"version {ORDER_VERSION}, {self.order}",
            batch=f"{share.global_rows} records, pad_last_batch={self.padded}",
        )

    def pipeline(self, share: Share) -> Pipeline:
        layout = self.layout(share)
        if self.order.shuffle and share not in self._advised:
            self._advised.add(share)
            advice.warn_of_order(self.shards, layout, share)
        return Pipeline(self.shards, layout, self.order, share, self.epochs)

    def dataset(self, feed: Feed, parse: Parse | None, start_step: Any, for_estimator: bool = False) -> Any:
        """It begins at the value that `start_step`, an int or a tensor, has when an iterator is made."""
        tf = tensorflow()
        layout = self.layout(feed.share)
        self._log_tail(layout)
        start = tf.convert_to_tensor(start_step, tf.int64)
        pipeline = self.pipeline(feed.share)
        data = parsing.parsed(feed.split(pipeline.batches(start)), parse, feed.share.batch_size // feed.pulls)
        if self.padded:
            pairs = tf.data.Dataset.zip((data, feed.split(pipeline.weights(start))))
            data = pairs.map(as_is(lambda batch, weights: parsing.weighted(batch, weights, for_estimator)))
        return feed.finish(data, self.steps_left(feed.share, start_step))

    def _log_tail(self, layout: Layout) -> None:
        if layout.dropped and not self.order.shuffle:
            log.warning(
                "Leaving out the last %d of %d records, which do not fill a batch. pad_last_batch=True covers them.",
                layout.dropped,
                layout.records,
            )
        else:
            log.info(
                "An epoch has %d batches, and leaves out %d of %d records", layout.steps, layout.dropped, layout.records
            )


def as_numpy(make_dataset: Callable[[], Any]) -> Iterator[Any]:
    """The dataset is built at once, so that its errors come from the call and not from the loop."""
    tf = tensorflow()
    if tf.executing_eagerly():
        return (tf.nest.map_structure(_to_numpy, batch) for batch in make_dataset())
    with tf.Graph().as_default() as graph:
        iterator = tf.compat.v1.data.make_initializable_iterator(make_dataset())
        return _run(graph, [tf.compat.v1.tables_initializer(), iterator.initializer], iterator.get_next())


def _to_numpy(value: Any) -> Any:
    """A sparse tensor has no NumPy form."""
    return value.numpy() if hasattr(value, "numpy") else value


def _run(graph: Any, initializers: list[Any], batch: Any) -> Iterator[Any]:
    # Not `with session`, which would make the graph the caller's default between the batches.
    with contextlib.closing(tfrecord.cpu_session(graph)) as session:
        for initializer in initializers:
            session.run(initializer)
        with contextlib.suppress(tensorflow().errors.OutOfRangeError):
            while True:
                yield session.run(batch)
