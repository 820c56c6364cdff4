"""Reading from gin what Mesh TensorFlow is about to be given."""

from __future__ import annotations

import copy
import inspect
import re
from typing import Any, Callable, Mapping

import gin

_TRANSFORMER = "mesh_tensorflow.transformer"
# The layer and parameter that give each dimension of the model its size.
_DIMENSIONS = {"heads": ("SelfAttention", "num_heads"), "d_ff": ("DenseReluDense", "hidden_size")}


class Call:
    """The arguments of a call of a gin configurable: those passed, else those bound, else its defaults."""

    def __init__(
        self, configurable: Callable[..., Any], args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> None:
        parameters = inspect.signature(configurable).parameters
        self._defaults = {name: parameter.default for name, parameter in parameters.items()}
        self._bound = gin.get_bindings(configurable, resolve_references=False)
        passed = {**dict(zip(parameters, args)), **(kwargs or {})}
        self._passed = {name: value for name, value in passed.items() if value is not gin.REQUIRED}

    def __getitem__(self, name: str) -> Any:
        """None if it has no value. Only this parameter's references are evaluated: others may load a vocabulary."""
        if name in self._passed:
            return self._passed[name]
        value = _evaluate(self._bound[name]) if name in self._bound else self._defaults[name]
        return None if value is gin.REQUIRED or value is inspect.Parameter.empty else value

    def comes_from(self, name: str, function: str) -> bool:
        """Whether the parameter is bound to an unscoped `@function()`."""
        return name not in self._passed and bool(re.fullmatch(rf"@[\w.]*\b{function}\(\)", repr(self._bound.get(name))))


def model_dimensions(model_type: str) -> dict[str, int]:
    """The sizes of the dimensions on which all of the model's layer stacks agree."""
    scopes = {"bitransformer": ["encoder/", "decoder/"], "lm": [""], "delimited_lm": [""]}.get(model_type, [])
    sizes = {name: {_layer_size(scope, *source) for scope in scopes} for name, source in _DIMENSIONS.items()}
    return {name: size for name, found in sizes.items() for size in found if len(found) == 1 and isinstance(size, int)}


def _layer_size(scope: str, layer: str, parameter: str) -> Any:
    """None if the stack has no such layer."""
    layers = _bound(f"{scope}{_TRANSFORMER}.transformer.make_layer_stack").get("layers")
    if not re.search(rf"@[\w.]*\b{layer}\b", repr(layers)):
        return None
    return _evaluate(_bound(f"{scope}{_TRANSFORMER}.transformer_layers.{layer}").get(parameter))


def _bound(selector: str) -> dict[str, Any]:
    return gin.get_bindings(selector, resolve_references=False)


def _evaluate(value: Any) -> Any:
    """Gin evaluates macros and references when they are copied."""
    return copy.deepcopy(value)
