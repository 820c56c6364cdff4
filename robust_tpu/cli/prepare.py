"""`robust-tpu prepare`: build or plan TFDS datasets, or list and clear their scratch space."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..adapters.t5 import mixtures
from ..adapters.t5.mixtures import Sources
from ..base import arguments
from ..base.extras import import_user_module, require
from ..base.progress import STYLES, print_line
from ..base.storage import is_remote
from ..datafiles.tfrecord import TFRECORD, tfds_format
from ..errors import EXIT_BAD_DATA, RobustTPUError
from ..prepare import folders, process, stalls
from ..prepare.api import prepare, reporting
from ..prepare.options import LOOKUP_TIMEOUT, RETRIES, STALL_TIMEOUT, VERIFY, PrepareOptions
from ..prepare.plan import Plan, make_plan
from ..prepare.resources import format_size
from ..prepare.target import all_configs
from .durations import duration

EXIT_NOT_READY = 1
FORMAT_VERSION = 1


class _Request(NamedTuple):
    """One dataset to prepare."""

    name: str
    data_dir: str | None = None  # The data_dir that the dataset's seqio task names.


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
        default=STALL_TIMEOUT,
        metavar="S",
        help="seconds without progress before the build is ended (default: %(default)g)",
    )
    add("--retries", type=int, default=RETRIES, metavar="N", help="per download (default: %(default)s)")
    add("--offline", action="store_true", help="make no network call")
    add(
        "--lookup-timeout",
        type=duration,
        default=LOOKUP_TIMEOUT,
        metavar="S",
        help="seconds to wait for TFDS's public bucket; 0 skips it",
    )
    add("--scratch-dir", metavar="DIR", help="a local folder for downloads and extraction")
    add("--show-scratch", action="store_true", help="list the scratch space of each NAME, or of all; build nothing")
    add("--clear-scratch", action="store_true", help="delete that scratch space; build nothing")
    add("--manual-dir", metavar="DIR", help="files downloaded by hand (default: DATA_DIR/downloads/manual)")
    add("--direct", action="store_true", default=None, help="write shards straight to the bucket")
    add("--no-check-space", action="store_false", dest="check_space", help="start even if a disk seems too small")
    add("--verify", choices=VERIFY, default="sizes", help="records reads every record (default: sizes)")
    add("--file-format", help="tfrecord (the default), array_record or parquet")
    add("--beam-runner", metavar="NAME", help="such as DataflowRunner")
    add("--beam-option", action="append", metavar="KEY=VALUE", help="a Beam pipeline option; may be repeated")


def run(args: argparse.Namespace) -> int:
    """Work through every dataset, whatever becomes of the others."""
    options = _collect_options(args)
    jobs = arguments.integer("--jobs", args.jobs)
    if args.show_scratch or args.clear_scratch:
        return _show_or_clear_scratch(options, args)
    if not args.datasets and not args.mixture:
        arguments.refuse("NAME", None, "no dataset is named", "Give a TFDS name, or --mixture.")

    # For a mixture or a bucket, planning imports TensorFlow. The build processes can import it at the same time.
    is_slow_to_plan = bool(args.mixture) or is_remote(options.data_dir or "")
    with process.reusing_workers(_worker_count(jobs, args), options.offline, preload_tensorflow=is_slow_to_plan):
        sources_by_mixture = _load_modules_and_mixtures(args)
        requests = _list_requests(sources_by_mixture, args)
        if jobs == 1:
            exit_codes = [_handle(request, options, args) for request in requests]
        else:
            exit_codes = _handle_in_parallel(requests, jobs, options, args)

    for name, sources in sources_by_mixture.items():
        if args.plan and sources.files:
            exit_codes.append(_check_mixture_files(name, sources, options, args))
    return _overall_exit_code(exit_codes)


def _collect_options(args: argparse.Namespace) -> PrepareOptions:
    beam_options = None
    if args.beam_option:
        beam_options = [f"--{option.lstrip('-')}" for option in args.beam_option]
    return arguments.collect(PrepareOptions, {**vars(args), "beam_options": beam_options})


def _worker_count(jobs: int, args: argparse.Namespace) -> int:
    """How many build processes to start ahead of need."""
    if args.plan:
        return 0
    datasets = {_bare_name(name) for name in args.datasets}
    return min(jobs, max(len(datasets), 1))


def _overall_exit_code(exit_codes: list[int]) -> int:
    """The code of the first failure. Without a failure, whether any dataset is not ready."""
    for code in exit_codes:
        if code > EXIT_NOT_READY:
            return code
    return max(exit_codes, default=0)


# Finding the datasets


def _load_modules_and_mixtures(args: argparse.Namespace) -> dict[str, Sources]:
    """Import the user's modules, and find what each mixture reads."""
    if args.module_import and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # As `python -m` does.
    sources_by_mixture = {name: mixtures.mixture_sources(name, args.module_import) for name in args.mixture}
    for name, sources in sources_by_mixture.items():
        for source in sources.uninspectable:
            print(f"{name}: cannot inspect {source}, so its data is neither checked nor prepared", file=sys.stderr)
    for module in args.module_import:
        import_user_module(module)
    return sources_by_mixture


