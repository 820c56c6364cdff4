"""robust-tpu status: how a job is doing, and where its time went."""

from __future__ import annotations

import argparse
import gc
import json
from typing import Any, Sequence

from ..base import arguments, storage
from ..base.failures import LINE_LIMIT, printable, shorten
from ..errors import RobustTPUError
from ..status import page, summary, tables
from ..supervise.poller import bounded

EXIT_CODES = {summary.FINISHED: 0, summary.FAILED: 1, summary.RUNNING: 3}
_ROWS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It exits with 0 if the job has finished, 1 if it has failed, and 3 while it runs."
    parser.add_argument("dir", metavar="DIR", help="the job's --model-dir: local or gs://")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--html", metavar="FILE", help="also write a page, with a chart of the step and a timeline")


def run(args: argparse.Namespace) -> int:
    job = _read(storage.absolute(args.dir))
    if args.html is not None:
        try:
            storage.write_bytes(args.html, page.render(job).encode())
        except OSError as error:
            arguments.refuse("--html", args.html, f"cannot be written ({error.strerror})", "Name another file.")
    print(_json(job) if args.json else _text(job))
    return EXIT_CODES[job["state"]]


def _read(folder: str) -> dict[str, Any]:
    """No error may exit with 1, which says that the job has failed."""
    gc.disable()  # Collections would double the time that a large pod's logs take to read.
    try:
        return bounded(lambda: summary.summarize(folder))
    except RobustTPUError:
        raise
    except Exception as error:
        rule = f"cannot be read ({type(error).__name__}: {error})"
        arguments.refuse("DIR", folder, rule, "Name the job's --model-dir.")
    finally:
        gc.enable()


def _json(job: dict[str, Any]) -> str:
    """Python indents slowly, so the long lists get one line for each of their entries."""
    fields = []
    for name, value in job.items():
        if name in ("hosts", "attempts") and value:
            fields.append(f'"{name}": [\n    ' + ",\n    ".join(map(json.dumps, value)) + "\n  ]")
        elif name != "history":
            fields.append(f'"{name}": {json.dumps(value)}')
    return "{\n  " + ",\n  ".join(fields) + "\n}"


def _text(job: dict[str, Any]) -> str:
    stack = [("stack" if at == 0 else "", frame) for at, frame in enumerate((job["failure"] or {}).get("stack", []))]
    sections: list[list[Any]] = [
        [_aligned([*tables.facts(job), *tables.failure(job), *stack])],
        [printable(f"advice [{one['code']}]: {one['text']}") for one in job["advice"]],
        [_aligned(tables.hosts(job, _ROWS)), tables.hosts_left_out(job, _ROWS)],
        [tables.attempts_left_out(job, _ROWS), job["history"] and _aligned(tables.attempts(job, _ROWS))],
        [_aligned(tables.shares(job))],
    ]
    return "\n\n".join("\n".join(filter(None, lines)) for lines in sections if any(lines))


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    cells = [[shorten(printable(cell), LINE_LIMIT) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells)
