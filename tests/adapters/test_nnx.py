"""Tests `jmae.nnx` against Flax NNX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, assert_totals, compute_reference
from renamed_batch import (
    ARRAYS,
    EXPECTED_MAE,
    INIT_KWARGS,
    KEYWORDS,
    RENAMED_ARRAYS,
    STATIC_OPTIONS,
    split_batch,
)

import jmae


@pytest.mark.parametrize("is_jitted", [False, True])
def test_metric_in_a_multi_metric(is_jitted):
    transform = nnx.jit if is_jitted else lambda f: f
    multi_metric = nnx.MultiMetric(
        by_site=jmae.nnx.MeanAbsoluteError(**INIT_KWARGS, **STATIC_OPTIONS, **KEYWORDS),
        overall=jmae.nnx.MeanAbsoluteError(preds="y_hat", target="y", skip_missing=True),
        loss=nnx.metrics.Average("loss"),
    )
    run_step = transform(
        lambda multi_metric, batch: multi_metric.update(**batch, loss=jnp.ones(1), groups=7)
    )
    for _ in range(2):
        for batch in split_batch(RENAMED_ARRAYS):
            run_step(multi_metric, batch)
        values = multi_metric.compute()
        assert_close(values["by_site"], EXPECTED_MAE)
        assert_close(
            values["overall"],
            compute_reference(ARRAYS["preds"], ARRAYS["target"], skip_missing=True),
        )
        assert values["loss"] == 1
        multi_metric.reset()
        assert np.isnan(multi_metric.compute()["overall"])


def test_metric_under_vmap():
    stacked = nnx.vmap(jmae.nnx.MeanAbsoluteError, axis_size=2)()
    preds, mask = jnp.array([[1.0, 3], [5, 99]]), jnp.array([[1, 1], [1, 0]])
    nnx.vmap(lambda metric, p, m: metric.update(preds=p, target=0 * p, mask=m))(
        stacked, preds, mask
    )
    assert_close(stacked.compute(), [2, 5])
    assert_totals(jmae.merge(stacked.state, axis=0), (9, 3))
    stacked.reset()
    assert_close(stacked.compute(), [np.nan, np.nan])


def test_labels_are_preserved_under_nnx_jit():
    metric = jmae.nnx.MeanAbsoluteError(jmae.Metric({"part": ["x", "y"]}, statistic="bias"))
    nnx.jit(lambda metric, x: metric.update(preds=x, target=0 * x))(metric, jnp.array([1, -2]))
    assert jmae.table(metric.state).to_dict() == {"bias/x": 1, "bias/y": -2}


def test_passing_the_metric_instead_of_its_state_raises():
    metric = jmae.nnx.MeanAbsoluteError()
    for function in (jmae.table, jmae.compute, lambda x: jmae.plot({"a": [x]})):
        with pytest.raises(TypeError, match=r"MeanAbsoluteError.*Pass its \.state"):
            function(metric)


def test_fetched_states_remain_valid_after_donation():
    run_step = nnx.jit(lambda metric, x: metric.update(preds=x, target=0 * x), donate_argnums=0)
    metric, history = jmae.nnx.MeanAbsoluteError(), []
    for error in (1.0, 3.0, 5.0):
        run_step(metric, jnp.array([error]))
        history.append(jax.device_get(metric.state))
    assert_close(jmae.compute(history), [1, 2, 3])

    # JAX 0.11 doesn't donate an array that a fetched NumPy view refers to, so make a new state.
    run_step(metric, jnp.array([7.0]))
    donated = metric.state
    run_step(metric, jnp.array([7.0]))
    assert donated.sum.is_deleted()
