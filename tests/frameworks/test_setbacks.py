"""A caught stall of the implicit watchdog, or the death of the training thread, until training goes on."""

import pytest

from robust_tpu import Watchdog
from robust_tpu.base import heartbeat
from robust_tpu.base.messages import ErrorKind
from robust_tpu.watch.implicit import KERAS, PROFILER, SAVER

from . import scripts
from .virtual import FOREVER, stall_of


def train(script, source, stalls_at=None, steps=range(20)):
    for step in steps:
        if source is not None:
            script.beat(step, source)
        script.work(FOREVER if step == stalls_at else 0.05)
        script.call()


def evaluate(script):
    for _ in range(20):
        script.call()
        script.work(0.05)


@pytest.mark.parametrize("source", [None, SAVER, PROFILER, KERAS])
@pytest.mark.parametrize("stalls_at", [0, 10])
def test_a_caught_stall_stands_through_the_clean_up_and_until_training_goes_on(script, source, stalls_at):
    script.call()
    assert stall_of(train, script, source, stalls_at)
    script.beat(11, SAVER)
    script.call()
    evaluate(script)
    setback = heartbeat.current().setback
    assert (setback.kind, setback.exit_code, setback.cause) == (ErrorKind.TRANSIENT, 75, "unknown")
    train(script, source)
    assert heartbeat.current().setback is None
    assert stall_of(train, script, source, 15)[0] == "step"


@pytest.mark.parametrize("source", [None, PROFILER])
def test_one_more_step_of_the_loop_that_stalled_is_enough(script, source):
    assert stall_of(train, script, source, 18)
    train(script, source, steps=[19])
    assert heartbeat.current().setback is None


def test_a_stall_of_the_scripts_own_watchdog_is_no_setback(script):
    with Watchdog(1, 1, grace=None):
        assert stall_of(script.work, FOREVER)
    assert heartbeat.current().setback is None


# `on_thread` runs a kind of work on a new thread, which `then` lives or dies, and prints the setback that stands.
THREADS = """
    from robust_tpu.watch.implicit import watchdog
    from robust_tpu.base import heartbeat
    def die():
        1 / 0
    def live():
        pass
    def on_thread(function, then=die):
        thread = threading.Thread(target=lambda: function(then), name=function.__name__)
        thread.start()
        thread.join()
        setback = heartbeat.current().setback
        print(json.dumps(setback.error if setback else "none"))
    def log(then):
        then()
    def compute(then):
        for number in range(5):
            watchdog.called()
            if number == 4:
                then()
    def prefetch(then):
        watchdog.called()
        has_fetched.set()
        has_trained.wait()
        compute(then)
    def read(then):
        for _ in range(5):
            watchdog.took_batch()
        then()
    def learn(then):
        for _ in range(5):
            beat(next(steps))
        then()
    def own(then):
        with robust_tpu.Watchdog() as mine:
            mine.beat(next(steps))
            then()
    steps = itertools.count()
    has_fetched = threading.Event()
    has_trained = threading.Event()
"""
DIED = "ZeroDivisionError: division by zero, in thread {!r}".format


def test_the_death_of_the_training_thread_stands_until_another_trains(tmp_path):
    code = """
    threading.excepthook = lambda _: None
    on_thread(log)
    on_thread(read)
    on_thread(compute)
    on_thread(compute, live)
    on_thread(learn)
    compute(live)
    on_thread(log, live)
    on_thread(learn, sys.exit)
    on_thread(own)
    on_thread(own, live)
    """
    result = scripts.run(tmp_path, THREADS + code)
    expected = ["none", "none", DIED("compute"), "none", DIED("learn"), DIED("learn"), "none", DIED("own"), "none"]
    assert result.outcomes == expected, result.stderr


def test_a_prefetch_thread_may_die_and_its_traceback_is_unchanged(tmp_path):
    code = """
    helper = threading.Thread(target=on_thread, args=[prefetch])
    helper.start()
    has_fetched.wait()
    compute(has_trained.set)
    helper.join()
    """
    watched = scripts.run(tmp_path, THREADS + code)
    stock = scripts.run(tmp_path, "\n" + THREADS + code, options=None)  # The blank line replaces `guard_all`.
    assert (watched.outcomes, watched.stderr) == (["none"], stock.stderr)
    assert "ZeroDivisionError" in stock.stderr


@pytest.mark.stacks("estimator")
def test_of_an_estimators_stalls_only_those_of_the_automatic_guard_are_setbacks(tmp_path):
    code = """
        import tensorflow.compat.v1 as tf
        from robust_tpu.base import heartbeat
        class Hang(tf.train.SessionRunHook):
            runs = 0
            def after_run(self, *_):
                self.runs += 1
                time.sleep(3600 * (self.runs == 3))
        def model_fn(features, mode):
            return tf.estimator.EstimatorSpec(mode, loss=features, train_op=tf.train.get_global_step().assign_add(1))
        def attempt(method, **options):
            outcome(method, lambda: tf.constant(1.0), steps=5, **options)
            print(json.dumps(str(heartbeat.current().setback is not None)))
        estimator = tf.estimator.Estimator(model_fn, "model")
        attempt(estimator.train, hooks=[Hang(), robust_tpu.StallHook(1.5)])
        attempt(estimator.train, hooks=[Hang()])
        deadlines(100, 100)
        attempt(estimator.evaluate)
        attempt(estimator.train)
        os._exit(0)
    """
    result = scripts.run(tmp_path, code, PYTHONUNBUFFERED="1")
    assert result.outcomes[::2] == ["hook in step"] * 2 + ["returned"] * 2, result.stderr[-3000:]
    assert result.outcomes[1::2] == ["False", "True", "True", "False"]
