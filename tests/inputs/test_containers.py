"""Every dtype and container of pandas, polars, Arrow and torch is read correctly or rejected.

The `test_every_*` tests enumerate the installed library, so they fail when a release adds a dtype.
"""

import datetime
import inspect
import re
import uuid
from decimal import Decimal

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import xarray as xr
from helpers import assert_close

import jmae

try:
    import torch
except ModuleNotFoundError:
    torch = None

requires_torch = pytest.mark.skipif(torch is None, reason="needs torch")
ARGUMENTS = "preds", "target", "mask", "weights"
VALUES = [1, 0, 1]  # Representable in every numeric dtype, and valid for every argument.
DAY = datetime.datetime(2026, 1, 1)


def compute_mae(preds, target, **options):
    return jmae.compute(jmae.score(preds, target, **options))


def assert_is_read(container, expected):
    """Passes `container` as each argument, and compares with a float64 reference on `expected`."""
    expected = np.array(expected, np.float64)
    other_values = 2.0 + np.arange(expected.size).reshape(expected.shape) ** 2
    assert_close(compute_mae(container, other_values), abs(expected - other_values).mean())
    assert_close(compute_mae(other_values, container), abs(expected - other_values).mean())
    for argument in ("mask", "weights"):
        actual = compute_mae(other_values, 0 * other_values, **{argument: container})
        assert_close(actual, np.average(other_values, weights=expected))


def assert_is_rejected(container, expected_text, shape=None):
    ones = np.ones(shape or len(container))
    for argument in ARGUMENTS:
        with pytest.raises(TypeError, match=f"{argument}.*{re.escape(str(expected_text))}"):
            compute_mae(**{"preds": ones, "target": ones, argument: container})


def assert_null_is_missing(column):
    """Checks that the null in `column`, which must be [1, null, 0], is read as NaN."""
    assert_close(compute_mae([3, 9, 1], column, skip_missing=True), 1.5)
    assert np.isnan(compute_mae([3, 9, 1], column))


def get_subclasses(module, base):
    return {x for x in vars(module).values() if inspect.isclass(x) and issubclass(x, base)}


# polars

POLARS_NUMBERS = [
    pl.Boolean, pl.Float16, pl.Float32, pl.Float64, pl.Decimal, pl.Int8, pl.Int16, pl.Int32,
    pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64,
]  # fmt: skip
POLARS_UNSUPPORTED = [
    *(pl.Series([1]).cast(x) for x in (pl.Int128, pl.UInt128, pl.Date, pl.Datetime, pl.Time)),
    *(pl.Series(["1"], dtype=x) for x in (pl.String, pl.Categorical, pl.Enum(["1"]))),
    pl.Series([datetime.timedelta(1)]),
    pl.Series([b"1"]),
    pl.Series([{"a": 1, "b": 21}]),
    pl.Series([{1: 2}], dtype=pl.Map(pl.Int64, pl.Int64)),
    pl.Series([1]).ext.to(pl.Extension("example.metres", pl.Int64)),
]


def test_every_polars_dtype_has_a_case():
    tested = {*POLARS_NUMBERS, *(x.dtype.base_type() for x in POLARS_UNSUPPORTED)}
    tested |= {pl.List, pl.Array, pl.Null, pl.Object}
    abstract = {pl.DataType, pl.BaseExtension, pl.Unknown}
    assert get_subclasses(pl, pl.DataType) - abstract == tested


@pytest.mark.parametrize("dtype", POLARS_NUMBERS, ids=str)
def test_polars_numbers_are_read(dtype):
    dtype = pl.Decimal(9, 2) if dtype is pl.Decimal else dtype
    column = pl.Series("*", VALUES).cast(dtype)
    assert_is_read(column, VALUES)
    assert_is_read(pl.DataFrame([column]), np.c_[VALUES])
    assert_null_is_missing(pl.Series("*", [1, None, 0]).cast(dtype))
    for list_dtype in (pl.List(dtype), pl.Array(dtype, 3)):
        assert_is_read(pl.Series("*", [VALUES, [0, 1, 1]]).cast(list_dtype), [VALUES, [0, 1, 1]])


@pytest.mark.parametrize("column", POLARS_UNSUPPORTED, ids=lambda x: type(x.dtype).__name__)
def test_other_polars_dtype_error_names_the_dtype(column):
    for container in (column, column.to_frame(), column.implode()):
        assert_is_rejected(container, type(column.dtype).__name__)


