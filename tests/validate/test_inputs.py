import gzip
import threading

import pytest
import tensorflow

from robust_tpu import ConfigError, check_input_fn
from tests.support import processes

from .outcomes import problems, summary

tf = tensorflow.compat.v1
Dataset = tf.data.Dataset


def check(input_fn, **options):
    return problems(
        check_input_fn, input_fn, **{"batch_size": 8, "progress": "none", "ignore": ["finite-input"], **options}
    )


def rows(count=32, **extra):
    return Dataset.from_tensor_slices({"ids": tf.zeros([count, 4], tf.int32), **extra})


def batched(make, drop_remainder=True):
    return lambda params: make().batch(params["batch_size"], drop_remainder=drop_remainder)


def write_records(path, count=16, length=4, compression=""):
    example = tf.train.Example()
    example.features.feature["ids"].int64_list.value.extend(range(length))
    with tf.io.TFRecordWriter(str(path), tf.io.TFRecordOptions(compression)) as writer:
        for _ in range(count):
            writer.write(example.SerializeToString())
    return len(example.SerializeToString()) + 16


def parsing(source, key="ids", length=4, dtype=tf.int64):
    spec = {key: tf.io.FixedLenFeature([length], dtype)}
    return batched(lambda: source().map(lambda record: tf.io.parse_single_example(record, spec)))


def reading(path, **options):
    return parsing(lambda: tf.data.TFRecordDataset(str(path)), **options)


def test_a_sound_pipeline_passes(tmp_path):
    write_records(tmp_path / "a.tfrecord")
    assert check(reading(tmp_path / "a.tfrecord"), steps=2, files=tmp_path / "*.tfrecord", scan=True) == []


def test_input_fn_gets_what_tpu_estimator_would_give_it():
    mine, seen = {"width": 3}, []

    def input_fn(params, mode, input_context):
        seen.append((params["batch_size"], mode, params["context"].num_hosts, input_context.num_input_pipelines))
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)
        words = Dataset.from_tensors([["a"] * params.pop("width")] * params["batch_size"])
        return words.map(table.lookup).repeat().skip(tf.train.get_global_step())

    assert check(input_fn, params=mine, mode="predict") == []
    assert seen[0] == (8, "infer", 1, 1)
    assert mine == {"width": 3}


def test_params_may_be_an_object():
    class HParams:
        count = 16

    assert check(lambda params: rows(params.count).batch(params.batch_size, True), params=HParams()) == []


def test_an_unknown_batch_axis_asks_for_drop_remainder():
    [problem] = check(batched(rows, drop_remainder=False))
    assert (problem.code, problem.field, problem.value) == ("dynamic-shape", "features['ids']", [None, 4])
    assert "drop_remainder=True" in problem.fix


def test_prediction_pads_its_last_batch_by_itself():
    assert check(batched(lambda: rows(30), drop_remainder=False), mode="infer") == []


def test_another_unknown_axis_asks_for_padding():
    def input_fn(params):
        pairs = Dataset.range(32).map(lambda n: (n, {"tags": tf.range(n)}))
        return pairs.padded_batch(params["batch_size"], ([], {"tags": [None]}), drop_remainder=True)

    [problem] = check(input_fn)
    assert (problem.field, problem.value) == ("labels['tags']", [8, None])
    assert "Pad or cut axis 1" in problem.fix


def test_an_unknown_rank_is_refused():
    found = check(batched(lambda: Dataset.range(32).map(lambda n: tf.py_func(lambda x: x, [n], tf.int64))))
    assert summary(found) == ["dynamic-shape features"]


def test_all_faults_come_in_one_error():
    found = check(lambda params: rows(raw=tf.fill([32], "x")).batch(4), steps=100)
    assert {problem.code for problem in found} == {
        "infeed-type",
        "dynamic-shape",
        "fixed-batch-size",
        "too-few-batches",
    }


@pytest.mark.parametrize("dtype", ["string", "float64", "float16", "int16", "uint8", "int8", "bool", "int64"])
def test_dtypes_agree_with_the_installed_infeed(dtype):
    from tensorflow.python.tpu.ops import tpu_ops

    found = check(batched(lambda: rows(raw=tf.zeros([32], dtype))))
    with tf.Graph().as_default():
        try:
            tpu_ops.infeed_dequeue_tuple([tf.as_dtype(dtype)], [[8]])
            expected = []
        except TypeError:
            expected = ["infeed-type features['raw']"]
    assert summary(found) == expected


