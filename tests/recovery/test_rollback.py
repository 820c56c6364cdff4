"""Going back to an older checkpoint, in a format of the script's own, with real processes."""

import pytest

from robust_tpu.model_dir import set_aside
from robust_tpu.model_dir.attempts import Attempt
from robust_tpu.model_dir.layouts import COUNT, STEP, Saved
from robust_tpu.model_dir.set_aside import Cut
from robust_tpu.supervise import rollback
from robust_tpu.supervise.rollback import Suspicion
from tests.model_dir.folders import looked_at, newest
from tests.support.bucket import Bucket

pytestmark = pytest.mark.stacks("estimator")
# A script that saves every ten steps, and keeps its last two checkpoints.
TRAINER = """
    import json, pickle
    saved = sorted((here / "model").glob("step-*"), key=lambda path: int(path.stem[5:]))
    with open(here / "resumed", "a") as log:
        print(saved[-1].stem if saved else None, file=log)
    first, weight = 0, 1.0
    if saved:
        with open(saved[-1], "rb") as file:
            first, weight = {format}.load(file)
    for step in range(first + 1, 51):
        robust_tpu.beat(step, loss=weight)
        if {turns_nan}:
            weight = float("nan")
        if step % 10 == 0 and {saves}:
            saved.append(here / "model" / f"step-{{step}}.ckpt")
            content = {format}.dumps([step, weight])
            saved[-1].write_bytes(content.encode() if isinstance(content, str) else content)
            for old in saved[:-2]:
                old.unlink()
            del saved[:-2]
"""


def trainer(format="json", turns_nan="False", saves="True"):
    return TRAINER.format(format=format, turns_nan=turns_nan, saves=saves)


def write(job, **contents):
    job.model_dir.mkdir()
    for name, content in contents.items():
        (job.model_dir / f"{name.replace('_', '-')}.ckpt").write_bytes(content)


def resumed(job):
    return (job.folder / "resumed").read_text().split()


def aside(job):
    return sorted(path.name for path in job.model_dir.glob(f"{set_aside.FOLDER}/*/*"))


@pytest.mark.parametrize(("format", "tries"), [("pickle", 1), ("json", 2)])
def test_a_checkpoint_that_cannot_be_restored_is_set_aside(job, format, tries):
    sound = {"pickle": b"(lp0\nI10\naF1.0\na.", "json": b"[10, 1.0]"}[format]
    write(job, step_10=sound, step_20=b"?" * 20)
    assert job.run(job.python(trainer(format))).returncode == 0
    assert resumed(job) == ["step-20"] * tries + ["step-10"]
    assert aside(job) == ["step-20.ckpt.unreadable"]


def test_a_checkpoint_is_put_back_if_the_one_before_fails_alike(job):
    write(job, step_10=b"?", step_20=b"??")
    result = job.run(job.python(trainer("pickle")))
    assert (result.returncode, resumed(job), aside(job)) == (65, ["step-20", "step-10"], [])
    assert (job.model_dir / "step-20.ckpt").read_bytes() == b"??"


def test_a_checkpoint_is_put_back_if_the_script_would_train_from_the_start_without_it(job):
    write(job, step_10=b"", step_20=b"?")
    script = """
        import pickle
        if (model / "step-20.ckpt").exists():
            path = model / "step-20.ckpt"
            pickle.loads(path.read_bytes())
        robust_tpu.beat(0)
        hang()
    """
    assert job.run(job.python(script)).returncode == 1
    assert "did not resume from the older checkpoint" in job.logged("cause")[-1]
    assert aside(job) == []


def test_an_error_that_has_nothing_to_do_with_the_checkpoint_moves_nothing(job):
    write(job, step_10=b"", step_20=b"")
    result = job.run(job.python("path = model / 'step-20.ckpt'\npath.read_bytes()\nimport a_missing_module"))
    assert (result.returncode, job.logged("rollback")) == (1, [None] * 3)


