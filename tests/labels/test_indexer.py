"""Tests of looking up the values of `groups` among a metric's labels."""

import datetime
import decimal
import enum

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from helpers import assert_close, assert_totals

import jmae

ERRORS, ZEROS = np.float32([1, 2, 6]), np.zeros(3, np.float32)
BY_STORE = jmae.Metric(groups={"store": ["north", "south"], "month": range(1, 4)})


def compute_mae_by_key(labels, key, **options):
    metric = jmae.Metric(groups={"key": labels})
    return metric.forward(metric.init(), ERRORS, ZEROS, groups=key, **options)[1]


@pytest.mark.parametrize("make_column", [
    list, np.array, pd.Series, pd.Index, pd.Categorical, pl.Series, pa.array, xr.DataArray,
    lambda x: np.array(x, object),
    lambda x: pd.Series(x, dtype="category"),
    lambda x: pa.array(x).dictionary_encode(),
])  # fmt: skip
@pytest.mark.parametrize("labels", [
    ["b", "a"], [1, 0], [-7, 10**12], [0.1, -1.0], [True, False],
    [datetime.datetime(2026, 2, 1), datetime.datetime(2026, 1, 1)],
    [datetime.date(2026, 2, 1), datetime.date(2026, 1, 1)],
], ids=str)  # fmt: skip
def test_key_values_are_looked_up_as_labels(labels, make_column):
    assert_close(
        compute_mae_by_key(labels, make_column([labels[1], labels[0], labels[1]])), [2, 3.5]
    )


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(("labels", "dtype"), [
    ([1, 0], "uint8"), ([127, -128], "int8"), ([-1, 300, 5], "int16"), ([10**9, 3], "int32"),
    ([0.1, 0.2], "float32"), ([2, 1], "float32"), (range(12, 0, -5), "uint32"),
    ([7, 9, 263], "uint8"),
])  # fmt: skip
def test_numeric_keys_are_labels_on_host_and_device(labels, dtype, to_array):
    key = np.array([labels[1], labels[0], labels[1]], dtype)
    assert_close(compute_mae_by_key(labels, to_array(key)), [2, 3.5, np.nan][: len(labels)])
    key[0] = 99
    assert_close(compute_mae_by_key(labels, to_array(key), mask=[0, 1, 1])[:2], [2, 6])
    assert np.isnan(compute_mae_by_key(labels, jnp.asarray(key))).all()
    with pytest.raises(ValueError, match=r"groups\['key'\] holds \[99"):
        compute_mae_by_key(labels, key)


@pytest.mark.parametrize("to_array", [np.array, jnp.array])
def test_integer_keys_are_indices_into_string_labels(to_array):
    assert_close(compute_mae_by_key(["a", "b"], to_array([1, 0, -1])), [2, 1])
    keys = {"store": to_array([1, -1, 1]), "month": to_array([3, 99, 3])}
    state = BY_STORE.update(BY_STORE.init(), ERRORS, ZEROS, groups=keys)
    assert_totals(state, ([[0, 0, 0], [0, 0, 7]], [[0, 0, 0], [0, 0, 2]]))


@pytest.mark.parametrize("make_column", [
    pd.Series, pd.Index, pl.Series, pa.array, xr.DataArray,
    lambda x: pd.array(x, "Int8"),
    lambda x: pd.Series(x, dtype="int64[pyarrow]"),
    lambda x: xr.DataArray(x).chunk(),
])  # fmt: skip
@pytest.mark.parametrize("labels", [["Jan", "Feb", "Mar"], pd.date_range("2026", periods=3)])
def test_integer_column_is_never_read_as_indices(labels, make_column):
    with pytest.raises(ValueError, match=r"groups\['key'\] is a column of integers.*np.asarray"):
        compute_mae_by_key(labels, make_column([1, 2, 1]))
    assert_close(compute_mae_by_key(labels, np.asarray(make_column([1, 2, 1]))), [np.nan, 3.5, 2])


@pytest.mark.parametrize("to_array", [list, np.array, jnp.array])
def test_integer_keys_raise_if_a_label_parses_as_another_index(to_array):
    for labels in (["1", "2", "3"], ["01", "02", "03"], ["0", "1", "-1"]):
        with pytest.raises(ValueError, match="read as other positions"):
            compute_mae_by_key(labels, to_array([1, 0, 1]))
    for labels in (["0", "1"], ["2025", "2026"]):
        assert_close(compute_mae_by_key(labels, to_array([1, 0, 1])), [2, 3.5])


