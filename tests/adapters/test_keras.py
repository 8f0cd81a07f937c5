"""Tests `jmae.keras` against Keras on its JAX backend."""

import subprocess
import sys

import jax.numpy as jnp
import keras
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_totals, compute_reference, make_normal_array

import jmae
from jmae.keras import MeanAbsoluteError

INPUTS, TARGETS = np.zeros((36, 2), np.float32), np.float32([1] * 32 + [10] * 4)


def make_zero_model(**metrics):
    """Returns a compiled model that predicts 0 for `INPUTS`."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse", **metrics)
    return model


def evaluate_model(model, x=INPUTS, y=TARGETS, **options):
    return model.evaluate(x, y, batch_size=32, verbose=0, return_dict=True, **options)


@pytest.fixture
def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    yield
    keras.mixed_precision.set_global_policy("float32")


def test_uneven_batches_of_1d_targets_with_and_without_weights():
    model = make_zero_model(
        metrics=[MeanAbsoluteError()], weighted_metrics=[MeanAbsoluteError(name="weighted")]
    )
    logs = evaluate_model(model, sample_weight=np.where(TARGETS > 1, 8.0, 1.0))
    assert (logs["mean_absolute_error"], logs["weighted"]) == (2, 5.5)


def test_fit_resets_each_epoch_and_can_be_monitored():
    early_stopping = keras.callbacks.EarlyStopping("mean_absolute_error", patience=1)
    model = make_zero_model(metrics=[MeanAbsoluteError()])
    history = model.fit(INPUTS, TARGETS, epochs=5, verbose=0, callbacks=[early_stopping]).history
    assert history["mean_absolute_error"] == [2, 2]


def test_early_stopping_on_a_bias_requires_a_mode():
    model = make_zero_model(metrics=[MeanAbsoluteError(jmae.Metric(statistic="bias"))])
    with pytest.raises(ValueError, match="mode="):
        model.fit(
            INPUTS, TARGETS, verbose=0, callbacks=[keras.callbacks.EarlyStopping("mean_bias_error")]
        )


@pytest.mark.usefixtures("mixed_precision")
def test_mixed_precision():
    metric = MeanAbsoluteError()
    model = make_zero_model(metrics=[metric])
    x = make_normal_array(3001, 2)
    y = make_normal_array(3001, seed=1)
    expected = compute_reference(model.predict(x, verbose=0)[:, 0], y)
    # Within one program, XLA may keep the predictions in higher precision than `predict` returns.
    assert_close(evaluate_model(model, x, y)["mean_absolute_error"], expected, rtol=1e-3)
    assert metric.state.totals()[1] == 3001


def test_data_parallel_on_four_devices():
    with keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu")).scope():
        metric = MeanAbsoluteError()
        assert evaluate_model(make_zero_model(metrics=[metric]))["mean_absolute_error"] == 2
        assert len(metric.state.sum.devices()) == 4
    assert_totals(metric.state, (72, 36))


def test_model_is_saved_and_loaded(tmp_path):
    metric = jmae.Metric(period=11)
    make_zero_model(metrics=[MeanAbsoluteError(metric, name="periodic")]).save(
        tmp_path / "model.keras"
    )
    assert evaluate_model(keras.saving.load_model(tmp_path / "model.keras"))["periodic"] == 1


@pytest.mark.parametrize(
    "metric",
    [jmae.Metric((2, 3), dtype="float32"), jmae.Metric({"z": [3, 1], "a": ["x"]}, groups=2)],
)
def test_config_round_trips_the_metric(metric):
    config = keras.saving.serialize_keras_object(MeanAbsoluteError(metric))
    assert keras.saving.deserialize_keras_object(config).metric == metric


@pytest.mark.parametrize(("target_shape", "preds_shape", "weights_shape"), [
    ((4,), (4, 1), (4,)),
    ((4, 1), (4,), (4, 1)),
    ((4, 3), (4, 3), (4,)),
    ((4, 3), (4, 3), ()),
    ((4, 5, 3), (4, 5, 3), (4, 1)),
    ((4, 5, 1), (4, 5), None),
])  # fmt: skip
def test_shapes_are_broadcast_as_in_keras(target_shape, preds_shape, weights_shape):
    arrays = (
        make_normal_array(*target_shape),
        make_normal_array(*preds_shape, seed=1),
        None if weights_shape is None else abs(make_normal_array(*weights_shape)),
    )
    jmae_metric, keras_metric = MeanAbsoluteError(), keras.metrics.MeanAbsoluteError()
    assert_close(jmae_metric(*arrays), keras_metric(*arrays), rtol=1e-5)


def test_keras_mask_excludes_padding():
    inputs = keras.Input((3,), dtype="int32")
    model = keras.Model(inputs, keras.layers.Embedding(2, 1, "zeros", mask_zero=True)(inputs))
    model.compile(loss="mse", metrics=[MeanAbsoluteError()])
    logs = evaluate_model(model, np.array([[1, 1, 0]]), np.float32([[1, 3, 99]]))
    assert logs["mean_absolute_error"] == 2


def test_non_jax_backend_raises_with_the_fix(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    script = "import jmae.keras; jmae.keras.MeanAbsoluteError()"
    result = subprocess.run([sys.executable, "-c", script], text=True, capture_output=True)
    assert "Set KERAS_BACKEND=jax" in result.stderr


def test_target_is_the_first_argument():
    metric = MeanAbsoluteError(jmae.Metric(skip_missing=True))
    assert metric(jnp.array([jnp.nan, 1]), jnp.array([5.0, 3])) == 2


def test_rmse_and_bias_have_their_own_default_names(tmp_path):
    metrics = [MeanAbsoluteError(jmae.Metric(statistic=name)) for name in ("rmse", "bias")]
    make_zero_model(metrics=metrics).save(tmp_path / "model.keras")
    logs = evaluate_model(keras.saving.load_model(tmp_path / "model.keras"))
    assert_close([logs["root_mean_squared_error"], logs["mean_bias_error"]], [12**0.5, -2])


@pytest.mark.parametrize("labels", [
    pd.date_range("2026-01-01", periods=1),
    pd.date_range("2026-01-01", periods=1, tz="Europe/Oslo"),
    pd.to_timedelta([6], "h"),
    np.array([1], "M8[ns]"),
    np.float32([0.1]),
])  # fmt: skip
def test_labels_without_a_json_type_are_saved(labels, tmp_path):
    metric = jmae.Metric({"when": labels})
    make_zero_model(metrics=[MeanAbsoluteError(metric)]).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert evaluate_model(model)["mean_absolute_error"] == 2
    assert model.metrics[1].metrics[0].metric == metric


def make_model_with_several_metrics():
    rmse = MeanAbsoluteError(jmae.Metric(statistic="rmse"), name="val/rmse")
    metrics = [MeanAbsoluteError(), rmse, keras.metrics.MeanAbsoluteError()]
    model = make_zero_model(metrics=metrics)
    evaluate_model(model, y=0 * TARGETS)  # This builds the compiled metrics.
    return model, metrics


def test_state_tree_has_separate_totals_for_each_metric():
    model, _ = make_model_with_several_metrics()
    evaluate_model(model)
    restored, (mae, rmse, keras_mae) = make_model_with_several_metrics()
    restored.set_state_tree({"metrics_variables": model.get_state_tree()["metrics_variables"]})
    assert_totals(mae.state, (72, 36))
    assert_totals(rmse.state, (432, 36))
    assert keras_mae.result() == 2


def test_orbax_checkpoint_of_a_model_with_several_metrics(tmp_path):
    model, _ = make_model_with_several_metrics()
    callback = keras.callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False)
    model.fit(INPUTS, TARGETS, verbose=0, callbacks=[callback])
    logs = evaluate_model(keras.saving.load_model(str(tmp_path)))
    assert_close([logs["mean_absolute_error"], logs["val/rmse"]], [2, 12**0.5])
