"""A key of any dtype of pandas, polars, Arrow or torch is read exactly, or named in an error."""

import datetime
import uuid
from decimal import Decimal

import jax
import narwhals
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from helpers import assert_close

import jmae

ERRORS, ZEROS = np.array([1.0, 3, 5]), np.zeros(3)
LARGE_INTEGERS = [2**60, 2**60 + 1]  # These are equal in float64.
TIMES = [1_700_000_000 * 10**9, 1_700_000_000 * 10**9 + 1]
DECIMALS = list(map(Decimal, LARGE_INTEGERS))

ARROW_TYPES = [
    (LARGE_INTEGERS, pa.int64()), ([2**63, 2**63 + 1], pa.uint64()), ([False, True], pa.bool_()),
    (np.float16([0.1, 0.2]), pa.float16()), ([0.1, 0.2], pa.float32()),
    ([1, 2], pa.decimal32(5, 1)), (DECIMALS, pa.decimal128(30)), (DECIMALS, pa.decimal256(40)),
    ("ab", pa.string()), ("ab", pa.large_string()), ("ab", pa.string_view()),
    ([b"a", b"a\0"], pa.binary()), ([b"a", b"b"], pa.binary_view()), ([b"a", b"b"], pa.binary(1)),
    ([1, 2], pa.date32()), ([0, 86_400_000], pa.date64()), ([1, 2], pa.time32("s")),
    ([1000, 2000], pa.time64("ns")), (TIMES, pa.timestamp("ns")), ([1, 2], pa.duration("ns")),
    (TIMES, pa.timestamp("ns", "CET")), ([(1, 1, 1), (1, 1, 2)], pa.month_day_nano_interval()),
    ([b"a" * 16, b"b" * 16], pa.uuid()), ("12", pa.json_()), ([0, 1], pa.bool8()),
    (LARGE_INTEGERS, pa.opaque(pa.int64(), "id", "vendor")),
]  # fmt: skip
POLARS_TYPES = [
    (LARGE_INTEGERS, pl.Int64), ([2**100, 2**100 + 1], pl.Int128), (LARGE_INTEGERS, pl.UInt128),
    ([False, True], pl.Boolean), ([0.1, 0.2], pl.Float16), (DECIMALS, pl.Decimal(30, 0)),
    ([b"a", b"a\0"], pl.Binary), ("ab", pl.String), ("ab", pl.Categorical),
    ("ba", pl.Enum([*"ba"])),
    ([1, 2], pl.Date), ([1000, 2000], pl.Time), (TIMES, pl.Datetime("ns", "CET")),
    ([1, 2], pl.Duration("ns")), ([uuid.UUID(int=1), uuid.UUID(int=2)], pl.Object),
    (LARGE_INTEGERS, pl.Extension("vendor.id", pl.Int64)),
]  # fmt: skip
PANDAS_TYPES = [
    (LARGE_INTEGERS, "Int64"), ([2**63, 2**63 + 1], "UInt64"), ([False, True], "boolean"),
    ([0.1, 0.2], "Float32"), ([0.1, 0.2], "float16"), ([1 + 1j, 1 + 2j], "complex128"),
    ("ab", "str"), ("ab", "string[python]"), ("ab", "category"), (["2020", "2021"], "period[Y]"),
    ([pd.Interval(0, 1), pd.Interval(1, 2)], "interval"), ([1.5, 2.5], "Sparse[float]"),
    (LARGE_INTEGERS, "object"), (TIMES, "datetime64[ns, CET]"), ([1, 2], "timedelta64[ns]"),
]  # fmt: skip


def check_key(make_key, labels, has_null=True):
    """Checks that `by`, `groups` and `clusters` read the column `make_key` builds from `labels`."""
    first, second = labels
    key = make_key([first, second, first])
    state = jmae.score(ERRORS - [0, 0, 4], ZEROS, by={"key": key})
    assert_close(jmae.table(state).to_pandas().mae.to_numpy(), [1, 3])
    metric = jmae.Metric(groups={"key": make_key([second, first])})
    assert_close(metric.update(metric.init(), ERRORS, ZEROS, groups={"key": key}).sum, [3, 6])
    clustered = jmae.bootstrap.update(
        jmae.bootstrap.init(4), jax.random.key(0), ERRORS, ZEROS, clusters=key
    )
    expected = jmae.bootstrap.resample(state, "key", 4)
    assert_close(clustered.replicates.count, expected.replicates.count)
    if has_null:
        by = {"key": make_key([first, second, None])}
        assert_close(jmae.compute(jmae.score(ERRORS, ZEROS, by=by, mask=[1, 1, 0])), [1, 3])
        with pytest.raises(ValueError, match=r"by\['key'\].*missing label"):
            jmae.score(ERRORS, ZEROS, by=by)


def wrap_in_pandas(array):
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


