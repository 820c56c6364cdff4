"""A dataset, or a function that makes one, tried as tf.distribute would take it on each host."""

from __future__ import annotations

import dataclasses
import inspect
import math
import sys
from typing import Any, Callable, Iterator

from ...base import arguments
from ...base.progress import Reporter
from ...errors import Problem
from ..problems import error, has_error, warning
from . import batch_rules, graphs, sharding
from .batch_rules import Shapes
from .iterables import IterablePipeline, is_iterable
from .pipeline import EagerPipeline, GraphPipeline, Length, Pipeline, is_dataset
from .trial import PROBE_BATCHES, PROBE_SECONDS, Trial

_CONTEXT_NAMES = ("input_context", "context", "ctx")
_HOSTS_COMPARED = 4  # Of an iterable, whose rows are compared with the first host's.


class DatasetTrial(Trial):
    """A function of an InputContext gives one replica's batches, for each host. Any other input gives global ones."""

    def __init__(self, source: Any, batch_size: int, hosts: int, replicas: int, mode: str, timeout: float) -> None:
        super().__init__(source, batch_size, mode, timeout)
        self._hosts, self._replicas = hosts, replicas
        self._argument = _context_argument(source)
        self._pipelines = hosts if self._argument else 1
        self._pulls = replicas // hosts if self._argument else 1  # The batches that a host takes in a step.
        self._lengths: list[Length] = []
        self._first_host: Any = None  # Its pipeline, once that has been read.
        self._knows_its_host = self._has_shared_rows = False
        self._overall: list[Problem] = []  # Those of no one host.

    def check_hosts(self, steps: int | None, progress: str) -> list[Problem]:
        problems: list[Problem] = []
        with Reporter("input", style=progress if self._pipelines > 1 else "none") as reporter:
            for host in reporter.meter.count("checking", "hosts", self._pipelines).each(range(self._pipelines)):
                pipeline = self._pipeline(host)
                found = self._run(pipeline, self._build_and_check(pipeline, host, steps))
                problems += [
                    dataclasses.replace(one, rule=f"on host {host}, {one.rule}") if host else one for one in found
                ]
                if len(self._lengths) <= host:
                    break
        problems += self._overall
        return [dataclasses.replace(one, field="dataset") if one.field == "input_fn" else one for one in problems]

    def _build_and_check(self, pipeline: Pipeline, host: int, steps: int | None) -> Iterator[Problem]:
        """Only what a function returns shows which kind of pipeline it needs."""
        pipeline.build()
        made = pipeline.element
        if not pipeline.is_dataset and _is_data(made):
            fitting = self._pipeline_of(lambda: made, made)
            yield from self._run(fitting, self._build_and_check(fitting, host, steps))
        else:
            yield from self._host_problems(pipeline, host, steps)

    def _host_problems(self, pipeline: Pipeline, host: int, steps: int | None) -> Iterator[Problem]:
        if not pipeline.is_dataset or (host == 0 and pipeline.is_tensorflow):
            yield from batch_rules.dataset_structure(pipeline)
        if not pipeline.is_dataset or (pipeline.is_tensorflow and not pipeline.tensors):
            return
        if host == 0:
            yield from self._python_problems(pipeline, self._hosts)
        first = pipeline.pull()
        if first is None:
            yield from self._no_data(pipeline)
            return
        second = pipeline.pull()
        if host == 0:
            self._first_host = pipeline
            problems = list(self._batch_problems(pipeline, first, second or first))
            yield from problems
            if has_error(one for one in problems if one.code == "wrong-batch-size"):
                return  # Its length would mean nothing.
        self._lengths.append(self._length(pipeline, steps))
        if host == 0 and isinstance(pipeline, IterablePipeline):
            pipeline.read_on(min(steps or PROBE_BATCHES, PROBE_BATCHES), PROBE_SECONDS)
            yield from batch_rules.later_shapes(pipeline)
        yield from self._sharding_problems(pipeline, host)
        if len(self._lengths) == self._pipelines:
            self._overall = list(self._compare(pipeline, steps))

    def _batch_problems(self, pipeline: Pipeline, first: Shapes, second: Shapes) -> Iterator[Problem]:
        if not pipeline.is_tensorflow:  # Only its batches show its structure.
            yield from batch_rules.dataset_structure(pipeline)
            if any(shape[:1] == [self._batch_size // self._hosts] for shape in first.values()):
                self._pulls = 1  # JAX takes all of a host's rows at once, and not those of each replica.
        yield from batch_rules.dataset_shapes(pipeline, first, second)
        yield from batch_rules.rows(pipeline, first, *self._rows())

    def _sharding_problems(self, pipeline: Pipeline, host: int) -> Iterator[Problem]:
        name, first = self._name(), self._first_host
        if isinstance(pipeline, IterablePipeline) and self._knows_its_host:
            if self._hosts > 1 and host < _HOSTS_COMPARED and not self._has_shared_rows:
                pipeline.read_on(PROBE_BATCHES, PROBE_SECONDS)
                shared = list(sharding.shared_rows(name, first, pipeline)) if host else []
                self._has_shared_rows = bool(shared)
                yield from shared
        elif host == 0 and self._hosts > 1:
            yield from sharding.unseeded_shuffle(name, pipeline)
        elif host == 1 and self._knows_its_host:
            yield from sharding.unequal_seeds(name, first, pipeline, self._first_graph_again)
        elif host == 1:
            yield from sharding.unsharded(name, first, pipeline)

    def _first_graph_again(self) -> Any:
        with self._pipeline(0) as pipeline:
            pipeline.build()
            return pipeline.definition()

    def _rows(self) -> tuple[list[int], str]:
        """The sizes that a batch may have, and how to get the first."""
        if self._argument:
            fix = "Batch by context.get_per_replica_batch_size(global_batch_size)."
            return [self._batch_size // self._hosts // self._pulls], fix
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
                return self._source if _is_data(self._source) else self._source()
            if self._argument.kind == self._argument.KEYWORD_ONLY:
                return self._source(**{self._argument.name: self._context(host)})
            return self._source(self._context(host))

        return self._pipeline_of(make_input, self._source)

    def _pipeline_of(self, make_input: Callable[[], Any], source: Any) -> Pipeline:
        if is_iterable(source) or not sys.modules.get("tensorflow"):
            return IterablePipeline(make_input, self._timeout)
        if self._tf.executing_eagerly():
            return EagerPipeline(make_input, self._timeout)
        graph = self._tf.compat.v1.get_default_graph() if is_dataset(source) else None
        return GraphPipeline(make_input, self._timeout, graph)

    def _context(self, host: int) -> Any:
        def read_host(_context: Any) -> int:
            self._knows_its_host = True
            return host

        base = self._tf.distribute.InputContext if sys.modules.get("tensorflow") else _InputContext
        watched = type("InputContext", (base,), {"input_pipeline_id": property(read_host)})
        return watched(self._hosts, host, self._replicas)


class _InputContext:
    """Takes the place of tf.distribute's in a program without TensorFlow."""

    def __init__(self, hosts: int, _host: int, replicas: int) -> None:
        self.num_input_pipelines, self.num_replicas_in_sync = hosts, replicas

    def get_per_replica_batch_size(self, global_batch_size: int) -> int:
        return global_batch_size // self.num_replicas_in_sync


def _is_data(source: Any) -> bool:
    return is_dataset(source) or is_iterable(source)


def _context_argument(source: Any) -> inspect.Parameter | None:
    """The parameter through which a function takes an InputContext, if it does."""
    if _is_data(source):
        return None
    fix = (
        "Pass an iterable of batches, or a function of nothing or of an InputContext. An input_fn needs check_input_fn."
    )
    if not callable(source):
        arguments.refuse("dataset", type(source).__name__, "neither a dataset nor a function", fix)
    parameters = [one for one in inspect.signature(source).parameters.values() if one.kind != one.VAR_KEYWORD]
    needed = [one for one in parameters if one.default is one.empty]
    if len(needed) > 1 or [one.name for one in needed] == ["params"]:
        arguments.refuse("dataset", f"({', '.join(one.name for one in needed)})", "takes other arguments", fix)
    named = (one.replace(kind=one.KEYWORD_ONLY) for one in parameters if one.name in _CONTEXT_NAMES)
    return needed[0] if needed else next(named, None)
