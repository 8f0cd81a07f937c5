"""Tests that a caller's narrowing cast is applied, inside `jit` too.

tests/h100 checks the same in the code compiled for a GPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import STATISTICS, assert_agrees, assert_close, compute_reference, make_normal_array

import jmae

NARROW_FLOATS = [
    "bfloat16", "float16", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn",
    "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn",
]  # fmt: skip


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
@pytest.mark.parametrize("order", [1, -1], ids=["preds", "target"])
def test_error_of_a_cast_is_its_rounding_error(dtype, order):
    values = abs(jnp.asarray(make_normal_array(2**13 + 5))) + 0.1

    def update_with_cast(values):
        return jmae.update(
            jmae.init(statistic=STATISTICS), *(values.astype(dtype), values)[::order]
        )

    assert_agrees(jax.jit(update_with_cast)(values), *(values.astype(dtype), values)[::order])


def test_float16_subnormals_keep_their_values():
    values = jnp.asarray(make_normal_array(100)) * 1e-6
    error = jax.jit(lambda x: jmae.mean_absolute_error(x.astype("float16"), x))(values)
    assert_close(error, compute_reference(values.astype("float16"), values))
    assert error < 0.1 * abs(values).mean()


def test_cast_from_float64_to_float32_is_applied():
    with jax.enable_x64():
        values = jnp.asarray(np.random.default_rng(0).random(100))
        error = jax.jit(lambda x: jmae.mean_absolute_error(x.astype("float32"), x))(values)
        assert_close(error, compute_reference(values.astype("float32"), values))


def test_cast_of_the_weights_is_applied():
    weights = jnp.array([1.003, 1.0])

    def compute_error(weights):
        preds, weights = jnp.array([1.0, 0]), weights.astype("bfloat16")
        return jmae.mean_absolute_error(preds, jnp.zeros(2), weights=weights)

    assert_close(jax.jit(compute_error)(weights), 0.5)


def test_gradient_has_the_sign_of_the_rounding_error():
    values = jnp.asarray(make_normal_array(64))

    def compute_loss(target, values):
        return jmae.mean_absolute_error(values.astype("bfloat16"), target)

    gradient = jax.jit(lambda x: jax.grad(compute_loss)(x, x))(values)
    assert_close(gradient, np.sign(values - np.float32(values.astype("bfloat16"))) / 64)
