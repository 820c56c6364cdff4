"""Everything in the validator that touches a private name of JAX."""

from __future__ import annotations

import traceback
from typing import Any, Iterator, NamedTuple


class Layout(NamedTuple):
    devices: int  # That the function's shardings span.
    arguments: list[tuple[Any, Any]]  # The type and the sharding of each that is used.
    has_constants: bool  # Whether those include the arrays that the function closes over, as in newer JAX.


class Equation(NamedTuple):
    primitive: str
    dtypes: list[str]  # Of its results.
    tracebacks: tuple[Any, ...]  # Of the calls that it is in, and its own.

    def stack(self) -> list[Any]:
        recorded = [one.as_python_traceback() for one in self.tracebacks if one]
        return [frame for one in recorded for frame in traceback.extract_tb(one)]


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
    arguments = [(aval, sharding) for aval, sharding in pairs if hasattr(aval, "dtype")]
    return Layout(known["num_devices"], arguments, len(getattr(lowered._lowering, "const_args", ())) > 0)


def equations(jaxpr: Any, callers: tuple[Any, ...] = ()) -> Iterator[Equation]:
    """Those of inner functions too."""
    from jax._src import core

    for equation in jaxpr.eqns:
        dtypes = [str(getattr(result.aval, "dtype", "")) for result in equation.outvars]
        tracebacks = (*callers, equation.source_info.traceback)
        yield Equation(equation.primitive.name, dtypes, tracebacks)
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner, tracebacks)
