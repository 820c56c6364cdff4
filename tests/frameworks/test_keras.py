"""Keras 3, Keras 2 and tf.function under `guard_all` or StallCallback: progress that leads nowhere, and causes."""

import re
import textwrap

import pytest

from . import scripts

pytestmark = pytest.mark.stacks("current", "estimator")
FLAVOURS = [
    pytest.param("keras", "jax", marks=pytest.mark.stacks("current")),
    pytest.param("keras", "tensorflow"),
    pytest.param("tf_keras", "tensorflow", marks=pytest.mark.stacks("current")),
]
MODEL = """
import tensorflow as tf, {library} as keras
def fit(data, **options):
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(data, verbose=0, shuffle=False, **options)
one = tf.data.Dataset.from_tensors((np.ones([2, 1], "f"), np.ones([2, 1], "f")))
"""


def run(folder, library, backend, code, *options):
    return scripts.run(folder, MODEL.format(library=library) + textwrap.dedent(code), *options, KERAS_BACKEND=backend)


@pytest.mark.parametrize("watcher", ["guard_all", "StallCallback"])
@pytest.mark.parametrize(("library", "backend"), FLAVOURS)
def test_progress_that_leads_nowhere_is_reported(tmp_path, stack, library, backend, watcher):
    code = f"""
        def watched(data, startup=100, callbacks=(), **options):
            if {watcher == "guard_all"}:
                class Hurry(keras.callbacks.Callback):
                    def on_test_batch_begin(self, batch, logs=None):
                        if batch == 1:
                            deadlines(3, startup)
                ours = Hurry()
            else:
                ours = robust_tpu.StallCallback(3, min(startup * 4, 100))
            print("case", file=sys.stderr, flush=True)
            outcome(fit, data, callbacks=[ours, *callbacks], **options)
        class Stop(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                self.model.stop_training = True
        watched(one.repeat(3), epochs=2, validation_data=one.repeat(), validation_steps=2)
        watched(one.repeat(), steps_per_epoch=9, epochs=2, callbacks=[Stop()])
        watched(one.repeat(4), steps_per_epoch=9)
        watched(one, epochs=2, initial_epoch=2)
        watched(one.map(lambda x, y: (x, y * np.nan)))
        if hasattr(keras, "ops"):  # Keras 2 refuses this itself.
            watched(one, validation_data=one.repeat(), startup=3)
    """
    guard_options = "" if watcher == "guard_all" else None
    result = run(tmp_path, library, backend, code, guard_options)
    assert (result.returncode, result.outcomes[:5]) == (0, ["returned"] * 5), result.stderr[-3000:]
    healthy, stopped, short, done, nan, *endless = result.stderr.split("case\n")[1:]
    assert not re.search("input ended|no step|no end|NaN", healthy + stopped)
    assert "the input ended at step 4 of 9" in short
    assert "training made no step" in done
    assert "the loss is NaN at step 1" in nan
    if (library, stack) == ("keras", "current"):
        assert result.outcomes[5] == "endless-evaluation in evaluation"
        assert "validation_steps is not given" in endless[0]


@pytest.mark.parametrize(("library", "backend"), FLAVOURS)
def test_the_checks_refuse_a_fit(tmp_path, library, backend):
    code = """
        class Linger(keras.callbacks.Callback):  # The loss can then be read before Keras reports its step.
            def on_train_begin(self, logs=None):
                step = self.model.train_function
                self.model.train_function = lambda *args: (step(*args), time.sleep(0.5))[0]
        outcome(fit, one.map(lambda x, y: (x, y * np.nan)), callbacks=[Linger()])
        robust_tpu.guard_all(require_device="TPU")
        fit(one, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: print("began"))])
    """
    result = run(tmp_path, library, backend, code, "stop_on_nan=True")
    assert result.outcomes[0].startswith("the loss is NaN at step 1")
    assert (result.returncode, "began" in result.stdout) == (78, False), result.stderr[-3000:]


