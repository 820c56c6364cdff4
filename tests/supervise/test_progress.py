"""How far an attempt is said to have got, by its steps, scalars and checkpoints."""

import pytest

from robust_tpu.model_dir.event_files import Curve
from robust_tpu.model_dir.folder import Change
from robust_tpu.model_dir.layouts import STEP, Saved
from robust_tpu.supervise import remarks
from tests.simulator.attempt import VirtualAttempt, make_settings, make_start

from .test_policy import attempt as earlier_attempt

OTHER_RUN = {"old/#": Saved("old/9000", 9000, STEP)}


def saved(step, folder=""):
    return Saved(f"{folder}ckpt-{step}", step, STEP)


def train(attempt, first, last):
    """A step a second, from 20 s on."""
    for step in range(first, last + 1):
        attempt.at(20 + step - first).beat(phase="step", seconds_left=100, first_step=first, step=step)
    return attempt


def said(attempt):
    return " ".join(remark.text for remark in remarks.during(attempt.state, attempt.settings, attempt.now))


def logged(attempt, *curves):
    return attempt.send(Change({}, None, [Curve(*curve, None) for curve in curves]))


def test_without_heartbeats_only_the_time_between_checkpoints_is_known_to_be_kept():
    record = VirtualAttempt().at(30).save(saved(0)).at(40).save(saved(5)).at(47).save(saved(10)).exit(0).record()
    assert (record.advanced, record.from_step, record.to_step, record.kept_seconds) == (True, None, 10, 7)


@pytest.mark.parametrize(("before", "step"), [({}, 0), ({"/#": saved(5)}, 5), ({"/#": saved(5)}, 2)])
def test_step_zero_the_same_step_and_a_lower_one_are_no_advance(before, step):
    attempt = VirtualAttempt(start=make_start(before)).save(saved(step)).save(Saved("export/saved_model.pb"), "export/")
    assert not attempt.exit(1).record().advanced


@pytest.mark.parametrize(("trial", "is_further"), [("trial_0/", False), ("trial_1/", True)])
def test_a_sweep_gets_further_with_each_trial_that_is_new(trial, is_further):
    attempt = VirtualAttempt(start=make_start({"trial_0/": Saved("trial_0/weights.h5", written=1)}))
    attempt.beat(first_step=0, step=50).save(Saved(f"{trial}weights.h5", written=2), trial).beat(step=3)
    assert attempt.exit(-9).record().higher_checkpoint == is_further


def test_an_older_run_under_the_same_root_is_not_this_jobs():
    attempt = train(VirtualAttempt(start=make_start(OTHER_RUN)), 0, 60).save(saved(60, "new/"), "new/#")
    record = attempt.exit(0).record()
    assert (record.from_step, record.to_step, record.series, record.kept_seconds) == (None, 60, "new/#", 60)
    assert "did not resume" not in said(attempt)


def test_a_run_that_saves_beside_this_one_gains_it_nothing():
    attempt = VirtualAttempt(start=make_start(OTHER_RUN)).save(Saved("old/9500", 9500, STEP), "old/#")
    record = train(attempt, 0, 10).exit(-9).record()
    assert (record.advanced, record.to_step, record.series) == (False, None, None)


def test_nor_does_it_gain_a_job_anything_that_hangs_in_its_startup():
    attempt = VirtualAttempt(start=make_start(OTHER_RUN)).save(Saved("old/9500", 9500, STEP), "old/#")
    assert not attempt.at(900).beat(phase="startup", seconds_left=100, idle=900).exit(75).record().advanced


def test_starting_over_the_jobs_own_checkpoint_is_warned_of():
    attempt = train(VirtualAttempt(start=make_start(OTHER_RUN, series="old/#")), 0, 1)
    assert "did not resume: it began at step 0, and the checkpoint is at 9000" in said(attempt)


@pytest.mark.parametrize(("first_step", "warns"), [(0, True), (None, True), (500, False)])
def test_the_only_copy_of_the_weights_is_named_unless_the_script_is_seen_to_resume(first_step, warns):
    attempt = VirtualAttempt().beat(first_step=first_step, step=first_step).save(Saved("model.msgpack")).exit(-9)
    text = " ".join(remarks.before_restart(attempt.state, [attempt.record()]))
    assert ("model.msgpack is the only copy" in text) == warns


@pytest.mark.parametrize(("earlier_start", "warns"), [(500, True), (10, False)])
def test_by_tensorboard_only_a_rising_start_shows_that_the_script_resumes(earlier_start, warns):
    attempt = logged(VirtualAttempt(), ("events", "loss", 500, 900)).save(Saved("last.pt")).exit(-9)
    attempts = [earlier_attempt("failed", first_step=earlier_start), attempt.record()]
    assert bool(list(remarks.before_restart(attempt.state, attempts))) == warns


def test_tensorboard_gives_the_steps_of_the_training_loss():
    attempt = logged(VirtualAttempt(make_settings(stop_on_nan=True)), ("events", "epoch", 1, 1))
    logged(attempt, ("validation/events", "loss", 7, 7), ("events", "tokens", 9, 999), ("events", "train/loss", 10, 30))
    record = logged(attempt, ("events", "train/loss", 40, 50)).exit(0).record()
    assert (record.first_step, record.last_step, record.step_is_inferred) == (10, 50, True)
    assert "watches the TensorBoard scalar 'train/loss'" in said(attempt)


def test_heartbeats_outrank_tensorboard():
    attempt = train(logged(VirtualAttempt(), ("events", "epoch_loss", 1, 1)), 100, 200)
    record = logged(attempt, ("events", "epoch_loss", 2, 2)).exit(0).record()
    assert (record.first_step, record.last_step, record.step_fell) == (100, 200, False)


def test_a_loss_that_was_never_seen_is_not_passed_in_silence():
    assert "--stop-on-nan was not checked" in said(train(VirtualAttempt(make_settings(stop_on_nan=True)), 0, 5).exit(0))
