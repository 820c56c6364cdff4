"""`as_tf_dataset` and the TFRecord export, in real TensorFlow."""

import json
from types import SimpleNamespace

import pytest
import tensorflow as tf

from robust_tpu import ConfigError, CorpusError
from robust_tpu.data.text import export
from tests.support.bucket import Bucket
from tests.support.processes import python
from tests.support.workers import Worker

from .graphs import drain
from .samples import assert_same_batches, dataset, stacked, vocabulary, write


def test_it_gives_the_same_batches_with_static_shapes(numbered):
    data = numbered.dataset(bidirectional=True, pad_last_batch=True)
    expected = list(data.iter_batches(16, 20, start_step=5))
    assert_same_batches(drain(lambda: data.as_tf_dataset(16, 20, start_step=5)), expected)
    shapes = tf.compat.v1.data.get_output_shapes(data.as_tf_dataset(16, 20))
    assert {key: tuple(shape.as_list()) for key, shape in shapes.items()} == {
        k: v.shape for k, v in expected[0].items()
    }
    assert {array.dtype.name for array in expected[0].values()} == {"int32", "float32"}
    assert drain(lambda: data.as_tf_dataset(16, 20, start_step=data.num_batches(16, 20))) == []


def test_a_word_vocabulary_gives_no_characters(tmp_path):
    data = dataset(write(tmp_path / "shard", "a"), vocabulary(tmp_path, "a"))
    assert [sorted(batch) for batch in drain(lambda: data.as_tf_dataset(1, 2))] == [["next_token_id", "token_ids"]]


def test_a_fingerprint_is_checked(numbered):
    with pytest.raises(CorpusError, match="seed=0"):
        numbered.dataset(seed=1).as_tf_dataset(4, 5, fingerprint=numbered.dataset().fingerprint(4, 5))


def test_a_changed_shard_is_named_and_not_taken_for_the_end(numbered):
    data = numbered.dataset()
    write(numbered.folder / "shards/001.txt", "w3")
    with pytest.raises(tf.errors.UnknownError, match=r"001.txt changed after it was scanned"):
        drain(lambda: data.as_tf_dataset(4, 5))


@pytest.mark.stacks("estimator", "current")
def test_it_runs_eagerly_knows_its_length_and_can_be_read_twice(numbered):
    data = numbered.dataset()
    batches = data.as_tf_dataset(16, 20, start_step=3)
    assert len(batches) == data.num_batches(16, 20) - 3
    for _ in range(2):
        assert_same_batches(batches.as_numpy_iterator(), data.iter_batches(16, 20, start_step=3))


@pytest.mark.stacks("estimator", "current")
def test_a_remote_tpu_is_refused_and_a_local_one_is_not(numbered, monkeypatch):
    def stand_in(job):
        device = SimpleNamespace(name=f"/job:{job}/replica:0/task:0/device:TPU:0")
        monkeypatch.setattr(tf.config.experimental, "list_logical_devices", lambda kind: [device])

    stand_in("localhost")
    numbered.dataset().as_tf_dataset(4, 5)
    stand_in("worker")
    with pytest.raises(ConfigError, match=r"Python generator cannot run.*export_tfrecords"):
        numbered.dataset().as_tf_dataset(4, 5)


def test_each_replica_of_an_input_context_gets_its_own_rows(numbered):
    data = numbered.dataset()
    contexts = [tf.distribute.InputContext(2, host, num_replicas_in_sync=4) for host in range(2)]
    hosts = [drain(lambda context=context: data.as_tf_dataset(4, 20, input_context=context)) for context in contexts]
    replicas = [host[replica::2] for host in hosts for replica in range(2)]
    assert_same_batches(map(stacked, zip(*replicas)), data.iter_batches(16, 20))
    with pytest.raises(ConfigError, match="TensorFlow says that this is host 0 of 2"):
        numbered.dataset(host_index=1, host_count=2).as_tf_dataset(4, 20, input_context=contexts[0])


