"""The supported dtypes of pandas, polars and Arrow columns, and their decoding.

`np.asarray` accepts any column, but it drops the field names of a struct, converts a map's keys to
data, and returns the integers that store a period. So only the dtypes listed here are passed to it.
"""

import sys

import numpy as np

from jmae._base.arguments import Shape
from jmae._base.arrays import HostArray
from jmae._base.arrow import combine_chunks, decode_dictionary, expand_storage, unwrap_arrow
from jmae._base.third_party_types import ThirdPartyObject, is_library_instance

# Text, times and objects are listed because `pad_batch` takes them. `read_numbers` rejects them.
_POLARS_DTYPES = frozenset({
    "Boolean", "Float16", "Float32", "Float64", "Null", "List", "Array", "Object",
    "Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64",
    "String", "Binary", "Categorical", "Enum", "Date", "Datetime", "Duration", "Time",
})  # fmt: skip
# Each name corresponds to a predicate in `pyarrow.types`, such as `is_boolean`.
_ARROW_LIST_TYPES = "list", "large_list", "fixed_size_list", "list_view", "large_list_view"
_ARROW_TYPES = (
    "floating", "integer", "boolean", "null", *_ARROW_LIST_TYPES,
    "string", "large_string", "binary", "large_binary", "fixed_size_binary",
    "date", "time", "timestamp", "duration",
)  # fmt: skip
_ARROW_TYPE_MATCHES: dict[tuple[int, tuple[str, ...]], bool] = {}

_CONVERT_TO_NUMBERS_HINT = "Convert it to a column of integers or floats."
_POLARS_HINTS = {
    "Struct": "Call .struct.unnest() for a frame, whose columns are matched by name.",
    "Int128": "NumPy has no 128-bit integers. Call .cast(pl.Int64) or .cast(pl.Float64).",
    "UInt128": "NumPy has no 128-bit integers. Call .cast(pl.UInt64) or .cast(pl.Float64).",
}


def decode_column(name: str, column: ThirdPartyObject) -> ThirdPartyObject:
    """Returns the values of `column` in a dtype that NumPy converts without losing information.

    Raises:
        TypeError: If jmae doesn't read the column's dtype.
    """
    if is_library_instance(column, "polars", "Series"):
        return _decode_polars(name, column)
    if _is_arrow(column := unwrap_arrow(column)):
        return _decode_arrow(name, column)
    if is_library_instance(column, "pandas", "MultiIndex"):
        raise TypeError(f"{name} is a MultiIndex. Pass one level, or call .to_frame(index=False).")
    # Another library's extension dtype may hold a unit, which NumPy would drop.
    if type(column.dtype).__module__.partition(".")[0] not in ("pandas", "numpy"):
        raise _make_dtype_error(name, "pandas", column.dtype, _CONVERT_TO_NUMBERS_HINT)
    return column


def _decode_polars(name: str, column: ThirdPartyObject) -> ThirdPartyObject:
    dtype = column.dtype
    dtype_name = type(dtype).__name__
    if dtype_name == "Decimal":  # This cast is far faster than creating Python Decimals.
        return column.cast(float)
    if dtype_name not in _POLARS_DTYPES:
        hint = _POLARS_HINTS.get(dtype_name, _CONVERT_TO_NUMBERS_HINT)
        raise _make_dtype_error(name, "polars", dtype, hint)
    return column


def _decode_arrow(name: str, column: ThirdPartyObject) -> ThirdPartyObject:
    pyarrow, dtype = sys.modules["pyarrow"], column.type
    types = pyarrow.types
    if _is_arrow_type(dtype, _ARROW_TYPES):
        return column
    if types.is_decimal(dtype):
        return column.cast("float64")
    column = decode_dictionary(expand_storage(column))
    if column.type != dtype:
        return _decode_arrow(name, column)
    hint = _CONVERT_TO_NUMBERS_HINT
    if isinstance(dtype, pyarrow.Bool8Type):
        return column.storage.cast("bool")
    if isinstance(dtype, pyarrow.FixedShapeTensorType):
        # Named or permuted axes would be paired in the order of their storage.
        if not dtype.dim_names and (axes := list(dtype.permutation or ())) == sorted(axes):
            return column
        hint = "Call .to_numpy_ndarray(), after .combine_chunks() if it has chunks."
    if types.is_struct(dtype):
        hint = (
            "Call pyarrow.Table.from_struct_array for a table, whose columns are matched by name."
        )
    raise _make_dtype_error(name, "Arrow", dtype, hint)


