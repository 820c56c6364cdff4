"""Turns the failure of an input pipeline into the feature or file at fault, by reading its GraphDef and its files."""

from __future__ import annotations

import re
from typing import Any, Callable, Iterator, Sequence

from ...base.error_texts import UNPARSED_EXAMPLE
from ...base.extras import tensorflow
from ...base.failures import plain_message
from ...datafiles import tfrecord
from ...errors import Problem
from ..problems import error, product
from . import files
from .graphs import constant, constants, nodes

_PARSE_ERRORS = re.compile(
    f"{UNPARSED_EXAMPLE.pattern}|Data types don't match|values != expected|values is not a multiple"
)
_EMPTY_LIST = re.compile("`filenames` .*must .*string|dtype string for Tensor with dtype float32", re.DOTALL)
_KINDS = {"int64": "int64_list", "float32": "float_list", "string": "bytes_list"}
_RECORDS_A_FILE = 200


def explain(failure: BaseException, graph: Any, given: Sequence[str], advance: Callable[[], None]) -> list[Problem]:
    """What the files show, if anything. `given` are the files that the user named; by default, those in the graph."""
    errors, summary = tensorflow().errors, _summary(failure)
    if "No files matched pattern" in summary:
        unmatched = [pattern for pattern in constants(graph, "MatchingFiles") if not files.find(pattern)]
        return [files.no_match("pattern", pattern) for pattern in unmatched] or [_no_files(summary)]
    if isinstance(failure, (errors.NotFoundError, FileNotFoundError)) or _EMPTY_LIST.search(summary):
        return [_no_files(summary)]
    if isinstance(failure, errors.DataLossError):
        return _damage(given or files_in(graph), advance)
    if _PARSE_ERRORS.search(summary):
        return _mismatches(graph, given or files_in(graph), advance)
    return []


def failed(failure: BaseException) -> Problem:
    """The error's own message, for when the files explain nothing."""
    summary = _summary(failure)
    if isinstance(failure, tensorflow().errors.DataLossError):
        return _corrupt(summary)
    if _PARSE_ERRORS.search(summary):
        return _unparsed(summary)
    fix = "Fix the pipeline; the traceback above shows where."
    return error("input-failed", "input_fn", type(failure).__name__, summary, fix)


def files_in(graph: Any) -> list[str]:
    """The TFRecord files that the graph names outright."""
    if not any(node.op.startswith("TFRecordDataset") for _, node in nodes(graph)):
        return []
    names = constants(graph, "MatchingFiles", "TensorSliceDataset", "TFRecordDataset")
    found = {path for name in names if "/" in name or "." in name for path in files.find(name)}
    return sorted(path for path in found if not tensorflow().io.gfile.isdir(path))


def _summary(failure: BaseException) -> str:
    return plain_message(failure)[-500:] or "it raised an error"


def _no_files(summary: str) -> Problem:
    fix = "Check the path. An empty list of files shows as a float32 error: pass files=PATTERN to see what is near."
    return error("no-files", "input_fn", summary, "a file is missing, or the list of files is empty", fix)


def _corrupt(summary: str) -> Problem:
    fix = "Check compression_type, and pass files=PATTERN and scan=True to find the file."
    return error("corrupt-record", "input_fn", summary, "a record cannot be read", fix)


def _unparsed(summary: str) -> Problem:
    key = re.search(r"(?:Key|Feature): (\S+?)[.,]?(?:\s|$)", summary)
    fix = "Make the parser agree with the code that wrote the records."
    return error("parse-mismatch", "feature", key[1] if key else None, summary, fix)


def _damage(paths: Sequence[str], advance: Callable[[], None]) -> list[Problem]:
    """The first corrupt file. If all are intact, the pipeline reads them wrongly."""
    for path in paths:
        for problem in files.scan_file(path, advance):
            if problem.code == "corrupt-record":
                return [problem]
    if not paths:
        return []
    kind = tfrecord.compression(paths[0])
    rule = f"the pipeline cannot read its files, though they are intact; this one is {kind or 'not'} compressed"
    return [error("corrupt-record", "file", paths[0], rule, f"Pass compression_type={kind!r} to TFRecordDataset.")]


def _mismatches(graph: Any, paths: Sequence[str], advance: Callable[[], None]) -> list[Problem]:
    """How the first record that the parser cannot take differs from what it expects."""
    expected = list(_fixed_features(graph))
    for path in paths:
        for number, example in enumerate(files.examples(path, _RECORDS_A_FILE)):
            advance()
            where = f"record {number} of {path}"
            found = [problem for feature in expected for problem in _compare(example.features.feature, where, *feature)]
            if found:
                return found
    return []


def _compare(features: Any, where: str, key: str, dtype: str, shape: list[int], required: bool) -> Iterator[Problem]:
    kind = features[key].WhichOneof("kind") if key in features else None
    if kind is None:
        if required:
            rule = f"the parser needs it, and {where} holds only {sorted(features)}"
            yield error("parse-mismatch", "feature", key, rule, "Correct the key, or give it a default_value.")
    elif kind != _KINDS[dtype]:
        stored = next(name for name in _KINDS if _KINDS[name] == kind)
        rule = f"the parser expects {dtype}, and {where} holds {stored}"
        yield error("parse-mismatch", "feature", key, rule, f"Parse it as tf.{stored}.")
    elif -1 not in shape and len(getattr(features[key], kind).value) != product(shape):
        length = len(getattr(features[key], kind).value)
        rule = f"the parser expects {product(shape)} values, and {where} holds {length}"
        fix = f"Parse it with shape [{length}], or use records that were written for {product(shape)}."
        yield error("parse-mismatch", "feature", key, rule, fix)


def _fixed_features(graph: Any) -> Iterator[tuple[str, str, list[int], bool]]:
    """The key, dtype and shape of each FixedLenFeature that the graph parses, and whether it lacks a default."""
    tf = tensorflow()
    for scope, node in nodes(graph):
        if not node.op.startswith(("ParseExample", "ParseSingleExample")):
            continue
        dtypes = [tf.as_dtype(number).name for number in node.attr["Tdense"].list.type]
        shapes = [[dim.size for dim in shape.dim] for shape in node.attr["dense_shapes"].list.shape]
        inputs = [constant(scope, name) for name in node.input if not name.startswith("^")]
        defaults = inputs[len(inputs) - len(dtypes) :]
        if "dense_keys" in node.attr:
            keys = node.attr["dense_keys"].list.s
        elif node.op == "ParseExampleV2":
            keys = inputs[3] or []
        else:
            keys = [key and key[0] for key in inputs[len(inputs) - 2 * len(dtypes) : len(inputs) - len(dtypes)]]
        for key, dtype, shape, default in zip(keys, dtypes, shapes, defaults):
            if key:
                yield key.decode(errors="replace"), dtype, shape, default == []
