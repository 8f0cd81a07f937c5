"""Tests that `preds - target` neither wraps nor loses precision, for any pair of dtypes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DTYPES, assert_close, compute_exact_distance, make_edge_values

import jmae


@pytest.mark.parametrize("first_dtype", DTYPES)
@pytest.mark.slow
def test_every_pair_of_dtypes(first_dtype, x64):
    def is_canonical(array):
        return jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype

    for second_dtype in DTYPES[DTYPES.index(first_dtype) :]:
        a, b = (
            x.ravel()
            for x in np.meshgrid(make_edge_values(first_dtype), make_edge_values(second_dtype))
        )
        expected = np.array([compute_exact_distance(*pair) for pair in zip(a, b, strict=True)])
        # Host data has one code path. Mixed data has another only if it must be narrowed.
        operand_pairs = [(a, b)]
        if is_canonical(a) and is_canonical(b):
            operand_pairs.append((jnp.asarray(a), jnp.asarray(b)))
        elif is_canonical(a) or is_canonical(b):
            operand_pairs.extend(
                itertools.permutations(jnp.asarray(x) if is_canonical(x) else x for x in (a, b))
            )
        for preds, target in operand_pairs:
            actual = jmae.mean_absolute_error(preds, target, len(a))
            np.testing.assert_allclose(
                actual, expected, 1e-6, err_msg=f"{first_dtype} and {second_dtype}"
            )


@pytest.mark.parametrize("order", [1, -1])
def test_large_device_array_with_64_bit_host_data(order):
    float64_data = np.ma.array(1e8 + np.arange(2**16) % 3, mask=np.arange(2**16) % 3 == 0)
    state = jmae.update(jmae.init(statistic="bias"), *(float64_data, jnp.full(2**16, 1e8))[::order])
    assert_close(jmae.compute(state), 1.5 * order)
