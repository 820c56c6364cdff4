"""The `robust-tpu` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import sys
from typing import Sequence

from .. import __version__
from ..errors import RobustTPUError

COMMANDS = {
    "prepare": "build TFDS datasets before the TPU is started",
    "check": "check TPU and mesh settings offline",
    "corpus": "scan a text corpus, and write its vocabulary",
    "run": "run a training command, and restart it after hangs and preemptions",
    "status": "show how a job is doing, and where its time went",
}
EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        argv = sys.argv[1:]
    words = list(argv)
    subcommand = words[0] if words else None
    args = _make_parser(subcommand).parse_args(words)
    try:
        return args.run(args)
    except RobustTPUError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


def _make_parser(subcommand: str | None) -> argparse.ArgumentParser:
    """A parser that lists all subcommands. To start quickly, it imports only `subcommand`, and knows only its flags."""
    parser = argparse.ArgumentParser(
        prog="robust-tpu", description="Detect and recover from hangs in TPU training jobs."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == subcommand:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
