"""Batches in TFRecord files, for hosts that cannot run Python.

A record is a tf.train.Example that holds some rows of one step, each array as little-endian bytes. The rows are stored
in groups, so that a host reads little more than its own, and the steps in parts, so that resuming skips entire files.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any, Iterable

import numpy as np

from ...base import storage
from ...base.extras import tensorflow
from ...base.failures import transient
from ...base.progress import Reporter
from ...errors import CorpusError
from .. import fingerprint
from ..batches import Share
from .batches import Batch, TokenBatches

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_GROUP_ROWS = 128
_PART_TOKENS = 1 << 21


def write(batches: TokenBatches, share: Share, folder: storage.PathLike, progress: str) -> None:
    """The manifest is written last, so an interrupted export is never read."""
    count = batches.count(share)
    current = batches.fingerprint(share)
    earlier = _manifest(folder)
    if earlier is not None:
        fix = "Export to a new folder, as a job may be reading this one."
        fingerprint.require_same(earlier["fingerprint"], current, source=f"the export in {folder}", fix=fix)
        if earlier["batches"] >= count:
            return
    part_steps = max(_PART_TOKENS // (min(_GROUP_ROWS, share.batch_size) * share.num_steps), 1)
    with Reporter("corpus", style=progress) as reporter:
        source = reporter.meter.count("exporting", "batches", count).each(batches.read(share, 0))
        for part in range(-(-count // part_steps)):
            _write_part(itertools.islice(source, part_steps), share.batch_size, folder, part)
    manifest = {"version": FORMAT_VERSION, "fingerprint": current, "batches": count}
    manifest.update(group_rows=_GROUP_ROWS, part_steps=part_steps)
    storage.write_bytes(storage.join(folder, MANIFEST), json.dumps(manifest, indent=2).encode())


def read(batches: TokenBatches, share: Share, folder: storage.PathLike, start_step: Any) -> Any:
    """A dataset of this host's rows that uses no Python. `start_step` is a tensor."""
    tf = tensorflow()
    count = batches.count(share)
    manifest = _manifest(folder)
    fix = "Call export_tfrecords with this dataset and the global batch size."
    if manifest is not None:
        current = batches.fingerprint(share)
        fingerprint.require_same(manifest["fingerprint"], current, source=f"the export in {folder}", fix=fix)
    if manifest is None or manifest["batches"] < count:
        raise CorpusError(f"{folder} holds no finished export of {count:,} batches. {fix}")
    group_rows = manifest["group_rows"]
    part_steps = manifest["part_steps"]
    groups = range(share.rows.start // group_rows, -(-share.rows.stop // group_rows))
    first_row = share.rows.start - groups[0] * group_rows
    spec = batches.spec(share)

    def records(group: int) -> Any:
        paths = [_path(folder, group, part) for part in range(-(-count // part_steps))]
        rest = tf.data.Dataset.from_tensor_slices(paths).skip(start_step // part_steps)
        return tf.data.TFRecordDataset(rest, "GZIP").skip(start_step % part_steps)

    def parse(*examples: Any) -> Batch:
        features = tf.io.parse_example(tf.stack(examples), {key: tf.io.FixedLenFeature([], tf.string) for key in spec})
        batch = {}
        for key, (dtype, shape) in spec.items():
            values = tf.io.decode_raw(tf.strings.reduce_join(features[key]), tf.as_dtype(_stored(key, dtype)))
            mine = tf.reshape(values, [-1, *shape[1:]])[first_row : first_row + share.batch_size]
            batch[key] = tf.reshape(tf.cast(mine, dtype), shape)
        return batch

    steps = tf.data.Dataset.zip(tuple(records(group) for group in groups))
    return steps.take(tf.maximum(count - start_step, 0)).map(parse)


def _write_part(part_batches: Iterable[Batch], rows: int, folder: storage.PathLike, part: int) -> None:
    tf = tensorflow()
    options = tf.io.TFRecordOptions("GZIP", compression_level=1)
    with tempfile.TemporaryDirectory() as scratch:
        paths = [os.path.join(scratch, str(first)) for first in range(0, rows, _GROUP_ROWS)]
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(tf.io.TFRecordWriter(path, options)) for path in paths]
            for batch in part_batches:
                for group, writer in enumerate(writers):
                    writer.write(_example(batch, slice(group * _GROUP_ROWS, (group + 1) * _GROUP_ROWS)))
        for group, path in enumerate(paths):
            storage.write_bytes(_path(folder, group, part), Path(path).read_bytes())


def _example(batch: Batch, rows: slice) -> bytes:
    example = tensorflow().train.Example()
    for key, array in batch.items():
        if array is not None:
            stored = np.dtype(_stored(key, array.dtype.name)).newbyteorder("<")
            example.features.feature[key].bytes_list.value.append(array[rows].astype(stored).tobytes())
    return example.SerializeToString(deterministic=True)


def _stored(key: str, dtype: str) -> str:
    return "int16" if key.startswith("tokens_characters") else dtype


def _path(folder: storage.PathLike, group: int, part: int) -> str:
    return storage.join(storage.absolute(folder), f"rows-{group:04}-part-{part:06}.tfrecord.gz")


def _manifest(folder: storage.PathLike) -> dict[str, Any] | None:
    path = storage.join(folder, MANIFEST)
    try:
        manifest = json.loads(storage.read_bytes(path))
        version = manifest["version"]
    except FileNotFoundError:
        return None
    except OSError as error:
        unread = CorpusError(f"{path}: cannot be read ({error}). Name a folder that you have access to.")
        raise transient(unread, because=error) from error
    except (ValueError, TypeError, KeyError):
        raise CorpusError(f"{path} was not written by export_tfrecords. Use another folder.") from None
    if version != FORMAT_VERSION:
        raise CorpusError(f"{path} has format version {version}, which is too new. Upgrade robust_tpu.")
    return manifest
