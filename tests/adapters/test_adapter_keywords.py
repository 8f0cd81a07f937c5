"""Tests the arguments and keywords that the NNX and CLU adapters have in common."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, make_normal_array

import jmae


@pytest.fixture(params=["nnx", "clu"])
def score_with_adapter(request):
    """Returns a function that scores one batch with the NNX or the CLU adapter."""

    def score_with_nnx(adapter_kwargs, **arrays):
        metric = jmae.nnx.MeanAbsoluteError(**adapter_kwargs)
        metric.update(**arrays)
        return metric.compute()

    def score_with_clu(adapter_kwargs, **arrays):
        return (
            jmae.clu.MeanAbsoluteError.configure(**adapter_kwargs)
            .from_model_output(**arrays)
            .compute()
        )

    return score_with_clu if request.param == "clu" else score_with_nnx


@pytest.mark.parametrize("make_container", [list, np.array, jnp.array])
def test_float_mask_includes_nonzero_elements(score_with_adapter, make_container):
    assert (
        score_with_adapter(
            {}, preds=[1, 9, 3], target=[0, 0, 0], mask=make_container([1.0, 0.0, 0.5])
        )
        == 2
    )


@pytest.mark.parametrize("keyword", ["weight", "sample_weight", "sample_weights"])
def test_weights_under_an_unconfigured_keyword_raise(score_with_adapter, keyword):
    batch = {"preds": [1, 9], "target": [0, 0], keyword: [1, 0]}
    with pytest.raises(TypeError, match=f"weights='{keyword}'"):
        score_with_adapter({}, **batch)
    assert (
        score_with_adapter({"weights": keyword}, **batch),
        score_with_adapter({"weights": None}, **batch),
    ) == (1, 5)


def test_metric_as_the_num_outputs_argument(score_with_adapter):
    metric = jmae.Metric(groups={"month": [3, 1]}, period=360)
    batch = {"preds": [350, 5], "target": [0, 0], "month": jnp.array([1, 3])}
    assert_close(score_with_adapter({"num_outputs": metric, "groups": "month"}, **batch), [5, 10])
    with pytest.raises(TypeError, match="With a Metric"):
        score_with_adapter({"num_outputs": metric, "skip_missing": True}, **batch)


def test_configured_keyword_is_required(score_with_adapter):
    x = make_normal_array(3)
    for adapter_kwargs in ({"target": "labels"}, {"mask": "valid"}, {"num_groups": 3}):
        with pytest.raises(TypeError, match=r"keyword.*\['preds', 'target'\]"):
            score_with_adapter(adapter_kwargs, preds=x, target=x)
    with pytest.raises(ValueError, match="num_groups"):
        score_with_adapter({"groups": "site"}, preds=x, target=x, site=[0, 0, 0])


@pytest.mark.parametrize("adapter", ["nnx", "clu"])
def test_calling_the_class_with_arrays_raises(adapter):
    metric_class, x = getattr(jmae, adapter).MeanAbsoluteError, make_normal_array(3)
    with pytest.raises(TypeError, match="mean_absolute_error"):
        metric_class(x, x)


def test_adapter_accepts_exactly_one_statistic(score_with_adapter):
    batch = {"preds": [3, -4], "target": [0, 0]}
    assert score_with_adapter({"num_outputs": jmae.Metric(statistic="bias")}, **batch) == -0.5
    assert_close(score_with_adapter({"statistic": "rmse"}, **batch), 12.5**0.5)
    with pytest.raises(ValueError, match="one statistic"):
        score_with_adapter({"statistic": ("mae", "rmse")}, **batch)


def test_new_pickles_name_only_public_modules():
    metric = jmae.Metric({"part": ["x"]}, statistic="rmse", period=9)
    clu_metric = jmae.clu.MeanAbsoluteError.configure(metric, target="y").empty()
    pickled = pickle.dumps([clu_metric, jmae.nnx.MeanAbsoluteError(metric, target="y")])
    assert b"jmae._" not in pickled
    restored, nnx_metric = pickle.loads(pickled)
    assert jax.tree.structure(restored) == jax.tree.structure(clu_metric)
    nnx_metric.update(preds=[8], y=[0])
    assert_close(nnx_metric.compute(), [1])