@pytest.mark.parametrize("fixed", [4, 8, 16])
@pytest.mark.parametrize("mode", ["train", "predict"])
def test_a_batch_size_that_ignores_params_is_refused_even_if_it_is_equal(fixed, mode):
    found = check(lambda params: rows().batch(fixed, drop_remainder=mode == "train"), mode=mode)
    assert summary(found) == ["fixed-batch-size features['ids']"]


def test_a_batch_may_be_transposed_or_hold_a_constant():
    def input_fn(params):
        return batched(rows)(params).map(lambda batch: {"ids": tf.transpose(batch["ids"]), "table": tf.ones([3])})

    assert summary(check(input_fn)) == ["fixed-batch-size features['table']?"]


def test_a_batch_size_divided_by_hand_is_doubtful():
    found = check(lambda params: rows().batch(params["batch_size"] // 8, drop_remainder=True))
    assert summary(found) == ["fixed-batch-size features['ids']?"]


def test_a_pipeline_may_insist_on_its_batch_size():
    def input_fn(params):
        assert params["batch_size"] == 8
        return batched(rows)(params)

    assert summary(check(input_fn)) == ["not-checked batch_size?"]


def next_batch(params):
    return tf.data.make_one_shot_iterator(batched(rows)(params)).get_next()


def sparse(params):
    return batched(rows)(params).map(lambda b: {**b, "few": tf.SparseTensor([[0]], [1], [2])})


@pytest.mark.parametrize(
    ("input_fn", "options", "expected"),
    [
        (lambda: rows().batch(8, True), {}, ["missing-params input_fn"]),
        (lambda: rows().batch(8, True), {"ignore": ["missing-params", "finite-input"]}, []),
        (lambda params: None, {}, ["bad-input-structure input_fn()"]),
        (batched(lambda: Dataset.range(32).map(lambda n: (n, n, n))), {}, ["bad-input-structure input_fn()"]),
        (sparse, {}, ["bad-input-structure features['few']"]),
        (next_batch, {"steps": 4}, []),
        (next_batch, {"input_mode": 3}, ["bad-input-structure input_fn()"]),
        (next_batch, {"mode": "predict"}, ["bad-input-structure input_fn()"]),
        (batched(rows), {"input_mode": False}, ["bad-input-structure input_fn()"]),
        (batched(rows), {"input_mode": False, "mode": "eval"}, []),
        (batched(rows), {"mode": "eval", "steps": None}, ["bad-steps steps"]),
    ],
)
def test_structure(input_fn, options, expected):
    assert summary(check(input_fn, **options)) == expected


@pytest.mark.parametrize("hide_length", [False, True])
def test_too_many_steps_are_told_what_fits(hide_length):
    input_fn = batched(lambda: rows(20).filter(lambda _: True) if hide_length else rows(20))
    [problem] = check(input_fn, mode="eval", steps=3)
    assert problem.code == "too-few-batches"
    assert "after 2 batch(es) of 8, and 4 example(s) go unused" in problem.rule
    assert problem.fix.startswith("Use 2,")
    assert check(input_fn, mode="eval", steps=2) == []


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (lambda: rows(40), {}, "will run out after 5 batch(es)"),
        (lambda: rows(40).repeat(2).filter(lambda _: True), {"steps": None}, "will run out after 10 batch(es)"),
        (lambda: Dataset.range(10**9).filter(lambda _: True), {}, "has no endless repeat()"),
        (lambda: Dataset.from_generator(lambda: range(9), tf.int32, []).repeat(), {}, "'from_generator': Python code"),
    ],
)
def test_training_input_that_a_tpu_would_fail_on_later_is_a_warning(source, options, words):
    [problem] = check(batched(source), ignore=[], **options)
    assert problem.severity == "warning" and words in str(problem)


def test_an_endless_input_is_not_counted():
    assert check(batched(lambda: rows().repeat()), steps=10**9) == []


def test_counting_stops_at_the_timeout_with_a_warning():
    found = check(batched(lambda: rows().repeat().filter(lambda _: True)), steps=10**9, timeout=3)
    assert summary(found) == ["not-checked steps?"]


def test_fewer_examples_than_a_batch():
    [problem] = check(batched(lambda: rows(5)))
    assert problem.code == "no-data"
    assert "only 5 example(s)" in problem.rule