@pytest.mark.parametrize(("library", "backend"), FLAVOURS)
def test_the_step_is_the_optimizers_count(tmp_path, stack, library, backend):
    code = """
        from robust_tpu.watch.implicit import watchdog
        from robust_tpu.base import heartbeat
        def compare(data, callbacks, optimizer=None, **options):
            steps = []
            watchdog.reset()
            heartbeat.report_liveness(step=None)
            heartbeat.subscribers[:] = [lambda beat: steps.append(beat.liveness.step or 0)]
            model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(**optimizer or {}), "mse", steps_per_execution=4)
            linger = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: time.sleep(0.05))
            model.fit(data, epochs=2, callbacks=[*callbacks, linger], verbose=0, shuffle=False, **options)
            watchdog.disarm()
            print(json.dumps(f"{steps[-1]} {max(steps)} {int(np.array(model.optimizer.iterations))}"))
        for callbacks in ([robust_tpu.StallCallback()], []):
            if not callbacks:
                robust_tpu.guard_all()
            compare(one.repeat(7), callbacks)
            if hasattr(keras, "ops"):  # Keras 2 refuses these. Keras 3 rounds steps_per_epoch up to whole executions.
                compare(one.repeat(7).filter(lambda *_: True), callbacks)
                compare(one.repeat(), callbacks, {"gradient_accumulation_steps": 5}, steps_per_epoch=7)
    """
    result = run(tmp_path, library, backend, code, None)
    assert result.returncode == 0, result.stderr[-3000:]
    cases = ["14 14 14"]  # The last step reported, the highest, and the optimizer's count.
    if (library, stack) == ("keras", "current"):
        cases += ["14 14 14", "3 3 3"]
    assert result.outcomes == 2 * cases
    assert "input ended" not in result.stderr


@pytest.mark.stacks("current")
def test_a_loss_that_keras_logs_under_another_name_is_checked(tmp_path):
    code = """
        class Critic(keras.Model):
            def train_step(self, data):
                return {"critic_loss": tf.reduce_sum(data[0]) * np.nan}
        model = Critic()
        model.compile()
        outcome(model.fit, one.repeat(10**5), verbose=0, shuffle=False)
    """
    result = run(tmp_path, "keras", "tensorflow", code, "stop_on_nan=True")
    assert result.outcomes[0].startswith("the loss is NaN"), result.stderr[-3000:]


@pytest.mark.stacks("current")
def test_a_loader_that_blocks_before_any_callback_is_called_raises(tmp_path):
    code = """
        class Loader(keras.utils.PyDataset):
            num_batches = 60
            def __getitem__(self, index):
                time.sleep(3600 * (index == 7))
                return np.ones([2, 1]), np.ones([2, 1])
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        outcome(lambda: model.fit(Loader(workers=2), shuffle=False, callbacks=[robust_tpu.StallCallback(3, 9)]))
        os._exit(0)
    """
    assert run(tmp_path, "keras", "jax", code, None).outcomes == ["input in startup"]


@pytest.mark.stacks("current")
@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("step(iterator)", "waiting for input"),
        ("step(iter(one.repeat())) if number < 9 else blocked()", "unknown"),
    ],
)
def test_a_tf_function_that_is_blocked_in_native_code_ends_the_process_with_its_cause(tmp_path, step, cause):
    code = f"""
        iterator = iter(tf.data.Dataset.range(2**62).filter(lambda number: number < 9).batch(1))
        step, never = tf.function(lambda iterator: next(iterator)), tf.queue.FIFOQueue(1, tf.int32)
        blocked = tf.function(never.dequeue).get_concrete_function()
        for number in range(20):
            {step}
    """
    result = run(tmp_path, "keras", "tensorflow", code, "step_timeout=2, grace=4, model_dir='.'")
    assert result.returncode == 75, result.stderr[-3000:]
    assert f"likely cause: {cause}" in result.stderr
    assert f'"cause": "{cause}"' in min(tmp_path.glob("stall-*")).read_text()


def test_tensorflow_is_refused_only_where_it_trains_and_nested_functions_are_unchanged(tmp_path):
    code = """
        weights = tf.Variable(1.0)
        inner = tf.function(lambda stock: stock * weights)
        outer = tf.function(lambda x: inner(stock=x) + 1)
        assert [float(outer(2.0)), float(inner(stock=2.0))] == [3, 2]
        outcome(list, one.map(lambda x, y: inner(x)))
        outcome(tf.function(lambda: weights.assign_sub(inner(1.0))))
        assert float(weights) == 1
    """
    result = run(tmp_path, "keras", "tensorflow", code, "require_device='TPU'")
    assert (result.returncode, result.outcomes[0]) == (0, "returned"), result.stderr[-3000:]
    assert "TensorFlow has no TPU" in result.outcomes[1]
