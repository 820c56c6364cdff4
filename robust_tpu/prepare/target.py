"""Turns a name, a builder class or a builder into the dataset that is meant, without touching its folder."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import inspect
import re
import tempfile
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

from ..base import arguments
from ..errors import PrepareError, RobustTPUError
from . import tfds_internals, tfds_paths
from .error_reports import last_builder_frame
from .options import PrepareOptions
from .tfds_paths import Path

BuilderFactory = Callable[..., Any]  # Takes `data_dir`, and returns a builder.
_VERSION = r"\d+\.\d+\.\d+"
_VERSION_WITH_WILDCARDS = r"(\d+|\*)(\.(\d+|\*)){2}"


@dataclass
class Target:
    """One version of one config of a dataset, in one data_dir."""

    name: str  # As in "glue/cola/2.0.0".
    root: Path  # The data_dir.
    make_builder: BuilderFactory | None = None
    obstacle: str = ""  # Why the dataset cannot be generated.
    substitution: str = ""  # Says which version this one stands in for.
    is_copy: bool = False  # Whether `make_builder` copies the user's builder.

    @property
    def folder(self) -> Path:
        return self.root / self.name


class Resolved(NamedTuple):
    target: Target
    builder: Any = None  # Only to ask about the target's needs. None if no code can generate the target.


def resolve(dataset: Any, options: PrepareOptions) -> Resolved:
    """Find what `dataset` means. If it is a builder, `options.data_dir` becomes the builder's data_dir."""
    import tensorflow_datasets as tfds

    kwargs = dict(options.builder_kwargs or {})
    if options.file_format is not None:
        kwargs["file_format"] = options.file_format
    with tfds_internals.without_public_bucket():
        if isinstance(dataset, tfds.core.DatasetBuilder):
            return _from_builder(dataset, options)
        if inspect.isclass(dataset) and issubclass(dataset, tfds.core.DatasetBuilder):
            return _from_factory(functools.partial(dataset, **kwargs), dataset.__name__, options)
        if not isinstance(dataset, str):
            rule = "is not a TFDS name, builder class or builder"
            arguments.refuse("dataset", dataset, rule, "For example, pass 'glue/cola'.")
        return _from_name(dataset.strip(), kwargs, options)


def all_configs(text: str) -> list[str]:
    """A name for each config of a dataset. If the dataset has no configs, or `text` names a config, only `text`."""
    tfds_internals.require_tfds()
    match = re.fullmatch(r"(?P<dataset>[A-Za-z]\w*)(?P<version>:[\d.*]+)?", _with_version_colon(text.strip()))
    if not match:
        return [text]
    name, _ = tfds_internals.parse_name(match["dataset"], {})
    configs = _config_names(tfds_internals.builder_class(name))
    if not configs:
        return [text]
    version = match["version"] or ""
    return [f"{match['dataset']}/{config}{version}" for config in configs]


def load(dataset: Any, target: Target) -> Any:
    """The builder of a ready dataset. If `dataset` is a builder, it is brought up to date and returned."""
    import tensorflow_datasets as tfds

    tfds_internals.forget_listings(target.folder)
    try:
        with tfds_internals.without_public_bucket():
            if isinstance(dataset, tfds.core.DatasetBuilder):
                tfds_internals.reload_info(dataset)
                return dataset
            if target.make_builder is None:
                return tfds.builder_from_directory(target.folder)
            return target.make_builder(data_dir=str(target.root))
    except (ValueError, AssertionError) as error:
        raise PrepareError(
            f"{target.folder} is complete, but does not fit the builder or its arguments: {error}\n"
            "If the builder has changed, give it a new VERSION. For another file format, use another data_dir."
        ) from error


def _from_factory(make_builder: BuilderFactory, label: str, options: PrepareOptions) -> Resolved:
    """`label` names the dataset in an error."""
    with tempfile.TemporaryDirectory() as empty_folder:  # A builder cannot be constructed on a corrupt folder.
        try:
            builder = make_builder(data_dir=empty_folder)
        except RobustTPUError:
            raise
        except Exception as error:
            rule = f"cannot be constructed: {type(error).__name__}: {error}"
            fix = f"Check the config, the version and builder_kwargs.{last_builder_frame(error)}"
            arguments.refuse("dataset", label, rule, fix)
    name = builder.info.full_name
    target = Target(name, _data_dir_for(name, options), make_builder, tfds_internals.why_no_agreement(builder))
    return Resolved(target, builder)


def _from_builder(builder: Any, options: PrepareOptions) -> Resolved:
    name = builder.info.full_name
    folder = str(tfds_paths.path(builder.data_dir))
    if not folder.endswith(f"/{name}"):
        arguments.refuse("dataset", folder, f"is not a folder of the form DATA_DIR/{name}", "Pass the dataset's name.")
    root = options.checked_folder("data_dir", folder[: -len(name)])
    if options.data_dir not in (None, root):
        arguments.refuse("data_dir", options.data_dir, f"differs from the builder's own, {root}", "Leave it out.")
    if options.builder_kwargs:
        arguments.refuse("builder_kwargs", options.builder_kwargs, "the builder is already made", "Leave it out.")
    options.data_dir = root

    if tfds_internals.is_read_only(builder):
        unversioned, _, version = name.rpartition("/")
        return _from_name(f"{unversioned}:{version}", {}, options)
    resolved = _from_factory(tfds_internals.builder_copier(builder, options.file_format), name, options)
    resolved.target.is_copy = True
    return resolved


