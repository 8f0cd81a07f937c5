"""Tests that a state's arrays select NumPy or JAX, and that both give the same results."""

import gc
import tracemalloc

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import (
    STATISTICS,
    assert_close,
    assert_totals,
    make_mesh,
    make_normal_array,
    mark_slow,
    record_compilations,
)
from jax.sharding import AxisType

import jmae

METRIC = jmae.Metric(groups={"store": [*"abc"], "month": [1, 2]}, statistic="rmse")
KEYS = {"store": [*"abcabcab"], "month": [1, 1, 1, 2, 2, 2, 1, 2]}
OTHER_KEYS = {"month": [3, 2], "store": [*"da"]}

# Each function takes a state of METRIC and a state with different labels.
CALLS = {
    "update": lambda a, _: jmae.update(a, make_normal_array(8), np.zeros(8), groups=KEYS),
    "forward": lambda a, _: METRIC.forward(a, make_normal_array(8), np.zeros(8), groups=KEYS),
    "add": lambda a, _: a + a,
    "merge many": lambda a, _: jmae.merge(*[a] * 20),
    "merge by label": lambda a, b: jmae.merge(a, b, a, a, b),
    "reduce one axis": lambda a, _: jmae.merge(a, axis="store"),
    "reduce all axes": lambda a, _: jmae.merge(a, axis=(0, 1)),
    "select": lambda a, _: jmae.select(a, {"store": ["c", "a"]}),
    "select one": lambda a, _: jmae.select(a, {"store": "c", 1: 0}),
    "compute": lambda a, b: jmae.compute({"a": a, "b": jmae.merge(b, axis=(0, 1))}),
    "reset": lambda a, b: jmae.reset([a, b]),
    "merge_processes": lambda a, _: jmae.merge_processes(a),
    "summed leaves": lambda a, _: jmae.update(
        jmae.State(*(leaf.sum() for leaf in jmae.reset(a))), [1], [0]
    ),
    "one result": lambda a, _: jmae.forward(jmae.merge(a, axis=(0, 1)), [1], [0]),
}
parametrize_calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def make_numpy_states():
    a = jmae.score(1e4 * make_normal_array(8, seed=1), np.zeros(8), by=KEYS, statistic="rmse")
    return a, jmae.score([1, 2], [0, 0], by=OTHER_KEYS, statistic="rmse")


def is_state(node):
    return isinstance(node, jmae.State)


def assert_trees_agree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_node, expected_node in zip(
        *(jax.tree.leaves(x, is_state) for x in (actual, expected)), strict=True
    ):
        if is_state(actual_node):
            assert_totals(actual_node, expected_node.totals(), rtol=1e-12)
            np.testing.assert_array_equal(
                actual_node.residue[..., 2:], expected_node.residue[..., 2:]
            )
        else:
            assert_close(actual_node, expected_node)
    assert [x.dtype for x in jax.tree.leaves(actual)] == [
        x.dtype for x in jax.tree.leaves(expected)
    ]


@parametrize_calls
def test_numpy_states_stay_in_numpy_and_agree_with_jax(call, x64):
    with record_compilations() as compilations:
        result = call(*make_numpy_states())
    assert compilations == []
    for node in jax.tree.leaves(result, is_state):
        if is_state(node):
            assert all(type(leaf) is np.ndarray and not leaf.flags.writeable for leaf in node)
        else:
            assert isinstance(node, np.floating) or (node.ndim and node.flags.writeable)
    assert_trees_agree(result, call(*jax.device_put(make_numpy_states())))


@parametrize_calls
def test_jax_states_and_traces_give_jax_arrays(call):
    a, b = make_numpy_states()
    expected, on_device = call(a, b), call(jax.device_put(a), jax.device_put(b))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(on_device))
    assert_trees_agree(jax.jit(lambda: call(a, b))(), expected)
    assert_trees_agree(call(jax.device_put(a), b), expected)
    assert_trees_agree(call(a, jax.device_put(b)), expected)