def _list_requests(sources_by_mixture: dict[str, Sources], args: argparse.Namespace) -> list[_Request]:
    """The named datasets and then those of the mixtures, each once."""
    requests = []
    for name in args.datasets:
        names = all_configs(name) if args.all_configs else [name]
        requests += [_Request(name) for name in names]
    for sources in sources_by_mixture.values():
        requests += [_Request(name, data_dir) for name, data_dir in sources.datasets]
    return list(dict.fromkeys(requests))


def _bare_name(name: str) -> str:
    """A dataset's name without its config and version."""
    return re.split("[/:]", name.strip())[0]


# Preparing and planning. Each function returns an exit code.


def _handle_in_parallel(
    requests: list[_Request], jobs: int, options: PrepareOptions, args: argparse.Namespace
) -> list[int]:
    """Each request's exit code. The configs of one dataset share its downloads, so they go one after another."""
    requests_by_dataset: dict[str, list[_Request]] = {}
    for request in requests:
        requests_by_dataset.setdefault(_bare_name(request.name), []).append(request)
    exit_codes: dict[_Request, int] = {}

    def handle_in_turn(requests_of_dataset: list[_Request]) -> None:
        for request in requests_of_dataset:
            exit_codes[request] = _handle(request, options, args)

    try:
        with ThreadPoolExecutor(jobs) as pool:
            try:
                list(pool.map(handle_in_turn, requests_by_dataset.values()))
            finally:
                stalls.interrupted.set()  # After Ctrl-C, the threads must stop, since the pool waits for them.
    finally:
        stalls.interrupted.clear()
    return [exit_codes[request] for request in requests]


def _handle(request: _Request, options: PrepareOptions, args: argparse.Namespace) -> int:
    options = dataclasses.replace(options, data_dir=options.data_dir or request.data_dir)
    try:
        if args.plan:
            return _show_plan(request.name, options, args)
        return _prepare(request.name, options, args)
    except RobustTPUError as error:
        print_line(f"{type(error).__name__}: {error}", sys.stderr)
        return error.exit_code


def _prepare(name: str, options: PrepareOptions, args: argparse.Namespace) -> int:
    with reporting(name, options, args.progress, args.report_every) as reporter:
        builder = prepare(name, options, reporter)
    if args.progress != "json":
        print_line(f"{builder.info.full_name}: ready in {builder.data_dir}{_format_remark(tfds_format(builder))}")
    return 0


def _show_plan(name: str, options: PrepareOptions, args: argparse.Namespace) -> int:
    with reporting(name, options, args.progress, args.report_every) as reporter:
        plan = stalls.call_watched(reporter, lambda meter: make_plan(name, options, meter))
    if args.progress == "json":
        _print_json(_plan_as_json(plan))
    else:
        print_line(_plan_as_text(plan))

    if plan.obstacles:
        return EXIT_BAD_DATA
    if not plan.condition.ready:
        return EXIT_NOT_READY
    return 0


