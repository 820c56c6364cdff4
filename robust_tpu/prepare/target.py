"""Turns a name, a builder class or a builder into the dataset that is meant, without touching its folder."""

from __future__ import annotations

import difflib
import functools
import tempfile
from dataclasses import dataclass
from typing import Any, Callable

from .. import arguments
from ..errors import PrepareError, RobustTPUError
from . import files, tfds_internals
from .files import Path
from .options import Options


@dataclass
class Target:
    """One version of one config of a dataset, in one data_dir."""

    name: str  # As in "glue/cola/2.0.0".
    root: Path
    make: Callable[..., Any] | None = None  # Takes `data_dir`, and returns a builder.
    obstacle: str = ""  # Why it cannot be generated.

    @property
    def folder(self) -> Path:
        return self.root / self.name


def resolve(dataset: Any, options: Options) -> tuple[Target, Any]:
    """The target, and a builder of it to ask about its needs, or None if no code can generate it."""
    import tensorflow_datasets as tfds

    kwargs = dict(options.builder_kwargs or {})
    if options.file_format is not None:
        kwargs["file_format"] = options.file_format
    with tfds_internals.without_public_bucket():
        if isinstance(dataset, tfds.core.DatasetBuilder):
            return _from_builder(dataset, options)
        if isinstance(dataset, type) and issubclass(dataset, tfds.core.DatasetBuilder):
            return _from_code(functools.partial(dataset, **kwargs), dataset.name, options)
        if isinstance(dataset, str):
            return _from_name(dataset.strip(), kwargs, options)
    arguments.refuse("dataset", dataset, "is no TFDS name, builder class or builder", "Pass, say, 'glue/cola'.")


def load(dataset: Any, target: Target) -> Any:
    """The builder of a ready dataset: `dataset` itself, brought up to date, if that is a builder."""
    import tensorflow_datasets as tfds

    tfds_internals.forget_listings(target.folder)
    try:
        with tfds_internals.without_public_bucket():
            if isinstance(dataset, tfds.core.DatasetBuilder):
                tfds_internals.reload_info(dataset)
                return dataset
            return target.make(data_dir=str(target.root)) if target.make else tfds.builder_from_directory(target.folder)
    except (ValueError, AssertionError) as error:
        raise PrepareError(
            f"{target.folder} is whole, but does not fit the builder or its arguments: {error}\n"
            "If the builder has changed, give it a new VERSION. For another file format, use another data_dir."
        ) from error


def _from_code(make: Callable[..., Any], label: str, options: Options) -> tuple[Target, Any]:
    with tempfile.TemporaryDirectory() as empty:  # A builder cannot be constructed on a damaged folder.
        try:
            builder = make(data_dir=empty)
        except RobustTPUError:
            raise
        except Exception as error:
            rule = f"cannot be constructed: {type(error).__name__}: {error}"
            arguments.refuse("dataset", label, rule, "Check the config, the version and builder_kwargs.")
    name = builder.info.full_name
    return Target(name, _root(name, options), make, tfds_internals.obstacle(builder)), builder


def _from_name(text: str, kwargs: dict[str, Any], options: Options) -> tuple[Target, Any]:
    import tensorflow_datasets as tfds

    try:
        name, kwargs = tfds_internals.parse_name(text, kwargs)
    except (ValueError, TypeError) as error:
        rule = str(error).splitlines()[0]
        arguments.refuse("dataset", text, rule, "Write NAME, NAME/CONFIG or NAME/CONFIG:VERSION.")
    if ":" in name:  # A community dataset, whose code TFDS fetches.
        if options.offline:
            arguments.refuse("dataset", text, "cannot be looked up with offline=True", "Pass its builder class.")
        return _from_code(functools.partial(tfds.builder, name, **kwargs), text, options)
    cls, stored = tfds_internals.builder_class(name), None
    if cls is None or "version" in kwargs:  # As in tfds.load, files that are there need no code.
        stored = tfds_internals.find_stored(name, kwargs, options.data_dir)
    if cls is not None:
        return _from_class(cls, kwargs, stored, text, options)
    if stored is None:
        close = difflib.get_close_matches(name, tfds.list_builders(with_community_datasets=False))
        hint = f"Did you mean {' or '.join(close)}? " if close else ""
        arguments.refuse("dataset", text, "is not a known dataset", f"{hint}For your own, import its module first.")
    return Target(stored, _root(stored, options), obstacle="its builder is not imported"), None


def _from_class(
    cls: Any, kwargs: dict[str, Any], stored: str | None, text: str, options: Options
) -> tuple[Target, Any]:
    version = str(kwargs.get("version", "experimental_latest"))
    if version != "experimental_latest":
        unpinned = {key: value for key, value in kwargs.items() if key != "version"}
        newest, builder = _from_code(functools.partial(cls, **unpinned), text, options)
        family, versions = newest.name.rpartition("/")[0], [str(known) for known in builder.versions]
        version = stored.rpartition("/")[2] if stored else version
        if not any(_matches(known, version, text) for known in builder.versions):
            name = f"{family}/{version}"
            return Target(name, _root(name, options), obstacle=tfds_internals.too_old(version, versions[0])), None
        kwargs = {**kwargs, "version": version}
    return _from_code(functools.partial(cls, **kwargs), text, options)


def _matches(known: Any, version: str, text: str) -> bool:
    try:
        return known.match(version)
    except ValueError as error:
        arguments.refuse("dataset", text, str(error), "Write a version such as 1.0.0 or 1.*.*.")


def _from_builder(builder: Any, options: Options) -> tuple[Target, Any]:
    name, folder = builder.info.full_name, str(files.path(builder.data_dir))
    if not folder.endswith(f"/{name}"):
        arguments.refuse("dataset", folder, f"is not a folder of the form DATA_DIR/{name}", "Pass the dataset's name.")
    root = options.folder("data_dir", folder[: -len(name)])
    if options.data_dir not in (None, root):
        arguments.refuse("data_dir", options.data_dir, f"differs from the builder's own, {root}", "Leave it out.")
    if options.builder_kwargs:
        arguments.refuse("builder_kwargs", options.builder_kwargs, "the builder is already made", "Leave it out.")
    options.data_dir = root
    if tfds_internals.is_read_only(builder):
        family, _, version = name.rpartition("/")
        return _from_name(f"{family}:{version}", {}, options)
    return _from_code(tfds_internals.copier(builder, options.file_format), name, options)


def _root(name: str, options: Options) -> Path:
    """The user's data_dir, or else the one of TFDS's own that stock `tfds.load` would use."""
    if options.data_dir:
        return files.path(options.data_dir)
    default, *others = (files.path(options.folder("data_dir", root)) for root in tfds_internals.data_dirs())
    return next((root for root in others if (root / name).exists()), default)
