"""Checks whether a Keras or Orbax checkpoint is complete. Sizes are checked, contents are not."""

from __future__ import annotations

import contextlib
import importlib
import json
import re
from typing import Any, Iterator

from ..base import storage
from .layouts import ORBAX_METADATA
from .listing import Listing

_ZIP, _ZIP_END, _HDF5 = b"PK\x03\x04", b"PK\x05\x06", b"\x89HDF\r\n\x1a\n"
_ZIP_END_BYTES = 22 + 2**16  # The last record, with the longest comment.
_HDF5_SIZE_AT = {0: 40, 1: 44, 2: 28, 3: 28}  # Where each version of the header gives the file's size.
_KERAS_FILE = re.compile(r"\.(keras|h5|hdf5)$")
_ORBAX_JSON = (ORBAX_METADATA, "_METADATA", "_sharding")


def check(folder: str, name: str, listing: Listing) -> tuple[bool, str | None]:
    """Whether the file or folder `name` is in a format that we know, and what is missing from it."""
    files = [name] if name in listing else [path for path in listing if path.startswith(f"{name}/")]
    verdicts = [verdict for path in files for verdict in _verdicts(folder, path, listing)]
    return bool(verdicts), next(filter(None, verdicts), None)


def _verdicts(folder: str, path: str, listing: Listing) -> Iterator[str | None]:
    """One for each check that applies to the file: None if it passes."""
    url, name, size = storage.join(folder, path), path.rpartition("/")[2], listing[path].size
    if _KERAS_FILE.search(name):
        head = storage.read_range(url, 0, min(size, 64)) if size else b""
        if head.startswith(_ZIP):
            complete = _ZIP_END in storage.read_range(url, max(size - _ZIP_END_BYTES, 0), size)[:-18]
            yield None if complete else f"{path} is truncated"
        elif head.startswith(_HDF5) or _HDF5.startswith(head) or _ZIP.startswith(head):
            yield _hdf5_fault(path, head, size)
    elif name in _ORBAX_JSON and size:
        try:
            json.loads(storage.read_bytes(url))
            yield None
        except ValueError:
            yield f"{path} is truncated"
    elif name in _ORBAX_JSON[1:]:
        yield f"{path} is empty"
    elif name == "manifest.ocdbt" and "/ocdbt.process_" not in path and not storage.is_remote(folder):
        with contextlib.suppress(ImportError):  # TensorStore comes with Orbax, which may be in another environment.
            yield _ocdbt_fault(importlib.import_module("tensorstore"), folder, path[: -len(name)], listing)


def _hdf5_fault(path: str, head: bytes, size: int) -> str | None:
    if len(head) < 64:
        return f"{path} has only {size} bytes"
    at = _HDF5_SIZE_AT.get(head[8])
    needed = int.from_bytes(head[at : at + 8], "little") if at else 0
    return f"{path} has {size:,} of its {needed:,} bytes" if size < needed else None


def _ocdbt_fault(tensorstore: Any, folder: str, prefix: str, listing: Listing) -> str | None:
    """Walk the index of Orbax's arrays, which gives the file, offset and length of each."""
    store = tensorstore.KvStore.open({"driver": "file", "path": storage.join(folder, prefix)}).result()
    try:
        nodes = [(tensorstore.ocdbt.dump(store).result()["versions"][-1]["root"]["location"])]
        while nodes:
            for entry in tensorstore.ocdbt.dump(store, nodes.pop()).result()["entries"]:
                nodes += [entry["location"]] if "location" in entry else []
                if "indirect_value" in entry:
                    _, base, file, offset, length = entry["indirect_value"].split(":")
                    found, needed = listing.get(prefix + base + file), int(offset) + int(length)
                    if found is None or found.size < needed:
                        return f"{prefix}{base}{file} has {found.size if found else 0:,} of at least {needed:,} bytes"
    except (KeyError, IndexError):  # An unknown layout: leave it to Orbax.
        return None
    except ValueError as error:
        if re.match("DATA_LOSS|OUT_OF_RANGE|NOT_FOUND", str(error)):
            return f"the index of the arrays in {prefix} is truncated or missing"
    return None
