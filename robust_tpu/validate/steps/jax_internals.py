"""Everything in the validator that touches a private name of JAX."""

from __future__ import annotations

import traceback
from typing import Any, Iterator, NamedTuple


class Argument(NamedTuple):
    array: Any  # An abstract one, with a shape and a dtype.
    sharding: Any


class LoweredSignature(NamedTuple):
    """What a lowered function takes."""

    devices: int  # The number that its shardings span.
    arguments: list[Argument]  # Only those that it uses.
    includes_constants: bool  # In newer JAX, the arrays that the function closes over are arguments too.


class Equation(NamedTuple):
    """One operation of a traced function."""

    primitive: str
    result_dtypes: list[str]
    tracebacks: tuple[Any, ...]  # Those of the calls that it is in, and then its own.

    def stack(self) -> list[traceback.FrameSummary]:
        frames: list[traceback.FrameSummary] = []
        for jax_traceback in self.tracebacks:
            if jax_traceback:
                frames += traceback.extract_tb(jax_traceback.as_python_traceback())
        return frames


def lower_for_tpu(traced: Any) -> Any:
    """A TPU runs callbacks, but only its own backend can lower them. So they are lowered as zeros."""
    from jax._src import callback, debugging
    from jax._src.interpreters import mlir

    def lower_as_zeros(context: Any, *_operands: Any, **_parameters: Any) -> list[Any]:
        context.set_tokens_out(context.tokens_in)
        return [mlir.full_like_aval(context, 0, aval) for aval in context.avals_out]

    callbacks = (callback.pure_callback_p, callback.io_callback_p, debugging.debug_callback_p, debugging.debug_print_p)
    rules = tuple((primitive, lower_as_zeros) for primitive in callbacks)
    parameters = mlir.LoweringParameters(override_lowering_rules=rules)
    return traced.lower(lowering_platforms=("tpu",), _private_parameters=parameters)


def signature_of(lowered: Any) -> LoweredSignature:
    compile_args = lowered._lowering.compile_args
    arguments = []
    for aval, sharding in zip(compile_args["global_in_avals"], compile_args["in_shardings"]):
        if hasattr(aval, "dtype"):  # The token of an ordered effect has none.
            arguments.append(Argument(aval, sharding))
    constants = getattr(lowered._lowering, "const_args", ())
    return LoweredSignature(compile_args["num_devices"], arguments, includes_constants=len(constants) > 0)


def equations(jaxpr: Any, callers: tuple[Any, ...] = ()) -> Iterator[Equation]:
    """The equations of a jaxpr and of its inner functions."""
    from jax._src import core

    for equation in jaxpr.eqns:
        dtypes = [str(getattr(result.aval, "dtype", "")) for result in equation.outvars]
        tracebacks = (*callers, equation.source_info.traceback)
        yield Equation(equation.primitive.name, dtypes, tracebacks)
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner, tracebacks)
