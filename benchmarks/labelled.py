"""Comparisons on labelled data, with xarray, pandas and polars as the peers.

Each call receives a new length and a new set of labels, so that no cache applies. jmae's time
includes finding the distinct labels and creating the state.
"""

import gc
import itertools

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xarray as xr
from timing import ColdSteps, generate_unique_integer

import jmae


def assign_new_lead_times(*arrays):
    lead_times = np.arange(arrays[0].sizes["lead"]) * 6 + generate_unique_integer()
    return [array.assign_coords(lead=lead_times) for array in arrays]


def make_checked_xarray_steps(make_arguments, score_with_jmae, score_with_xarray):
    """Returns the two steps, after checking jmae's result against xarray's in float64."""
    arguments = make_arguments()
    expected = score_with_xarray(*(array.astype(float) for array in arguments))
    np.testing.assert_allclose(jmae.compute(score_with_jmae(*arguments)), expected, rtol=1e-6)
    return ColdSteps(make_arguments, {"jmae": score_with_jmae, "xarray": score_with_xarray})


def compare_xarray(time_count, reverse_latitude=False):
    """Compares the latitude-weighted MAE of a weather forecast, by lead time and level."""
    coords = {
        "time": range(time_count),
        "lead": range(6, 60, 6),
        "level": [250, 500, 700, 850, 925],
        "lat": np.linspace(-90, 90, 121),
    }
    rng, shape = np.random.default_rng(0), list(map(len, coords.values()))
    buffers = rng.random((2, np.prod(shape) * 300), np.float32)
    widths = itertools.cycle(rng.permutation(range(220, 300)))

    def make_arguments():
        width = next(widths)
        size = np.prod(shape) * width
        preds, target = (
            xr.DataArray(buffer[:size].reshape(*shape, width), coords, [*coords, "x"])
            for buffer in buffers
        )
        if reverse_latitude:
            target = target.isel(lat=slice(None, None, -1))
        return *assign_new_lead_times(preds, target), np.cos(np.deg2rad(preds.lat)).astype("f")

    def score_with_jmae(preds, target, weights):
        return jmae.score(preds, target, keep=("lead", "level"), weights=weights)

    def score_with_xarray(preds, target, weights):
        return abs(preds - target).weighted(weights).mean(["time", "lat", "x"]).values

    return make_checked_xarray_steps(make_arguments, score_with_jmae, score_with_xarray)


def compare_dask(megabytes):
    """Compares the MAE by lead time of two float32 arrays of `megabytes` each, in 15 MB chunks."""
    shape = (round(megabytes / 15), 10, 500, 750)
    buffers = np.random.default_rng(0).random((2, *shape), np.float32)
    widths = itertools.count(750, -1)

    def make_arguments():
        width = next(widths)
        arrays = (da.from_array(x[..., :width], (1, -1, -1, -1), name=False) for x in buffers)
        dims = ("time", "lead", "lat", "lon")
        # np.copy simulates reading each chunk from a file in the page cache.
        return assign_new_lead_times(
            *(xr.DataArray(array.map_blocks(np.copy), dims=dims) for array in arrays)
        )

    def score_with_jmae(preds, target):
        return jmae.score(preds, target, keep="lead")

    def score_with_xarray(preds, target):
        return abs(preds - target).mean(["time", "lat", "lon"]).values

    return make_checked_xarray_steps(make_arguments, score_with_jmae, score_with_xarray)