@pytest.mark.parametrize("wrap", [lambda array: array, wrap_in_pandas], ids=["Arrow", "pandas"])
@pytest.mark.parametrize(("labels", "arrow_type"), ARROW_TYPES, ids=str)
def test_arrow_types_are_read_as_keys(labels, arrow_type, wrap):
    check_key(lambda items: wrap(pa.array(items, arrow_type)), labels)


@pytest.mark.parametrize("encode", [
    pc.run_end_encode,
    lambda array: pa.chunked_array([pc.run_end_encode(x) for x in (array[:1], array[1:])]),
    lambda array: wrap_in_pandas(pc.run_end_encode(array)),
    pc.dictionary_encode,
    lambda array: array.dictionary_encode("encode"),
])  # fmt: skip
@pytest.mark.parametrize(("labels", "arrow_type"), [
    (LARGE_INTEGERS, pa.int64()), ("ab", pa.string()), (TIMES, pa.timestamp("ns", "CET")),
])  # fmt: skip
def test_arrow_encodings_are_read_as_keys(labels, arrow_type, encode):
    check_key(lambda items: encode(pa.array(items, arrow_type)), labels)


@pytest.mark.parametrize(("labels", "dtype"), POLARS_TYPES, ids=str)
def test_polars_dtypes_are_read_as_keys(labels, dtype):
    check_key(lambda items: pl.Series(items, dtype=dtype), labels)


@pytest.mark.parametrize(("labels", "dtype"), PANDAS_TYPES, ids=str)
def test_pandas_dtypes_are_read_as_keys(labels, dtype):
    check_key(lambda items: pd.Series(items, dtype=dtype), labels)


@pytest.mark.parametrize(
    "dtype", ["uint8", "int64", "uint64", "float16", "bfloat16", "float8_e4m3fn", "complex64"]
)
def test_torch_dtypes_are_read_as_keys(dtype):
    torch = pytest.importorskip("torch")
    check_key(lambda items: torch.tensor(items).to(getattr(torch, dtype)), [1, 2], has_null=False)


@pytest.mark.parametrize(("key", "type_name"), [
    (pa.array([[1], [2], [1]]), "list<"),
    (pa.array([{"a": 1}] * 3), "struct<"),
    (pa.array([[(1, 1)]] * 3, pa.map_(pa.int8(), pa.int8())), "map<"),
    (pa.UnionArray.from_sparse(pa.array([0] * 3, pa.int8()), [pa.array([1, 2, 1])]), "union<"),
    (pa.array([1, 2, 1], pa.time64("ns")), "time64"),
    (pl.Series([[1], [2], [1]]), "List"),
    (pl.Series([[1], [2], [1]], dtype=pl.Array(pl.Int8, 1)), "Array"),
    (pl.Series([{"a": 1}] * 3), "Struct"),
    (pl.Series([1, 2, 1], dtype=pl.Time), "Time"),
    (pd.Series([[1], [2], [1]]), "list"),
])  # fmt: skip
def test_unsupported_key_error_names_the_type(key, type_name):
    empty_bootstrap, metric = jmae.bootstrap.init(4), jmae.Metric(groups={"key": [1, 2]})
    for call in [
        lambda: jmae.score(ERRORS, ZEROS, by={"key": key}),
        lambda: jmae.Metric(groups={"key": key}),
        lambda: metric.update(metric.init(), ERRORS, ZEROS, groups={"key": key}),
        lambda: jmae.bootstrap.update(
            empty_bootstrap, jax.random.key(0), ERRORS, ZEROS, clusters=key
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"('key'|clusters).*{type_name}"):
            call()


@pytest.mark.parametrize("column", [pd.Series([1, 2, 1], name="key"), pl.Series("key", [1, 2, 1])])
def test_narwhals_key_error_names_narwhals(column):
    series = narwhals.from_native(column, series_only=True)
    for by in (series, {"key": series}, series.to_frame()):
        with pytest.raises(TypeError, match="narwhals"):
            jmae.score(ERRORS, ZEROS, by=by)


def test_float16_labels_convert_to_pandas():
    by = {"x": np.float16([0.1, 0.2, 0.1]), "day": [datetime.date(2026, 1, 1)] * 3}
    state = jmae.score(ERRORS, ZEROS, by=by)
    assert jmae.table(jmae.merge(state, axis="day")).to_pandas().mae.to_dict() == {0.1: 3, 0.2: 3}
    assert jmae.table(state).to_pandas().index.levels[0].tolist() == [0.1, 0.2]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: {"store": x}])
def test_lazy_frame_key_error_names_the_fix(wrap):
    with pytest.raises(TypeError, match=r"LazyFrame.* Call \.collect\(\) first"):
        jmae.score(ERRORS, ZEROS, by=wrap(pl.LazyFrame({"store": [*"aab"]})))
