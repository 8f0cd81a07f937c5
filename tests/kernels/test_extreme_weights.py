"""Tests weights that are very large, very small or slightly negative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

import jmae


@pytest.mark.parametrize("scale", [1e-50, 1e-38, 1e-37, 1e-28, 1e30, 1e38, 1e50])
@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_extreme_weights_give_the_correct_result_or_nan(scale, to_array):
    state = jmae.update(jmae.init(), to_array([0.01, 0.03]), [0, 0], weights=[scale, 3 * scale])
    assert_close(jmae.compute(state), 0.025 if scale in (1e-28, 1e30) else np.nan)
    assert ("Rescale" in repr(state)) == (scale in (1e-37, 1e38, 1e-38, 1e50))


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("column_count", [1, 5000], ids=["small", "large"])
def test_cosine_of_a_polar_latitude_is_a_zero_weight(to_array, column_count):
    area_weights = np.cos(np.deg2rad(np.float32([-90, 0, 90])))
    errors = np.tile(np.float32([[9], [2], [9]]), column_count)
    batch = {
        "preds": to_array(errors),
        "target": to_array(0 * errors),
        "weights": to_array(area_weights),
    }
    assert area_weights[0] < 0
    assert_close(jmae.mean_absolute_error(**batch), 2)
    by_latitude = jmae.update(jmae.init(3), **batch, output_axes=0)
    assert_close(jmae.compute(by_latitude), [np.nan, 2, np.nan])
    assert "#" not in repr(by_latitude)
    assert_close(jmae.compute(jmae.merge(by_latitude, axis=0)), 2)


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_slightly_negative_weight_is_treated_as_zero(to_array):
    def compute_mae(preds):
        return jmae.mean_absolute_error(preds, [0, 0], weights=to_array([2e-7, -1e-7]))

    assert_close([compute_mae(to_array([1, 5])), compute_mae(to_array([1, np.nan]))], [1, 1])
    assert_close(jax.grad(compute_mae)(jnp.array([1, np.nan])), [1, 0])
