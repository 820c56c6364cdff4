"""What StallHook adds to each `session.run`, against the same session with a hook that does nothing.

Run it with `python -m benchmarks.hook`. The target is under 100 µs.
"""

import statistics
import sys
import tempfile
import time

import tensorflow.compat.v1 as tf

import robust_tpu
from tests.watch import jobs

ROUNDS, WARM_UP, RUNS = 9, 300, 5000
TARGET_MICROSECONDS = 100


class Stopwatch(tf.train.SessionRunHook):
    """Times whole turns of the training loop."""

    def __init__(self):
        self.times = []

    def after_run(self, run_context, run_values):
        self.times.append(time.perf_counter())

    @property
    def microseconds_a_run(self):
        return (self.times[-1] - self.times[WARM_UP]) / (len(self.times) - 1 - WARM_UP) * 1e6


def in_session(watched, hooks):
    watcher = robust_tpu.StallHook() if watched else tf.train.SessionRunHook()
    jobs.train_in_session(jobs.ones, [watcher, *hooks], steps=WARM_UP + RUNS)


def on_estimator(hooks, protect=lambda estimator: estimator):
    with tempfile.TemporaryDirectory() as folder:
        estimator = jobs.make_estimator("Estimator", folder, save_summary_steps=0, log_step_count_steps=None)
        protect(estimator).train(lambda: jobs.ones(), hooks, max_steps=WARM_UP + RUNS)


def in_estimator(watched, hooks):
    on_estimator([robust_tpu.StallHook() if watched else tf.train.SessionRunHook(), *hooks])


def under_guard(watched, hooks):
    if watched:
        on_estimator(hooks, protect=robust_tpu.guard)
    else:
        in_estimator(False, hooks)


def measure(train, watched):
    stopwatch = Stopwatch()
    train(watched, [stopwatch])
    return stopwatch.microseconds_a_run


def compare(name, train):
    rounds = [(measure(train, False), measure(train, True)) for _ in range(ROUNDS)]
    stock, watched = (statistics.median(times) for times in zip(*rounds))
    added = statistics.median(after - before for before, after in rounds)
    print(f"{name}: {stock:.0f} µs a run without, {watched:.0f} µs with ({watched / stock:.2f}x), {added:.0f} µs added")
    return added < TARGET_MICROSECONDS


if __name__ == "__main__":
    tf.logging.set_verbosity(tf.logging.ERROR)
    results = [compare("StallHook on a MonitoredTrainingSession", in_session)]
    if hasattr(tf, "estimator"):
        results += [compare("StallHook on an Estimator", in_estimator), compare("guard on an Estimator", under_guard)]
    sys.exit(0 if all(results) else f"Over the target of {TARGET_MICROSECONDS} µs")