def test_polars_objects_and_nulls_are_read():
    assert_is_read(pl.Series(VALUES, dtype=pl.Object), VALUES)
    assert jmae.score([1, 2], pl.Series([None, None]), skip_missing=True).count == 0


def test_suggested_fix_for_a_struct_matches_fields_by_name():
    preds, target = pl.Series([{"a": 1, "b": 21}]), pl.Series([{"b": 21, "a": 1}])
    assert_is_rejected(preds, ".struct.unnest()")
    assert compute_mae(preds.struct.unnest(), target.struct.unnest()) == 0
    assert_is_rejected(preds.to_arrow(), "Table.from_struct_array")
    assert compute_mae(*(pa.Table.from_struct_array(x.to_arrow()) for x in (preds, target))) == 0


@pytest.mark.parametrize(("container", "fix"), [
    (pl.LazyFrame({"a": [1]}), ".collect()"),
    (pl.col("a"), "frame.select(expression)"),
    (pl.Series([1], dtype=pl.Int128), ".cast(pl.Int64)"),
    (pa.table({"a": [1]}).to_reader(), ".read_all()"),
    (pd.MultiIndex.from_tuples([(1, 2)]), ".to_frame(index=False)"),
    (pa.array([[1, 2]], pa.fixed_shape_tensor(pa.int8(), [1, 2], [*"xy"])), ".to_numpy_ndarray()"),
], ids=lambda x: type(x).__name__)  # fmt: skip
def test_unsupported_container_error_names_the_fix(container, fix):
    assert_is_rejected(container, fix, shape=1)


# Arrow

ARROW_NUMBERS = [
    pa.bool_(), pa.float16(), pa.float32(), pa.float64(), pa.int8(), pa.int16(), pa.int32(),
    pa.int64(), pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64(), pa.decimal32(5, 2),
    pa.decimal64(5, 2), pa.decimal128(5, 2), pa.decimal256(5, 2),
]  # fmt: skip
ARROW_ENCODINGS = {
    "dictionary": pc.dictionary_encode,
    "dictionary with a null value": lambda x: pc.dictionary_encode(x, null_encoding="encode"),
    "run ends": pc.run_end_encode,
    "sliced run ends": lambda x: pc.run_end_encode(pa.concat_arrays([x, x]))[len(x) :],
    "bool8": lambda x: pa.ExtensionArray.from_storage(pa.bool8(), x.cast("int8")),
}
ARROW_LISTS = [
    pa.list_(pa.int64()), pa.large_list(pa.int64()), pa.list_(pa.int64(), 2),
    pa.list_view(pa.int64()), pa.large_list_view(pa.int64()),
    pa.fixed_shape_tensor(pa.int64(), [2]),
]  # fmt: skip
ARROW_UNSUPPORTED = [
    *(pa.array(["1"], x) for x in (pa.string(), pa.large_string(), pa.string_view(), pa.json_())),
    *(pa.array([b"1"], x) for x in (pa.binary(), pa.large_binary(), pa.binary_view())),
    *(pa.array([1], x) for x in (pa.date32(), pa.time32("s"), pa.time64("us"), pa.duration("s"))),
    *(pa.array([DAY], x) for x in (pa.date64(), pa.timestamp("s"))),
    pa.array([b"1"], pa.binary(1)),
    pa.array([uuid.UUID(int=1).bytes], pa.uuid()),
    pa.array([(1, 2, 3)], pa.month_day_nano_interval()),
    pa.array([1], pa.int32()).view(pa.month_interval()),
    pa.array([1], pa.int64()).view(pa.day_time_interval()),
    pa.array([{"a": 1}]),
    pa.array([[(1, 2)]], pa.map_(pa.int64(), pa.int64())),
    pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])]),
    pa.array([1], pa.opaque(pa.int64(), "metres", "example")),
    pa.array(pd.period_range(DAY, periods=1).array),
]


def get_arrow_containers(array):
    chunked = pa.chunked_array([array[:1], array[1:]])
    return array, chunked, pd.Series(pd.arrays.ArrowExtensionArray(chunked))


def make_arrow_numbers(values, dtype):
    if pa.types.is_decimal(dtype):
        return pa.array([None if x is None else Decimal(x) for x in values], dtype)
    return pa.array(values).cast(dtype)


