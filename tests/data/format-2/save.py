"""How the files beside this one were made. Run it with commit 18dce8b installed.

Unless it is marked otherwise, each state holds the errors 1 to 8.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import flax.serialization
import jax
import keras
import numpy as np
import orbax.checkpoint as ocp
import torch
from jax import lax

import jmae
import jmae.keras

HERE = Path(__file__).resolve().parent
ERRORS = np.arange(1, 9, dtype=np.float32)


def add(state, errors, **options):
    return jmae.update(state, errors, 0 * errors, **options)


def first(tree):
    return jax.tree.map(lambda x: np.asarray(x)[0], tree)


def save(name, value):
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(value))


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
    states = {
        "plain": add(empty, pairs),
        "per_device": on_devices(add, empty, pairs),
        "merged": first(on_devices(running, empty, pairs)),
        "merged_over_a": over_a(pairs),
        "summed": first(on_devices(lambda *x: lax.psum(add(*x), "d"), empty, pairs)),
        "resumed": first(on_devices(running, half, pairs[4:])),
        "summed_copies": jax.tree.map(lambda x: x.sum(0), mixed),
        "pooled_copies": jmae.merge(mixed, axis=0),
    }
    states = jax.device_get(states)
    save("marks", states)
    (HERE / "marks.msgpack").write_bytes(flax.serialization.to_bytes(states))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(HERE / "marks.orbax", states)


def save_metrics():
    metric = jmae.Metric({"part": ["x", "y"]}, groups={"store": ["north", "south"]}, period=360)
    preds = ERRORS.reshape(4, 2)
    batch = {"preds": preds, "target": 0 * preds, "groups": ["north", "north", "south", "south"]}
    state = metric.update(metric.init(), **batch)
    empty = jmae.bootstrap.init(50, metric)
    bootstrap = jmae.bootstrap.update(empty, jax.random.key(0), **batch, clusters=range(4))
    save("metric", {"metric": metric, "state": state, "bootstrap": bootstrap})

    nnx = jmae.nnx.MeanAbsoluteError(metric, mask="valid")
    nnx.update(**batch, valid=np.ones(4))
    save("nnx", nnx)
    clu = jmae.clu.MeanAbsoluteError.configure(metric, mask="valid")
    save("clu", clu.from_model_output(**batch, valid=np.ones(4)))
    in_torch = jmae.torch.MeanAbsoluteError(2)
    in_torch.update(torch.tensor(preds), torch.zeros(4, 2))
    save("torch", in_torch)

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False)])
    by_part = jmae.Metric({"part": ["x", "y"]}, period=360)
    model.compile("sgd", "mse", metrics=[jmae.keras.MeanAbsoluteError(by_part, name="turn")])
    model.evaluate(0 * preds, preds, verbose=0)
    model.save(HERE / "model.keras")


def save_processes(rank):
    jax.distributed.initialize(
        "127.0.0.1:29517", 2, rank, coordinator_bind_address="127.0.0.1:29517"
    )
    running = jax.pmap(
        lambda x: add(jmae.init(), x, axis_name="d"), "d", devices=jax.local_devices()
    )
    own = first(running(ERRORS.reshape(2, 4, 1)[rank]))  # 1 to 4, or 5 to 8.
    save(f"process-{rank}", jax.device_get({"own": own, "total": jmae.merge_processes(own)}))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    if sys.argv[1:]:
        save_processes(int(sys.argv[1]))
    else:
        save_marks()
        save_metrics()
        for worker in [subprocess.Popen([sys.executable, __file__, rank]) for rank in "01"]:
            assert worker.wait() == 0
