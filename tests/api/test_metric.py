"""Tests of `jmae.Metric`: settings, named outputs and named groups."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from helpers import (
    assert_close,
    assert_totals,
    compute_reference_totals,
    get_last_member,
    make_batch_with_all_options,
    make_mesh,
    parametrize_maps,
    run_on_devices,
)
from jax.sharding import AxisType

import jmae

BY_STORE = jmae.Metric(groups={"store": ["north", "south"], "month": range(1, 4)})


def test_metric_applies_its_sizes_and_settings():
    sizes, arrays, static_options = make_batch_with_all_options(20)
    metric = jmae.Metric(
        sizes["num_outputs"], groups=sizes["num_groups"], period=2, **static_options
    )
    for data in (arrays, jax.device_put(arrays)):
        expected = compute_reference_totals(**arrays, **sizes, **static_options, period=2)
        assert_totals(metric.update(metric.init(), **data), expected)


def test_metric_is_frozen_hashable_and_a_valid_jit_argument():
    equal_metric = jmae.Metric(groups={"store": np.array(["north", "south"]), "month": range(1, 4)})
    assert len({BY_STORE, equal_metric, pickle.loads(pickle.dumps(equal_metric))}) == 1
    assert (
        dataclasses.replace(equal_metric, period=5)
        == jmae.Metric(groups=dict(equal_metric.groups), period=5)
        != equal_metric
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        equal_metric.period = 5
    assert (
        jax.jit(lambda metric: metric.init())(equal_metric).sum.shape
        == equal_metric.shape
        == (2, 3)
    )


def test_coordinate_keys_broadcast_by_dimension_name():
    grid = xr.DataArray([[1, 2], [5, 6]], {"month": [3, 1], "store": ["south", "north"]})
    state = BY_STORE.update(BY_STORE.init(), grid, 0 * grid, groups=grid.coords)
    assert_close(jmae.compute(state), [[6, np.nan, 2], [5, np.nan, 1]])


def test_named_outputs_align_with_either_labelled_input():
    metric, frame = jmae.Metric({"part": ["x", "y"]}), pd.DataFrame({"y": [9], "x": [2]})
    zero_inputs = [np.zeros((1, 2)), pd.DataFrame([[0, 0]]), pl.DataFrame({"p": [0], "q": [0]})]
    for pair in [
        *((frame, x) for x in zero_inputs),
        *((x, frame) for x in zero_inputs),
        (frame.iloc[0], [0, 0]),
    ]:
        assert_close(metric.forward(metric.init(), *pair)[1], [2, 9])
    assert_close(metric.forward(metric.init(), [[9, 2]], zero_inputs[1])[1], [9, 2])


GRID = xr.DataArray(np.ones((2, 2)), {"time": [0, 1], "lead": [6, 18]})


@pytest.mark.parametrize(("metric", "arguments", "message"), [
    (jmae.Metric({"lead": [6, 12]}), {}, r"'lead'.*\[12\].*\[18\]"),
    (jmae.Metric({"lead": [6, 12, 18]}), {}, r"'lead'.*\[12\]"),
    (jmae.Metric({"time": ["a", "b"]}), {}, "'time'"),
    (jmae.Metric({"level": [1, 2]}), {}, "outputs have the axes.*level"),
    (jmae.Metric({"lead": [6, 12]}), {"preds": GRID.to_pandas(), "target": GRID.values}, "'lead'"),
    (
        jmae.Metric({"lead": [6, 18]}, output_axes=5),
        {"preds": GRID.to_pandas(), "target": GRID.values},
        "output_axes has the number 5",
    ),
    (jmae.Metric(), {"groups": [0, 0]}, "has none"),
    (BY_STORE, {}, "pass groups="),
    (BY_STORE, {"groups": [0, 0]}, "dict or a frame"),
    (BY_STORE, {"groups": {"store": [0, 0]}}, r"month.*has \['store'\]"),
    (BY_STORE, {"groups": {"store": [0, 0], "month": [1, 1, 1]}}, r"groups\['month'\] has shape"),
    (jmae.Metric(2), {"state": jmae.init()}, r"metric.init\(\)"),
])  # fmt: skip
def test_data_incompatible_with_the_metric_raises(metric, arguments, message):
    with pytest.raises(ValueError, match=message):
        metric.update(**{"state": metric.init(), "preds": GRID, "target": GRID} | arguments)


@pytest.mark.parametrize(("arguments", "error_type", "message"), [
    ({"outputs": {"a": ["x", "y", "x"]}}, ValueError, r"'a'.*repeated.*\['x'\]"),
    ({"groups": {"a": [1.0, np.nan]}}, ValueError, "missing"),
    ({"groups": {"a": [1, 0, "other"]}}, TypeError, "all numbers or none"),
    ({"groups": {"a": []}}, ValueError, "at least 1"),
    ({"groups": {"a": "xy"}}, TypeError, "sequence of labels"),
    ({"groups": {"a": {"x", "y"}}}, TypeError, "sequence of labels"),
    ({"outputs": {"a": 2}, "groups": {"a": 2}}, ValueError, "both"),
    ({"groups": {"a": range(10**5), "b": range(10**5)}}, ValueError, "limit"),
])  # fmt: skip
def test_invalid_metric_axes_raise(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        jmae.Metric(**arguments)


def make_mapped_inputs():
    metric = jmae.Metric(groups={"a": [10**6, 5], "b": [4, 2]}, axis_name="d")
    return metric, np.arange(8.0), {"a": np.repeat([5, 10**6], 4), "b": np.tile([2, 4], 4)}


@parametrize_maps
def test_forward_across_devices_has_correct_totals_and_gradient(map_kind):
    metric, errors, keys = make_mapped_inputs()

    def compute_gradient(errors, keys):
        def compute_loss(errors):
            state, values = metric.forward(metric.init(), errors, 0 * errors - 1, groups=keys)
            return values.sum(), state

        return jax.grad(compute_loss, has_aux=True)(errors)

    gradient, state = run_on_devices(map_kind, compute_gradient, errors, keys)
    assert_close(jmae.compute(get_last_member(state)), [[7, 6], [3, 2]])
    assert_close(gradient, np.full((4, 2), 0.5 if map_kind == "shard_map" else 2))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_keys_work_in_strict_modes(axis_type):
    metric, *data = make_mapped_inputs()
    metric = dataclasses.replace(metric, axis_name=None)
    errors, keys = jax.device_put(data, jax.NamedSharding(make_mesh(axis_type, d=4), jax.P("d")))
    state = metric.init(like=errors)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        state = metric.update(state, errors, jax.jit(jnp.negative)(errors), groups=keys)
    assert_close(jmae.compute(state), [[12, 10], [4, 2]])


BERLIN_TIMES = pd.date_range("2026-10-25 02:00+02:00", periods=2, freq="h").tz_convert(
    "Europe/Berlin"
)


def test_timezone_aware_coordinate_labels_outputs_and_groups():
    grid = xr.DataArray([[1, 1], [9, 9]], {"time": BERLIN_TIMES, "lat": [0, 60]})
    by_output, by_group = jmae.Metric({"time": grid.time}), jmae.Metric(groups={"time": grid.time})
    data = grid[::-1].T
    for state in (
        by_output.update(by_output.init(), data, 0 * data),
        by_group.update(by_group.init(), data, 0 * data, groups=data.coords),
    ):
        assert list(jmae.table(state + state).to_dict("").items()) == [
            ("2026-10-25 02:00:00+02:00", 1),
            ("2026-10-25 02:00:00+01:00", 9),
        ]


def test_order_of_ambiguous_local_times_distinguishes_metrics():
    first, second = (
        jmae.Metric({"time": pa.array(times)}) for times in (BERLIN_TIMES, BERLIN_TIMES[::-1])
    )
    assert first != second
    state = first.update(first.init(), [1, 9], [0, 0]) + second.update(
        second.init(), [9, 1], [0, 0]
    )
    assert_close(jmae.compute(state), [1, 9])
