"""Whether a dataset's folder is ready, missing, damaged, or only a sample."""

from __future__ import annotations

import importlib
import json
import os
from typing import Any, Callable, NamedTuple

from ..base.meter import Count, Meter
from ..base.storage import is_remote
from ..datafiles import tfrecord
from . import tfds_internals, tfds_paths
from .stalls import IMPORT_TIMEOUT
from .tfds_paths import Path

INFO_FILE = "dataset_info.json"
# Marks a dataset that `max_examples_per_split` truncated, which TFDS itself cannot tell from a complete dataset.
SAMPLE_MARKER = "robust_tpu_sample.json"
_FEATURES_FILE = "features.json"
_JSON_FILES = {INFO_FILE, _FEATURES_FILE, "metadata.json"}
_MOST_CHANGED_BYTES = 2**28  # More changed shards than this are not read: a copy of the folder changes them all.


class Condition(NamedTuple):
    """What `inspect` found."""

    state: str  # "ready", "missing", "damaged" or "sample"
    reason: str = ""
    file_format: str | None = None  # Known only if the dataset is ready.

    @property
    def ready(self) -> bool:
        return self.state == "ready"

    def describe(self) -> str:
        if self.reason:
            return f"{self.state} ({self.reason})"
        return self.state


class _Shard(NamedTuple):
    path: Path
    examples: int  # According to the metadata.
    size: int


class _Damage(Exception):
    """What is wrong with a dataset's files."""


def inspect(folder: Path, meter: Meter, verify: str = "sizes", max_examples: int | None = None) -> Condition:
    """Check the metadata and every shard. A failure to reach the folder is raised: it is not corruption.

    A sample is ready only for a caller that asks for at most as many examples.
    """
    with meter.default_phase("verify", "files"):
        tfds_internals.forget_listings(folder)
        present = set(tfds_paths.list_names(folder))
    if not present:
        return Condition("missing")

    with meter.count("verify", "files") as count:
        try:
            info = _read_metadata(folder, present, count)
            for split in tfds_internals.splits(info, folder):
                shards = _find_shards(split, present, count)
                if verify != "records":
                    shards = _suspect_shards(shards, split.num_bytes, folder)
                for shard in shards:
                    _check_records(shard, tfds_internals.stored_format(info), meter)
        except _Damage as damage:
            return Condition("damaged", str(damage))

    if SAMPLE_MARKER in present:
        limit = tfds_paths.read_stamp(folder / SAMPLE_MARKER).get("max_examples_per_split", 0)
        if max_examples is None or max_examples > limit:
            return Condition("sample", f"it was built with max_examples_per_split={limit}")
    return Condition("ready", file_format=tfds_internals.stored_format(info))


def mark_if_sample(folder: Path, splits: Any, max_examples: int | None) -> None:
    """Mark a new dataset as a sample if any of its splits has reached `max_examples`."""
    if max_examples is None:
        return
    if any(split.num_examples >= max_examples for split in splits.values()):
        tfds_paths.write_stamp(folder / SAMPLE_MARKER, max_examples_per_split=max_examples)


def _read_metadata(folder: Path, present: set[str], count: Count) -> Any:
    """The dataset's DatasetInfo proto."""
    if INFO_FILE not in present:
        raise _Damage(f"{INFO_FILE} is missing")
    documents = {}
    for name in sorted(present & _JSON_FILES):
        content = (folder / name).read_bytes()
        try:
            documents[name] = json.loads(content)
        except ValueError:
            raise _Damage(f"{name} is not JSON") from None
        count.add()
    info = tfds_internals.parse_info(documents[INFO_FILE])
    if info is None or not info.name or not info.splits:
        raise _Damage(f"{INFO_FILE} lists no splits")
    # A TFDS too old to record the format wrote no features either.
    if info.file_format and _FEATURES_FILE not in present:
        raise _Damage(f"{_FEATURES_FILE} is missing")
    return info


def _find_shards(split: Any, present: set[str], count: Count) -> list[_Shard]:
    """The shards of a split, none of which may be missing or wrongly empty."""
    if not split.shard_lengths:
        return []
    paths = [tfds_paths.path(path) for path in split.filepaths]
    missing = [path.name for path in paths if path.name not in present]
    if missing:
        raise _Damage(f"{len(missing)} of {len(paths)} shards of '{split.name}' are missing, first {missing[0]}")

    def measure(index: int) -> _Shard:
        path = paths[index]
        shard = _Shard(path, examples=split.shard_lengths[index], size=path.stat().length)
        if shard.examples and not shard.size:
            raise _Damage(f"{path.name} is empty")
        count.add()
        return shard

    return tfds_paths.in_parallel(measure, range(len(paths)))


def _suspect_shards(shards: list[_Shard], recorded_bytes: int, folder: Path) -> list[_Shard]:
    """The shards that are worth reading.

    If the split's size is wrong, that is all of them, the likeliest to be truncated first. Otherwise it is the local
    shards that have changed since the dataset was finished.
    """
    size = sum(shard.size for shard in shards)
    size_without_frames = size - tfrecord.FRAME_BYTES * sum(shard.examples for shard in shards)
    if recorded_bytes and recorded_bytes not in (size, size_without_frames):
        return sorted(shards, key=lambda shard: shard.size / max(shard.examples, 1))
    if is_remote(folder):
        return []
    finished_at = os.stat(folder / INFO_FILE).st_mtime_ns
    changed = [shard for shard in shards if os.stat(shard.path).st_mtime_ns > finished_at]
    if sum(shard.size for shard in changed) > _MOST_CHANGED_BYTES:
        return []
    return changed


def _check_records(shard: _Shard, file_format: str, meter: Meter) -> None:
    meter.extend_deadline(IMPORT_TIMEOUT)  # The reader may have to be imported.
    found = _count_records(shard.path, file_format, meter.touch)
    if found is not None and found != shard.examples:
        raise _Damage(f"{shard.path.name} holds {found:,} examples, not {shard.examples:,}")


def _count_records(shard: Path, file_format: str, advance: Callable[[], None]) -> int | None:
    """The number of records in a shard, or None for a format that we cannot read."""
    if file_format == tfrecord.TFRECORD:
        scan = tfrecord.scan(os.fspath(shard), "", lambda _: advance())
        if scan.damage:
            raise _Damage(f"{shard.name} is truncated or corrupt ({scan.damage})")
        return scan.records
    try:
        if file_format == "array_record" and not is_remote(shard):
            array_record = importlib.import_module("array_record.python.array_record_module")
            return array_record.ArrayRecordReader(os.fspath(shard)).num_records()
        if file_format == "parquet":
            with shard.open("rb") as file:
                return importlib.import_module("pyarrow.parquet").read_metadata(file).num_rows
    except (RuntimeError, ValueError) as error:
        raise _Damage(f"{shard.name} is truncated or corrupt ({error})") from None
    finally:
        advance()
    return None
