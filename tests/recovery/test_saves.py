"""Extra saves, notices and cleanup, with real processes."""

import os

import pytest

import robust_tpu
from tests.support import loopback, processes

pytestmark = pytest.mark.stacks("estimator", "current")
LOOP = """
    last = max((int(path.name[5:]) for path in model.glob("step-*")), default=0)
    for step in range(last + 1, last + STEPS):
        time.sleep(0.02)
        robust_tpu.beat(step)
        if step == 20:
            mark("training")
        if robust_tpu.should_save(step):
            save(step)
"""
ON_A_POD = """
    for step in range(1, 100 if attempt > 1 else 10**6):
        meet(step)
        time.sleep(0.02)
        robust_tpu.beat(step)
        if robust_tpu.should_save(step):
            meet(f"save-{step}")
            (here / f"saved-{attempt}-{step}-by-{host}").touch()
"""


def saved_steps(job):
    return sorted(int(path.name[5:]) for path in job.model_dir.glob("step-*"))


def saves_by_host(folder, count):
    saves = []
    for host in range(count):
        markers = folder.glob(f"saved-*-by-{host}")
        saves.append(sorted(path.name.partition("-by-")[0] for path in markers))
    return saves


def test_with_no_supervisor_or_no_flag_nothing_is_asked_for(job):
    assert robust_tpu.should_save(1) is False
    assert job.run(job.python(LOOP.replace("STEPS", "30"))).returncode == 0
    assert saved_steps(job) == []


@pytest.mark.parametrize("own_handler", [False, True])
def test_term_to_the_supervisor_waits_for_a_save_and_then_reaches_the_script(job, own_handler):
    handler = """
    def on_term(*_):
        mark("handled-%d" % len(list(model.glob("step-*"))))
        sys.exit()
    signal.signal(signal.SIGTERM, on_term)
"""
    script = LOOP.replace("STEPS", "10**6")
    if own_handler:
        script = handler + script
    with job.started(job.python(script), "--save-on-notice") as run:
        job.wait_for("training")
        run.terminate()
        assert run.wait(25) == 143
    (step,) = saved_steps(job)
    assert (job.logged("outcome"), job.logged("cause")) == (["preempted"], [f"SIGTERM; step {step} was saved"])
    assert job.logged("final") == [False]
    assert (job.folder / "handled-1").exists() == own_handler


def test_a_script_that_cannot_be_asked_is_told_so_and_still_ends_at_term(job):
    script = """
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        robust_tpu.beat(1)
        if attempt == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            hang()
    """
    result = job.run(job.python(script), "--save-on-notice", "--save-every", "10m")
    assert job.logged("outcome") == ["preempted", "finished"]
    assert "--save-every and --save-on-notice cannot be honoured: no step has been offered" in result.stderr


@pytest.mark.stacks("estimator")
@pytest.mark.parametrize("value", ["0", "-5", "soon", "nan"])
def test_a_bad_interval_is_refused(job, value):
    result = job.run(["true"], f"--save-every={value}")
    assert result.returncode in (2, 78)
    assert "--save-every" in result.stderr


@pytest.mark.stacks("estimator")
def test_a_pod_saves_at_the_same_steps_also_for_a_notice_to_one_host(pod):
    pod.script(ON_A_POD, "--save-every", 0.5, "--save-on-notice", "--grace", 30)
    pod.start()
    processes.wait_until(lambda: len(list(pod.folder.glob("saved-1-*-by-2"))) >= 3)
    pod.supervisors[2].terminate()
    assert pod.supervisors[2].wait(40) == 143
    pod.start(2)
    assert pod.wait() == [0, 0, 0], pod.outputs()
    saves = saves_by_host(pod.folder, 3)
    assert saves == [saves[0]] * 3
    (step,) = {pod.logged(host, "saved_on_notice")[0] for host in range(3)}
    assert step == max(int(name.split("-")[2]) for name in saves[0] if name.startswith("saved-1-"))
    assert [pod.logged(host, "outcome") for host in range(3)] == [["preempted", "finished"]] * 3


@pytest.mark.stacks("estimator")
def test_processes_under_one_supervisor_agree_too(pod):
    pod.script(ON_A_POD.replace("100 if attempt > 1 else 10**6", "200"))
    both = '"$0" "$1" 0 2 & "$0" "$1" 1 2; wait'
    words = ["run", "--model-dir", pod.model_dir, "--save-every", 0.3, "--", "sh", "-c", both, *pod.command]
    assert processes.cli(*words).returncode == 0
    first, second = saves_by_host(pod.folder, 2)
    assert first == second
    assert len(first) > 2


