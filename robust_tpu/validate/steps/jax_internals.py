"""Everything in the validator that touches a private name of JAX."""

from __future__ import annotations

import functools
import traceback
from typing import Any, Callable, Iterator, NamedTuple


class Layout(NamedTuple):
    devices: int  # That the function's shardings span.
    arguments: list[tuple[Any, Any]]  # The type and the sharding of each that is used.


def lower_for_tpu(traced: Any) -> Any:
    """A TPU runs callbacks, but only its own backend can lower them. So they are lowered as zeros."""
    from jax._src import callback, debugging
    from jax._src.interpreters import mlir

    def zeros(context: Any, *_operands: Any, **_parameters: Any) -> list[Any]:
        context.set_tokens_out(context.tokens_in)
        return [mlir.full_like_aval(context, 0, aval) for aval in context.avals_out]

    primitives = (callback.pure_callback_p, callback.io_callback_p, debugging.debug_callback_p, debugging.debug_print_p)
    parameters = mlir.LoweringParameters(override_lowering_rules=tuple((one, zeros) for one in primitives))
    return traced.lower(lowering_platforms=("tpu",), _private_parameters=parameters)


def layout(lowered: Any) -> Layout:
    known = lowered._lowering.compile_args
    pairs = zip(known["global_in_avals"], known["in_shardings"])
    return Layout(known["num_devices"], [(aval, sharding) for aval, sharding in pairs if hasattr(aval, "dtype")])


def equations(jaxpr: Any) -> Iterator[tuple[list[str], Callable[[], Any]]]:
    """For each equation, in inner functions too, the dtypes of its results and a function that gives its stack."""
    from jax._src import core

    for equation in jaxpr.eqns:
        dtypes = [str(getattr(result.aval, "dtype", "")) for result in equation.outvars]
        yield dtypes, functools.partial(_stack, equation)
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def _stack(equation: Any) -> Any:
    recorded = equation.source_info.traceback
    return traceback.extract_tb(recorded.as_python_traceback()) if recorded else []
