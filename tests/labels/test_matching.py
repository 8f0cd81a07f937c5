"""Labelled inputs are aligned by label, or raise an error."""

import subprocess
import sys
from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr
from helpers import assert_close, assert_totals
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from sklearn.model_selection import train_test_split

import jmae
from jmae import mean_absolute_error as mae

VECTOR = xr.DataArray([1, 2, 5], {"lat": [-60, 0, 60]})
MATRIX = xr.DataArray([[1, 2], [5, 6]], {"time": [0, 1], "lat": [0, 60]})
COLUMN = pd.Series([1, 2], [7, 8])
WEATHER = {"rain": [1, 2], "temp": [21, 22]}
SWAPPED = dict(reversed(WEATHER.items()))
FRAME_FACTORIES = [pd.DataFrame, pl.DataFrame, pa.table]


def compute_mae_with_padding(preds, target):
    (preds, target), mask = jmae.pad_batch((preds, target), 4)
    return mae(preds, target, mask=mask)


def compute_mae_with_bootstrap(preds, target):
    state = jmae.bootstrap.update(jmae.bootstrap.init(2), jax.random.key(0), preds, target)
    return jmae.compute(state.estimate)


parametrize_entry_points = pytest.mark.parametrize("compute_mae", [
    mae,
    compute_mae_with_padding,
    compute_mae_with_bootstrap,
    lambda *pair: jmae.compute(jmae.update(jmae.init(), *pair)),
    lambda *pair: jmae.forward({"a": jmae.init()}, *pair)[1]["a"],
    lambda *pair: jmae.Metric().forward(jmae.init(), *pair)[1],
], ids=["mean_absolute_error", "pad_batch", "bootstrap", "update", "tree", "Metric"])  # fmt: skip


@parametrize_entry_points
def test_reordered_labels_are_aligned(compute_mae):
    assert compute_mae(VECTOR, VECTOR.sortby("lat", ascending=False)) == 0
    assert compute_mae(VECTOR, VECTOR[[1, 2, 0]]) == 0
    assert compute_mae(VECTOR.to_series()[::-1], VECTOR) == 0
    assert compute_mae(MATRIX, MATRIX.T) == 0
    assert compute_mae(MATRIX.variable, MATRIX.variable.T) == 0
    assert (
        compute_mae(pl.DataFrame({"^a$": [1], "*": [5]}), pl.DataFrame({"*": [5], "^a$": [1]})) == 0
    )
    for make_preds in FRAME_FACTORIES:
        for make_target in FRAME_FACTORIES:
            assert compute_mae(make_preds(WEATHER), make_target(SWAPPED)) == 0


@parametrize_entry_points
def test_data_with_disjoint_labels_pairs_by_position(compute_mae):
    assert compute_mae(VECTOR[::-1], [5, 2, 1]) == 0
    assert compute_mae(pd.DataFrame({"a": [1, 2], "b": [21, 22]}), pl.DataFrame(WEATHER)) == 0
    _, held_out = train_test_split(pd.Series(range(9)), test_size=3, shuffle=False)
    assert compute_mae(pd.Series(held_out.to_numpy() + 1), held_out) == 1


@parametrize_entry_points
@pytest.mark.parametrize(("preds", "target", "message"), [
    (VECTOR, VECTOR.assign_coords(lat=[-60, 0, 61]), r"'lat'.*\[60\].*\[61\]"),
    (VECTOR, VECTOR[:2], r"'lat'.*\[60\]"),
    (VECTOR[[0, 0, 1]], VECTOR[[0, 1, 0]], r"'lat'.*repeats \[-60\]"),
    (VECTOR.drop_vars("lat"), VECTOR[:1], "'lat' has size"),
    (pd.Series([1, 5]), pd.Series([1, 5])[::-1], r"to_numpy.*reindex"),
    (pd.Series([20, 30, 40], [2, 3, 4]), pd.Series([10, 20, 30], [1, 2, 3]), r"index.*\[2, 3, 4"),
    (pd.Series([1, 5]), pd.Series([5, 1], pd.CategoricalIndex([1, 0])), "row index"),
    (COLUMN, pd.Series([5, 1], pd.Index([None, 7], dtype="Int64")), "row index.*NA"),
    (pd.Series([1, 2, 5], [60, 0, -60]), VECTOR, "row index"),
    (pd.DataFrame(WEATHER), pl.DataFrame({"temp": [1, 2], "wind": [1, 2]}), "columns.*rain.*wind"),
    (pd.DataFrame(WEATHER).iloc[:, [0, 0, 1]], pd.DataFrame(WEATHER).iloc[:, [0, 1, 0]], "repeats"),
])  # fmt: skip
def test_mismatched_labels_raise(compute_mae, preds, target, message):
    with pytest.raises(ValueError, match=message):
        compute_mae(preds, target)


