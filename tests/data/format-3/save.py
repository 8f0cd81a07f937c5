"""How the files beside this one were made. Run it with commit cf3001f installed.

Unless it is marked otherwise, each state holds the errors 1 to 8.
"""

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
from jax import lax

import jmae
import jmae.keras

HERE = Path(__file__).resolve().parent
ERRORS = np.arange(1, 9, dtype=np.float32)
NAMES = {"outputs": {"part": ["x", "y"]}, "groups": {"store": ["north", "south"]}}
BATCH = {
    "preds": ERRORS.reshape(4, 2),
    "target": np.zeros((4, 2), np.float32),
    "groups": ["north", "north", "south", "south"],
}


class TrainState(train_state.TrainState):
    metrics: dict


def add(state, errors, **options):
    return jmae.update(state, errors, 0 * errors, **options)


def first(tree):
    return jax.tree.map(lambda x: np.asarray(x)[0], tree)


def save(name, value):
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(value))


def save_checkpoints(name, tree):
    (HERE / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(tree))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(HERE / f"{name}.orbax", tree)


def save_every_way(name, tree):
    tree = jax.device_get(tree)
    save(name, tree)
    save_checkpoints(name, tree)


def save_marks():
    def on_devices(step, state, errors):
        return jax.pmap(step, "d", in_axes=(None, 0))(state, errors.reshape(4, -1, 2))

    def running(state, errors):
        return add(state, errors, axis_name="d")

    pairs, empty = np.tile(ERRORS[:, None], 2), jmae.init(2)
    half = add(empty, pairs[:4])
    over_a = jax.shard_map(
        lambda x: jax.tree.map(lambda leaf: leaf[None], add(empty, x, axis_name="a")),
        mesh=jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2),
        in_specs=jax.P(("a", "b")),
        out_specs=jax.P("b"),
    )
    mixed = on_devices(add, half, pairs[4:])  # Each of its four states holds `half` too.

    def gathered(state, errors):
        return jmae.merge(lax.all_gather(add(state, errors), "d"), axis=0)

    states = {
        "plain": add(empty, pairs),
        "per_device": on_devices(add, empty, pairs),
        "gathered": first(on_devices(gathered, empty, pairs)),
        "merged": first(on_devices(running, empty, pairs)),
        "merged_over_a": over_a(pairs),
        "summed": first(on_devices(lambda *x: lax.psum(add(*x), "d"), empty, pairs)),
        "resumed": first(on_devices(running, half, pairs[4:])),
        "mixed": mixed,
        "summed_copies": jax.tree.map(lambda x: x.sum(0), mixed),
        "pooled_copies": jmae.merge(mixed, axis=0),
    }
    save_every_way("marks", states)


def save_states():
    named = jmae.Metric(**NAMES, statistic=("mae", "rmse", "bias"))
    turning = jmae.Metric(period=360)
    resampled = jmae.Metric(**NAMES, statistic="rmse", period=360)
    key = jax.random.key(0)
    states = {
        "rmse": add(jmae.init(statistic="rmse"), ERRORS),
        "bias": add(jmae.init(statistic="bias"), -ERRORS),  # The errors -1 to -8.
        "overflowed": add(jmae.init(statistic="rmse"), np.float32([1e25])),
        "named": named.update(named.init(), **BATCH),
        "period": turning.update(turning.init(), 360 - ERRORS, 0 * ERRORS),
        "bootstrap": jmae.bootstrap.update(
            jmae.bootstrap.init(50, resampled), key, **BATCH, clusters=range(4)
        ),
    }
    # Two batches, of the errors 1 to 5 and 6 to 8, with the draws that the key gives.
    states["drawn"] = jmae.bootstrap.init(50)
    for errors in (ERRORS[:5], ERRORS[5:]):
        states["drawn"] = jmae.bootstrap.update(states["drawn"], key, 2 * errors, errors)
    save_every_way("states", states)
    save("metrics", [named, turning, resampled])

    metrics = {"named": states["named"], "rmse": states["rmse"], "mae": add(jmae.init(), ERRORS)}
    parts = {"apply_fn": None, "params": {"w": ERRORS}, "tx": optax.sgd(1), "metrics": metrics}
    save_checkpoints("train_state", jax.device_get(TrainState.create(**parts)))


def save_adapters():
    metric = jmae.Metric(**NAMES, statistic="rmse", period=360)
    in_nnx = jmae.nnx.MeanAbsoluteError(metric, mask="valid")
    in_nnx.update(**BATCH, valid=np.ones(4))
    save("nnx", in_nnx)
    save_checkpoints("nnx", jax.device_get(nnx.to_pure_dict(nnx.state(in_nnx))))
    clu = jmae.clu.MeanAbsoluteError.configure(metric, mask="valid")
    save_every_way("clu", clu.from_model_output(**BATCH, valid=np.ones(4)))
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
    save_marks()
    save_states()
    save_adapters()
