"""Seeded property tests of `merge`. HYPOTHESIS_PROFILE=long draws 1,000 examples."""

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_close, assert_totals
from hypothesis import given
from hypothesis import strategies as st

import jmae

TOTALS_STRATEGY = st.tuples(st.floats(2**-20, 2**60), st.integers(1, 2**38))
STATE_STRATEGY = TOTALS_STRATEGY.map(lambda pair: jmae.State.from_totals(*pair))


@given(STATE_STRATEGY, STATE_STRATEGY, STATE_STRATEGY)
def test_merge_is_a_commutative_monoid(a, b, c):
    chex.assert_trees_all_equal(a + b, b + a)
    assert_totals(a + jmae.init(), a.totals(), rtol=0)
    assert_totals((a + b) + c, (a + (b + c)).totals(), rtol=1e-12)
    assert ((a + b) + c).totals()[1] == sum(x.totals()[1] for x in (a, b, c))


@given(st.lists(STATE_STRATEGY, min_size=6, max_size=6))
def test_every_merge_method_agrees(states):
    total, count = np.sum([state.totals() for state in states], axis=0)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)

    def map_over_devices(merge):
        return jax.vmap(functools.partial(merge, axis_name="d"), axis_name="d", out_axes=None)

    for merged in (
        jmae.merge(*states),
        jmae.merge(stacked, axis=0),
        map_over_devices(jmae.merge)(stacked),
    ):
        assert_close(merged.totals()[0], total, rtol=1e-9)
        assert merged.totals()[1] == count
    assert_totals(map_over_devices(jax.lax.psum)(stacked), (total, count))


@given(st.lists(st.floats(-(2**40), 2**40, allow_subnormal=False), min_size=6, max_size=6))
def test_every_merge_method_agrees_on_signed_totals(totals):
    stacked = type(jmae.init(statistic="bias")).from_totals(totals, 1)
    merge_by_axis_name = jax.vmap(
        lambda x: jmae.merge(x, axis_name="d"), axis_name="d", out_axes=None
    )
    states = [jax.tree.map(lambda x, index=index: x[index], stacked) for index in range(6)]
    for merged in (jmae.merge(*states), jmae.merge(stacked, axis=0), merge_by_axis_name(stacked)):
        assert abs(merged.totals()[0] - math.fsum(totals)) <= 1e-9 * np.abs(totals).sum() + 1e-30
