"""Many seeded months, and the verdicts that were wrong in them."""

import random

from robust_tpu.model_dir.attempts import Outcome

from . import jobs
from .world import World

MOST_ATTEMPTS_AT_A_DEFECT = 5
HEALTHY_GIVEN_UP = "a healthy job was given up on"
WRONG_VERDICTS = (
    "a false success",
    HEALTHY_GIVEN_UP,
    f"a defect was met more than {MOST_ATTEMPTS_AT_A_DEFECT} times",
    "a healthy attempt was ended",
    "a hang was missed",
)


def simulate(seed, is_healthy, seconds=jobs.MONTH):
    make_job = jobs.healthy_job if is_healthy else jobs.defective_job
    job = make_job(random.Random(f"job {seed}"), seconds)
    return job, World(job, seed).run()


def wrong_verdicts(job, result):
    has_finished = result.last.outcome == Outcome.FINISHED
    is_done = result.saved_step == job.steps
    findings = [
        has_finished and not is_done,
        not has_finished and job.defect is None,
        result.defect_met > MOST_ATTEMPTS_AT_A_DEFECT,
        result.healthy_attempts_ended,
        result.hangs_missed,
    ]
    return [name for name, found in zip(WRONG_VERDICTS, findings) if found]
