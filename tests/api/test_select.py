"""Tests of `jmae.select`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import (
    add_errors,
    assert_close,
    assert_totals,
    make_mesh,
    record_compilations,
    run_on_devices,
)
from jax.sharding import AxisType

import jmae

STORES = ["oslo", "rome", "bern"]
METRIC = jmae.Metric({"variable": ["count", "price"]}, groups={"store": STORES}, statistic="bias")
ERRORS = np.array([[1.0, 2], [3, 4], [5, 6]])


def make_state():
    return METRIC.update(METRIC.init(), ERRORS, 0 * ERRORS, groups=STORES)


def get_labelled_values(state):
    return list(jmae.table(state).to_dict("").items())


@pytest.mark.parametrize("is_traced", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize(("where", "expected"), [
    ({"store": ["bern", "oslo"], "variable": "price"}, {"bern": 6, "oslo": 2}),
    ({"variable": pd.Index(["price"]), "store": np.str_("rome")}, {"price": 4}),
    ({"store": "rome", "variable": "count"}, {"": 3}),
    ({0: jnp.array([2, 0]), -1: 0}, {"bern": 5, "oslo": 1}),
    ({0: slice(1, None), "variable": "count"}, {"rome": 3, "bern": 5}),
    ({0: np.array([False, True, False]), 1: -1}, {"rome": 4}),
])  # fmt: skip
def test_selection_keeps_labels_with_their_values(where, expected, is_traced):
    def select_states(states):
        return jmae.select(states, where)

    selected = (jax.jit(select_states) if is_traced else select_states)({"a": make_state()})["a"]
    assert get_labelled_values(selected) == list(expected.items())
    assert repr(selected).startswith("State(bias=")


def test_selection_compiles_nothing_and_merges_and_updates_by_label():
    with record_compilations() as compiled:
        selected = jmae.select(make_state(), {"store": ["bern", "oslo"]})
    assert compiled == []
    selected = jmae.update(selected, [[0, 0]], [[0, 0]], groups={"store": ["oslo"]})
    assert_close((make_state() + selected).count[:, 0], [3, 1, 2])


def test_select_accepts_date_integer_and_tuple_labels():
    days, pairs = pd.date_range("2026-01-01", periods=2), [("a", 1), ("b", 2)]
    metric = jmae.Metric({"day": days, "lead": [12, 0], "pair": pairs})
    errors = np.arange(8).reshape(2, 2, 2)
    state = metric.update(metric.init(), errors, 0 * errors)
    for day in (days[1], days[1].date(), days.to_numpy()[1]):
        assert jmae.compute(jmae.select(state, {"day": day, "lead": 0, "pair": ("a", 1)})) == 6


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
def test_select_indexes_a_stack_with_any_sharding(axis_type):
    scales = jnp.array([3.0, 1, 2, 4])
    if axis_type is not None:
        scales = jax.device_put(scales, jax.NamedSharding(make_mesh(axis_type, d=4), jax.P("d")))
    metric = jmae.Metric({"part": ["x"]}, period=100)
    stack = jax.vmap(lambda scale: add_errors(metric.init(), scale[None]))(scales)

    def select_minimum(stack):
        return jmae.select(stack, {0: jnp.argmin(jmae.compute(stack).sum(1))})

    for state in (select_minimum(stack), jax.jit(select_minimum)(stack)):
        assert (type(state), get_labelled_values(state)) == (type(metric.init()), [("x", 1)])
    assert np.isnan(
        jmae.compute(jax.jit(lambda x, index: jmae.select(x, {0: index}))(stack, 4))
    ).all()


def test_selected_bootstrap_keeps_its_replicates():
    errors, stores = np.tile(ERRORS, (9, 1)) * np.arange(27)[:, None], STORES * 9
    empty_bootstrap = jmae.bootstrap.init(3, METRIC)  # num_replicates equals len(STORES).
    state = jmae.bootstrap.update(
        empty_bootstrap, jax.random.key(0), errors, 0 * errors, groups=stores
    )
    selected = jmae.select(state, {"store": ["bern", "oslo"], "variable": "price"})
    expected = np.array(jmae.bootstrap.interval(state))[:, [2, 0], 1]
    assert_close(jmae.bootstrap.interval(selected), expected)


@pytest.mark.parametrize("where", [{0: 1}, {"part": ["y"]}, {"part": ["y", "x"]}])
def test_double_count_is_detected_after_selection(where):
    initial_state = add_errors(jmae.Metric({"part": ["x", "y"]}).init(), np.ones(2))
    ones = np.ones((4, 2), np.float32)
    mixed = run_on_devices("pmap", lambda x: jmae.select(add_errors(initial_state, x), where), ones)
    assert np.isnan(jmae.compute(jmae.merge(mixed, axis=0))).all()
    assert_totals(
        jmae.merge(jmae.select(mixed, {0: 3}), axis=()),
        jmae.select(initial_state + initial_state, where).totals(),
    )

    summed = jax.tree.map(
        lambda leaf: leaf.sum(0),
        run_on_devices("pmap", lambda x: add_errors(initial_state, x), ones),
    )
    assert np.isnan(jmae.compute(jmae.select(summed, where))).all()
    assert "copies" in repr(jmae.select(summed, where))


@pytest.mark.parametrize(("where", "error_type", "message"), [
    ({"store": ["oslo", "paris"]}, ValueError, r"'store' has no label \['paris'\]"),
    ({"store": 0}, ValueError, r"no label \[0\]"),
    ({"shop": "oslo"}, ValueError, r"names \['store', 'variable'\].*'shop'"),
    ({"store": ["oslo", "oslo"]}, ValueError, "once each"),
    ({"store": []}, ValueError, "one or more"),
    ({"store": "oslo", 0: 1}, ValueError, "distinct"),
    ({0: 3}, ValueError, "positions below 3"),
    ({0: "oslo"}, ValueError, "takes positions"),
    ({0: [[0]]}, TypeError, "one position or a list"),
    ("oslo", TypeError, "where must be a dict"),
])  # fmt: skip
def test_invalid_where_raises(where, error_type, message):
    with pytest.raises(error_type, match=message):
        jmae.select(make_state(), where)


@pytest.mark.parametrize("axis", ["store", 0])
def test_traced_labels_or_index_lists_on_a_named_axis_raise(axis):
    with pytest.raises(TypeError, match="known before tracing"):
        jax.jit(lambda indices: jmae.select(make_state(), {axis: indices}))(jnp.arange(2))


def score_by_key(keys, errors=None):
    errors = np.ones(len(keys)) if errors is None else errors
    return jmae.score(errors, np.zeros(len(keys)), by={"key": keys})


def test_index_must_select_the_same_label_in_every_state_of_a_tree():
    xy, yx = score_by_key([*"xy"], [1, 2]), jmae.select(score_by_key([*"xy"], [1, 2]), {0: [1, 0]})
    for states in ({"a": xy, "b": yx}, [xy, score_by_key([*"xyz"])]):
        for indices in ([0], 0, slice(1)):
            with pytest.raises(ValueError, match=r"by label.*\{'key': .*from each state alone"):
                jmae.select(states, {0: indices})
    assert jmae.compute(jmae.select([xy, yx], {"key": "x"})) == [1, 1]
    other_axis = jmae.score([5], [0], by={"month": [1]})
    mixed = [xy, score_by_key(np.array([*"xy"])), other_axis, jmae.State(*yx)]
    assert jmae.compute(jmae.select(mixed, {0: 0})) == [1, 1, 5, 2]
    stacks = jax.tree.map(lambda leaf: leaf[None], [xy, yx])
    assert list(map(type, jmae.select(stacks, {0: 0}))) == [type(xy), type(yx)]
