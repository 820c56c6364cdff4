"""A small run of the campaign in `benchmarks/pod_simulation.py`, and proof that its checks can fail."""

import pytest

from robust_tpu.supervise.pod import arrival, culprit, leader, member, pod_status
from robust_tpu.supervise.policy import Decision

from .pod import world

pytestmark = pytest.mark.stacks("estimator")  # It needs no framework, and takes a while.


def violations(seeds):
    return ((seed, found) for seed in seeds for found in world.simulate(seed).violations)


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_no_history_breaks_an_invariant(first_seed):
    assert list(violations(range(first_seed, first_seed + 50))) == []


@pytest.mark.parametrize(
    ("owner", "name", "broken", "violation"),
    [
        (arrival.Arrival, "_may_be_alive_elsewhere", lambda *_: False, world.TWO_TRAINERS),
        (arrival.Arrival, "_repeats_finished_job", lambda *_: False, world.RAN_AGAIN),
        (culprit, "judge", lambda _: pod_status.Verdict(), world.FALSE_SUCCESS),
        (pod_status.PodStatus, "is_led_between_attempts", lambda *_: True, world.LOST_CHECKPOINT),
        (leader.Leader, "_must_end", lambda *_: False, world.ENDLESS_WAIT),
        (member, "out_of_restarts", lambda _: Decision(True), world.OVER_BUDGET),
    ],
)
def test_a_broken_rule_is_noticed(monkeypatch, owner, name, broken, violation):
    monkeypatch.setattr(owner, name, broken)
    assert any(found == violation for _, found in violations(range(370, 2000)))