def test_every_arrow_array_class_has_a_case():
    arrays = [pa.nulls(0, dtype) for dtype in (*ARROW_NUMBERS, *ARROW_LISTS, pa.null())]
    arrays += [encode(pa.array(VALUES)) for encode in ARROW_ENCODINGS.values()]
    abstract = {pa.Array, pa.NumericArray, pa.IntegerArray, pa.FloatingPointArray}
    assert get_subclasses(pa, pa.Array) - abstract == set(map(type, arrays + ARROW_UNSUPPORTED))


@pytest.mark.parametrize("dtype", ARROW_NUMBERS, ids=str)
def test_arrow_numbers_are_read(dtype):
    array = make_arrow_numbers(VALUES, dtype)
    for column in get_arrow_containers(array):
        assert_is_read(column, VALUES)
    for make_frame in (pa.table, pa.record_batch):
        assert_is_read(make_frame({"a": array}), np.c_[VALUES])
    for column in get_arrow_containers(make_arrow_numbers([1, None, 0], dtype)):
        assert_null_is_missing(column)


@pytest.mark.parametrize("encode", ARROW_ENCODINGS.values(), ids=ARROW_ENCODINGS)
def test_arrow_encodings_are_decoded(encode):
    for column in get_arrow_containers(encode(pa.array([1, 1, 0, 1]))):
        assert_is_read(column, [1, 1, 0, 1])
    for column in get_arrow_containers(encode(pa.array([1, None, 0]))):
        assert_null_is_missing(column)


@pytest.mark.parametrize("encode", [pc.dictionary_encode, pc.run_end_encode])
def test_encoded_integers_with_a_null_keep_full_precision(encode):
    assert compute_mae([2**60, 0], encode(pa.array([2**60 + 1, None])), skip_missing=True) == 1


@pytest.mark.parametrize("dtype", [*ARROW_LISTS, pl.List(pl.Int64), pl.Array(pl.Int64, 2)], ids=str)
def test_column_of_lists_is_read_as_a_matrix(dtype):
    def make_columns(rows):
        if isinstance(dtype, pl.DataType):
            return [pl.Series([[9, 9], *rows], dtype=dtype)[1:]]
        return get_arrow_containers(pa.array([[9, 9], *rows], dtype)[1:])

    for column in make_columns([[1, 0], [1, 1], [0, 1]]):
        assert_is_read(column, [[1, 0], [1, 1], [0, 1]])
    for column in make_columns([[2**60 + 1, None], None, [3, 5]]):
        assert compute_mae([[2**60, 9], [9, 9], [0, 0]], column, skip_missing=True) == 3


@pytest.mark.parametrize("make_column", [pl.Series, pa.array, pd.Series])
def test_ragged_lists_raise(make_column):
    with pytest.raises(ValueError, match="preds is ragged"):
        compute_mae(make_column([[1], [2, 3, 4]]), np.zeros((2, 2)))


@pytest.mark.parametrize("make_frame", [pl.DataFrame, pa.table, pd.DataFrame])
def test_frame_of_lists_keeps_rows_on_axis_0(make_frame):
    preds, target = make_frame({"a": [[1, 1], [5, 5]]}), make_frame({"a": [[0, 0], [0, 0]]})
    assert compute_mae(preds, target, weights=np.array([3, 1])) == 2


@pytest.mark.parametrize("array", ARROW_UNSUPPORTED, ids=lambda x: str(x.type))
def test_other_arrow_type_error_names_the_type(array):
    for container in (array, pa.chunked_array([array]), pa.table({"a": array})):
        assert_is_rejected(container, array.type)


def test_arrow_nulls_and_dense_unpermuted_tensors_are_read():
    assert jmae.score([1, 2], pa.nulls(2), skip_missing=True).count == 0
    matrices = np.array([[[1, 0, 0], [1, 1, 0]], [[0, 1, 1], [0, 0, 1]]])
    assert_is_read(pa.FixedShapeTensorArray.from_numpy_ndarray(matrices), matrices)
    permuted = pa.FixedShapeTensorArray.from_numpy_ndarray(matrices.transpose(0, 2, 1))
    assert_is_rejected(permuted, "permutation")
    assert_is_read(pa.Tensor.from_numpy(np.array(VALUES)), VALUES)
    assert_is_rejected(pa.SparseCOOTensor.from_dense_numpy(np.ones(1)), "SparseCOOTensor", shape=1)


