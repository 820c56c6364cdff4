"""A month scaled down to minutes, with a real supervisor and real signals, and the same in the simulator.

The floors of the learned intervals do not scale, so both use fixed ones.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.simulator import time_kept
from tests.simulator.time_kept import CRASH, HANG, NOTICE, Fault, Scenario
from tests.support import processes

from . import ratios

SCENARIO = Scenario(
    preemption_every=60,
    hang_every=90,
    crash_every=60,
    notice=1.5,
    without_a_machine=4,
    start=3,
    step=0.1,
    save=0.5,
    own_interval=25,
    length=360,
)
FLAGS = {"step_timeout": 5, "startup_timeout": 8, "save_every": 6}
TRAINER = """
import os, signal, sys, time, psutil, robust_tpu
from pathlib import Path
folder, (start, step_seconds, save_seconds, own_steps) = Path(sys.argv[1]), map(float, sys.argv[2:])
signal.signal(signal.SIGUSR1, lambda *_: time.sleep(3600))
(folder / "pid").write_text(str(os.getpid()))
saved = max((int(path.name[5:]) for path in folder.glob("model/step-*")), default=0)
time.sleep(max(start - (time.time() - psutil.Process().create_time()), 0))
for step in range(saved + 1, 10**9):
    time.sleep(step_seconds)
    robust_tpu.beat(step)
    with open(folder / "steps", "a") as log:
        print(step, file=log)
    if robust_tpu.should_save(step) or step % own_steps == 0:
        time.sleep(save_seconds)
        (folder / f"model/step-{step}").touch()
"""


class _UnseenSaves(time_kept.Supervised):
    """A loop that calls `should_save` does not tell the supervisor of its own saves."""

    def begin(self) -> None:
        super().begin()
        offer = self._pacer.offer
        self._pacer.offer = lambda step, now, _: offer(step, now)


def agrees(seed: int) -> bool:
    faults = [fault for fault in time_kept.draw_faults(SCENARIO, seed) if fault.at < SCENARIO.length]
    simulated = _UnseenSaves(SCENARIO, faults, {**FLAGS, "save_on_notice": True}).share_kept()
    with tempfile.TemporaryDirectory() as folder:
        real = run(Path(folder), faults)
    print(f"{len(faults)} faults in {SCENARIO.length} s. Time kept: {real:.1%} real, {simulated:.1%} simulated.")
    return ratios.report([("points between the two", 100 * abs(real - simulated), "<=", 3)])


def run(folder: Path, faults: list[Fault]) -> float:
    (folder / "model").mkdir()
    began = time.monotonic()
    with contextlib.ExitStack() as machines:
        supervisor = machines.enter_context(supervised(folder))
        for fault in faults:
            if time.monotonic() - began > fault.at:  # It came while there was no machine.
                continue
            time.sleep(fault.at - (time.monotonic() - began))
            if fault.kind in (CRASH, HANG):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(
                        int((folder / "pid").read_text()), signal.SIGKILL if fault.kind == CRASH else signal.SIGUSR1
                    )
            else:
                preempt(supervisor, fault)
                supervisor = machines.enter_context(supervised(folder))
        time.sleep(max(SCENARIO.length - (time.monotonic() - began), 0))
    return int((folder / "steps").read_text().split()[-1]) * SCENARIO.step / SCENARIO.length


def supervised(folder: Path) -> contextlib.AbstractContextManager:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in FLAGS.items()]
    words = [sys.executable, "-m", "robust_tpu", "run", "--model-dir", folder / "model", "--save-on-notice", *flags]
    times = SCENARIO.start, SCENARIO.step, SCENARIO.save, SCENARIO.own_steps
    return processes.started(*words, "--", sys.executable, "-c", TRAINER, folder, *times, stderr=subprocess.DEVNULL)


def preempt(supervisor: subprocess.Popen, fault: Fault) -> None:
    if fault.kind == NOTICE:
        supervisor.terminate()
        time.sleep(SCENARIO.notice)
    supervisor.kill()
    time.sleep(SCENARIO.without_a_machine)
