"""`robust-tpu prepare`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Optional, TextIO, Tuple

from ..adapters.t5 import mixtures
from ..adapters.t5.mixtures import Sources
from ..base import arguments
from ..base.extras import import_user_module, require
from ..base.progress import STYLES
from ..base.storage import is_remote
from ..datafiles.tfrecord import TFRECORD, tfds_format
from ..errors import EXIT_BAD_DATA, RobustTPUError
from ..prepare import options as defaults, process, scratch, stalls
from ..prepare.api import prepare, reporting
from ..prepare.options import PrepareOptions
from ..prepare.places import scratch_root
from ..prepare.plan import Plan, make_plan
from ..prepare.resources import format_size
from ..prepare.target import all_configs
from .durations import duration

EXIT_NOT_READY = 1
FORMAT_VERSION = 1
Request = Tuple[str, Optional[str]]  # A dataset's name, and the data_dir that its task names.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("datasets", nargs="*", metavar="NAME", help="a TFDS name, such as glue/cola:2.0.0")
    add("--mixture", action="append", default=[], metavar="NAME", help="the datasets of a seqio mixture or task")
    add("--module-import", action="append", default=[], metavar="MODULE", help="defines builders or mixtures")
    add("--all-configs", action="store_true", help="prepare every config of each NAME that names none")
    add("--substitute-versions", action="store_true", help="use the current version if a pinned one cannot be built")
    add("--jobs", type=int, default=1, metavar="N", help="datasets to prepare at once (default: %(default)s)")
    add("--data-dir", metavar="DIR", help="a folder or a bucket (default: a task's own, or TFDS's)")
    add(
        "--plan",
        action="store_true",
        help="build nothing; exit 0 if all are ready, 1 if not, 65 if one cannot be built",
    )
    add("--progress", choices=STYLES, default="auto", help="json writes events and plans to stdout")
    add(
        "--report-every",
        type=duration,
        default=10.0,
        metavar="S",
        help="seconds between reports (default: %(default)g)",
    )
    add(
        "--stall-timeout",
        type=duration,
        default=defaults.STALL_TIMEOUT,
        metavar="S",
        help="seconds without progress before the build is ended (default: %(default)g)",
    )
    add("--retries", type=int, default=defaults.RETRIES, metavar="N", help="per download (default: %(default)s)")
    add("--offline", action="store_true", help="make no network call")
    add(
        "--lookup-timeout",
        type=duration,
        default=defaults.LOOKUP_TIMEOUT,
        metavar="S",
        help="seconds to wait for TFDS's public bucket; 0 skips it",
    )
    add("--scratch-dir", metavar="DIR", help="a local folder for downloads and extraction")
    add("--show-scratch", action="store_true", help="list the scratch space of each NAME, or of all; build nothing")
    add("--clear-scratch", action="store_true", help="delete that scratch space; build nothing")
    add("--manual-dir", metavar="DIR", help="files downloaded by hand (default: DATA_DIR/downloads/manual)")
    add("--direct", action="store_true", default=None, help="write shards straight to the bucket")
    add("--no-check-space", action="store_false", dest="check_space", help="start even if a disk seems too small")
    add("--verify", choices=defaults.VERIFY, default="sizes", help="records reads every record (default: sizes)")
    add("--file-format", help="tfrecord (the default), array_record or parquet")
    add("--beam-runner", metavar="NAME", help="such as DataflowRunner")
    add("--beam-option", action="append", metavar="KEY=VALUE", help="a Beam pipeline option; may be repeated")


def run(args: argparse.Namespace) -> int:
    """Work through every dataset, whatever becomes of the others. The exit code is that of the first failure."""
    beam_options = args.beam_option and [f"--{option.lstrip('-')}" for option in args.beam_option]
    options = arguments.collect(PrepareOptions, {**vars(args), "beam_options": beam_options})
    jobs = arguments.integer("--jobs", args.jobs)
    if args.show_scratch or args.clear_scratch:
        return _scratch(options, args)
    if not args.datasets and not args.mixture:
        arguments.refuse("NAME", None, "no dataset is named", "Give a TFDS name, or --mixture.")
    workers = 0 if args.plan else min(jobs, len(set(map(_dataset_of, args.datasets))) or 1)
    is_slow_to_plan = bool(args.mixture) or is_remote(options.data_dir or "")  # Then this process imports TensorFlow.
    with process.reusing_workers(workers, options.offline, preload_tensorflow=is_slow_to_plan):
        found = _mixtures(args)
        codes = _handle_all(_datasets(found, args), jobs, options, args)
    codes += [_check_files(name, sources, options, args) for name, sources in found.items()]
    return next((code for code in codes if code > EXIT_NOT_READY), max(codes, default=0))


def _mixtures(args: argparse.Namespace) -> dict[str, Sources]:
    """Import the user's modules, and find what each mixture reads."""
    if args.module_import and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # As `python -m` does.
    found = {name: mixtures.mixture_sources(name, args.module_import) for name in args.mixture}
    for name, sources in found.items():
        for source in sources.uninspectable:
            print(f"{name}: cannot inspect {source}, so its data is neither checked nor prepared", file=sys.stderr)
    for module in args.module_import:
        import_user_module(module)
    return found


def _datasets(found: dict[str, Sources], args: argparse.Namespace) -> list[Request]:
    names = [config for name in args.datasets for config in (all_configs(name) if args.all_configs else [name])]
    of_tasks = [request for sources in found.values() for request in sources.datasets]
    return list(dict.fromkeys([*((name, None) for name in names), *of_tasks]))


def _dataset_of(name: str) -> str:
    return re.split("[/:]", name.strip())[0]


