"""Tests the statistics RMSE and bias, alone and together with the MAE."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.metrics
from helpers import (
    STATISTICS,
    assert_agrees,
    assert_close,
    make_batch_with_all_options,
    make_normal_array,
    mark_slow,
    parametrize_statistics,
    use_platform_kernels,
)
from jax.test_util import check_grads

import jmae

parametrize_array_types = pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])


def compute_statistic(statistic, preds, target, **options):
    return jmae.forward(jmae.init(statistic=statistic), preds, target, **options)[1]


def test_three_statistics_of_a_known_batch():
    empty_states = jmae.init(statistic=STATISTICS)
    assert list(empty_states) == list(STATISTICS)
    assert type(empty_states["mae"]) is type(jmae.init()) is jmae.State
    assert repr(empty_states["rmse"]) == "State(rmse=nan, count=0)"
    states, values = jmae.forward(empty_states, [3, -4], [0, 0])
    for results in (values, jmae.compute(states), jmae.compute(jmae.merge(states, states))):
        assert results == pytest.approx({"mae": 3.5, "rmse": 3.535534, "bias": -0.5})
    assert repr(jmae.reset(states)["bias"]) == "State(bias=nan, count=0)"


def test_rmse_agrees_with_scikit_learn():
    preds = make_normal_array(50, 3)
    target = make_normal_array(50, 3, seed=1)
    weights = abs(make_normal_array(50))
    state = jmae.update(jmae.init(3, statistic="rmse"), preds, target, weights=weights)
    expected = sklearn.metrics.root_mean_squared_error(
        target, preds, sample_weight=weights, multioutput="raw_values"
    )
    assert_close(jmae.compute(state), expected)


@parametrize_array_types
@pytest.mark.parametrize("row_count", [2, 2**14], ids=["small", "large"])
@pytest.mark.parametrize(("error", "weights", "note"), [
    (0, None, ""),
    (1e-30, None, "only known to be that small"),
    (1e-19, None, "only known to be that small"),
    (1e-18, None, ""),
    (1e-11, 1e-7, ""),
    (1e16, 1e-7, ""),
    (1e25, None, "square is too large"),
    (1e25, 1e-7, "square is too large"),
    (np.inf, None, "an error is infinite"),
])  # fmt: skip
def test_rmse_at_any_scale_is_correct_or_has_a_note(error, weights, note, row_count, to_array):
    errors = to_array(np.full(row_count, error, np.float32))
    state = jmae.update(
        jmae.init(statistic="rmse"), errors, np.zeros(row_count, "f"), weights=weights
    )
    for derived_state in (state, state + state):
        for value in (jmae.compute(derived_state), jmae.table(derived_state).to_dict()["rmse"]):
            expected, tolerance = np.nan if error == 1e25 else error, 1e-18 * (error < 1e-18)
            np.testing.assert_allclose(value, expected, rtol=1e-6, atol=tolerance)
        assert ("#" in repr(derived_state)) == bool(note)
        assert note in repr(derived_state)
        assert note in repr(jmae.table(derived_state))


@parametrize_array_types
def test_overflow_of_the_sum_of_squares_is_reported(to_array):
    errors = to_array(np.full(100_000, 1e17, np.float32))
    state = jmae.update(jmae.init(statistic="rmse"), errors, 0 * errors)
    assert "total is too large for float32" in repr(state)


def test_rmse_of_rounding_errors_is_finite():
    assert_close(compute_statistic("rmse", [0.1 + 0.2], [0.3]), 0.1 + 0.2 - 0.3)


@pytest.mark.parametrize("weights", [None, 0.01])
def test_gradient_descent_on_an_rmse_converges(weights):
    def compute_loss(params):
        return compute_statistic("rmse", params, jnp.zeros(3), weights=weights) ** 2

    def run_step(params, _):
        value, gradient = jax.value_and_grad(compute_loss)(params)
        return params - 0.75 * gradient, value

    params, values = jax.lax.scan(run_step, jnp.array([1.0, -2, 1e-3]), length=200)
    assert np.isfinite(values).all()
    assert abs(params).max() < 1e-18


def test_x64_represents_squares_outside_the_float32_range():
    with jax.enable_x64():
        for error in (1e-25, 1e25):
            assert_close(compute_statistic("rmse", np.float32([error]), [0]), error)


def test_underflow_among_ordinary_errors_is_harmless():
    assert_close(compute_statistic("rmse", [1e-30, 2, 2, 1e-25], [0, 0, 0, 0]), 2**0.5)


@parametrize_array_types
def test_bias_uses_the_signed_periodic_difference(to_array):
    preds, target = to_array([350, 10, 180, 0, 270]), to_array([10, 350, 0, 180, 90])
    state = jmae.update(jmae.init(5, statistic="bias"), preds, target, period=360)
    assert_close(jmae.compute(state), [-20, 20, 180, -180, 180])


@parametrize_array_types
def test_complex_data_has_an_rmse_and_no_bias(to_array):
    preds, target = to_array([3 + 4j, 0]), to_array([0, 0])
    assert_close(compute_statistic("rmse", preds, target), 12.5**0.5)
    with pytest.raises(TypeError, match=r"state\['bias'\]: Complex data has no bias"):
        jmae.update(jmae.init(statistic=STATISTICS), preds, target)


@parametrize_array_types
def test_bias_keeps_the_sign_of_unsigned_and_64_bit_data(to_array):
    assert compute_statistic("bias", to_array(np.uint8([3])), np.uint8([5])) == -2
    assert compute_statistic("bias", to_array(np.float32([1e8])), np.array([1e8 + 1])) == -1


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"], ids=["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("num_groups", [None, 3, mark_slow(300)])
def test_large_batches_of_negative_errors(platform, num_groups):
    preds = -abs(make_normal_array(2**15 + 3))
    groups = num_groups and np.arange(len(preds), dtype=np.int32) % num_groups
    empty_states = jmae.init(num_groups=num_groups, statistic=STATISTICS)
    with use_platform_kernels(platform):
        states = jmae.update(empty_states, *jax.device_put((preds, 0 * preds)), groups=groups)
    assert_agrees(states, preds, 0 * preds, num_groups=num_groups, groups=groups)


@parametrize_statistics
def test_statistic_does_not_drift_over_a_million_updates(statistic):
    def run_step(state, _):
        return jmae.update(state, jnp.array([-0.1]), jnp.zeros(1)), None

    state, _ = jax.lax.scan(run_step, jmae.init(statistic=statistic), length=10**6)
    assert_close(jmae.compute(state), -0.1 if statistic == "bias" else 0.1)


@pytest.mark.parametrize("platform", ["cpu", mark_slow("cuda"), mark_slow("tpu")])
@pytest.mark.parametrize("row_count", [50, mark_slow(2051)], ids=["small", "large"])
@pytest.mark.parametrize("statistic", ["rmse", "bias"])
def test_gradients_match_the_formula(statistic, row_count, platform):
    init_kwargs, arrays, static_options = make_batch_with_all_options(row_count)
    arrays["preds"][~arrays["mask"]] = np.inf

    def compute_loss(preds):
        empty_state = jmae.init(**init_kwargs, statistic=statistic)
        state = jmae.update(empty_state, **arrays | {"preds": preds}, **static_options)
        return jmae.compute(jmae.merge(state, axis=(0, 1)))

    errors = arrays["preds"].astype(np.float64) - arrays["target"]
    is_included = np.isfinite(errors) & (arrays["groups"] >= 0)[:, None, None]
    errors = np.where(is_included, errors, 0)
    normalized_weights = is_included * arrays["weights"].astype(np.float64)
    normalized_weights /= normalized_weights.sum()
    expected = (
        normalized_weights
        if statistic == "bias"
        else normalized_weights * errors / np.sqrt(np.sum(normalized_weights * errors**2))
    )
    with use_platform_kernels(platform):
        assert_close(jax.jit(jax.grad(compute_loss))(arrays["preds"]), expected)


def test_gradients_when_all_errors_are_zero_or_masked():
    ones = jnp.ones(4)
    for statistic, expected in [("rmse", 0), ("bias", 0.25)]:
        compute_gradient = jax.grad(compute_statistic, 1)
        assert_close(compute_gradient(statistic, ones, ones), [expected] * 4)
        assert_close(compute_gradient(statistic, ones, jnp.nan * ones, mask=ones < 0), [0] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("statistic", ["rmse", "bias"])
def test_forward_reverse_and_second_order_derivatives(statistic):
    with jax.enable_x64():
        preds, target, weights = (
            jnp.asarray(make_normal_array(5, seed=i), float) for i in range(3)
        )
        primals = preds, target.at[0].set(preds[0]), abs(weights) + 0.1
        check_grads(
            lambda p, t, w: compute_statistic(statistic, p, t, weights=w),
            primals,
            order=2,
            eps=1e-6,
        )


@pytest.mark.parametrize("statistic", ["mse", "MAE", (), ("mae", "mae"), None, 1])
def test_unknown_statistic_raises(statistic):
    for constructor in (jmae.init, jmae.Metric):
        with pytest.raises(ValueError, match=r"statistic must be one of \['mae', 'rmse', 'bias'\]"):
            constructor(statistic=statistic)


def test_combining_different_statistics_raises():
    mae, rmse, _ = jmae.init(statistic=STATISTICS).values()
    for merge_states in (jmae.merge, lambda a, b: a + b):
        with pytest.raises(ValueError, match=r"different statistics: \['mae', 'rmse'\]"):
            merge_states(mae, rmse)
    with pytest.raises(ValueError, match="measures 'rmse'"):
        jmae.Metric().update(rmse, [1], [0])


def test_host_target_is_copied_once_for_a_tree_of_states():
    errors = make_normal_array(1000)
    states = {name: jmae.init(statistic=STATISTICS) for name in ("all", "first")}
    masks = {"all": None, "first": np.arange(1000) < 10}
    make_jaxpr = jax.make_jaxpr(lambda preds: jmae.update(states, preds, errors, mask=masks))
    constants = [x for x in make_jaxpr(errors).consts if x.shape == errors.shape]
    assert sorted(x.dtype.name for x in constants) == ["bool", "float32"]


@pytest.mark.parametrize("neighbor", [0, 1, np.nan, np.inf])
def test_out_of_range_square_is_flagged_for_any_adjacent_value(neighbor):
    # The square of 2**-70 is an exact subnormal, and that of 1e-30 rounds to 0.
    errors = np.float32([[2.0**-70, 1e-30, 1e30, 0, neighbor]])
    state = jmae.update(jmae.init(5, statistic="rmse"), errors, np.zeros_like(errors))
    tiny = np.finfo(np.float32).tiny
    np.testing.assert_array_equal(state.sum, [tiny, tiny, -np.inf, 0, neighbor])
