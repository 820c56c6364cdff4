"""A small run of the campaign in `benchmarks/simulation.py`."""

import pytest

from . import campaign
from .jobs import DAY

pytestmark = pytest.mark.stacks("estimator")  # It needs no framework, and takes a while.


@pytest.mark.parametrize("seed", range(12))
def test_a_healthy_job_finishes_a_week_of_random_faults(seed):
    job, result = campaign.simulate(seed, is_healthy=True, seconds=7 * DAY)
    assert campaign.wrong_verdicts(job, result) == [], (job, result)
    assert result.attempts > 10


@pytest.mark.parametrize("first_seed", range(0, 100, 20))
def test_defective_jobs_are_stopped_soon_and_never_called_finished(first_seed):
    months = [campaign.simulate(seed, is_healthy=False, seconds=DAY) for seed in range(first_seed, first_seed + 20)]
    assert [(job, result) for job, result in months if campaign.wrong_verdicts(job, result)] == []
    assert sum(result.defect_met >= 2 for _, result in months) > 10