def _check_mixture_files(name: str, sources: Sources, options: PrepareOptions, args: argparse.Namespace) -> int:
    """Look for the data files and vocabularies that a mixture's tasks name."""
    with reporting(name, options, args.progress, args.report_every) as reporter:
        obstacles = stalls.call_watched(
            reporter, lambda meter: mixtures.missing_files(sources.files, options.offline, meter)
        )
    if args.progress == "json":
        _print_json({"mixture": name, "obstacles": obstacles})
    elif obstacles:
        lines = [f"{name}: files are missing"]
        lines += [f"  blocked: {obstacle}" for obstacle in obstacles]
        print_line("\n".join(lines))
    else:
        print_line(f"{name}: no file is missing")
    return EXIT_BAD_DATA if obstacles else 0


def _show_or_clear_scratch(options: PrepareOptions, args: argparse.Namespace) -> int:
    """The exit code is 1 if some scratch could not be cleared because a prepare is using it."""
    if args.mixture or args.plan:
        flag = "--clear-scratch" if args.clear_scratch else "--show-scratch"
        arguments.refuse(flag, True, "cannot be combined with --mixture or --plan", "Name datasets, or none for all.")
    require("etils.epath", extra="tfds", feature="prepare")

    entries = folders.list_scratch(options, {_bare_name(name) for name in args.datasets})
    for entry in entries:
        if entry.in_use:
            state = "in use"
        elif args.clear_scratch:
            folders.clear_scratch(entry)
            state = "cleared"
        else:
            state = "unused"
        if args.progress == "json":
            _print_json({"scratch": str(entry.folder), "size": entry.size, "state": state})
        else:
            print_line(f"{entry.dataset}: {format_size(entry.size)} in {entry.folder} ({state})")
    if not entries:
        print_line(f"No scratch to show in {folders.scratch_root(options)}", sys.stderr)

    if args.clear_scratch and any(entry.in_use for entry in entries):
        return EXIT_NOT_READY
    return 0


# Output


def _print_json(fields: dict[str, Any]) -> None:
    print_line(json.dumps({"version": FORMAT_VERSION, **fields}))


def _plan_as_json(plan: Plan) -> dict[str, Any]:
    return {
        "dataset": plan.target.name,
        "state": plan.condition.state,
        "reason": plan.condition.reason,
        "file_format": plan.condition.file_format,
        "destination": str(plan.target.folder),
        "substitution": plan.target.substitution,
        "download_size": plan.download_size,
        "dataset_size": plan.dataset_size,
        "uses_beam": plan.uses_beam,
        "needs": plan.needs,
        "obstacles": plan.obstacles,
    }


def _plan_as_text(plan: Plan) -> str:
    lines = [
        f"{plan.target.name}: {plan.condition.describe()}{_format_remark(plan.condition.file_format)}",
        f"  destination: {plan.target.folder}",
    ]
    if plan.target.substitution:
        lines.append(f"  substitution: {plan.target.substitution}")
    if plan.builder_class is not None:
        lines.append(f"  download: {_describe_download_size(plan)}")
        lines.append(f"  output: {format_size(plan.dataset_size)}")
    lines += [f"  disk: {volume}" for volume in plan.volumes]
    lines += [f"  needs: {need}" for need in plan.needs]
    lines += [f"  blocked: {obstacle}" for obstacle in plan.obstacles]
    return "\n".join(lines)


def _describe_download_size(plan: Plan) -> str:
    if plan.download_size is None and plan.all_downloads_size:
        return f"at most {format_size(plan.all_downloads_size)} (all configs together)"
    return format_size(plan.download_size)


def _format_remark(file_format: str | None) -> str:
    """The end of a line about a dataset, which names its file format unless that is the usual TFRecord."""
    if file_format in (None, TFRECORD):
        return ""
    return f", stored as {file_format}"
