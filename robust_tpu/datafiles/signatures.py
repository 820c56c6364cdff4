"""Recognizes, by a file's first bytes, the formats that a dataset does not read, so that an error can name them."""

from __future__ import annotations

import re
from typing import NamedTuple

HEAD_BYTES = 4096
_CONVERT = "Convert it to JSON Lines or Parquet for ShardedLMDataset, or to TFRecord for ShardedRecordDataset."
_UNPACK = "Unpack it, and pass the files in it."


class Format(NamedTuple):
    """A file format, and what to tell a user who passes a file in it."""

    signature: bytes  # A regular expression for the file's first bytes.
    name: str
    fix: str = _CONVERT


PARQUET = Format(rb"PAR1\x15", "a Parquet file", "For ShardedLMDataset, give it a name that ends in .parquet.")
POINTERS = (
    Format(rb"version https://git-lfs\.github\.com/spec/", "a Git LFS pointer, not the data", "Run git lfs pull."),
    Format(rb"/annex/objects/\w+-s\d+--", "a git-annex pointer, not the data", "Run git annex get."),
)
_FORMATS = (
    PARQUET,
    *POINTERS,
    Format(rb"WARC/\d\.\d+\r?\nWARC-", "a WARC file"),
    Format(rb"ARROW1\x00\x00|FEA1\x00|(?s:\xff\xff\xff\xff..\x00\x00\x10\x00\x00\x00)", "an Arrow file"),
    Format(rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord or Riegeli file"),
    Format(rb"Obj\x01", "an Avro file"),
    Format(rb"ORC[\x00-\x08\x0e-\x1f]", "an ORC file"),
    Format(rb"\x93NUMPY", "a NumPy file"),
    Format(rb"\x89HDF\r\n", "an HDF5 file"),
    Format(rb"SQLite format 3\x00", "an SQLite database"),
    Format(rb"%PDF-\d", "a PDF file"),
    Format(rb"PK\x03\x04", "a zip archive", _UNPACK),
    Format(rb"(?s).{257}ustar(\x00|  \x00)", "a tar archive", _UNPACK),
    Format(rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    Format(rb"\x04\x22\x4d\x18", "an LZ4 archive", _UNPACK),
)


def format_of(head: bytes) -> Format | None:
    """The format of a file that begins with `head`, if it is a known one."""
    for known in _FORMATS:
        if re.match(known.signature, head):
            return known
    return None
