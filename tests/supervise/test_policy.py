import dataclasses

import pytest
from hypothesis import given, strategies as st

from robust_tpu.model_dir import journal
from robust_tpu.model_dir.attempts import Attempt, Outcome
from robust_tpu.supervise import policy

OUTCOMES = {"f": Outcome.FAILED, "s": Outcome.STALLED, "p": Outcome.PREEMPTED, "i": Outcome.INTERRUPTED}
ERROR = {"error_kind": "unclassified", "error_place": "KeyError in load, line 4"}
TRANSIENT = {"error_kind": "transient", "error_place": "OSError in load, line 2"}
SAVED = {"advanced": True, "higher_checkpoint": True}


def attempt(outcome, advanced=False, number=1, **fields):
    plain = {"cause": "", "exit_code": 1, "from_step": None, "to_step": None, "last_step": None, "started_at": 0.0}
    seconds = {"waited_seconds": 0.0, "seconds": 1.0, "kept_seconds": 0.0}
    return Attempt(number=number, outcome=outcome, advanced=advanced, **{**plain, **seconds, **fields})


def ran(first, last, outcome="failed", **fields):
    """An attempt that made a step a second."""
    steps = {"first_step": first, "last_step": last, "steps_made": last - first, "seconds": last - first}
    return attempt(outcome, **steps, **fields)


def decide(history, max_restarts=1000, backoff=2.0, jitter=1.0):
    """`history` is a list of attempts, or has a letter for each: a capital if it reached a new checkpoint."""
    if isinstance(history, str):
        history = [attempt(OUTCOMES[letter.lower()], letter.isupper()) for letter in history]
    return policy.decide(history, max_restarts=max_restarts, backoff=backoff, jitter=jitter)


def given_up_after(attempts):
    """The number of attempts and the reason, or None if every one is restarted."""
    for count in range(1, len(attempts) + 1):
        decision = decide(attempts[:count])
        if not decision.restart:
            return count, decision.reason
    return None


@pytest.mark.parametrize("history", ["f", "fs", "ffF", "ffFff", "ffPss", "ffpppp", "p" * 19, "F" * 500, "fiiif"])
def test_restarts_while_there_is_hope(history):
    assert decide(history).restart


@pytest.mark.parametrize("history", ["fff", "sfs", "Ffff", "fpfpf", "fifif", "p" * 20])
def test_gives_up_after_attempts_that_gain_nothing(history):
    decision = decide(history)
    assert not decision.restart
    assert "in a row" in decision.reason


@pytest.mark.parametrize("letter", "FP")
def test_max_restarts_caps_even_attempts_that_advance(letter):
    assert decide(letter * 4, max_restarts=4).restart
    assert decide(letter * 5, max_restarts=4) == (False, 0, "--max-restarts is 4")
    assert not decide(letter, max_restarts=0).restart


def test_a_lost_supervisor_uses_up_no_restart():
    assert decide("IIIF", max_restarts=1).restart


@pytest.mark.parametrize("outcome", [Outcome.FINISHED, Outcome.INTERRUPTED, Outcome.BAD_CONFIG, Outcome.BAD_DATA])
def test_some_outcomes_are_never_retried(outcome):
    assert not decide([attempt(outcome, True)]).restart


def test_the_delay_doubles_up_to_a_limit_and_progress_resets_it():
    assert [decide(history).delay for history in ("F", "Ff", "Ffp", "p" * 19, "ppF")] == [2, 4, 8, 300, 2]


def test_an_outage_at_the_start_is_given_minutes_to_pass():
    assert [decide([attempt("failed", **TRANSIENT)] * count).delay for count in (1, 2, 3, 4)] == [8, 32, 128, 300]


@given(st.text("pP", min_size=1, max_size=19), st.floats(0, 1))
def test_jitter_takes_up_to_half_off_the_delay(history, jitter):
    longest = decide(history).delay
    assert decide(history, jitter=0).delay == longest / 2 <= decide(history, jitter=jitter).delay <= longest


