"""Tests of reading host data in common containers, dtypes and memory layouts."""

import datetime
import tracemalloc
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_close, assert_totals, compute_reference, make_normal_array

import jmae
from jmae import mean_absolute_error as mae

PREDS, TARGET = make_normal_array(6, 2), make_normal_array(6, 2, seed=1)


def make_read_only_copy(array):
    array = array.copy()
    array.flags.writeable = False
    return array


CONTAINER_FACTORIES = {
    "list": np.ndarray.tolist,
    "tuple of rows": tuple,
    "list of device rows": lambda x: list(jnp.asarray(x)),
    "fortran": np.asfortranarray,
    "negative strides": lambda x: x[::-1].copy()[::-1],
    "big endian": lambda x: x.astype(">f4"),
    "big endian 64": lambda x: x.astype(">f8"),
    "long double": lambda x: x.astype(np.longdouble),
    "objects": lambda x: x.astype(object),
    "read only": make_read_only_copy,
    "masked array": np.ma.asarray,
    "frame": lambda x: pd.DataFrame(x, index=np.arange(6)[::-1]),
    "nullable frame": lambda x: pd.DataFrame(x).astype("Float32"),
    "mixed frame": lambda x: pd.DataFrame(x).astype({0: "Float64", 1: object}),
}


@pytest.mark.parametrize("make_container", CONTAINER_FACTORIES.values(), ids=CONTAINER_FACTORIES)
def test_every_container_gives_the_same_result(make_container, x64):
    weights = np.abs(PREDS)
    expected = compute_reference(PREDS, TARGET, 2, weights=weights)
    for preds, target in [
        (make_container(PREDS), make_container(TARGET)),
        (jnp.asarray(PREDS), make_container(TARGET)),
        (make_container(PREDS), jnp.asarray(TARGET)),
    ]:
        assert_close(mae(preds, target, 2, weights=make_container(weights)), expected)


def test_scalars_empty_lists_and_lists_of_tracers_are_read():
    assert_close(mae(3, 5.5, weights=2), 2.5)
    assert_totals(jmae.update(jmae.init(num_groups=1), [], [], mask=[], groups=[]), ([0], [0]))
    assert_close(jax.jit(mae)([1.0, 3.0], [0.0, 0.0]), 2)


def test_64_bit_data_is_subtracted_before_it_is_narrowed():
    assert_close(mae(np.array([1e8 + 1]), np.array([1e8])), 1)
    assert_close(mae([1e8 + 1], jnp.array([1e8])), 1)
    assert_close(mae(np.array([2**32 + 12]), np.array([7])), 4294967301)
    assert_close(mae([1e300], [1e300]), 0)
    timestamps = pd.Series([2**60 + 1, None], dtype="Int64")
    assert_close(mae([2**60, 0], timestamps, skip_missing=True), 1)


def test_64_bit_options_do_not_overflow():
    assert_close(mae([1, 3], [0, 0], mask=np.array([2**32, 0])), 1)
    assert_close(mae([1, 3], [0, 0], weights=np.array([2**32, 3 * 2**32])), 2.5)
    for invalid_id in (2**32, 2**32 - 1, -(2**32)):
        with pytest.raises(ValueError, match=f"id {invalid_id}"):
            mae([1, 3], [0, 0], num_groups=1, groups=np.array([0, invalid_id]))
        device_mask = jnp.ones(2, bool)
        assert np.isnan(mae([1, 3], [0, 0], num_groups=1, groups=[0, invalid_id], mask=device_mask))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint32", "uint64", ">i2"])
@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_id_dtype_may_be_too_narrow_for_num_groups(dtype, to_array):
    ids = np.array([0, 127], dtype if to_array is np.asarray else dtype.strip(">"))
    assert_close(mae([1, 3], [0, 0], num_groups=300, groups=to_array(ids))[::127], [1, 3, np.nan])


def test_masked_array_excludes_its_masked_elements():
    def mask_second_element(values, dtype=None):
        return np.ma.array(values, dtype, mask=[False, True, False])

    preds, zeros = np.array([1, np.inf, 3]), np.zeros(3)
    assert_close(mae(mask_second_element(preds), zeros), 2)
    assert_close(mae(jnp.asarray(preds), mask_second_element(zeros), mask=jnp.array([1, 1, 0])), 1)
    assert_close(
        mae([[mask_second_element(preds)], [mask_second_element(preds)]], np.zeros((2, 1, 3))), 2
    )
    assert_close(mae([1, np.ma.masked, 3], zeros), 2)
    assert_close(mae(preds, zeros, mask=mask_second_element([1, 1, 1])), 2)
    assert_close(mae(preds, zeros, weights=mask_second_element([1, -9, 1])), 2)
    assert_close(
        mae(preds, zeros, num_groups=2, groups=mask_second_element([0, 1, 1], "uint8")), [1, 3]
    )


