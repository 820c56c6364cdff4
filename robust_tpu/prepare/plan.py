"""What preparing a dataset would take, found without building it."""

from __future__ import annotations

import importlib.util
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

import psutil

from ..base.extras import require
from ..base.meter import Meter
from ..base.output import log
from ..base.storage import is_remote
from . import beam, files, resources, stalls, tfds_internals, verify
from .lookup import Published, look_up
from .options import PrepareOptions
from .places import Places
from .resources import Use, Volume, format_size
from .target import Target, resolve

_importing = threading.RLock()  # Two threads that import TFDS's or TensorFlow's modules can meet half-made ones.


@dataclass
class Plan:
    """Sizes are bytes, and None when unknown."""

    target: Target
    places: Places
    condition: verify.Condition
    builder_class: Any = None
    published: Published = field(default_factory=Published)
    download_size: int | None = None
    all_downloads_size: int | None = None  # Of all configs together.
    dataset_size: int | None = None
    uses_beam: bool = False
    direct: bool = False  # Whether shards are written beside the destination, and not on scratch.
    volumes: list[Volume] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)  # What it may lack.
    obstacles: list[str] = field(default_factory=list)  # What it does lack.


def make_plan(dataset: Any, options: PrepareOptions, meter: Meter, tidy: bool = False) -> Plan:
    """Plan one dataset. With `tidy`, first remove what killed prepares of it have left."""
    with stalls.starting(meter):
        with _importing:
            tfds_internals.require_tfds()
            target, builder = resolve(dataset, options)
            if is_remote(target.root):
                require("tensorflow", extra="tensorflow", feature="prepare_tfds")
    if target.substitution:
        meter.note(target.substitution)
    plan = Plan(
        target, Places.of(target, options), verify.inspect(target.folder, meter, options.verify, options.max_examples)
    )
    is_done = plan.condition.ready and not options.rebuild
    others_use_space = tidy and sweep(plan, is_done)
    if is_done:
        return plan
    if target.obstacle:
        plan.obstacles.append(f"it cannot be generated: {target.obstacle}")
        return plan
    plan.builder_class, plan.published = type(builder), look_up(builder, options, meter)
    _find_sizes(plan, builder)
    _plan_beam(plan, builder, options)
    _plan_space(plan, builder, options, strict=options.check_space and not others_use_space)
    _find_other_needs(plan, builder)
    _find_other_obstacles(plan)
    return plan


def sweep(plan: Plan, is_done: bool = False, local_only: bool = False) -> bool:
    """Remove what dead prepares have left, if we may. Returns whether live ones or complete datasets remain."""
    remain = False
    for site in plan.places.sites():
        try:
            if not (local_only and is_remote(site.folder)):
                remain |= bool(site.sweep(plan.target.folder if is_done else None))
            if is_done and not is_remote(site.folder):
                files.remove_folder(site.kept_splits(plan.target.folder))
        except Exception as error:  # A ready dataset may well be read-only.
            log.debug("Could not tidy %s: %s", site.folder, error)
    return remain


def _find_sizes(plan: Plan, builder: Any) -> None:
    info = plan.published.info()
    plan.dataset_size = sum(split.num_bytes for split in info.splits) or None
    plan.all_downloads_size = sum(int(url.size) for url in (builder.url_infos or {}).values()) or None
    plan.download_size = info.download_size or (plan.all_downloads_size if len(builder.BUILDER_CONFIGS) < 2 else None)


def _plan_beam(plan: Plan, builder: Any, options: PrepareOptions) -> None:
    runner = beam.runner_name(options)
    plan.uses_beam = runner is not None or beam.is_used_by(builder)
    if not plan.uses_beam:
        return
    if not beam.is_installed():
        plan.needs.append('Apache Beam, which is not installed: install the "beam" extra')
    elif runner is None and (plan.dataset_size or 0) > psutil.virtual_memory().total:
        size = format_size(plan.dataset_size)
        plan.obstacles.append(f"it needs a Beam runner: without one, all {size} would be held in this machine's memory")
    elif runner is None:
        plan.needs.append("Beam. No runner is given, so it runs in one process, in memory: fit only for small datasets")
    elif beam.is_remote_runner(runner):
        plan.direct, plan.places = True, Places.of(plan.target, options, shared=True)
        if options.offline or options.direct is False:
            plan.obstacles.append(f"the workers of {runner} cannot work with offline=True or direct=False")
        if "dataflow" in runner.lower() and not is_remote(plan.target.root):
            plan.obstacles.append(f"the workers of {runner} cannot write to a local data_dir: use a bucket")


def _plan_space(plan: Plan, builder: Any, options: PrepareOptions, strict: bool) -> None:
    places, size = plan.places, plan.dataset_size if options.max_examples is None else None
    manual = [places.manual / url.filename for url in (builder.url_infos or {}).values() if url.filename]
    cached = resources.local_bytes([places.downloads, places.partial, *manual])
    download = None if builder.MANUAL_DOWNLOAD_INSTRUCTIONS else plan.download_size  # That may count manual files.
    inputs = [Use("download", places.cache, download, cached), Use("extraction", places.scratch, None)]
    on_scratch = resources.volumes([*inputs, Use("output", places.scratch, size)])
    too_large = options.direct is None and size is not None and not all(volume.fits for volume in on_scratch)
    plan.direct = plan.direct or bool(options.direct) or too_large or not is_remote(places.destination)
    plan.volumes = resources.volumes([*inputs, Use("output", places.destination, size)]) if plan.direct else on_scratch
    for volume in plan.volumes:
        if not volume.fits:
            text = f"more disk space on {volume}"
            if strict:
                plan.obstacles.append(f"it needs {text}. Free some, or pass another scratch_dir or check_space=False")
            else:
                plan.needs.append(text)


def _find_other_needs(plan: Plan, builder: Any) -> None:
    if builder.MANUAL_DOWNLOAD_INSTRUCTIONS and not files.names(plan.places.manual):
        plan.needs.append(manual_instructions(builder, plan.places))
    warning = resources.open_files_warning(plan.dataset_size)
    if warning:
        plan.needs.append(warning)


def _find_other_obstacles(plan: Plan) -> None:
    if "tensorflow" not in sys.modules and importlib.util.find_spec("tensorflow") is None:
        plan.obstacles.append('TFDS needs TensorFlow to build it: install the "tensorflow" extra, or your own build')
    for argument, folder in (("data_dir", plan.target.folder.parent), ("scratch_dir", plan.places.scratch)):
        if not is_remote(folder) and not resources.is_writable(folder):
            plan.obstacles.append(f"{folder} cannot be written. Pass another {argument}, or change its permissions")


def manual_instructions(builder: Any, places: Places) -> str:
    return f"a manual download, into {places.manual}: {' '.join(builder.MANUAL_DOWNLOAD_INSTRUCTIONS.split())}"
