"""Checks whether a Keras or Orbax checkpoint is complete. Sizes are checked, contents are not."""

from __future__ import annotations

import importlib
import json
import re
from typing import Any, Iterator, NamedTuple

from ..base import storage
from .layouts import ORBAX_METADATA
from .listing import Listing

_KERAS_FILE = re.compile(r"\.(keras|h5|hdf5)$")
_HEAD_BYTES = 64  # Enough to tell a Keras file's format, and an HDF5 file's size.

_ZIP_SIGNATURE = b"PK\x03\x04"
_ZIP_END_SIGNATURE = b"PK\x05\x06"
_ZIP_END_FIELD_BYTES = 18  # What must follow that signature.
_ZIP_END_MAX_BYTES = 22 + 2**16  # The end record, with the longest comment.

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_SIZE_OFFSETS = {0: 40, 1: 44, 2: 28, 3: 28}  # By the header's version, where it gives the file's size.

_ORBAX_JSON_FILES = (ORBAX_METADATA, "_METADATA", "_sharding")
_OCDBT_MANIFEST = "manifest.ocdbt"


class Result(NamedTuple):
    is_known_format: bool
    fault: str | None = None  # What is missing. It names the file.


_UNKNOWN = Result(is_known_format=False)
_COMPLETE = Result(is_known_format=True)


def _damaged(fault: str) -> Result:
    return Result(is_known_format=True, fault=fault)


def check(folder: str, name: str, listing: Listing) -> Result:
    """Check the checkpoint `name`, which is a file or a folder."""
    paths = [name] if name in listing else [path for path in listing if path.startswith(f"{name}/")]
    results = [_check_file(folder, path, listing) for path in paths]
    for result in results:
        if result.fault:
            return result
    return Result(is_known_format=any(result.is_known_format for result in results))


def _check_file(folder: str, path: str, listing: Listing) -> Result:
    name = path.rpartition("/")[2]
    if _KERAS_FILE.search(name):
        return _check_keras_file(folder, path, listing[path].size)
    if name in _ORBAX_JSON_FILES:
        return _check_orbax_json(folder, path, listing[path].size)
    if name == _OCDBT_MANIFEST and "/ocdbt.process_" not in path and not storage.is_remote(folder):
        return _check_ocdbt(folder, path[: -len(name)], listing)
    return _UNKNOWN


def _check_keras_file(folder: str, path: str, size: int) -> Result:
    url = storage.join(folder, path)
    head = b""
    if size:
        head = storage.read_range(url, 0, min(size, _HEAD_BYTES))
    if head.startswith(_ZIP_SIGNATURE):
        tail = storage.read_range(url, max(size - _ZIP_END_MAX_BYTES, 0), size)
        if _ZIP_END_SIGNATURE in tail[:-_ZIP_END_FIELD_BYTES]:
            return _COMPLETE
        return _damaged(f"{path} is truncated")
    ends_within_signature = _HDF5_SIGNATURE.startswith(head) or _ZIP_SIGNATURE.startswith(head)
    if not head.startswith(_HDF5_SIGNATURE) and not ends_within_signature:
        return _UNKNOWN
    if len(head) < _HEAD_BYTES:
        return _damaged(f"{path} has only {size} bytes")
    needed = _hdf5_size(head)
    if size < needed:
        return _damaged(f"{path} has {size:,} of its {needed:,} bytes")
    return _COMPLETE


def _hdf5_size(head: bytes) -> int:
    """The size that the file's header gives, or 0 for a header of an unknown version."""
    version = head[len(_HDF5_SIGNATURE)]
    offset = _HDF5_SIZE_OFFSETS.get(version)
    if offset is None:
        return 0
    return int.from_bytes(head[offset : offset + 8], "little")


def _check_orbax_json(folder: str, path: str, size: int) -> Result:
    if size == 0:
        if path.endswith(ORBAX_METADATA):  # Only the other two files count as damaged when empty.
            return _UNKNOWN
        return _damaged(f"{path} is empty")
    try:
        json.loads(storage.read_bytes(storage.join(folder, path)))
    except ValueError:
        return _damaged(f"{path} is truncated")
    return _COMPLETE


def _check_ocdbt(folder: str, prefix: str, listing: Listing) -> Result:
    """OCDBT is the store in which Orbax keeps arrays. Its index gives the file, offset and length of each."""
    try:
        tensorstore = importlib.import_module("tensorstore")
    except ImportError:  # TensorStore comes with Orbax, which may be in another environment.
        return _UNKNOWN
    store = tensorstore.KvStore.open({"driver": "file", "path": storage.join(folder, prefix)}).result()
    try:
        for reference in _ocdbt_references(tensorstore, store):
            _, base_path, relative_path, offset, length = reference.split(":")
            path = prefix + base_path + relative_path
            needed = int(offset) + int(length)
            found = listing[path].size if path in listing else 0
            if path not in listing or found < needed:
                return _damaged(f"{path} has {found:,} of at least {needed:,} bytes")
    except (KeyError, IndexError):  # An unknown layout: leave it to Orbax.
        return _COMPLETE
    except ValueError as error:
        if re.match("DATA_LOSS|OUT_OF_RANGE|NOT_FOUND", str(error)):
            return _damaged(f"the index of the arrays in {prefix} is truncated or missing")
    return _COMPLETE


def _ocdbt_references(tensorstore: Any, store: Any) -> Iterator[str]:
    """Walk the index's tree, and yield the location of each value that is stored outside the tree."""
    manifest = tensorstore.ocdbt.dump(store).result()
    pending_nodes = [manifest["versions"][-1]["root"]["location"]]
    while pending_nodes:
        node = tensorstore.ocdbt.dump(store, pending_nodes.pop()).result()
        for entry in node["entries"]:
            if "location" in entry:
                pending_nodes.append(entry["location"])
            if "indirect_value" in entry:
                yield entry["indirect_value"]
