"""Tests that a state's arrays are never interpreted with another statistic, layout or settings."""

import datetime
import decimal
import enum
import pickle
import subprocess
import sys

import cloudpickle
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_close, assert_totals, make_normal_array, record_compilations
from jax.experimental import serialize_executable

import jmae

parametrize_array_types = pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
ERRORS = make_normal_array(3, 2, 2)


@parametrize_array_types
@pytest.mark.parametrize(("metric", "preds", "target", "expected"), [
    (jmae.Metric(period=360), [350], [10], 20),
    (jmae.Metric(2, output_axes=1), ERRORS, 0 * ERRORS, abs(ERRORS).mean((0, 2))),
    (jmae.Metric({"x": [5, 6]}, output_axes=1), ERRORS, 0 * ERRORS, abs(ERRORS).mean((0, 2))),
    (jmae.Metric(skip_missing=True, statistic="rmse"), [1, 2], [np.nan, 0], 2),
])  # fmt: skip
def test_every_update_uses_the_states_settings(metric, preds, target, expected, to_array):
    batch, state = (to_array(preds), to_array(target)), metric.init()
    for derived_state in (state, pickle.loads(pickle.dumps(state)), jmae.reset(state + state)):
        for update in (jmae.update, jax.jit(jmae.update), metric.update):
            assert_close(jmae.compute(update(derived_state, *batch)), expected)
            assert type(update(derived_state, *batch)) is type(state)
        assert_close(jmae.forward({"a": derived_state}, *batch)[1]["a"], expected)
    bootstrap = jmae.bootstrap.update(jmae.bootstrap.init(5, metric), jax.random.key(0), *batch)
    assert_close(jmae.compute(bootstrap.estimate), expected)


@parametrize_array_types
@pytest.mark.parametrize(("option_name", "state_value", "conflicting_value"), [
    ("period", 360, 24), ("output_axes", 1, 0), ("skip_missing", True, False)
])  # fmt: skip
def test_option_may_repeat_but_not_contradict_a_setting(
    option_name, state_value, conflicting_value, to_array
):
    state, ones = jmae.Metric(2, **{option_name: state_value}).init(), to_array(np.ones((2, 2)))
    assert_close(jmae.forward(state, ones, 0 * ones, **{option_name: state_value})[1], [1, 1])
    for states in (state, {"a": state}):
        with pytest.raises(ValueError, match=f"{option_name}=.* contradicts the state"):
            jmae.update(states, ones, ones, **{option_name: conflicting_value})


def test_metric_cannot_change_the_period_of_another_metrics_state():
    state = jmae.Metric(period=360).init()
    assert jmae.Metric().forward(state, [350], [10])[1] == 20
    with pytest.raises(ValueError, match="contradicts"):
        jmae.Metric(period=24).update(state, [1], [0])


def test_settings_of_a_merged_state():
    degrees, hours = (jmae.Metric(period=x).init() for x in (360, 24))
    skipping_missing = jmae.Metric(skip_missing=True).init()
    assert type(jmae.init() + degrees) is type(degrees + skipping_missing) is type(degrees)
    assert type(skipping_missing + degrees) is type(
        jmae.Metric(period=360, skip_missing=True).init()
    )
    for states in [(degrees, hours), (jmae.init(), degrees, hours)]:
        with pytest.raises(ValueError, match=r"different periods: \[24.0, 360.0\]"):
            jmae.merge(*states)


def test_output_axes_follow_their_outputs_through_merge_and_select():
    first_metric = jmae.Metric({"b": range(2), "a": range(3)})
    second_metric = jmae.Metric({"a": range(3), "b": range(2)}, output_axes=(0, 1), period=100)
    merged = first_metric.init() + second_metric.init()
    assert_close(jmae.forward(merged, ERRORS, 0 * ERRORS)[1], abs(ERRORS).mean(2).T)
    for reduced in (jmae.merge(merged, axis="b"), jmae.select(merged, {"b": 1})):
        assert_close(jmae.forward(reduced, ERRORS, 0 * ERRORS)[1], abs(ERRORS).mean((1, 2)))
    assert type(jmae.merge(merged, axis=(0, 1))) is type(jmae.Metric(period=100).init())