def test_no_data_names_the_empty_file(tmp_path):
    (tmp_path / "a.tfrecord").touch()
    no_data, empty = check(reading(tmp_path / "a.tfrecord"))
    assert (no_data.code, empty.code, empty.value) == ("no-data", "empty-file", [str(tmp_path / "a.tfrecord")])


@pytest.mark.parametrize(
    ("parser", "words"),
    [
        ({"length": 8}, "expects 8 values, and record 0 of {} holds 4"),
        ({"dtype": tf.float32}, "expects float32, and record 0 of {} holds int64"),
        ({"key": "input_ids"}, "record 0 of {} holds only ['ids']"),
    ],
)
def test_a_parse_mismatch_gives_the_key_and_both_sides(tmp_path, parser, words):
    path = tmp_path / "a.tfrecord"
    write_records(path)
    [problem] = check(reading(path, **parser))
    assert (problem.code, problem.value) == ("parse-mismatch", parser.get("key", "ids"))
    assert words.format(path) in problem.rule


def test_a_mismatch_is_found_in_a_batched_parse_of_listed_files(tmp_path):
    write_records(tmp_path / "a.tfrecord", length=8, count=2)
    write_records(tmp_path / "b.tfrecord", length=4)

    def input_fn(params):
        records = Dataset.list_files(str(tmp_path / "*.tfrecord")).flat_map(tf.data.TFRecordDataset)
        spec = {"ids": tf.io.FixedLenFeature([8], tf.int64), "spare": tf.io.FixedLenFeature([], tf.int64, 0)}
        return records.batch(params["batch_size"], True).map(lambda batch: tf.io.parse_example(batch, spec))

    [problem] = check(input_fn)
    assert f"expects 8 values, and record 0 of {tmp_path / 'b.tfrecord'} holds 4" in problem.rule


def test_a_mismatch_names_the_key_without_any_file():
    example = tf.train.Example()
    example.features.feature["ids"].int64_list.value.append(1)
    [problem] = check(parsing(lambda: Dataset.from_tensors(example.SerializeToString()).repeat()))
    assert (problem.code, problem.value) == ("parse-mismatch", "ids")


@pytest.mark.parametrize("how", ["files", "list_files"])
def test_a_pattern_without_a_match_is_shown_its_neighbours(tmp_path, how):
    write_records(tmp_path / "a.len128.tfrecord")
    pattern = str(tmp_path / "*.len512.tfrecord")
    input_fn = parsing(lambda: tf.data.TFRecordDataset(Dataset.list_files(pattern)))
    [problem] = check(input_fn, files=pattern if how == "files" else None)
    assert (problem.code, problem.value) == ("no-files", pattern)
    assert "a.len128.tfrecord" in problem.fix


@pytest.mark.parametrize(
    "source",
    [
        lambda: Dataset.from_tensor_slices(tf.constant([])).flat_map(tf.data.TFRecordDataset),
        lambda: tf.data.TFRecordDataset(tf.constant([])),
        lambda: tf.data.TFRecordDataset("/no/such/file.tfrecord"),
    ],
)
def test_an_empty_list_of_files_is_no_dtype_error(source):
    assert [problem.code for problem in check(parsing(source))] == ["no-files"]


def test_some_empty_files_are_a_warning_and_all_an_error(tmp_path):
    (tmp_path / "a").touch()
    assert summary(check(batched(rows), files=tmp_path / "*")) == ["empty-file files"]
    write_records(tmp_path / "b")
    assert summary(check(batched(rows), files=tmp_path / "*")) == ["empty-file files?"]


@pytest.mark.parametrize("missing", [1, 5, 30])
def test_the_scan_names_the_file_and_offset_of_a_cut(tmp_path, missing):
    write_records(tmp_path / "a")
    size = write_records(tmp_path / "b", count=3)
    (tmp_path / "b").write_bytes((tmp_path / "b").read_bytes()[:-missing])
    assert check(batched(rows), files=tmp_path / "*") == []
    [problem] = check(batched(rows), files=tmp_path / "*", scan=True)
    assert (problem.code, problem.value) == ("corrupt-record", str(tmp_path / "b"))
    assert f"offset {2 * size}, after 2 good ones, is truncated" in problem.rule


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_the_scan_finds_a_cut_at_any_byte(tmp_path, compression):
    size = write_records(tmp_path / "whole", count=2, compression=compression)
    whole = (tmp_path / "whole").read_bytes()
    cuts = {str(tmp_path / f"cut{n}"): n for n in range(1, len(whole)) if compression or n != size}
    for length in cuts.values():
        (tmp_path / f"cut{length}").write_bytes(whole[:length])
    found = check(batched(rows), files=tmp_path / "*", scan=True)
    assert {problem.value for problem in found if problem.code == "corrupt-record"} == set(cuts)