def test_jax_array_argument_gives_a_jax_state():
    a, b = make_numpy_states()
    for state in (
        a + jax.device_put(a),
        a + jax.device_put(b),
        jmae.update(a, jnp.ones(8), np.zeros(8), groups=KEYS),
        jmae.score(jnp.ones(8), np.zeros(8), by=KEYS),
    ):
        assert all(isinstance(leaf, jax.Array) for leaf in state)


def test_fetched_and_restored_states_use_numpy_and_are_not_modified():
    state = jmae.update(jmae.init(), [3], [0])
    restored = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    writable_state = jax.tree.map(np.array, state)
    for numpy_state in (jax.device_get(state), restored, writable_state):
        with record_compilations() as compilations:
            value = jmae.compute(
                jmae.merge(jmae.update(numpy_state + numpy_state, [6], [0]), axis=())
            )
        assert (compilations, type(value), value) == ([], np.float32, 4)
    assert all(leaf.flags.writeable for leaf in writable_state)
    assert_totals(writable_state, (3, 1))


def test_numpy_reduction_is_exact():
    totals = 2.0**40 + np.arange(8).reshape(4, 2), np.full((4, 2), 2.0**40 + 1)
    reduced = jmae.merge(jax.device_get(jmae.State.from_totals(*totals)), axis=0)
    assert_totals(reduced, [total.sum(0) for total in totals], rtol=0)


@pytest.mark.parametrize("file_count", [60, mark_slow(5000)])
def test_files_of_new_shapes_cause_no_compilation_or_memory_leak(file_count):
    def score_file(file_index):
        store_count, month_count = file_index % 100 + 1, file_index // 100 + 2
        row_indices = np.arange(store_count * month_count)
        file_keys = pd.DataFrame(
            {"store": row_indices // month_count + file_index, "month": row_indices % month_count}
        )
        states = jmae.score(row_indices, 0 * row_indices, by=file_keys, statistic=STATISTICS)
        state = states["mae"] + states["mae"] + jmae.reset(states["mae"])
        by_month = jmae.merge(state, axis="store")
        assert jmae.compute(jmae.select(state, {"store": file_index}))[1] == 1
        assert "count" in repr(state) + state._repr_html_() + repr(jmae.table(states))
        return by_month

    merged = score_file(0)
    tracemalloc.start()
    with record_compilations() as compilations:
        for file_index in range(1, file_count):
            merged += score_file(file_index)
    gc.collect()
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert compilations == []
    assert retained_bytes < 2**20
    assert merged.totals()[1][0] == 2 * sum(
        file_index % 100 + 1 for file_index in range(file_count)
    )


def test_labels_merge_under_a_vmap_over_an_explicit_axis():
    a, b = make_numpy_states()
    mesh = make_mesh(AxisType.Explicit, d=4)
    with jax.set_mesh(mesh):
        stacked = jax.tree.map(lambda x: jax.device_put(np.stack([x] * 4), jax.P("d")), a)
        copies = jax.tree.map(lambda x: jnp.stack([x] * 4), b)
        for merged in (jax.vmap(lambda member: b + member)(stacked), copies + stacked):
            assert jax.typeof(merged.sum).sharding.spec[0] == "d"
            assert_totals(merged, [np.stack([x] * 4) for x in (b + a).totals()])


@pytest.mark.parametrize("is_previous_first", [False, True])
def test_copies_are_detected_after_a_merge_by_label(is_previous_first):
    previous_state = jmae.score([1], [0], by={"key": [3]})
    metric = jmae.Metric(groups={"key": [1, 2]})

    @jax.shard_map(mesh=make_mesh(d=4), in_specs=(jax.P(), jax.P("d")), out_specs=jax.P())
    def run_step(previous_state, errors):
        local_state = metric.update(metric.init(), errors, 0 * errors, groups=jnp.ones(1, int))
        return jmae.merge(
            *(
                (previous_state, local_state)
                if is_previous_first
                else (local_state, previous_state)
            ),
            axis_name="d",
        )

    assert np.isnan(jmae.compute(run_step(previous_state, jnp.ones(4)))).all()
    assert jmae.compute(run_step(jmae.reset(previous_state), jnp.ones(4)))[0] == 1
