"""Turns the failure of an input pipeline into the feature or file at fault, by reading its GraphDef and its files."""

from __future__ import annotations

import re
import sys
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

from ...base import tf_storage
from ...base.blocking import call_with_deadline
from ...base.deadline import Deadline
from ...base.error_texts import UNPARSED_EXAMPLE
from ...base.extras import tensorflow
from ...base.failures import plain_message
from ...datafiles import tfrecord
from ...errors import Problem, StallError
from ..problems import error, product
from . import file_rules, graphs

Advance = Callable[[], None]  # A search calls this as it goes. It raises TimeoutError once the search is given up.
Search = Callable[[Advance], Iterable[Problem]]

_PARSE_ERRORS = re.compile(
    f"{UNPARSED_EXAMPLE.pattern}|Data types don't match|values != expected|values is not a multiple"
)
_EMPTY_FILE_LIST = re.compile("`filenames` .*must .*string|dtype string for Tensor with dtype float32", re.DOTALL)
_DTYPES_BY_FEATURE_KIND = {"int64_list": "int64", "float_list": "float32", "bytes_list": "string"}
_RECORDS_PER_FILE = 200
_MAX_MESSAGE_CHARACTERS = 500


# Searching files under a deadline.


def search_files(search: Search, timeout: float, *, restart_on_advance: bool) -> list[Problem]:
    """What the search finds. If it takes too long, this raises a StallError or a TimeoutError."""
    deadline = Deadline(timeout)

    def advance() -> None:
        if deadline.expired:
            raise TimeoutError
        if restart_on_advance:
            deadline.restart()

    try:
        return call_with_deadline(lambda: list(search(advance)), deadline, phase="input check")
    finally:
        deadline.timeout = 0  # A search that was abandoned ends when it next advances.


def search_briefly(search: Search, timeout: float) -> list[Problem]:
    """What the search finds within one timeout. If it fails, it finds nothing, so the pipeline's own error stands."""
    try:
        return search_files(search, timeout, restart_on_advance=False)
    except (StallError, TimeoutError, tensorflow().errors.OpError):
        return []


# Explaining a failure.


def find(failure: BaseException, graph: Any, paths: Sequence[str], advance: Advance) -> list[Problem]:
    """What the files show, if anything. `paths` are the files that the user named. Without any, the graph's count."""
    errors = tensorflow().errors
    message = _message_of(failure)
    if "No files matched pattern" in message:
        return _unmatched_patterns(graph) or [_no_files(message)]
    if isinstance(failure, (errors.NotFoundError, FileNotFoundError)) or _EMPTY_FILE_LIST.search(message):
        return [_no_files(message)]
    if _is_data_loss(failure):
        return _find_corrupt_file(paths or files_in(graph), advance)
    if _PARSE_ERRORS.search(message):
        return _find_parse_mismatches(graph, paths or files_in(graph), advance)
    return []


def from_message(failure: BaseException) -> Problem:
    """The error's own message as a problem, for when the files explain nothing."""
    message = _message_of(failure)
    if _is_data_loss(failure):
        fix = "Check compression_type, and pass files=PATTERN and scan=True to find the file."
        return error("corrupt-record", "input_fn", message, "a record cannot be read", fix)
    if _PARSE_ERRORS.search(message):
        match = re.search(r"(?:Key|Feature): (\S+?)[.,]?(?:\s|$)", message)
        key = match[1] if match else None
        fix = "Make the parser agree with the code that wrote the records."
        return error("parse-mismatch", "feature", key, message, fix)
    fix = "Fix the pipeline; the traceback above shows where."
    return error("input-failed", "input_fn", type(failure).__name__, message, fix)


def files_in(graph: Any) -> list[str]:
    """The TFRecord files whose names or patterns are written in the graph."""
    if not any(node.op.startswith("TFRecordDataset") for node in graphs.all_nodes(graph)):
        return []
    paths: set[str] = set()
    for text in graphs.string_constants(graph, "MatchingFiles", "TensorSliceDataset", "TFRecordDataset"):
        if "/" in text or "." in text:
            paths.update(tf_storage.glob(text))
    return sorted(path for path in paths if not tf_storage.is_folder(path))


def _is_data_loss(failure: BaseException) -> bool:
    """This does not import TensorFlow, since a pipeline that is an iterable may run without it."""
    if sys.modules.get("tensorflow") is None:
        return False
    return isinstance(failure, tensorflow().errors.DataLossError)


def _message_of(failure: BaseException) -> str:
    return plain_message(failure)[-_MAX_MESSAGE_CHARACTERS:] or "it raised an error"


