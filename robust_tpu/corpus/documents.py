"""A file's documents: the lines of a text file, or one field of JSON Lines or Parquet. The suffix says which."""

from __future__ import annotations

import json
import re
from typing import Any, Iterator, NamedTuple

from ..base import arguments
from ..base.extras import require
from ..base.failures import printable, shorten
from ..data.files import Source
from ..data.indexing import BadFile
from . import text

MAX_DOCUMENT_BYTES = 1 << 26
LINES, JSON_LINES, PARQUET = "lines", "jsonl", "parquet"
_ENDING = r"(-\d+-of-\d+)?(\.(gz|gzip|bz2|xz|zst|zstd))?$"
_SUFFIXES = {JSON_LINES: r"\.(jsonl|ndjson|jsonlines|json)", PARQUET: r"\.(parquet|parq|pq)"}
_PARQUET_ROWS = 256


def format_of(path: str) -> str:
    return next((name for name, suffix in _SUFFIXES.items() if re.search(suffix + _ENDING, path.lower())), LINES)


class ReadOptions(NamedTuple):
    encoding: str | None
    text_field: str

    @classmethod
    def of(cls, encoding: str | None, text_field: str) -> ReadOptions:
        if not isinstance(text_field, str) or not text_field:
            arguments.refuse("text_field", text_field, "must be the name of one field", 'For example, pass "text".')
        return cls(text.check_encoding(encoding), text_field)

    def cache_key(self, path: str) -> list[Any]:
        return [self.encoding] if format_of(path) == LINES else [self.encoding, self.text_field]


def looks_like_json(chunk: bytes) -> bool:
    """Whether a file that begins so is likely to be JSON Lines."""
    try:
        return isinstance(json.loads(chunk.lstrip().partition(b"\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


class Documents:
    """Blank lines are no documents, but a field that is empty is one."""

    def __init__(self, source: Source, reading: ReadOptions) -> None:
        self._source, self._reading, self._format = source, reading, format_of(source.path)
        self.done = 0.0  # The share of the file that has been read.
        self.looks_like_json: bool | None = None  # Although it is read as lines.

    def groups(self, characters: int) -> Iterator[list[str]]:
        """The documents in groups of at least so many characters, apart from the last."""
        group: list[str] = []
        size = 0
        for some in self._rows() if self._format == PARQUET else self._lines():
            group += some
            size += sum(map(len, some)) + len(some)
            if size >= characters or not some:  # Yielding an empty group shows progress through blank lines.
                yield group
                group, size = [], 0
        yield group

    def _lines(self) -> Iterator[list[str]]:
        file = text.TextFile(self._source, self._reading.encoding, MAX_DOCUMENT_BYTES)
        number = 1
        for chunk in filter(None, file):
            lines = chunk.splitlines()
            self.done = self._source.share_read
            if self._format == JSON_LINES:
                yield [self._field(line, at) for at, line in enumerate(lines, number) if line and not line.isspace()]
            else:
                self.looks_like_json = looks_like_json(chunk) if number == 1 else self.looks_like_json
                yield [line for line in map(bytes.decode, lines) if line and not line.isspace()]
            number += len(lines)

    def _field(self, line: bytes, number: int) -> str:
        try:
            record = json.loads(line.decode())
        except (ValueError, RecursionError) as error:
            why = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise self._bad(f"line {number}", f"not JSON ({why}). Put one complete object on each line.") from None
        if not isinstance(record, dict):
            raise self._bad(f"line {number}", f"a JSON {type(record).__name__}. Put one object on each line.")
        value = record.get(self._reading.text_field)
        if not isinstance(value, str):
            raise self._no_text(f"line {number}", list(record), value)
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError as error:
            fault = f"the text has half a surrogate pair, {value[error.start]!a}. Remove it."
            raise self._bad(f"line {number}", fault) from None
        return value

    def _rows(self) -> Iterator[list[str]]:
        pyarrow = require("pyarrow", extra="parquet", feature=f"Reading {self._source.path}")
        parquet = require("pyarrow.parquet", extra="parquet", feature=f"Reading {self._source.path}")
        field, read = self._reading.text_field, 0
        try:
            file = parquet.ParquetFile(self._source, buffer_size=1 << 20, pre_buffer=False)
            if field not in file.schema_arrow.names:
                raise self._no_text("its schema", file.schema_arrow.names, None)
            for batch in file.iter_batches(_PARQUET_ROWS, columns=[field], use_threads=False):
                values = batch.column(0).to_pylist()
                for number, value in enumerate(values, read + 1):
                    self._require_document(value, f"row {number}")
                read += len(values)
                self.done = read / file.metadata.num_rows
                yield values
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            why = shorten(printable(str(error)), 200)
            raise self._bad(
                f"row {read + 1} or later", f"truncated, corrupt or not Parquet ({why}). Copy it again."
            ) from None

    def _require_document(self, value: object, place: str) -> None:
        if not isinstance(value, str):
            raise self._no_text(place, [self._reading.text_field], value)
        if len(value) > MAX_DOCUMENT_BYTES:
            raise self._bad(place, f"longer than the limit of {MAX_DOCUMENT_BYTES:,} bytes. Split the document.")

    def _no_text(self, place: str, fields: list[str], value: object) -> BadFile:
        field = self._reading.text_field
        if field not in fields:
            return self._bad(
                place, f"no field {field!r}, only {shorten(repr(fields), 200)}. Name yours with text_field."
            )
        kind = "null" if value is None else f"of type {type(value).__name__}"
        return self._bad(place, f"{field!r} is {kind}, not a string. Fix or remove it, or name another text_field.")

    def _bad(self, place: str, fault: str) -> BadFile:
        return BadFile(f"{self._source.path}, {place}: {fault}")