def _handle_all(requests: list[Request], jobs: int, options: PrepareOptions, args: argparse.Namespace) -> list[int]:
    """Each request's exit code. The configs of one dataset share its downloads, so they go one after another."""
    if jobs == 1:
        return [_handle(request, options, args) for request in requests]
    codes: dict[Request, int] = {}

    def handle_dataset(dataset: str) -> None:
        codes.update((one, _handle(one, options, args)) for one in requests if _dataset_of(one[0]) == dataset)

    try:
        with ThreadPoolExecutor(jobs) as pool:
            try:
                list(pool.map(handle_dataset, dict.fromkeys(_dataset_of(name) for name, _ in requests)))
            finally:
                stalls.interrupted.set()
    finally:
        stalls.interrupted.clear()
    return [codes[request] for request in requests]


def _handle(request: Request, options: PrepareOptions, args: argparse.Namespace) -> int:
    name, data_dir = request
    options = dataclasses.replace(options, data_dir=options.data_dir or data_dir)
    try:
        return (_plan if args.plan else _prepare)(name, options, args)
    except RobustTPUError as error:
        _print(f"{type(error).__name__}: {error}", sys.stderr)
        return error.exit_code


def _prepare(name: str, options: PrepareOptions, args: argparse.Namespace) -> int:
    with reporting(name, options, args.progress, args.report_every) as reporter:
        builder = prepare(name, options, reporter)
    if args.progress != "json":
        _print(f"{builder.info.full_name}: ready in {builder.data_dir}{_unless_tfrecord(tfds_format(builder))}")
    return 0


def _plan(name: str, options: PrepareOptions, args: argparse.Namespace) -> int:
    with reporting(name, options, args.progress, args.report_every) as reporter:
        plan = stalls.call(reporter, lambda meter: make_plan(name, options, meter))
    _print(json.dumps(_record(plan)) if args.progress == "json" else _describe(plan))
    return EXIT_BAD_DATA if plan.obstacles else 0 if plan.condition.ready else EXIT_NOT_READY


def _check_files(name: str, sources: Sources, options: PrepareOptions, args: argparse.Namespace) -> int:
    """With --plan, look for the data files and vocabularies that a mixture's tasks name."""
    if not args.plan or not sources.files:
        return 0
    with reporting(name, options, args.progress, args.report_every) as reporter:
        obstacles = stalls.call(reporter, lambda meter: mixtures.missing_files(sources.files, options.offline, meter))
    if args.progress == "json":
        _print(json.dumps({"version": FORMAT_VERSION, "mixture": name, "obstacles": obstacles}))
    else:
        state = "files are missing" if obstacles else "no file is missing"
        _print("\n".join([f"{name}: {state}", *(f"  blocked: {obstacle}" for obstacle in obstacles)]))
    return EXIT_BAD_DATA if obstacles else 0


def _scratch(options: PrepareOptions, args: argparse.Namespace) -> int:
    """List or clear scratch. The exit code is 1 if some could not be cleared because a prepare is using it."""
    if args.mixture or args.plan:
        flag = "--clear-scratch" if args.clear_scratch else "--show-scratch"
        arguments.refuse(flag, True, "cannot be combined with --mixture or --plan", "Name datasets, or none for all.")
    require("etils.epath", extra="tfds", feature="prepare")
    entries = scratch.entries(options, set(map(_dataset_of, args.datasets)))
    for entry in entries:
        state = "in use" if entry.in_use else "cleared" if args.clear_scratch else "unused"
        if state == "cleared":
            scratch.clear(entry)
        record = {"scratch": str(entry.folder), "size": entry.size, "state": state}
        text = f"{entry.dataset}: {format_size(entry.size)} in {entry.folder} ({state})"
        _print(json.dumps({"version": FORMAT_VERSION, **record}) if args.progress == "json" else text)
    if not entries:
        _print(f"No scratch to show in {scratch_root(options)}", sys.stderr)
    return EXIT_NOT_READY if args.clear_scratch and any(entry.in_use for entry in entries) else 0


def _print(text: str, stream: TextIO | None = None) -> None:
    print(f"{text}\n", end="", file=stream, flush=True)  # One write, as other jobs share the stream.


def _record(plan: Plan) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "dataset": plan.target.name,
        **plan.condition._asdict(),
        "destination": str(plan.target.folder),
        "substitution": plan.target.substitution,
        **{key: getattr(plan, key) for key in ("download_size", "dataset_size", "uses_beam", "needs", "obstacles")},
    }


def _describe(plan: Plan) -> str:
    reason = f" ({plan.condition.reason})" if plan.condition.reason else ""
    state = f"{plan.condition.state}{reason}{_unless_tfrecord(plan.condition.file_format)}"
    rows = [("destination", str(plan.target.folder))]
    if plan.target.substitution:
        rows.append(("substitution", plan.target.substitution))
    if plan.builder_class is not None:
        download = format_size(plan.download_size)
        if plan.download_size is None and plan.all_downloads_size:
            download = f"at most {format_size(plan.all_downloads_size)} (all configs together)"
        rows += [("download", download), ("output", format_size(plan.dataset_size))]
    rows += [("disk", str(volume)) for volume in plan.volumes]
    rows += [("needs", need) for need in plan.needs] + [("blocked", obstacle) for obstacle in plan.obstacles]
    return "\n".join([f"{plan.target.name}: {state}", *(f"  {k}: {v}" for k, v in rows)])


def _unless_tfrecord(file_format: str | None) -> str:
    return "" if file_format in (None, TFRECORD) else f", stored as {file_format}"