HEALTHY = {
    "it resumes from files that mean nothing": [ran(20 * n, 20 * n + 25) for n in range(30)],
    "the second error is at a step that was passed": [ran(0, 150, **SAVED, **ERROR), ran(100, 120, **ERROR)],
    "an attempt in between got further": [
        ran(0, 50, **SAVED, **ERROR),
        ran(40, 900, **SAVED),
        ran(880, 930, **SAVED, **ERROR),
    ],
    "two errors came only near each other": [ran(0, 1000, **SAVED, **ERROR), ran(900, 1905, **SAVED, **ERROR)],
    "the error also comes at random": [
        ran(0, 70, **SAVED, **ERROR),
        ran(60, 1060, **SAVED, **ERROR),
        ran(1000, 2000, **SAVED, **ERROR),
    ],
    "the same logged step, much later": [ran(0, 100, **SAVED, **ERROR), ran(90, 100, idle_seconds=900, **ERROR)],
    "nine faults at unrelated steps": [ran(0, 100 * 2**n) for n in range(9)],
    "its count restarts, and its epochs go on": [ran(0, 25, **SAVED)] * 30,
    "its count restarts, and its checkpoints go on": [ran(0, 25, to_step=40 + 20 * n, **SAVED) for n in range(30)],
    "its optimizer is not restored": [ran(1, 100 + 7 * n, advanced=True, step_is_inferred=True) for n in range(30)],
    "its TensorBoard steps begin again": [ran(10, 500, step_is_inferred=True, **SAVED)] * 30,
    "a sweep": [ran(0, 10 + n, advanced=True, step_fell=True) for n in range(30)],
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_job_that_may_be_healthy_is_restarted(case):
    assert given_up_after(HEALTHY[case]) is None


HOPELESS = {
    "again at step 150": (2, [ran(0, 150, **SAVED, **ERROR), ran(100, 150, **ERROR)]),
    "again after 1000 steps": (2, [ran(900 * n, 900 * n + 1000, **SAVED, **ERROR) for n in range(9)]),
    "again after 1002 steps": (3, [ran(900 * n, 901 * n + 1000, **SAVED, **ERROR) for n in range(9)]),
    "again after training had finished": (2, [ran(0, 9 * n, trained=True, **SAVED, **ERROR) for n in (1, 2)]),
    "again with no sign of a higher step": (3, [attempt("failed", True, **ERROR)] * 9),
    "3 of them at step 10": (3, [ran(0, 10, "stalled", advanced=True)] * 9),
    "in the same way at step 500": (3, [ran(100 * n, 500, "stalled", **SAVED) for n in range(5)]),
    "in the same way at step 10": (3, [ran(0, 10, "stalled", advanced=True, step_is_inferred=True)] * 9),
    "does not resume": (3, [ran(0, 100 * 2**n, began_anew=True) for n in range(9)]),
    "4 attempts in a row": (4, [attempt("stalled", seconds=1800)] * 9),
    "5 attempts in a row": (5, [attempt("failed", **TRANSIENT)] * 9),
    "5 attempts in a row failed": (5, [ran(0, 1000 + 40 * n) for n in range(9)]),
    "10 attempts in a row": (10, [ran(0, 100 * 2**n) for n in range(19)]),
}


@pytest.mark.parametrize("reason", HOPELESS)
def test_a_job_that_repeats_its_failure_is_given_up_on(reason):
    count, attempts = HOPELESS[reason]
    found = given_up_after(attempts)
    assert found is not None
    assert (found[0], reason in found[1]) == (count, True), found


@pytest.mark.parametrize(
    ("last", "carries_on"),
    [
        (attempt("interrupted", cause="SIGTERM"), True),
        (attempt("interrupted", cause="SIGINT"), False),
        (attempt("failed"), True),
        (attempt("bad data"), False),
        (attempt("finished"), False),
    ],
)
def test_the_next_supervisor_of_a_job_inherits_its_attempts_unless_the_job_has_ended(last, carries_on):
    last = dataclasses.replace(last, number=2, started_at=1, final=policy.is_final(last, decide([last])))
    records = [{**one.to_record(), "job": "ours"} for one in (attempt("failed"), last)]
    records.append({**attempt("failed", run="an evaluator's", started_at=2).to_record(), "job": "another"})
    assert len(journal.past_of("ours", records).attempts) == (2 if carries_on else 0)
