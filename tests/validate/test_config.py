import socket
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from robust_tpu import ConfigError, validate_tpu_config
from robust_tpu.validate import hardware, problems as problem_log

from .estimators import IS_TF1, REMOTE, Input, cluster, estimator, model_fn, tpu
from .outcomes import errors, problems, summary

pytestmark = pytest.mark.stacks("estimator", "legacy")

CALL = ("tpu_type", "mode", "steps", "max_steps", "paths", "tpu_vm", "tpu_name", "zone", "project", "runtime_version")
V2, BROADCAST = ({"per_host_input_for_training": mode} for mode in (Input.PER_HOST_V2, Input.BROADCAST))
SLICED = {"eval_training_input_configuration": Input.SLICED}
POD = {"tpu_type": "v3-32", "cluster": cluster(worker=4)}
EVAL, PREDICT = {"mode": "eval", "eval_batch_size": 64}, {"mode": "predict", "predict_batch_size": 64}
CPU = {"use_tpu": False, "master": "", "tpu_type": None}
SPLIT = {**V2, "num_cores_per_replica": 2}


def check(**options):
    call = {"tpu_type": "v3-8", "mode": "train", "tpu_vm": False}
    call.update({name: options.pop(name) for name in CALL if name in options})
    return problems(validate_tpu_config, estimator(**options), **call)