@pytest.mark.parametrize("arrow_class", [pa.Table, pa.RecordBatch])
@pytest.mark.parametrize("index_name", ["id", None])
def test_pandas_index_in_an_arrow_table_is_not_read_as_data(arrow_class, index_name):
    frame = pd.DataFrame({"e": [2, 4]}, pd.Index(np.array([7, 3]), name=index_name))
    preds, target = (arrow_class.from_pandas(x, preserve_index=True) for x in (frame, 0 * frame))
    index_columns = preds.column_names[1:]
    with pytest.raises(TypeError, match=re.escape(f".drop_columns({index_columns})")):
        compute_mae(preds, target)
    assert compute_mae(preds.drop_columns(index_columns), target.drop_columns(index_columns)) == 3
    assert compute_mae(preds.to_pandas(), target.to_pandas()) == 3
    assert compute_mae(arrow_class.from_pandas(frame.reset_index(drop=True)), [[0], [0]]) == 3


@pytest.mark.parametrize("make_frame", [pl.DataFrame, pa.table])
def test_frames_in_a_list_must_have_the_same_column_order(make_frame):
    first, second = make_frame({"a": [1], "b": [5]}), make_frame({"b": [5], "a": [1]})
    assert compute_mae([first, first], [[[1, 5]]] * 2) == 0
    with pytest.raises(TypeError, match="labels differ"):
        compute_mae([first, second], [[[1, 5]]] * 2)


LABELLED_SERIES = pd.Series([1, 5], ["a", "b"])


@pytest.mark.parametrize("wrap", [lambda x: [x, x], lambda x: (x,), lambda x: [[x], [x]]])
@pytest.mark.parametrize("argument", ["target", "mask", "weights"])
def test_lists_of_series_follow_the_row_alignment_rules(wrap, argument):
    arguments = {"preds": wrap(LABELLED_SERIES), "target": wrap(LABELLED_SERIES)}
    for item in (
        LABELLED_SERIES,
        LABELLED_SERIES.to_numpy(),
        LABELLED_SERIES.reset_index(drop=True),
    ):
        assert jmae.mean_absolute_error(**arguments | {argument: wrap(item)}) == 0
    with pytest.raises(ValueError, match=f"items of preds and .*{argument}: The row index"):
        jmae.mean_absolute_error(**arguments | {argument: wrap(LABELLED_SERIES[::-1])})


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_list_with_reordered_columns_raises(make_frame):
    first, second = make_frame({"a": [1], "b": [5]}), make_frame({"b": [5], "a": [1]})
    for preds in ([first], [LABELLED_SERIES]):
        is_frame = preds[0] is first
        assert compute_mae(preds, [first] if is_frame else first) == 0
        with pytest.raises(ValueError, match="labels in another order"):
            compute_mae(preds, [second] if is_frame else second)
    assert compute_mae([LABELLED_SERIES], make_frame({"x": [1], "y": [5]})) == 0


def test_list_with_reordered_dimensions_raises():
    grid = xr.DataArray([[1, 2], [3, 4]], {"x": [0, 1], "y": [0, 1]})
    assert compute_mae([grid], [grid]) == compute_mae([grid], grid.expand_dims("time")) == 0
    for reordered in (grid.T, grid[::-1]):
        for target in ([reordered], reordered.expand_dims("time")):
            with pytest.raises(ValueError, match="labels in another order"):
                compute_mae([grid], target)


# pandas

