"""Reading one field of a Parquet file, a few rows at a time."""

from __future__ import annotations

import inspect
from typing import Any, Iterator

from ...base.extras import require
from ...base.failures import printable, shorten
from ...datafiles import signatures
from ...datafiles.access import Source
from ..indexing import BadFile

# The metadata gives only the mean size of a row, and no bound. So a read is never of many rows.
_MOST_ROWS = 4
_BYTES_AT_ONCE = 1 << 20


class Rows:
    """Iterates over the rows, as dicts that hold the column in which `field`, a name or a dotted path, is found."""

    def __init__(self, source: Source, field: str) -> None:
        self._source = source
        self._field = field
        self._read = self._total = 0

    @property
    def fraction_read(self) -> float:
        return self._read / max(self._total, 1)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        pyarrow = require("pyarrow", extra="parquet", feature=f"Reading {self._source.path}")
        try:
            yield from self._rows(self._open())
        except (pyarrow.ArrowException, OSError) as error:
            raise self._damage(error) from None

    def _open(self) -> Any:
        parquet = require("pyarrow.parquet", extra="parquet", feature=f"Reading {self._source.path}")
        options = {"buffer_size": 1 << 20, "pre_buffer": False}
        if "page_checksum_verification" in inspect.signature(parquet.ParquetFile).parameters:  # Since pyarrow 13.
            options["page_checksum_verification"] = True
        return parquet.ParquetFile(self._source, **options)

    def _rows(self, file: Any) -> Iterator[dict[str, Any]]:
        self._total = file.metadata.num_rows
        column = self._column(file)
        for group in range(file.num_row_groups):
            size = _rows_at_once(file.metadata.row_group(group))
            for batch in file.iter_batches(size, row_groups=[group], columns=[column], use_threads=False):
                name = batch.schema.names[0]
                for value in _values(batch.column(0)):
                    self._read += 1
                    yield {name: value}

    def _column(self, file: Any) -> str:
        """As little as holds the field."""
        names = file.schema_arrow.names
        leaves = [file.schema.column(number).path for number in range(len(file.schema))]
        if self._field in names + leaves:
            return self._field
        outermost, _, inner = self._field.partition(".")
        if outermost in names and inner:
            return outermost
        fault = f"no field {self._field!r}, only {shorten(repr(leaves), 200)}. Name yours with text_field."
        raise BadFile(f"{self._source.path}, its schema: {fault}")

    def _damage(self, error: Exception) -> BadFile:
        self._source.seek(0)
        other = signatures.format_of(self._source.read(signatures.HEAD_BYTES))
        if other and other != signatures.PARQUET:
            return BadFile(f"{self._source.path}: {other.name}. {other.fix}")
        why = shorten(printable(str(error)), 200)
        fault = f"truncated, corrupt or not Parquet ({why}). Copy it again."
        return BadFile(f"{self._source.path}, row {self._read + 1} or later: {fault}")


def _rows_at_once(group: Any) -> int:
    fitting = _BYTES_AT_ONCE * group.num_rows // max(group.total_byte_size, 1)
    return max(min(fitting, _MOST_ROWS), 1)


def _values(column: Any) -> Iterator[Any]:
    """One at a time, as a dictionary's long entry may stand for many rows. A string that is not UTF-8 stays bytes."""
    for scalar in column:
        try:
            yield scalar.as_py()
        except UnicodeDecodeError as error:
            yield error.object
