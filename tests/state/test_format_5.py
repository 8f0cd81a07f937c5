"""Tests that every object saved by jmae 0.5 is restored unchanged and accepts another batch.

tests/data/format-5/save.py defines the contents of each file.
"""

import datetime
import pickle
import shutil

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from flax import nnx
from helpers import ROOT, add_errors, assert_close, assert_totals

import jmae

DATA_DIRECTORY = ROOT / "tests/data/format-5"
parametrize_serializers = pytest.mark.parametrize("serializer", ["pickle", "msgpack", "orbax"])

ERRORS = np.arange(1, 9, dtype=np.float32)
AXIS_LABELS = {"outputs": {"part": ["x", "y"]}, "groups": {"store": ["north", "south"]}}
NAMED_METRIC = jmae.Metric(**AXIS_LABELS, statistic=("mae", "rmse", "bias"))
NAMED_RMSE_METRIC = jmae.Metric(**AXIS_LABELS, statistic="rmse", period=360)
PERIODIC_METRIC = jmae.Metric(period=360, skip_missing=True)
SAVED_BATCH = {
    "preds": ERRORS.reshape(4, 2),
    "target": np.zeros((4, 2)),
    "groups": ["north", "north", "south", "south"],
}
NEXT_BATCH = {"preds": [[1, -1]], "target": [[0, 0]], "groups": ["south"]}
EXPECTED_RMSE_TOTALS = [[10, 20], [75, 101]], [[2, 2], [3, 3]]

MONTHS = ["Jan", "Feb", "Mar", "Apr"]
LEVELS = {
    "text": pd.Index([*"wxyz"]),
    "integers": pd.Index([-1, 0, 7, 2**40]),
    "times": pd.date_range("2026-01-01", periods=4),
    "nanoseconds": pd.date_range("2026-01-01", periods=4, freq="ns"),
    "zoned_times": pd.date_range("2026-01-01", periods=4, tz="Europe/Oslo"),
    "dates": pd.Index([datetime.date(2026, 1, day) for day in range(1, 5)]),
    "durations": pd.to_timedelta([6, 12, 18, 24], "h"),
    "periods": pd.period_range("2026-01", periods=4, freq="M"),
    "float64": pd.Index([0.1, 0.5, 2.0, 7.3]),
    "float32": pd.Index(np.float32([0.1, 0.5, 2.0, 7.3])),
    "categorical": pd.CategoricalIndex(MONTHS, MONTHS, ordered=True),
}


def load_pickle(name):
    return pickle.loads((DATA_DIRECTORY / f"{name}.pickle").read_bytes())


def restore_checkpoint(name, serializer, template):
    path = DATA_DIRECTORY / f"{name}.{serializer}"
    if serializer == "msgpack":
        return flax.serialization.from_bytes(template, path.read_bytes())
    with ocp.StandardCheckpointer() as checkpointer:
        return jax.device_get(checkpointer.restore(path, template))


def restore_tree(name, serializer, template):
    if serializer == "pickle":
        return load_pickle(name)
    return restore_checkpoint(name, serializer, template)


@parametrize_serializers
def test_states_and_a_streamed_bootstrap(serializer):
    template = {"mae": jmae.init(), "named": NAMED_METRIC.init(), "period": PERIODIC_METRIC.init()}
    template["bootstrap"] = jmae.bootstrap.init(50, NAMED_RMSE_METRIC)
    restored = restore_tree("states", serializer, template)
    assert jax.tree.structure(restored) == jax.tree.structure(template)

    assert_totals(add_errors(restored["mae"], np.ones(4)), (40, 12))
    assert_totals(jmae.update(restored["period"], [350, 1], [10, np.nan]), (56, 9))
    named_states = NAMED_METRIC.update(restored["named"], **NEXT_BATCH)
    assert_totals(named_states["rmse"], EXPECTED_RMSE_TOTALS)
    assert jmae.table(named_states).to_dict()["bias/south/y"] == pytest.approx(13 / 3)

    key = jax.random.key(0)
    recomputed = jmae.bootstrap.update(template["bootstrap"], key, **SAVED_BATCH, clusters=range(4))
    actual, expected = (
        jmae.bootstrap.update(bootstrap, key, **NEXT_BATCH, clusters=[3])
        for bootstrap in (restored["bootstrap"], recomputed)
    )
    assert_totals(actual.estimate, EXPECTED_RMSE_TOTALS)
    assert_totals(actual.replicates, expected.replicates.totals())