PANDAS_NUMBERS = [
    *(pd.array(VALUES, f"{sign}Int{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)),
    *(pd.array(VALUES, x) for x in ("Float32", "Float64", "boolean", "category", "int8[pyarrow]")),
    *(pd.array(VALUES, x) for x in (np.float16, object, pd.SparseDtype(int, fill_value=1))),
]
PANDAS_UNSUPPORTED = [
    *(pd.array(["1"], x) for x in ("str", "string[python]", "string[pyarrow]", "category")),
    *(pd.array([DAY], x) for x in ("datetime64[s]", "datetime64[s, UTC]", "period[D]")),
    pd.array([datetime.timedelta(1)]),
    pd.interval_range(0, 1).array,
]


def test_every_pandas_array_class_has_a_case():
    expected = get_subclasses(pd.arrays, pd.api.extensions.ExtensionArray)
    assert set(map(type, PANDAS_NUMBERS + PANDAS_UNSUPPORTED)) == expected


@pytest.mark.parametrize("array", PANDAS_NUMBERS, ids=lambda x: str(x.dtype))
def test_pandas_numbers_are_read(array):
    assert_is_read(array, VALUES)
    assert_is_read(pd.Series(array), VALUES)
    assert_is_read(pd.DataFrame({"a": array}), np.c_[VALUES])
    if str(array.dtype) != "float16":  # pandas has no float16 Index.
        assert_is_read(pd.Index(array), VALUES)


@pytest.mark.parametrize("array", PANDAS_UNSUPPORTED, ids=lambda x: str(x.dtype))
def test_other_pandas_dtype_error_names_the_dtype(array):
    for container in (array, pd.Series(array), pd.Index(array), pd.DataFrame({"a": array})):
        assert_is_rejected(container, array.dtype)


@pytest.mark.parametrize("native", [pd.Series({"x": 1, "y": 5}), pd.DataFrame({"a": [1, 5]})])
def test_narwhals_wrappers_raise(native):
    narwhals = pytest.importorskip("narwhals")
    wrapper = narwhals.from_native(native, allow_series=True)
    assert_is_rejected(wrapper, ".to_native()")
    with pytest.raises(TypeError, match="narwhals"):
        jmae.score([1, 2], [0, 0], by={"key": wrapper})
    assert compute_mae(wrapper.to_native(), native) == 0


# torch

TORCH_DTYPES = {x for x in vars(torch).values() if isinstance(x, torch.dtype)} if torch else ()


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch marks some dtypes as experimental.
@pytest.mark.parametrize("dtype", sorted(TORCH_DTYPES, key=str), ids=str)
def test_every_torch_dtype_is_read_or_named_in_an_error(dtype):
    try:
        tensor = torch.tensor([3 + 4j, 1j] if dtype.is_complex else [4.0, 1]).to(dtype)
    except RuntimeError:  # torch cannot convert numbers to this dtype.
        assert_is_rejected(torch.empty(2, dtype=dtype), dtype)
        return
    expected = 3 if dtype.is_complex else 1 if dtype is torch.bool else 2.5
    assert compute_mae(tensor, [0, 0]) == compute_mae([0, 0], tensor) == expected
    if not dtype.is_complex:
        assert_is_read(torch.ones(2).to(dtype), [1, 1])
    if dtype.is_complex or dtype.itemsize == 1:
        assert compute_mae(tensor, jnp.zeros(2)) == expected


@requires_torch
@pytest.mark.filterwarnings("ignore::UserWarning")  # torch marks some layouts as prototypes.
def test_non_dense_tensor_error_names_the_layout():
    dense = torch.ones(2, 2)
    tensors = {
        torch.sparse_coo: dense.to_sparse(),
        torch.sparse_csr: dense.to_sparse_csr(),
        torch.sparse_csc: dense.to_sparse_csc(),
        torch.sparse_bsr: dense.to_sparse_bsr((1, 1)),
        torch.sparse_bsc: dense.to_sparse_bsc((1, 1)),
        "nested": torch.nested.nested_tensor(list(dense)),
        "to_padded_tensor": torch.nested.nested_tensor(list(dense), layout=torch.jagged),
        "meta": dense.to("meta"),
        "MaskedTensor": torch.masked.masked_tensor(dense, dense > 0),
    }
    if torch.backends.mkldnn.is_available():
        tensors["mkldnn"] = dense.to_mkldnn()
    for expected_text, tensor in tensors.items():
        assert_is_rejected(tensor, expected_text, shape=(2, 2))
    assert_is_read(torch.nn.Parameter(dense), dense.tolist())


@pytest.mark.parametrize("dtype", [x for x in dir(ml_dtypes) if x.endswith("complex32")])
def test_half_precision_complex_arrays_keep_their_imaginary_part(dtype):
    preds = np.array([3 + 4j]).astype(dtype)
    assert compute_mae(preds, [0]) == compute_mae(preds, jnp.zeros(1)) == 5


@pytest.mark.parametrize(("groups", "dtype_name"), [
    (pd.Series([0, None, 1], dtype="Int64"), "Int64"),
    (pd.Series([0, None, 1], dtype="int8[pyarrow]"), r"int8\[pyarrow\]"),
    (pd.Series([0, None, 1], dtype="category"), "category"),
    (pd.Series([0, None, 1]), "float64"),
    (pl.Series([0, None, 1], dtype=pl.Int32), "Int32"),
    (pa.array([0, None, 1]), "int64"),
])  # fmt: skip
def test_missing_group_id_error_names_the_column_dtype(groups, dtype_name):
    with pytest.raises(TypeError, match=f"dtype {dtype_name}, and has missing values.*-1"):
        jmae.update(jmae.init(num_groups=2), np.ones(3), np.zeros(3), groups=groups)
