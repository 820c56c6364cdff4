"""Made-up jobs, and the faults that they meet. Times are seconds."""

import dataclasses
import math
from typing import NamedTuple

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MONTH = 30 * DAY

# What a job reports: steps by heartbeat, steps in TensorBoard's files, or nothing but its uncaught errors.
HEARTBEATS = "heartbeats"
TENSORBOARD = "tensorboard"
SILENT = "silent"

# A job's checkpoints: named by step, one file that is rewritten, or under names that mean nothing to the supervisor.
NUMBERED = "numbered"
REWRITTEN = "rewritten"
UNRECOGNIZED = "unrecognized"

# The mean time between two faults of each kind. Any fault may come at any moment, start-up included.
CALM = {
    "error": DAY,  # Always from the same line.
    "kill": DAY,
    "network error": 2 * DAY,
    "hang": 2 * DAY,
    "freeze": 4 * DAY,
    "caught stall": 4 * DAY,
    "dead thread": 10 * DAY,
    "early exit": 10 * DAY,
    "notice": 32 * HOUR,
    "lost supervisor": 32 * HOUR,
}
BAD_SPOT = {**CALM, "notice": 4.8 * HOUR, "lost supervisor": 4.8 * HOUR}
NEEDS_HEARTBEATS = ("caught stall", "dead thread")


class Defect(NamedTuple):
    """A fault that comes in every attempt that gets there."""

    fault: str
    where: str  # "at a step", "after as many steps" or "in start-up".
    resumes: bool = True


DEFECTS = [
    *(Defect(fault, "at a step") for fault in ("bug", "kill", "hang", "freeze", "early exit", *NEEDS_HEARTBEATS)),
    Defect("network error", "at a step"),
    *(Defect(fault, "in start-up") for fault in ("bug", "kill", "hang", "network error")),
    Defect("bug", "after as many steps"),
    Defect("kill", "after as many steps", resumes=False),
    Defect("hang", "after as many steps", resumes=False),
    Defect("failed save", "at the end"),
]


@dataclasses.dataclass(frozen=True)
class Job:
    tells: str
    checkpoints: str
    step_seconds: float
    startup_seconds: float
    save_every: int  # Steps.
    steps: int
    faults: dict
    shares_the_folder: bool  # Another run saves ever higher steps beside it.
    defect: Defect = None
    defect_step: int = 0

    @property
    def has_target(self):
        """Whether it runs with --until-step."""
        return self.tells == HEARTBEATS or self.checkpoints == NUMBERED

    def can_meet(self, fault):
        if fault == "early exit":
            return self.has_target
        return self.tells == HEARTBEATS or fault not in NEEDS_HEARTBEATS

    def next_random_fault(self, chance):
        """The seconds until the next random fault, and the fault's name."""
        return min((chance.expovariate(1 / mean), name) for name, mean in self.faults.items() if self.can_meet(name))

    def seconds_until_defect(self, first_step):
        if self.defect is None:
            return math.inf
        if self.defect.where == "in start-up":
            return self.startup_seconds / 2
        steps = {
            "at a step": self.defect_step - first_step,
            "after as many steps": self.defect_step,
            "at the end": self.steps - first_step - 0.5,
        }
        return self.startup_seconds + (steps[self.defect.where] + 0.25) * self.step_seconds


def healthy_job(chance, seconds=MONTH):
    """A job that needs that long for its steps, and meets only random faults."""
    tells = chance.choice([HEARTBEATS, HEARTBEATS, TENSORBOARD, SILENT])
    layouts = [NUMBERED, NUMBERED, REWRITTEN]
    if tells == HEARTBEATS:
        layouts.append(UNRECOGNIZED)
    step_seconds = chance.choice([0.25, 1, 5, 20])
    return Job(
        tells=tells,
        checkpoints=chance.choice(layouts),
        step_seconds=step_seconds,
        startup_seconds=chance.uniform(2, 25) * MINUTE,
        save_every=int(chance.choice([20, 30, 60]) * MINUTE / step_seconds),
        steps=int(seconds / step_seconds),
        faults=chance.choice([CALM, CALM, BAD_SPOT]),
        shares_the_folder=tells == HEARTBEATS and chance.random() < 0.25,
    )


def defective_job(chance, seconds=MONTH):
    """A job that can never finish properly. Its defect lies an hour or more into its steps, and within a day."""
    defect = chance.choice(DEFECTS)
    while True:
        job = healthy_job(chance, seconds)
        if job.can_meet(defect.fault) and _leaves_evidence(job, defect):
            step = int(chance.uniform(HOUR, min(DAY, seconds / 4)) / job.step_seconds)
            return dataclasses.replace(job, defect=defect, defect_step=step + 1)


def _leaves_evidence(job, defect):
    """With no steps reported, nothing tells a job that repeats itself from one that advances."""
    if defect.fault == "failed save" or defect == Defect("network error", "at a step"):
        return job.tells == HEARTBEATS
    return defect.where != "after as many steps" or job.tells != SILENT