@pytest.mark.parametrize(
    ("nan_after", "back_to", "moved"), [(25, "step-20", []), (30, "step-20", ["step-30.ckpt.nan"])]
)
def test_a_nan_is_rolled_back_before_the_script_deletes_the_sound_checkpoint(job, nan_after, back_to, moved):
    script = trainer(turns_nan=f"(attempt, step) == (1, {nan_after})")
    assert job.run(job.python(script), "--rollback-on-nan").returncode == 0
    assert (resumed(job), aside(job)) == (["None", back_to], moved)


@pytest.mark.parametrize(
    ("nan_after", "attempts", "said"), [(25, 2, "come again"), (5, 1, "no checkpoint from before")]
)
def test_a_nan_that_no_rollback_cures_stops_the_job(job, nan_after, attempts, said):
    assert job.run(job.python(trainer(turns_nan=f"step == {nan_after}")), "--rollback-on-nan").returncode == 65
    assert len(resumed(job)) == attempts
    assert said in job.logged("cause")[-1]


def test_a_checkpoint_of_nans_is_blamed_and_on_request_left_out(job):
    write(job, step_10=b"[10, 1.0]", step_20=b"[20, NaN]")
    assert job.run(job.python(trainer()), "--stop-on-nan").returncode == 65
    assert "the first after restoring step-20.ckpt: that checkpoint is at fault" in job.logged("cause")[0]
    assert job.run(job.python(trainer()), "--rollback-on-nan").returncode == 0
    assert aside(job) == ["step-20.ckpt.nan"]


def test_a_pod_goes_back_together(pod):
    script = trainer(turns_nan="(attempt, host, step) == (1, 0, 30)", saves="host == 0")
    pod.count = 2
    pod.script(
        script.replace("        robust_tpu.beat", "        meet(step)\n        robust_tpu.beat"), "--rollback-on-nan"
    )
    pod.model_dir.mkdir()
    pod.start()
    assert pod.wait() == [0, 0], pod.outputs()
    assert (resumed(pod), aside(pod)) == (["None", "None", "step-20", "step-20"], ["step-30.ckpt.nan"])


def test_in_a_bucket_a_folder_is_set_aside_and_put_back_whole(monkeypatch):
    files = {f"m/{step}/{name}": b"x" for step in (10, 20) for name in ("commit_success.txt", "default/d/0")}
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        bucket.objects.update(files)
        folder = looked_at(bucket.url("m"))
        ((older, latest),) = set_aside.all_checkpoints(folder).values()
        place = set_aside.cut_off(folder, [Cut(older, [latest])], "nan")
        assert (newest(bucket.url("m")), len(bucket.objects)) == ([("10", 10)], len(files))
        set_aside.put_back(bucket.url("m"), place, "nan")
        assert dict(bucket.objects) == files


def after_nan(suspicion, kept_seconds=0.0, done=None):
    """The journal's record of an attempt that ended in a NaN. `done` is the rollback that followed it."""
    record = {"suspicion": suspicion._replace(is_nan=True)._asdict(), "rollback": None}
    if done is not None:
        record["rollback"] = done._asdict()
    return Attempt(1, "bad data", "", 65, True, None, None, 9, 0, 0, 0, kept_seconds, steps_made=9, **record)


def test_epochs_go_by_when_they_were_seen_and_another_runs_checkpoints_stay():
    series = {"/#": [Saved(f"epoch_{n}", n, COUNT) for n in (1, 2, 3)], "other/#": [Saved("other/900", 900, STEP)]}
    plan = rollback.plan([after_nan(Suspicion(finite_step=700, proven={"/#": 2}))], series, on_nan=True)
    assert plan.cuts == [Cut(series["/#"][1], series["/#"][2:])]


@pytest.mark.parametrize(
    ("kept_seconds", "finite_step", "goes_back"), [(60, 950, False), (4000, 450, False), (4000, 950, True)]
)
def test_a_nan_long_after_the_last_is_another_one(kept_seconds, finite_step, goes_back):
    series = {"/#": [Saved(str(step), step, STEP) for step in (400, 900)]}
    first = after_nan(Suspicion(), done=rollback.Rollback(rollback.NAN, beyond=450))
    second = after_nan(Suspicion(finite_step=finite_step, proven={"/#": -1}, by_step=["/#"]), kept_seconds)
    assert isinstance(rollback.plan([first, second], series, on_nan=True), rollback.GoBack) == goes_back
