"""Whole processes: those that must be ended, and those that must not."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from tests.support import processes

pytestmark = pytest.mark.stacks("legacy", "current")

HOLD_THE_GIL = """
import ctypes, sys, robust_tpu

def stuck_in_c():
    {call}

with robust_tpu.Watchdog(0.5, grace={grace}, model_dir=sys.argv[1]) as watchdog:
    watchdog.beat(12)
    stuck_in_c()
"""


@pytest.mark.parametrize("model_dir", ["{}/run", "file://{}/run", "~/run", "run"])
def test_a_held_gil_ends_the_process_with_75_and_the_stacks(tmp_path, monkeypatch, model_dir):
    monkeypatch.setenv("HOME", str(tmp_path))
    script = HOLD_THE_GIL.format(call="sum(range(10**15))", grace=0.5)
    result = processes.python("-c", script, model_dir.format(tmp_path), cwd=tmp_path)
    assert result.returncode == 75, result.stderr
    assert "in stuck_in_c" in result.stderr
    (path,) = tmp_path.glob("run/stall-*.json")
    assert json.loads(path.read_text())["last_step"] == 12


@pytest.mark.parametrize(("grace", "ended"), [(0.5, True), (None, False)])
def test_the_last_resort_can_be_turned_off(tmp_path, grace, ended):
    call = "ctypes.PyDLL(None).system(b'sleep 4')"
    result = processes.python("-c", HOLD_THE_GIL.format(call=call, grace=grace), tmp_path)
    assert (result.returncode == 75) == ended


def test_a_suspended_process_goes_on_when_resumed():
    script = """
import time, robust_tpu
with robust_tpu.Watchdog(2, grace=0.5) as watchdog:
    for step in range(30):
        watchdog.beat(step)
        print(step, flush=True)
        time.sleep(0.05)
"""
    with processes.started(sys.executable, "-c", script) as process:
        process.stdout.readline()
        processes.freeze(process.pid)
        time.sleep(4)
        process.send_signal(signal.SIGCONT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors


def test_a_forked_child_neither_raises_nor_disarms_its_parent():
    script = """
import os, sys, time, robust_tpu
with robust_tpu.Watchdog(startup_timeout=1.5, grace=30):
    if os.fork() == 0:
        sys.exit()
    print("child", os.wait()[1], flush=True)
    time.sleep(60)
"""
    result = processes.python("-c", script)
    assert result.stdout == "child 0\n"
    assert result.stderr.count("StallError: no progress") == 1


PRELUDE = """
import atexit, concurrent.futures, ctypes, logging, math, os, psutil, sys, threading, time
from robust_tpu import StallError, Watchdog
def hang_in_c():
    ctypes.PyDLL(None).pthread_mutex_lock(lock)
lock = ctypes.create_string_buffer(64)
hang_in_c()
def sentinels():
    lines = psutil.process_iter(["cmdline", "environ"])
    ours = (p for p in lines if (p.info["environ"] or {}).get("JOB") == os.environ["JOB"] and p.pid != os.getpid())
    return [p for p in ours if "-S" in p.info["cmdline"]]
"""
STUCK = {
    "children killed": """
with Watchdog(0.5, grace=0.5) as w:
    for child in psutil.Process().children(recursive=True):
        child.kill()
    w.beat(1)
    hang_in_c()
""",
    "sentinel killed": """
with Watchdog(0.5, grace=0.5) as w:
    (sentinel,) = sentinels()
    sentinel.kill()
    time.sleep(0.5)
    w.beat(1)
    hang_in_c()
""",
    "full stderr": """
os.dup2(os.pipe()[1], 2)
os.write(2, bytes(65536))
with Watchdog(startup_timeout=0.5, grace=0.5):
    hang_in_c()
""",
    "stall swallowed": """
with Watchdog(0.2, grace=0.5) as w:
    w.beat(1)
    while True:
        try:
            w.call(threading.Event().wait)
        except BaseException:
            pass
""",
    "exit handler": """
atexit.register(time.sleep, 600)
with Watchdog(), Watchdog(startup_timeout=0.2, grace=0.5):
    time.sleep(600)
""",
    "stuck pool after sys.exit": """
try:
    with Watchdog(startup_timeout=0.2, grace=2):
        concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 600).result()
except StallError:
    sys.exit(1)
""",
}
STEPS = """
with Watchdog(1, grace=0.5, report_every=0.2) as w:
    for step in range(12):
        time.sleep(0.25)
        w.beat(step)
"""
HEALTHY = {
    "full stderr": "os.dup2(os.pipe()[1], 2); os.write(2, bytes(65536))" + STEPS,
    "blocked handler": """
handler = logging.Handler()
handler.emit = lambda record: time.sleep(600)
logging.root.addHandler(handler)"""
    + STEPS,
    "os.wait": """
with Watchdog(3, 3):
    try:
        os.wait()
    except ChildProcessError:
        pass
""",
    "forks": """
sys.setswitchinterval(1e-5)
with Watchdog() as w:
    def keep_beating():
        while not done:
            w.beat()
    done, thread = False, threading.Thread(target=keep_beating)
    thread.start()
    for _ in range(50):
        with w.phase("fork"):
            pid = os.fork()
        if pid == 0:
            w.beat()
            w.__exit__(None)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    done = True
    thread.join()
""",
    "GIL held in an inner phase with no deadline": """
with Watchdog(startup_timeout=0.5, grace=0.5), Watchdog() as inner, inner.phase("compile", math.inf):
    ctypes.PyDLL(None).sleep(3)
""",
    "stalls caught between steps": """
atexit.register(time.sleep, 1.5)
with Watchdog(0.1, grace=0.5) as w:
    for step in range(7):
        w.beat(step)
        try:
            time.sleep(600)
        except StallError:
            pass
    w.beat(7)
""",
}


def run(script, tmp_path, *prefix):
    env = dict(os.environ, JOB=str(tmp_path))
    return processes.run(*prefix, sys.executable, "-c", PRELUDE + script, env=env, timeout=60)


@pytest.mark.parametrize("job", STUCK)
def test_a_stuck_process_ends_with_75(job, tmp_path):
    result = run(STUCK[job], tmp_path)
    assert result.returncode == 75, result.stderr


@pytest.mark.parametrize("job", HEALTHY)
def test_a_healthy_process_is_left_alone(job, tmp_path):
    result = run(HEALTHY[job], tmp_path)
    assert result.returncode == 0, result.stderr


def test_process_1_of_a_container_without_message_queues_is_ended(tmp_path):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_MSGQUEUE, (0, 0))
with Watchdog():
    assert os.getpid() == 1
assert not psutil.Process().children()
with Watchdog(startup_timeout=0.5, grace=0.5):
    hang_in_c()
"""
    result = run(script, tmp_path, "unshare", "-rpf", "--mount-proc", "--kill-child")
    assert result.returncode == 75, result.stderr


def test_waiting_at_a_debuggers_prompt_uses_up_no_deadline():
    script = "with Watchdog(0.5, grace=0.5) as w:\n    w.beat(0)\n    breakpoint()\n    w.beat(1)"
    keyboard, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": subprocess.PIPE}
    with processes.started(sys.executable, "-c", PRELUDE + script, **streams) as job:
        job.stdout.readline()
        time.sleep(3)
        os.write(keyboard, b"continue\n")
        assert job.wait(60) == 0
    os.close(keyboard)
    os.close(terminal)
