"""Turns a name, a builder class or a builder into the dataset that is meant, without touching its folder."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import inspect
import re
import tempfile
from dataclasses import dataclass
from typing import Any, Callable

from ..base import arguments
from ..errors import PrepareError, RobustTPUError
from . import files, tfds_internals
from .files import Path
from .options import PrepareOptions
from .tracebacks import own_frames


@dataclass
class Target:
    """One version of one config of a dataset, in one data_dir."""

    name: str  # As in "glue/cola/2.0.0".
    root: Path
    make: Callable[..., Any] | None = None  # Takes `data_dir`, and returns a builder.
    obstacle: str = ""  # Why it cannot be generated.
    substitution: str = ""  # Says which version it stands in for.
    is_copy: bool = False  # Whether `make` copies the user's builder.

    @property
    def folder(self) -> Path:
        return self.root / self.name


def resolve(dataset: Any, options: PrepareOptions) -> tuple[Target, Any]:
    """The target, and a builder of it to ask about its needs, or None if no code can generate it."""
    import tensorflow_datasets as tfds

    kwargs = dict(options.builder_kwargs or {})
    if options.file_format is not None:
        kwargs["file_format"] = options.file_format
    with tfds_internals.without_public_bucket():
        if isinstance(dataset, tfds.core.DatasetBuilder):
            return _from_builder(dataset, options)
        if inspect.isclass(dataset) and issubclass(dataset, tfds.core.DatasetBuilder):
            return _from_code(functools.partial(dataset, **kwargs), dataset.__name__, options)
        if not isinstance(dataset, str):
            arguments.refuse(
                "dataset", dataset, "is not a TFDS name, builder class or builder", "For example, pass 'glue/cola'."
            )
        return _from_name(dataset.strip(), kwargs, options)


def all_configs(text: str) -> list[str]:
    """A name for each config of a dataset, or the name itself if it has none or names one."""
    tfds_internals.require_tfds()
    match = re.fullmatch(r"([A-Za-z]\w*)(:[\d.*]+)?", _with_colon(text.strip()))
    cls = match and tfds_internals.builder_class(tfds_internals.parse_name(match[1], {})[0])
    if not match or not cls:
        return [text]
    return [f"{match[1]}/{config.name}{match[2] or ''}" for config in cls.BUILDER_CONFIGS] or [text]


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
            f"{target.folder} is complete, but does not fit the builder or its arguments: {error}\n"
            "If the builder has changed, give it a new VERSION. For another file format, use another data_dir."
        ) from error


def _from_code(make: Callable[..., Any], label: str, options: PrepareOptions) -> tuple[Target, Any]:
    with tempfile.TemporaryDirectory() as empty:  # A builder cannot be constructed on a corrupt folder.
        try:
            builder = make(data_dir=empty)
        except RobustTPUError:
            raise
        except Exception as error:
            rule, fix = f"{type(error).__name__}: {error}", "Check the config, the version and builder_kwargs."
            arguments.refuse("dataset", label, f"cannot be constructed: {rule}", f"{fix}{own_frames(error)}")
    name = builder.info.full_name
    return Target(name, _root(name, options), make, tfds_internals.obstacle(builder)), builder


def _from_name(text: str, kwargs: dict[str, Any], options: PrepareOptions) -> tuple[Target, Any]:
    import tensorflow_datasets as tfds

    try:
        name, kwargs = tfds_internals.parse_name(_with_colon(text), kwargs)
    except (ValueError, TypeError) as error:
        rule = str(error).splitlines()[0]
        arguments.refuse("dataset", text, rule, "Write NAME, NAME/CONFIG or NAME/CONFIG:VERSION.")
    if ":" in name:  # A community dataset, whose code TFDS fetches.
        if options.offline:
            arguments.refuse("dataset", text, "cannot be looked up with offline=True", "Pass its builder class.")
        return _from_code(functools.partial(tfds.builder, name, **kwargs), text, options)
    cls, config = tfds_internals.builder_class(name), kwargs.get("config")
    if cls is None or (isinstance(config, str) and config not in [known.name for known in cls.BUILDER_CONFIGS]):
        stored = _find_stored(f"{name}/{config}" if config else name, str(kwargs.get("version", "*.*.*")), options)
        if stored:  # As in tfds.load, files that are there need no code.
            return Target(stored, _root(stored, options), obstacle="no imported builder makes it"), None
    if cls is None:
        close = difflib.get_close_matches(name, tfds.list_builders(with_community_datasets=False))
        hint = f"Did you mean {' or '.join(close)}? " if close else ""
        arguments.refuse("dataset", text, "is not a known dataset", f"{hint}For your own, import its module first.")
    if kwargs.get("version") in (None, "experimental_latest"):
        return _from_code(functools.partial(cls, **kwargs), text, options)
    version = str(kwargs.pop("version"))
    return _from_version(functools.partial(cls, **kwargs), version, text, options)


def _with_colon(text: str) -> str:
    """Turn a name as we print it, glue/cola/2.0.0, into glue/cola:2.0.0. Some configs are named like versions."""
    match = re.fullmatch(r"([^:]+)/(\d+\.\d+\.\d+)", text)
    if not match:
        return text
    cls = "/" not in match[1] and tfds_internals.builder_class(match[1])
    is_config = cls and match[2] in [config.name for config in cls.BUILDER_CONFIGS]
    return text if is_config else f"{match[1]}:{match[2]}"


def _from_version(make: Callable[..., Any], version: str, text: str, options: PrepareOptions) -> tuple[Target, Any]:
    if not re.fullmatch(r"(\d+|\*)(\.(\d+|\*)){2}", version):
        arguments.refuse("dataset", text, f"{version} is not a version", "Write one such as 1.0.0 or 1.*.*.")
    current, builder = _from_code(make, text, options)
    family = current.name.rpartition("/")[0]
    name = ("*" in version and _find_stored(family, version, options)) or f"{family}/{version}"
    version = name.rpartition("/")[2]
    target = Target(name, _root(name, options), obstacle=tfds_internals.too_old(version, str(builder.version)))
    pinned: tuple[Target, Any] = (target, None)
    if any(known.match(version) for known in builder.versions):
        pinned = _from_code(functools.partial(make, version=version), text, options)
    can_substitute = options.substitute_versions and pinned[0].obstacle and not current.obstacle
    if can_substitute and not _find_stored(family, version, options):
        current.substitution = f"using version {builder.version} instead of {version}, which this TFDS cannot generate"
        return current, builder
    return pinned


def _find_stored(family: str, wanted: str, options: PrepareOptions) -> str | None:
    """The full name of the newest folder below `family` whose version matches."""
    folder = _root(family, options) / family
    tfds_internals.forget_listings(folder)
    versions = [name for name in files.names(folder) if re.fullmatch(r"\d+\.\d+\.\d+", name)]
    versions = sorted(fnmatch.filter(versions, wanted), key=lambda version: [*map(int, version.split("."))])
    return f"{family}/{versions[-1]}" if versions else None


def _from_builder(builder: Any, options: PrepareOptions) -> tuple[Target, Any]:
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
    target, copy = _from_code(tfds_internals.copier(builder, options.file_format), name, options)
    target.is_copy = True
    return target, copy


def _root(name: str, options: PrepareOptions) -> Path:
    """The user's data_dir, or else the one of TFDS's own that stock `tfds.load` would use."""
    if options.data_dir:
        return files.path(options.data_dir)
    default, *others = (files.path(options.folder("data_dir", root)) for root in tfds_internals.data_dirs())
    return next((root for root in others if (root / name).exists()), default)
