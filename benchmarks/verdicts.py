"""A seeded campaign of real supervised runs, half healthy and half faulty. Exits 1 if any verdict is wrong.

A healthy job may meet passing trouble, and must finish after exactly the restarts that this needs. A faulty one can
never finish properly, and must be stopped with the right outcome and exit code, within a few attempts.
"""

from __future__ import annotations

import argparse
import collections
import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.supervise.harness import read_log, run_command
from tests.support import loopback, processes

# By layout, what the number in its names tells.
LAYOUTS = {
    "step_{step}.pt": "step",
    "{step}/default/d/0 {step}/_CHECKPOINT_METADATA": "step",
    "model_{step}/_CHECKPOINT_METADATA": "step",
    "checkpoint-{step}/model.safetensors": "step",
    "epoch={epoch}-step={step}.ckpt": "step",
    "model.epoch{epoch:02d}.keras": "epoch",
    "efficientnet_b0.keras": "nothing",
    "fold0.weights.h5": "nothing",
    "temporal_cnn.keras": "nothing",
    "checkpoint_rank0.pt checkpoint_rank1.pt": "nothing",
    "réseau": "no checkpoint",
    "out/{step}_blob.dat": "no checkpoint",
}
HEALTHY = {  # The outcome of each attempt that the trouble ends.
    "dropped connection": "failed",
    "storage timeout": "failed",
    "flaky error": "failed",
    "kill -9": "failed",
    "exit code": "failed",
    "TERM": "preempted",
    "TERM, save, exit 0": "preempted",
    "one hang": "stalled",
}
FAULTY = {  # The last outcome, the exit code, and the most attempts.
    "error at one step": ("failed", 1, 2),
    "error in the data": ("failed", 1, 2),
    "error after training": ("failed", 1, 4),
    "corrupt data": ("bad data", 65, 1),
    "usage error": ("bad config", 2, 1),
    "never resumes": ("failed", 137, 4),
    "crash loop": ("failed", 3, 3),
    **dict.fromkeys(["hang", "hang that logs", "swallowed hang", "frozen"], ("stalled", 75, 1)),
}
FLAGS = ["--step-timeout", "2s", "--startup-timeout", "6s", "--checkpoint-timeout", "3s", "--grace", "2s"]


def make_plan(seed: int) -> dict:
    chance = random.Random(seed)
    every = chance.choice([2, 5, 10])
    plan = {
        "seed": seed,
        "layout": chance.choice(list(LAYOUTS)),
        "subfolder": chance.choice(["", "", "checkpoints", "run 1/ckpts"]),
        "log": chance.choice(["train.log", "stdout", "metrics.jsonl", "nohup.out"]),
        "every": every,
        "steps": 24 * every,
        "step_seconds": chance.choice([0.05, 0.15, 0.3]) / every,
        "beats": chance.random() < 0.5,
        "lingers": chance.choice([None] * 4 + ["thread", "exit handler"]),
        "shell": chance.choice([None, None, '"$@"; exit $?']),
        "relative": False,
    }
    return {**plan, **(_faulty if seed % 2 else _healthy)(plan, chance)}


def _healthy(plan: dict, chance: random.Random) -> dict:
    fault, every, tells = chance.choice([None] * 4 + list(HEALTHY)), plan["every"], LAYOUTS[plan["layout"]]
    # Beyond two, restarts need a checkpoint that can be recognised, and an unclassified error a step that rises.
    unproven = fault == "flaky error" and not plan["beats"] and tells in ("nothing", "no checkpoint")
    most = 1 if unproven or fault == "one hang" else 2 if tells == "no checkpoint" else 4
    strikes = [save * every + 1 for save in (2, 5, 9, 14)][: chance.randint(1, most) if fault else 0]
    return {"fault": fault, "strikes": [*strikes, None]}


def _faulty(plan: dict, chance: random.Random) -> dict:
    fault, at = chance.choice(list(FAULTY)), chance.randint(2, 5) * plan["every"] + 1
    at = {"error after training": -1, "usage error": 1, "crash loop": 1}.get(fault, at)
    changes = {"fault": fault, "strikes": [at], "relative": fault == "error in the data"}
    if fault == "never resumes":  # With no number in a name, rewriting a checkpoint cannot be told from advancing.
        changes["layout"] = chance.choice([layout for layout in LAYOUTS if LAYOUTS[layout] in ("step", "epoch")])
    if fault == "error in the data" and LAYOUTS[plan["layout"]] == "epoch":  # Epochs give no count of steps.
        changes["beats"] = True
    return changes


def wrong_verdict(plan: dict) -> str | None:
    with tempfile.TemporaryDirectory() as home:
        model = Path(home, "model")
        stalls = FAULTY.get(plan["fault"], [None])[0] == "stalled"
        command = [sys.executable, Path(__file__).with_name("verdict_job.py"), home, json.dumps(plan)]
        command = ["sh", "-c", plan["shell"], "sh", *command] if plan["shell"] else command
        result = processes.run(*run_command(model, *FLAGS, "--max-restarts", 0 if stalls else 9), *command)
        attempts, done = read_log(model), Path(home, "done").exists()
        reported = bool(list(model.glob("stall-*.json")))
    outcomes = [attempt["outcome"] for attempt in attempts]
    if plan["fault"] in FAULTY:
        outcome, code, most = FAULTY[plan["fault"]]
        if plan["fault"].startswith("error") and not plan["beats"]:  # Only steps show that two errors are the same.
            most = 4
        right = (outcomes[-1], result.returncode, reported) == (outcome, code, stalls) and len(outcomes) <= most
    else:
        expected = [*[HEALTHY.get(plan["fault"])] * (len(plan["strikes"]) - 1), "finished"]
        last_step = plan["steps"] if LAYOUTS[plan["layout"]] == "step" else None
        right = (outcomes, result.returncode, done, attempts[-1]["to_step"]) == (expected, 0, True, last_step)
    return None if right else f"{plan}\nexit code {result.returncode}, {outcomes}\n{result.stderr[-1500:]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="that of the first run")
    parser.add_argument("--jobs", type=int, default=5, help="runs at a time")
    args = parser.parse_args()
    loopback.confine()
    plans = [make_plan(seed) for seed in range(args.seed, args.seed + args.runs)]
    runs, wrong = collections.Counter(plan["fault"] for plan in plans), collections.Counter()
    with ThreadPoolExecutor(args.jobs) as pool:
        for plan, fault in zip(plans, pool.map(wrong_verdict, plans)):
            if fault:
                wrong[plan["fault"]] += 1
                print(f"Wrong verdict: {fault}\n", flush=True)
    print("| Job | Meets | Runs | Wrong verdicts |\n|---|---|--:|--:|")
    for fault in (None, *HEALTHY, *FAULTY):
        print(
            f"| {'faulty' if fault in FAULTY else 'healthy'} | {fault or 'nothing'} | {runs[fault]} | {wrong[fault]} |"
        )
    print(f"{sum(wrong.values())} wrong verdicts in {len(plans)} runs")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
