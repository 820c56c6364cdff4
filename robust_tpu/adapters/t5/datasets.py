"""Sends the datasets that seqio prepares by itself through prepare_tfds, in versions that can be built."""

from __future__ import annotations

import contextvars
from typing import Any, Callable

from ...base.output import log
from ...base.patches import Patches
from ...errors import RobustTPUError
from ...watch.options import Options

_loading = contextvars.ContextVar("robust_tpu_seqio_is_loading", default=False)


def prepare_visibly(seqio_utils: Any, options: Options) -> None:
    """Only within seqio's loader: the program's own calls of TFDS stay as they are."""
    from tensorflow_datasets.core import DatasetBuilder

    names: dict[tuple[str, str | None], str] = {}

    def get_split_params(stock: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        name, data_dir = stock(loader, *args, **kwargs)
        if name and (name, data_dir) not in names:
            names[name, data_dir] = _name_to_load(name, data_dir, loader._builder_kwargs, options.substitute_versions)
        return names.get((name, data_dir), name), data_dir

    Patches().wrap(seqio_utils.LazyTfdsLoader, "get_split_params", get_split_params)
    Patches().wrap(seqio_utils.LazyTfdsLoader, "load", _load)
    Patches().wrap(DatasetBuilder, "download_and_prepare", _download_and_prepare)


def _name_to_load(name: str, data_dir: str | None, builder_kwargs: Any, substitute: bool) -> str:
    """The task's own name, unless it pins a version that is neither stored nor buildable and may be substituted."""
    from ...prepare import options, target

    try:
        found, _ = target.resolve(
            name, options.PrepareOptions(data_dir, builder_kwargs=builder_kwargs, substitute_versions=True)
        )
    except RobustTPUError:  # TFDS will report a name that it cannot load.
        return name
    if not found.substitution:
        return name
    if not substitute:
        log.warning("%s is neither stored nor buildable. --substitute-versions would use %s.", name, found.name)
        return name
    log.warning("%s: %s.", name, found.substitution)
    return f"{name.rpartition(':')[0]}:{found.folder.name}"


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
