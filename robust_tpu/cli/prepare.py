"""`robust-tpu prepare`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from typing import Any

from ..base import arguments
from ..base.extras import import_user_module
from ..base.progress import STYLES
from ..errors import EXIT_BAD_DATA, RobustTPUError
from ..prepare import options as defaults, stalls
from ..prepare.api import prepare, reporting
from ..prepare.options import Options
from ..prepare.plan import Plan, make_plan
from ..prepare.resources import format_size
from .durations import duration

EXIT_NOT_READY = 1
FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("datasets", nargs="*", metavar="NAME", help="a TFDS name, such as glue/cola:2.0.0")
    add("--mixture", action="append", default=[], metavar="NAME", help="the datasets of a seqio mixture or task")
    add("--module-import", action="append", default=[], metavar="MODULE", help="defines builders or mixtures")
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
        help="default: %(default)g",
    )
    add("--retries", type=int, default=defaults.RETRIES, metavar="N", help="of a download (default: %(default)s)")
    add("--offline", action="store_true", help="make no network call")
    add(
        "--lookup-timeout",
        type=duration,
        default=defaults.LOOKUP_TIMEOUT,
        metavar="S",
        help="0 skips TFDS's public bucket",
    )
    add("--scratch-dir", metavar="DIR", help="a local folder for downloads and extraction")
    add("--manual-dir", metavar="DIR", help="files downloaded by hand (default: DATA_DIR/downloads/manual)")
    add("--direct", action="store_true", default=None, help="write shards straight to the bucket")
    add("--no-check-space", action="store_false", dest="check_space", help="start even if a disk seems too small")
    add("--verify", choices=defaults.VERIFY, default="sizes", help="records reads every record (default: sizes)")
    add("--file-format", help="tfrecord (the default), array_record or parquet")
    add("--beam-runner", metavar="NAME", help="such as DataflowRunner")
    add("--beam-option", action="append", metavar="KEY=VALUE", help="a Beam pipeline option; may be repeated")


def run(args: argparse.Namespace) -> int:
    """Work through every dataset, whatever becomes of the others. The exit code is that of the first failure."""
    if not args.datasets and not args.mixture:
        arguments.refuse("NAME", None, "no dataset is named", "Give a TFDS name, or --mixture.")
    beam_options = args.beam_option and [f"--{option.lstrip('-')}" for option in args.beam_option]
    options, codes = arguments.collect(Options, {**vars(args), "beam_options": beam_options}), []
    handle = _plan if args.plan else _prepare
    for name, data_dir in _datasets(args):
        try:
            codes.append(handle(name, dataclasses.replace(options, data_dir=options.data_dir or data_dir), args))
        except RobustTPUError as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            codes.append(error.exit_code)
    return next((code for code in codes if code > EXIT_NOT_READY), max(codes, default=0))


def _datasets(args: argparse.Namespace) -> list[tuple[str, str | None]]:
    """Each dataset's name, with the data_dir that its task names, if any."""
    if args.module_import and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # As `python -m` does.
    found: list[tuple[str, str | None]] = [(name, None) for name in args.datasets]
    for mixture in args.mixture:
        from ..adapters.t5.mixtures import mixture_sources

        sources = mixture_sources(mixture, args.module_import)
        found += sources.datasets
        for source in sources.uninspectable:
            print(f"{mixture}: cannot inspect {source}, so its data is neither checked nor prepared", file=sys.stderr)
    for module in args.module_import:
        import_user_module(module)
    return list(dict.fromkeys(found))


def _prepare(name: str, options: Options, args: argparse.Namespace) -> int:
    with reporting(name, options, args.progress, args.report_every) as reporter:
        builder = prepare(name, options, reporter)
    if args.progress != "json":
        print(f"{builder.info.full_name}: ready in {builder.data_dir}", flush=True)
    return 0


def _plan(name: str, options: Options, args: argparse.Namespace) -> int:
    with reporting(name, options, args.progress, args.report_every) as reporter:
        plan = stalls.call(reporter, lambda meter: make_plan(name, options, meter))
    print(json.dumps(_record(plan)) if args.progress == "json" else _describe(plan), flush=True)
    return EXIT_BAD_DATA if plan.obstacles else 0 if plan.condition.ready else EXIT_NOT_READY


def _record(plan: Plan) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "dataset": plan.target.name,
        **plan.condition._asdict(),
        "destination": str(plan.target.folder),
        **{key: getattr(plan, key) for key in ("download_size", "dataset_size", "uses_beam", "needs", "obstacles")},
    }


def _describe(plan: Plan) -> str:
    reason = f" ({plan.condition.reason})" if plan.condition.reason else ""
    rows = [("destination", str(plan.target.folder))]
    if plan.builder_class is not None:
        download = format_size(plan.download_size)
        if plan.download_size is None and plan.all_downloads_size:
            download = f"at most {format_size(plan.all_downloads_size)} (all configs together)"
        rows += [("download", download), ("output", format_size(plan.dataset_size))]
    rows += [("disk", str(volume)) for volume in plan.volumes]
    rows += [("needs", need) for need in plan.needs] + [("blocked", obstacle) for obstacle in plan.obstacles]
    return "\n".join([f"{plan.target.name}: {plan.condition.state}{reason}", *(f"  {k}: {v}" for k, v in rows)])
