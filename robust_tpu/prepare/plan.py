"""What preparing a dataset would take, found without building it."""

from __future__ import annotations

import importlib
import importlib.util
import json
import sys
import threading
from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple

import psutil

from ..base.blocking import call_with_deadline
from ..base.extras import require
from ..base.meter import Count, Meter
from ..base.output import log
from ..base.storage import is_remote
from ..errors import StallError
from ..units import format_seconds
from . import beam, resources, stalls, tfds_internals, tfds_paths, verify
from .folders import BuildFolders
from .options import PrepareOptions
from .resources import Use, Volume, format_size
from .target import Target, resolve
from .tfds_paths import Path

_import_lock = threading.RLock()  # Two threads that import TFDS or TensorFlow can meet half-made modules.
_unreachable_buckets: set[str] = set()  # A process waits only once for a bucket that does not answer.


class PublicEntry(NamedTuple):
    """What TFDS's public bucket has of a dataset."""

    metadata: Mapping[str, bytes] = {}  # By file name.
    ready_made: Path | None = None  # The folder of a prepared copy.

    def info(self) -> Any:
        """The DatasetInfo proto, which is empty if the bucket has none."""
        return tfds_internals.parse_info(json.loads(self.metadata.get(verify.INFO_FILE, "{}")))


@dataclass
class Plan:
    """The state of a dataset, and what its build needs. Sizes are bytes, and None when unknown."""

    target: Target
    folders: BuildFolders
    condition: verify.Condition
    builder_class: Any = None  # None if no build is planned.
    public_entry: PublicEntry = field(default_factory=PublicEntry)
    download_size: int | None = None
    all_downloads_size: int | None = None  # Of all configs together.
    dataset_size: int | None = None
    uses_beam: bool = False
    direct: bool = False  # Whether shards are written beside the destination, and not on scratch.
    volumes: list[Volume] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)  # What the build may lack.
    obstacles: list[str] = field(default_factory=list)  # What the build does lack.


def make_plan(dataset: Any, options: PrepareOptions, meter: Meter, tidy: bool = False) -> Plan:
    """Plan one dataset. With `tidy`, first remove what killed prepares of it have left."""
    with stalls.count_imports(meter), _import_lock:
        tfds_internals.require_tfds()
        target, builder = resolve(dataset, options)
        if is_remote(target.root):
            require("tensorflow", extra="tensorflow", feature="prepare_tfds")
    if target.substitution:
        meter.note(target.substitution)

    folders = BuildFolders(target, options)
    condition = verify.inspect(target.folder, meter, options.verify, options.max_examples)
    plan = Plan(target, folders, condition)
    is_done = condition.ready and not options.rebuild
    others_use_space = False
    if tidy:
        others_use_space = remove_leftovers(plan, is_done)
    if is_done:
        return plan
    if target.obstacle:
        plan.obstacles.append(f"it cannot be generated: {target.obstacle}")
        return plan

    plan.builder_class = type(builder)
    plan.public_entry = _look_up(builder, options, meter)
    _add_sizes(plan, builder)
    _plan_beam(plan, builder, options)
    _plan_volumes(plan, builder, options)
    _add_space_shortages(plan, as_obstacles=options.check_space and not others_use_space)
    _add_other_needs(plan, builder)
    _add_other_obstacles(plan)
    return plan


def remove_leftovers(plan: Plan, is_done: bool = False, local_only: bool = False) -> bool:
    """Remove what dead prepares have left, if we may. Returns whether live prepares or complete datasets remain.

    If the dataset `is_done`, what was kept for its next build goes too.
    """
    done_with = plan.target.folder if is_done else None
    others_remain = False
    for site in plan.folders.claim_sites():
        if local_only and is_remote(site.folder):
            continue
        try:
            if site.sweep(done_with):
                others_remain = True
            if is_done:
                site.remove_kept_splits(plan.target.folder)
        except Exception as error:  # A ready dataset may well be read-only.
            log.debug("Could not tidy %s: %s", site.folder, error)
    return others_remain


def manual_instructions(builder: Any, folders: BuildFolders) -> str:
    instructions = " ".join(builder.MANUAL_DOWNLOAD_INSTRUCTIONS.split())
    return f"a manual download, into {folders.manual}: {instructions}"


# TFDS's public bucket, which knows sizes and holds some datasets ready-made


def _look_up(builder: Any, options: PrepareOptions, meter: Meter) -> PublicEntry:
    """Ask the public bucket, under a deadline. The entry is empty if the look-up is off or fails."""
    timeout = options.lookup_timeout
    is_in_tfds = type(builder).__module__.startswith("tensorflow_datasets.")
    if options.offline or not timeout or not is_in_tfds:
        return PublicEntry()
    bucket = tfds_internals.public_bucket()
    if bucket is None or bucket in _unreachable_buckets:
        return PublicEntry()

    with meter.count("look-up", "files", extra_seconds=stalls.IMPORT_TIMEOUT + timeout) as count:
        importlib.import_module("tensorflow")  # It reads the bucket. Its import must not use up the deadline.
        name = builder.info.full_name
        try:
            return call_with_deadline(lambda: _fetch_entry(bucket, name, count), timeout, phase="look-up")
        except Exception as error:
            _unreachable_buckets.add(bucket)
            reason = f"no answer in {format_seconds(timeout)}" if isinstance(error, StallError) else error
            meter.note(f"continuing without {bucket}: {reason}. lookup_timeout=0 turns this look-up off")
            return PublicEntry()


