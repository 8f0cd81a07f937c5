"""Tests of `jmae.score`, compared with pandas and xarray."""

import enum

import dask.array as da
import dask.dataframe as dd
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from helpers import STATISTICS, assert_close, assert_totals, make_normal_array, record_compilations
from hypothesis import given
from hypothesis import strategies as st
from test_random_labels import LABEL_REPRESENTATIONS, draw_column

import jmae

FRAME_CONVERTERS = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "Arrow": lambda frame: pa.table(frame.reset_index(drop=True)),
    "dask": lambda frame: dd.from_pandas(frame, 3),
}
parametrize_frames = pytest.mark.parametrize(
    "convert_frame", FRAME_CONVERTERS.values(), ids=FRAME_CONVERTERS
)


def make_sales_frame(row_count, seed=0):
    rng = np.random.default_rng(seed)
    numeric_columns = {name: rng.normal(size=row_count) for name in ("ets", "arima", "sales")}
    stores = rng.choice([f"store {index}" for index in rng.choice(30, 4, replace=False)], row_count)
    return pd.DataFrame(
        {"store": stores, "horizon": rng.integers(1, 4, row_count), **numeric_columns}
    )


def get_labels(state):
    return list(jmae.table(state).to_pandas().index)


@parametrize_frames
def test_merged_files_of_several_models_agree_with_pandas_and_compile_nothing(convert_frame):
    def score_frame(frame):
        file, keys = convert_frame(frame), convert_frame(frame[["store", "horizon"]])
        models = {name: file[name] for name in ("ets", "arima")}
        return jmae.score(models, file["sales"], by=keys, statistic=STATISTICS)

    files = [make_sales_frame(40 + seed, seed) for seed in range(4)]
    with record_compilations() as compiled:
        states_per_file = list(map(score_frame, files))
        actual = jmae.table(jmae.merge(*states_per_file)).to_pandas().dropna()
    assert compiled == []
    assert list(states_per_file[0]) == ["ets", "arima"]
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(states_per_file))
    all_rows = pd.concat(files)
    for name in ("ets", "arima"):
        errors = (
            all_rows.assign(error=all_rows[name] - all_rows.sales)
            .groupby(["store", "horizon"])
            .error
        )
        assert actual.bias[name].to_dict() == pytest.approx(errors.mean().to_dict(), abs=1e-6)
        assert actual["count"][name].to_dict() == errors.count().to_dict()


def test_every_form_of_by_gives_the_state_of_the_equivalent_metric():
    frame = make_sales_frame(30)
    metric = jmae.Metric(groups={"store": sorted(set(frame.store)), "horizon": [1, 2, 3]}, period=1)
    options = {"mask": frame.ets > -1, "weights": abs(frame.arima)}
    expected = metric.update(metric.init(), frame.ets, frame.sales, groups=frame, **options)
    for by in (
        frame[["store", "horizon"]],
        [frame.store, pl.Series("horizon", frame.horizon)],
        (pd.Index(frame.store), {"horizon": jnp.asarray(frame.horizon)}),
        {"store": list(frame.store), "horizon": da.from_array(frame.horizon.to_numpy(), 7)},
    ):
        state = jmae.score(frame.ets, frame.sales, by=by, period=1, **options)
        assert type(state) is type(expected)
        assert_totals(state, expected.totals())


@pytest.mark.parametrize("label_type", LABEL_REPRESENTATIONS)
@given(data=st.data(), row_order=st.permutations(range(4)))
def test_groups_are_the_observed_labels_in_any_container(label_type, data, row_order):
    errors = np.array([1.0, 2, 4, 8])
    state = jmae.score(
        errors[row_order * 2], np.zeros(8), by={"key": draw_column(data, label_type, row_order * 2)}
    )
    assert state.sum.shape == (4,)
    selected = jmae.select(state, {"key": draw_column(data, label_type, range(4))})
    assert_close(jmae.compute(selected), errors)


