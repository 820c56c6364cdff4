"""--until-step."""

import pytest

from robust_tpu.supervise import outcomes

from .test_policy import attempt, ran

OWN = {"series": "/#"}


def exited(first_step=None, last_step=None, **fields):
    return attempt("finished", first_step=first_step, last_step=last_step, **fields)


@pytest.mark.parametrize(
    "attempts",
    [
        [exited(1, 100)],
        [exited(0, 99)],
        [ran(0, 50), exited(40, 99)],
        [exited(to_step=100, **OWN)],
        [exited(10, 90, advanced=True, to_step=100, **OWN)],
    ],
    ids=["from 1", "from 0", "resumed", "by the checkpoint", "logged less often than saved"],
)
def test_the_step_is_reached(attempts):
    assert outcomes.of_shortfall(attempts, 100) is None


@pytest.mark.parametrize(
    ("attempts", "where"),
    [
        ([exited(1, 99)], "at step 99"),
        ([exited(0, 98)], "at step 98"),
        ([exited(to_step=50, **OWN)], "at step 50"),
        ([exited(1, 30, advanced=True, to_step=9000)], "at step 30"),
        ([exited(1, 30, to_step=100, **OWN)], "at step 30"),
        ([ran(0, 50), exited()], "before any step"),
    ],
    ids=["from 1", "from 0", "by the checkpoint", "another run's checkpoint", "not resumed", "no step this time"],
)
def test_an_exit_short_of_it_is_a_failure(attempts, where):
    assert outcomes.of_shortfall(attempts, 100)[:3] == ("failed", f"exit code 0 {where}, short of --until-step 100", 1)


@pytest.mark.parametrize(("has_saved", "outcome"), [(True, "bad config"), (False, "failed")])
def test_with_no_step_at_all_it_says_so(has_saved, outcome):
    ending = outcomes.of_shortfall([exited(advanced=has_saved)], 100)
    assert (ending.outcome, "no step is known" in ending.cause) == (outcome, True)
