"""Sends the datasets that seqio prepares by itself through prepare_tfds, in versions that can be built."""

from __future__ import annotations

import contextvars
from typing import Any, Callable

from ...base.output import log
from ...base.patches import Patches
from ...errors import RobustTPUError
from ...watch.options import Options
from .mixtures import TfdsDataset, builder_kwargs

_is_in_seqio_loader = contextvars.ContextVar("robust_tpu_seqio_is_loading", default=False)


def prepare_visibly(seqio_utils: Any, options: Options) -> None:
    """Patch TFDS only within seqio's loader: the program's own calls of TFDS stay as they are."""
    from tensorflow_datasets.core import DatasetBuilder

    names_to_load: dict[TfdsDataset, str] = {}

    def get_split_params(stock: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        name, data_dir = stock(loader, *args, **kwargs)
        if not name:  # The split comes from a folder.
            return name, data_dir
        dataset = TfdsDataset(name, data_dir)
        if dataset not in names_to_load:
            names_to_load[dataset] = _name_to_load(dataset, builder_kwargs(loader), options.substitute_versions)
        return names_to_load[dataset], data_dir

    Patches().wrap(seqio_utils.LazyTfdsLoader, "get_split_params", get_split_params)
    Patches().wrap(seqio_utils.LazyTfdsLoader, "load", _load)
    Patches().wrap(DatasetBuilder, "download_and_prepare", _download_and_prepare)


def _name_to_load(dataset: TfdsDataset, kwargs: Any, may_substitute: bool) -> str:
    """The task's own name, unless it pins a version that is neither stored nor buildable and may be substituted."""
    from ...prepare import options, target

    name = dataset.name
    try:
        prepare_options = options.PrepareOptions(dataset.data_dir, builder_kwargs=kwargs, substitute_versions=True)
        found, _ = target.resolve(name, prepare_options)
    except RobustTPUError:  # TFDS will report a name that it cannot load.
        return name
    if not found.substitution:
        return name
    if not may_substitute:
        log.warning("%s is neither stored nor buildable. --substitute-versions would use %s.", name, found.name)
        return name
    log.warning("%s: %s.", name, found.substitution)
    name_without_version = name.rpartition(":")[0]
    return f"{name_without_version}:{found.folder.name}"


def _load(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _is_in_seqio_loader.set(True)
    try:
        return load(*args, **kwargs)
    finally:
        _is_in_seqio_loader.reset(token)


def _download_and_prepare(stock: Callable[..., None], builder: Any, **options: Any) -> None:
    if options or not _is_in_seqio_loader.get():
        stock(builder, **options)
        return
    from ...prepare.api import prepare_tfds

    prepare_tfds(builder)