@pytest.mark.parametrize("make_column", [list, np.array, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize("labels", [
    ["a", "b", "c"], [-128, 0, 127], [-5, 3, 10**12], [-0.5, 0.1, 2.0],
    list(pd.date_range("2026", periods=3).to_pydatetime()),
    list(pd.date_range("2026", periods=3, tz="Europe/Oslo").to_pydatetime()),
], ids=["text", "small range", "large range", "floats", "times", "timezone-aware"])  # fmt: skip
def test_group_labels_are_sorted(labels, make_column):
    keys = make_column([labels[index] for index in (2, 0, 1, 2)])
    state = jmae.score([3, 1, 2, 3], np.zeros(4), by={"key": keys})
    assert (get_labels(state), jmae.compute(state).tolist()) == (labels, [1, 2, 3])


SIZES = ["small", "medium", "large", "huge"]


@pytest.mark.parametrize("repeat_count", [1, 5], ids=["fewer rows than categories", "more rows"])
@pytest.mark.parametrize("make_column", [
    pd.Series, xr.DataArray, lambda x: pa.array(x.as_ordered()),
    lambda x: pl.Series(list(x), dtype=pl.Enum(SIZES)),
])  # fmt: skip
def test_categorical_key_keeps_its_category_order(make_column, repeat_count):
    keys = make_column(pd.Categorical(["large", "small", "medium"] * repeat_count, SIZES))
    assert (
        get_labels(
            jmae.score(np.ones(3 * repeat_count), np.ones(3 * repeat_count), by={"size": keys})
        )
        == SIZES[:3]
    )


@pytest.mark.parametrize("make_column", [pd.Series, pa.array])
def test_timezone_aware_categorical_keeps_its_category_order(make_column):
    times = pd.date_range("2026", periods=4, tz="Europe/Oslo")[[2, 0, 3, 1]]
    keys = make_column(pd.Categorical(times[[3, 1, 0]], times, ordered=True))
    state = jmae.score([3, 2, 1], np.zeros(3), by={"time": keys})
    assert (get_labels(state), jmae.compute(state).tolist()) == (list(times[[0, 1, 3]]), [1, 2, 3])


def test_unordered_arrow_dictionary_is_sorted():
    column = pl.Series(["b", "c", "a"], dtype=pl.Categorical)
    for keys in (column, column.to_arrow(), pa.array(list(column)).dictionary_encode()):
        assert get_labels(jmae.score(np.ones(3), np.ones(3), by={"key": keys})) == [*"abc"]


def test_nan_in_arrow_dictionary_raises_unless_masked():
    by = {"key": pa.array([2.5, np.nan, 0.5]).dictionary_encode()}
    state = jmae.score([1, 2, 3], np.zeros(3), by=by, mask=[1, 0, 1])
    assert jmae.table(state).to_dict("") == {"0.5": 3, "2.5": 1}
    with pytest.raises(ValueError, match="a missing label"):
        jmae.score([1, 2, 3], np.zeros(3), by=by)


@pytest.mark.parametrize("make_column", [
    list, np.array, pd.Series, pl.Series, pa.array, lambda x: da.from_array(np.array(x), 2),
    lambda x: pd.Series(x, dtype="boolean"),
])  # fmt: skip
@pytest.mark.parametrize("masked_label", [True, None])
def test_boolean_keys_are_labelled_false_and_true(make_column, masked_label):
    state = jmae.score(
        [1, 2, 3], np.zeros(3), by={"key": make_column([True, False, masked_label])}, mask=[1, 1, 0]
    )
    assert jmae.table(state).to_dict("") == {"False": 2, "True": 1}


def test_unorderable_labels_keep_their_order_and_masked_labels_are_omitted():
    colours = list(enum.Enum("Colour", "RED BLUE"))
    assert get_labels(jmae.score([1, 2], [0, 0], by={"colour": colours})) == colours
    masked_keys = np.ma.masked_equal([3, -999, 1], -999)
    for keys in (masked_keys, da.from_array(masked_keys, 1, asarray=False)):
        assert jmae.table(jmae.score([1, 2, 3], np.zeros(3), by={"k": keys})).to_dict("") == {
            "1": 3,
            "3": 1,
        }


@pytest.mark.parametrize("chunks", [None, 2])
def test_xarray_retains_dimensions_and_groups_by_coordinates(chunks):
    coords = {"time": pd.date_range("2026-01-30", periods=4), "lead": [12, 6], "lat": [0, 30, 60]}
    forecast, truth = (
        xr.DataArray(make_normal_array(4, 2, 3, seed=seed), coords) for seed in (0, 1)
    )
    area = np.cos(np.deg2rad(truth.lat))
    errors = abs(forecast - truth).weighted(area).mean("lat")
    expected = errors.groupby("time.month").mean().transpose("month", "lead")

    truth = truth.sortby("time", ascending=False).T
    if chunks:
        forecast, truth = forecast.chunk(chunks), truth.chunk(chunks)
    options = {"by": truth.time.dt.month, "keep": "lead", "weights": area}
    state = jmae.score(forecast, truth, **options)
    assert_close(jmae.compute(state), expected)
    assert get_labels(state) == [(1, 12), (1, 6), (2, 12), (2, 6)]
    datasets = (xr.Dataset({"wind": array}) for array in (forecast, truth))
    assert_close(jmae.compute(jmae.score(*datasets, **options))["wind"], expected)
    unlabelled_state = jmae.score(
        forecast.drop_vars("lat"), np.zeros((4, 2, 3)), keep=["lat", "lead"]
    )
    assert get_labels(unlabelled_state)[:3] == [(0, 12), (0, 6), (1, 12)]


@parametrize_frames
def test_keep_columns_matches_columns_by_name(convert_frame):
    frame = pd.DataFrame({"rain": [1, 2, np.nan], "temp": [21, 22, 23]})
    zeros = convert_frame(0 * frame[["temp", "rain"]])
    state = jmae.score(convert_frame(frame), zeros, keep="columns", skip_missing=True)
    assert jmae.table(state).to_dict("") == {"rain": 1.5, "temp": 22}


def test_score_without_labels_returns_the_base_state_class_also_under_jit():
    for score in (jmae.score, jax.jit(jmae.score)):
        state = score(np.array([1, 3]), np.zeros(2))
        assert (type(state), jmae.compute(state)) == (jmae.State, 2)
    score_by_store = jax.jit(lambda preds: jmae.score(preds, np.zeros(2), by={"store": ["b", "a"]}))
    assert jmae.table(score_by_store(np.array([1, 3]))).to_dict("") == {"a": 3, "b": 1}


@pytest.mark.parametrize("make_column", [list, pd.Series, pd.Categorical, pl.Series, pa.array])
@pytest.mark.parametrize("label", ["a", 1, 0.5, pd.Timestamp("2026", tz="UTC")])
def test_missing_label_raises_unless_masked(label, make_column):
    by = {"store": make_column([label, None])}
    with pytest.raises(ValueError, match=r"\['store'\] holds .*a missing label.*mask="):
        jmae.score([1, 2], [0, 0], by=by)
    assert_close(jmae.compute(jmae.score([1, 2], [0, 0], by=by, mask=[1, 0])), [1])


STORE = pd.Series(["a", "b"], name="store")


@pytest.mark.parametrize(("arguments", "message"), [
    ({"by": pd.Series(["a", "b"])}, "by needs a name"),
    ({"by": pl.Series(["a", "b"])}, "by needs a name"),
    ({"by": np.arange(2)}, "by needs a name"),
    ({"by": da.arange(2)}, "by needs a name"),
    ({"by": ["a", "b"]}, "by needs a name"),
    ({"by": "store"}, "by needs a name"),
    ({"by": [STORE, STORE]}, "'store' twice"),
    ({"by": STORE[:0]}, "has no labels"),
    ({"by": STORE[::-1]}, "row index"),
    ({"by": {"store": [*"abc"]}}, r"\['store'\] has shape \(3,\)"),
    ({"keep": "lead"}, "keep='lead' must be a dimension"),
    ({"keep": "columns"}, "keep='columns' must be"),
])  # fmt: skip
def test_invalid_by_or_keep_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        jmae.score(pd.Series([1, 2]), [0, 0], **arguments)


def test_too_many_groups_raise_before_allocation():
    ids = np.arange(10**5)
    with pytest.raises(ValueError, match=r"10,000,000,000 results.*MultiIndex"):
        jmae.score(ids, ids, by={"a": ids, "b": ids})


def make_sparse_integers(label_count):
    return np.random.default_rng(0).choice(2**53, label_count, replace=False) - 2**52


LABEL_FACTORIES = {
    "consecutive": lambda label_count: np.arange(label_count) - 7,
    "range just too large for a presence table": lambda label_count: np.arange(label_count) * 13,
    "range too large for a lookup table": lambda label_count: (
        np.arange(label_count) * 9 + np.arange(label_count) % 2
    ),
    "sparse": make_sparse_integers,
    "unsigned": lambda label_count: make_sparse_integers(label_count).astype(np.uint64),
    "int32": lambda label_count: np.unique(make_sparse_integers(label_count).astype(np.int32)),
    "floats": lambda label_count: np.append(np.arange(label_count) / 7, [-0.0, np.inf]),
    "float32": lambda label_count: np.arange(label_count, dtype=np.float32) / 7,
    "times": lambda label_count: make_sparse_integers(label_count).view("M8[ns]"),
}


@pytest.mark.parametrize(
    ("row_count", "label_count"), [(2**11, 600), (2**11 + 1, 600), (90_000, 30_000)]
)
@pytest.mark.parametrize("label_type", LABEL_FACTORIES)
def test_every_numeric_lookup_groups_like_pandas(label_type, row_count, label_count):
    rng = np.random.default_rng(1)
    keys, errors = (
        rng.choice(LABEL_FACTORIES[label_type](label_count), row_count),
        rng.random(row_count),
    )
    expected = pd.Series(errors).groupby(keys).mean()
    state = jmae.score(errors, 0 * errors, by={"key": keys})
    assert_close(jmae.compute(state), expected)
    assert get_labels(state) == list(expected.index)

    known_labels = expected.index.to_numpy()[::-2]
    metric, is_known = jmae.Metric(groups={"key": known_labels}), np.isin(keys, known_labels)
    state = metric.update(metric.init(), errors, 0 * errors, is_known, groups=keys)
    assert_close(jmae.compute(state), expected.to_numpy()[::-2])
    is_known[np.argmin(is_known)] = True
    with pytest.raises(ValueError, match="which the Metric's labels"):
        metric.update(metric.init(), errors, 0 * errors, is_known, groups=keys)


def test_key_sorted_in_tiles_keeps_every_label():
    keys = np.repeat([0.5, np.nan, -1.5, 0.5, 9.5], [2**21, 1, 2**21 - 1, 5, 1])
    state = jmae.score(keys, 0 * keys, by={"key": keys}, mask=keys == keys, statistic="bias")
    assert get_labels(state) == jmae.compute(state).tolist() == [-1.5, 0.5, 9.5]


@pytest.mark.parametrize("unit", ["D", "ns"])
def test_multi_index_groups_are_the_sorted_observed_pairs(unit):
    days = pd.to_datetime([3, 1, 2], unit=unit)
    pairs = pd.MultiIndex([["b", "c", "a"], days], [[0, 2, 0, 2, 0], [0, 1, 2, 1, 0]])
    state = jmae.score([1, 2, 4, 8, 3], np.zeros(5), by={"pair": pairs})
    assert get_labels(state) == [("a", days[1]), ("b", days[2]), ("b", days[0])]
    assert_close(jmae.compute(state), [5, 4, 2])
    metric = jmae.Metric(groups={"pair": pairs.unique().sort_values()})
    assert type(state) is type(metric.init())
    assert jmae.compute(jmae.update(state, [2], [0], groups={"pair": pairs[2:3]}))[1] == 3
    assert jmae.compute(jmae.select(state, {"pair": pairs[1]})) == 5


def test_dask_frame_is_read_once_for_all_keys_and_models():
    read_lengths = []

    def record_read(partition):
        read_lengths.append(len(partition))
        return partition

    frame = dd.from_pandas(make_sales_frame(10), 2)
    frame = frame.map_partitions(record_read, meta=frame._meta)
    jmae.score({x: frame[x] for x in ("ets", "arima")}, frame.sales, by=frame[["store"]])
    assert read_lengths == [5, 5]


def make_cutoff_frame(num_series):
    """Returns two rows per series, each with a distinct cutoff date."""
    rows = np.arange(2 * num_series)
    return pd.DataFrame({"series": rows // 2, "cutoff": pd.to_datetime(rows, unit="D"), "e": rows})


def test_size_limit_covers_all_states_and_its_error_names_the_fix():
    df = make_cutoff_frame(3000)
    models = {"a": df.e, "b": df.e}
    with pytest.raises(ValueError, match="108,000,000 results") as exc_info:
        jmae.score(models, 0 * df.e, by=df[["series", "cutoff"]], statistic=STATISTICS)
    suggested_by = str(exc_info.value).partition("by=")[2].removesuffix(".")
    states = jmae.score(models, 0 * df.e, by=eval(suggested_by), statistic=STATISTICS)
    frame = jmae.table(states).to_pandas()
    assert frame.index.names == [None, "series", "cutoff"]
    assert frame.mae["b"].to_dict() == df.set_index(["series", "cutoff"]).e.to_dict()
    assert jmae.merge(states, axis=[("series", "cutoff")])["a"]["mae"].count == 6000


def test_tuple_containing_nan_is_a_missing_label():
    pairs = pd.MultiIndex.from_arrays([["b", None, "a"], [1, 2, 3]])
    with pytest.raises(ValueError, match=r"\(nan, 2\)\], a missing label"):
        jmae.score([1, 2, 4], [0, 0, 0], by={"pair": pairs})
    state = jmae.score([1, 2, 4], [0, 0, 0], by={"pair": pairs}, mask=[1, 0, 1])
    assert get_labels(jax.device_put(state)) == [("a", 3), ("b", 1)]
