"""Tests of `jmae.merge` on states whose labels differ."""

import enum
import itertools
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_totals, make_normal_array

import jmae


def score_by_key(keys, errors=None):
    errors = np.ones(len(keys)) if errors is None else errors
    return jmae.score(errors, np.zeros(len(keys)), by={"key": keys})


def make_empty_state(labels):
    return jmae.Metric(groups={"key": labels}).init()


def get_labels(state):
    return list(jmae.table(state).to_pandas().index)


@pytest.mark.parametrize("merge", [jmae.merge, jax.jit(jmae.merge), lambda *states: sum(states)])
@pytest.mark.parametrize("labels", [
    [*"abcd"], [-1, 5, 20, 100], [0.5, 1, 2.5, 3], pd.date_range("2026", periods=4, tz="CET"),
    pd.period_range("2026", periods=4), pd.MultiIndex.from_product([[*"ab"], [2, 10]]),
])  # fmt: skip
def test_merging_per_file_states_equals_scoring_all_rows(labels, merge):
    keys, errors = pd.Index(labels)[[3, 1, 2, 0, 3]], np.array([1.0, 2, 4, 8, 16])
    states_per_file = [
        score_by_key(keys[rows], errors[rows]) for rows in (slice(2), slice(2, 3), slice(3, 5))
    ]
    merged, expected = merge(*states_per_file), score_by_key(keys, errors)
    assert type(merged) is type(expected)
    assert_close(jmae.compute(merged) / jmae.compute(expected), np.ones(4))


@pytest.mark.parametrize(("label_lists", "expected"), [
    (["cba", "ab"], "cba"), (["bc", "a"], "abc"), (["cb", "a"], "cba"), (["bd", "ca"], "bdca"),
    (["ab", "cba"], "abc"), (["b", "a", "dc"], "badc"),
])  # fmt: skip
def test_label_order_of_a_merged_state(label_lists, expected):
    assert get_labels(jmae.merge(*(make_empty_state([*x]) for x in label_lists))) == [*expected]


def test_each_axis_is_ordered_separately_and_labels_may_be_unorderable():
    first, second = (jmae.Metric({"x": x, "y": y}).init() for x, y in [([2], [5, 4]), ([1], [3])])
    assert get_labels(first + second) == [(x, y) for x in (1, 2) for y in (5, 4, 3)]
    colours = list(enum.Enum("Colour", "RED BLUE"))
    assert (
        get_labels(make_empty_state(colours[1:]) + make_empty_state(colours[:1])) == colours[::-1]
    )


DAY = pd.Timestamp("2024-01-06")


@pytest.mark.parametrize(("first", "second", "message"), [
    ("2024-01-06", DAY.date(), "text in one state and times"),
    (DAY.to_period("D"), DAY, "other objects in one state and times"),
    ("1 days", DAY - DAY.replace(day=5), "text in one state and durations"),
    (("a", "2024-01-06"), ("a", DAY), r"\(text, text\) in one state and \(text, times\)"),
])  # fmt: skip
def test_merging_labels_of_different_types_raises(first, second, message):
    with pytest.raises(TypeError, match=f"'key'.*{message}"):
        make_empty_state([first]) + make_empty_state([second])


def test_axis_with_mixed_label_types_merges_with_either_type():
    mixed = make_empty_state(["total", DAY.to_pydatetime()])
    for other in ("total", DAY.date()):
        assert type(mixed + make_empty_state([other])) is type(mixed)


@pytest.mark.parametrize(("keys", "label_count"), [
    ([20240100.0, 20240101.0, np.float32(1)], 3),
    ([1, np.float32(0.1), 0.1], 2),
    ([1 / 3, np.float32(1 / 3), np.float16(1 / 3), np.float32(2 / 3), 2**24 + 1, 2.0**24], 4),
])  # fmt: skip
def test_label_equality_is_independent_of_the_other_merged_states(keys, label_count):
    states = [score_by_key(np.array([key])) for key in keys]
    for order in itertools.islice(itertools.permutations(states), 0, None, len(keys) ** 2 // 9):
        assert jmae.merge(*order).sum.shape == (label_count,)
    assert sum(states).sum.shape == (label_count,)


def test_float32_label_does_not_conflate_distinct_float64_labels():
    state = score_by_key(np.float32([1])) + score_by_key([20240100.0])
    with pytest.raises(ValueError, match=r"holds \[20240101.0\]"):
        jmae.update(state, [1], [0], groups={"key": [20240101.0]})
    with pytest.raises(ValueError, match="can't be told apart in the float32"):
        jmae.merge(*(score_by_key(x) for x in ([20240100.0], [20240101.0], np.float32([20240100]))))


def score_stores(labels, like=None):
    metric = jmae.Metric(groups={"store": labels}, statistic="bias")
    errors = np.arange(len(labels))
    return metric.update(metric.init(like), errors, 0 * errors, groups=np.array(labels))


def test_merge_memory_is_proportional_to_the_result_size():
    states = [score_stores(range(start, start + 100)) for start in range(0, 30_000, 100)]
    tracemalloc.start()
    merged = jmae.merge(*states)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_close(jmae.compute(merged), np.arange(30_000) % 100)
    assert peak_bytes < 10 * sum(leaf.nbytes for leaf in merged)


def test_eager_and_traced_merges_agree():
    def make_stack(labels, seed):
        empty_state = jmae.Metric(groups=labels, statistic="bias").init()
        shape = (2, *empty_state.sum.shape)
        return type(empty_state).from_totals(
            1e9 * np.float64(make_normal_array(*shape, seed=seed)), 2**30 + seed
        )

    states = [
        make_stack({"a": [1, 2], "b": [*"xyz"]}, 0),
        make_stack({"b": [*"zw"], "a": [3, 2, 1]}, 1),
        make_stack({"a": [2], "b": [*"yz"]}, 2),
    ]
    eager, traced = jmae.merge(*states), jax.jit(jmae.merge)(*states)
    assert type(eager) is type(traced)
    assert_totals(eager, traced.totals(), rtol=1e-12)
    np.testing.assert_array_equal(eager.residue[..., 2:], traced.residue[..., 2:])
