"""robust-tpu status: how a job is doing, and where its time went."""

from __future__ import annotations

import argparse
import gc
import json

from ..base import arguments, storage
from ..base.failures import LINE_LIMIT, printable, shorten
from ..errors import RobustTPUError
from ..status import page, summary, tables
from ..status.summary import Json
from ..status.tables import Rows
from ..supervise.poller import call_with_storage_deadline

EXIT_CODES = {summary.FINISHED: 0, summary.FAILED: 1, summary.RUNNING: 3}
_MAX_ROWS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 0 if the job has finished, 1 if it has failed, and 3 while it runs."
    parser.add_argument("dir", metavar="DIR", help="the job's --model-dir: local or gs://")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--html", metavar="FILE", help="also write a page, with a chart of the step and a timeline")


def run(args: argparse.Namespace) -> int:
    job = _summarize(storage.absolute(args.dir))
    if args.html is not None:
        try:
            storage.write_bytes(args.html, page.render(job).encode())
        except OSError as error:
            arguments.refuse("--html", args.html, f"cannot be written ({error.strerror})", "Name another file.")
    if args.json:
        print(_as_json(job))
    else:
        print(_as_text(job))
    return EXIT_CODES[job["state"]]


def _summarize(folder: str) -> Json:
    """An unexpected error becomes a ConfigError, since exit code 1 would say that the job has failed."""
    gc.disable()  # Collections would double the time that a large pod's logs take to read.
    try:
        return call_with_storage_deadline(lambda: summary.summarize(folder))
    except RobustTPUError:
        raise
    except Exception as error:
        rule = f"cannot be read ({type(error).__name__}: {error})"
        arguments.refuse("DIR", folder, rule, "Name the job's --model-dir.")
    finally:
        gc.enable()


def _as_json(job: Json) -> str:
    """Python's `indent` is slow, so this indents by hand, with one line for each entry of the long lists."""
    fields = []
    for name, value in job.items():
        if name == "history":
            continue
        if name in ("hosts", "attempts") and value:
            entries = ",\n".join(f"    {json.dumps(entry)}" for entry in value)
            fields.append(f'  "{name}": [\n{entries}\n  ]')
        else:
            fields.append(f'  "{name}": {json.dumps(value)}')
    return "{\n" + ",\n".join(fields) + "\n}"


def _as_text(job: Json) -> str:
    overview = _aligned(tables.facts(job) + tables.failure(job) + _stack_rows(job))
    advice = "\n".join(printable(f"advice [{tip['code']}]: {tip['text']}") for tip in job["advice"])
    sections = [overview, advice, _hosts_section(job), _attempts_section(job), _aligned(tables.shares(job))]
    return "\n\n".join(section for section in sections if section)


def _stack_rows(job: Json) -> Rows:
    if job["failure"] is None or not job["failure"]["stack"]:
        return []
    first, *rest = job["failure"]["stack"]
    rows: Rows = [("stack", first)]
    rows += [("", frame) for frame in rest]
    return rows


def _hosts_section(job: Json) -> str:
    table = _aligned(tables.hosts(job, _MAX_ROWS))
    note = tables.hosts_left_out(job, _MAX_ROWS)
    if note is None:
        return table
    return f"{table}\n{note}"


def _attempts_section(job: Json) -> str:
    if not job["history"]:
        return ""
    table = _aligned(tables.attempts(job, _MAX_ROWS))
    note = tables.attempts_left_out(job, _MAX_ROWS)
    if note is None:
        return table
    return f"{note}\n{table}"


def _aligned(rows: Rows) -> str:
    """The rows as lines of text, with each column as wide as its widest cell."""
    safe_rows = []
    for row in rows:
        safe_rows.append([shorten(printable(cell), LINE_LIMIT) for cell in row])
    widths = [len(max(column, key=len)) for column in zip(*safe_rows)]
    lines = []
    for cells in safe_rows:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)