def _unmatched_patterns(graph: Any) -> list[Problem]:
    patterns = graphs.string_constants(graph, "MatchingFiles")
    return [file_rules.no_match("pattern", pattern) for pattern in patterns if not tf_storage.glob(pattern)]


def _no_files(message: str) -> Problem:
    fix = "Check the path. An empty list of files shows as a float32 error: pass files=PATTERN to see what is near."
    return error("no-files", "input_fn", message, "a file is missing, or the list of files is empty", fix)


def _find_corrupt_file(paths: Sequence[str], advance: Advance) -> list[Problem]:
    """The first corrupt file. If all are intact, the pipeline reads them with the wrong compression."""
    if not paths:
        return []
    for path in paths:
        for problem in file_rules.scan_file(path, advance):
            if problem.code == "corrupt-record":
                return [problem]
    compression = tfrecord.compression(paths[0])
    rule = f"the pipeline cannot read its files, though they are intact; this one is {compression or 'not'} compressed"
    fix = f"Pass compression_type={compression!r} to TFRecordDataset."
    return [error("corrupt-record", "file", paths[0], rule, fix)]


# Comparing records with their parser.


class _FixedLenFeature(NamedTuple):
    key: str
    dtype: str
    shape: list[int]
    is_required: bool  # It has no default value.


def _find_parse_mismatches(graph: Any, paths: Sequence[str], advance: Advance) -> list[Problem]:
    """How the first record that the parser cannot take differs from what the parser expects."""
    expected_features: list[_FixedLenFeature] = []
    for node in graphs.all_nodes(graph):
        if node.op.startswith(("ParseExample", "ParseSingleExample")):
            expected_features += _features_parsed_by(node)
    for path in paths:
        for number, example in enumerate(file_rules.examples(path, _RECORDS_PER_FILE)):
            advance()
            problems: list[Problem] = []
            for expected in expected_features:
                problems += _compare_feature(expected, example.features.feature, where=f"record {number} of {path}")
            if problems:
                return problems
    return []


def _compare_feature(expected: _FixedLenFeature, features: Any, where: str) -> Iterator[Problem]:
    key = expected.key
    kind = features[key].WhichOneof("kind") if key in features else None
    if kind is None:
        if expected.is_required:
            rule = f"the parser needs it, and {where} holds only {sorted(features)}"
            yield error("parse-mismatch", "feature", key, rule, "Correct the key, or give it a default_value.")
        return
    stored_dtype = _DTYPES_BY_FEATURE_KIND[kind]
    if stored_dtype != expected.dtype:
        rule = f"the parser expects {expected.dtype}, and {where} holds {stored_dtype}"
        yield error("parse-mismatch", "feature", key, rule, f"Parse it as tf.{stored_dtype}.")
        return
    if -1 in expected.shape:
        return
    stored_length = len(getattr(features[key], kind).value)
    expected_length = product(expected.shape)
    if stored_length != expected_length:
        rule = f"the parser expects {expected_length} values, and {where} holds {stored_length}"
        fix = f"Parse it with shape [{stored_length}], or use records that were written for {expected_length}."
        yield error("parse-mismatch", "feature", key, rule, fix)


def _features_parsed_by(node: graphs.Node) -> Iterator[_FixedLenFeature]:
    attributes = node.definition.attr
    dtypes = [tensorflow().as_dtype(number).name for number in attributes["Tdense"].list.type]
    shapes = attributes["dense_shapes"].list.shape
    inputs = [node.constant(name) for name in node.definition.input if not name.startswith("^")]
    defaults = inputs[len(inputs) - len(dtypes) :]  # The last inputs are one default for each dense feature.
    keys = _dense_keys(node, inputs, count=len(dtypes))
    for key, dtype, shape, default in zip(keys, dtypes, shapes, defaults):
        if key:
            sizes = [dim.size for dim in shape.dim]
            yield _FixedLenFeature(key.decode(errors="replace"), dtype, sizes, is_required=default == [])


def _dense_keys(node: graphs.Node, inputs: list[list[Any] | None], count: int) -> list[bytes | None]:
    """Each version of the parsing op has the keys in another place. A key that is computed is None."""
    if "dense_keys" in node.definition.attr:
        return list(node.definition.attr["dense_keys"].list.s)
    if node.op == "ParseExampleV2":
        return inputs[3] or []
    keys: list[bytes | None] = []
    first_default = len(inputs) - count
    for values in inputs[first_default - count : first_default]:  # There is one input for each key.
        if values:
            keys.append(values[0])
        else:
            keys.append(None)
    return keys
