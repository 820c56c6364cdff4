"""Checkpoints that TensorFlow wrote, truncated in every way, with TensorFlow as the judge."""

import os
import shutil

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from robust_tpu.model_dir import checkpoint_index
from robust_tpu.model_dir.checkpoints import latest_checkpoint
from tests.support.bucket import Bucket

from .folders import looked_at, newest, repaired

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
    repaired(folder)
    assert contents(folder) == before
    assert newest(folder) == [("model.ckpt-30", 30)]


@pytest.mark.parametrize("name", [INDEX, FIRST_SHARD, LAST_SHARD])
@pytest.mark.parametrize("kept", [slice(0), slice(60), slice(-1), None], ids=["empty", "start", "nearly all", "gone"])
def test_a_cut_checkpoint_is_passed_over_and_nothing_is_deleted(folder, name, kept, caplog):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[kept]) if kept else (folder / name).unlink()
    with pytest.raises((tf.errors.OpError, IndexError, RuntimeError, ValueError)):
        resumed_step(folder)
    before = contents(folder)
    repaired(folder)
    assert resumed_step(folder) == 20
    assert name in caplog.text
    after = contents(folder)
    (backup,) = set(after) - set(before)
    after["checkpoint"] = after.pop(backup)
    assert after == before


def test_it_goes_back_as_far_as_it_must(folder):
    for name in (INDEX, "model.ckpt-20.index"):
        os.truncate(folder / name, 5)
    repaired(folder)
    assert resumed_step(folder) == 10


def test_a_cut_state_file_does_not_lose_the_training(folder):
    state = (folder / "checkpoint").read_bytes()
    for length in range(len(state)):
        (folder / "checkpoint").write_bytes(state[:length])
        repaired(folder)
        assert resumed_step(folder) == 30, length


def test_a_state_file_edited_by_hand_is_respected(folder):
    (folder / "checkpoint").write_bytes(b"# Go back.\r\n  model_checkpoint_path: 'model.ckpt-10'  # Before 'NaN'")
    before = contents(folder)
    repaired(folder)
    assert contents(folder) == before
    assert resumed_step(folder) == 10


def test_with_no_whole_checkpoint_the_user_is_told_and_nothing_changes(folder):
    for index in folder.glob("*.index"):
        os.truncate(index, 5)
    before = contents(folder)
    assert "no complete one before it" in repaired(folder)
    assert contents(folder) == before


def test_absolute_paths_with_any_characters_survive(tmp_path):
    folder = tmp_path / "café 'b' \"c\""
    folder.mkdir()
    save(folder)
    os.truncate(folder / LAST_SHARD, 1)
    repaired(folder)
    assert resumed_step(folder) == 20


def test_an_index_of_several_blocks_is_read_to_its_end(tmp_path):
    save(tmp_path, steps=[30], variables=150)
    assert (tmp_path / INDEX).stat().st_size > 2**18
    assert checkpoint_index.damage(str(tmp_path / "model.ckpt-30")) is None
    os.truncate(tmp_path / LAST_SHARD, 59_999)
    assert checkpoint_index.damage(str(tmp_path / "model.ckpt-30")) == f"{LAST_SHARD} has 59,999 of its 60,000 bytes"


@pytest.mark.stacks("estimator", "current")
def test_the_checkpoints_of_a_checkpoint_manager_are_mended_too(tmp_path):
    checkpoint = tf.train.Checkpoint(text=tf.Variable("ab"), weights=tf.Variable([1.0]))
    manager = tf.train.CheckpointManager(checkpoint, str(tmp_path), max_to_keep=3)
    first, second = manager.save(), manager.save()
    repaired(tmp_path)
    assert tf.train.latest_checkpoint(str(tmp_path)) == second
    os.truncate(f"{second}.data-00000-of-00001", 9)
    repaired(tmp_path)
    assert tf.train.CheckpointManager(checkpoint, str(tmp_path), max_to_keep=3).checkpoints == [first]


def test_a_cut_checkpoint_in_a_bucket(folder, monkeypatch):
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        bucket.objects.update({f"m/{name}": content for name, content in contents(folder).items()})
        bucket.objects[f"m/{LAST_SHARD}"] = b"cut"
        repaired(bucket.url("m"))
        assert newest(bucket.url("m")) == [("model.ckpt-20", 20)]
        assert "delete" not in {request.operation for request in bucket.requests}


def test_a_checkpoint_in_a_subfolder_is_found_and_repaired(folder, tmp_path):
    os.truncate(folder / LAST_SHARD, 1)
    repaired(tmp_path)
    assert (resumed_step(folder), newest(tmp_path)) == (20, [("model/model.ckpt-20", 20)])


@pytest.mark.stacks("estimator", "current")
@pytest.mark.parametrize("number", [None, 500])
def test_a_managers_number_is_a_step_only_if_it_was_given_one(tmp_path, number):
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(weights=tf.Variable([1.0])), str(tmp_path), 3)
    manager.save(), manager.save(number)
    assert newest(tmp_path) == [(f"ckpt-{number or 2}", number)]


def test_an_event_file_shows_life_only_when_its_step_rises(tmp_path):
    folder, shown = looked_at(tmp_path), []
    with tf.Graph().as_default():
        writer = tf.summary.FileWriter(str(tmp_path / "train"))
    for step, size in [(0, 1), (5, 1), (5, 1), (300, 9 << 20), (200, 1), (301, 1)]:
        writer.add_summary(tf.Summary(value=[tf.Summary.Value(tag="x" * size, simple_value=1)]), step)
        writer.flush()
        folder.refresh()
        shown.append(folder.changes.pop().active is not None)
    assert shown == [False, True, False, True, False, True]
