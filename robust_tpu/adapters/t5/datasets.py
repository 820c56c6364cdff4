"""Sending the datasets that seqio prepares by itself through prepare_tfds."""

from __future__ import annotations

import contextvars
from typing import Any, Callable

from ...base.patches import Patches

_loading = contextvars.ContextVar("robust_tpu_seqio_is_loading", default=False)


def prepare_visibly(seqio_utils: Any, _options: object) -> None:
    """Only within seqio's loader: the program's own calls of TFDS stay as they are."""
    from tensorflow_datasets.core import DatasetBuilder

    Patches().wrap(seqio_utils.LazyTfdsLoader, "load", _load)
    Patches().wrap(DatasetBuilder, "download_and_prepare", _download_and_prepare)


def _load(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _loading.set(True)
    try:
        return load(*args, **kwargs)
    finally:
        _loading.reset(token)


def _download_and_prepare(stock: Callable[..., None], builder: Any, **options: Any) -> None:
    if options or not _loading.get():
        stock(builder, **options)
        return
    from ...prepare.api import prepare_tfds

    prepare_tfds(builder)