# What is found ("?" for a warning), the settings at fault, and the change that cures it.
RULES = [
    ("bad-setting iterations_per_loop?", {"iterations_per_loop": "100|"}, {"iterations_per_loop": "60s"}),
    ("bad-setting iterations_per_loop?", {"iterations_per_loop": 2**31}, {"iterations_per_loop": 2**31 - 1}),
    ("wrong-num-shards num_shards", {"num_shards": 6}, {"num_shards": 8}),
    ("wrong-num-shards num_shards", {"num_shards": 8, "num_cores_per_replica": 2}, {"num_shards": 4}),
    ("wrong-num-shards num_shards?", {"num_shards": 8, "tpu_type": "v4-8"}, {"num_shards": 4}),
    ("one-core num_shards?", {"num_shards": 1}, {"num_cores_per_replica": 8}),
    ("cores-per-replica num_cores_per_replica", {"num_cores_per_replica": 2.0}, {"num_cores_per_replica": 2}),
    ("cores-per-replica num_cores_per_replica", {**V2, "num_cores_per_replica": 16}, POD),
    ("cores-per-replica num_cores_per_replica", {**POD, "num_cores_per_replica": 16}, V2),
    ("cores-per-replica num_cores_per_replica", {**SPLIT, "tpu_type": "v6e-4"}, {"num_cores_per_replica": 1}),
    ("cores-per-replica num_cores_per_replica", {**POD, **EVAL, **V2, **SLICED, "num_cores_per_replica": 16}, SPLIT),
    ("input-mode per_host_input_for_training?", {"per_host_input_for_training": "PER_HOST_V2"}, V2),
    ("input-mode per_host_input_for_training?", {"per_host_input_for_training": np.int64(3)}, V2),
    ("input-mode eval_training_input_configuration?", {"eval_training_input_configuration": 5.0}, SLICED),
    ("input-mode eval_training_input_configuration", {**SLICED, **EVAL, "eval_on_tpu": False}, {"eval_on_tpu": True}),
    ("input-mode batch_axis", {**PREDICT, "batch_axis": (0, 0)}, {"batch_axis": None}),
    *[
        ("partition-dims input_partition_dims", {**SPLIT, "input_partition_dims": bad}, {"input_partition_dims": good})
        for bad, good in [
            ([None, [1, 2]], [[1, 2], None]),
            ([[1, 3]], [[1, 1]]),
            ([{"a": [1, 2], "b": [2, 2]}], [{"a": [1, 2], "b": None}]),
            ([[-1, -2]], [np.array([1, 2])]),
        ]
    ],
    *[
        ("bad-job-name tpu_job_name", {"tpu_job_name": name}, {"tpu_job_name": "worker"})
        for name in ["my tpu job ", "tpu-worker", "*", "worker/replica:0", "worker\n", 5]
    ],
    ("bad-job-name tpu_job_name?", {**CPU, "tpu_job_name": "a b"}, {"tpu_job_name": ""}),
    ("unknown-job tpu_job_name", {"tpu_job_name": "trainer"}, {"cluster": cluster(trainer=1)}),
    ("unknown-job tpu_job_name?", {"tpu_job_name": "worker", "master": REMOTE}, {"tpu_job_name": "tpu_worker"}),
    ("unknown-job tpu_job_name", {"tpu_job_name": "w", "master": "", "tpu_vm": True}, {"tpu_job_name": None}),
    ("ambiguous-job tpu_job_name", {"cluster": cluster(a=1, b=1)}, {"tpu_job_name": "a"}),
    ("ambiguous-job tpu_job_name", {"cluster": cluster(tpu_worker=1)}, {"cluster": cluster(w=1, coordinator=1)}),
    (
        "bad-setting experimental_host_call_every_n_steps",
        {"experimental_host_call_every_n_steps": 0},
        {"experimental_host_call_every_n_steps": 10},
    ),
    *[
        ("bad-master master", {"master": master}, {"master": REMOTE})
        for master in ["tpu.invalid:8470", "my-tpu", "local", "grpc://tpu.invalid", "grpc://tpu.invalid:84700"]
    ],
    ("bad-master evaluation_master", {**EVAL, "evaluation_master": "x"}, {"evaluation_master": "grpc://[::1]:8470"}),
    ("no-tpu master", {"master": ""}, {"tpu_vm": True}),
    ("tpu-unused use_tpu?", {"use_tpu": False}, {"use_tpu": "my-tpu"}),
    ("bad-setting use_tpu?", {"use_tpu": "False"}, {"use_tpu": True}),
    ("cluster-size cluster", {"tpu_type": "v3-32"}, POD),
    ("cluster-size master?", {"tpu_type": "v3-32", "master": REMOTE}, {"tpu_type": "v3-8"}),
    ("cluster-size master", {"tpu_type": "v4-32", "master": "", "tpu_vm": True}, {"tpu_type": "v4-8"}),
    ("bad-tpu-name tpu_name", {"tpu_name": "tpu.invalid:8470"}, {"tpu_name": REMOTE}),
    ("bad-tpu-name tpu_name", {"tpu_name": "my tpu"}, {"tpu_name": "my-tpu"}),
    ("bad-tpu-name zone", {"zone": "us-central1"}, {"zone": "europe-west4-a"}),
    ("bad-tpu-name project", {"project": "My Project"}, {"project": "example.com:my-project"}),
    ("version-skew runtime_version?", {"runtime_version": "2.2"}, {"runtime_version": f"tpu-vm-tf-{tf.__version__}"}),
    ("unknown-tpu-type tpu_type?", {"tpu_type": "v9-7"}, {"tpu_type": "V2-8"}),
    ("unsupported-tpu-type tpu_type", {"tpu_type": "tpu7x-8"}, {"tpu_type": "v5p-8"}),
    ("not-checked tpu_type?", {"tpu_type": None}, {"tpu_type": "v5litepod-8"}),
    ("local-path model_dir", {"model_dir": "/data/out"}, {"model_dir": "hdfs://name/out"}),
    ("local-path model_dir", {"model_dir": None}, {"tpu_vm": True}),
    ("local-path model_dir", {"model_dir": "out", "master": REMOTE}, {"master": "grpc://localhost:8470"}),
    ("local-path model_dir?", {**POD, "model_dir": "/mnt/out", "tpu_vm": True}, {"model_dir": "gs://b-1/out"}),
    ("local-path model_dir?", {**PREDICT, "model_dir": None}, {"model_dir": "gs://my.bucket"}),
    ("local-path warm_start_from", {"warm_start_from": "/data/ckpt"}, {"tpu_vm": True}),
    ("local-path inputs", {"paths": {"inputs": "gs://abc/a*,/data/b*"}}, {"paths": {"inputs": ["gs://abc/{a,b}"]}}),
    *[
        ("bad-storage-path model_dir", {"model_dir": path}, {"model_dir": "gs://abc/Out"})
        for path in ["gs://My-Bucket/a", "gs:///a", "gs://ab/a", "gs://${BUCKET}/a", "gs://gs://abc", "gs://10.0.0.1"]
    ],
    ("bad-storage-path model_dir?", {"model_dir": "gs:/abc/a", "tpu_vm": True}, {"model_dir": "logs/gs:/a"}),
    (
        "checkpoint-interval save_checkpoints_steps?",
        {"save_checkpoints_steps": 500, "iterations_per_loop": 200},
        {"save_checkpoints_steps": 600},
    ),
    (
        "no-checkpoints save_checkpoints_steps?",
        {"save_checkpoints_steps": None, "save_checkpoints_secs": None},
        {"save_checkpoints_secs": 60},
    ),
    ("indivisible-batch train_batch_size", {"train_batch_size": 6}, BROADCAST),
    ("indivisible-batch train_batch_size", {"train_batch_size": 6}, PREDICT),
    ("indivisible-batch train_batch_size", {"train_batch_size": 6}, {"num_cores_per_replica": 4}),
    ("indivisible-batch eval_batch_size", {**EVAL, **SLICED, "eval_batch_size": 4}, {"eval_batch_size": 8}),
    ("indivisible-batch predict_batch_size", {**PREDICT, "predict_batch_size": 1}, {"predict_batch_size": 8}),
    ("missing-batch-size eval_batch_size", {"mode": "eval"}, {"eval_on_tpu": False}),
    ("missing-batch-size predict_batch_size", {"mode": "infer"}, {"predict_batch_size": 8}),
    ("multi-host-mode per_host_input_for_training", {**POD, **EVAL}, SLICED if IS_TF1 else V2),
    ("multi-host-mode per_host_input_for_training", {**POD, **PREDICT, **V2}, SLICED),
    ("bad-steps steps", {"steps": None, "max_steps": None}, {"max_steps": 10}),
    ("bad-steps steps", {"steps": 5, "max_steps": 10}, {"max_steps": None}),
    ("bad-steps max_steps", {"max_steps": 1e5}, {"max_steps": np.int32(100_000)}),
    ("bad-steps steps", {**EVAL, "steps": None}, {"steps": 1}),
    ("missing-params model_fn", {"model_fn": lambda features: None}, {"model_fn": model_fn}),
]
if not IS_TF1:
    RULES += [("bad-setting experimental_feed_hook", {"experimental_feed_hook": 1}, {"experimental_feed_hook": dict})]