@pytest.mark.parametrize(
    "labels", [np.array([20260100.0, 20260101]), np.array([5, 2**32 + 5])], ids=["float", "int"]
)
def test_keys_narrowed_by_jit_never_match_another_label(labels):
    keys, labels = labels[[1, 0, 1]], labels.astype(int)
    assert_close(compute_mae_by_key(labels, keys), [2, 3.5])
    with pytest.raises(ValueError, match=r"can't tell these labels apart.*jax_enable_x64"):
        jax.jit(lambda keys: compute_mae_by_key(labels, keys))(keys)
    with jax.enable_x64():
        assert_close(jax.jit(lambda keys: compute_mae_by_key(labels, keys))(keys), [2, 3.5])


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_arrow_strings_exported_by_polars_are_labels(dtype):
    column = pa.table(pl.DataFrame({"key": pl.Series(["a", "b", "a"], dtype=dtype)}))["key"]
    assert_close(compute_mae_by_key(column[1:], column), [2, 3.5])
    with pytest.raises(ValueError, match=r"holds \['a'\]"):
        compute_mae_by_key(["b"], column)


@pytest.mark.parametrize("make_column", [pl.Series, pa.array, pd.Series])
def test_timezone_aware_labels_keep_nanoseconds(make_column):
    times = pd.to_datetime([1, 2]).tz_localize("UTC").tz_convert("Europe/Oslo")
    assert_close(compute_mae_by_key(make_column(times), pl.Series(times[[1, 0, 1]])), [2, 3.5])


def test_dates_outside_the_nanosecond_range_are_preserved_or_raise():
    extreme_dates = np.array(["-0044-03-15", "9999-12-31", "12000-01-01"], "M8[D]")
    state = jmae.Metric({"day": extreme_dates}).init()
    assert list(jmae.table(state).to_dict("")) == ["-044-03-15", "9999-12-31", "12000-01-01"]
    assert_close(compute_mae_by_key(extreme_dates, extreme_dates[[1, 0, 1]]), [2, 3.5, np.nan])
    nanosecond_time = np.datetime64(1, "ns")
    for call in (
        lambda: jmae.Metric({"day": [datetime.date(9999, 12, 31), nanosecond_time]}),
        lambda: state + jmae.Metric({"day": [nanosecond_time]}).init(),
    ):
        with pytest.raises(ValueError, match=r"(9999-12-31|-044-03-15).*out of range"):
            call()
    with pytest.raises(ValueError, match="holds"):
        compute_mae_by_key(extreme_dates, np.array([nanosecond_time] * 3))


@pytest.mark.parametrize("invalid_label", ["west", None])
@pytest.mark.parametrize("make_column", [
    list, pd.Series, pd.Categorical, pl.Series, pa.array,
    lambda x: pl.Series(x, dtype=pl.Categorical),
])  # fmt: skip
def test_unknown_or_missing_label_raises_unless_masked(make_column, invalid_label):
    keys = {"store": make_column(["south", invalid_label, "north"]), "month": [1, 1, 1]}
    with pytest.raises(
        ValueError,
        match=r"groups\['store'\] holds \[('west'\].*'north'|(None|nan)\], a missing label)",
    ):
        BY_STORE.update(BY_STORE.init(), ERRORS, ZEROS, groups=keys)
    state = BY_STORE.update(BY_STORE.init(), ERRORS, ZEROS, mask=[1, 0, 1], groups=keys)
    assert_close(jmae.compute(state)[:, 0], [6, 1])


@pytest.mark.parametrize("key", [pd.Series([1, None, 0], dtype="Int64"), pl.Series([1, None, 0])])
def test_null_integer_key_raises_unless_masked(key):
    labels = [0, 1]
    assert_close(compute_mae_by_key(labels, key, mask=[1, 0, 1]), [6, 1])
    with pytest.raises(ValueError, match=r"groups\['key'\] holds"):
        compute_mae_by_key(labels, key)


