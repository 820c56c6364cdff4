"""Seconds from a fault to the next step, under `robust-tpu run` and under a shell `until` loop.

Run it on the estimator or legacy stack. The job is the chaos test's: a small TPUEstimator on a gRPC worker. Both loops
run the same command between attempts, which starts the worker again if it is down. Exits 1 if the supervisor fails
to recover from a fault.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from robust_tpu.supervise.settings import RunSettings
from tests.supervise.chaos import FAULTS, Chaos
from tests.supervise.harness import run_command
from tests.support import loopback
from tests.support.processes import wait_until
from tests.support.workers import Worker

STEPS, FAULT_STEP = 40, 25
NEVER = float("inf")


def loop_words(supervised: bool, chaos: Chaos, step_timeout: float) -> list[object]:
    if not supervised:
        return ["sh", "-c", f'until "$@"; do {chaos.revive}; done', "sh"]
    flags = ["--step-timeout", step_timeout, "--backoff", RunSettings.backoff, "--before-restart", chaos.revive]
    return run_command(chaos.model_dir, *flags)


def recovery_seconds(fault: str, supervised: bool, args: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder, Worker() as worker:
        chaos = Chaos(Path(folder), worker, STEPS, {FAULT_STEP: fault})
        with chaos.under(*loop_words(supervised, chaos, args.step_timeout)) as loop:
            wait_until(lambda: chaos.serve() or chaos.struck_at, timeout=300)
            struck_at = chaos.struck_at[fault]
            while not chaos.steps()[FAULT_STEP:] and time.time() < struck_at + args.patience:
                chaos.serve()
                time.sleep(0.02)
            later = chaos.steps()[FAULT_STEP:]
            if later:
                loop.wait(300)
    return later[0].time - struck_at if later else NEVER


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-timeout", type=float, default=5)
    parser.add_argument("--patience", type=float, default=45, help="seconds after which a loop counts as stuck")
    parser.add_argument("--repeats", type=int, default=1, help="the median is shown")
    args = parser.parse_args()
    loopback.confine()
    print("| Fault | `until` loop | `robust-tpu run` | Ratio |\n|---|---|---|---|")
    stuck = False
    for fault in (*FAULTS, "restarted worker"):
        loop, ours = (
            statistics.median(recovery_seconds(fault, supervised, args) for _ in range(args.repeats))
            for supervised in (False, True)
        )
        cells = [
            f"no step in {args.patience:g} s" if seconds == NEVER else f"{seconds:.1f} s" for seconds in (loop, ours)
        ]
        print(
            f"| {fault} | {cells[0]} | {cells[1]} | {'-' if NEVER in (loop, ours) else f'{ours / loop:.2f}'} |",
            flush=True,
        )
        stuck |= ours == NEVER
    return int(stuck)


if __name__ == "__main__":
    sys.exit(main())
