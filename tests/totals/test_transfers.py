"""Tests that, outside a trace, a call transfers states that are committed to other devices."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_totals, make_mesh
from jax.sharding import AxisType

import jmae

SHARDINGS = {
    "device 1": lambda: jax.device_put(0, jax.devices("cpu")[1]).sharding,
    "device 3": lambda: jax.device_put(0, jax.devices("cpu")[3]).sharding,
    "auto pair": lambda: jax.NamedSharding(make_mesh(d=2), jax.P()),
    "auto": lambda: jax.NamedSharding(make_mesh(d=4), jax.P()),
    "explicit pair": lambda: jax.NamedSharding(make_mesh(AxisType.Explicit, d=2), jax.P()),
    "explicit": lambda: jax.NamedSharding(make_mesh(AxisType.Explicit, d=4), jax.P()),
    "explicit grid": lambda: jax.NamedSharding(make_mesh(AxisType.Explicit, a=2, b=2), jax.P()),
}
SHARDING_PAIRS = [
    ("device 1", "device 3"),
    ("device 1", "auto"),
    ("explicit", "device 3"),
    ("explicit pair", "explicit"),
    ("explicit grid", "explicit"),
]


def commit_to_sharding(tree, sharding_name):
    return jax.device_put(tree, SHARDINGS[sharding_name]())


def make_state(error, sharding_name):
    return commit_to_sharding(jmae.State.from_totals(error, 1), sharding_name)


def score_stores(stores, errors, sharding_name):
    return commit_to_sharding(
        jmae.score(errors, np.zeros(len(errors)), by={"store": stores}), sharding_name
    )


def shard_rows(array, axis_type=AxisType.Auto):
    return jax.device_put(array, jax.NamedSharding(make_mesh(axis_type, d=4), jax.P("d")))


def forbid_transfers():
    return jax.transfer_guard("disallow")


@pytest.mark.parametrize(("first_sharding", "second_sharding"), SHARDING_PAIRS)
def test_states_on_different_devices_merge_and_compute(first_sharding, second_sharding):
    a = make_state(1, first_sharding)
    b = make_state(3, second_sharding)
    uncommitted = jmae.State.from_totals(5, 1)
    with forbid_transfers():
        added, merged = a + b, jmae.merge({"x": a}, {"x": b}, {"x": uncommitted})
        values = jmae.compute({"a": a, "b": b, "uncommitted": uncommitted})
    assert_totals(added, (4, 2))
    assert_totals(merged["x"], (9, 3))
    assert jax.device_get(values) == {"a": 1, "b": 3, "uncommitted": 5}
    on_most_devices = max((a, b), key=lambda state: state.sum.sharding.num_devices)
    assert added.sum.sharding.device_set == on_most_devices.sum.sharding.device_set
    assert b.sum.sharding == SHARDINGS[second_sharding]()


@pytest.mark.parametrize(("first_sharding", "second_sharding"), SHARDING_PAIRS[:3])
def test_named_states_on_different_devices_can_be_combined(first_sharding, second_sharding):
    a = score_stores([*"xyz"], [1, 2, 6], first_sharding)
    b = score_stores([*"xyz"], [2, 3, 7], second_sharding)
    other_labels_state = score_stores([*"zw"], [4, 9], second_sharding)
    with forbid_transfers():
        merged, selected = a + other_labels_state, jmae.select({"a": a, "b": b}, {"store": "y"})
        reduced = jmae.merge({"a": a, "b": b}, axis="store")
        resampled = jmae.bootstrap.resample({"a": a, "b": b}, "store", 20)
        model = commit_to_sharding(resampled["b"], second_sharding)
        baseline = commit_to_sharding(resampled["a"], first_sharding)
        bounds = jmae.bootstrap.interval(model, baseline=baseline)
        table = jmae.table({"a": reduced["a"], "b": reduced["b"]}).to_dict()
        paired_table = repr(jmae.table(model, baseline=baseline))
    assert_totals(jmae.select(merged, {"store": [*"wxyz"]}), ([9, 1, 2, 10], [1, 1, 1, 2]))
    assert jax.device_get(jmae.compute(selected)) == {"a": 2, "b": 3}
    assert sorted(table.values()) == [3, 4]
    assert_close(bounds, [1, 1], rtol=1e-4)
    assert paired_table == repr(jmae.table(resampled["b"], baseline=resampled["a"]))


def test_sharded_state_stays_sharded_when_added_to_a_single_device_state():
    sharded_state = shard_rows(jmae.State.from_totals(np.arange(8), 1))
    merged = commit_to_sharding(jmae.State.from_totals(np.ones(8), 1), "device 3") + sharded_state
    assert_totals(merged, (np.arange(8) + 1, np.full(8, 2)))
    assert merged.sum.sharding.is_equivalent_to(sharded_state.sum.sharding, 1)


@pytest.mark.parametrize("sharding_name", ["device 3", "auto pair", "explicit grid"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_state_is_transferred_to_the_devices_of_its_batch(axis_type, sharding_name):
    state, preds = make_state(4, sharding_name), shard_rows(np.arange(8.0), axis_type)
    target = shard_rows(np.zeros(8), axis_type)
    with forbid_transfers():
        updated, value = jmae.forward(state, preds, target)
    assert_totals(updated, (32, 9))
    assert_close(value, 3.5)
    assert updated.sum.sharding.device_set == preds.sharding.device_set


def test_state_is_transferred_for_trees_metrics_and_host_arguments():
    preds, stores = shard_rows(np.arange(8.0)), np.arange(8) % 2
    metric = jmae.Metric(groups={"store": [0, 1]})
    state, device_stores = commit_to_sharding(metric.init(), "device 3"), shard_rows(stores)
    tree = {"a": make_state(4, "device 1"), "b": make_state(2, "device 3")}
    with forbid_transfers():
        tree = jmae.update(tree, preds, np.zeros(8))
        by_host_keys = metric.update(state, preds, np.zeros(8), groups={"store": stores})
        by_device_keys = metric.update(state, preds, device_stores, groups={"store": device_stores})
    assert_totals(tree["a"], (32, 9))
    assert_totals(tree["b"], (30, 9))
    assert_totals(by_host_keys, ([12, 16], [4, 4]))
    assert_totals(by_device_keys, ([12, 12], [4, 4]))


def test_state_is_transferred_to_the_current_mesh():
    state = make_state(4, "device 3")
    with jax.set_mesh(make_mesh(AxisType.Explicit, d=4)):
        assert_close(jmae.compute(state), 4)
        assert_totals(jmae.update(state, [2], [0]), (6, 2))
        assert_totals(jmae.reset(state), (0, 0))


def test_state_restored_by_orbax_accepts_a_sharded_batch(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    preds = shard_rows(np.arange(8.0))
    with contextlib.closing(ocp.StandardCheckpointer()) as checkpointer:
        checkpointer.save(tmp_path / "state", jmae.State.from_totals(4, 1))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", jmae.init())
    assert restored.sum.committed
    assert_totals(jmae.update(restored, preds, 0 * preds), (32, 9))


@pytest.mark.parametrize("clusters", [None, np.arange(8) // 2], ids=["rows", "clusters"])
def test_bootstrap_and_key_are_transferred_to_the_devices_of_the_batch(clusters):
    preds, target = shard_rows(np.arange(8.0)), np.zeros(8, np.float32)
    bootstrap_and_key = jmae.bootstrap.init(4), jax.random.key(0)
    expected = jmae.bootstrap.update(*bootstrap_and_key, preds, target, clusters=clusters)
    bootstrap_and_key = commit_to_sharding(bootstrap_and_key, "device 3")
    with forbid_transfers():
        actual = jmae.bootstrap.update(*bootstrap_and_key, preds, target, clusters=clusters)
    assert_totals(actual.estimate, (28, 8))
    assert_totals(actual.replicates, expected.replicates.totals())


def test_data_is_never_transferred():
    preds = commit_to_sharding(jnp.ones(4), "device 1")
    target = commit_to_sharding(jnp.ones(4), "device 3")
    with pytest.raises(ValueError, match="incompatible devices"):
        jmae.update(jmae.init(), preds, target)


def test_unrelated_error_is_raised_once_and_unchanged():
    state, preds = make_state(4, "device 3"), shard_rows(np.arange(8.0))
    with pytest.raises(ValueError, match=r"^For state\['a'\]: preds has shape") as exception_info:
        jmae.update({"a": state}, preds, jnp.zeros(3))
    assert exception_info.value.__context__ is None
    assert "check_shape" in [entry.name for entry in exception_info.traceback]
