"""The jobs from which the second release wrote its samples. The tests run them again, and compare."""

import contextlib
import os
import shlex
import sys

from tests.supervise.harness import run_command
from tests.support import processes

# The samples hold these scripts' line numbers.
SINGLE = """\
import pathlib, sys, time, robust_tpu
model = pathlib.Path(sys.argv[1])
first = 3 if (model / "step-3").exists() else 0
with robust_tpu.Watchdog() as watchdog:
    for step in range(first + 1, first + 4):
        watchdog.beat(step)
    (model / f"step-{step}").touch()
    if not first:
        raise robust_tpu.StallError(robust_tpu.StallReport("step", 2, 1, "waiting for input", code="input"))
"""
POD = """\
import pathlib, sys, time, robust_tpu
here, host = pathlib.Path(sys.argv[1]), sys.argv[2]
with robust_tpu.Watchdog() as watchdog:
    watchdog.beat(3)
    (here / f"ready-{host}").touch()
    while host == "0" or not (here / "go").exists():
        time.sleep(0.01)
    raise ValueError("no such label")
"""
UNSUPERVISED = """\
import sys, robust_tpu
robust_tpu.guard_all(model_dir=sys.argv[1])
with robust_tpu.Watchdog() as watchdog:
    for step in range(1, 4):
        watchdog.beat(step)
"""
CHILDREN = {
    "finish": """\
import robust_tpu
with robust_tpu.Watchdog() as watchdog:
    for step in range(5, 8):
        watchdog.beat(step)
""",
    "error": """\
import robust_tpu
with robust_tpu.Watchdog() as watchdog:
    watchdog.beat(7)
    raise ValueError("no such label")
""",
    "stall": """\
import time, robust_tpu
with robust_tpu.Watchdog(step_timeout=0.3) as watchdog:
    watchdog.beat(7)
    time.sleep(3600)
""",
}
# Each option of the channel but --require-device, which these scripts could not meet.
FLAGS = shlex.split(
    "--step-timeout 77 --startup-timeout 88 --tpu-type v3-8 --ignore one-core --stop-on-nan --substitute-versions"
)


def python(folder, script, *arguments):
    (folder / "train.py").write_text(script)
    return [sys.executable, folder / "train.py", *arguments]


def on_event(folder):
    return "--on-event", f"sh -c 'cat >> \"$0\"' {shlex.quote(str(folder / 'events.jsonl'))}"


def single(folder):
    """It stalls after a checkpoint, restarts and finishes."""
    (folder / "model").mkdir()
    processes.run(*run_command(folder / "model", *on_event(folder)), *python(folder, SINGLE, folder / "model"))


def unsupervised(folder):
    processes.run(*python(folder, UNSUPERVISED, folder / "model"))


def pod_host(folder, host):
    flags = "--host", f"{host}/2", "--max-restarts", 0, *on_event(folder)
    return processes.started(*run_command(folder / "model", *flags), sys.executable, folder / "train.py", folder, host)


def pod(folder):
    """Host 1 of two crashes, and the pod gives up."""
    python(folder, POD)
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(pod_host(folder, host)) for host in range(2)]
        processes.wait_until(lambda: len(list(folder.glob("ready-*"))) == 2)
        (folder / "go").touch()
        for host in hosts:
            host.communicate(timeout=60)


def under_a_released_supervisor(release, folder, script):
    """Run a script with that release's end of the channel. Returns the result, and the bytes that it sent."""
    channel = release.copy("channel", folder / "channel")
    (channel / "sitecustomize.txt").rename(channel / "sitecustomize.py")
    for options in channel.glob("*options.json"):
        options.write_text(options.read_text().replace("/data/model", str(folder / "model")))
    (channel / "stacks").touch()
    os.mkfifo(channel / "pipe")
    with open(os.open(channel / "pipe", os.O_RDWR | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        result = processes.run(*python(folder, script), env=dict(os.environ, PYTHONPATH=str(channel)))
        return result, pipe.read(1 << 20) or b""
