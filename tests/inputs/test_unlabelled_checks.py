"""An unlabelled argument raises an error if the labelled inputs have different label orders.

The valid variants of each rejected call are tested too.
"""

import dask.dataframe as dd
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from helpers import assert_close

import jmae
from jmae import mean_absolute_error as mae

ORDER_MESSAGE = r"different orders.*Give .* its labels, or put .* in the order of"
TRUTH = xr.DataArray(np.zeros((2, 4)), {"time": [5, 6], "lat": [-60, -20, 20, 60]})
FORECAST = TRUTH + np.array([1, 1, 9, 9])
REVERSED = FORECAST.sortby("lat", ascending=False)
SOUTH_MASK = np.array([[1, 1, 0, 0]])


@pytest.mark.parametrize("unlabelled", [
    SOUTH_MASK, SOUTH_MASK.tolist(), jnp.asarray(SOUTH_MASK), np.tile(SOUTH_MASK, (2, 1)),
    xr.DataArray(SOUTH_MASK[0], dims="lat"), xr.Variable("lat", SOUTH_MASK[0]),
])  # fmt: skip
@pytest.mark.parametrize("argument", ["mask", "weights", "groups"])
def test_unlabelled_option_with_reordered_inputs_raises(argument, unlabelled):
    sizes = {"num_groups": 2} if argument == "groups" else {}
    for pair in [(REVERSED, TRUTH), (TRUTH, REVERSED), (REVERSED.chunk(), TRUTH)]:
        with pytest.raises(ValueError, match=f"labels of 'lat' in {ORDER_MESSAGE} {argument}"):
            mae(*pair, **sizes, **{argument: unlabelled})
    assert mae(FORECAST, TRUTH, **sizes, **{argument: unlabelled}).min() == 1


