"""How the files beside this one were made. Run it with commit 91ed0bc installed.

Unless it is marked otherwise, each state holds the errors 1 to 8.
"""

import datetime
import os
import pickle
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import flax.serialization
import jax
import keras
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import torch
from flax import nnx

import jmae
import jmae.keras

HERE = Path(__file__).resolve().parent
ERRORS = np.arange(1, 9, dtype=np.float32)
NAMES = {"outputs": {"part": ["x", "y"]}, "groups": {"store": ["north", "south"]}}
NAMED = jmae.Metric(**NAMES, statistic=("mae", "rmse", "bias"))
NAMED_RMSE = jmae.Metric(**NAMES, statistic="rmse", period=360)
BATCH = {
    "preds": ERRORS.reshape(4, 2),
    "target": np.zeros((4, 2), np.float32),
    "groups": ["north", "north", "south", "south"],
}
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


def make_key(level):
    return pd.MultiIndex.from_product([["a", "b"], level], names=["series", "level"])


def save_pickle(name, value):
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(value))


def save_checkpoints(name, tree):
    (HERE / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(tree))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(HERE / f"{name}.orbax", tree)


def save_pickle_and_checkpoints(name, tree):
    save_pickle(name, tree)
    save_checkpoints(name, jax.device_get(tree))


def save_states():
    periodic = jmae.Metric(period=360, skip_missing=True)
    states = {
        "mae": jmae.update(jmae.init(), ERRORS, 0 * ERRORS),
        "named": NAMED.update(NAMED.init(), **BATCH),
        "period": periodic.update(periodic.init(), 360 - ERRORS, 0 * ERRORS),
        "bootstrap": jmae.bootstrap.update(
            jmae.bootstrap.init(50, NAMED_RMSE), jax.random.key(0), **BATCH, clusters=range(4)
        ),
    }
    save_pickle_and_checkpoints("states", states)
    save_pickle("metrics", [NAMED, periodic, NAMED_RMSE])
    save_pickle("table", jmae.table(states["named"]))


def save_multiindex_states():
    states = {
        name: jmae.score(ERRORS, 0 * ERRORS, by={"key": make_key(level)})
        for name, level in LEVELS.items()
    }
    save_pickle_and_checkpoints("multiindex", states)

    # Each of the 8 tuples is one cluster.
    resampled = {name: jmae.bootstrap.resample(state, "key", 50) for name, state in states.items()}
    save_pickle_and_checkpoints("multiindex-resampled", resampled)


def save_resampled_bootstraps():
    by = {"series": [*"aabbccdd"], "horizon": [1, 2] * 4}
    models = {"old": 2 * ERRORS, "new": ERRORS}  # "old" holds the errors 2 to 16.
    bootstraps = jmae.bootstrap.resample(jmae.score(models, 0 * ERRORS, by=by), "series", 50)
    save_pickle_and_checkpoints("resampled", bootstraps)
    save_pickle("paired-table", jmae.table(bootstraps["new"], baseline=bootstraps["old"]))


def save_adapters():
    batch = BATCH | {"valid": np.ones(4)}
    nnx_metric = jmae.nnx.MeanAbsoluteError(NAMED_RMSE, mask="valid")
    nnx_metric.update(**batch)
    save_pickle("nnx", nnx_metric)
    save_checkpoints("nnx", jax.device_get(nnx.to_pure_dict(nnx.state(nnx_metric))))

    clu_class = jmae.clu.MeanAbsoluteError.configure(NAMED_RMSE, mask="valid")
    save_pickle_and_checkpoints("clu", clu_class.from_model_output(**batch))

    torch_metric = jmae.torch.MeanAbsoluteError(2)
    torch_metric.update(torch.tensor(BATCH["preds"]), torch.zeros(4, 2))
    save_pickle("torch", torch_metric)


def make_keras_metrics():
    by_part = jmae.Metric({"part": ["x", "y"]}, statistic="rmse", period=360)
    return [jmae.keras.MeanAbsoluteError(by_part, name="turn"), jmae.keras.MeanAbsoluteError()]


def make_keras_model(metrics):
    """The kernel is [[1, 2], [3, 4]], and training on zeros leaves it so."""
    dense = keras.layers.Dense(2, use_bias=False, name="dense")
    model = keras.Sequential([keras.Input((2,)), dense], name="model")
    model.set_weights([ERRORS[:4].reshape(2, 2)])
    model.compile("sgd", "mse", metrics=metrics)
    return model


def save_keras_models():
    x, y = BATCH["target"], BATCH["preds"]
    model = make_keras_model(make_keras_metrics())
    model.fit(x, y, verbose=0)
    model.save(HERE / "model.keras")
    model.save_weights(HERE / "model.weights.h5")

    # This callback fails on a model with two jmae metrics.
    callback = keras.callbacks.OrbaxCheckpoint(str(HERE / "keras.orbax"), save_on_background=False)
    make_keras_model(make_keras_metrics()[:1]).fit(x, y, verbose=0, callbacks=[callback])


if __name__ == "__main__":
    save_states()
    save_multiindex_states()
    save_resampled_bootstraps()
    save_adapters()
    save_keras_models()
    for marker_path in HERE.rglob("commit_success.txt"):  # Orbax writes an absolute path there.
        marker_path.write_text("")