def test_the_scan_reads_compressed_files_and_checksums(tmp_path, stack):
    for kind in ("GZIP", "ZLIB"):
        write_records(tmp_path / kind, compression=kind)
    size = write_records(tmp_path / "flipped")
    sound = (tmp_path / "flipped").read_bytes()
    (tmp_path / "flipped").write_bytes(sound[: size + 14] + b"\xff" + sound[size + 15 :])
    (tmp_path / "cut.gz").write_bytes(gzip.compress(sound, 0)[:-40])
    if stack != "legacy":  # TensorFlow 1 cannot read gzip files that were joined.
        (tmp_path / "joined.gz").write_bytes(gzip.compress(sound) * 2)
    (tmp_path / "text").write_text("These are words, not records.")
    found = {p.value.rpartition("/")[2]: p.rule for p in check(batched(rows), files=tmp_path / "*", scan=True)}
    assert sorted(found) == ["cut.gz", "flipped", "text"]
    assert f"offset {size}, after 1 good ones, is corrupt" in found["flipped"]
    assert "of the unpacked data" in found["cut.gz"]
    assert "not a TFRecord" in found["text"]


def test_the_scan_names_a_compressed_file_without_records(tmp_path):
    write_records(tmp_path / "a", count=0, compression="GZIP")
    assert summary(check(batched(rows), files=tmp_path / "a", scan=True)) == ["empty-file file?"]


def test_a_cut_that_the_first_batch_meets_is_traced_to_its_file(tmp_path):
    size = write_records(tmp_path / "a", count=3)
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-5])
    [problem] = check(reading(tmp_path / "a"))
    assert problem.value == str(tmp_path / "a")
    assert f"offset {2 * size}" in problem.rule


def test_a_forgotten_compression_type_is_named(tmp_path):
    write_records(tmp_path / "a", compression="GZIP")
    [problem] = check(reading(tmp_path / "a"))
    assert "compression_type='GZIP'" in problem.fix


def test_any_other_failure_keeps_its_traceback():
    with pytest.raises(ConfigError, match="input-failed") as caught:
        check_input_fn(lambda params: params["vocabulary"], batch_size=8)
    assert isinstance(caught.value.__cause__, KeyError)


def test_an_input_fn_that_blocks_is_given_up():
    release = threading.Event()
    try:
        [problem] = check(lambda params: release.wait(), timeout=0.2)
    finally:
        release.set()
    assert problem.code == "input-stalled"
    assert "did not return" in problem.rule


SPINS = """
import sys, threading, time
import tensorflow.compat.v1 as tf
import robust_tpu

D = tf.data.Dataset
interleave = tf.data.experimental.parallel_interleave(tf.data.TFRecordDataset, 2, sloppy=True)
for source in (
    lambda: D.range(5).repeat().filter(lambda _: False),
    lambda: D.from_tensor_slices([sys.argv[1]]).repeat().apply(interleave).map(tf.strings.length),
):
    try:
        robust_tpu.check_input_fn(lambda params: source().batch(params["batch_size"], True), batch_size=8, timeout=3)
    except robust_tpu.ConfigError as error:
        print(*(problem.code for problem in error.problems))
before = time.process_time()
time.sleep(1)
print("idle" if time.process_time() - before < 0.1 else "still spinning")
"""


def test_a_spinning_pipeline_is_named_and_stopped(tmp_path):
    (tmp_path / "a.tfrecord").touch()
    result = processes.python("-c", SPINS, tmp_path / "a.tfrecord")
    assert result.stdout.splitlines() == ["input-stalled", "input-stalled empty-file", "idle"], result.stderr
    assert result.returncode == 0


@pytest.mark.parametrize(
    "options",
    [
        *({"batch_size": 0}, {"batch_size": "8"}, {"steps": 0}, {"timeout": 0}, {"mode": "test"}),
        *({"scan": True}, {"files": 5}, {"input_mode": "PER_HOST_V2"}, {"ignore": ["no-such-code"]}),
    ],
)
def test_bad_arguments_are_named(options):
    assert summary(check(batched(rows), **options)) == [f"bad-argument {next(iter(options))}"]