@pytest.mark.parametrize(("hosts", "start_step"), [(1, 0), (3, 7), (2, 33)])
def test_an_export_resumes_exactly_on_any_host_count(numbered, tmp_path, monkeypatch, hosts, start_step):
    monkeypatch.setattr(export, "_GROUP_ROWS", 5)
    monkeypatch.setattr(export, "_PART_TOKENS", 1400)
    options = {"bidirectional": True, "pad_last_batch": True}
    numbered.dataset(host_count=2, **options).export_tfrecords(tmp_path / "records", 6, 40)
    monkeypatch.undo()
    for host in range(hosts):
        data = numbered.dataset(host_index=host, host_count=hosts, **options)
        read = drain(lambda: data.as_tf_dataset(12 // hosts, 40, start_step=start_step, tfrecords=tmp_path / "records"))  # noqa: B023
        assert_same_batches(read, data.iter_batches(12 // hosts, 40, start_step=start_step))


def test_an_export_that_is_unfinished_or_of_other_data_is_refused(numbered, tmp_path):
    data, folder = numbered.dataset(), tmp_path / "records"
    with pytest.raises(CorpusError, match="no finished export"):
        data.as_tf_dataset(16, 20, tfrecords=folder)
    data.export_tfrecords(folder, 16, 20)
    with pytest.raises(CorpusError, match=r"saved: +16 rows"):
        data.as_tf_dataset(8, 20, tfrecords=folder)
    with pytest.raises(CorpusError, match="Export to a new folder"):
        numbered.dataset(seed=1).export_tfrecords(folder, 16, 20)
    write(folder / "manifest.json", json.dumps({"version": 2}))
    with pytest.raises(CorpusError, match="format version 2"):
        data.as_tf_dataset(16, 20, tfrecords=folder)


def test_an_export_grows_with_the_epochs(numbered, tmp_path):
    longer, folder = numbered.dataset(epochs=3), tmp_path / "records"
    numbered.dataset().export_tfrecords(folder, 16, 20)
    with pytest.raises(CorpusError, match="no finished export"):
        longer.as_tf_dataset(16, 20, tfrecords=folder)
    longer.export_tfrecords(folder, 16, 20)
    assert_same_batches(drain(lambda: longer.as_tf_dataset(16, 20, tfrecords=folder)), longer.iter_batches(16, 20))


def test_an_export_to_a_bucket_equals_a_local_one(numbered, tmp_path, monkeypatch):
    numbered.dataset().export_tfrecords(tmp_path / "records", 16, 20)
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        numbered.dataset().export_tfrecords(bucket.url("records"), 16, 20)
    assert dict(bucket.objects) == {f"records/{p.name}": p.read_bytes() for p in (tmp_path / "records").iterdir()}


def test_on_a_worker_in_another_process_a_generator_is_refused_and_an_export_runs(numbered, tmp_path):
    data = numbered.dataset()
    data.export_tfrecords(tmp_path / "records", 16, 20)
    with Worker() as worker:
        config = SimpleNamespace(master=worker.target, model_dir=str(tmp_path / "model"))
        with pytest.raises(ConfigError, match=r"Python generator cannot run.*export_tfrecords"):
            data.input_fn(20)({"batch_size": 16}, "train", config)
        with pytest.raises(tf.errors.OpError, match="pyfunc"):
            drain(lambda: data.as_tf_dataset(16, 20), worker.target)
        input_fn = data.input_fn(20, tfrecords=tmp_path / "records")
        batches = drain(lambda: input_fn({"batch_size": 16}, "train", config), worker.target)
    assert_same_batches(batches, data.iter_batches(16, 20))


@pytest.mark.stacks("estimator", "current")
def test_a_process_exits_although_a_batch_is_being_prefetched(numbered):
    script = """if True:
        import sys, time, robust_tpu
        from robust_tpu.data import batches
        def slowly(items):
            for item in items:
                for _ in range(100):
                    time.sleep(0.01)
                yield item
        batches.hand_out = slowly
        data = robust_tpu.ShardedLMDataset(sys.argv[1], robust_tpu.Vocabulary(sys.argv[2]), epochs=100)
        iterator = iter(data.as_tf_dataset(8, 20))
        next(iterator)
    """
    result = python("-c", script, numbered.pattern, numbered.folder / "vocab.txt", timeout=90)
    assert result.returncode == 0, result.stderr
