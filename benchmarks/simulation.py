"""Seeded months of healthy and of defective jobs under the real deciding code, on a virtual clock.

Exits 1 on any wrong verdict, except for one healthy job in a thousand that is given up on.
"""

from __future__ import annotations

import argparse
import collections
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.simulator import campaign
from tests.simulator.jobs import DAY


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--months", type=int, default=1000, help="of each kind of job")
    parser.add_argument("--seed", type=int, default=0, help="that of the first month")
    args = parser.parse_args()
    seeds = range(args.seed, args.seed + args.months)
    wrong = collections.Counter()
    with ProcessPoolExecutor() as pool:
        for kind, is_healthy in (("healthy", True), ("defective", False)):
            months = list(pool.map(campaign.simulate, seeds, [is_healthy] * args.months, chunksize=10))
            for seed, (job, result) in zip(seeds, months):
                for verdict in campaign.wrong_verdicts(job, result):
                    wrong[verdict] += 1
                    print(f"Seed {seed}: {verdict}\n  {job}\n  {result}\n")
            report(kind, [result for _, result in months])
    for verdict in campaign.WRONG_VERDICTS:
        print(f"{wrong[verdict]:>6}  {verdict}")
    wrong[campaign.HEALTHY_GIVEN_UP] -= args.months // 1000
    return int(max(wrong.values()) > 0)


def report(kind: str, results: list) -> None:
    attempts, days = sum(one.attempts for one in results), sum(one.seconds for one in results) / DAY
    met = collections.Counter(one.defect_met for one in results if one.defect_met)
    print(f"{len(results):,} {kind} jobs: {attempts:,} attempts in {days:,.0f} days")
    print(f"  {sum('--max-restarts' in one.reason for one in results):,} went on until --max-restarts")
    for times, count in sorted(met.items()):
        print(f"  {count:,} were stopped after meeting their defect {times} times")


if __name__ == "__main__":
    sys.exit(main())
