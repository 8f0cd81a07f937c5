"""Tests the precision of differences modulo `period`."""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_totals, compute_reference_totals

import jmae


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(("preds", "target", "period"), [
    (np.float32([350, 359.9, 179.99, -720.5, 180]), np.float32([10, 0.1, -179.99, 1e6, 0]), 360),
    (np.float32([6.28, 3.14, 100]), np.float32([0.001, -3.14, -0.53]), 2 * np.pi),
    (np.int32([2**31 - 1, 86399]), np.int32([-(2**31) + 77, 1]), 86400),
    (np.float32([66.14, 0.3]), np.int32([12, 201]), 2 * np.pi),
    (np.uint8([250, 0]), np.uint8([3, 128]), 256),
])  # fmt: skip
def test_periodic_difference_keeps_its_precision(preds, target, period, to_array):
    for converted_target in (to_array(target), jnp.asarray(target)):
        state = jmae.update(jmae.init(len(preds)), to_array(preds), converted_target, period=period)
        assert_totals(state, compute_reference_totals(preds, target, len(preds), period=period))


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("period", [360, 24, 1, 2 * np.pi, 0.1, 86400.5, 1e-20, 1e35])
@pytest.mark.slow
def test_any_period_multiple_up_to_the_limit(period, to_array, x64):
    rng = np.random.default_rng(0)
    max_exponent = min(33, np.log2(1e37 / period))
    period_multiples = rng.choice([-1, 1], (2, 500)) * 2 ** rng.uniform(
        -3, max_exponent - 1, (2, 500)
    )
    preds, target = np.float32(period * period_multiples)
    state = jmae.init(500, statistic="bias")
    state = jmae.update(state, to_array(preds), to_array(target), period=period)
    exact_period = Fraction(period)
    exact_differences = [
        Fraction(p) - Fraction(t) for p, t in zip(preds.tolist(), target.tolist(), strict=True)
    ]
    expected = np.array(
        [float(x - exact_period * round(x / exact_period)) for x in exact_differences]
    )
    # Two float32 values represent the period to 48 bits, and the error grows with each multiple.
    tolerance = 1e-6 * abs(expected) + 2.0**-44 * abs(np.float64(exact_differences))
    deviation = abs(jmae.compute(state) - expected)
    assert (
        np.minimum(deviation, abs(deviation - period))
        <= tolerance + (deviation > period / 2) * 1e-6 * period
    ).all()


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_period_multiple_above_the_limit_gives_nan(to_array):
    preds = to_array(np.float32([1e30, 359, np.inf]))
    assert_close(
        jmae.mean_absolute_error(preds, np.zeros(3, "f"), 3, period=360), [np.nan, 1, np.nan]
    )
