"""Puts a verified dataset in its place. `dataset_info.json` goes last, so a folder that has it has everything."""

from __future__ import annotations

import os
import re
from typing import Callable

from ...base.meter import Count, Meter
from ...base.storage import is_remote
from .. import claims, tfds_paths
from ..tfds_paths import Path
from ..verify import INFO_FILE, SAMPLE_MARKER

_DEFAULT_CONFIG_FILE = ".config/metadata.json"  # Tells stock TFDS the default config when it loads without the code.


def publish(work_folder: Path, name: str, destination: Path, staging_folder: Path, meter: Meter) -> None:
    """Publish the dataset `name` of a work folder. An interrupted call can be repeated.

    `staging_folder` is a work folder on the destination's disk or bucket. Files of other names in the destination stay.
    """
    source = work_folder / name
    new_files = tfds_paths.list_files_below(source)
    if INFO_FILE not in new_files:  # An earlier call has moved everything.
        return
    size = tfds_paths.total_size(source, new_files)
    old_files = set(tfds_paths.list_names(destination))

    with meter.count("publish", "bytes", size) as count:
        _publish_default_config(source, name, destination, meter)
        if not old_files and not is_remote(destination) and not os.path.lexists(destination):
            os.rename(source, destination)
            count.add(size)
            return

        is_upload = is_remote(destination) and not is_remote(source)
        if is_upload and old_files.intersection(new_files):
            # Replace nothing until the complete dataset is in the bucket.
            send_dataset(source, staging_folder / name, new_files, count)
            claims.mark_complete(staging_folder, destination)
            source = staging_folder / name
            count = meter.count("publish", "bytes")  # Not shown: the upload has counted these bytes.

        if INFO_FILE in old_files:
            tfds_paths.remove_file(destination / INFO_FILE)
        if SAMPLE_MARKER in old_files:
            _remove_sample(destination, old_files, dataset=name.partition("/")[0])
        send_dataset(source, destination, new_files, count)


def send_dataset(
    source: Path,
    target: Path,
    names: list[str],
    count: Count,
    send_file: Callable[[Path, Path, Count], None] = tfds_paths.move_or_copy,
) -> None:
    """Send a dataset's files in parallel, and `dataset_info.json` when all others have arrived."""

    def send(name: str) -> None:
        send_file(source / name, target / name, count)

    tfds_paths.in_parallel(send, sorted(set(names) - {INFO_FILE}))
    send(INFO_FILE)


def _remove_sample(folder: Path, names: set[str], dataset: str) -> None:
    """A sample has fewer shards, and so other file names, than the dataset that replaces it."""
    shard_pattern = rf"{re.escape(dataset)}-.*-\d+-of-\d+.*"
    shards = [folder / name for name in names if re.fullmatch(shard_pattern, name)]
    tfds_paths.in_parallel(tfds_paths.remove_file, shards)
    tfds_paths.remove_file(folder / SAMPLE_MARKER)


def _publish_default_config(source: Path, name: str, destination: Path, meter: Meter) -> None:
    has_config = name.count("/") >= 2  # As in "glue/cola/2.0.0".
    if not has_config:
        return
    built = source.parent.parent / _DEFAULT_CONFIG_FILE
    target = destination.parent.parent / _DEFAULT_CONFIG_FILE
    with tfds_paths.ignore_missing():
        tfds_paths.move_or_copy(built, target, meter.count("publish", "bytes"))
