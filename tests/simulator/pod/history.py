"""A seeded plan of what happens to a pod. Times are seconds, with a bucket's intervals."""

from __future__ import annotations

import random
from typing import NamedTuple

from robust_tpu.model_dir import status
from robust_tpu.supervise.pod import pod_status

PATIENCE = 240.0
STEP_TIMEOUT = 150.0
SIZES = [2] * 6 + [3] * 5 + [4] * 4 + [5, 6, 8, 8, 16]

# Faults of a supervisor or its trainer.
KILL = "kill"
TERM = "term"
REPLACE = "replace"  # The supervisor is frozen, and the launcher starts another.
FREEZE = "freeze"
DOUBLE = "double"  # The launcher starts a second supervisor beside a healthy one.
CRASH = "crash"  # The trainer fails, and leaves a truncated checkpoint.

# Faults of the storage.
SLOW = "slow"
FAIL = "fail"
LATE = "late"  # A write lands after its caller has got an error.
DENY = "deny"
WIPE = "wipe"  # The status folder is emptied.
STORAGE_FAULTS = (SLOW, FAIL, LATE, DENY)
# A fault comes when the pod reaches a stage, when its host does one of these, or at some time.
MOMENTS = (
    *pod_status.STAGES,
    status.WAITING,
    status.ENDED,
    status.EXITED,
    "finished",
    "repair",
    "repair",
    "any",
    "any",
)


class Fault(NamedTuple):
    kind: str
    host: int | None  # None for every host.
    moment: str
    delay: float  # After that moment.
    seconds: float  # How long it lasts, or until the launcher starts the host again.
    elsewhere: bool  # The next supervisor is on another machine.


class History(NamedTuple):
    hosts: int
    jobs: tuple[str, ...]  # Each host runs one after the other, as long as they succeed.
    in_step: bool  # Whether a trainer needs all the others for a step.
    max_restarts: int
    starts: list[float | None]  # By host. None if it is never started.
    faults: list[Fault]
    is_harmless: bool  # Nothing in it is a reason to end an attempt.


def plan(seed):
    chance = random.Random(f"pod {seed}")
    is_large = chance.random() < 0.03
    hosts = chance.randint(17, 64) if is_large else chance.choice(SIZES)
    is_harmless = chance.random() < 0.15
    starts = [chance.uniform(0, chance.choice([1, 1, 20, 80])) for _ in range(hosts)]
    if not is_harmless and chance.random() < 0.03:
        starts[chance.randrange(hosts)] = None
    if is_harmless:
        faults = [_harmless_fault(chance, hosts) for _ in range(chance.randint(1, 2))]
    else:
        faults = [_fault(chance, hosts) for _ in range(chance.randint(1, 6))]
    if any(fault.moment in ("repair", pod_status.RECOVERING) for fault in faults):
        faults.append(Fault(CRASH, chance.randrange(hosts), pod_status.RUNNING, chance.uniform(4, 20), 0, False))
    # A supervisor that arrives at an emptied folder cannot know of the others.
    if not any(fault.kind in (KILL, TERM, REPLACE, DOUBLE) for fault in faults) and chance.random() < 0.1:
        faults.append(Fault(WIPE, None, pod_status.RUNNING, chance.uniform(0, 100), 0, False))
        is_harmless = False
    jobs = chance.choice([("train",), ("train", "evaluate")])
    in_step = chance.random() < 0.7
    max_restarts = chance.choice([0, 2, 9, 9])
    return History(hosts, jobs, in_step, max_restarts, starts, faults, is_harmless)


def _fault(chance, hosts):
    kind = chance.choice([KILL, TERM, REPLACE, FREEZE, FREEZE, DOUBLE, CRASH, CRASH, CRASH, *STORAGE_FAULTS])
    host = chance.choice([0, 0, None, *(chance.randrange(hosts) for _ in range(4))])
    moment = chance.choice(MOMENTS)
    max_delay = 200 if moment == "any" else chance.choice([0.1, 2, 10])
    delay = chance.uniform(0, max_delay)
    seconds = chance.uniform(0, chance.choice([3, 40, 150, 150, 400]))
    return Fault(kind, host, moment, delay, seconds, chance.random() < 0.5)


def _harmless_fault(chance, hosts):
    """A second supervisor, or an outage of the folder that ends while the hosts are still patient."""
    if chance.random() < 0.5:
        return Fault(
            DOUBLE, chance.randrange(hosts), pod_status.RUNNING, chance.uniform(0, 20), 0, chance.random() < 0.5
        )
    kind = chance.choice([FAIL, LATE])
    return Fault(kind, None, pod_status.RUNNING, chance.uniform(5, 60), chance.uniform(0, PATIENCE / 3), False)
