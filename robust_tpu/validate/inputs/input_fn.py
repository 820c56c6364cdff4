"""An input_fn tried as TPUEstimator would call it on one host."""

from __future__ import annotations

import contextlib
import copy
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Mapping

from ...base.extras import tensorflow
from ...errors import Problem
from .. import tf_internals
from ..problems import error, warning
from ..settings import UNKNOWN
from . import batch_rules
from .batch_rules import Shapes
from .pipeline import GraphPipeline, Pipeline
from .trial import PROBE_BATCHES, PROBE_SECONDS, Trial


@dataclass(frozen=True)
class OneHostContext:
    """Stands in for the TPUContext that TPUEstimator puts in params["context"]."""

    num_hosts: int = 1
    num_replicas: int = 1
    num_of_replicas_per_host: int = 1
    current_host: int = 0
    device_assignment: Any = None

    def current_input_fn_deployment(self) -> tuple[str, int, int, int]:
        return "/device:CPU:0", 0, 1, 1

    def device_for_replica(self, replica_id: int) -> tuple[str, int]:
        return "/device:CPU:0", 0

    def tpu_host_placement_function(self, host_id: int) -> str:
        return "/device:CPU:0"


class InputFnTrial(Trial):
    def __init__(self, input_fn: Callable[..., Any], batch_size: int, params: Any, mode: str, timeout: float) -> None:
        tensorflow()  # So that a missing one is named.
        super().__init__(input_fn, batch_size, mode, timeout)
        self._names, self._params = tf_internals.argument_names(input_fn), params

    def check_pipeline(self, input_mode: int | None, steps: int | None) -> list[Problem]:
        pipeline = self._pipeline(self._batch_size)
        checks = self._pipeline_problems(pipeline, input_mode, None if steps is UNKNOWN else steps)
        return [*self._call_problems(steps), *self._run(pipeline, checks)]

    def _call_problems(self, steps: int | None) -> Iterator[Problem]:
        if "params" not in self._names:
            rule = "TPUEstimator passes the batch size in an argument called params"
            yield error("missing-params", "input_fn", f"({', '.join(self._names)})", rule, "Add that argument.")
        if steps is None and self._mode == "eval":
            yield error("bad-steps", "steps", None, "on a TPU, eval cannot run to the end of the input", "Pass steps.")

    def _pipeline_problems(self, pipeline: Pipeline, input_mode: int | None, steps: int | None) -> Iterator[Problem]:
        pipeline.build()
        yield from batch_rules.structure(pipeline, self._mode, input_mode)
        yield from batch_rules.dtypes(pipeline.tensors)
        yield from batch_rules.shapes(pipeline, self._mode)
        yield from self._python_problems(pipeline, hosts=1)
        if not pipeline.tensors:
            return
        first = pipeline.pull()
        if first is None:
            yield from self._no_data(pipeline)
            return
        second = pipeline.pull()
        if "params" in self._names:
            yield from self._batch_size_problems(pipeline, first, is_last=second is None)
        if steps or self._mode == "train":
            length = pipeline.length(steps, self._timeout) if steps else pipeline.length(PROBE_BATCHES, PROBE_SECONDS)
            yield from self._length_problems(pipeline, length, steps)

    def _batch_size_problems(self, pipeline: Pipeline, first: Shapes, is_last: bool) -> Iterable[Problem]:
        """A pipeline for twice the batch size tells a size that follows params from one that only equals it."""
        found = _static_shapes(pipeline)
        is_static = all(None not in shape[:1] for shape in found.values())
        if not is_static and is_last:
            return []  # A lone, short batch looks the same for any size.
        with contextlib.suppress(Exception), self._pipeline(2 * self._batch_size) as other:
            other.build()
            if is_static:
                return list(batch_rules.batch_sizes(self._batch_size, found, _static_shapes(other)))
            rows = [{name: shape[:1] for name, shape in batch.items()} for batch in (first, other.pull() or {})]
            return list(batch_rules.batch_sizes(self._batch_size, *rows))
        rule = "the pipeline failed for twice this size, so it is unknown whether it follows params"
        return [warning("not-checked", "batch_size", self._batch_size, rule, 'Batch by params["batch_size"].')]

    def _examples_beyond(self, batches: int) -> int:
        """Count the examples, in batches of 1."""
        used = batches * self._batch_size
        with contextlib.suppress(Exception), self._pipeline(1) as singles:
            singles.build()
            if singles.pull() is not None:
                length = singles.length(used + self._batch_size, self._timeout)
                if length.is_exact and used < length.batches < used + self._batch_size:
                    return int(length.batches) - used
        return 0

    def _pipeline(self, batch_size: int) -> Pipeline:
        def make_input() -> Any:
            offered = {
                "params": filled_in(self._params, batch_size=batch_size),
                "mode": "infer" if self._mode == "predict" else self._mode,
                "config": None,
                "input_context": self._tf.distribute.InputContext(),
            }
            return self._source(**{name: value for name, value in offered.items() if name in self._names})

        return GraphPipeline(make_input, self._timeout)


def filled_in(params: Any, **added: Any) -> Any:
    """A copy of `params` with what TPUEstimator adds."""
    if params is None or isinstance(params, Mapping):
        return {"context": OneHostContext(), **copy.deepcopy(dict(params or {})), **added}
    params = copy.deepcopy(params)
    for name, value in {"context": OneHostContext(), **added}.items():
        setattr(params, name, value)
    return params


def _static_shapes(pipeline: Pipeline) -> Shapes:
    return {name: [None] if t.shape.ndims is None else t.shape.as_list() for name, t in pipeline.tensors.items()}
