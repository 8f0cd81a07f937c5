"""Tests the derivatives of the MAE, in forward and reverse mode and to second order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    compute_reference_totals,
    make_batch_with_all_options,
    make_normal_array,
)
from jax.test_util import check_grads

import jmae
from jmae import mean_absolute_error as mae

parametrize_sizes = pytest.mark.parametrize("row_count", [100, 2051], ids=["small", "large"])


def test_gradient_at_zero_error_is_zero():
    preds, target = jnp.array([1.0, 2, 3, 4]), jnp.array([0.0, 2, 9, 4])
    assert_close(jax.grad(mae)(preds, target), [0.25, 0, -0.25, 0])
    assert_close(jax.grad(mae, 1)(preds, target), [-0.25, 0, 0.25, 0])
    assert_close(jax.grad(mae)(preds, np.asarray(target, np.float64)), [0.25, 0, -0.25, 0])
    gradient = jax.grad(mae)(jnp.array([3 + 4j, 1j]), jnp.array([0, 1j]))
    np.testing.assert_allclose(gradient, [0.3 - 0.4j, 0], rtol=1e-6)


@parametrize_sizes
def test_gradients_match_the_formula(row_count):
    init_kwargs, arrays, static_options = make_batch_with_all_options(row_count)
    arrays["preds"][~arrays["mask"]] = np.inf
    arrays["weights"][::5] = 0
    arrays["preds"][::5] = np.nan

    def compute_loss(preds, weights):
        batch = arrays | {"preds": preds, "weights": weights}
        state = jmae.update(jmae.init(**init_kwargs), **batch, **static_options)
        return jmae.compute(jmae.merge(state, axis=(0, 1)))

    difference = arrays["preds"].astype(np.float64) - arrays["target"]
    is_included = np.isfinite(difference) & (arrays["groups"] >= 0)[:, None, None]
    total, count = (
        x.sum() for x in compute_reference_totals(**arrays, **init_kwargs, **static_options)
    )
    expected_preds_gradient = np.where(
        is_included, np.sign(difference) * arrays["weights"] / count, 0
    )
    expected_weights_gradient = np.where(is_included, np.abs(difference) - total / count, 0).sum(
        1, keepdims=True
    )
    for transform in (lambda f: f, jax.jit, jax.checkpoint):
        gradients = jax.grad(transform(compute_loss), (0, 1))(arrays["preds"], arrays["weights"])
        assert_close(gradients[0], expected_preds_gradient)
        np.testing.assert_allclose(gradients[1] * count, expected_weights_gradient, atol=1e-5)


@pytest.mark.slow
def test_forward_reverse_and_second_order_derivatives():
    with jax.enable_x64():
        preds, target, weights = (
            jnp.asarray(make_normal_array(5, 2, seed=i), float) for i in range(3)
        )

        def compute_loss(preds, target, weights):
            state = jmae.init(2, num_groups=2)
            return jmae.forward(state, preds, target, weights=weights, groups=[0, 1, 1, 0, 1])[1]

        check_grads(compute_loss, (preds, target, jnp.abs(weights) + 0.1), order=2, eps=1e-6)


@pytest.mark.parametrize("shape", [(8, 24, 20), (2**21,)])
@pytest.mark.parametrize("num_groups", [None, 2, 5000])
def test_forward_mode_is_as_accurate_as_the_value(shape, num_groups):
    tenths = jnp.full(shape, 0.1)

    def compute_scaled_totals(preds, weights):
        state = jmae.init(num_groups=num_groups)
        groups = num_groups and jnp.zeros(shape, int)
        state = jmae.update(state, preds, 0 * tenths, weights=weights, groups=groups)
        return state.sum.sum() / tenths.size, state.count.sum() / tenths.size

    _, tangents = jax.jvp(compute_scaled_totals, (tenths, 7 * tenths), (tenths, tenths))
    assert_close(tangents, [0.08, 0.1])


def test_gradient_has_the_sign_of_the_periodic_difference():
    preds, target = jnp.array([350.0, 100, 370, jnp.nan]), jnp.array([10.0, 90, 10, 0])
    gradient = jax.grad(mae)(preds, target, period=360, mask=jnp.array([1, 1, 1, 0]))
    assert_close(gradient, [-1 / 3, 1 / 3, 0, 0])


@pytest.mark.slow
def test_second_order_in_float32():
    def compute_squared_loss(preds):
        return (mae(preds, jnp.zeros(3), num_groups=2, groups=jnp.array([0, 1, 1])) ** 2).sum()

    expected = [[2, 0, 0], [0, 0.5, -0.5], [0, -0.5, 0.5]]
    for compute_hessian in (
        jax.hessian(compute_squared_loss),
        jax.jacrev(jax.jacrev(compute_squared_loss)),
    ):
        assert_close(compute_hessian(jnp.array([1.0, 2, -3])), expected)


def test_fully_masked_batch_has_zero_gradients():
    nans = jnp.full(3, jnp.nan)
    compute_gradients = jax.grad(
        lambda p, w: mae(p, nans, mask=jnp.zeros(3, bool), weights=w), (0, 1)
    )
    assert_close(compute_gradients(nans, nans), np.zeros((2, 3)))


def test_second_order_through_a_loop():
    def compute_squared_loss(rows):
        return (jax.lax.map(lambda row: mae(row, jnp.zeros(2)), rows) ** 2).sum()

    hessian_functions = [jax.jacfwd(jax.jacfwd(compute_squared_loss))]
    if jax.__version_info__ >= (0, 12):  # docs/reference.md explains the version limit.
        hessian_functions.append(jax.hessian(compute_squared_loss))
    for compute_hessian in hessian_functions:
        assert_close(
            compute_hessian(jnp.array([[1.0, -3]])).reshape(2, 2), [[0.5, -0.5], [-0.5, 0.5]]
        )