def test_unpickled_metrics_equal_new_metrics():
    assert load_pickle("metrics") == [NAMED_METRIC, PERIODIC_METRIC, NAMED_RMSE_METRIC]


def make_multiindex_key(level):
    return pd.MultiIndex.from_product([["a", "b"], level], names=["series", "level"])


def score_by_level(level):
    return jmae.score(ERRORS, 0 * ERRORS, by={"key": make_multiindex_key(level)})


def make_multiindex_states():
    return {name: score_by_level(level) for name, level in LEVELS.items()}


@parametrize_serializers
def test_states_with_a_multiindex_key(serializer):
    new_states = make_multiindex_states()
    # 0.5 sorted a categorical level alphabetically, so its template has that order.
    template = jmae.reset(new_states | {"categorical": score_by_level(sorted(MONTHS))})
    restored = restore_tree("multiindex", serializer, template)
    for name, level in LEVELS.items():
        assert restored[name]._fields == template[name]._fields, name
        merged = jmae.table(restored[name] + new_states[name])
        expected = jmae.table(new_states[name]).to_dict()
        if (name, serializer) == ("float32", "pickle"):  # 0.5 saved that level as Python floats.
            labels = (
                f"mae/{series}, {number}" for series, number in make_multiindex_key(level).tolist()
            )
            expected = dict(zip(labels, expected.values(), strict=True))
        assert merged.to_dict() == expected, name
        assert merged.to_pandas()["count"].tolist() == [2] * 8, name

        # The errors 1 to 8 and 3 to 24 have the means 2 to 16.
        updated = jmae.update(
            restored[name], 3 * ERRORS, 0 * ERRORS, groups={"key": make_multiindex_key(level)}
        )
        expected = {label: 2 * value for label, value in merged.to_dict().items()}
        assert jmae.table(updated).to_dict() == expected, name


@parametrize_serializers
def test_bootstraps_resampled_over_a_multiindex_key(serializer):
    expected = {
        name: jmae.bootstrap.resample(state, "key", 50)
        for name, state in make_multiindex_states().items()
    }
    restored = restore_tree("multiindex-resampled", serializer, jmae.reset(expected))
    for name, bootstrap in restored.items():
        assert_totals(bootstrap.replicates, expected[name].replicates.totals(), rtol=0)
        updated = jmae.bootstrap.update(bootstrap, jax.random.key(0), [4.0], [0.0], clusters=["c"])
        assert_totals(updated.estimate, (40, 9))


