"""Many seeded months, and the verdicts that were wrong in them."""

import random

from robust_tpu.model_dir.attempts import Outcome

from . import jobs
from .world import World

MOST_ATTEMPTS_AT_A_DEFECT = 5

FALSE_SUCCESS = "a false success"
HEALTHY_GIVEN_UP = "a healthy job was given up on"
DEFECT_MET_TOO_OFTEN = f"a defect was met more than {MOST_ATTEMPTS_AT_A_DEFECT} times"
HEALTHY_ENDED = "a healthy attempt was ended"
HANG_MISSED = "a hang was missed"
WRONG_VERDICTS = (FALSE_SUCCESS, HEALTHY_GIVEN_UP, DEFECT_MET_TOO_OFTEN, HEALTHY_ENDED, HANG_MISSED)


def simulate(seed, is_healthy, seconds=jobs.MONTH):
    make_job = jobs.healthy_job if is_healthy else jobs.defective_job
    job = make_job(random.Random(f"job {seed}"), seconds)
    return job, World(job, seed).run()


def wrong_verdicts(job, result):
    has_finished = result.last.outcome == Outcome.FINISHED
    is_done = result.saved_step == job.steps
    findings = {
        FALSE_SUCCESS: has_finished and not is_done,
        HEALTHY_GIVEN_UP: not has_finished and job.defect is None,
        DEFECT_MET_TOO_OFTEN: result.defect_met > MOST_ATTEMPTS_AT_A_DEFECT,
        HEALTHY_ENDED: result.healthy_attempts_ended > 0,
        HANG_MISSED: result.hangs_missed > 0,
    }
    return [verdict for verdict in WRONG_VERDICTS if findings[verdict]]
