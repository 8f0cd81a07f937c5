"""Tests that compensated addition keeps a state's totals accurate over many updates and merges."""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, assert_totals
from jax import lax

import jmae


def test_totals_do_not_drift_over_a_million_updates():
    def run_step(state, _):
        return jmae.update(state, jnp.array([0.1]), jnp.zeros(1)), None

    state, _ = jax.jit(lambda: lax.scan(run_step, jmae.init(), length=10**6))()
    assert_close(jmae.compute(state), 0.1)
    assert state.totals()[1] == 10**6


def test_compensation_is_preserved_for_a_constant_state():
    large_state = jmae.State.from_totals(2.0**30, 2**30)
    state = jax.jit(lambda p, m: jmae.update(large_state, p, 0 * p, mask=m))(
        jnp.ones(1), jnp.ones(1, bool)
    )
    assert_totals(state, (2**30 + 1, 2**30 + 1), rtol=0)


@pytest.mark.parametrize("merge", [jmae.merge, jax.jit(jmae.merge)])
def test_counts_are_exact_to_2_to_the_44(merge):
    unit_state = state = jmae.update(jmae.init(), [1], [0])
    for _ in range(43):
        state = merge(state, state, unit_state)
    assert state.totals()[1] == 2**44 - 1
    assert_close(jmae.compute(state), 1)
    large_state = functools.reduce(
        lambda s, _: merge(s, s), range(30), merge(unit_state, unit_state, unit_state)
    )
    assert_totals(large_state, (3 * 2**30, 3 * 2**30), rtol=0)