@pytest.mark.parametrize(("expected", "fault", "cure"), RULES, ids=[rule[0] for rule in RULES])
def test_each_rule_has_a_refused_and_an_accepted_case(expected, fault, cure):
    assert summary(check(**fault)) == [expected]
    assert check(**{**fault, **cure}) == []


@pytest.mark.parametrize(
    ("code", "field", "bad", "good"),
    [
        ("bad-setting", "iterations_per_loop", 100.0, 100),
        ("bad-setting", "initial_infeed_sleep_secs", 1.5, 2),
        ("wrong-num-shards", "num_shards", "8", np.int64(8)),
        ("cores-per-replica", "num_cores_per_replica", 3, 4),
        ("partition-dims", "input_partition_dims", [[1, 1]], None),
    ],
)
def test_replace_does_not_get_a_setting_past_us(code, field, bad, good):
    config = tpu.TPUConfig()
    assert summary(errors(validate_tpu_config, config._replace(**{field: bad}), tpu_type="v3-8")) == [f"{code} {field}"]
    assert validate_tpu_config(config._replace(**{field: good}), tpu_type="v3-8") == []


@pytest.mark.parametrize(
    ("name", "bad", "good", "expected"),
    [
        ("TF_TPU_GRACEFUL_SHUTDOWN_MODE", "off", "", "bad-setting TF_TPU_GRACEFUL_SHUTDOWN_MODE"),
        ("TFHUB_CACHE_DIR", "/tmp/hub", "gs://abc/hub", "local-path TFHUB_CACHE_DIR?"),
        ("TF_CONFIG", '{"service": {"tpu_worker_job_name": "a b"}}', "{}", "bad-job-name tpu_job_name"),
    ],
)
def test_rules_for_the_environment(monkeypatch, name, bad, good, expected):
    monkeypatch.setenv(name, bad)
    assert summary(check()) == [expected]
    monkeypatch.setenv(name, good)
    assert check() == []


