"""Storage as TensorFlow sees it, through `tf.io.gfile`.

This is for files that TensorFlow itself will read, such as TFRecord shards. They must be listed and opened with
TensorFlow's credentials, file systems and glob rules, and without the "gcs" extra. Other files go through `storage`.
"""

from __future__ import annotations

from typing import Any

from .extras import tensorflow


def glob(pattern: str) -> list[str]:
    """The paths that match, sorted. A missing folder holds no matches."""
    tf = tensorflow()
    try:
        return sorted(tf.io.gfile.glob(pattern))
    except tf.errors.NotFoundError:
        return []


def list_folder(folder: str) -> list[str]:
    return tensorflow().io.gfile.listdir(folder)


def exists(path: Any) -> bool:
    return tensorflow().io.gfile.exists(path)


def is_folder(path: str) -> bool:
    return tensorflow().io.gfile.isdir(path)


def stat(path: str) -> Any:
    """The file's `length`, `mtime_nsec` and `is_directory`."""
    return tensorflow().io.gfile.stat(path)


def open_file(path: Any, mode: str = "rb") -> Any:
    return tensorflow().io.gfile.GFile(path, mode)
