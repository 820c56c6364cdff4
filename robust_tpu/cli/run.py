"""robust-tpu run: run a training command, and restart it after hangs and preemptions."""

from __future__ import annotations

import argparse
import logging
import math
import os
import shlex
import shutil

from ..base import arguments, storage
from ..base.arguments import DEVICE_TYPES
from ..base.output import log
from ..errors import RobustTPUError
from ..model_dir.attempts import Outcome
from ..supervise import hosts
from ..supervise.cloud.tpu import CloudTpu
from ..supervise.outcomes import Ending
from ..supervise.pod.host_supervisor import PodSupervisor
from ..supervise.settings import RunSettings
from ..supervise.supervisor import Supervisor
from ..validate import hardware, problems
from ..watch.options import AUTO, STARTUP_TIMEOUT, STEP_TIMEOUT, Options
from .durations import duration, duration_or_auto

_CHECKPOINT_TIMEOUT_IN_STEPS = 3
_LONGEST_BACKOFF_SECONDS = 86_400
_HIGHEST_EXIT_CODE = 255
_SHELL_OPERATORS = {"&&", "||", "|", ";", ">", ">>", "&"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model-dir DIR [options] -- COMMAND..."
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program and its arguments")
    parser.add_argument("--model-dir", required=True, metavar="DIR", help="where the command saves: local or gs://")
    parser.add_argument("--host", metavar="I/N", help="this host's index and the host count (default: detected)")
    parser.add_argument("--on-event", metavar="'COMMAND'", help="run this on each stall, restart or end, with JSON")
    parser.add_argument(
        "--substitute-versions", action="store_true", help="use buildable dataset versions in T5's tasks"
    )
    _add_deadline_flags(parser)
    _add_check_flags(parser)
    _add_checkpoint_flags(parser)
    _add_restart_flags(parser)
    _add_cloud_tpu_flags(parser)


def _add_deadline_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("deadlines", "A time is seconds, or has a unit: 90s, 10m, 1h.")
    purpose = f"time for one step ({STEP_TIMEOUT:g}), or auto to learn shorter deadlines from the job's history"
    group.add_argument("--step-timeout", type=duration_or_auto, default=STEP_TIMEOUT, metavar="T", help=purpose)
    _add_seconds(group, "--startup-timeout", STARTUP_TIMEOUT, "for the first step or checkpoint")
    _add_seconds(group, "--checkpoint-timeout", None, "between two files in DIR, without heartbeats (3 step timeouts)")
    _add_seconds(group, "--grace", RunSettings.exit_timeout, "for the command to end before it is killed")


def _add_check_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("checks")
    group.add_argument("--require-device", type=str.upper, choices=DEVICE_TYPES, help="refuse to train without one")
    group.add_argument("--tpu-type", metavar="TYPE", help="check the settings against this TPU, such as v3-8")
    group.add_argument("--stop-on-nan", action="store_true", help="stop when the loss is NaN, instead of warning")
    group.add_argument("--ignore", action="append", default=[], metavar="CODE", help="silence a problem; repeatable")


def _add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("checkpoints")
    purpose = "have the trainer save at least this often, or auto for the interval that loses the least time"
    group.add_argument("--save-every", type=duration_or_auto, metavar="T", help=purpose)
    group.add_argument("--save-on-notice", action="store_true", help="have it save at the next step after TERM")
    group.add_argument("--rollback-on-nan", action="store_true", help="resume from before a loss of NaN, once")


def _add_restart_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("restarts")
    group.add_argument("--until-step", type=int, metavar="N", help="restart a command that exits with 0 before step N")
    group.add_argument("--max-restarts", type=int, default=RunSettings.max_restarts, metavar="N", help="(%(default)s)")
    group.add_argument("--give-up-code", type=int, metavar="N", help="exit with N after any final failure")
    _add_seconds(group, "--backoff", RunSettings.backoff, "before a restart; doubles while there is no new checkpoint")
    group.add_argument("--before-restart", metavar="'COMMAND'", help="run this before each restart, without a shell")
    _add_seconds(group, "--recovery-timeout", RunSettings.recovery_timeout, "for that command, and for the TPU")


def _add_cloud_tpu_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Cloud TPU")
    group.add_argument("--cloud-tpu", metavar="NAME", help="wait for projects/P/locations/Z/{nodes,queuedResources}/N")
    group.add_argument("--recreate-tpu", action="store_true", help="delete and create it again when it is preempted")
    group.add_argument("--dry-run", action="store_true", help="say what would be done with it, and do nothing")


def _add_seconds(group: argparse._ArgumentGroup, flag: str, default: float | None, purpose: str) -> None:
    text = f"time {purpose}"
    if default is not None:
        text += f" ({default:g})"
    group.add_argument(flag, type=duration, default=default, metavar="T", help=text)


def run(args: argparse.Namespace) -> int:
    give_up_code = args.give_up_code
    if give_up_code is not None and not 1 <= give_up_code <= _HIGHEST_EXIT_CODE:
        rule = f"must be an exit code from 1 to {_HIGHEST_EXIT_CODE}"
        arguments.refuse("--give-up-code", give_up_code, rule, "For example, pass 42.")
    try:
        ending = _supervise(args)
    except RobustTPUError as error:
        error.exit_code = give_up_code or error.exit_code
        raise
    has_given_up = ending.outcome not in (Outcome.FINISHED, Outcome.INTERRUPTED)
    if has_given_up and give_up_code is not None:
        return give_up_code
    return ending.exit_code


def _supervise(args: argparse.Namespace) -> Ending:
    settings = _checked_settings(args)
    _check_cloud_tpu_flags(args)
    _log_to_stderr()
    tpu_type_problems = hardware.type_problems(args.tpu_type, "--tpu-type")
    problems.conclude(tpu_type_problems, problems.silenced_codes(args.ignore))
    tpu = None
    if args.cloud_tpu is not None:
        tpu = CloudTpu(args.cloud_tpu, settings.model_dir, recreate=args.recreate_tpu)
        if args.dry_run:
            print(tpu.dry_run())
            return Ending(Outcome.FINISHED, "", 0)
    if settings.is_on_pod:
        return PodSupervisor(settings, tpu).run()
    return Supervisor(settings, tpu).run()


def _checked_settings(args: argparse.Namespace) -> RunSettings:
    command = args.command
    if command[:1] == ["--"]:
        command = command[1:]
    if not command and not args.dry_run:
        arguments.refuse("command", "", "is missing", "Put it last, as in: -- python train.py")
    _check_model_dir(args.model_dir)
    if command:
        _check_program("command", command[0])
    _check_durations(args)
    options = Options.pick_from({**vars(args), "model_dir": storage.absolute(args.model_dir)})
    if options.rollback_on_nan:
        options.stop_on_nan = True
    save_every = None if args.save_every == math.inf else args.save_every
    return RunSettings(
        command=command,
        options=options,
        checkpoint_timeout=args.checkpoint_timeout or _CHECKPOINT_TIMEOUT_IN_STEPS * options.step_timeout,
        exit_timeout=args.grace,
        max_restarts=arguments.integer("--max-restarts", args.max_restarts, minimum=0),
        backoff=args.backoff,
        before_restart=_checked_hook("--before-restart", args.before_restart),
        recovery_timeout=args.recovery_timeout,
        on_event=_checked_hook("--on-event", args.on_event),
        until_step=_checked_until_step(args.until_step),
        save_every=save_every,
        save_on_notice=args.save_on_notice,
        host=hosts.find(args.host, os.environ),
    )


def _check_model_dir(model_dir: str) -> None:
    if not model_dir:
        arguments.refuse("--model-dir", "", "is empty", "Name the command's checkpoint folder.")
    meant = storage.meant_bucket(model_dir)
    if meant and not model_dir.startswith("gcs://"):
        rule = "would be a local folder, as a bucket's URL starts with exactly 'gs://'"
        arguments.refuse("--model-dir", model_dir, rule, f"Use {meant!r}.")


def _check_durations(args: argparse.Namespace) -> None:
    durations = {
        "--step-timeout": args.step_timeout,
        "--startup-timeout": args.startup_timeout,
        "--checkpoint-timeout": args.checkpoint_timeout,
        "--grace": args.grace,
        "--recovery-timeout": args.recovery_timeout,
        "--save-every": args.save_every,
    }
    for flag, value in durations.items():
        if value not in (None, AUTO):
            arguments.seconds(flag, value)
    if not 0 <= args.backoff <= _LONGEST_BACKOFF_SECONDS:
        rule = f"must be from 0 to {_LONGEST_BACKOFF_SECONDS:,} seconds"
        arguments.refuse("--backoff", args.backoff, rule, "For example, pass 10.")


def _check_cloud_tpu_flags(args: argparse.Namespace) -> None:
    if args.cloud_tpu is not None:
        return
    for flag, is_given in (("--recreate-tpu", args.recreate_tpu), ("--dry-run", args.dry_run)):
        if is_given:
            arguments.refuse(flag, True, "needs a TPU to act on", "Name it with --cloud-tpu.")


def _checked_until_step(until_step: int | None) -> int | None:
    if until_step is None:
        return None
    return arguments.integer("--until-step", until_step)


def _checked_hook(flag: str, text: str | None) -> list[str]:
    """Split a flag's command into words, and check it now rather than hours later at the first restart."""
    if not text:
        return []
    try:
        words = shlex.split(text)
    except ValueError as error:
        arguments.refuse(flag, text, str(error).lower(), "Quote its words as for a shell.")
    if _SHELL_OPERATORS & set(words):
        arguments.refuse(flag, text, "is not run by a shell", "Put it in a script, or write: sh -c '...'")
    if words:
        _check_program(flag, words[0])
    return words


def _check_program(field: str, program: str) -> None:
    if shutil.which(program) is None:
        rule = "is not executable" if os.path.isfile(program) else "no such program"
        arguments.refuse(field, program, rule, "Give a program and its arguments, as in: python train.py")


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s robust-tpu: %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
