"""The dry run of a dataset, or of a function that makes one, as tf.distribute would take it on each host."""

from __future__ import annotations

import dataclasses
import inspect
import math
import sys
from typing import Any, Callable, Iterator, NamedTuple

from ...base import arguments
from ...base.extras import tensorflow
from ...base.progress import Reporter
from ...errors import Problem
from ..problems import error, has_error, warning
from . import batch_rules, sharding
from .dry_run import PROBE_BATCHES, PROBE_SECONDS, DryRun
from .graphs import ShuffleSeeds
from .iterable_pipeline import IterablePipeline, is_iterable_of_batches
from .pipeline import Length, Pipeline, Shapes, is_tf_dataset
from .tf_pipelines import EagerPipeline, GraphPipeline

_CONTEXT_PARAMETER_NAMES = ("input_context", "context", "ctx")
_MAX_HOSTS_WITH_COMPARED_ROWS = 4  # The rows of an iterable are compared on these first hosts only.


class Cluster(NamedTuple):
    hosts: int
    replicas: int  # On all hosts together.


class DatasetDryRun(DryRun):
    """A function of an InputContext gives one replica's batches, for each host. Any other input gives global ones."""

    def __init__(self, source: Any, batch_size: int, cluster: Cluster, mode: str, timeout: float) -> None:
        super().__init__(source, batch_size, mode, timeout)
        self._cluster = cluster
        self._context_parameter = _find_context_parameter(source)
        self._is_per_host = self._context_parameter is not None
        self._pipeline_count = 1
        self._batches_per_step = 1  # That one pipeline gives.
        if self._is_per_host:
            self._pipeline_count = cluster.hosts
            self._batches_per_step = cluster.replicas // cluster.hosts

        self._lengths: list[Length] = []  # In steps, for each host that has been checked to the end.
        self._pipeline_of_host_0: Any = None
        self._has_read_host_index = False  # The function has asked its context which host it is on.
        self._has_found_shared_rows = False
        self._problems_across_hosts: list[Problem] = []

    def check_hosts(self, steps: int | None, progress: str) -> list[Problem]:
        problems: list[Problem] = []
        style = progress if self._pipeline_count > 1 else "none"
        with Reporter("input", style=style) as reporter:
            counter = reporter.meter.count("checking", "hosts", self._pipeline_count)
            for host in counter.each(range(self._pipeline_count)):
                found = self._check_host(self._new_pipeline(host), host, steps)
                problems += [_with_host_in_rule(problem, host) for problem in found]
                has_ended_early = len(self._lengths) <= host
                if has_ended_early:
                    break
        problems += self._problems_across_hosts
        return [_with_dataset_as_field(problem) for problem in problems]

    # One host.

    def _check_host(self, pipeline: Pipeline, host: int, steps: int | None) -> list[Problem]:
        return self._collect_and_close(pipeline, self._build_and_check(pipeline, host, steps))

    def _build_and_check(self, pipeline: Pipeline, host: int, steps: int | None) -> Iterator[Problem]:
        pipeline.build()
        returned = pipeline.element
        if pipeline.is_dataset:
            yield from self._check_built_pipeline(pipeline, host, steps)
        elif _is_dataset_or_iterable(returned):  # Only what a function returns shows which kind of pipeline it needs.
            yield from self._check_host(self._pipeline_for(returned, lambda: returned, host), host, steps)
        else:
            yield batch_rules.not_a_dataset(pipeline)

    def _check_built_pipeline(self, pipeline: Pipeline, host: int, steps: int | None) -> Iterator[Problem]:
        """What all hosts have in common, such as shapes and dtypes, is checked on host 0 only."""
        if host == 0:
            yield from batch_rules.check_dataset_types(pipeline)
        if pipeline.has_no_dense_array():
            return
        if host == 0:
            yield from self._check_python_calls(pipeline, self._cluster.hosts)

        first = pipeline.pull()
        if first is None:
            yield from self._explain_no_data(pipeline)
            return
        second = pipeline.pull()
        if host == 0:
            self._pipeline_of_host_0 = pipeline
            problems = list(self._check_first_batches(pipeline, first, second or first))
            yield from problems
            if has_error(problem for problem in problems if problem.code == "wrong-batch-size"):
                return  # The input's length would mean nothing.

        self._lengths.append(self._measure_steps(pipeline, steps))
        if host == 0 and isinstance(pipeline, IterablePipeline):
            pipeline.pull_up_to(min(steps or PROBE_BATCHES, PROBE_BATCHES), PROBE_SECONDS)
            yield from batch_rules.check_later_shapes(pipeline)
        yield from self._check_sharding(pipeline, host)
        if len(self._lengths) == self._pipeline_count:
            self._problems_across_hosts = list(self._check_lengths(pipeline, steps))

    def _check_first_batches(self, pipeline: Pipeline, first: Shapes, second: Shapes) -> Iterator[Problem]:
        rows_per_host = self._batch_size // self._cluster.hosts
        if isinstance(pipeline, IterablePipeline):
            yield from batch_rules.check_dataset_types(pipeline)  # An iterable had no specs before its first batch.
            if any(shape[:1] == [rows_per_host] for shape in first.values()):
                self._batches_per_step = 1  # JAX takes all of a host's rows at once, and not those of each replica.
        yield from batch_rules.check_dataset_shapes(pipeline, first, second)
        if self._is_per_host:
            allowed_rows = [rows_per_host // self._batches_per_step]
            fix = "Batch by context.get_per_replica_batch_size(global_batch_size)."
        else:
            allowed_rows = [self._batch_size, rows_per_host]
            fix = "Batch by global_batch_size, or correct that."
        yield from batch_rules.check_first_batch_size(pipeline, first, allowed_rows, fix)

    def _measure_steps(self, pipeline: Pipeline, steps: int | None) -> Length:
        """The pipeline's length in steps. The hosts share the time for counting."""
        seconds = self._timeout / self._pipeline_count
        if steps:
            length = pipeline.measure_length(steps * self._batches_per_step, seconds)
        elif self._pipeline_count > 1 and pipeline.must_end():
            length = pipeline.measure_length(math.inf, seconds)
        else:
            length = pipeline.measure_length(PROBE_BATCHES, PROBE_SECONDS / self._pipeline_count)
        if length.batches == math.inf:
            return length
        return Length(length.batches // self._batches_per_step, length.is_exact)

    # Comparing the hosts.

    def _check_sharding(self, pipeline: Pipeline, host: int) -> Iterator[Problem]:
        name = self._source_name
        host_0 = self._pipeline_of_host_0
        if isinstance(pipeline, IterablePipeline) and self._has_read_host_index:
            yield from self._check_for_shared_rows(pipeline, host)
        elif host == 0 and self._cluster.hosts > 1:
            yield from sharding.check_shuffle_has_seed(name, pipeline)
        elif host == 1 and self._has_read_host_index:
            yield from sharding.check_seeds_are_equal(name, host_0, pipeline, self._rebuild_seeds_of_host_0)
        elif host == 1:
            yield from sharding.check_for_duplicate_input(name, host_0, pipeline)

    def _compares_rows_of(self, host: int) -> bool:
        """One finding of shared rows is enough."""
        return self._pipeline_count > 1 and host < _MAX_HOSTS_WITH_COMPARED_ROWS and not self._has_found_shared_rows

    def _check_for_shared_rows(self, pipeline: IterablePipeline, host: int) -> list[Problem]:
        if not self._compares_rows_of(host):
            return []
        pipeline.pull_up_to(PROBE_BATCHES, PROBE_SECONDS)
        if host == 0:
            return []
        problems = list(sharding.check_for_shared_rows(self._source_name, self._pipeline_of_host_0, pipeline))
        self._has_found_shared_rows = bool(problems)
        return problems

    def _rebuild_seeds_of_host_0(self) -> list[ShuffleSeeds]:
        with self._new_pipeline(host=0) as pipeline:
            pipeline.build()
            return pipeline.seeds_before_shard()

    def _check_lengths(self, pipeline: Pipeline, steps: int | None) -> Iterator[Problem]:
        """Check the lengths of all hosts, while the last host's `pipeline` is still open."""
        shortest = min(self._lengths, key=lambda length: (length.batches, not length.is_exact))
        yield from self._check_length(pipeline, shortest, steps)
        lasts_long_enough = shortest.batches >= (steps or math.inf)
        if self._cluster.hosts == 1 or lasts_long_enough:
            return
        longest = max(self._lengths)
        exact_lengths = [length for length in self._lengths if length.is_exact]
        first_to_end = min(exact_lengths, default=longest)
        if first_to_end.batches < longest.batches:
            yield self._unequal_hosts(first_to_end, longest)
        elif not self._is_per_host and (shortest.is_exact or pipeline.must_end()):
            rule = "how it is divided among the hosts is not known, so their lengths were not compared"
            yield warning("not-checked", "dataset", self._source_name, rule, "Pass a function of an InputContext.")
        elif len(exact_lengths) < len(self._lengths) and pipeline.must_end():
            rule = "the hosts' inputs were not read to their ends, so their lengths were not compared"
            yield warning("not-checked", "timeout", self._timeout, rule, "Raise timeout, or pass steps.")

    def _unequal_hosts(self, shorter: Length, longer: Length) -> Problem:
        if longer.batches == math.inf:
            longer_in_words = "endless"
        elif longer.is_exact:
            longer_in_words = str(longer.batches)
        else:
            longer_in_words = f"at least {longer.batches}"
        rule = (
            f"host {self._lengths.index(shorter)} has {shorter.batches} step(s) and host "
            f"{self._lengths.index(longer)} has {longer_in_words}, so one would wait for the other"
        )
        fix = "Use repeat() with a number of steps, cut all hosts to one length, or use ShardedRecordDataset."
        return error("unequal-hosts", "dataset", self._source_name, rule, fix)

    # Making a host's pipeline.

    def _new_pipeline(self, host: int) -> Pipeline:
        return self._pipeline_for(self._source, lambda: self._make_input(host), host)

    def _pipeline_for(self, source: Any, make_input: Callable[[], Any], host: int) -> Pipeline:
        """The kind of pipeline that suits `source`. For a function, that is only a guess."""
        if is_iterable_of_batches(source) or not sys.modules.get("tensorflow"):
            return IterablePipeline(make_input, self._timeout, hashes_rows=self._compares_rows_of(host))
        tf = tensorflow()
        if tf.executing_eagerly():
            return EagerPipeline(make_input, self._timeout)
        if is_tf_dataset(source):
            return GraphPipeline(make_input, self._timeout, tf.compat.v1.get_default_graph())
        return GraphPipeline(make_input, self._timeout)

    def _make_input(self, host: int) -> Any:
        if _is_dataset_or_iterable(self._source):
            return self._source
        parameter = self._context_parameter
        if parameter is None:
            return self._source()
        context = self._make_context(host)
        if parameter.kind == parameter.KEYWORD_ONLY:
            return self._source(**{parameter.name: context})
        return self._source(context)

    def _make_context(self, host: int) -> Any:
        """An InputContext that notes whether the function asks which host it is on."""
        dry_run = self
        base: Any = tensorflow().distribute.InputContext if sys.modules.get("tensorflow") else _PlainInputContext

        class InputContext(base):
            @property
            def input_pipeline_id(self) -> int:
                dry_run._has_read_host_index = True
                return host

        return InputContext(self._cluster.hosts, host, self._cluster.replicas)


class _PlainInputContext:
    """Takes the place of tf.distribute.InputContext in a program without TensorFlow."""

    def __init__(self, hosts: int, _host: int, replicas: int) -> None:
        self.num_input_pipelines = hosts
        self.num_replicas_in_sync = replicas

    def get_per_replica_batch_size(self, global_batch_size: int) -> int:
        return global_batch_size // self.num_replicas_in_sync


def _is_dataset_or_iterable(source: Any) -> bool:
    return is_tf_dataset(source) or is_iterable_of_batches(source)


def _find_context_parameter(source: Any) -> inspect.Parameter | None:
    """The parameter through which a function takes an InputContext, if it does. Any other source is refused."""
    if _is_dataset_or_iterable(source):
        return None
    fix = (
        "Pass an iterable of batches, or a function of nothing or of an InputContext. An input_fn needs check_input_fn."
    )
    if not callable(source):
        arguments.refuse("dataset", type(source).__name__, "neither a dataset nor a function", fix)
    signature = inspect.signature(source)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    required_names = [parameter.name for parameter in required]
    if len(required) > 1 or required_names == ["params"]:
        arguments.refuse("dataset", f"({', '.join(required_names)})", "takes other arguments", fix)
    if required:
        return required[0]
    for parameter in parameters:
        if parameter.name in _CONTEXT_PARAMETER_NAMES:  # Other optional parameters may come before it.
            return parameter.replace(kind=parameter.KEYWORD_ONLY)
    return None


def _with_host_in_rule(problem: Problem, host: int) -> Problem:
    if host == 0:
        return problem
    return dataclasses.replace(problem, rule=f"on host {host}, {problem.rule}")


def _with_dataset_as_field(problem: Problem) -> Problem:
    """The checks that are shared with check_input_fn call the input "input_fn"."""
    if problem.field != "input_fn":
        return problem
    return dataclasses.replace(problem, field="dataset")
