"""A file's documents: the lines of a text file, or one field of JSON Lines or Parquet. The suffix says which."""

from __future__ import annotations

import csv
import json
import re
from typing import Any, Iterator, NamedTuple

from ...base import arguments
from ...base.failures import shorten
from ...datafiles.access import Source
from ..indexing import BadFile
from . import parquet, text_file

MAX_DOCUMENT_BYTES = 1 << 26
LINES = "lines"
JSON_LINES = "jsonl"
PARQUET = "parquet"
DEFAULT_FIELD = "text"
_ENDING = r"(-\d+-of-\d+)?(\.(gz|gzip|bz2|xz|zst|zstd))?$"
_SUFFIXES = {JSON_LINES: r"\.(jsonl|ndjson|jsonlines|json)", PARQUET: r"\.(parquet|parq|pq)"}
_HEADER_BYTES = 1 << 16
_PARQUET_CHARACTERS = 1 << 18  # Rows are passed on in groups of this size, as lines are in chunks.


def format_of(path: str) -> str:
    for name, suffix in _SUFFIXES.items():
        if re.search(suffix + _ENDING, path.lower()):
            return name
    return LINES


def is_table(path: str) -> bool:
    """Whether it is named like a CSV or TSV file. Such a file is read as lines."""
    return re.search(r"\.[ct]sv" + _ENDING, path.lower()) is not None


class ReadOptions(NamedTuple):
    encoding: str | None
    text_field: str
    max_bad_documents: int = 0

    @classmethod
    def of(cls, encoding: str | None, text_field: str, max_bad_documents: int = 0) -> ReadOptions:
        if not isinstance(text_field, str) or not text_field:
            arguments.refuse("text_field", text_field, "must be the name of one field", 'For example, pass "text".')
        limit = arguments.integer("max_bad_documents", max_bad_documents, minimum=0)
        return cls(text_file.check_encoding(encoding), text_field, limit)

    def cache_key(self, path: str) -> list[Any]:
        """An index lists the documents that it lacks, so it holds for any `max_bad_documents`."""
        if format_of(path) == LINES and not is_table(path):
            return [self.encoding]
        return [self.encoding, self.text_field]


def require_no_column(path: str, chunk: bytes, field: str) -> None:
    """Refuse a table that begins with `chunk`, if `field` asks for one column of it."""
    if not is_table(path):
        return
    header = chunk[:_HEADER_BYTES].decode(errors="ignore").replace("\0", "").splitlines()[:1]
    columns: set[str] = set()
    for delimiter in ",;\t":
        for row in csv.reader(header, delimiter=delimiter):
            columns.update(name.strip() for name in row)
    if field != DEFAULT_FIELD or field in columns:
        fix = "Convert it to JSON Lines or Parquet. To train on its raw lines, end its name in .txt."
        raise BadFile(f"{path}: a CSV or TSV file, from which text_field={field!r} cannot be read. {fix}")


def looks_like_json(chunk: bytes) -> bool:
    """Whether a file that begins so is likely to be JSON Lines."""
    try:
        return isinstance(json.loads(chunk.lstrip().partition(b"\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


class Documents:
    """Blank lines are no documents, but a field that is empty is one."""

    def __init__(self, source: Source, reading: ReadOptions) -> None:
        self._source = source
        self._reading = reading
        self._format = format_of(source.path)
        self.bad = text_file.BadDocuments(source.path, reading.max_bad_documents)
        self.done = 0.0  # The share of the file that has been read.
        self.looks_like_json: bool | None = None  # Although it is read as lines.

    def groups(self, characters: int) -> Iterator[list[str]]:
        """The documents in groups of at least so many characters, apart from the last."""
        group: list[str] = []
        size = 0
        chunks = self._rows() if self._format == PARQUET else self._lines()
        for some in chunks:
            group += some
            size += sum(map(len, some)) + len(some)
            if size >= characters or not some:  # Yielding an empty group shows progress through blank lines.
                yield group
                group = []
                size = 0
        yield group

    def _lines(self) -> Iterator[list[str]]:
        file = text_file.TextFile(self._source, self._reading.encoding, MAX_DOCUMENT_BYTES, self.bad)
        number = 1
        for chunk in filter(None, file):
            lines = chunk.splitlines()
            self.done = self._source.fraction_read
            if self._format == JSON_LINES:
                yield list(self._fields(lines, number))
            else:
                if number == 1:
                    require_no_column(self._source.path, chunk, self._reading.text_field)
                    self.looks_like_json = looks_like_json(chunk)
                yield [line for line in map(bytes.decode, lines) if line and not line.isspace()]
            number += len(lines)

    def _fields(self, lines: list[bytes], first_number: int) -> Iterator[str]:
        for number, line in enumerate(lines, first_number):
            if not line or line.isspace():
                continue
            try:
                yield self._text_of(_parse_object(line))
            except _NoText as fault:
                self.bad.add(f"line {number}", str(fault))

    def _rows(self) -> Iterator[list[str]]:
        rows = parquet.Rows(self._source, self._reading.text_field)
        some: list[str] = []
        size = 0
        for number, row in enumerate(rows, 1):
            try:
                some.append(self._text_of(row))
                size += len(some[-1]) + 1
            except _NoText as fault:
                self.bad.add(f"row {number}", str(fault))
            if size >= _PARQUET_CHARACTERS:
                self.done = rows.fraction_read
                yield some
                some = []
                size = 0
        yield some

    def _text_of(self, record: dict[str, Any]) -> str:
        field = self._reading.text_field
        value = record[field] if field in record else _follow(field, record)
        if isinstance(value, (str, bytes)) and len(value) > MAX_DOCUMENT_BYTES:
            raise _NoText(f"longer than the limit of {MAX_DOCUMENT_BYTES:,} bytes. Split the document.")
        if isinstance(value, bytes):
            value = _decode(value, self._reading.encoding or "utf-8")
        if not isinstance(value, str):
            kind = "null" if value is None else f"of type {type(value).__name__}"
            raise _NoText(f"{field!r} is {kind}, not a string. Fix or remove it, or name another text_field.")
        if not value.isascii():
            _require_whole_characters(value)
        return value


class _NoText(Exception):
    """Why a line or a row holds no document."""


def _parse_object(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line.decode())
    except (ValueError, RecursionError) as error:
        why = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise _NoText(f"not JSON ({why}). Put one complete object on each line.") from None
    if not isinstance(record, dict):
        raise _NoText(f"a JSON {type(record).__name__}. Put one object on each line.")
    return record


def _follow(path: str, record: dict[str, Any]) -> Any:
    """The value at a dotted path, such as "meta.body" or "turns.0.text"."""
    value: Any = record
    for name in path.split("."):
        if value is None:
            return None
        if isinstance(value, list):
            value = {str(place): item for place, item in enumerate(value)}
        names = list(value) if isinstance(value, dict) else []
        if name not in names:
            raise _NoText(f"no field {path!r}, only {shorten(repr(names), 200)}. Name yours with text_field.")
        value = value[name]
    return value


def _decode(value: bytes, encoding: str) -> str:
    try:
        return value.decode(encoding)
    except UnicodeDecodeError as error:
        raise _NoText(text_file.undecodable(value[error.start : error.end], encoding)) from None


def _require_whole_characters(value: str) -> None:
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise _NoText(f"the text has half a surrogate pair, {value[error.start]!a}. Remove it.") from None