def make_store_state(labels, statistic="mae", name="store"):
    return jmae.Metric(groups={name: labels}, statistic=statistic).init()


def test_distinct_state_classes_have_distinct_names():
    states = [
        jmae.init(),
        jmae.init(statistic="rmse"),
        jmae.Metric(period=360).init(),
        *map(make_store_state, [[1, 2], [2, 1], [1.0, 2.0], range(1, 3)]),
    ]
    assert len({type(state).__name__ for state in states}) == len(states)
    assert type(make_store_state(["a"], "bias")).__name__.startswith("State[bias, store: 1]#")
    with pytest.raises(TypeError, match=r"State\[rmse\]"):
        jax.lax.cond(True, lambda: states[0], lambda: states[1])


def test_tree_structures_and_executables_pickle():
    metric = jmae.Metric({"part": ["x", "y"]}, statistic="rmse", period=9, axis_name="d")
    structure = jax.tree.structure([metric.init(), jmae.bootstrap.init(2, metric)])
    assert b"jmae._" not in pickle.dumps(structure)
    assert pickle.loads(pickle.dumps(structure)) == structure

    ones = jnp.ones(2)
    compiled = jax.jit(jmae.update).lower(metric.init(), ones, ones).compile()
    serialized = pickle.loads(pickle.dumps(serialize_executable.serialize(compiled)))
    loaded = serialize_executable.deserialize_and_load(
        *serialized, execution_devices=jax.devices()[:1]
    )
    assert jmae.table(loaded(metric.init(), 8 * ones, 0 * ones)).to_dict("") == {"x": 1, "y": 1}


LOAD_SCRIPT = """
import pickle, sys, jax, jmae
exported, state = pickle.load(sys.stdin.buffer)
print(jax.export.deserialize(exported).call(jax.numpy.array([3.0, -4])))
print(type(state) is type(jmae.Metric(groups={"store": ["a", "b"]}).init()))
"""


def test_exported_rmse_and_cloudpickled_state_load_in_a_new_process():
    run_step = jax.jit(lambda errors: jmae.update(jmae.init(statistic="rmse"), errors, 0 * errors))
    exported = jax.export.export(run_step)(jnp.ones(2)).serialize()
    pickled = cloudpickle.dumps((exported, make_store_state(["a", "b"])))
    output = subprocess.check_output([sys.executable, "-c", LOAD_SCRIPT], input=pickled)
    assert output.decode().splitlines() == ["State(rmse=3.53553, count=2)", "True"]


def test_state_with_a_period_can_be_exported():
    state, batch = jmae.Metric(period=360).init(), (jnp.array([350.0]), jnp.array([10.0]))
    serialized = jax.export.export(jax.jit(jmae.update))(state, *batch).serialize()
    assert jmae.compute(jax.export.deserialize(serialized).call(state, *batch)) == 20


def test_states_that_differ_only_in_their_labels_share_compiled_code():
    def score_labels(labels):
        metric, ones = jmae.Metric({"part": labels}, period=5), jnp.ones(2)
        state = metric.update(metric.init(), ones, ones)
        return jmae.compute(jmae.merge(state, state, axis="part"))

    score_labels(["a", "b"])
    with record_compilations() as compilations:
        score_labels(["c", "d"])
    assert compilations == []


