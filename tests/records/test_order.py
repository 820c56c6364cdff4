"""Each record once, the same on every host count, from every step and on every stack."""

import hashlib
import re

import numpy as np
import psutil
import pytest
import tensorflow as tf

from robust_tpu import ConfigError, CorpusError
from tests.corpus.graphs import drain

from .samples import dataset, example, ids, parse, write

UNEVEN = [1, 97, 30, 250, 2, 61, 140]
LAYOUTS = {  # The shards' sizes, the global batch, and a host count.
    "one shard": ([301], 6, 3),
    "uneven shards": (UNEVEN, 12, 4),
    "a prime batch": ([9] * 41, 23, 23),
    "a batch of one": ([5, 11, 8], 1, 1),
    "lanes that hosts share": ([13] * 20, 48, 3),
    "wide, in strands": ([700, 3], 10, 5),
    "wide, in lanes": ([2500], 384, 3),
}


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(
            name, marks=pytest.mark.stacks("legacy", "current") if "uneven" in name else pytest.mark.stacks("current")
        )
        for name in LAYOUTS
    ],
)
@pytest.mark.parametrize("padded", [False, True])
def test_each_epoch_has_each_record_once_and_any_host_resumes(tmp_path, layout, padded):
    sizes, rows, hosts = LAYOUTS[layout]
    pattern, total = write(tmp_path, sizes, ("", "GZIP", "ZLIB")), sum(sizes)
    options = {"pad_last_batch": padded, "shuffle": "wide" if "wide" in layout else True}
    data = dataset(pattern, **options)
    whole = list(data.iter_batches(rows, parse=parse))
    assert (data.num_records, len(whole)) == (total, data.num_batches(rows))
    assert data.num_dropped_records(rows) == (0 if padded else total % rows)
    epochs = [whole[: len(whole) // 2], whole[len(whole) // 2 :]]
    seen = [np.concatenate([b["id"][b["weights"] > 0] if padded else b["id"] for b in epoch]) for epoch in epochs]
    for numbers in seen:
        assert len(set(numbers)) == len(numbers) == total - data.num_dropped_records(rows)
    assert seen[0].tolist() != seen[1].tolist()
    assert set(seen[0]) != set(seen[1]) or not data.num_dropped_records(rows)

    for host, start in ((hosts // 2, len(whole) // 2 - 2), (hosts - 1, len(whole) - 1)):
        part = dataset(pattern, host_index=host, host_count=hosts, **options)
        mine = slice(host * rows // hosts, (host + 1) * rows // hosts)
        resumed = part.iter_batches(rows // hosts, parse=parse, start_step=start, fingerprint=data.fingerprint(rows))
        assert [{key: value.tolist() for key, value in batch.items()} for batch in resumed] == [
            {key: value[mine].tolist() for key, value in batch.items()} for batch in whole[start:]
        ]


@pytest.mark.parametrize(
    ("sizes", "rows", "options", "digest"),
    [
        (UNEVEN, 12, {"seed": 0}, "d564599a58fd8afe"),
        ([40] * 130, 64, {"seed": 2**64 - 1, "shuffle_window": 1000}, "48efaf68a8a76458"),
        ([3000, 2500, 40_000], 7, {"seed": 5, "shuffle_window": 32_768, "pad_last_batch": True}, "2e65a942082f69c2"),
        ([3000, 40], 24, {"seed": 1, "shuffle": "wide", "pad_last_batch": True}, "b1eef5c58134608e"),
    ],
)
def test_the_order_is_the_same_on_every_stack_and_in_every_release(tmp_path, sizes, rows, options, digest):
    data = dataset(write(tmp_path, sizes, encode=lambda number: b"%d" % number), **options)
    batches = [batch[0] if "pad_last_batch" in options else batch for batch in data.iter_batches(rows)]
    stored = b" ".join(np.concatenate(batches)) + data.fingerprint(rows).encode()
    assert hashlib.sha256(stored).hexdigest()[:16] == digest


@pytest.mark.parametrize("kind", ["", "GZIP"])
@pytest.mark.stacks("estimator", "legacy")
def test_resuming_deep_in_long_shards_is_exact(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("robust_tpu.datafiles.tfrecord.MOST_MARKS", 3)
    monkeypatch.setattr("robust_tpu.data.records.shards._MARKS_IN_ALL", 3)
    data = dataset(write(tmp_path, [9000, 1024, 3500], [kind]), shuffle_window=500, epochs=1)
    whole = ids(data, 100)
    assert len(set(whole.ravel())) == 13_500
    assert ids(data, 100, start_step=111).tolist() == whole[111:].tolist()
    assert ids(data, 100, start_step=135).size == 0


def test_without_shuffling_the_batches_follow_the_files(tmp_path, caplog):
    pattern = write(tmp_path, [1500, 3, 700])
    assert ids(dataset(pattern, shuffle=False), 10).ravel().tolist() == [*range(2200)] * 2
    assert "Leaving out the last 3 of 2203 records" in caplog.text
    second = dataset(pattern, shuffle=False, host_index=1, host_count=2)
    assert ids(second, 5, start_step=219)[:2].tolist() == [[*range(2195, 2200)], [*range(5, 10)]]


def test_fewer_records_than_a_batch_are_refused_or_padded(tmp_path):
    pattern = write(tmp_path, [2, 1])
    with pytest.raises(CorpusError, match="3 records, fewer than one global batch of 8"):
        dataset(pattern).iter_batches(8)
    for shuffle in (False, True):
        ((records, weights),) = dataset(pattern, epochs=1, shuffle=shuffle, pad_last_batch=True).iter_batches(8)
        assert weights.tolist() == [1] * 3 + [0] * 5
        assert sorted(records[:3]) == sorted(set(records)) == sorted(map(example, range(3)))


def test_other_data_or_settings_are_refused_and_moved_or_compressed_data_is_not(tmp_path):
    pattern = write(tmp_path / "a", UNEVEN)
    saved = dataset(pattern).fingerprint(12)
    assert dataset(write(tmp_path / "b", UNEVEN, ["GZIP"]), epochs=9, host_count=2).fingerprint(6) == saved
    edited = write(tmp_path / "c", UNEVEN, encode=lambda number: example(number).replace(b"x", b"y"))
    for changed, rows in [(dataset(edited), 12), (dataset(pattern, seed=1), 12), (dataset(pattern), 6)]:
        with pytest.raises(CorpusError, match="differs from the saved fingerprint"):
            changed.iter_batches(rows, fingerprint=saved)
    with pytest.raises(ConfigError, match="past the end of the 96 batches"):
        dataset(pattern).iter_batches(12, start_step=97)


@pytest.mark.stacks("current")
def test_it_mixes_at_least_as_well_as_interleave_with_a_buffer(tmp_path):
    from benchmarks.records import mixing

    pattern = write(tmp_path, [5000] * 32, encode=lambda number: b"%d" % number)
    files = tf.data.Dataset.list_files(pattern, seed=0)
    stock = files.interleave(tf.data.TFRecordDataset, cycle_length=16).shuffle(10_000, seed=0).batch(256)
    ours = dataset(pattern, epochs=1, shuffle_window=32_768).as_tf_dataset(256)
    theirs, mine = (mixing(np.array([b.numpy() for b in data]).astype(int), 5000) for data in (stock, ours))
    assert [name for name in mine if mine[name] < theirs[name]] == []


def test_the_users_options_cannot_change_the_order(tmp_path):
    data, options = dataset(write(tmp_path, [200] * 16)), tf.data.Options()
    if not tf.__version__.startswith("1."):
        options.deterministic = False
    batches = drain(lambda: data.as_tf_dataset(16, parse=parse).with_options(options))
    assert [batch["id"].tolist() for batch in batches] == ids(data, 16).tolist()


@pytest.mark.stacks("current")
def test_the_wide_order_mixes_one_sorted_file_on_every_host_and_the_first_order_warns(tmp_path, caplog):
    pattern = write(tmp_path, [20_480], encode=lambda number: b"%d" % (number // 2048))

    def classes(rows, **options):
        data = dataset(pattern, epochs=1, shuffle_window=1024, **options)
        return np.mean([len(set(batch)) for batch in data.iter_batches(rows)])

    assert classes(256, shuffle="wide") == 10
    assert classes(16, shuffle="wide", host_index=5, host_count=16) > 9
    assert caplog.text == ""
    assert classes(256) < 2
    assert "barely shuffled" in caplog.text and "shuffle='wide'" in caplog.text
    with pytest.raises(CorpusError, match="shuffle='wide'"):
        dataset(pattern).iter_batches(256, fingerprint=dataset(pattern, shuffle="wide").fingerprint(256))


@pytest.mark.stacks("current")
@pytest.mark.parametrize("sizes", [[65_536], [1024] * 64])
def test_in_the_wide_order_one_of_64_hosts_reads_only_its_share(tmp_path, caplog, monkeypatch, sizes):
    monkeypatch.setattr(
        "robust_tpu.datafiles.tfrecord._BUFFER_BYTES", 4096
    )  # As small beside these files as it is in use.
    pattern = write(tmp_path, sizes, encode=lambda number: b"%0240d" % number)

    def times_its_share(shuffle):
        data = dataset(pattern, epochs=1, shuffle=shuffle, host_index=1, host_count=64)
        next(data.iter_batches(4))  # So that imports are not counted.
        before = psutil.Process().io_counters().read_chars
        rows = sum(map(len, data.iter_batches(4)))
        return (psutil.Process().io_counters().read_chars - before) / (rows * 256)

    assert times_its_share("wide") < 1.5
    assert caplog.text == ""
    assert times_its_share(True) > 3.9
    assert re.search(r"Host 1 of 64 reads (4|64).0 times its share .* shuffle='wide'", caplog.text)


@pytest.mark.stacks("current")
def test_the_wide_order_warns_where_it_cannot_seek(tmp_path, caplog):
    dataset(write(tmp_path, [4096], ["GZIP"]), shuffle="wide").as_tf_dataset(256)
    assert "reads about 129 times the records, since a reader cannot seek" in caplog.text