def test_unknown_label_does_not_overflow_into_the_next_key():
    keys = {"store": [0, 0, 0], "month": [1, 2, 4]}
    with pytest.raises(ValueError, match=r"groups\['month'\] holds \[4\]"):
        BY_STORE.update(BY_STORE.init(), ERRORS, ZEROS, groups=keys)
    state = BY_STORE.update(
        BY_STORE.init(),
        ERRORS,
        ZEROS,
        groups=jax.tree.map(jnp.array, keys, is_leaf=lambda x: x is not keys),
    )
    assert np.isnan(jmae.compute(state)).all()


BERLIN_TIMES = pd.date_range("2026-10-25 02:00+02:00", periods=2, freq="h").tz_convert(
    "Europe/Berlin"
)
parametrize_timezone_aware_columns = pytest.mark.parametrize("make_column", [
    list, pd.Series, pd.Categorical, pl.Series, pa.array,
    lambda times: list(times.to_pydatetime()),
    lambda times: pd.Series(times.to_pydatetime(), dtype=object),
    lambda times: xr.DataArray(ZEROS[: len(times)], {"time": times}).time,
])  # fmt: skip


@parametrize_timezone_aware_columns
def test_timezone_aware_labels_compare_by_instant(make_column):
    """Both labels are 02:00 in Berlin, before and after daylight saving time ends."""
    key = BERLIN_TIMES[[1, 0, 1]]
    assert_close(compute_mae_by_key(BERLIN_TIMES.tz_convert("UTC"), make_column(key)), [2, 3.5])
    assert_close(
        compute_mae_by_key(make_column(BERLIN_TIMES), key.tz_convert("Asia/Tokyo")), [2, 3.5]
    )
    with pytest.raises(ValueError, match=r"groups\['key'\].*with a zone.*2026-10-25"):
        compute_mae_by_key(pd.date_range("2026-10-25", periods=4, freq="h"), make_column(key))


def test_datetime_labels_keep_nanoseconds():
    labels = np.array(["2026-01-01T00:00:00.000000001", "2026-01-01"], "M8[ns]")
    assert_close(compute_mae_by_key(labels, labels[[1, 0, 1]]), [2, 3.5])
    with pytest.raises(ValueError, match="holds"):
        compute_mae_by_key(labels[1:], labels[[1, 0, 1]])


@pytest.mark.parametrize(("labels", "key"), [
    (["1", "2", "3"], pd.Categorical([1, 2, 1])),
    (["1", "2", "3"], pa.array([1, 2, 1]).dictionary_encode()),
    (pd.interval_range(0, 3), [1, 2, 1]),
    (pd.to_timedelta([0, 6, 12], "h"), [1, 2, 1]),
])  # fmt: skip
def test_integer_keys_are_not_indices_for_categoricals_intervals_or_durations(labels, key):
    with pytest.raises(ValueError, match=r"holds \[1, 2\]"):
        compute_mae_by_key(labels, key)


MONTHS = pd.period_range("2026-01", periods=2, freq="M")


class Colour(enum.Enum):
    RED = "r"
    BLUE = "b"


@pytest.mark.parametrize(("labels", "key"), [
    ([decimal.Decimal(1), decimal.Decimal(0)], np.array([0, 1, 0])),
    (pd.interval_range(0, 2), pd.cut([1.5, 0.5, 1.5], [0, 1, 2])),
    ([5, 2**63 + 1], np.array([2**63 + 1, 5, 2**63 + 1], np.uint64)),
    ([5, 2**63 + 1], [2**63 + 1, 5, 2**63 + 1]),
    (Colour, [Colour.BLUE, Colour.RED, Colour.BLUE]),
    (np.float32([0.1, 0.2]), np.array([0.2, 0.1, 0.2])),
    (MONTHS, MONTHS[[1, 0, 1]]),
    (MONTHS, jnp.array([1, 0, 1])),
])  # fmt: skip
def test_labels_of_other_types_are_looked_up(labels, key):
    assert_close(compute_mae_by_key(labels, key), [2, 3.5])


def test_integer_that_equals_a_label_only_in_float64_is_unknown():
    with pytest.raises(ValueError, match="holds"):
        compute_mae_by_key([5, 2**63 + 1], np.array([2**63, 5, 5], np.uint64))


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["x", "a", "y", "b"])])
def test_polars_strings_ignore_unused_categories(dtype):
    column = pl.Series(["x", "y", "a", "b", "a"], dtype=dtype)
    assert_close(compute_mae_by_key(["b", "a"], column[2:]), [2, 3.5])