def round_trip(serializer, state, template, checkpoint_directory):
    if serializer == "flax":
        return flax.serialization.from_bytes(template, flax.serialization.to_bytes(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(checkpoint_directory / "state", state, force=True)
        checkpointer.wait_until_finished()
        return checkpointer.restore(checkpoint_directory / "state", template)


@pytest.mark.parametrize("serializer", ["flax", "orbax"])
def test_checkpoint_restores_only_into_a_matching_template(serializer, tmp_path):
    stores = ["oslo", "rome"]
    state = jmae.update(make_store_state(stores), [4, 9], [0, 0], groups={"store": stores})
    restored = round_trip(
        serializer, {"a": state}, {"a": make_store_state(pd.Categorical(stores))}, tmp_path
    )
    assert jmae.table(restored["a"]).to_dict("") == {"oslo": 4, "rome": 9}
    assert restored["a"].residue is restored["a"][2]
    rmse_state = jmae.init(2, statistic="rmse")
    for saved, template in [
        (state, make_store_state(stores[::-1])),
        (state, make_store_state(stores, "bias")),
        (state, make_store_state(stores, name="shop")),
        (state, jmae.init(2)),
        (rmse_state, jmae.init(2)),
        (jmae.init(2), rmse_state),
        (jmae.bootstrap.init(2, statistic="bias"), jmae.bootstrap.init(2)),
    ]:
        with pytest.raises(ValueError, match="residue"):
            round_trip(serializer, saved, template, tmp_path)


def test_unnamed_mae_keeps_its_field_names():
    assert jmae.init()._fields == jmae.Metric(3, period=9).init()._fields == jmae.State._fields


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


DAYS = pd.to_datetime(["1969-12-31", "2026-01-01"])
ZONED_DAYS = DAYS.tz_localize("UTC")
# These keys are in users' checkpoints, and must never change.
LABELS_BY_DIGEST = {
    "0397b270": [["oslo", "røm"], np.array(["oslo", "røm"]), pl.Series(["oslo", "røm"])],
    "32492f8c": [range(2), [0, 1], [False, True], [0.0, 1.0], pa.array([0, 1], "uint8")],
    "340d800e": [
        [5, 2**40, -1],
        np.array([5, 2**40, -1.0]),
        [*map(decimal.Decimal, [5, 2**40, -1])],
    ],
    "c8e29695": [[0.1, 2.5], np.float32([0.1, 2.5]), np.float32([0.1, 2.5]).tolist()],
    "4dd7f0ea": [
        DAYS,
        DAYS.as_unit("ns"),
        list(DAYS),
        list(DAYS.date),
        pl.Series(DAYS.date.tolist()),
    ],
    "c31c4d30": [
        ZONED_DAYS,
        ZONED_DAYS.tz_convert("Asia/Tokyo"),
        pl.Series(ZONED_DAYS),
        ZONED_DAYS.to_pydatetime(),
    ],
    "8ae987b8": [pd.to_timedelta([1, 6], "h"), [datetime.timedelta(hours=x) for x in (1, 6)]],
    "7e6a3305": [np.array([1, 2], "M8[ns]"), list(pd.to_datetime([1, 2]))],
    "72c7a454": [pd.period_range("2026-01", periods=2, freq="M")],
    "dcced70e": [pd.interval_range(0, 2), pd.interval_range(0.0, 2.0)],
    "71a42244": [Colour],
    "9b8e4888": [[("a", 1), ("b", 2)], pd.MultiIndex.from_tuples([("a", 1), ("b", 2)])],
}


@pytest.mark.parametrize("digest", LABELS_BY_DIGEST)
def test_residue_key_depends_only_on_label_values(digest):
    for labels in LABELS_BY_DIGEST[digest]:
        state = make_store_state(labels, "rmse", name="my store")
        assert state._fields[2] == f"residue_rmse_mystore_{digest}"


def make_grid_state(variables):
    metric = jmae.Metric({"variable": variables}, groups={"store": ["oslo", "rome"]})
    frame = pd.DataFrame({"price": [1, 2], "count": [10, 20]})
    return metric.update(metric.init(), frame, 0 * frame, groups=["oslo", "rome"])


def test_state_with_indexed_leaves_is_never_matched_by_position():
    first, second = (
        jax.tree.map(lambda leaf: leaf[0], make_grid_state(x))
        for x in (["price", "count"], ["count", "price"])
    )
    assert_totals(first + jmae.init(2) + first, ([2, 20], [2, 2]))
    stacked = jax.tree.map(lambda leaf: leaf[None], first)
    for row in (first, first + jmae.init(2), jmae.merge(stacked, axis=0)):
        for other_state in (second, jmae.Metric({"variable": ["count", "price"]}).init()):
            with pytest.raises(ValueError, match=r"no longer fits.*jmae.select"):
                row + other_state
    frame = pd.DataFrame({"count": [1], "price": [1]})
    with pytest.raises(ValueError, match=r"labelled data.*jmae.select"):
        jmae.update(first, frame, frame)
    assert_totals(sum(jax.tree.map(jnp.sum, x) for x in (first, second)), (22, 4))
