"""Tests a state's axis names and labels, and merging by label."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, get_last_member, parametrize_maps, run_on_devices
from hypothesis import given, settings
from hypothesis import strategies as st

import jmae

ERROR_BY_STORE = {"a": 1, "b": 9, "c": 5}


def score_stores(labels):
    metric = jmae.Metric(groups={"store": labels})
    return metric.update(
        metric.init(), [ERROR_BY_STORE[x] for x in labels], [0] * len(labels), groups=labels
    )


def get_results(state):
    return jmae.table(state).to_dict("")


GRID_METRIC = jmae.Metric({"kind": ["wind", "rain"]}, groups={"store": ["a", "b"]})


def make_grid_state():
    return GRID_METRIC.update(
        GRID_METRIC.init(), [[1, 2], [3, 4]], np.zeros((2, 2)), groups=["a", "b"]
    )


@pytest.mark.parametrize(
    "merge_states", [jmae.merge, jax.jit(jmae.merge), lambda *states: sum(states)]
)
def test_states_merge_by_label(merge_states):
    assert get_results(merge_states(score_stores(["a", "b"]), score_stores(["b", "a"]))) == {
        "a": 1,
        "b": 9,
    }
    union = merge_states(score_stores(["b", "a"]), score_stores(["a", "c"]))
    assert list(get_results(union).items()) == [("b", 9), ("a", 1), ("c", 5)]
    assert_close(union.count, [1, 2, 1])


def test_adding_leaves_by_position_raises_if_labels_differ():
    with pytest.raises(ValueError, match=r"mismatch|different types"):
        jax.tree.map(jnp.add, score_stores(["a", "b"]), score_stores(["b", "a"]))


@settings(max_examples=10)
@given(st.integers(0, 2**16).map(np.random.default_rng))
def test_merged_per_file_metrics_agree_with_pandas(rng):
    frame = pd.DataFrame({"store": rng.choice([*"abcde"], 24), "month": rng.integers(1, 5, 24)})
    frame["error"] = rng.normal(size=24)
    file_states = []
    for start in range(0, 24, 8):
        file_frame = frame[start : start + 8]
        labels = {
            name: file_frame[name].unique() for name in rng.permutation(["store", "month"]).tolist()
        }
        metric = jmae.Metric(groups=labels, statistic=("mae", "bias"))
        file_states.append(
            metric.update(metric.init(), file_frame.error, 0 * file_frame.error, groups=file_frame)
        )
    actual = jmae.table(jmae.merge(*file_states)).to_pandas().dropna()
    grouped = frame.groupby(actual.index.names).error
    assert actual.bias.to_dict() == pytest.approx(grouped.mean().to_dict(), abs=1e-6)
    assert actual["count"].to_dict() == grouped.count().to_dict()


def test_stacked_states_merge_by_label():
    first, second = (
        jax.tree.map(lambda x: jnp.stack([x, x]), score_stores([*x])) for x in ("ab", "cb")
    )
    assert get_results(first + second) == {
        f"{i}/{x}": ERROR_BY_STORE[x] for i in range(2) for x in "abc"
    }
    assert type(jmae.merge(first, axis=0)) is type(score_stores(["a", "b"]))


@pytest.mark.parametrize(("other_metric", "error_type", "message"), [
    (jmae.Metric(groups={"shop": ["a", "b"]}), ValueError, r"axes: \['store'\] and \['shop'\]"),
    (GRID_METRIC, ValueError, "different axes"),
    (jmae.Metric(groups={"store": [1, 2]}), TypeError, "text in one state and numbers"),
    (jmae.Metric(3), ValueError, "shape"),
])  # fmt: skip
def test_merging_incompatible_layouts_raises(other_metric, error_type, message):
    with pytest.raises(error_type, match=message):
        jmae.merge(score_stores(["a", "b"]), other_metric.init())


def test_unnamed_state_is_matched_by_position():
    unnamed_state = jmae.State(*score_stores(["b", "a"]))
    metric = jmae.Metric(groups={"store": ["a", "b"]})
    assert get_results(unnamed_state + score_stores(["a", "b"])) == {"a": 5, "b": 5}
    updated = metric.update(unnamed_state, [9], [0], groups=["a"])
    assert type(updated) is jmae.State
    assert metric.table(updated).to_dict("") == {"a": 9, "b": 1}
    with pytest.raises(ValueError, match="has no names"):
        jmae.merge(unnamed_state, score_stores(["a", "b"]), score_stores(["b", "a"]))


def test_reducing_an_axis_preserves_the_retained_axes_names():
    state = make_grid_state()
    for axis in ("store", 0, -2, ["store"]):
        assert get_results(jmae.merge(state, axis=axis)) == {"wind": 2, "rain": 3}
    assert GRID_METRIC.table(jmae.merge(state, axis=1)).to_dict("") == {"a": 1.5, "b": 3.5}
    scalar_state = jmae.merge(state, axis=("kind", 0))
    assert (type(scalar_state), GRID_METRIC.table(scalar_state).to_dict()) == (
        jmae.State,
        {"mae": 2.5},
    )
    with pytest.raises(ValueError, match=r"names \['store', 'kind'\].*'shop'"):
        jmae.merge(state, axis="shop")


def test_metric_update_rejects_a_state_with_different_labels():
    metric, state = jmae.Metric(groups={"store": ["a", "b"]}), score_stores(["b", "a"])
    with pytest.raises(ValueError, match=r"\['b', 'a'\].*\['a', 'b'\].*jmae.merge"):
        metric.update(state, [1], [0], groups=["a"])
    assert metric.table(state).to_dict("") == {"a": 1, "b": 9}
    assert [x.get_text() for x in metric.plot(state)[1].get_xticklabels()] == ["b", "a"]


def test_labels_are_compared_by_value_and_printed_as_passed():
    range_metric, list_metric, float_metric = (
        jmae.Metric({"n": x}) for x in (range(2), [0, 1], [0.0, 1.0])
    )
    state = range_metric.update(list_metric.init(), [1, 2], [0, 0])
    assert get_results(state + float_metric.init()) == {"0": 1, "1": 2}
    assert list(get_results(float_metric.init())) == ["0.0", "1.0"]


def test_indexed_state_has_no_labels_and_keeps_its_statistic():
    metric = jmae.Metric({"kind": ["x", "y"]}, groups={"store": ["a", "b"]}, statistic="bias")
    state = metric.update(metric.init(), [[1, -2]], [[0, 0]], groups=["b"])
    row = jax.tree.map(lambda leaf: leaf[1], state)
    for table in (
        jmae.table(row),
        metric.table(row),
        jmae.table(jmae.update(row, [1, -2], [0, 0])),
    ):
        assert table.to_dict() == {"bias/0": 1, "bias/1": -2}


def test_module_level_update_uses_the_states_labels():
    frame = pd.DataFrame({"rain": [2, 4], "wind": [1, 3]})
    state = jmae.update(GRID_METRIC.init(), frame, 0 * frame, groups={"store": ["a", "b"]})
    assert get_results(state) == get_results(make_grid_state())
    for groups in ([0, 1], jnp.array([0, 1])):
        with pytest.raises(ValueError, match=r"dict or a frame with the keys \['store'\]"):
            jmae.update(state, jnp.ones((2, 2)), jnp.ones((2, 2)), groups=groups)
    with pytest.raises(ValueError, match="has groups, so pass groups="):
        jmae.update(state, jnp.ones((2, 2)), jnp.ones((2, 2)))


@pytest.mark.parametrize("make_container", [pd.DataFrame, dict, jax.device_put])
def test_states_in_a_tree_may_have_different_axes(make_container):
    keys = make_container({"store": np.array([7, 8, 8]), "month": np.array([1, 1, 2])})
    states = {name: jmae.Metric(groups={name: np.unique(keys[name])}).init() for name in keys}
    errors = jnp.array([1, 2, 6])
    expected = {"month/1": 1.5, "month/2": 6, "store/7": 1, "store/8": 4}
    assert get_results(jmae.update(states, errors, 0 * errors, groups=keys)) == expected
    states["all"] = jmae.init()
    assert get_results(jmae.update(states, errors, 0 * errors, groups=keys)) == expected | {
        "all": 3
    }


def test_labelled_and_integer_groups_in_one_tree():
    states = {"store": score_stores(["a"]), "ids": jmae.init(num_groups=2)}
    states = jmae.update(states, [3], [0], groups={"store": {"store": ["a"]}, "ids": [1]})
    assert (get_results(states)["store/a"], get_results(states)["ids/1"]) == (2, 3)
    with pytest.raises(ValueError, match="dict or a frame"):
        jmae.update(states, [3], [0], groups={"store": ["a"], "ids": [1]})


@parametrize_maps
def test_labels_are_preserved_by_scan_and_device_maps(map_kind):
    def evaluate_batch(errors, stores):
        def run_step(state, batch):
            return jmae.update(state, batch[0], 0 * batch[0], groups={"store": batch[1]}), None

        empty_state = jmae.Metric(groups={"store": ["a", "b"]}, statistic="bias").init(like=errors)
        return jmae.merge(jax.lax.scan(run_step, empty_state, (errors, stores))[0], axis_name="d")

    stacked = run_on_devices(
        map_kind, evaluate_batch, np.float32([1, -9] * 4), np.int32([0, 1] * 4)
    )
    assert jmae.table(get_last_member(stacked)).to_dict() == {"bias/a": 1, "bias/b": -9}


def test_unused_state_classes_are_garbage_collected():
    def make_class_reference(index):
        metric = jmae.Metric(groups={"store": [f"a{index}", "b"]}, statistic=("mae", "rmse"))
        states = metric.update(metric.init(), [1], [0], groups=["b"])
        jmae.compute(jmae.merge(states, states, axis="store"))
        return weakref.ref(type(states["rmse"]))

    class_references = [make_class_reference(index) for index in range(300)]
    gc.collect()
    assert not any(reference() for reference in class_references)


def test_layout_union_above_the_size_limit_raises():
    first_state, second_state = (
        jmae.Metric({"a": a, "b": b}).init() for a, b in [(10**4, 1), (1, 10**4)]
    )
    with pytest.raises(ValueError, match="limit"):
        jmae.merge(first_state, second_state)


def test_threads_create_one_state_class_for_equal_labels():
    class SlowString(str):
        def __hash__(self):
            time.sleep(0.001)  # Forces a thread switch between a cache lookup and the insertion.
            return str.__hash__(self)

        def __format__(self, format_spec):
            time.sleep(0.01)  # Forces a thread switch while the class name is formatted.
            return str.__format__(self, format_spec)

    barrier = threading.Barrier(4)

    def make_state(task_index):
        barrier.wait()
        return jmae.Metric({SlowString(f"axis {task_index // 4}"): ["a"]}).init()

    with ThreadPoolExecutor(4) as executor:
        states = list(executor.map(make_state, range(20)))
    assert len(set(map(type, states))) == 5


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_nan_weight_on_a_named_state_is_reported(to_array):
    state = jmae.update(
        score_stores(["a", "b"]), to_array([1.0]), [0], weights=[np.nan], groups={"store": [1]}
    )
    assert_close(jmae.compute(state), [1, np.nan])
    assert "weight was negative or NaN" in repr(state)
