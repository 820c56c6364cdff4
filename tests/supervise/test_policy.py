import pytest
from hypothesis import given, strategies as st

from robust_tpu.supervise import policy
from robust_tpu.supervise.policy import Attempt

OUTCOMES = {"f": policy.FAILED, "s": policy.STALLED, "p": policy.PREEMPTED}


def attempt(outcome, advanced=False, number=1, **fields):
    plain = {"cause": "", "exit_code": 1, "from_step": None, "to_step": None, "last_step": None, "started_at": 0.0}
    seconds = {"waited_seconds": 0.0, "seconds": 1.0, "kept_seconds": 0.0}
    return Attempt(number=number, outcome=outcome, advanced=advanced, **{**plain, **seconds, **fields})


def decide(history, max_restarts=1000, backoff=2.0, jitter=1.0):
    """`history` has a letter for each attempt: a capital if it reached a new checkpoint."""
    attempts = [attempt(OUTCOMES[letter.lower()], letter.isupper()) for letter in history]
    return policy.decide(attempts, max_restarts=max_restarts, backoff=backoff, jitter=jitter)


@pytest.mark.parametrize("history", ["f", "fs", "ffF", "ffFff", "ffPss", "ffpppp", "p" * 19, "F" * 500])
def test_restarts_while_there_is_hope(history):
    assert decide(history).restart


@pytest.mark.parametrize("history", ["fff", "sfs", "Ffff", "fpfpf", "p" * 20])
def test_gives_up_after_attempts_that_gain_nothing(history):
    decision = decide(history)
    assert not decision.restart
    assert "in a row" in decision.reason


@pytest.mark.parametrize("letter", "FP")
def test_max_restarts_caps_even_attempts_that_advance(letter):
    assert decide(letter * 4, max_restarts=4).restart
    assert decide(letter * 5, max_restarts=4) == (False, 0, "--max-restarts is 4")
    assert not decide(letter, max_restarts=0).restart


@pytest.mark.parametrize("outcome", [policy.FINISHED, policy.INTERRUPTED, policy.BAD_CONFIG, policy.BAD_DATA])
def test_some_outcomes_are_never_retried(outcome):
    assert not policy.decide([attempt(outcome, True)], max_restarts=9, backoff=1, jitter=0).restart


def test_the_delay_doubles_up_to_a_limit_and_progress_resets_it():
    assert [decide(history).delay for history in ("F", "Ff", "Ffp", "p" * 19, "ppF")] == [2, 4, 8, 300, 2]


@given(st.text("pP", min_size=1, max_size=19), st.floats(0, 1))
def test_jitter_takes_up_to_half_off_the_delay(history, jitter):
    longest = decide(history).delay
    assert decide(history, jitter=0).delay == longest / 2 <= decide(history, jitter=jitter).delay <= longest
