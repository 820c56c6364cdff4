"""Whether a dataset's folder is complete."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from ..base.meter import Count, Meter
from ..base.storage import is_remote
from ..datafiles.tfrecord import FRAME_BYTES, TFRECORD
from . import files, samples, tfds_internals
from .files import Path
from .stalls import IMPORT_TIMEOUT
from .tfds_internals import Damage

INFO = "dataset_info.json"
_FEATURES = "features.json"
_SUSPECT_BYTES = 2**28


class Condition(NamedTuple):
    state: str  # "ready", "missing", "damaged" or "sample"
    reason: str = ""
    file_format: str | None = None  # Known only if it is ready.

    @property
    def ready(self) -> bool:
        return self.state == "ready"


class _Shard(NamedTuple):
    path: Path
    examples: int
    size: int


def inspect(folder: Path, meter: Meter, verify: str = "sizes", max_examples: int | None = None) -> Condition:
    """Check the metadata and every shard. A failure to reach the folder is raised: it is not corruption.

    A sample is ready only for a caller that asks for at most as many examples.
    """
    with meter.default_phase("verify", "files"):
        tfds_internals.forget_listings(folder)
        present = set(files.names(folder))
    if not present:
        return Condition("missing")
    with meter.count("verify", "files") as count:
        try:
            info = _read_metadata(folder, present, count)
            for split in tfds_internals.splits(info, folder):
                shards = _find_shards(split, present, count)
                for shard in shards if verify == "records" else _suspect_shards(shards, split.num_bytes, folder):
                    _read_records(shard, info.file_format or TFRECORD, meter)
        except Damage as damage:
            return Condition("damaged", str(damage))
    if samples.MARKER in present:
        limit = samples.limit_of(folder)
        if max_examples is None or max_examples > limit:
            return Condition("sample", f"it was built with max_examples_per_split={limit}")
    return Condition("ready", file_format=info.file_format or TFRECORD)


def _read_metadata(folder: Path, present: set[str], count: Count) -> Any:
    if INFO not in present:
        raise Damage(f"{INFO} is missing")
    documents = {}
    for name in sorted(present & {INFO, _FEATURES, "metadata.json"}):
        content = (folder / name).read_bytes()
        try:
            documents[name] = json.loads(content)
        except ValueError:
            raise Damage(f"{name} is not JSON") from None
        count.add()
    info = tfds_internals.parse_info(documents[INFO])
    if info is None or not info.name or not info.splits:
        raise Damage(f"{INFO} lists no splits")
    if info.file_format and _FEATURES not in present:  # A TFDS too old to record the format wrote no features either.
        raise Damage(f"{_FEATURES} is missing")
    return info


def _find_shards(split: Any, present: set[str], count: Count) -> list[_Shard]:
    paths = [files.path(path) for path in split.filepaths] if split.shard_lengths else []
    missing = [path.name for path in paths if path.name not in present]
    if missing:
        raise Damage(f"{len(missing)} of {len(paths)} shards of '{split.name}' are missing, first {missing[0]}")

    def measure(number: int) -> _Shard:
        shard = _Shard(paths[number], split.shard_lengths[number], paths[number].stat().length)
        if shard.examples and not shard.size:
            raise Damage(f"{shard.path.name} is empty")
        count.add()
        return shard

    return files.in_parallel(measure, range(len(paths)))


def _suspect_shards(shards: list[_Shard], recorded_bytes: int, folder: Path) -> list[_Shard]:
    """The shards whose sizes look wrong, the likeliest to be truncated first."""
    size, frames = sum(shard.size for shard in shards), FRAME_BYTES * sum(shard.examples for shard in shards)
    if recorded_bytes and recorded_bytes not in (size, size - frames):
        return sorted(shards, key=lambda shard: shard.size / max(shard.examples, 1))
    if is_remote(folder):
        return []
    finished = os.stat(folder / INFO).st_mtime_ns
    changed = [shard for shard in shards if os.stat(shard.path).st_mtime_ns > finished]
    return changed if sum(shard.size for shard in changed) <= _SUSPECT_BYTES else []  # A copy changes them all.


def _read_records(shard: _Shard, file_format: str, meter: Meter) -> None:
    meter.extend_deadline(IMPORT_TIMEOUT)  # The reader may have to be imported.
    found = tfds_internals.count_records(shard.path, file_format, meter.touch)
    if found not in (None, shard.examples):
        raise Damage(f"{shard.path.name} holds {found:,} examples, not {shard.examples:,}")