def test_options_broadcast_by_name():
    by_latitude = xr.DataArray([3, 1], {"lat": [60, 0]})
    assert mae(MATRIX, 0 * MATRIX, weights=by_latitude) == 3.75
    assert mae(MATRIX, 0 * MATRIX, weights=by_latitude.to_series()) == 3.75
    assert mae(np.zeros((2, 2)), MATRIX, mask=by_latitude > 1) == 4
    assert_close(mae(MATRIX, 0 * MATRIX, num_groups=2, groups=by_latitude // 3), [3, 4])
    frame = pd.DataFrame(WEATHER)
    assert mae(frame, 0 * frame, weights=pd.Series({"temp": 0, "rain": 1})) == 1.5
    assert mae(frame, 0 * frame, mask=pd.DataFrame(SWAPPED) > 9) == 21.5


@pytest.mark.parametrize(("arguments", "message"), [
    ({"target": MATRIX.rename(lat="lon")}, "dimensions.*lon"),
    ({"target": MATRIX[0]}, "dimensions"),
    ({"weights": VECTOR.rename(lat="lon")}, "weights has the dimensions"),
    ({"preds": COLUMN, "target": [1, 2], "weights": COLUMN[::-1]}, "weights"),
    ({"preds": [1, 2], "target": [1, 2], "mask": COLUMN, "weights": COLUMN[::-1]}, "row index"),
])  # fmt: skip
def test_mismatched_dimensions_or_option_labels_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        mae(**{"preds": MATRIX, "target": MATRIX} | arguments)


def test_dataset_is_treated_as_a_tree():
    truth = xr.Dataset({"wind": MATRIX, "rain": 2 * MATRIX})
    states = {"rain": jmae.init(), "wind": jmae.init()}
    _, values = jmae.forward(
        states, (truth * 2).transpose("lat", "time"), truth, weights=truth.time
    )
    assert values == {"rain": 11, "wind": 5.5}
    (first, second), _ = jmae.pad_batch((truth, truth.transpose("lat", "time")), 3)
    assert_close(first["rain"], second["rain"])


def test_pad_batch_accepts_features_with_other_dimensions():
    features = xr.DataArray(np.ones((5, 2)), {"feature": range(5), "time": [1, 0]})
    (_, features, weights), _ = jmae.pad_batch((MATRIX, features, MATRIX.time[::-1]), 3)
    assert (features.shape, weights.tolist()) == ((3, 5), [0, 1, 0])
    frame = pd.DataFrame(WEATHER)
    assert jmae.pad_batch((frame, frame[["temp"]]), 2)[0][1].tolist() == [[21], [22]]


@pytest.mark.parametrize(("value", "message"), [
    (UserDict({0: 5, 1: 7}), "Pick one entry"),
    (xr.Dataset({"a": VECTOR}), "dict of states"),
    (scipy.sparse.csr_matrix(np.eye(2)), "dense"),
    (BCOO.fromdense(np.eye(2)), "dense"),
    (pint.Quantity([1.0, 2], "km"), "one unit"),
    ([pint.Quantity(1.0, "km"), pint.Quantity(1.0, "m")], "one unit"),
    (xr.DataArray(pint.Quantity([1.0, 2], "km")), "one unit"),
    ([VECTOR, VECTOR[::-1]], "concat"),
])  # fmt: skip
def test_input_that_is_not_a_single_dense_array_raises(value, message):
    with pytest.raises(TypeError, match=message):
        mae(value, value)


@pytest.mark.parametrize("make_column", [pl.Series, pa.array, lambda x: pa.chunked_array([x])])
def test_polars_and_arrow_columns_keep_nulls_and_64_bits(make_column):
    assert mae([2**60, 0], make_column([2**60 + 1, None]), skip_missing=True) == 1
    assert mae([3, 9], make_column([True, None]), skip_missing=True) == 2
    assert mae([3, 9], [0, 0], mask=make_column([True, False])) == 3


def test_data_array_may_have_attributes_or_device_data():
    on_device = xr.DataArray(jnp.ones(3), VECTOR.coords)[::-1]
    assert_close(mae(VECTOR.assign_attrs(units="K"), on_device), 5 / 3)


random_generators = st.integers(0, 2**16).map(np.random.default_rng)


@settings(max_examples=settings().max_examples // 2)
@given(random_generators)
@pytest.mark.slow
def test_shuffled_grids_agree_with_xarray(rng):
    coords = {"time": range(6), "lead": [6, 12, 24], "kind": [*"uvw"], "lat": [-50.5, 0.1, 70]}
    forecast, truth = (xr.DataArray(rng.normal(size=(6, 3, 3, 3)), coords) for _ in range(2))
    truth = truth.where(rng.random(truth.shape) < 0.9)
    area = np.cos(np.deg2rad(truth.lat)) * (1 + truth.time)

    def shuffle_array(x):
        x = x.transpose(*rng.permutation(x.dims).tolist())
        return x.isel({dim: rng.permutation(size) for dim, size in x.sizes.items()})

    retained_axes = rng.permutation(["lead", "kind", "lat"])[:2].tolist()
    metric = jmae.Metric({name: coords[name] for name in retained_axes}, skip_missing=True)
    state = metric.init()
    for times in np.split(rng.permutation(6), 2):
        preds, target, weights = (shuffle_array(x.sel(time=times)) for x in (forecast, truth, area))
        state = metric.update(state, preds, target, weights=weights)
    expected = abs(forecast - truth).weighted(area).mean(set(coords) - set(retained_axes))
    assert_close(jmae.compute(state), expected.transpose(*retained_axes))


@given(random_generators, st.sampled_from([lambda x: x, pl.from_pandas, pa.table]), st.booleans())
def test_shuffled_frames_agree_with_pandas(rng, convert_frame, is_categorical):
    keys = {"store": ["b", "c", "a"], "month": [12, 1, 5, 7]}
    frame = pd.DataFrame({name: rng.choice(labels, 60) for name, labels in keys.items()})
    frame = frame.astype("category") if is_categorical else frame
    preds, target = (pd.DataFrame(rng.normal(size=(60, 3)), columns=[*"xyz"]) for _ in range(2))
    metric = jmae.Metric({"part": [*"zxy"]}, groups=keys)
    state = metric.init()
    for rows in np.split(rng.permutation(60), 2):
        batch_preds, batch_target, groups = (
            convert_frame(x.iloc[rows, rng.permutation(x.shape[1])].reset_index(drop=True))
            for x in (preds, target, frame)
        )
        state = metric.update(state, batch_preds, batch_target, groups=groups)
    expected = (
        (preds - target).abs().groupby([frame.store, frame.month], observed=True).mean().stack()
    )
    actual = metric.table(state).to_pandas().mae.dropna()
    assert actual.to_dict() == pytest.approx(expected.to_dict(), rel=1e-6)
    assert_totals(jmae.merge(state, axis=(0, 1, 2)), (abs(preds - target).to_numpy().sum(), 180))


HOURS = pd.date_range("2026-10-25", periods=3, freq="h", tz="UTC")  # DST ends at 01:00 UTC.


@parametrize_entry_points
@pytest.mark.parametrize(("first", "second"), [
    *(([3, 4, 5], pd.Index([3, 4, 5], dtype=x)) for x in ("Int64", "int64[pyarrow]", "category")),
    (HOURS, HOURS.tz_convert("Europe/Oslo").as_unit("s")),
    (np.float32([0.1, 0.2, np.nan]), [0.1, 0.2, np.nan]),
    (pd.Index(["a", None, "c"], dtype=object), pd.CategoricalIndex(["a", None, "c"])),
    (
        pd.MultiIndex.from_arrays([HOURS, np.float32([0.1, 0.1, 0.2])]),
        pd.MultiIndex.from_arrays([HOURS.tz_convert("Asia/Tokyo"), [0.1, 0.1, 0.2]]),
    ),
])  # fmt: skip
def test_equal_row_labels_pair_across_dtypes(compute_mae, first, second):
    assert compute_mae(pd.Series([1, 2, 5], first), pd.Series([1, 2, 8], second)) == 1
    with pytest.raises(ValueError, match="row index"):
        compute_mae(pd.Series([1, 2, 5], first), pd.Series([1, 2, 8], second)[::-1])


def test_error_names_the_first_differing_rows_of_a_long_index():
    index = np.arange(100_000) * 2
    other = np.append(index[:-1], 7)
    with pytest.raises(ValueError, match=r"has \[199998\] where that of target has \[7\]"):
        mae(pd.Series(0, index), pd.Series(0, other))


@parametrize_entry_points
def test_timezone_aware_and_naive_labels_never_pair(compute_mae):
    naive = HOURS.tz_localize(None)
    for make_container in (
        lambda times: pd.Series([1, 2, 5], times),
        lambda times: pd.DataFrame([[1, 2, 5]], columns=times),
        lambda times: xr.DataArray([1, 2, 5], {"time": times}),
    ):
        with pytest.raises(ValueError, match="with a zone"):
            compute_mae(make_container(HOURS), make_container(naive))


@parametrize_entry_points
def test_coordinates_compare_in_the_narrower_float(compute_mae):
    wide = xr.DataArray([[1, 2, 5], [0, 3, 4]], {"y": [0.3, 0.7], "x": [0.1, 0.2, 0.5]})
    narrow = wide.assign_coords(x=np.float32(wide.x), y=np.float32(wide.y))
    assert compute_mae(wide, narrow) == compute_mae(narrow[:, [1, 2, 0]], wide) == 0
    assert (
        compute_mae(wide[:1].stack(point=["x", "y"]), narrow[:1, ::-1].stack(point=["y", "x"])) == 0
    )


@parametrize_entry_points
def test_any_index_of_a_dimension_provides_its_labels(compute_mae):
    stations = xr.DataArray([1, 5], {"name": ("station", ["a", "b"])}, "station").set_xindex("name")
    assert compute_mae(stations, stations[::-1]) == 0
    assert compute_mae(xr.DataArray([5, 1], {"station": ["b", "a"]}), stations) == 0
    numbered = stations.assign_coords(station=[0, 1])
    with pytest.raises(ValueError, match="'station'"):
        compute_mae(numbered, stations[::-1].assign_coords(station=[0, 1]))


@pytest.mark.parametrize("row_count", [2, 3])
@pytest.mark.parametrize(
    "column_names", [[6, 12], ["rain", "temp"], HOURS[:2]], ids=["int", "text", "time"]
)
def test_weights_series_indexed_by_the_columns_applies_to_columns(column_names, row_count):
    frame, weights = (
        pd.DataFrame([[1, 9]] * row_count, columns=column_names),
        pd.Series([0, 1], column_names[::-1]),
    )
    zeros = np.zeros(frame.shape)
    for pair in [(frame, 0 * frame), (frame, zeros), (zeros, frame), (pd.DataFrame(zeros), frame)]:
        assert mae(*pair, weights=weights) == 1
    misspelt = pd.Series([1, 0], pd.Index([column_names[0], "other"], object))
    with pytest.raises(ValueError, match=r"columns.*other"):
        mae(frame, 0 * frame, weights=misspelt)


def test_weights_series_indexed_like_the_rows_applies_to_rows():
    frame = pd.DataFrame([[1, 1], [9, 9]], [6, 12], [6, 12])
    assert mae(frame, 0 * frame, weights=pd.Series([1, 0], [6, 12])) == 1
    tall = pd.DataFrame([[1, 1], [9, 9], [9, 9]], columns=[6, 12])
    assert mae(tall, 0 * tall, weights=pd.Series([1, 0, 0], [12, 40, 6])) == 1


@pytest.mark.parametrize("make_frame", FRAME_FACTORIES)
def test_stringified_column_names_match_numeric_labels(make_frame):
    from_csv = make_frame({"12": [9], "6": [1]})
    metric = jmae.Metric({"lead": [6, 12]})
    assert_close(metric.forward(metric.init(), from_csv, [[0, 0]])[1], [1, 9])
    assert mae(pd.DataFrame({6: [1], 12: [9]}), from_csv) == 0
    assert mae(pd.DataFrame([[1, 9]]), make_frame({"1": [1], "2": [9]})) == 0


@pytest.mark.slow
def test_xarray_types_registered_as_pytrees_are_not_flattened():
    code = """if True:
        import jax, jmae, xarray as xr
        def raise_error(*_):
            raise ValueError("jmae flattened an xarray object as a pytree")
        for xarray_class in (xr.Dataset, xr.DataArray, xr.Variable):
            jax.tree_util.register_pytree_node(xarray_class, raise_error, raise_error)
        data = xr.Dataset({"wind": xr.DataArray([1, 5], {"lat": [0, 60]})})
        metric = jmae.Metric(groups={"lat": [0, 60]})
        states = metric.update({"wind": metric.init()}, data, 0 * data, groups=data.coords)
        assert jmae.table(states).to_dict() == {"mae/wind/0": 1, "mae/wind/60": 5}
        (a, b), _ = jmae.pad_batch((data, data.wind[::-1]), 3)
        assert a["wind"].tolist() == b.tolist() == [1, 5, 0]
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "make_column", [pl.Series, pa.array, lambda x: pd.Series(x, dtype="Int64")]
)
def test_large_integers_are_not_rounded_if_longdouble_is_float64(make_column, monkeypatch):
    monkeypatch.setattr("jmae._inputs.read._WIDEST_FLOAT_DTYPE", np.dtype(np.float64))
    timestamp = 1_700_000_000_000_000_079
    with pytest.raises(ValueError, match=r"target has integers past 2\*\*53.*mask="):
        mae([timestamp + 2, 0], make_column([timestamp, None]), skip_missing=True)
    with pytest.raises(ValueError, match="preds has integers past"):
        mae([timestamp, 0.5], [0, 0])
    assert mae([3, 0], make_column([1, None]), skip_missing=True) == 2
    assert mae([1e300], [1e300]) == 0


ROW_ORDER_MESSAGE = r"row index.*If the rows are in the same order, pass \w+.to_numpy"


def test_separately_filtered_rows_raise():
    frame = pd.DataFrame({"m": [np.nan, 20, 30, 40], "y": [10, 20, 30, np.nan]})
    y = pd.Series([10, 20, 30, 40])
    shuffled = y.sample(3, random_state=1)
    for pair in [
        (frame.m.dropna(), frame.y.dropna()),
        (y.shift().dropna(), y[:-1]),
        (shuffled.reset_index(drop=True), shuffled),
        (y, y.set_axis(pd.Index(["a", "b", "c", 0]))),
        (y, y.set_axis([3.0, 4.5, 5, 6])),
    ]:
        for preds, target in (pair, pair[::-1]):
            with pytest.raises(ValueError, match=ROW_ORDER_MESSAGE):
                mae(preds, target)
    assert mae(*frame.m.dropna().align(frame.y.dropna(), join="inner")) == 0
    assert mae(frame.m.dropna(), frame.y.dropna().to_numpy()) == 10


@pytest.mark.parametrize("index", [
    [0, 1, 2], [3, 9, 4], [-1, -2, -3], [0.5, 1.5, 2.5], ["2", "1", "0"],
    pd.date_range("1970", periods=3), pd.to_timedelta([2, 1, 0]), pd.CategoricalIndex([*"abc"]),
    pd.MultiIndex.from_arrays([[2, 1, 0], [0, 1, 2]]), pd.Index([None, 7, 8], dtype="Int64"),
])  # fmt: skip
def test_default_index_pairs_with_an_equal_or_disjoint_index(index):
    assert mae(pd.Series([1, 2, 3]), pd.Series([1, 2, 6], index)) == 1
