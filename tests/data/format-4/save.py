"""How the files beside this one were made. Run it with commit 434cbd5 installed.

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
import optax
import orbax.checkpoint as ocp
import torch
from flax import nnx
from flax.training import train_state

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
CLUSTERS = {
    "text": [*"abcdabce"],
    "integers": [0, -1, 2**40, 7, 0, 3, 3, -(2**33)],
    "floats": [0.5, 0.1, 2.0, 0.5, 1e-3, 7.25, 0.1, 3.0],
    "dates": [datetime.date(2026, 1, 1 + day % 5) for day in range(8)],
}
SCORED_BY = {
    "dates": CLUSTERS["dates"],
    "flags": ERRORS > 4,
    "listed flags": (ERRORS > 4).tolist(),
    "pairs": np.fromiter(zip("aabbccdd", [1, 2] * 4, strict=True), object),
}


class TrainState(train_state.TrainState):
    metrics: dict


def add(state, errors, **options):
    return jmae.update(state, errors, 0 * errors, **options)


def save(name, value):
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(value))


def save_checkpoints(name, tree):
    (HERE / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(tree))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(HERE / f"{name}.orbax", tree)


def save_every_way(name, tree):
    save(name, tree)  # With JAX's arrays in it.
    save_checkpoints(name, jax.device_get(tree))


def save_states():
    turning, key = jmae.Metric(period=360, skip_missing=True), jax.random.key(0)
    merging = jax.pmap(lambda x: add(jmae.init(), x, axis_name="d"), "d", out_axes=None)
    states = {
        "mae": add(jmae.init(), ERRORS),
        "merged": jax.device_put(jax.device_get(merging(ERRORS.reshape(4, 2)))),
        "rmse": add(jmae.init(statistic="rmse"), ERRORS),
        "bias": add(jmae.init(statistic="bias"), -ERRORS),  # The errors -1 to -8.
        "named": NAMED.update(NAMED.init(), **BATCH),
        "period": turning.update(turning.init(), 360 - ERRORS, 0 * ERRORS),
        "bootstrap": jmae.bootstrap.update(
            jmae.bootstrap.init(50, NAMED_RMSE), key, **BATCH, clusters=range(4)
        ),
        "scored": {
            name: jmae.score(ERRORS, 0 * ERRORS, by={"key": keys})
            for name, keys in SCORED_BY.items()
        },
        "clustered": {
            name: jmae.bootstrap.update(
                jmae.bootstrap.init(50), key, ERRORS, 0 * ERRORS, clusters=clusters
            )
            for name, clusters in CLUSTERS.items()
        },
        "drawn": jmae.bootstrap.update(jmae.bootstrap.init(50), key, 2 * ERRORS, ERRORS),
    }
    save_every_way("states", states)
    save("metrics", [NAMED, turning, NAMED_RMSE])
    kinds = [states["rmse"], states["period"], states["named"]["bias"], states["bootstrap"]]
    save("types", list(map(type, kinds)))

    metrics = {name: states[name] for name in ("named", "rmse", "mae")}
    parts = {"apply_fn": None, "params": {"w": ERRORS}, "tx": optax.sgd(1), "metrics": metrics}
    save_checkpoints("train_state", jax.device_get(TrainState.create(**parts)))


def save_adapters():
    for suffix, metric in [("", NAMED_RMSE), ("-plain", jmae.Metric(2))]:
        batch = BATCH | {"valid": np.ones(4)}
        in_nnx = jmae.nnx.MeanAbsoluteError(metric, mask="valid")
        in_nnx.update(**batch)
        save(f"nnx{suffix}", in_nnx)
        save_checkpoints(f"nnx{suffix}", jax.device_get(nnx.to_pure_dict(nnx.state(in_nnx))))
        clu = jmae.clu.MeanAbsoluteError.configure(metric, mask="valid")
        save_every_way(f"clu{suffix}", clu.from_model_output(**batch))
    clu = jmae.clu.MeanAbsoluteError.configure(NAMED_RMSE).from_model_output(**BATCH)
    save("clu-state", [clu.state, type(clu.state)])

    in_torch = jmae.torch.MeanAbsoluteError(2)
    in_torch.update(torch.tensor(BATCH["preds"]), torch.zeros(4, 2))
    save("torch", in_torch)

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False)])
    by_part = jmae.Metric({"part": ["x", "y"]}, statistic="rmse", period=360)
    model.compile("sgd", "mse", metrics=[jmae.keras.MeanAbsoluteError(by_part, name="turn")])
    model.evaluate(BATCH["target"], BATCH["preds"], verbose=0)
    model.save(HERE / "model.keras")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    save_states()
    save_adapters()