def _fetch_entry(bucket: str, name: str, count: Count) -> PublicEntry:
    metadata_folder = tfds_paths.path(bucket, "dataset_info", name)
    metadata = {}
    for file in count.each(tfds_paths.list_names(metadata_folder)):
        metadata[file] = (metadata_folder / file).read_bytes()
    if verify.INFO_FILE not in metadata:
        metadata = {}

    dataset_folder = tfds_paths.path(bucket, "datasets", name)
    if verify.INFO_FILE not in tfds_paths.list_names(dataset_folder):
        return PublicEntry(metadata)
    return PublicEntry(metadata, ready_made=dataset_folder)


# The parts of a plan


def _url_infos(builder: Any) -> list[Any]:
    """The size, checksum and file name of each download that TFDS knows for the builder, in any config."""
    return list((builder.url_infos or {}).values())


def _add_sizes(plan: Plan, builder: Any) -> None:
    info = plan.public_entry.info()
    plan.dataset_size = sum(split.num_bytes for split in info.splits) or None
    plan.all_downloads_size = sum(int(url_info.size) for url_info in _url_infos(builder)) or None
    if info.download_size:
        plan.download_size = info.download_size
    elif len(builder.BUILDER_CONFIGS) < 2:
        plan.download_size = plan.all_downloads_size


def _plan_beam(plan: Plan, builder: Any, options: PrepareOptions) -> None:
    runner = beam.runner_name(options)
    plan.uses_beam = runner is not None or beam.is_used_by(builder)
    if not plan.uses_beam:
        return
    if not beam.is_installed():
        plan.needs.append('Apache Beam, which is not installed: install the "beam" extra')
    elif runner is None:
        _plan_beam_in_memory(plan)
    elif beam.is_remote_runner(runner):
        _plan_remote_beam(plan, runner, options)


def _plan_beam_in_memory(plan: Plan) -> None:
    if plan.dataset_size and plan.dataset_size > psutil.virtual_memory().total:
        size = format_size(plan.dataset_size)
        plan.obstacles.append(f"it needs a Beam runner: without one, all {size} would be held in this machine's memory")
    else:
        plan.needs.append("Beam. No runner is given, so it runs in one process, in memory: fit only for small datasets")


def _plan_remote_beam(plan: Plan, runner: str, options: PrepareOptions) -> None:
    """Workers on other machines cannot see scratch, so the downloads and the shards go to the data_dir."""
    plan.direct = True
    plan.folders = BuildFolders(plan.target, options, share_cache=True)
    if options.offline or options.direct is False:
        plan.obstacles.append(f"the workers of {runner} cannot work with offline=True or direct=False")
    if "dataflow" in runner.lower() and not is_remote(plan.target.root):
        plan.obstacles.append(f"the workers of {runner} cannot write to a local data_dir: use a bucket")


def _plan_volumes(plan: Plan, builder: Any, options: PrepareOptions) -> None:
    """Choose where the shards are written, and find what each local disk must hold."""
    folders = plan.folders
    inputs = [_download_use(plan, builder), Use("extraction", folders.scratch, size=None)]
    output_size = plan.dataset_size if options.max_examples is None else None

    through_scratch = resources.volumes([*inputs, Use("output", folders.scratch, output_size)])
    overflows_scratch = output_size is not None and not all(volume.fits for volume in through_scratch)
    prefers_direct = overflows_scratch if options.direct is None else options.direct
    if prefers_direct or not is_remote(folders.destination):
        plan.direct = True

    if plan.direct:
        plan.volumes = resources.volumes([*inputs, Use("output", folders.destination, output_size)])
    else:
        plan.volumes = through_scratch


def _download_use(plan: Plan, builder: Any) -> Use:
    folders = plan.folders
    manual_files = [folders.manual / url_info.filename for url_info in _url_infos(builder) if url_info.filename]
    cached = resources.local_bytes([folders.downloads, folders.partial, *manual_files])
    size = plan.download_size
    if builder.MANUAL_DOWNLOAD_INSTRUCTIONS:  # The size may include files that the user fetches by hand.
        size = None
    return Use("download", folders.cache, size, cached)


def _add_space_shortages(plan: Plan, as_obstacles: bool) -> None:
    for volume in plan.volumes:
        if volume.fits:
            continue
        need = f"more disk space on {volume}"
        if as_obstacles:
            plan.obstacles.append(f"it needs {need}. Free some, or pass another scratch_dir or check_space=False")
        else:
            plan.needs.append(need)


def _add_other_needs(plan: Plan, builder: Any) -> None:
    if builder.MANUAL_DOWNLOAD_INSTRUCTIONS and not tfds_paths.list_names(plan.folders.manual):
        plan.needs.append(manual_instructions(builder, plan.folders))
    warning = resources.open_files_warning(plan.dataset_size)
    if warning:
        plan.needs.append(warning)


def _add_other_obstacles(plan: Plan) -> None:
    if "tensorflow" not in sys.modules and importlib.util.find_spec("tensorflow") is None:
        plan.obstacles.append('TFDS needs TensorFlow to build it: install the "tensorflow" extra, or your own build')
    written_folders = {"data_dir": plan.target.folder.parent, "scratch_dir": plan.folders.scratch}
    for argument, folder in written_folders.items():
        if not is_remote(folder) and not resources.is_writable(folder):
            plan.obstacles.append(f"{folder} cannot be written. Pass another {argument}, or change its permissions")
