"""Tests that a jitted function agrees with an eager call, whichever arrays it closes over.

XLA may reassociate a sum to fold two constants, which cancels compensated arithmetic.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    DTYPES,
    assert_close,
    assert_totals,
    compute_exact_distance,
    compute_reference,
    make_edge_values,
)

import jmae
from jmae import mean_absolute_error as mae

OFFSETS = np.arange(1, 7)
CASES = {
    "float64 near 1e6": (np.full(6, 1e6, np.float32), 1e6 + 0.01 * OFFSETS, None),
    "float64 near 1.7e9": (np.float32(1.7e9 + 1024 * OFFSETS), 1.7e9 + 1025 * OFFSETS, None),
    "int32 near 2e9": (np.float32(2e9 + 1024 * OFFSETS), np.int32(2e9 + 1061 * OFFSETS), None),
    "period": (np.float32(0.001 * OFFSETS), np.full(6, 359.999, np.float32), 360),
    "period, float64": (np.float32(0.001 * OFFSETS), 1e6 * np.pi + 0.01 * OFFSETS, 2 * np.pi),
}


@pytest.mark.parametrize("repeat_count", [1, 2000], ids=["small", "large"])
@pytest.mark.parametrize("order", [1, -1], ids=["target", "preds"])
@pytest.mark.parametrize("case_name", CASES)
def test_one_operand_is_a_constant(case_name, order, repeat_count):
    traced, constant, period = CASES[case_name]
    traced, constant = np.tile(traced, repeat_count), np.tile(constant, repeat_count)

    def compute_mae(traced):
        return mae(*(traced, constant)[::order], period=period)

    value, gradient = jax.jit(jax.value_and_grad(compute_mae))(traced)
    for result in (value, jax.jit(compute_mae)(traced)):
        assert_close(result, compute_reference(traced, constant, period=period))
    assert_close(gradient, jax.grad(compute_mae)(jnp.asarray(traced)))


@pytest.mark.parametrize("case_name", CASES)
@pytest.mark.slow
def test_bootstrap_with_a_constant_target(case_name):
    preds, target, period = CASES[case_name]

    def compute_replicates(preds):
        empty_bootstrap, key = jmae.bootstrap.init(9), jax.random.key(0)
        return jmae.bootstrap.update(empty_bootstrap, key, preds, target, period=period).replicates

    assert_totals(
        jax.jit(compute_replicates)(preds), compute_replicates(jnp.asarray(preds)).totals()
    )


@pytest.mark.slow
@pytest.mark.parametrize("traced_dtype", DTYPES)
def test_every_pair_of_traced_and_constant_dtypes(traced_dtype, x64):
    if jax.dtypes.canonicalize_dtype(traced_dtype) != jnp.dtype(traced_dtype):
        pytest.skip("jit would narrow the argument before jmae saw it")
    grids = [np.meshgrid(make_edge_values(traced_dtype), make_edge_values(x)) for x in DTYPES]
    traced = [grid[0].ravel() for grid in grids]
    constants = [grid[1].ravel() for grid in grids]

    @jax.jit
    def compute_in_both_orders(traced):
        pairs = zip(traced, constants, strict=True)
        return [(mae(a, b, len(a)), mae(b, a, len(a))) for a, b in pairs]

    for a, b, results in zip(traced, constants, compute_in_both_orders(traced), strict=True):
        expected = list(itertools.starmap(compute_exact_distance, zip(a, b, strict=True)))
        np.testing.assert_allclose(results, [expected] * 2, 1e-6, err_msg=f"against {b.dtype}")


def test_constant_states_and_weights():
    large_state = jmae.State.from_totals(2.0**30 + 0.5, 2**30 + 1)
    ones = np.ones(1, np.float32)

    def run_step(state, weights):
        state = jmae.update(large_state + state + large_state, ones, 0 * ones)
        state = jmae.update(state, ones, 0 * ones, weights=weights)
        return jmae.merge(
            jax.tree.map(lambda *leaves: jnp.stack(leaves), state, large_state), axis=0
        )

    state = jax.jit(run_step)(jmae.State.from_totals(1, 1), ones)
    assert_totals(state, (3 * 2**30 + 4.5, 3 * 2**30 + 6), rtol=0)
