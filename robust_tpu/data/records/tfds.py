"""The shards of a prepared TFDS split."""

from __future__ import annotations

import os
import posixpath
from typing import Any

from ...base import arguments, storage
from ...base.extras import require
from ...datafiles.access import File
from ...datafiles.tfrecord import FRAME_BYTES, TFRECORD, tfds_format
from ...errors import CorpusError
from .. import audit, indexing
from . import shards
from .shards import RecordShard


def builder_of(dataset: Any, data_dir: storage.PathLike | None) -> Any:
    """The builder, if its data is prepared. TFDS's public bucket is not asked."""
    tfds = require("tensorflow_datasets", extra="tfds", feature="from_tfds")
    if not isinstance(dataset, tfds.core.DatasetBuilder):
        if not hasattr(tfds, "builder_from_directory"):
            arguments.refuse("dataset", dataset, "this TFDS is too old for a name", "Pass tfds.builder(name).")
        from ...prepare import target
        from ...prepare.options import PrepareOptions

        found, _ = target.resolve(dataset, PrepareOptions(data_dir=data_dir))
        _require_prepared(found.folder)
        dataset = target.load(dataset, found)
    elif data_dir is not None:
        arguments.refuse("data_dir", data_dir, "a builder has its own", "Leave it out, or pass the dataset's name.")
    _require_prepared(dataset.data_dir)
    file_format = tfds_format(dataset)
    if file_format != TFRECORD:
        fix = "Prepare it again in another data_dir, with file_format='tfrecord'."
        arguments.refuse("dataset", dataset.info.full_name, f"is stored as {file_format}", fix)
    return dataset


def split_parts(builder: Any, split: Any) -> list[RecordShard]:
    """The split's records, as TFDS recorded them."""
    try:
        wanted = builder.info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        fix = f"The splits are {', '.join(map(str, builder.info.splits))}."
        arguments.refuse("split", split, str(error).strip("'\"").splitlines()[0], fix)
    return [_part(builder, instruction) for instruction in wanted]


def verified(
    builder: Any, parts: list[RecordShard], scan: bool, skip_bad_shards: bool, progress: str
) -> list[RecordShard]:
    """The files are scanned only on request, or if their sizes do not add up to what TFDS recorded."""
    paths = {part.path for part in parts}
    counts: dict[str, int] = {}
    sizes: dict[str, int] = {}
    suspect: list[File] = []
    for info in builder.info.splits.values():
        if not info.num_examples:
            continue
        all_parts = [_part(builder, instruction) for instruction in info.file_instructions]
        if paths.isdisjoint(part.path for part in all_parts):
            continue
        found = shards.describe([part.path for part in all_parts])
        counts.update((part.path, part.records) for part in all_parts)
        sizes.update((file.path, file.size) for file in found)
        if scan or not _sizes_add_up(found, info):
            suspect += found
    scanned = shards.scan([file for file in suspect if file.path in paths], None, progress)
    audit.warn(scanned.doubts)
    faults = _faults(scanned, counts)
    good = [part._replace(checksum=sizes[part.path]) for part in parts if part.path not in faults]
    indexing.require_good(list(faults.values()), bool(good), skip_bad_shards)
    return _with_marks(good, scanned.shards)


def _require_prepared(folder: Any) -> None:
    if storage.read_if_there(storage.join(folder, "dataset_info.json")) is None:
        raise CorpusError(f"{folder} holds no prepared dataset. Run prepare_tfds or `robust-tpu prepare` first.")


def _part(builder: Any, instruction: Any) -> RecordShard:
    path = posixpath.join(os.fspath(builder.data_dir), posixpath.basename(os.fspath(instruction.filename)))
    records = instruction.take if instruction.take >= 0 else instruction.num_examples  # The latter in TFDS 3.
    return RecordShard(storage.absolute(path), int(records), checksum=0, first=int(instruction.skip))


def _sizes_add_up(found: list[File], info: Any) -> bool:
    """Some writers of TFDS count the frames around the records, and some do not."""
    size = sum(file.size for file in found)
    return info.num_bytes in (size, size - FRAME_BYTES * info.num_examples)


def _with_marks(parts: list[RecordShard], scanned: list[RecordShard]) -> list[RecordShard]:
    marks = {one.path: {"stride": one.stride, "marks": one.marks} for one in scanned}
    return [part._replace(**marks.get(part.path, {})) for part in parts]  # type: ignore[arg-type]


def _faults(scanned: shards.Scanned, counts: dict[str, int]) -> dict[str, str]:
    """By path, what is wrong with the files that are bad."""
    faults = {str(fault.problem.value): str(fault) for fault in scanned.faults}
    for one in scanned.shards:
        if one.records != counts[one.path]:
            rule = f"it has {one.records:,} records, and TFDS recorded {counts[one.path]:,}"
            faults[one.path] = f"{one.path}: {rule}. Prepare the dataset again."
    return faults
