"""The time that `robust-tpu run` keeps in simulated months, beside a restart loop that meets the same faults.

Exits 1 if it misses a target. With --real, it instead checks the simulator against a real run of a few minutes.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import math
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.simulator import time_kept
from tests.simulator.jobs import DAY, HOUR, MINUTE
from tests.simulator.time_kept import Scenario

from . import month_real, ratios

SPOT = {"on demand": 30 * DAY, "calm spot": 16 * HOUR, "bad spot": 2.4 * HOUR}
FAULTS = {"rare faults": (30 * DAY, 30 * DAY), "usual faults": (DAY, 16 * HOUR), "many faults": (6 * HOUR, 4 * HOUR)}
SAVES = (5, 40, 5 * MINUTE)
VARIANTS = {
    "a save each 10 min": {"own_interval": 10 * MINUTE},
    "a save each 4 h": {"own_interval": 4 * HOUR},
    "a 2 min start": {"start": 2 * MINUTE},
    "a 25 min start": {"start": 25 * MINUTE},
    "a 3 min pause each 6 h": {"pause_every": 6 * HOUR},
    "an 8 min pause each day": {"pause_every": DAY, "pause": 8 * MINUTE},
    "no hangs": {"hang_every": math.inf},
}


def sweep() -> dict[str, Scenario]:
    scenarios = {}
    for (spot, preemptions), (faults, (hangs, crashes)), save in itertools.product(SPOT.items(), FAULTS.items(), SAVES):
        scenarios[f"{spot}, {faults}, {save} s to save"] = Scenario(preemptions, hangs, crashes, save=save)
    for (variant, changes), spot in itertools.product(VARIANTS.items(), ("on demand", "calm spot")):
        base = scenarios[f"{spot}, {'rare' if spot == 'on demand' else 'usual'} faults, 40 s to save"]
        scenarios[f"{spot}, 40 s to save, {variant}"] = dataclasses.replace(base, **changes)
    return scenarios


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--months", type=int, default=12, help="of each scenario")
    parser.add_argument("--seed", type=int, default=0, help="that of the first month")
    parser.add_argument("--real", action="store_true", help="check the simulator against real processes")
    args = parser.parse_args()
    if args.real:
        return int(not month_real.agrees(args.seed))
    kept = {}
    print(f"{'time kept':60}{'loop':>8}{'ours':>8}")
    with ProcessPoolExecutor() as pool:
        for name, scenario in sweep().items():
            months = pool.map(time_kept.compare, [scenario] * args.months, range(args.seed, args.seed + args.months))
            loop, ours = kept[name] = [statistics.mean(shares) for shares in zip(*months)]
            print(f"{name:60}{loop:8.1%}{ours:8.1%}", flush=True)
    return int(not ratios.report(targets(kept)))


def targets(kept: dict[str, list[float]]) -> list[tuple[str, float, str, float]]:
    found = []
    for save, bound in ((5, 0.5), (40, 0.75)):
        loop, ours = kept[f"calm spot, usual faults, {save} s to save"]
        found.append(
            (f"calm spot, {save} s to save: our lost time over the loop's", (1 - ours) / (1 - loop), "<=", bound)
        )
    worst = max(100 * (loop - ours) for loop, ours in kept.values())
    return [*found, ("the most points by which the loop keeps more", worst, "<=", 0.5)]


if __name__ == "__main__":
    sys.exit(main())
