"""The bounded look-up of a dataset in TFDS's public bucket, which knows sizes and holds some datasets ready-made."""

from __future__ import annotations

import importlib
import json
from typing import Any, Mapping, NamedTuple

from ..base.blocking import call_with_deadline
from ..base.meter import Count, Meter
from ..errors import StallError
from ..units import format_seconds
from . import files, tfds_internals
from .files import Path
from .options import PrepareOptions
from .stalls import IMPORT_TIMEOUT
from .verify import INFO

_unreachable: set[str] = set()  # A process waits only once for a bucket that does not answer.


class Published(NamedTuple):
    metadata: Mapping[str, bytes] = {}  # By file name.
    copy: Path | None = None  # The folder of a ready-made copy.

    def info(self) -> Any:
        return tfds_internals.parse_info(json.loads(self.metadata.get(INFO, "{}")))


def look_up(builder: Any, options: PrepareOptions, meter: Meter) -> Published:
    """What the bucket knows: nothing, if the look-up is off or fails."""
    root = tfds_internals.public_bucket()
    is_public = type(builder).__module__.startswith("tensorflow_datasets.")
    if options.offline or not options.lookup_timeout or not is_public or root is None or root in _unreachable:
        return Published()
    timeout = options.lookup_timeout
    with meter.count("look-up", "files", extra_seconds=IMPORT_TIMEOUT + timeout) as count:
        importlib.import_module("tensorflow")  # It reads the bucket. Its import must not use up the deadline.
        try:
            return call_with_deadline(lambda: _fetch(root, builder.info.full_name, count), timeout, phase="look-up")
        except Exception as error:
            _unreachable.add(root)
            reason = f"no answer in {format_seconds(timeout)}" if isinstance(error, StallError) else error
            meter.note(f"continuing without {root}: {reason}. lookup_timeout=0 turns this look-up off")
            return Published()


def _fetch(root: str, name: str, count: Count) -> Published:
    folder, copy = files.path(root, "dataset_info", name), files.path(root, "datasets", name)
    metadata = {file: (folder / file).read_bytes() for file in count.each(files.names(folder))}
    return Published(metadata if INFO in metadata else {}, copy if INFO in files.names(copy) else None)
