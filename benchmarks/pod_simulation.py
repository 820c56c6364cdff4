"""Seeded histories of pods under the real protocol, on a virtual clock. Exits 1 if any breaks an invariant."""

from __future__ import annotations

import argparse
import collections
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.simulator.pod import world


def tally(seed: int) -> collections.Counter:
    result = world.simulate(seed)
    for violation in result.violations:
        print(f"Seed {seed}: {violation}", flush=True)
    counts = collections.Counter(result.violations)
    counts.update(f"fault: {fault.kind}" for fault in result.struck)
    counts.update(f"fault at: {fault.moment}" for fault in result.struck)
    counts.update(f"exit: {one.verdict.outcome if one.verdict else 'killed'}" for one in result.supervisors)
    counts["hosts: over 16" if result.plan.hosts > 16 else "hosts: 2 to 16"] += 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first history")
    args = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        seeds = range(args.seed, args.seed + args.histories)
        total = sum(pool.map(tally, seeds, chunksize=20), collections.Counter())
    for name in [*sorted(set(total) - set(world.VIOLATIONS)), *world.VIOLATIONS]:
        print(f"{total[name]:>8,}  {name}")
    return int(any(total[name] for name in world.VIOLATIONS))


if __name__ == "__main__":
    sys.exit(main())
