"""check_step on JAX functions and on Keras 3 models."""

import functools
import os

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from robust_tpu import ConfigError, check_step
from tests.support.processes import python

from .outcomes import problems, summary

pytestmark = pytest.mark.stacks("current")
GIB = 2**30


def spec(*shape, **options):
    return jax.ShapeDtypeStruct(shape, jnp.float32, **options)


def descend(weights, rows):
    return weights - jax.grad(lambda weights: jnp.tanh(rows @ weights).sum())(weights)


def doubled_in_blocks_of(rows):
    def kernel(inputs, outputs):
        outputs[...] = 2 * inputs[...]

    block = pallas.BlockSpec((rows, 128), lambda number: (number, 0))
    return pallas.pallas_call(kernel, spec(32, 128), grid=(32 // rows,), in_specs=[block], out_specs=block)


def with_callbacks(rows):
    jax.debug.print("{}", rows)
    return jax.pure_callback(lambda _: 1 / 0, rows, rows)


def test_state_counts_once_however_the_step_gets_it_and_the_batch_is_divided():
    weights, rows = jnp.ones((64, 64)), spec(32, 64)
    for step, batch in [
        (descend, (weights, rows)),
        (jax.jit(descend, donate_argnums=0), (weights, rows)),
        (functools.partial(descend, weights), rows),
        (lambda rows: descend(weights, rows), rows),
        (lambda unused, weights, rows: descend(weights, rows), (spec(GIB, 64), weights, rows)),
    ]:
        report = check_step(step, batch, tpu_type="v5e-8")
        assert (report, report.min_bytes) == ([], 4 * (64 * 64 + 4 * 64))
    assert not weights.is_deleted()


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (with_callbacks, []),
        (lambda rows: jnp.linalg.eigh(rows.T @ rows), []),
        (lambda rows: doubled_in_blocks_of(8)(rows), []),
        (lambda rows: doubled_in_blocks_of(4)(rows), ["step-failed step"]),
        (lambda rows: jnp.linalg.eig(rows.T @ rows), ["unsupported-op op"]),
        (lambda rows: rows[rows > 0], ["dynamic-shape step"]),
        (lambda rows: jax.lax.pmean(rows, "batch"), ["not-checked step?"]),
        (jax.pmap(jnp.sin), ["not-checked step?"]),
    ],
)
def test_verdicts(step, expected):
    assert summary(problems(check_step, step, spec(32, 128), tpu_type="v5e-8")) == expected


def test_a_refusal_has_the_line_and_the_replacement():
    def step(rows):
        return jax.scipy.linalg.schur(rows.T @ rows)

    with pytest.raises(
        ConfigError, match=r"op='schur'.*test_jax_steps.py:\d+ \(`return jax.scipy.* Use jnp.linalg.eigh"
    ):
        check_step(step, spec(32, 8), tpu_type="v5e-8")


def test_weights_that_do_not_fit_unsharded_pass_with_the_functions_own_shardings():
    weights, rows = spec(2**17, 2**17), spec(256, 2**17)
    with pytest.raises(ConfigError, match=r"64.0 GiB of weights and optimizer state.* v6e-16x16 has 32.0 GiB"):
        check_step(descend, (weights, rows), tpu_type="v6e-16x16")
    sharding = NamedSharding(AbstractMesh((256,), ("fsdp",), (jax.sharding.AxisType.Auto,)), PartitionSpec("fsdp"))
    step = jax.jit(descend, in_shardings=sharding)
    assert check_step(step, (weights, rows), tpu_type="v6e-16x16").min_bytes == GIB // 4 + 4 * 2**17
    assert summary(problems(check_step, step, (weights, rows), tpu_type="v6e-8")) == ["mesh-size step"]
    assert summary(problems(check_step, step, (spec(64, 64), spec(256, 64)), tpu_type="v6e-256")) == [
        "step-failed step"
    ]


def test_bad_arguments_are_refused():
    for step, batch, tpu_type, message in [
        (descend, spec(8, 8), "v5e-8", "does not match the step's arguments"),
        (jnp.sin, None, "v5e-8", "holds no array"),
        (jnp.sin, spec(8), "v9", "not a TPU type"),
        ("train.py", spec(8), "v5e-8", "not a kind of step"),
    ]:
        with pytest.raises(ConfigError, match=message):
            check_step(step, batch, tpu_type=tpu_type)


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_keras_models(backend):
    result = python("-m", "tests.validate.keras_steps", env=dict(os.environ, KERAS_BACKEND=backend))
    assert result.returncode == 0, result.stderr[-4000:]