@parametrize_serializers
def test_resampled_bootstraps(serializer):
    def resample_models(errors, series):
        by = {"series": series, "horizon": [1, 2] * (len(errors) // 2)}
        states = jmae.score({"old": 2 * errors, "new": errors}, 0 * errors, by=by)
        return jmae.bootstrap.resample(states, "series", 50)

    expected = resample_models(np.arange(1, 11, dtype=np.float32), [*"aabbccddee"])
    restored = restore_tree("resampled", serializer, jmae.reset(expected))
    merged = jmae.merge(restored, resample_models(np.float32([9, 10]), ["e", "e"]))
    updated = jmae.bootstrap.update(
        restored["new"],
        jax.random.key(0),
        [9.0, 10.0],
        [0.0, 0.0],
        groups=[1, 2],
        clusters=["e", "e"],
    )
    for bootstrap in (merged["new"], updated):
        assert_totals(bootstrap.estimate, ([25, 30], [5, 5]))
        assert_totals(bootstrap.replicates, expected["new"].replicates.totals())
    assert jmae.table(merged["new"], baseline=merged["old"]).to_dict() == {"mae/1": -5, "mae/2": -6}


def test_unpickled_tables():
    table = load_pickle("table")
    expected = jmae.table(NAMED_METRIC.update(NAMED_METRIC.init(), **SAVED_BATCH))
    assert type(table) is jmae.Table
    assert table.to_dict() == pytest.approx(expected.to_dict())
    assert (repr(table), table.html) == (repr(expected), expected.html)
    pd.testing.assert_frame_equal(table.to_pandas(), expected.to_pandas())

    paired_table = load_pickle("paired-table")
    frame = paired_table.to_pandas()
    assert frame["mae"].tolist() == [-4, -5]
    assert ((frame["low"] < frame["mae"]) & (frame["mae"] < frame["high"])).all()
    assert repr(paired_table).endswith("Each result is the difference from the baseline.")


@parametrize_serializers
def test_named_nnx_metric(serializer):
    if serializer == "pickle":
        metric = load_pickle("nnx")
    else:
        metric = jmae.nnx.MeanAbsoluteError(NAMED_RMSE_METRIC, mask="valid")
        template = nnx.to_pure_dict(nnx.state(metric))
        nnx.update(metric, restore_checkpoint("nnx", serializer, template))
    metric.update(**NEXT_BATCH, valid=[1])
    assert_totals(metric.state, EXPECTED_RMSE_TOTALS)


@parametrize_serializers
def test_named_clu_metric(serializer):
    metric_class = jmae.clu.MeanAbsoluteError.configure(NAMED_RMSE_METRIC, mask="valid")
    metric = restore_tree("clu", serializer, metric_class.empty())
    assert type(metric) is metric_class
    merged = metric.merge(metric_class.from_model_output(**NEXT_BATCH, valid=[1]))
    assert_totals(merged.state, EXPECTED_RMSE_TOTALS)


def test_torch_metric():
    torch = pytest.importorskip("torch")
    metric = load_pickle("torch")
    metric.update(torch.tensor([[4.0, 10.0]]), torch.zeros(1, 2))
    assert type(metric) is jmae.torch.MeanAbsoluteError
    assert metric.compute().tolist() == [4, 6]


@pytest.fixture
def keras():
    return pytest.importorskip("keras")


def make_keras_metrics():
    part_metric = jmae.Metric({"part": ["x", "y"]}, statistic="rmse", period=360)
    return [jmae.keras.MeanAbsoluteError(part_metric, name="turn"), jmae.keras.MeanAbsoluteError()]


def make_keras_model(keras, metrics):
    dense = keras.layers.Dense(2, use_bias=False, name="dense")
    model = keras.Sequential([keras.Input((2,)), dense], name="model")
    model.compile("sgd", "mse", metrics=metrics)
    return model


def evaluate_keras_model(model):
    """Evaluates `model` on one input, for which the saved kernel predicts [1, 2]."""
    return model.evaluate(np.array([[1.0, 0]]), np.array([[0.0, 359]]), verbose=0, return_dict=True)


@pytest.mark.parametrize("file_name", ["model.keras", "model.weights.h5"])
def test_keras_model_with_two_metrics(keras, file_name):
    model = make_keras_model(keras, make_keras_metrics())
    if file_name == "model.keras":
        model = keras.saving.load_model(DATA_DIRECTORY / file_name)
    else:
        model.load_weights(DATA_DIRECTORY / file_name)
    logs = evaluate_keras_model(model)
    assert_close(logs["turn"], [1, 3])
    assert logs["mean_absolute_error"] == 179


def test_keras_orbax_checkpoint_with_one_metric(keras, tmp_path):
    checkpoint_directory = shutil.copytree(DATA_DIRECTORY / "keras.orbax", tmp_path / "checkpoint")
    model = make_keras_model(keras, make_keras_metrics()[:1])
    model.load_weights(checkpoint_directory)
    for restored in (model, keras.saving.load_model(str(checkpoint_directory))):
        assert_close(evaluate_keras_model(restored)["turn"], [1, 3])


def test_utc_times_are_the_template_for_a_run_end_encoded_key_with_a_zone():
    times = pd.to_datetime(["2026-01-01 03:00", "2026-01-02 04:00"]).tz_localize("Europe/Oslo")
    template = jmae.score([1, 2], [0, 0], by={"t": times.tz_convert("UTC").tz_localize(None)})
    # 0.5 saved this key for `by={"t": pyarrow.compute.run_end_encode(pyarrow.array(times))}`.
    assert template._fields[-1] == "residue_mae_t_f1b58242"
