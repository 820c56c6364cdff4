"""The arithmetic that gives each row its source."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, strategies as st

from robust_tpu import ConfigError
from robust_tpu.data.mixture.checks import phases_of
from robust_tpu.data.mixture.schedule import Schedule

pytestmark = pytest.mark.stacks("estimator", "legacy")
STEPS = 200
EVERYTHING = slice(None)


def schedule(weights, rows, steps=STEPS):
    count = len(weights[0]) if isinstance(weights, dict) else len(weights)
    return Schedule(phases_of(weights, count), count, steps, rows)


def owners(made):
    """By step and row, the source."""
    fills = np.array([made.fills(source, EVERYTHING, EVERYTHING) for source in range(len(made.sizes))])
    assert (fills.sum(axis=0) == 1).all()
    return fills.argmax(axis=0)


def weights_of(count):
    weight = st.one_of(st.integers(0, 9), st.floats(1e-4, 1))
    return st.lists(weight, min_size=count, max_size=count).filter(any)


PHASES = st.integers(1, 30).flatmap(lambda n: st.fixed_dictionaries(dict.fromkeys([0, 37, 38, 150], weights_of(n))))


@given(PHASES, st.integers(1, 300))
def test_every_source_has_its_share_at_every_step_and_in_all_steps_so_far(weights, rows):
    made = schedule(weights, rows)
    by_step = np.array([weights[max(start for start in weights if start <= step)] for step in range(STEPS)], float)
    due = by_step / by_step.sum(axis=1, keepdims=True) * rows
    taken = (owners(made)[:, :, None] == np.arange(due.shape[1])).sum(axis=1)
    assert np.abs(taken - due).max() <= 2
    assert np.abs(np.cumsum(taken - due, axis=0)).max() <= 2
    assert not taken[due == 0].any()
    assert made.used(0, 99).tolist() == (owners(made)[:99] == 0).sum(axis=0).tolist()


@given(PHASES, st.integers(1, 300))
def test_later_weights_and_more_steps_change_no_earlier_step(weights, rows):
    shorter = schedule({start: weights[start] for start in (0, 37)}, rows, steps=60)
    assert owners(shorter)[:38].tolist() == owners(schedule(weights, rows))[:38].tolist()


@pytest.mark.parametrize("weights", [[3, 1], [50, 30, 15, 4, 1]])
def test_all_rows_go_through_a_source_at_the_same_pace(weights):
    made = schedule(weights, 512, steps=100_000)
    assert max(np.ptp(made.used(source, 100_000)) for source in range(len(weights))) <= 20


def test_the_schedule_is_the_same_in_every_release():
    weights = {0: [3, 1, 0, 0], 50: [0.2, 0.3, 0.1, 0.4], 120: [0, 0, 1, 0]}
    assert hashlib.sha256(owners(schedule(weights, 24)).astype("u1")).hexdigest()[:16] == "63ffdc549f88cab4"


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1], "must be 2 finite numbers"),
        ([1, -1], "at least 0"),
        ([1, float("nan")], "finite"),
        ("12", "finite numbers"),
        ([0, 0], "every weight is 0"),
        ({5: [1, 1]}, "no weights for step 0"),
        ({0: [1, 1], "9": [1, 1]}, "the key '9' is not a step"),
        ({0: [1, 1], 9: [1]}, r"weights\[9\]"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ConfigError, match=message):
        phases_of(weights, 2)
