import pytest
from hypothesis import given, settings, strategies as st

from robust_tpu import ConfigError, validate_device_spec

from .outcomes import errors

ACCEPTED = {
    "": "",
    "/": "",
    "/:x": "",
    "/job:Worker_1": "/job:Worker_1",
    "/job:*": "/job:*",
    "/job:a b/job:b": "/job:b",
    "/task:x/task:1": "/task:1",
    "//job:worker/": "/job:worker",
    "/task:0/job:worker": "/job:worker/task:0",
    "/task:+1": "/task:1",
    "/task: 1_0": "/task:10",
    "/task:\u0661": "/task:1",
    "/replica:007": "/replica:7",
    "/task:18446744073709551615": "/task:18446744073709551615",
    "/device:cpu:0": "/device:CPU:0",
    "/device:tpu:0": "/device:tpu:0",
    "/device:*:*": "/device:*:*",
    "/device:TPU_SYSTEM:0": "/device:TPU_SYSTEM:0",
    "tpu:0": "/device:TPU:0",
    "CPU": "/device:CPU:*",
    "/cpu:0 ": "/device:CPU:0",
}
REFUSED = [
    *("/job:my tpu job /task:0/device:CPU:0", "/job:tpu-worker", "/job:1worker", "/job:_w", "/job:w\u00e9", "/job:"),
    *("/job:w\n", "/job:a:b", "/JOB:worker", "/task:*", "/replica:*", "/task:-1", "/task:1.0", "/task:"),
    *("/task:18446744073709551616", "/device:CPU", "/device:*", "/device:CPU:", "/device:CPU:-1", "/device:T PU:0"),
    *("/device::0", "/device:CPU:0:1", "XLA_CPU:0", "/cpu:0/gpu:0", " /cpu:0", "grpc://h:1"),
]


def by_tensorflow(spec):
    """The name that the runtime is given, or None if `tf.device` or the run finds it malformed."""
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default():
        try:
            with tf.device(spec):
                op = tf.no_op()
        except ValueError:
            return None
        try:
            with tf.Session() as session:
                session.run(op)
        except tf.errors.InvalidArgumentError as error:
            if "Malformed device specification" in error.message:
                return None
            assert "Cannot assign a device" in error.message
    return op.device


def by_us(spec):
    try:
        return validate_device_spec(spec)
    except ConfigError:
        return None


@pytest.mark.parametrize(("spec", "canonical"), ACCEPTED.items())
def test_a_good_name_gives_its_canonical_form(spec, canonical):
    assert validate_device_spec(spec) == validate_device_spec(canonical) == canonical


@pytest.mark.parametrize("spec", REFUSED)
def test_a_bad_name_is_refused(spec):
    assert {problem.code for problem in errors(validate_device_spec, spec)} == {"bad-device-spec"}


def test_each_bad_part_is_pointed_at():
    job, task = errors(validate_device_spec, "/job:my tpu job /task:-1/device:CPU:0")
    assert "'job:my tpu job ' at column 2" in job.rule
    assert "'my_tpu_job'" in job.fix
    assert "'task:-1' at column 18" in task.rule


def test_only_a_string_is_taken():
    with pytest.raises(ConfigError, match="bad-argument"):
        validate_device_spec(0)


@pytest.mark.stacks("estimator", "current")
def test_the_tables_agree_with_the_runtime():
    assert {spec: by_tensorflow(spec) for spec in [*ACCEPTED, *REFUSED]} == {**ACCEPTED, **dict.fromkeys(REFUSED)}


junk = st.text("aZ09_*-+ .:/\n\u00e9\u0661", max_size=3)
names = st.sampled_from(["worker", "W_1", "*", "CPU", "cpu", "Gpu", "TPU", "epu", "custom", "XLA_CPU"]) | junk
numbers = st.sampled_from(["0", "1", "*", "007", "-0", "-1", str(2**32), str(2**64 - 1), str(2**64)]) | junk
parts = st.one_of(
    st.builds("job:{}".format, names),
    st.builds("{}:{}".format, st.sampled_from(["task", "replica"]), numbers),
    st.builds("device:{}:{}".format, names, numbers),
    st.builds("{}:{}".format, names, numbers),
    names,
)


@pytest.mark.stacks("estimator", "current")
@settings(max_examples=1000)
@given(st.sampled_from(["/", ""]), st.lists(parts, max_size=4))
def test_any_name_is_judged_as_the_runtime_does(start, pieces):
    spec = start + "/".join(pieces)
    assert by_us(spec) == by_tensorflow(spec)