def test_one_error_lists_every_problem_with_a_fix():
    subject = estimator(tpu_job_name="my tpu job ", num_shards=6, train_batch_size=100, eval_batch_size=6)
    with pytest.raises(ConfigError) as caught:
        validate_tpu_config(subject, tpu_type="v3-8")
    assert [(problem.field, problem.value, problem.fix) for problem in caught.value.problems] == [
        ("tpu_job_name", "my tpu job ", "Pass None to use the cluster's job, 'worker'."),
        ("num_shards", 6, "Pass None or 8."),
        ("train_batch_size", 100, "Use 96 or 104."),
        ("eval_batch_size", 6, "Use 8."),
    ]


def test_every_mode_with_a_batch_size_is_checked_unless_modes_are_named():
    assert summary(check(mode=None, eval_batch_size=6)) == ["indivisible-batch eval_batch_size"]
    assert check(mode=["train", "predict"], eval_batch_size=6, predict_batch_size=8) == []


def test_a_replica_that_spans_hosts_is_not_told_to_use_sliced():
    options = {**PREDICT, **V2, "num_cores_per_replica": 32}
    [problem] = check(**options, tpu_type="v3-128", cluster=cluster(worker=16))
    assert "on a TPU of 32 devices" in problem.fix
    assert check(**options, **POD) == []


def test_a_tpu_config_or_a_run_config_is_enough():
    tpu_config = tpu.TPUConfig(tpu_job_name="a b")
    for config in (tpu_config, tpu.RunConfig(tpu_config, master=REMOTE, model_dir="gs://abc")):
        found = errors(validate_tpu_config, config, tpu_type="v3-8", train_batch_size=100)
        assert summary(found) == ["bad-job-name tpu_job_name", "indivisible-batch train_batch_size"]


def test_a_dict_for_a_tpu_config_is_listed_with_the_rest():
    found = errors(validate_tpu_config, tpu.RunConfig({"num_shards": 8}, master="my-tpu"))
    assert summary(found) == ["bad-master master", "bad-setting tpu_config"]


def test_prediction_alone_is_told_to_pass_a_training_size():
    [problem] = errors(validate_tpu_config, tpu.TPUConfig(), tpu_type="v3-8", predict_batch_size=32)
    assert problem.fix == "Pass train_batch_size=32 as well."


def test_without_a_type_it_checks_what_it_can_and_says_what_it_could_not():
    assert summary(check(tpu_type=None, num_shards=8, train_batch_size=6)) == ["indivisible-batch train_batch_size"]
    assert summary(check(**{**POD, "tpu_type": None}, **EVAL)) == ["multi-host-mode per_host_input_for_training"]
    [skipped] = check(tpu_type=None, train_batch_size=6)
    assert "batch sizes" in skipped.rule


def test_paths_are_judged_once_it_is_known_where_the_tpu_is():
    def found(**options):
        options = {"tpu_type": "v3-8", "paths": {"data": "/data"}, "tpu_vm": False, **options}
        return summary(problems(validate_tpu_config, tpu.TPUConfig(), **options))

    assert found() == ["not-checked master?"]
    assert found(tpu_name="my-tpu") == ["local-path data"]
    assert found(tpu_name="local") == found(tpu_vm=True) == []


def test_with_any_mode_an_estimator_is_refused_only_if_nothing_can_run():
    assert summary(check(**POD, **V2, mode="any", predict_batch_size=32)) == [
        "multi-host-mode per_host_input_for_training?"
    ]
    assert summary(check(mode="any", train_batch_size=6, predict_batch_size=8)) == [
        "indivisible-batch train_batch_size?"
    ]
    assert summary(check(mode="any", train_batch_size=6)) == ["indivisible-batch train_batch_size"]


@pytest.mark.parametrize("mode", [None, "any", "train", "eval", "infer"])
def test_what_runs_on_the_cpu_passes(tmp_path, mode):
    subjects = [
        tf.estimator.Estimator(model_fn, model_dir=str(tmp_path)),
        tf.estimator.RunConfig(),
        estimator(use_tpu=False, master=None, model_dir=None, num_shards=8, train_batch_size=None),
        estimator(use_tpu=None, master=None, model_dir=None, num_shards=1, train_batch_size=7, eval_batch_size=0),
    ]
    for subject in subjects:
        assert validate_tpu_config(subject, mode=mode, steps=None, max_steps=None) == []


def test_a_plain_estimator_is_refused_for_a_bucket_that_cannot_exist():
    subject = tf.estimator.Estimator(model_fn, model_dir="gs://$BUCKET/out")
    assert summary(errors(validate_tpu_config, subject)) == ["bad-storage-path model_dir"]


