"""Tests `jmae.clu` against CLU."""

import pickle

import jax
import jax.numpy as jnp
import pytest
from clu import metrics
from helpers import assert_close, assert_totals, make_mesh
from jax.sharding import PartitionSpec as P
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


def make_collection_class():
    return metrics.Collection.create(
        mae=jmae.clu.MeanAbsoluteError.configure(**INIT_KWARGS, **STATIC_OPTIONS, **KEYWORDS),
        weight=metrics.Average.from_output("w"),
    )


def test_metric_in_a_collection():
    collection_class = make_collection_class()
    run_step = jax.jit(
        lambda accumulated, batch: accumulated.merge(
            collection_class.single_from_model_output(**batch)
        )
    )
    accumulated = collection_class.empty()
    for batch in split_batch(RENAMED_ARRAYS):
        accumulated = run_step(accumulated, batch)
    assert_close(accumulated.compute()["mae"], EXPECTED_MAE)
    assert_close(accumulated.compute()["weight"], ARRAYS["weights"].mean(dtype=float))


@pytest.mark.parametrize("map_kind", ["pmap", "shard_map"])
def test_gather_across_devices(map_kind):
    collection_class = make_collection_class()

    def gather_metrics(batch):
        return collection_class.gather_from_model_output(**batch)

    accumulated = collection_class.empty()
    for batch in split_batch(RENAMED_ARRAYS):
        if map_kind == "pmap":
            split_arrays = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)
            gathered = jax.pmap(gather_metrics, "batch", devices=jax.devices("cpu"))(
                split_arrays
            ).unreplicate()
        else:
            mapped_function = jax.shard_map(
                gather_metrics,
                mesh=make_mesh(batch=4),
                in_specs=P("batch"),
                out_specs=P(),
                check_vma=False,
            )
            gathered = jax.jit(mapped_function)(batch)
        accumulated = accumulated.merge(gathered)
    assert_close(accumulated.compute()["mae"], EXPECTED_MAE)


def test_from_fun_and_class_caching():
    metric_class = jmae.clu.MeanAbsoluteError.configure(2)
    assert metric_class is jmae.clu.MeanAbsoluteError.configure(2)
    scaled_class = metric_class.from_fun(lambda out, **_: {"preds": 2 * out, "target": out})
    batch_metric = scaled_class.from_model_output(
        out=jnp.array([[1, 2], [9, 9]]), mask=jnp.array([1, 0])
    )
    assert_close(scaled_class.empty().merge(batch_metric).compute(), [1, 2])


def test_usage_errors_name_the_fix_and_metrics_pickle():
    metric_class = jmae.clu.MeanAbsoluteError.configure(jmae.Metric(period=10), target="y")
    with pytest.raises(TypeError, match=r"configure\(preds='logits'"):
        metric_class.from_output("logits")
    with pytest.raises(TypeError, match="must return a dict"):
        metric_class.from_fun(lambda out: out).from_model_output(out=jnp.ones(2))
    for pickled_class in (metric_class, jmae.clu.MeanAbsoluteError):
        batch_metric = pickled_class.from_model_output(preds=[3], y=[0], target=[0])
        assert_totals(batch_metric.merge(pickle.loads(pickle.dumps(batch_metric))).state, (6, 2))
