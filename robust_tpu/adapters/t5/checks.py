"""Puts `validate_mesh` in front of the calls by which T5 and Mesh TensorFlow reach a TPU.

The calls are gin configurables, so most of their settings have to be read from gin.
"""

from __future__ import annotations

import copy
import inspect
import re
from types import ModuleType
from typing import Any, Callable, Mapping

import gin
import mesh_tensorflow as mtf
from absl import flags

from ...base.patches import Patches
from ...validate.mesh import validate_mesh
from ...watch.options import Options

_TRANSFORMER_PACKAGE = "mesh_tensorflow.transformer"
# By model type, the gin scope of each of the model's layer stacks.
_STACK_SCOPES = {"bitransformer": ["encoder/", "decoder/"], "lm": [""], "delimited_lm": [""]}


def check_runs(utils: ModuleType, options: Options) -> None:
    """Check `run`, which t5_mesh_transformer calls, and `get_estimator`, which both `run` and MtfModel call."""

    def check_run(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _check_run(_GinArguments(run, args, kwargs), utils, options)
        return run(*args, **kwargs)

    def check_estimator(get_estimator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        passed = inspect.signature(get_estimator).bind(*args, **kwargs).arguments
        _check_sizes(passed, utils, options)
        return get_estimator(*args, **kwargs)

    Patches().wrap(utils, "run", check_run)
    Patches().wrap(utils, "get_estimator", check_estimator)


def check_models(module: ModuleType, options: Options) -> None:
    """Check each new MtfModel. Only its mesh is checked, since its batch size may be set later."""
    model_class = module.MtfModel

    def check_model(construct: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        _check_model(_GinArguments(model_class, args, kwargs), options)
        construct(model, *args, **kwargs)

    Patches().wrap(model_class, "__init__", check_model)


def _check_model(model: _GinArguments, options: Options) -> None:
    if not model["tpu"]:
        return
    if model["mesh_shape"]:
        mesh = {"mesh_shape": model["mesh_shape"]}
    else:
        mesh = {"topology": model["tpu_topology"], "model_parallelism": model["model_parallelism"]}
    _validate_for_tpu(options, layout=model["layout_rules"], **mesh)


def _check_run(run: _GinArguments, utils: ModuleType, options: Options) -> None:
    if run.is_bound_to_call("mesh_shape", "tpu_mesh_shape"):
        shape = _GinArguments(utils.tpu_mesh_shape)
        mesh = {
            "model_parallelism": shape["model_parallelism"],
            "ensemble_parallelism": shape["ensemble_parallelism"],
            "topology": shape["tpu_topology"],
        }
        is_made_for_tpu = True
    else:
        mesh = {"mesh_shape": run["mesh_shape"]}
        is_made_for_tpu = not run["mesh_devices"] and mtf.convert_to_shape(run["mesh_shape"] or []).size > 1
    # Without --tpu any mesh runs, on the CPU. Then it is checked only against a TPU type that the user has named.
    if run["tpu"] or (options.tpu_type and is_made_for_tpu):
        _validate_for_tpu(
            options,
            batch_size=run["batch_size"],
            sequence_length=run["sequence_length"],
            layout=run["layout_rules"],
            outer_batch_size=_outer_batch_size(utils),
            **mesh,
        )


def _check_sizes(passed: Mapping[str, Any], utils: ModuleType, options: Options) -> None:
    """By the time of `get_estimator`, a pretrained model's gin file has been read, so its dimensions are known."""
    validate_mesh(
        passed["mesh_shape"],
        framework="mtf",
        layout=passed["layout_rules"],
        batch_size=passed["batch_size"],
        outer_batch_size=_outer_batch_size(utils),
        dimensions=_model_dimensions(passed["model_type"]),
        ignore=[*options.ignore, "not-checked", "unused-layout"],
    )


def _validate_for_tpu(options: Options, **settings: Any) -> None:
    validate_mesh(
        framework="mtf",
        tpu_type=options.tpu_type,
        logical_cores_per_chip=flags.FLAGS["logical_cores_per_chip"].value,
        ignore=options.ignore,
        **settings,
    )


# Reading settings from gin.


class _GinArguments:
    """The arguments of a call of a gin configurable: those passed, or else those bound, or else its defaults."""

    def __init__(
        self, configurable: Callable[..., Any], args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self._parameters = inspect.signature(configurable).parameters
        self._bound = _bindings(configurable)
        passed = dict(zip(self._parameters, args))
        passed.update(kwargs or {})
        self._passed = {name: value for name, value in passed.items() if value is not gin.REQUIRED}

    def __getitem__(self, name: str) -> Any:
        """None if the parameter has no value. No other parameter is evaluated, since that may load a vocabulary."""
        if name in self._passed:
            return self._passed[name]
        value = _evaluate(self._bound[name]) if name in self._bound else self._parameters[name].default
        if value is gin.REQUIRED or value is inspect.Parameter.empty:
            return None
        return value

    def is_bound_to_call(self, name: str, function: str) -> bool:
        """Whether the parameter gets its value from an unscoped `@function()`."""
        if name in self._passed:
            return False
        return re.fullmatch(rf"@[\w.]*\b{function}\(\)", repr(self._bound.get(name))) is not None


def _outer_batch_size(utils: ModuleType) -> int | None:
    size = _GinArguments(utils.tpu_estimator_model_fn)["outer_batch_size"]
    if size == 1:
        return None
    return size


def _model_dimensions(model_type: str) -> dict[str, int]:
    """The sizes of the dimensions on which all of the model's layer stacks agree."""
    scopes = _STACK_SCOPES.get(model_type, [])
    sizes_by_dimension = {
        "heads": {_layer_parameter(scope, "SelfAttention", "num_heads") for scope in scopes},
        "d_ff": {_layer_parameter(scope, "DenseReluDense", "hidden_size") for scope in scopes},
    }
    dimensions = {}
    for name, sizes in sizes_by_dimension.items():
        if len(sizes) == 1:
            (size,) = sizes
            if isinstance(size, int):
                dimensions[name] = size
    return dimensions


def _layer_parameter(scope: str, layer: str, parameter: str) -> Any:
    """None if the layer stack in this scope has no such layer."""
    layers = _bindings(f"{scope}{_TRANSFORMER_PACKAGE}.transformer.make_layer_stack").get("layers")
    if not re.search(rf"@[\w.]*\b{layer}\b", repr(layers)):
        return None
    layer_bindings = _bindings(f"{scope}{_TRANSFORMER_PACKAGE}.transformer_layers.{layer}")
    return _evaluate(layer_bindings.get(parameter))


def _bindings(configurable: str | Callable[..., Any]) -> dict[str, Any]:
    """What gin has bound to the parameters, with macros and references still unevaluated."""
    return gin.get_bindings(configurable, resolve_references=False)


def _evaluate(value: Any) -> Any:
    """Gin evaluates macros and references when they are copied."""
    return copy.deepcopy(value)