def test_a_subclass_may_wrap_its_model_fn():
    subject = estimator()
    inner = subject._model_fn
    subject._model_fn = lambda features, labels, mode, params, config: inner(features, labels, mode, config, params)
    assert validate_tpu_config(subject, tpu_type="v3-8") == []


def test_a_code_can_be_silenced():
    subject = estimator(model_dir="/mnt/out", train_batch_size=6)
    found = problems(validate_tpu_config, subject, tpu_type="v3-8", tpu_vm=False, ignore=["local-path"])
    assert summary(found) == ["indivisible-batch train_batch_size"]
    with pytest.raises(ConfigError, match="The nearest is 'local-path'"):
        validate_tpu_config(subject, ignore="local_path")


def test_a_warning_is_returned_each_time_but_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(problem_log, "_logged", set())
    subject = estimator(eval_batch_size=8)
    for mode in ("any", "train", "eval", "train"):
        assert summary(validate_tpu_config(subject, mode=mode)) == ["not-checked tpu_type?"]
    assert caplog.text.count("[not-checked]") == 1


def test_no_socket_is_opened_and_no_resolver_is_asked():
    resolver = mock.Mock(wraps=cluster(worker=1))
    subject = estimator(cluster=resolver)
    resolver.reset_mock()
    with mock.patch.object(socket, "socket") as sockets, mock.patch.object(socket, "getaddrinfo") as lookups:
        assert validate_tpu_config(subject, tpu_type="v3-8", tpu_name="my-tpu", paths={"a": "gs://abc/a"}) == []
    assert sockets.mock_calls == lookups.mock_calls == resolver.mock_calls == []


@pytest.mark.parametrize(("device", "expected"), [("0x005e", []), ("0x0042", ["no-tpu master"])])
def test_a_tpu_vm_is_told_by_its_chips(tmp_path, monkeypatch, device, expected):
    card = tmp_path / "sys/bus/pci/devices/0000:00:04.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text("0x1ae0\n")
    (card / "device").write_text(f"{device}\n")
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    assert summary(check(master="", model_dir="/data/out", tpu_vm=None)) == expected


@pytest.mark.parametrize(
    "options",
    [{"config": {}}, {"mode": "test"}, {"tpu_type": 8}, {"paths": ["a"]}, {"ignore": 5}, {"ignore": ["bad-argument"]}],
)
def test_bad_arguments_are_named(options):
    found = problems(validate_tpu_config, **{"config": tpu.TPUConfig(), **options})
    assert summary(found) == [f"bad-argument {next(iter(options))}"]


BERT = {**V2, "iterations_per_loop": 1000, "save_checkpoints_steps": 1000, "num_shards": 8}
ELECTRA = {**V2, "iterations_per_loop": 200, "save_checkpoints_steps": 1000, "eval_batch_size": 128}
T5 = {**BROADCAST, "iterations_per_loop": 100, "save_checkpoints_steps": 5000, "num_cores_per_replica": 1}
T5.update(eval_batch_size=128, predict_batch_size=128, use_tpu="t5-tpu")
PUBLISHED = {
    "BERT classifier": ("v2-8", {**BERT, "train_batch_size": 32, "eval_batch_size": 8, "predict_batch_size": 8}),
    "BERT SQuAD": ("v2-8", {**BERT, "train_batch_size": 24, "predict_batch_size": 8}),
    "ELECTRA defaults": ("v3-8", {**ELECTRA, "num_shards": 1}),
    "ELECTRA small": ("v3-8", {**ELECTRA, "num_shards": 8}),
    "ELECTRA base": ("v3-8", {**ELECTRA, "num_shards": 8, "train_batch_size": 256}),
    "ELECTRA large": ("v3-8", {**ELECTRA, "num_shards": 8, "train_batch_size": 2048}),
    "T5": ("v3-8", T5),
    "T5 on a pod": ("v3-1024", {**T5, "cluster": cluster(worker=128)}),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_settings_pass(name):
    tpu_type, options = PUBLISHED[name]
    expected = ["one-core num_shards?"] if name == "ELECTRA defaults" else []
    assert summary(check(tpu_type=tpu_type, mode=None, **options)) == expected