def _from_name(text: str, kwargs: dict[str, Any], options: PrepareOptions) -> Resolved:
    import tensorflow_datasets as tfds

    try:
        name, kwargs = tfds_internals.parse_name(_with_version_colon(text), kwargs)
    except (ValueError, TypeError) as error:
        rule = str(error).splitlines()[0]
        arguments.refuse("dataset", text, rule, "Write NAME, NAME/CONFIG or NAME/CONFIG:VERSION.")

    if ":" in name:  # A community dataset, whose code TFDS fetches.
        if options.offline:
            arguments.refuse("dataset", text, "cannot be looked up with offline=True", "Pass its builder class.")
        return _from_factory(functools.partial(tfds.builder, name, **kwargs), text, options)

    cls = tfds_internals.builder_class(name)
    config = kwargs.get("config")
    is_unknown_config = isinstance(config, str) and config not in _config_names(cls)
    if cls is None or is_unknown_config:  # As in tfds.load, files that are there need no code.
        unversioned = f"{name}/{config}" if config else name
        stored = _find_stored(unversioned, str(kwargs.get("version", "*.*.*")), options)
        if stored:
            return Resolved(Target(stored, _data_dir_for(stored, options), obstacle="no imported builder makes it"))
    if cls is None:
        arguments.refuse("dataset", text, "is not a known dataset", _fix_for_unknown_name(name))

    if kwargs.get("version") in (None, "experimental_latest"):
        return _from_factory(functools.partial(cls, **kwargs), text, options)
    version = str(kwargs.pop("version"))
    return _from_pinned_version(functools.partial(cls, **kwargs), version, text, options)


def _fix_for_unknown_name(name: str) -> str:
    import tensorflow_datasets as tfds

    fix = "For your own, import its module first."
    similar = difflib.get_close_matches(name, tfds.list_builders(with_community_datasets=False))
    if similar:
        return f"Did you mean {' or '.join(similar)}? {fix}"
    return fix


def _from_pinned_version(make_builder: BuilderFactory, version: str, text: str, options: PrepareOptions) -> Resolved:
    """The pinned version. If it is neither stored nor buildable, the current version may stand in on request."""
    if not re.fullmatch(_VERSION_WITH_WILDCARDS, version):
        arguments.refuse("dataset", text, f"{version} is not a version", "Write one such as 1.0.0 or 1.*.*.")
    current = _from_factory(make_builder, text, options)
    current_version = str(current.builder.version)
    unversioned = current.target.name.rpartition("/")[0]
    if "*" in version:
        stored = _find_stored(unversioned, version, options)
        if stored:
            version = stored.rpartition("/")[2]

    if any(supported.match(version) for supported in current.builder.versions):
        pinned = _from_factory(functools.partial(make_builder, version=version), text, options)
    else:
        name = f"{unversioned}/{version}"
        obstacle = tfds_internals.old_version_obstacle(version, current_version)
        pinned = Resolved(Target(name, _data_dir_for(name, options), obstacle=obstacle))

    only_current_is_buildable = pinned.target.obstacle and not current.target.obstacle
    if options.substitute_versions and only_current_is_buildable and not _find_stored(unversioned, version, options):
        current.target.substitution = (
            f"using version {current_version} instead of {version}, which this TFDS cannot generate"
        )
        return current
    return pinned


def _with_version_colon(text: str) -> str:
    """Turn a name as we print it, glue/cola/2.0.0, into the form that TFDS parses, glue/cola:2.0.0."""
    match = re.fullmatch(rf"([^:]+)/({_VERSION})", text)
    if not match:
        return text
    unversioned, version = match.groups()
    has_config = "/" in unversioned
    if not has_config and version in _config_names(tfds_internals.builder_class(unversioned)):
        return text  # Some configs are named like versions.
    return f"{unversioned}:{version}"


def _config_names(builder_class: Any) -> list[str]:
    if builder_class is None:
        return []
    return [config.name for config in builder_class.BUILDER_CONFIGS]


def _find_stored(unversioned: str, version_pattern: str, options: PrepareOptions) -> str | None:
    """The full name of the newest stored version that matches. `unversioned` is a name such as "glue/cola"."""
    folder = _data_dir_for(unversioned, options) / unversioned
    tfds_internals.forget_listings(folder)
    versions = [name for name in tfds_paths.list_names(folder) if re.fullmatch(_VERSION, name)]
    matching = fnmatch.filter(versions, version_pattern)
    if not matching:
        return None
    newest = sorted(matching, key=_version_numbers)[-1]
    return f"{unversioned}/{newest}"


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]


def _data_dir_for(name: str, options: PrepareOptions) -> Path:
    """The user's data_dir, or else the data_dir in which stock `tfds.load` would look for `name`."""
    if options.data_dir:
        return tfds_paths.path(options.data_dir)
    default, *added = [tfds_paths.path(options.checked_folder("data_dir", root)) for root in tfds_internals.data_dirs()]
    for root in added:
        if (root / name).exists():
            return root
    return default
