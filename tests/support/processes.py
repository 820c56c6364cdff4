"""Child processes that cannot outlive their test."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]


@contextlib.contextmanager
def started(*command, env=None, **options):
    """Start a command that can import `tests`, and kill its whole process group afterwards."""
    env = dict(os.environ if env is None else env)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", **options}
    with subprocess.Popen([str(word) for word in command], env=env, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(*command, timeout=180, **options):
    """Run a command to its end, and return a CompletedProcess. One that hangs fails with its output."""
    with started(*command, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as late:
            output = ((late.stdout or b"") + (late.stderr or b"")).decode(errors="replace")
            raise AssertionError(f"still running after {timeout} s: {command}\n{output[-6000:]}") from None
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def cli(*arguments, **options):
    return python("-m", "robust_tpu", *arguments, **options)


def wait_until(condition, timeout=60):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        value = condition()
        if value:
            return value
        time.sleep(0.02)
    raise AssertionError(f"not true after {timeout} s: {condition}")


def freeze(pid):
    """Stop a process, and return once it has stopped: its threads run on until one of them takes the signal."""
    process = psutil.Process(pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