@pytest.mark.parametrize("make_column", [np.array, pd.Series, pl.Series, pa.array])
def test_every_entry_point_rejects_an_unlabelled_column_with_reordered_rows(make_column):
    preds, target = (x[0].assign_coords(lat=(x.lat + 60) // 40) for x in (REVERSED, TRUTH))
    column, empty_bootstrap, key = (
        make_column([1, 1, 0, 0]),
        jmae.bootstrap.init(2),
        jax.random.key(0),
    )
    for call in [
        lambda: jmae.score(target, preds, weights=column),
        lambda: jmae.score(target, preds, by={"half": column}),
        lambda: jmae.bootstrap.update(empty_bootstrap, key, target, preds, clusters=column),
        lambda: jmae.pad_batch((target, preds, column), 4),
    ]:
        with pytest.raises(ValueError, match=ORDER_MESSAGE):
            call()


def test_option_that_is_unambiguous_in_both_orders_is_accepted():
    south = xr.DataArray(SOUTH_MASK[0], {"lat": TRUTH.lat})
    for weights in (south, south[::-1], south.to_series()):
        assert mae(REVERSED, TRUTH, weights=weights) == 1
    for weights in (2, [1, 3], [[1], [3]], xr.DataArray([1, 3], dims="time")):
        assert mae(REVERSED, TRUTH, weights=weights) == 5
    # `preds` and `target` have one order, so the order of a labelled option is irrelevant.
    assert mae(FORECAST, TRUTH, mask=SOUTH_MASK, weights=south[::-1]) == 1
    assert mae(FORECAST, TRUTH.to_numpy(), weights=south[::-1]) == 1


def test_unlabelled_weights_raise_even_if_symmetric():
    area = np.cos(np.deg2rad(TRUTH.lat))
    with pytest.raises(ValueError, match=ORDER_MESSAGE):
        mae(REVERSED, TRUTH, weights=area.to_numpy()[None])
    assert_close(mae(REVERSED, TRUTH, weights=area), 5)


def test_transposed_dimensions_are_ambiguous_only_if_the_shape_fits_both():
    assert mae(FORECAST, TRUTH.T, weights=SOUTH_MASK) == 1
    assert mae(FORECAST, TRUTH.T, weights=[1, 3]) == 5
    square, zeros = FORECAST[:, 1:3], TRUTH[:, 1:3]
    for weights in ([1, 0], [[1, 0]], np.eye(2)):
        with pytest.raises(ValueError, match=f"dimensions in {ORDER_MESSAGE}"):
            mae(square, zeros.T, weights=weights)
    assert mae(square, zeros.T, weights=xr.DataArray([1, 0], dims="lat")) == 1
    cube = square.expand_dims(member=2)
    assert mae(cube, 0 * cube.transpose("member", "lat", "time"), weights=[1, 3]) == 5


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_reordered_columns_accept_row_weights_and_reject_unlabelled_column_weights(make_frame):
    preds, target = make_frame({"a": [1, 3], "b": [5, 7]}), make_frame({"b": [0, 0], "a": [0, 0]})
    for weights in ([1, 0], [[1], [0]], pd.Series([1, 0]), pl.Series([1, 0])):
        assert mae(preds, target, weights=weights) == 3
    for weights in (pd.Series({"b": 0, "a": 1}), make_frame({"b": [0, 0], "a": [1, 1]})):
        assert mae(preds, target, weights=weights) == 2
    for weights in ([[1, 0]], np.eye(2), make_frame({"x": [1, 1], "y": [0, 0]})):
        with pytest.raises(ValueError, match=f"columns in {ORDER_MESSAGE}"):
            mae(preds, target, weights=weights)


SERIES = pd.Series([1.0, 1, 9, 9], [*"abcd"])
DUPLICATE_LABELS = SERIES.set_axis([*"aabb"])
STACKED = SERIES.set_axis(pd.MultiIndex.from_product([[0, 1]] * 2, names=["store", "day"]))
FRAME = pd.DataFrame([[1, 1, 9, 9]], columns=[6, 12, 18, 24])


@pytest.mark.parametrize(("first", "second"), [
    (FORECAST[0], REVERSED[0]),
    (SERIES, SERIES[::-1]),
    (DUPLICATE_LABELS, DUPLICATE_LABELS[::-1]),
    (SERIES.set_axis(pd.date_range("2026-01-01", periods=4)),
     SERIES.set_axis(pd.date_range("2026-01-02", periods=4))),
    (FORECAST[0], FORECAST[0].assign_coords(lat=FORECAST.lat + 40)),
    (FRAME, FRAME.rename(columns=lambda hours: hours + 6)),
    (SERIES, SERIES.groupby([0, 1, 0, 1]).rolling(1).mean()),
    (STACKED, STACKED.swaplevel().sort_index()),
    (STACKED.unstack(), STACKED.unstack().T),
    (dd.from_pandas(SERIES, 1), dd.from_pandas(SERIES[::-1], 1, sort=False)),
    (FRAME, FRAME.iloc[:, ::-1].rename(columns=str)),
    (FORECAST[:, 1:3], FORECAST[:, 1:3].T),
])  # fmt: skip
def test_models_in_different_orders_cannot_share_an_unlabelled_argument(first, second):
    zeros = np.zeros(np.shape(np.asarray(first)))
    models, target_per_model = (
        {"x": zeros, "a": first, "b": second},
        {x: zeros.copy() for x in "xab"},
    )
    empty_bootstrap, key = dict.fromkeys(models, jmae.bootstrap.init(2)), jax.random.key(0)
    for call in [
        lambda: jmae.score(models, zeros),
        lambda: jmae.score(models, target_per_model, mask=zeros == 0),
        lambda: jmae.score(models, target_per_model, by={"key": zeros}),
        lambda: jmae.update(dict.fromkeys(models, jmae.init()), zeros, models),
        lambda: jmae.bootstrap.update(empty_bootstrap, key, models, zeros),
    ]:
        with pytest.raises(ValueError, match=rf"\['a'\] and \w+\['b'\] have .*{ORDER_MESSAGE}"):
            call()
    assert jmae.compute(jmae.score(models, target_per_model, weights=2)) == {"x": 0, "a": 5, "b": 5}


def test_models_in_different_orders_accept_labelled_arguments():
    models, half = {"a": FORECAST, "b": REVERSED}, (TRUTH.lat > 0).rename("half")
    for state in jmae.score(models, TRUTH, by=half, weights=[1, 2]).values():
        assert_close(jmae.compute(state), [1, 9])
    with pytest.raises(ValueError, match=ORDER_MESSAGE):
        jmae.score(models, TRUTH, by={"half": SOUTH_MASK})


def test_models_with_disjoint_or_equal_labels_share_unlabelled_arguments():
    days = pd.date_range("2026", periods=4)
    indexes = [days, days + 4 * days.freq, days.tz_localize("UTC"), days.as_unit("s"), range(4)]
    models = {number: SERIES.set_axis(index) for number, index in enumerate(indexes)}
    for state in jmae.score(models, np.zeros(4), by={"half": [0, 0, 1, 1]}).values():
        assert_close(jmae.compute(state), [1, 9])
