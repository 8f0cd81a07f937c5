"""Tests of `jmae.pad_batch`, which pads a short batch to a fixed size."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import (
    assert_close,
    assert_totals,
    compute_reference_totals,
    make_mesh,
    make_normal_array,
)
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jmae


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_padded_batches_trace_once_and_keep_the_totals(to_array):
    preds, target = make_normal_array(21, 3), make_normal_array(21, 3, seed=1)
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def update_state(state, batch, mask):
        return jmae.update(state, batch["preds"] + 1, batch["labels"][0], mask=mask)

    state = jmae.init()
    for rows in (slice(start, start + 8) for start in range(0, 25, 8)):
        batch = {"preds": to_array(preds[rows]), "labels": [to_array(target[rows])]}
        padded, mask = jmae.pad_batch(batch, 8)
        assert type(mask) is type(padded["preds"]) is type(batch["preds"])
        state = update_state(state, padded, mask)
    assert_totals(state, compute_reference_totals(preds + 1, target))


def test_host_data_keeps_precision_masks_and_strings():
    batch = [1e8 + 1, 5.0], np.ma.array([1e8, 0], mask=[0, 1]), pd.Series(["a", "b"]), None
    (preds, target, names, none_leaf), mask = jmae.pad_batch(batch, 3)
    assert_close(jmae.mean_absolute_error(preds, target, mask=mask), 1)
    assert (list(names), none_leaf) == (["a", "b", ""], None)


@pytest.mark.parametrize("is_mesh_set", [False, True], ids=["no current mesh", "set_mesh"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays_and_prng_keys_are_padded(axis_type, is_mesh_set):
    mesh, keys = make_mesh(axis_type, d=4), jax.random.split(jax.random.key(0), 4)
    batch = np.ones(4), np.ones((4, 2), bool), keys
    batch = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("d")))
    with jax.set_mesh(mesh) if is_mesh_set else contextlib.nullcontext():
        (padded_floats, padded_booleans, padded_keys), _ = jmae.pad_batch(batch, 8)
    assert_close(padded_floats, [1] * 4 + [0] * 4)
    assert (padded_booleans.dtype, padded_booleans.shape, padded_keys.shape) == (bool, (8, 2), (8,))
    assert_close(np.asarray(jax.random.key_data(padded_keys))[:4], jax.random.key_data(keys), 0)


@pytest.mark.parametrize(("batch", "size", "message"), [
    (np.ones(5), 4, "5 rows, more than size=4"),
    ({"x": np.ones(2), "y": np.ones(3)}, 4, r"share a first axis.*\['y'\]"),
    (3.0, 4, "share a first axis"),
    ({}, 4, "share a first axis"),
    (np.ones(0), 0, "size must be at least 1"),
])  # fmt: skip
def test_invalid_batch_or_size_raises(batch, size, message):
    with pytest.raises(ValueError, match=message):
        jmae.pad_batch(batch, size)
