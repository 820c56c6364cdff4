"""Which value `stop_on_nan` watches, and how a run ends once that is NaN."""

import textwrap

import pytest

from . import scripts

pytestmark = pytest.mark.stacks("current", "estimator")
# `case` runs a step as a new script would, and prints whether it was stopped and what was watched.
CASES = """
from robust_tpu.watch.implicit import watchdog
from robust_tpu.watch import requested
from robust_tpu.base import heartbeat
import collections, dataclasses, functools, gc
nan = float("nan")
def case(name, train):
    heartbeat.report_lifecycle(loss=None)
    requested._announced_losses.clear()
    try:
        train()
        watchdog.losses.finish()
        ending = "goes on"
    except robust_tpu.RobustTPUError:
        ending = "stops"
    watchdog.losses = type(watchdog.losses)()
    print(json.dumps(f"{name}: {ending}, {heartbeat.current().lifecycle.loss}"))
"""


def outcomes(folder, code, **env):
    result = scripts.run(folder, CASES + textwrap.dedent(code), "stop_on_nan=True", **env)
    assert (result.returncode, "cannot instrument" in result.stderr) == (0, False), result.stderr[-3000:]
    assert "AutoGraph" not in result.stderr
    return result.outcomes


def test_the_loss_is_found_in_the_results_of_jax(tmp_path):
    code = """
        import jax, jax.numpy as jnp
        Pair = collections.namedtuple("Pair", "norm loss")
        @functools.partial(jax.tree_util.register_dataclass, data_fields=["norm", "loss"], meta_fields=[])
        @dataclasses.dataclass
        class Metrics:
            norm: float
            loss: float
        @jax.tree_util.register_pytree_node_class
        class Node:
            def __init__(self, loss): self.dtype, self.itself, self.loss = jnp.float32, self, loss
            def tree_flatten(self): return [self.loss], None
            @classmethod
            def tree_unflatten(cls, _, children): return cls(*children)
        weights = np.ones([2, 3], "f")
        def run(function):
            for value in (1.0, 1.0, 1.0, nan):
                function(weights, np.full([2], value, "f"))
        def ahead(compile):
            return lambda step: compile(step).lower(weights, np.ones([2], "f")).compile()
        def step_of(results, name="train_step"):
            def step(w, x):
                return results(w, x.sum(), w.sum())
            step.__name__ = name
            return step
        def check(name, results, compile=jax.jit, function="train_step"):
            case(name, lambda: run(compile(step_of(results, function))))
            jax.clear_caches(), gc.collect()
        def plain(w, bad, good): return w, {"loss": bad, "norm": good}
        def calls_back(w, bad, good): return jax.debug.callback(lambda: None), w, bad
        check("deep", lambda w, bad, good: ([w] * 99, {"scalar": {"learning/aux_loss": good, "learning/loss": bad}}))
        check("namedtuple", lambda w, bad, good: (w, Pair(good, bad)))
        check("dataclass", lambda w, bad, good: (w, Metrics(good, bad)))
        check("node", lambda w, bad, good: (w, {"metrics": Node(bad)}))
        check("sum and count", lambda w, bad, good: (w, {"loss": (bad, good)}))
        check("scan", lambda w, bad, good: (w, {"loss": jnp.stack([good, bad, good])}))
        check("nnx", lambda w, bad, good: ((bad, {"kl_loss": good}, good), {"params": w}))
        check("callback", calls_back)
        check("partial", plain, lambda step: jax.jit(functools.partial(step)))
        check("any name", lambda w, bad, good: (w, bad), function="fit")
        check("ahead", plain, ahead(jax.jit))
        check("pmap", lambda w, bad, good: (w, bad, good), jax.pmap)
        check("pmap ahead", plain, ahead(jax.pmap))
        check("other metric", lambda w, bad, good: (w, Pair(bad, good)))
        check("only a norm", lambda w, bad, good: (w, {"grad_norm": bad}))
        check("evaluation", plain, function="eval_step")
        check("evaluation ahead", plain, ahead(jax.jit), "eval_step")
        check("evaluation under pmap", plain, jax.pmap, "eval_step")
        check("no update", lambda w, bad, good: {"loss": bad}, function="score")
        def update(w, x):
            other, loss = x.sum(), w.sum()
            return w + 1, other, loss
        case("variables", lambda: run(jax.jit(update)))
        scorer = jax.jit(step_of(lambda w, bad, good: {"loss": bad}, "step"))
        case("beside training", lambda: (run(jax.jit(update)), run(scorer)))
    """
    found = outcomes(tmp_path, code, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert dict(outcome.split(": ") for outcome in found) == {
        "deep": "stops, result[1]['scalar']['learning/loss'] of train_step",
        "namedtuple": "stops, result[1].loss of train_step",
        "dataclass": "stops, result[1].loss of train_step",
        "node": "stops, result[1]['metrics'].loss of train_step",
        "sum and count": "stops, result[1]['loss'][0] of train_step",
        "scan": "stops, result[1]['loss'] of train_step",
        "nnx": "stops, result[0][0] of train_step",
        "callback": "stops, result[2] of train_step",
        "partial": "stops, result[1]['loss'] of train_step",
        "any name": "stops, result[1] of fit",
        "ahead": "stops, result[1]['loss'] of train_step",
        "pmap": "stops, result[1] of train_step",
        "pmap ahead": "stops, result[1]['loss'] of a function under pmap",
        "other metric": "goes on, result[1].loss of train_step",
        "only a norm": "goes on, None",
        "evaluation": "goes on, None",
        "evaluation ahead": "goes on, None",
        "evaluation under pmap": "goes on, None",
        "no update": "goes on, None",
        "variables": "goes on, result[2] of update",
        "beside training": "goes on, result[2] of update",
    }


def test_the_loss_is_found_in_the_results_and_metrics_of_tensorflow(tmp_path):
    code = """
        import tensorflow as tf, keras, tf_keras
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
        )
        weight = tf.Variable(1.0)
        def descend(x):
            with tf.GradientTape() as tape:
                loss = weight * x
            tape.gradient(loss, weight)
            return loss
        def run(function, read=lambda: None):
            for value in (1.0, nan):
                function(tf.constant(value))
                read()
        def through_metric(metric, compute):
            def loop(x):
                metric.update_state(compute(x))
                metric.result()
            run(tf.function(loop), metric.result)
        metrics = {"training_loss": descend, "loss": descend, "val_loss": abs, "total_loss": abs}
        for library in (keras, tf_keras):
            for name, compute in metrics.items():
                case(name, lambda: through_metric(library.metrics.Mean(name=name), compute))
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        case("evaluate", lambda: model.evaluate(np.ones([2, 1]), np.full([2, 1], nan), verbose=0))
        def fit(x):
            return {"metrics": {"norm": weight * 1, "loss": descend(x)}}
        case("any name", lambda: run(tf.function(fit)))
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        def train_step(x):
            return strategy.run(descend, [x])
        case("replicas", lambda: run(tf.function(train_step)))
    """
    found = outcomes(tmp_path, code, KERAS_BACKEND="tensorflow")
    metrics = [
        "training_loss: stops, the Keras metric 'training_loss'",
        "loss: stops, the Keras metric 'loss'",
        "val_loss: goes on, None",
        "total_loss: goes on, None",
    ]
    results = ["any name: stops, result['metrics']['loss'] of fit", "replicas: stops, result of train_step"]
    assert found == [*metrics, *metrics, "evaluate: goes on, None", *results]


@pytest.mark.stacks("current")
@pytest.mark.parametrize("ending", ["sys.exit(1)", "raise FloatingPointError('diverged')"])
def test_a_script_that_sees_the_nan_itself_is_not_restarted(job, ending):
    script = f"""
        import numpy as np
        for step, loss in enumerate([1, 1, np.nan]):
            robust_tpu.beat(step, loss=np.float32(loss))
        {ending}
    """
    result = job.run(job.python(script), "--stop-on-nan")
    assert (result.returncode, job.logged("outcome")) == (65, ["bad data"]), result.stderr
    assert "the loss is NaN at step 2" in job.logged("cause")[0]
    assert result.stderr.count("watches the loss given to robust_tpu.beat") == 1


@pytest.mark.stacks("current")
@pytest.mark.parametrize(("trials", "exit_code"), [("nan, 1", 0), ("1, nan", 65)])
def test_a_search_that_catches_the_error_succeeds_only_if_a_healthy_trial_follows(tmp_path, trials, exit_code):
    code = f"""
        from numpy import nan
        def trial(loss):
            for step in range(1, 16):
                beat(step, loss=np.float32(loss))
                time.sleep(0.06)
        for loss in ({trials}):
            outcome(trial, loss)
    """
    result = scripts.run(tmp_path, code, "stop_on_nan=True")
    assert (result.returncode, result.outcomes.count("returned")) == (exit_code, 1), result.stderr
    assert "the loss is NaN" in result.stderr
    assert result.stderr.count("stop_on_nan watches the loss given to robust_tpu.beat") == 1
