"""Checkpoints that Keras 3 and Orbax wrote, with the same libraries as the judges."""

import os
import shutil

import keras
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.support.bucket import Bucket

from .folders import contents, looked_at, newest, repaired

pytestmark = pytest.mark.stacks("current")


def fit(*callbacks):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(np.ones([2, 3]), np.ones([2, 1]), epochs=3, verbose=0, callbacks=list(callbacks))


@pytest.mark.parametrize("pattern", ["model.{epoch:02d}-{loss:.2f}.keras", "epoch{epoch}.weights.h5"])
@pytest.mark.parametrize("kept", [0, 5, 0.5, -1])
def test_a_truncated_keras_file_is_set_aside(tmp_path, caplog, pattern, kept):
    fit(keras.callbacks.ModelCheckpoint(tmp_path / pattern, save_weights_only=pattern.endswith("h5")))
    _, older, last = sorted(tmp_path.iterdir())
    assert (repaired(tmp_path), newest(tmp_path)) == ("", [(last.name, None)])
    size = last.stat().st_size
    os.truncate(last, int(size * kept) if kept == 0.5 else kept % size)
    before = contents(tmp_path)
    repaired(tmp_path)
    assert (newest(tmp_path), contents(tmp_path)) == ([(older.name, None)], before)
    assert last.name in caplog.text


def test_keras_backups_count_epochs_and_a_truncated_one_is_named_and_left(tmp_path):
    stop = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (2 - epoch))
    with pytest.raises(ZeroDivisionError):
        fit(keras.callbacks.BackupAndRestore(str(tmp_path)), stop)
    assert {(saved.number, saved.step) for saved in looked_at(tmp_path).newest.values()} == {(2, None), (None, None)}
    os.truncate(tmp_path / "latest.weights.h5", 3000)
    assert "latest.weights.h5 has 3,000 of its" in repaired(tmp_path)
    assert (tmp_path / "latest.weights.h5").exists()


def manager(folder):
    return ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(step_prefix="model"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    with manager(folder) as saving:
        for step in (10, 20):
            saving.save(step, args=ocp.args.StandardSave({"w": np.random.default_rng(step).random(9000)}))
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run/checkpoints")


def restored_step(folder):
    with manager(folder) as restoring:
        restoring.restore(restoring.latest_step())
        return restoring.latest_step()


def test_complete_and_unfinished_orbax_checkpoints_are_left_alone(run, tmp_path):
    shutil.copytree(run / "model_20", run / "model_30.orbax-checkpoint-tmp")
    assert (repaired(tmp_path), newest(tmp_path)) == ("", [("run/checkpoints/model_20", 20)])
    assert restored_step(run) == 20


@pytest.mark.parametrize("part", ["ocdbt.process_0/d/*", "d/*", "manifest.ocdbt", "_METADATA"])
def test_a_truncated_orbax_checkpoint_is_set_aside(run, tmp_path, caplog, part):
    cut = max(run.glob(f"model_20/default/{part}"), key=os.path.getsize)
    os.truncate(cut, cut.stat().st_size // 2)
    with pytest.raises(Exception):  # noqa: B017
        restored_step(run)
    before = contents(tmp_path)
    repaired(tmp_path)
    assert (restored_step(run), contents(tmp_path)) == (10, before)
    assert "damaged: " in caplog.text


def test_in_a_bucket_an_orbax_checkpoint_counts_once_it_is_committed(run, monkeypatch):
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        files = {f"m/{path.relative_to(run)}": path.read_bytes() for path in run.rglob("*") if path.is_file()}
        bucket.objects.update(files)
        assert newest(bucket.url("m")) == [("model_20", 20)]
        del bucket.objects["m/model_20/commit_success.txt"]
        assert newest(bucket.url("m")) == [("model_10", 10)]
        bucket.objects.update({**files, "m/model_20/default/_METADATA": b'{"tree'})
        repaired(bucket.url("m"))
        assert (newest(bucket.url("m")), len(bucket.objects)) == ([("model_10", 10)], len(files))
