"""Runs a snippet after `guard_all`, in a process of its own."""

import json
import os
import sys
import textwrap

from tests.support import processes

_PRELUDE = """\
import itertools, json, os, queue, sys, threading, time, robust_tpu
import numpy as np
from robust_tpu import beat
def outcome(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
        result = "returned"
    except robust_tpu.StallError as error:
        result = f"{error.report.code} in {error.report.phase}"
    except robust_tpu.RobustTPUError as error:
        result = str(error)
    print(json.dumps(result), flush=True)
def deadlines(step, startup):
    robust_tpu.guard_all(step_timeout=step, startup_timeout=startup, grace=20)
def hang(*_):
    time.sleep(3600)
"""


def run(folder, code, options="step_timeout=1.5, startup_timeout=100", python=sys.executable, **env):
    """Run `code` after the prelude and `guard_all(<options>)`. With `options=None`, `guard_all` is not called.

    The result also has `outcomes`: the JSON strings that the script printed, as each call of `outcome` does.
    """
    script = folder / "script.py"
    guard = f"robust_tpu.guard_all({options})\n" if options is not None else ""
    script.write_text(_PRELUDE + guard + textwrap.dedent(code))
    result = processes.run(python, script, env={**os.environ, **env}, cwd=folder)
    result.outcomes = [json.loads(line) for line in result.stdout.splitlines() if line.startswith('"')]
    return result
