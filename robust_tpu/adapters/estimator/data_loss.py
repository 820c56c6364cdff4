"""Finding the TFRecord file behind a DataLossError, which TensorFlow does not name."""

from __future__ import annotations

import contextlib
import gc
import os
import re
from typing import Any

import psutil

from ...base.blocking import call_with_deadline
from ...base.extras import tensorflow
from ...data import tfrecord
from ...validate.inputs.diagnosis import files_in

_SEARCH_SECONDS = 20.0


def find_damage(error: Any) -> str | None:
    """The file and what is wrong with it, if a short search of the open files and the pipeline's finds it."""
    offset = re.search(r"record at (\d+)", error.message)
    with contextlib.suppress(Exception):  # The error itself is still reported.
        return call_with_deadline(lambda: _search(error, offset and int(offset[1])), _SEARCH_SECONDS, phase="")
    return None


def _search(error: Any, offset: int | None) -> str | None:
    named = files_in(error.op.graph.as_graph_def()) if error.op is not None else _files_of_eager_datasets()
    opened = [file.path for file in psutil.Process().open_files() if getattr(file, "mode", "r") == "r"]
    kinds = {path: tfrecord.compression(path) for path in [*opened, *named]}
    sound = {path: None if kinds[path] or offset is None else tfrecord.is_intact_at(path, offset) for path in kinds}
    # Checking the offset first avoids reading every shard, and ranks the likeliest first.
    for path in sorted((path for path in kinds if not sound[path]), key=lambda path: sound[path] is None):
        found = tfrecord.scan(path, kinds[path])
        if found.damage and (found.records or path in named):  # An open file may be of any other kind.
            return f"{path}: {found.damage}"
    return None


def _files_of_eager_datasets() -> list[str]:
    """An eager error has no graph, but the datasets that are still alive hold their file names as tensors."""
    tf, paths = tensorflow(), []
    datasets = [thing for thing in gc.get_objects() if issubclass(type(thing), tf.data.Dataset)]
    for value in (value for dataset in datasets for value in vars(dataset).values()):
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, tf.Tensor) and tensor.dtype == tf.string and hasattr(tensor, "numpy"):
                texts = [os.fsdecode(text) for text in tf.reshape(tensor, [-1]).numpy()]
                paths += texts if texts and tf.io.gfile.exists(texts[0]) else []
    return paths