@pytest.mark.stacks("current")
def test_a_pod_does_not_wait_for_jax_which_ignores_term(pod):
    script = f"""
        import jax
        jax.distributed.initialize("127.0.0.1:{loopback.free_port()}", count, host)
        train(lambda: 1 / (host - 1))
    """
    pod.count = 2
    pod.env = loopback.server_env()
    pod.script(script, "--grace", 600, "--max-restarts", 0)
    pod.start()
    assert pod.wait(90) == [1, 1]
    assert "which ignores TERM and is not saving" in pod.output(0)


@pytest.mark.parametrize(
    "wait",
    [
        "with Waits():\n    train()",
        "try:\n    train()\nfinally:\n    hang()",
    ],
)
def test_cleanup_that_hangs_too_costs_no_second_deadline(job, wait):
    script = f"""
class Waits:
    def __enter__(self): pass
    def __exit__(self, *_): hang()
def train():
    with robust_tpu.Watchdog(1, 1):
        hang()
{wait}
"""
    result = job.run(job.python(script), "--grace", 1, "--max-restarts", 0, timeout=60)
    assert (result.returncode, job.logged("outcome")) == (75, ["stalled"])


@pytest.mark.stacks("estimator")
def test_a_script_that_catches_its_stall_may_take_its_time(job):
    script = """
        try:
            with robust_tpu.Watchdog(1, 1):
                hang()
        except robust_tpu.StallError:
            time.sleep(3)
    """
    assert job.run(job.python(script), "--grace", 1, "--max-restarts", 0).returncode == 0


@pytest.mark.stacks("estimator")
def test_a_stopped_command_gets_the_step_deadline_before_its_first_step(job):
    script = "if attempt == 1:\n    os.kill(os.getpid(), signal.SIGSTOP)\n    hang()"
    assert job.run(job.python(script), "--step-timeout", 1, timeout=60).returncode == 0
    assert "has been stopped" in job.logged("cause")[0]


def test_auto_in_python_without_a_supervisor_keeps_the_fixed_deadlines_and_says_so(caplog):
    with robust_tpu.Watchdog("auto") as watchdog:
        watchdog.beat(1)
    assert "keeps the fixed deadlines" in caplog.text
    with pytest.raises(robust_tpu.ConfigError, match="step_timeout"):
        robust_tpu.Watchdog("automatic")


@pytest.mark.stacks("current")
@pytest.mark.parametrize(
    ("callback", "said"),
    [
        ("BackupAndRestore(str(model))", "saves only at the end of one"),
        ("ModelCheckpoint(model / 'best.keras', 'loss', save_best_only=True)", "no ModelCheckpoint without"),
        ("ModelCheckpoint(model / 'step-{batch}.keras', save_freq=1001)", None),
    ],
)
def test_keras_saves_within_an_epoch_only_where_the_script_can_resume_from_there(job, callback, said):
    script = f"""
        import keras, numpy as np
        net = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        net.compile("sgd", "mse")
        saves = []
        def look(batch, logs=None):
            time.sleep(0.05)
            saves.extend([*model.glob("*.keras"), *model.glob("*.h5")])
        note = keras.callbacks.LambdaCallback(on_train_batch_end=look)
        net.fit(np.ones((30, 1)), np.ones(30), batch_size=1, verbose=0, callbacks=[keras.callbacks.{callback}, note])
        print(bool(saves))
    """
    result = job.run(job.python(script), "--save-every", 0.2, env={**os.environ, "KERAS_BACKEND": "jax"})
    assert result.stdout.strip() == str(said is None), result.stderr
    if said is None:
        assert "honoured" not in result.stderr
    else:
        assert said in result.stderr


@pytest.mark.stacks("current")
def test_for_a_rollback_keras_does_not_replace_its_only_checkpoint_with_nans(job):
    script = """
        import keras, numpy as np, tf_keras
        for library in (keras, tf_keras):
            net = library.Sequential([library.Input([1]), library.layers.Dense(1)])
            net.save_weights(model / "only.weights.h5")
            net.set_weights([weights * np.nan for weights in net.get_weights()])
            try:
                net.save_weights(model / "only.weights.h5")
            except robust_tpu.RobustTPUError as error:
                net.load_weights(model / "only.weights.h5")
                print("the weights are NaN" in str(error), np.isfinite(net.get_weights()[0]).all())
    """
    result = job.run(
        job.python(script), "--rollback-on-nan", "--max-restarts", 0, env={**os.environ, "KERAS_BACKEND": "jax"}
    )
    assert result.stdout.split() == ["True"] * 4, result.stderr
