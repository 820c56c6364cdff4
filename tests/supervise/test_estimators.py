"""Unmodified Estimator scripts are guarded and validated."""

import pytest

from robust_tpu import ConfigError, guard_all
from tests.support import processes
from tests.support.docs import code_blocks

pytestmark = pytest.mark.stacks("estimator", "legacy")


def test_a_stalled_estimator_is_restarted_and_resumes(job):
    script = """
from tests.watch.jobs import make_estimator, ones, spinning
estimator = make_estimator("Estimator", model, save_checkpoints_steps=2)
estimator.train(spinning if attempt == 1 else ones, max_steps=6)
print(estimator.evaluate(ones, 1)["global_step"], len(list(estimator.predict(lambda: ones(2)))))
"""
    result = job.run(job.python(script), "--step-timeout", 2)
    assert (result.returncode, result.stdout) == (0, "6 2\n"), result.stderr
    assert job.logged("cause") == ["waiting for input, in phase 'step'", ""]
    assert job.logged("from_step")[1] >= 2


CHECKED = """
if sys.version_info < (3, 8):
    import tensorflow  # Version 1 must come first. Version 2 is imported in the middle of the next line.
from tensorflow_estimator.python.estimator.tpu import tpu_config
from tests.watch.jobs import make_estimator, ones
def codes(**options):
    try:
        {}(make_estimator(model_dir=model, **options)).train(lambda params: ones(), steps=1)
    except robust_tpu.ConfigError as error:
        return sorted(problem.code for problem in error.problems)
print(codes(kind="Estimator"))
print(codes(kind="use_tpu", master="grpc://127.0.0.1:1", tpu_config=tpu_config.TPUConfig(tpu_job_name="my tpu job ")))
"""


@pytest.mark.parametrize("own_guard", ["", "robust_tpu.guard"], ids=["unmodified", "with its own guard"])
def test_the_flags_reach_every_estimator(job, own_guard):
    flags = ["--require-device", "gpu", "--tpu-type", "v3-8", "--ignore", "local-path"]
    result = job.run(job.python(CHECKED.format(own_guard)), *flags)
    plain, on_tpu = result.stdout.splitlines()
    assert plain == "['missing-device']"
    assert "job-name" in on_tpu
    assert own_guard or ("batch" in on_tpu and "local-path" not in on_tpu)


def test_a_corpus_that_goes_bad_inside_the_input_pipeline_is_not_retried(job):
    script = """
        from tests.watch.jobs import generated, make_estimator
        def read(number):
            if number == 3:
                raise robust_tpu.CorpusError("shard-1 has changed")
        make_estimator("TPUEstimator", model).train(lambda params: generated(read), steps=9)
    """
    result = job.run(job.python(script))
    assert (result.returncode, job.logged("outcome")) == (65, ["bad data"])
    assert job.logged("cause")[0].startswith("CorpusError: shard-1 has changed")


def test_the_one_call_in_the_manual_guards_a_script_without_a_supervisor(job):
    (call,) = code_blocks("docs/run.md")
    script = """
assert "tensorflow" not in sys.modules
from tests.watch.jobs import blocked_generator, make_estimator
make_estimator("TPUEstimator", model).train(lambda params: blocked_generator(), steps=9)
"""
    result = processes.run(*job.python(call.replace("600", "1") + script))
    assert result.returncode == 75, result.stderr
    assert "likely cause: waiting for input" in result.stderr


@pytest.mark.parametrize("options", [{"step_timeout": 0}, {"grace": "1"}, {"require_device": "CPU"}])
def test_the_one_call_refuses_bad_options_at_once(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        guard_all(**options)