def compare_two_keys(library, key_type, row_count):
    """Compares the MAE by 50 stores and 9 months, with both pandas and polars as peers.

    jmae reads the frame of `library`. `key_type` is the type of the store column: "category",
    "integer" or "text".
    """
    rng = np.random.default_rng(0)
    store_codes, months = rng.integers(0, 50, row_count), rng.integers(1, 10, row_count)
    value_columns = {"forecast": rng.random(row_count), "sales": rng.random(row_count)}

    def make_arguments():
        first_id = generate_unique_integer()
        start = generate_unique_integer() % (row_count // 5)
        labels = [f"store {store_id}" for store_id in range(first_id, first_id + 50)]
        if key_type == "integer":
            stores = store_codes + first_id
        else:
            stores = pd.Categorical.from_codes(store_codes, labels)
        columns = {"store": stores, "month": months, **value_columns}
        pandas_frame = pd.DataFrame(columns, copy=False)[start:]
        polars_frame = pl.from_pandas(pandas_frame)
        if key_type != "integer":
            dtype = pl.Enum(labels) if key_type == "category" else pl.String
            polars_frame = polars_frame.cast({"store": dtype})
        if key_type == "text":
            strings = pandas_frame.store.cat.categories.take(store_codes[start:])
            pandas_frame = pandas_frame.assign(store=strings)
        return pandas_frame, polars_frame

    def score_with_jmae(pandas_frame, polars_frame):
        frame = {"pandas": pandas_frame, "polars": polars_frame}[library]
        return jmae.score(frame["forecast"], frame["sales"], by=[frame["store"], frame["month"]])

    def score_with_pandas(frame, _):
        return (frame.forecast - frame.sales).abs().groupby([frame.store, frame.month]).mean()

    def score_with_polars(_, frame):
        errors = (pl.col("forecast") - pl.col("sales")).abs()
        return frame.group_by("store", "month").agg(errors.mean())

    arguments = make_arguments()
    expected = score_with_pandas(*arguments)
    actual = jmae.table(score_with_jmae(*arguments)).to_pandas().mae[expected.index]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    steps = {"jmae": score_with_jmae, "pandas": score_with_pandas, "polars": score_with_polars}
    return ColdSteps(make_arguments, steps)


def compare_many_files(file_count, statistic, use_metric=False):
    """Compares scoring `file_count` frames separately and merging the results.

    Each frame has 2,000 to 5,000 rows, and 20 to 80 of 500 stores. With `use_metric`, jmae creates
    a `Metric` for each frame instead of calling `score`.
    """
    rng = np.random.default_rng(0)

    def make_arguments():
        labels = pd.Index([f"store {generate_unique_integer()}" for _ in range(500)])
        frames = []
        for row_count in rng.integers(2000, 5000, file_count):
            store_indices = rng.choice(500, rng.integers(20, 80), replace=False)
            value_columns = {"forecast": rng.random(row_count), "sales": rng.random(row_count)}
            stores = labels[rng.choice(store_indices, row_count)]
            frames.append(pd.DataFrame({"store": stores, **value_columns}))
        gc.collect()  # Otherwise these allocations would trigger a collection in the timed step.
        return [frames]

    def score_frame(frame):
        if not use_metric:
            return jmae.score(frame.forecast, frame.sales, by=frame.store, statistic=statistic)
        metric = jmae.Metric(groups={"store": frame.store.unique()}, statistic=statistic)
        return metric.update(metric.init(), frame.forecast, frame.sales, groups=frame)

    def sum_with_pandas(frame):
        errors = frame.forecast - frame.sales
        terms = {"mae": errors.abs(), "count": 1}
        terms |= {} if statistic == "mae" else {"rmse": errors**2, "bias": errors}
        return pd.DataFrame(terms).groupby(frame.store).sum()

    steps = {
        "jmae": lambda frames: jmae.merge(*map(score_frame, frames)),
        "pandas": lambda frames: pd.concat(map(sum_with_pandas, frames)).groupby(level=0).sum(),
    }
    arguments = make_arguments()
    totals = steps["pandas"](*arguments)
    actual = jmae.table(steps["jmae"](*arguments)).to_pandas().mae[totals.index]
    np.testing.assert_allclose(actual, totals.mae / totals["count"], rtol=1e-6)
    return ColdSteps(make_arguments, steps)


def _make_dates(count):
    return pd.date_range("2024-01-01", periods=count)


def _make_sparse_integers(count):
    return np.random.default_rng(1).choice(2**50, count, replace=False)


def _make_strings(count):
    return pd.Index([f"item {index}" for index in range(count)])


LABEL_FACTORIES = {
    "700 dates": lambda: _make_dates(700),
    "700 dates with a zone": lambda: _make_dates(700).tz_localize("Europe/Oslo"),
    "700 irregular times": lambda: pd.to_datetime(_make_sparse_integers(700)),
    "700 date objects": lambda: pd.Index(_make_dates(700).date),
    "24 months as periods": lambda: pd.period_range("2024-01", periods=24, freq="M"),
    "30,000 texts": lambda: _make_strings(30_000),
    "30,000 text objects": lambda: _make_strings(30_000).astype(object),
    "30,000 categories": lambda: pd.CategoricalIndex(_make_strings(30_000)),
    "30,000 hashed ids": lambda: pd.Index(_make_sparse_integers(30_000)),
    "700 nullable integers": lambda: pd.Index(range(700), dtype="Int64"),
    "700 floats": lambda: pd.Index(np.arange(700) / 10),
}
FRAME_CONVERTERS = {"pandas": pd.DataFrame, "polars": pl.from_pandas, "Arrow": pa.table}


def compare_one_key(key_type, row_count, library="pandas"):
    """Compares the MAE by one key with pandas' `groupby`.

    jmae reads the frame of `library`. Each call omits three random labels of
    `LABEL_FACTORIES[key_type]`.
    """
    rng, all_labels = np.random.default_rng(0), LABEL_FACTORIES[key_type]()
    values = rng.random((2, row_count))

    def make_arguments():
        labels = all_labels.delete(rng.choice(len(all_labels), 3, replace=False))
        forecast, sales = values[:, generate_unique_integer() % (row_count // 5) :]
        key = labels[rng.integers(0, len(labels), len(sales))]
        frame = pd.DataFrame({"key": key, "forecast": forecast, "sales": sales})
        return frame, FRAME_CONVERTERS[library](frame)

    def score_with_jmae(_, frame):
        return jmae.score(frame["forecast"], frame["sales"], by={"key": frame["key"]})

    def score_with_pandas(frame, _):
        return (frame.forecast - frame.sales).abs().groupby(frame.key).mean()

    arguments = make_arguments()
    expected = score_with_pandas(*arguments).dropna()
    state = jmae.select(score_with_jmae(*arguments), {"key": expected.index})
    np.testing.assert_allclose(jmae.compute(state), expected, rtol=1e-6)
    return ColdSteps(make_arguments, {"jmae": score_with_jmae, "pandas": score_with_pandas})


def compare_index_mismatch(dtype, row_count):
    """Compares the time to reject two Series whose indexes differ only in the last label.

    The peer is `==`, for which pandas raises `ValueError` too.
    """
    labels = pd.Index(np.arange(row_count + 1) * 2).astype(dtype)
    preds, target = (pd.Series(0.0, labels.delete(index)) for index in (-1, -2))

    def assert_raises(function):
        try:
            function(preds, target)
        except ValueError:
            return
        raise AssertionError(f"{function.__name__} did not raise ValueError for unequal indexes.")

    return {
        "jmae": lambda: assert_raises(jmae.mean_absolute_error),
        "pandas": lambda: assert_raises(pd.Series.__eq__),
    }
