"""Puts a verified dataset in its place. `dataset_info.json` goes last, so a folder that has it has everything."""

from __future__ import annotations

import os
import re
from typing import Callable

from ...base.meter import Count, Meter
from ...base.storage import is_remote
from .. import claims, files, samples
from ..files import Path
from ..verify import INFO

_DEFAULT_CONFIG = ".config/metadata.json"  # Tells stock TFDS the default config when it loads without the code.


def publish(work_folder: Path, name: str, destination: Path, nearby: Path, meter: Meter) -> None:
    """Publish the dataset `name` of a work folder. An interrupted call can be repeated.

    `nearby` is a work folder on the destination's disk or bucket. Files of other names in the destination stay.
    """
    source = work_folder / name
    content = files.tree(source)
    if INFO not in content:
        return
    size = sum(files.sizes([source / file for file in content]))
    present = set(files.names(destination))
    upload = is_remote(destination) and not is_remote(source)
    with meter.count("publish", "bytes", size) as count:
        _publish_default_config(source, name, destination, meter)
        if not present and not is_remote(destination) and not os.path.lexists(destination):
            os.rename(source, destination)
            count.add(size)
            return
        if upload and present.intersection(content):  # Replace nothing until the complete dataset is in the bucket.
            transfer(source, nearby / name, content, count)
            claims.mark_complete(nearby, destination)
            source, count = nearby / name, meter.count("publish", "bytes")
        if INFO in present:
            files.remove_file(destination / INFO)
        if samples.MARKER in present:
            _remove_sample(destination, present, name.partition("/")[0])
        transfer(source, destination, content, count)


def transfer(
    source: Path, target: Path, content: list[str], count: Count, send: Callable[[Path, Path, Count], None] = files.send
) -> None:
    """Send a dataset's files in parallel, and `dataset_info.json` when all others have arrived."""
    files.in_parallel(lambda file: send(source / file, target / file, count), sorted(set(content) - {INFO}))
    send(source / INFO, target / INFO, count)


def _remove_sample(folder: Path, present: set[str], dataset: str) -> None:
    """A sample has fewer shards, and so other file names, than the dataset that replaces it."""
    shards = [name for name in present if re.fullmatch(rf"{re.escape(dataset)}-.*-\d+-of-\d+.*", name)]
    files.in_parallel(lambda name: files.remove_file(folder / name), shards)
    files.remove_file(folder / samples.MARKER)


def _publish_default_config(source: Path, name: str, destination: Path, meter: Meter) -> None:
    if name.count("/") < 2:
        return
    built, target = (folder.parent.parent / _DEFAULT_CONFIG for folder in (source, destination))
    with files.if_present():
        files.send(built, target, meter.count("publish", "bytes"))