@pytest.mark.parametrize("dtype", ["Int64", "UInt8", "Float32", "boolean", "category", object])
def test_missing_pandas_value_is_nan(dtype):
    column = pd.Series([1, None, 0], dtype=dtype)
    assert_close(mae([3, 9, 1], column, skip_missing=True), 1.5)
    assert_close(mae([[3], [9], [1]], column.to_frame(), skip_missing=True), 1.5)
    assert np.isnan(mae([3, 9, 1], column))
    assert np.isnan(mae(column, [3, 9, 1], skip_missing=True))
    with pytest.raises(ValueError, match=r"mask.*fillna"):
        mae([3, 9, 1], [0, 0, 0], mask=column)


def test_mask_and_groups_may_be_nullable_pandas_columns():
    frame = pd.DataFrame({"keep": [True, False, True], "id": [0, 0, 1]}).convert_dtypes()
    for ids in (frame.id, frame.id.astype("category")):
        assert_close(mae([1, 9, 3], [0, 0, 0], num_groups=2, mask=frame.keep, groups=ids), [1, 3])


NULLABLE_COLUMNS = {
    "pandas": lambda values: pd.Series(values, dtype="Int64"),
    "Arrow-backed pandas": lambda values: pd.Series(values, dtype="int64[pyarrow]"),
    "pandas frame": lambda values: pd.DataFrame({"sales": values}, dtype="Int64"),
    "polars": pl.Series,
}


@pytest.mark.parametrize("make_column", NULLABLE_COLUMNS.values(), ids=NULLABLE_COLUMNS)
def test_mask_may_be_missing_where_the_target_is_skipped(make_column):
    target, column_with_extra_null = make_column([2, None, 0, 5]), make_column([None, None, 0, 5])
    host_preds = np.reshape([3, 9, 9, 8], target.shape)
    for preds in (host_preds, jnp.asarray(host_preds)):
        assert_close(mae(preds, target, mask=target > 0, skip_missing=True), 2)
        assert_close(mae(preds, target, mask=target > 0, weights=target, skip_missing=True), 17 / 7)
        for mask, skip_missing in [(column_with_extra_null > 0, True), (target > 0, False)]:
            with pytest.raises(ValueError, match=r"mask with missing values.*skip_missing=True"):
                mae(preds, target, mask=mask, skip_missing=skip_missing)


def test_row_mask_may_be_missing_only_if_the_whole_row_is_skipped():
    preds, mask = np.ones((2, 2)), pa.array([True, None])
    assert_close(mae(preds, [[0, 4], [np.nan, np.nan]], mask=mask, skip_missing=True), 2)
    assert_close(mae(preds, np.ma.masked_equal([[0, 4], [9, 9]], 9), mask=mask), 2)
    with pytest.raises(ValueError, match="mask with missing values"):
        mae(preds, [[0, 4], [np.nan, 0]], mask=mask, skip_missing=True)


def make_aligned_buffer(size, dtype):
    """Returns a 64-byte-aligned array, whose memory JAX aliases instead of copying."""
    raw_bytes = np.zeros(size * np.dtype(dtype).itemsize + 64, np.uint8)
    start = -raw_bytes.ctypes.data % 64
    return raw_bytes[start : start + raw_bytes.size - 64].view(dtype)


@pytest.mark.parametrize("host_argument", ["both", "preds", "target", "mask", "weights", "groups"])
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("size", [2**15, 2**20])
@pytest.mark.slow
def test_buffer_can_be_overwritten_between_updates(host_argument, is_traced, size):
    dtypes = {"preds": "f", "target": "f", "mask": "?", "weights": "f", "groups": "i"}
    buffers = {key: make_aligned_buffer(size, dtype) for key, dtype in dtypes.items()}

    def run_updates(state):
        for step in range(6):
            for key, value in zip(buffers, (step + 2, 1, True, 1, 0), strict=True):
                buffers[key][:] = value
            batch = {
                k: x if host_argument in (k, "both") else jnp.array(x.copy())
                for k, x in buffers.items()
            }
            state = jmae.update(state, **batch)
            for key, value in zip(buffers, (99, 77, False, 0, -1), strict=True):
                buffers[key][:] = value
        return state

    state = (jax.jit(run_updates) if is_traced else run_updates)(jmae.init(num_groups=1))
    assert_totals(state, ([21 * size], [6 * size]))


