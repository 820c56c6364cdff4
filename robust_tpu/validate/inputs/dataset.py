"""A dataset, or a function that makes one, tried as tf.distribute would take it on each host."""

from __future__ import annotations

import dataclasses
import inspect
import math
from typing import Any, Iterator

import numpy as np

from ...base import arguments
from ...base.progress import Reporter
from ...errors import Problem
from ..problems import error, has_error, warning
from . import batch_rules, graphs
from .pipeline import EagerPipeline, GraphPipeline, Length, Pipeline, is_dataset
from .trial import PROBE_BATCHES, PROBE_SECONDS, Trial

_CONTEXT_NAMES = ("input_context", "context", "ctx")


class DatasetTrial(Trial):
    """A function of an InputContext gives one replica's batches, for each host. Any other input gives global ones."""

    def __init__(self, source: Any, batch_size: int, hosts: int, replicas: int, mode: str, timeout: float) -> None:
        super().__init__(source, batch_size, mode, timeout)
        self._hosts, self._replicas = hosts, replicas
        self._argument = _context_argument(source)
        self._pipelines = hosts if self._argument else 1
        self._pulls = replicas // hosts if self._argument else 1  # The batches that a host takes in a step.
        self._lengths: list[Length] = []
        self._first_batch: dict[str, Any] = {}
        self._knows_its_host = False
        self._overall: list[Problem] = []  # Those of no one host.

    def check_hosts(self, steps: int | None, progress: str) -> list[Problem]:
        problems: list[Problem] = []
        with Reporter("input", style=progress if self._pipelines > 1 else "none") as reporter:
            for host in reporter.meter.count("checking", "hosts", self._pipelines).each(range(self._pipelines)):
                pipeline = self._pipeline(host)
                found = self._run(pipeline, self._host_problems(pipeline, host, steps))
                problems += [
                    dataclasses.replace(one, rule=f"on host {host}, {one.rule}") if host else one for one in found
                ]
                if len(self._lengths) <= host:
                    break
        problems += self._overall
        return [dataclasses.replace(one, field="dataset") if one.field == "input_fn" else one for one in problems]

    def _host_problems(self, pipeline: Pipeline, host: int, steps: int | None) -> Iterator[Problem]:
        pipeline.build()
        if host == 0 or not pipeline.is_dataset:
            yield from batch_rules.dataset_structure(pipeline)
        if not (pipeline.is_dataset and pipeline.tensors):
            return
        if host == 0:
            yield from self._python_problems(pipeline, self._hosts)
        first = pipeline.pull()
        if first is None:
            yield from self._no_data(pipeline)
            return
        second = pipeline.pull()
        if host == 0:
            self._first_batch = pipeline.first
            yield from batch_rules.dataset_shapes(pipeline, first, second or first)
            misfits = list(batch_rules.rows(pipeline, first, *self._rows()))
            yield from misfits
            if has_error(misfits):
                return  # Its length would mean nothing.
        elif host == 1 and not self._knows_its_host and _are_equal(self._first_batch, pipeline.first):
            fix = "Shard it: dataset.shard(context.num_input_pipelines, context.input_pipeline_id)."
            yield warning("duplicate-input", "dataset", self._name(), "the first batch is the same as host 0's", fix)
        self._lengths.append(self._length(pipeline, steps))
        if len(self._lengths) == self._pipelines:
            self._overall = list(self._compare(pipeline, steps))

    def _rows(self) -> tuple[list[int], str]:
        """The sizes that a batch may have, and how to get the first."""
        if self._argument:
            fix = "Batch by context.get_per_replica_batch_size(global_batch_size)."
            return [self._batch_size // self._replicas], fix
        return [self._batch_size, self._batch_size // self._hosts], "Batch by global_batch_size, or correct that."

    def _length(self, pipeline: Pipeline, steps: int | None) -> Length:
        """The length in steps. The hosts share the time for counting."""
        seconds = self._timeout / self._pipelines
        if steps:
            length = pipeline.length(steps * self._pulls, seconds)
        elif self._pipelines > 1 and graphs.must_end(pipeline.definition()):
            length = pipeline.length(math.inf, seconds)
        else:
            length = pipeline.length(PROBE_BATCHES, PROBE_SECONDS / self._pipelines)
        return length if length.batches == math.inf else length._replace(batches=length.batches // self._pulls)

    def _compare(self, pipeline: Pipeline, steps: int | None) -> Iterator[Problem]:
        shortest, longest = min(self._lengths, key=lambda one: (one.batches, not one.is_exact)), max(self._lengths)
        yield from self._length_problems(pipeline, shortest, steps)
        if self._hosts == 1 or shortest.batches >= (steps or math.inf):
            return
        ended = min((length for length in self._lengths if length.is_exact), default=longest)
        if ended.batches < longest.batches:
            most = f"{'' if longest.is_exact else 'at least '}{longest.batches}".replace("inf", "endless")
            rule = (
                f"host {self._lengths.index(ended)} has {ended.batches} step(s) and host "
                f"{self._lengths.index(longest)} has {most}, so one would wait for the other"
            )
            fix = "Use repeat() with a number of steps, cut all hosts to one length, or use ShardedRecordDataset."
            yield error("unequal-hosts", "dataset", self._name(), rule, fix)
        elif not self._argument and (shortest.is_exact or graphs.must_end(pipeline.definition())):
            rule = "how it is divided among the hosts is not known, so their lengths were not compared"
            yield warning("not-checked", "dataset", self._name(), rule, "Pass a function of an InputContext.")
        elif not all(length.is_exact for length in self._lengths) and graphs.must_end(pipeline.definition()):
            rule = "the hosts' inputs were not read to their ends, so their lengths were not compared"
            yield warning("not-checked", "timeout", self._timeout, rule, "Raise timeout, or pass steps.")

    def _pipeline(self, host: int) -> Pipeline:
        def make_input() -> Any:
            if self._argument is None:
                return self._source if is_dataset(self._source) else self._source()
            if self._argument.kind == self._argument.KEYWORD_ONLY:
                return self._source(**{self._argument.name: self._context(host)})
            return self._source(self._context(host))

        if self._tf.executing_eagerly():
            return EagerPipeline(make_input, self._timeout)
        graph = self._tf.compat.v1.get_default_graph() if is_dataset(self._source) else None
        return GraphPipeline(make_input, self._timeout, graph)

    def _context(self, host: int) -> Any:
        def read_host(_context: Any) -> int:
            self._knows_its_host = True
            return host

        watched = type("InputContext", (self._tf.distribute.InputContext,), {"input_pipeline_id": property(read_host)})
        return watched(self._hosts, host, self._replicas)


def _context_argument(source: Any) -> inspect.Parameter | None:
    """The parameter through which a function takes an InputContext, if it does."""
    if is_dataset(source):
        return None
    fix = "Pass a tf.data.Dataset, or a function of nothing or of an InputContext. For an input_fn, use check_input_fn."
    if not callable(source):
        arguments.refuse("dataset", type(source).__name__, "neither a dataset nor a function", fix)
    parameters = [one for one in inspect.signature(source).parameters.values() if one.kind != one.VAR_KEYWORD]
    needed = [one for one in parameters if one.default is one.empty]
    if len(needed) > 1 or [one.name for one in needed] == ["params"]:
        arguments.refuse("dataset", f"({', '.join(one.name for one in needed)})", "takes other arguments", fix)
    named = (one.replace(kind=one.KEYWORD_ONLY) for one in parameters if one.name in _CONTEXT_NAMES)
    return needed[0] if needed else next(named, None)


def _are_equal(batch: dict[str, Any], other: dict[str, Any]) -> bool:
    return all(np.array_equal(values, other.get(name, ())) for name, values in batch.items())