def _is_arrow(column: object) -> bool:
    return is_library_instance(column, "pyarrow", "Array", "ChunkedArray")


def _is_arrow_type(dtype: ThirdPartyObject, type_names: tuple[str, ...]) -> bool:
    key = dtype.id, type_names  # The predicates depend only on the id.
    if key not in _ARROW_TYPE_MATCHES:
        types = sys.modules["pyarrow"].types
        _ARROW_TYPE_MATCHES[key] = any(getattr(types, f"is_{x}")(dtype) for x in type_names)
    return _ARROW_TYPE_MATCHES[key]


def _make_dtype_error(name: str, library: str, dtype: object, hint: str) -> TypeError:
    return TypeError(f"{name} has the {library} dtype {dtype}, which jmae doesn't read. {hint}")


def get_dtype(column: ThirdPartyObject) -> ThirdPartyObject:
    """Returns the pandas, polars or Arrow dtype of `column`."""
    return column.type if _is_arrow(column) else column.dtype


def split_missing(column: ThirdPartyObject) -> tuple[ThirdPartyObject, HostArray | None]:
    """Returns `column` without its missing rows, and their mask, which is None if it has none."""
    if _is_arrow(column):
        if not column.null_count:
            return column, None
        return column.drop_null(), np.asarray(column.is_null())
    if is_library_instance(column, "polars", "Series"):
        if not column.null_count():
            return column, None
        column = column.alias("")  # polars would read a name such as "*" as a pattern.
        return column.drop_nulls(), np.asarray(column.is_null())
    is_missing = np.asarray(column.isna())
    return (column.dropna(), is_missing) if is_missing.any() else (column, None)


def flatten_lists(name: str, column: ThirdPartyObject) -> tuple[ThirdPartyObject, Shape] | None:
    """Returns the items of a column of lists, and the shape of one row. None for other columns.

    Raises:
        ValueError: If the lists have different lengths.
    """
    if is_library_instance(column, "pyarrow", "FixedShapeTensorArray"):
        return column.storage.flatten(), tuple(column.type.shape)
    if _is_arrow(column) and _is_arrow_type(column.type, _ARROW_LIST_TYPES):
        column = combine_chunks(column)
        items, length = column.flatten(), getattr(column.type, "list_size", None)
        lengths = column.value_lengths().unique() if length is None else [length]
    elif is_library_instance(column, "polars", "Series") and column.dtype.is_nested():
        column = column.alias("")
        items, length = column.explode(), getattr(column.dtype, "size", None)
        lengths = column.list.len().unique() if length is None else [length]
    else:
        return None
    if len(lengths) > 1:
        raise ValueError(
            f"{name} is ragged: its lists have {len(lengths)} different lengths. Pad them to one "
            "length and pass mask=, or concatenate them and pass groups=."
        )
    length = int(np.asarray(lengths).max(initial=0))
    return items[: len(column) * length], (length,)


def reject_index_columns(name: str, table: ThirdPartyObject) -> None:
    """Raises TypeError if the Arrow `table` stores a pandas index, which would be read as data."""
    index_columns = (table.schema.pandas_metadata or {}).get("index_columns", ())
    if stored_columns := [column for column in index_columns if column in table.column_names]:
        raise TypeError(
            f"{name} is an Arrow {type(table).__name__} whose columns {stored_columns} are a "
            f"pandas index. Call .to_pandas() to pair rows by label, or "
            f".drop_columns({stored_columns}) to pair them by position."
        )