def test_large_integers_mixed_with_floats_are_not_rounded():
    preds, target = [[2**60 + 1, 0.5, True]], [[2**60, 0.5, False]]
    for make_container in (list, pd.DataFrame, lambda rows: np.array(rows, object)):
        assert_close(mae(make_container(preds), make_container(target), 3), [1, 0, 1])


PRICES = [Decimal("19.99"), Decimal("0.10"), None]


@pytest.mark.parametrize("make_container", [
    lambda prices: [Decimal("NaN") if x is None else x for x in prices],
    pd.Series,
    lambda prices: pd.Series(prices, dtype=pd.ArrowDtype(pa.decimal128(9, 2))),
    pl.Series,
    pa.array,
    lambda prices: pa.chunked_array([prices]),
], ids=["list", "pandas", "Arrow-backed pandas", "polars", "Arrow", "chunked Arrow"])  # fmt: skip
def test_decimals_are_read_as_float64(make_container):
    assert_close(mae([20, 0], make_container(PRICES[:2])), 0.055)
    assert_close(mae([20, 0, 7], make_container(PRICES), skip_missing=True), 0.055)
    assert_close(mae([1, 2], [0, 0], weights=make_container(PRICES[:2])), 20.19 / 20.09)
    assert jmae.pad_batch(make_container(PRICES[:2]), 3)[0].dtype == np.float64


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frame_with_decimals_and_floats_is_read(make_frame):
    assert_close(
        mae(make_frame({"a": PRICES[:2], "b": [1.0, 2]}), np.zeros((2, 2)), 2), [10.045, 1.5]
    )


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("non_numeric_value", ["oslo", datetime.datetime(2026, 1, 1)])
def test_numbers_mixed_with_strings_or_times_are_never_cast_to_strings(
    make_frame, non_numeric_value
):
    mixed = make_frame({"sales": [1.5], "store": [non_numeric_value]})
    for call in (lambda: jmae.pad_batch(mixed, 2), lambda: mae(mixed, mixed)):
        with pytest.raises(TypeError, match=r"columns \['store'\]"):
            call()
    assert jmae.pad_batch([1.5, "oslo"], 2)[0].tolist() == [1.5, "oslo"]


@pytest.mark.parametrize("attribute", ["columns", "index", "dims"])
def test_unknown_labelled_container_raises(attribute):
    members = {attribute: ("a",), "__array__": lambda *_, **__: np.zeros(1), "__len__": lambda _: 1}
    unknown_frame = type("Frame", (), members)()
    metric = jmae.Metric(groups={"key": [0]})
    for call in (
        lambda: mae(unknown_frame, [0]),
        lambda: mae([unknown_frame], [[0]]),
        lambda: jmae.pad_batch(unknown_frame, 2),
        lambda: metric.update(metric.init(), [0], [0], groups=unknown_frame),
    ):
        with pytest.raises(TypeError, match="Frame, whose labels jmae can't read"):
            call()


def make_large_options(row_count):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 30, row_count)
    return {
        "none": {},
        "float mask and weights": {"mask": 1.0 * (codes > 3), "weights": rng.random(row_count)},
        "masked target": {"target": np.ma.array(np.zeros(row_count), mask=codes > 3)},
        "missing": {"skip_missing": True},
        "period": {"period": 0.5},
        "keys": {"groups": {"a": pd.Categorical.from_codes(codes, range(30)), "b": codes * 0.5}},
    }


@pytest.mark.parametrize("case_name", make_large_options(1))
@pytest.mark.slow
def test_large_host_batch_is_not_copied(case_name):
    row_count = 2**23
    batch = {"preds": np.ones(row_count), "target": np.zeros(row_count)} | make_large_options(
        row_count
    )[case_name]
    groups = {"a": range(30), "b": np.arange(30) * 0.5} if case_name == "keys" else None
    states = jmae.Metric(groups=groups, statistic=("mae", "rmse", "bias")).init()
    tracemalloc.start()
    jmae.update(states, **batch)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 0.1 * 16 * row_count
