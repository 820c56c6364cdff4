"""Checkpoints that TensorFlow wrote, cut short in every way, with TensorFlow as the judge."""

import os
import shutil

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from robust_tpu.model_dir import checkpoint_index as bundle, repair as model_dir
from robust_tpu.model_dir.checkpoints import latest_checkpoint
from robust_tpu.model_dir.repair import Saved
from tests.support.bucket import Bucket

INDEX, FIRST_SHARD, LAST_SHARD = (
    f"model.ckpt-30.{end}" for end in ("index", "data-00000-of-00002", "data-00001-of-00002")
)


def save(folder, steps=(10, 20, 30), variables=1, **options):
    with tf.Graph().as_default():
        for device in range(2):
            with tf.device(f"/cpu:{device}"):
                for number in range(variables):
                    tf.Variable(np.arange(50.0), name=f"{number}{'w' * 2000 * (variables > 1)}{device}")
        saver = tf.train.Saver(sharded=True, **options)
        with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(tf.global_variables_initializer())
            for step in steps:
                saver.save(session, str(folder / "model.ckpt"), step, write_meta_graph=False)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save(folder, save_relative_paths=True)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def resumed_step(folder):
    prefix = tf.train.get_checkpoint_state(str(folder)).model_checkpoint_path
    reader = tf.train.load_checkpoint(prefix)
    for name in reader.get_variable_to_shape_map():
        assert reader.get_tensor(name)[-1] == 49
    assert latest_checkpoint(folder).path == prefix
    return latest_checkpoint(folder).step


def test_a_whole_checkpoint_is_left_alone(folder):
    before = contents(folder)
    model_dir.repair(str(folder))
    assert contents(folder) == before
    assert model_dir.newest(str(folder)) == Saved("model.ckpt-30", 30)


@pytest.mark.parametrize("name", [INDEX, FIRST_SHARD, LAST_SHARD])
@pytest.mark.parametrize("kept", [slice(0), slice(60), slice(-1), None], ids=["empty", "start", "nearly all", "gone"])
def test_a_cut_checkpoint_is_passed_over_and_nothing_is_deleted(folder, name, kept, caplog):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[kept]) if kept else (folder / name).unlink()
    with pytest.raises((tf.errors.OpError, IndexError, RuntimeError, ValueError)):
        resumed_step(folder)
    before = contents(folder)
    model_dir.repair(str(folder))
    assert resumed_step(folder) == 20
    assert name in caplog.text
    after = contents(folder)
    (backup,) = set(after) - set(before)
    after["checkpoint"] = after.pop(backup)
    assert after == before


def test_it_goes_back_as_far_as_it_must(folder):
    for name in (INDEX, "model.ckpt-20.index"):
        os.truncate(folder / name, 5)
    model_dir.repair(str(folder))
    assert resumed_step(folder) == 10


def test_a_cut_state_file_does_not_lose_the_training(folder):
    state = (folder / "checkpoint").read_bytes()
    for length in range(len(state)):
        (folder / "checkpoint").write_bytes(state[:length])
        model_dir.repair(str(folder))
        assert resumed_step(folder) == 30, length


def test_a_state_file_edited_by_hand_is_respected(folder):
    (folder / "checkpoint").write_bytes(b"# Go back.\r\n  model_checkpoint_path: 'model.ckpt-10'  # Before 'NaN'")
    before = contents(folder)
    model_dir.repair(str(folder))
    assert contents(folder) == before
    assert resumed_step(folder) == 10


def test_with_no_whole_checkpoint_the_user_is_told_and_nothing_changes(folder, caplog):
    for index in folder.glob("*.index"):
        os.truncate(index, 5)
    before = contents(folder)
    model_dir.repair(str(folder))
    assert contents(folder) == before
    assert "no whole one before it" in caplog.text


def test_absolute_paths_with_any_characters_survive(tmp_path):
    folder = tmp_path / "café 'b' \"c\""
    folder.mkdir()
    save(folder)
    os.truncate(folder / LAST_SHARD, 1)
    model_dir.repair(str(folder))
    assert resumed_step(folder) == 20


def test_an_index_of_several_blocks_is_read_to_its_end(tmp_path):
    save(tmp_path, steps=[30], variables=150)
    assert (tmp_path / INDEX).stat().st_size > 2**18
    assert bundle.damage(str(tmp_path / "model.ckpt-30")) is None
    os.truncate(tmp_path / LAST_SHARD, 59_999)
    assert bundle.damage(str(tmp_path / "model.ckpt-30")) == f"{LAST_SHARD} has 59,999 of its 60,000 bytes"


@pytest.mark.stacks("estimator", "current")
def test_the_checkpoints_of_a_checkpoint_manager_are_mended_too(tmp_path):
    checkpoint = tf.train.Checkpoint(text=tf.Variable("ab"), weights=tf.Variable([1.0]))
    manager = tf.train.CheckpointManager(checkpoint, str(tmp_path), max_to_keep=3)
    first, second = manager.save(), manager.save()
    model_dir.repair(str(tmp_path))
    assert tf.train.latest_checkpoint(str(tmp_path)) == second
    os.truncate(f"{second}.data-00000-of-00001", 9)
    model_dir.repair(str(tmp_path))
    assert tf.train.CheckpointManager(checkpoint, str(tmp_path), max_to_keep=3).checkpoints == [first]


def test_a_cut_checkpoint_in_a_bucket(folder, monkeypatch):
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        bucket.objects.update({f"m/{name}": content for name, content in contents(folder).items()})
        bucket.objects[f"m/{LAST_SHARD}"] = b"cut"
        model_dir.repair(bucket.url("m"))
        assert model_dir.newest(bucket.url("m")).step == 20
        assert "delete" not in {request.operation for request in bucket.requests}


@pytest.mark.parametrize(
    ("name", "step"),
    [("500", 500), ("step_7", 7), ("checkpoint_12", 12), ("weights.03.h5", 3), ("ckpt-9.index", 9), ("last.pt", None)],
)
def test_checkpoints_of_other_libraries_are_seen(tmp_path, name, step):
    (tmp_path / name).touch()
    assert model_dir.newest(str(tmp_path))[:2] == (name, step)


@pytest.mark.parametrize(
    "name",
    [
        "events.out.tfevents.1.host",
        "robust_tpu_attempts.jsonl",
        "stall-20260101-1.json",
        "ckpt.log",
        "checkpoint.before-20260101T000000Z",
        "model.ckpt-5_temp",
        "model.ckpt-5.data-00000-of-00001",
        "5.orbax-checkpoint-tmp-1",
    ],
)
def test_logs_and_unfinished_saves_are_no_checkpoints(tmp_path, name):
    (tmp_path / name).touch()
    assert model_dir.newest(str(tmp_path)) is None


def test_only_a_later_step_or_a_new_file_is_an_advance():
    zero, five, old, new = Saved("a-0", 0), Saved("a-5", 5), Saved("a", None, "1"), Saved("a", None, "2")
    assert all(model_dir.is_advance(*pair) for pair in [(None, five), (zero, five), (None, old), (old, new)])
    assert not any(
        model_dir.is_advance(*p) for p in [(None, zero), (five, five), (five, zero), (old, old), (five, None)]
    )
