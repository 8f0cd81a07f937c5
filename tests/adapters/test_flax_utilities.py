"""Tests states with the `pmap` reductions and utilities that Flax's examples use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import jax_utils
from flax.training.common_utils import get_metrics
from helpers import add_errors, assert_close, assert_totals

import jmae


@pytest.mark.parametrize("sum_devices", [jax.lax.psum, jmae.merge])
@pytest.mark.parametrize("sum_steps", [jnp.sum, np.sum])
def test_reduction_as_in_the_flax_examples(sum_devices, sum_steps):
    def run_step(state, errors):
        return {"mae": sum_devices(add_errors(state, errors), axis_name="batch")}

    run_step = jax.pmap(run_step, "batch", in_axes=(None, 0), backend="cpu")
    step_outputs = [run_step(jmae.init(), np.full((4, 2), error, np.float32)) for error in (9, 1)]
    state = jax.tree.map(sum_steps, jax.device_get(get_metrics(step_outputs)))["mae"]
    assert_close(jmae.compute(state), 5)
    assert repr(state) == "State(mae=5, count=16)"
    assert_totals(add_errors(state, np.ones(2)) + state, (162, 34))

    copies = [run_step(state, np.ones((4, 2), np.float32))]
    assert np.isnan(jmae.compute(jax.tree.map(sum_steps, get_metrics(copies)))["mae"])


def test_unreplicated_state_reports_per_device_data():
    errors = np.ones((4, 2), np.float32)

    def format_unreplicated(run_step):
        stacked = jax.pmap(run_step, "batch", backend="cpu")(errors)
        return repr(jax_utils.unreplicate(stacked))

    assert "one device's data" in format_unreplicated(lambda x: add_errors(jmae.init(), x))
    assert "merge(stack, axis=0)" in format_unreplicated(
        lambda x: add_errors(add_errors(jmae.init(), x), x)
    )
    for run_step in (
        lambda x: add_errors(jmae.init(), x, axis_name="batch"),
        lambda x: jax.lax.psum(add_errors(jmae.init(), x), "batch"),
        lambda x: jmae.merge(jax.lax.all_gather(add_errors(jmae.init(), x), "batch"), axis=0),
    ):
        assert format_unreplicated(run_step) == "State(mae=1, count=8)"
    stacked = jax.pmap(lambda x: add_errors(jmae.init(), x), backend="cpu")(errors)
    assert "one device&#x27;s data" in stacked._repr_html_()
    assert repr(jmae.merge(stacked, axis=0)) == "State(mae=1, count=8)"


def test_pmean_gives_the_result_over_all_devices():
    def run_step(errors):
        return jax.lax.pmean(add_errors(jmae.init(), errors, mask=errors > 0), "batch")

    errors = np.array([[1, 0], [2, 3], [0, 0], [6, 0]], np.float32)
    state = jax_utils.unreplicate(jax.pmap(run_step, "batch", backend="cpu")(errors))
    assert repr(state).startswith("State(mae=3, count=1)  # ")
    assert "right if each device has its own model, and after lax.pmean" in repr(state)
