"""The dry run of an input_fn, which is called as TPUEstimator would call it on one host."""

from __future__ import annotations

import contextlib
import copy
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping

from ...base.extras import tensorflow
from ...errors import Problem
from .. import loop_rules, tf_internals
from ..problems import error, warning
from ..settings import UNKNOWN
from . import batch_rules
from .batch_rules import PartialShapes
from .dry_run import PROBE_BATCHES, PROBE_SECONDS, DryRun
from .pipeline import Pipeline, Shapes
from .tf_pipelines import GraphPipeline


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


def tpu_estimator_params(params: Any, **added: Any) -> Any:
    """A copy of the user's `params`, a dict or HParams, with a context and the other values that TPUEstimator adds."""
    if params is None or isinstance(params, Mapping):
        users_values = copy.deepcopy(dict(params or {}))
        return {"context": OneHostContext(), **users_values, **added}
    hparams = copy.deepcopy(params)
    added = {"context": OneHostContext(), **added}
    for name, value in added.items():
        setattr(hparams, name, value)
    return hparams


class InputFnDryRun(DryRun):
    def __init__(self, input_fn: Callable[..., Any], batch_size: int, params: Any, mode: str, timeout: float) -> None:
        tensorflow()  # If TensorFlow is missing, this raises the error that names the extra to install.
        super().__init__(input_fn, batch_size, mode, timeout)
        self._argument_names = tf_internals.argument_names(input_fn)
        self._params = params

    def check_pipeline(self, input_mode: int | None, steps: int | None) -> list[Problem]:
        """`steps` is None if the call will be given None, and UNKNOWN if the user has not said."""
        problems = list(loop_rules.check_takes_params("input_fn", self._argument_names))
        if steps is None and self._mode == "eval":
            rule = "on a TPU, eval cannot run to the end of the input"
            problems.append(error("bad-steps", "steps", None, rule, "Pass steps."))
        if steps is UNKNOWN:
            steps = None
        pipeline = self._new_pipeline(self._batch_size)
        return problems + self._collect_and_close(pipeline, self._build_and_check(pipeline, input_mode, steps))

    def _build_and_check(self, pipeline: Pipeline, input_mode: int | None, steps: int | None) -> Iterator[Problem]:
        pipeline.build()
        yield from batch_rules.check_infeed_structure(pipeline, self._mode, input_mode)
        yield from batch_rules.check_infeed_dtypes({name: spec.dtype for name, spec in pipeline.specs.items()})
        yield from batch_rules.check_static_shapes(pipeline, self._mode)
        yield from self._check_python_calls(pipeline, hosts=1)
        if pipeline.has_no_dense_array():
            return
        first = pipeline.pull()
        if first is None:
            yield from self._explain_no_data(pipeline)
            return
        pipeline.pull()  # This shows whether the first batch was also the last.
        if "params" in self._argument_names:
            yield from self._check_batch_follows_params(pipeline, first)
        if steps:
            length = pipeline.measure_length(steps, self._timeout)
        elif self._mode == "train":
            length = pipeline.measure_length(PROBE_BATCHES, PROBE_SECONDS)
        else:
            return
        yield from self._check_length(pipeline, length, steps)

    def _check_batch_follows_params(self, pipeline: Pipeline, first: Shapes) -> list[Problem]:
        """A pipeline for twice the batch size tells a size that follows params from one that only equals it."""
        shapes = _static_shapes(pipeline)
        has_static_rows = all(None not in shape[:1] for shape in shapes.values())
        if not has_static_rows and pipeline.has_ended:
            return []  # A lone, short batch looks the same for any size.
        with contextlib.suppress(Exception), self._new_pipeline(2 * self._batch_size) as doubled:
            doubled.build()
            if has_static_rows:
                doubled_shapes = _static_shapes(doubled)
            else:
                shapes = _first_axes(first)
                doubled_shapes = _first_axes(doubled.pull() or {})
            return list(batch_rules.check_batch_follows_params(self._batch_size, shapes, doubled_shapes))
        rule = "the pipeline failed for twice this size, so it is unknown whether it follows params"
        return [warning("not-checked", "batch_size", self._batch_size, rule, 'Batch by params["batch_size"].')]

    def _count_dropped_examples(self, batches: int) -> int:
        """The examples are counted with a pipeline for batches of 1."""
        used = batches * self._batch_size
        limit = used + self._batch_size
        with contextlib.suppress(Exception), self._new_pipeline(batch_size=1) as singles:
            singles.build()
            if singles.pull() is None:
                return 0
            examples = singles.measure_length(limit, self._timeout)
            if examples.is_exact and used < examples.batches < limit:
                return int(examples.batches) - used
        return 0

    def _new_pipeline(self, batch_size: int) -> Pipeline:
        mode_key = "infer" if self._mode == "predict" else self._mode

        def make_input() -> Any:
            offered = {
                "params": tpu_estimator_params(self._params, batch_size=batch_size),
                "mode": mode_key,
                "config": None,
                "input_context": tensorflow().distribute.InputContext(),
            }
            taken = {name: value for name, value in offered.items() if name in self._argument_names}
            return self._source(**taken)

        return GraphPipeline(make_input, self._timeout)


def _static_shapes(pipeline: Pipeline) -> PartialShapes:
    shapes: dict[str, list[int | None]] = {}
    for name, spec in pipeline.specs.items():
        shapes[name] = [None] if spec.shape is None else spec.shape
    return shapes


def _first_axes(shapes: Shapes) -> PartialShapes:
    return {name: shape[:1] for name, shape in shapes.items()}
