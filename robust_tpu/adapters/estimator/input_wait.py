"""Measuring how long runs wait for input, by tracing a few of them.

A trace changes nothing in the graph. Fetching a timestamp that depends on the iterator would use up a batch in runs
that do not need one.
"""

from __future__ import annotations

import collections
import time
from typing import Any, Callable

from ...watch.pace import Pace
from .tf_internals import tf

RUNS_IN_A_SAMPLE = 10  # In a row, so that input which comes in bursts is seen.
REST = 500  # After a sample, rest this many times as long as it took to read.


class InputSampler:
    def __init__(self, input_ops: set[str], pace: Pace, is_remote: bool) -> None:
        # Over gRPC, a software trace comes back empty.
        self._level = tf.RunOptions.FULL_TRACE if is_remote else tf.RunOptions.SOFTWARE_TRACE
        self._input_ops = input_ops
        self._pace = pace
        self._traced = 0
        self._cost = 0.0
        self._rest_until = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._rest_until

    def run(self, run: Callable[..., Any], fetches: Any, feed_dict: Any, options: Any, run_metadata: Any) -> Any:
        """`run(...)`, traced unless the caller wants options of its own."""
        began = time.monotonic()
        if not self._input_ops or (options is not None and options.ByteSize()):
            return run(fetches, feed_dict, options, run_metadata)
        trace = tf.RunMetadata()
        result = run(fetches, feed_dict, tf.RunOptions(trace_level=self._level), trace)
        ended = time.monotonic()
        nodes = (node for device in trace.step_stats.dev_stats for node in device.node_stats)
        waits: dict[str, float] = collections.defaultdict(float)  # An op in a loop runs many times.
        for node in nodes:
            if node.node_name in self._input_ops or "IteratorGetNext" in node.node_name:
                waits[node.node_name] += node.op_end_rel_micros / 1e6
        self._pace.add_input_wait(max(waits.values(), default=0.0), out_of=ended - began)
        self._plan_next(time.monotonic() - ended)
        return result

    def _plan_next(self, cost: float) -> None:
        self._traced += 1
        self._cost += cost
        if self._traced == RUNS_IN_A_SAMPLE:
            self._rest_until = time.monotonic() + REST * self._cost
            self._traced, self._cost = 0, 0.0
