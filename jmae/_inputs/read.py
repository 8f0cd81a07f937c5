"""Reads lists, frames, tensors and other containers as arrays, by position."""

import decimal
import itertools
from collections.abc import Mapping
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmae._base.arrays import AnyArray, HostArray
from jmae._base.errors import describe_value, format_first_labels
from jmae._base.third_party_types import (
    ThirdPartyObject,
    get_column_names,
    has_unreadable_labels,
    is_column,
    is_frame,
    is_library_instance,
    is_xarray,
)
from jmae._inputs.columns import (
    decode_column,
    flatten_lists,
    get_dtype,
    reject_index_columns,
    split_missing,
)
from jmae._inputs.tensors import read_tensor

# longdouble holds any 64-bit integer on platforms where it is wider than float64, as on x86 Linux.
_WIDEST_FLOAT_DTYPE = np.dtype(np.longdouble)
_NON_NUMERIC_KINDS = "OSTUMm"  # The dtype kinds of objects, text and times.

_CONVERT_CONTAINER_HINT = (
    "Convert it to pandas, polars or xarray to match by label, or to a NumPy array to pair by "
    "position."
)
_CONTAINER_HINTS = {  # By type, or else by library.
    "polars.LazyFrame": "Call .collect() first.",
    "polars.Expr": "Evaluate it first, with frame.select(expression).to_series().",
    "pyarrow.RecordBatchReader": "Call .read_all() first.",
    "narwhals": "Call .to_native() first.",
}


def read_array(name: str, value: ThirdPartyObject) -> AnyArray:
    """Returns `value` as a JAX, NumPy or masked array, which may share its memory."""
    if (type(value) is np.ndarray and value.dtype.kind != "O") or isinstance(value, Array):
        return value
    if isinstance(value, list | tuple):
        return _read_list(name, value)
    if is_library_instance(value, "torch", "Tensor"):
        return read_tensor(name, value)
    if is_xarray(value):
        return read_array(name, value.data)
    if is_column(value):
        return _read_column(name, value)
    if is_library_instance(value, "dask.array", "Array"):
        # `np.asarray` would drop the masks of its chunks.
        return read_array(name, value.compute())
    if is_frame(value):
        return _read_frame(name, value)
    if isinstance(value, Mapping):
        raise _make_not_array_error(
            name, value, "Pick one entry or list the values, or use a dict of states."
        )
    reject_unreadable_labels(name, value)
    if isinstance(value, jax.Ref):
        raise _make_not_array_error(name, value, "Read it with ref[...].")
    if hasattr(value, "todense"):
        raise _make_not_array_error(
            name, value, "Make a sparse matrix dense, with todense() or toarray()."
        )
    if hasattr(value, "magnitude") or (isinstance(value, np.ndarray) and _has_unit(value)):
        raise _make_not_array_error(
            name, value, "Convert all data to one unit, and pass the magnitudes."
        )
    if isinstance(value, np.ma.MaskedArray):
        return value
    array = np.asarray(value)
    return _convert_without_rounding(name, array.tolist()) if array.dtype == object else array


def fetch_to_host(array: AnyArray) -> HostArray:
    """Returns `array` on the host. Unlike `jax.device_get`, it preserves a NumPy mask."""
    return jax.device_get(array) if isinstance(array, Array) else array


def read_numbers(name: str, value: object) -> AnyArray:
    array = read_array(name, value)
    if not isinstance(array, np.ndarray):
        return array
    dtype = array.dtype
    if dtype.kind in _NON_NUMERIC_KINDS or dtype.names:
        hint = "Convert text, dates and objects to numbers first, and None to NaN."
        if name == "groups":
            hint = "Name the groups with jmae.Metric(groups={name: labels}), or use jmae.score."
        description = _describe_with_dtype(value, array)
        raise TypeError(f"{name} must hold numbers, but is {description}. {hint}")
    # An integer column with missing values is read as floats, so name its own dtype.
    is_float_groups = name == "groups" and dtype.kind == "f"
    if is_float_groups and (is_column(value) or is_frame(value)) and np.isnan(array).any():
        raise TypeError(
            f"groups must hold integer ids, but is {_describe_with_dtype(value, array)}, and has "
            "missing values. Fill them with -1 for no group, in an integer dtype."
        )
    # NumPy treats ml_dtypes' half-precision complex dtypes as real, and XLA doesn't support them.
    is_half_complex = dtype.isbuiltin == 2 and "complex" in dtype.name
    return array.astype(np.complex64) if is_half_complex else array


def _describe_with_dtype(value: ThirdPartyObject, array: HostArray) -> str:
    """Describes `value` with its library's dtype names, most of which are `object` in NumPy."""
    if not (is_column(value) or is_frame(value)):
        return f"{describe_value(value)} with dtype {array.dtype}"
    columns = _get_columns(value) if is_frame(value) else [value]
    dtype_names = dict.fromkeys(str(get_dtype(column)) for column in columns)
    return f"{type(value).__name__} of shape {array.shape} with dtype {', '.join(dtype_names)}"


def reject_unreadable_labels(name: str, value: object) -> None:
    if has_unreadable_labels(value):
        library = type(value).__module__.partition(".")[0]
        type_name = f"{library}.{type(value).__name__}"
        hint = _CONTAINER_HINTS.get(type_name) or _CONTAINER_HINTS.get(
            library, _CONVERT_CONTAINER_HINT
        )
        raise TypeError(f"{name} is a {type_name}, whose labels jmae can't read. {hint}")


def _has_unit(array: HostArray) -> bool:
    return hasattr(array, "unit") or hasattr(array, "units")  # astropy's and unyt's attributes.


def _make_not_array_error(name: str, value: object, hint: str) -> TypeError:
    return TypeError(f"{name} must be one array, but is {describe_value(value)}. {hint}")


def _read_list(name: str, items: list[Any] | tuple[Any, ...]) -> AnyArray:
    if _is_readable_by_numpy(items):
        return _convert_without_rounding(name, items)
    labels_per_item = (tuple(map(tuple, _list_axis_labels(item))) for item in items)
    if len({labels for labels in labels_per_item if labels}) > 1:
        raise _make_not_array_error(name, items, "Its items' labels differ: join them with concat.")
    rows = [read_array(name, item) for item in items]
    if any(isinstance(row, jax.core.Tracer) for row in rows):
        return jnp.asarray(rows)
    host_rows = list(map(fetch_to_host, rows))
    array = _convert_without_rounding(name, [np.ma.getdata(row) for row in host_rows])
    if any(map(np.ma.isMaskedArray, rows)):
        return np.ma.array(array, mask=[np.ma.getmaskarray(row) for row in host_rows])
    return array


def _is_readable_by_numpy(items: list[Any] | tuple[Any, ...]) -> bool:
    """Returns whether NumPy can read nested `items` without losing a mask, a unit or labels."""
    value_types = set(map(type, items))
    if value_types <= {list, tuple}:
        return all(map(_is_readable_by_numpy, items))
    return all(
        x is np.ndarray or issubclass(x, str) or not hasattr(x, "__len__") for x in value_types
    )


def _list_axis_labels(item: ThirdPartyObject) -> list[Any]:
    if is_library_instance(item, "xarray", "DataArray"):
        return [item.dims, *map(item.get_index, item.dims)]
    if is_library_instance(item, "pandas", "Series", "DataFrame"):
        return list(item.axes)
    return [get_column_names(item)] if is_frame(item) else []


def _convert_without_rounding(name: str, items: Any) -> HostArray:
    """Converts `items` like `np.asarray`, but doesn't round 64-bit integers mixed with floats."""
    try:
        array = np.asarray(items)
    except ValueError as error:
        raise ValueError(
            f"{name} is ragged or can't be read as an array ({error}). Pad its rows to one "
            "length and pass mask=, or concatenate them and pass groups=."
        ) from None
    if array.dtype.kind in "SU" and not isinstance(items, str | bytes):
        objects = np.asarray(items, object)  # NumPy converts numbers mixed with strings to strings.
        return array if all(isinstance(x, str | bytes) for x in objects.flat) else objects
    if array.dtype == object and _are_decimals(array):
        return array.astype(np.float64)
    if array.dtype == np.float64 and (np.abs(array) >= 2**53).any():
        return _convert_to_widest_float(name, np.asarray(items, object))
    return array


def _are_decimals(objects: HostArray) -> bool:
    """Returns whether `objects` are Decimals, possibly mixed with other real numbers.

    SQL and Parquet use decimals for money.
    """
    value_types = set(map(type, objects.flat))
    return decimal.Decimal in value_types and all(
        issubclass(x, decimal.Decimal | Real) for x in value_types
    )


def _convert_to_widest_float(name: str, numbers: HostArray) -> HostArray:
    """Converts `numbers` to longdouble.

    float64 would round 64-bit integers, such as timestamps, before the subtraction.
    """
    wide = numbers.astype(_WIDEST_FLOAT_DTYPE)
    if np.finfo(_WIDEST_FLOAT_DTYPE).nmant < 63:
        is_large = np.abs(wide) >= 2**53
        if (wide[is_large].astype(object) != numbers[is_large].astype(object)).any():
            raise ValueError(
                f"{name} has integers past 2**53 mixed with floats or missing values, and no float "
                "dtype on this platform represents them. Fill the missing values with an integer "
                "and pass mask=, or subtract a common offset."
            )
    return wide


def _read_frame(name: str, frame: ThirdPartyObject) -> HostArray:
    if is_library_instance(frame, "pandas", "DataFrame"):
        dtypes = set(frame.dtypes)
        if len(dtypes) <= 1 and all(isinstance(x, np.dtype) and x.kind != "O" for x in dtypes):
            return np.asarray(frame)
    elif is_library_instance(frame, "pyarrow", "Table", "RecordBatch"):
        reject_index_columns(name, frame)
    arrays = [_read_column(name, column) for column in _get_columns(frame)]
    are_numbers = [array.dtype.kind not in _NON_NUMERIC_KINDS for array in arrays]
    if any(are_numbers) and not all(are_numbers):
        non_numeric_names = itertools.compress(get_column_names(frame), np.logical_not(are_numbers))
        raise TypeError(
            f"{name} must hold numbers in every column if it does in any, but the columns "
            f"{format_first_labels(non_numeric_names)} don't. Pass those columns separately."
        )
    stacked = _convert_without_rounding(name, arrays)
    # Columns of lists add axes, which must come after the row and column axes.
    return stacked.swapaxes(0, 1) if arrays else stacked


def _get_columns(frame: ThirdPartyObject) -> list[ThirdPartyObject]:
    if is_library_instance(frame, "pandas", "DataFrame"):
        return [column for _, column in frame.items()]
    return list(
        frame.get_columns() if is_library_instance(frame, "polars", "DataFrame") else frame.columns
    )


def _read_column(name: str, column: ThirdPartyObject) -> HostArray:
    """Reads a pandas, polars or Arrow column. A missing value becomes NaN."""
    if isinstance(dtype := getattr(column, "dtype", None), np.dtype) and dtype.kind != "O":
        return np.asarray(column.to_numpy())
    column, is_missing = split_missing(decode_column(name, column))
    if flattened := flatten_lists(name, column):
        items, row_shape = flattened
        flat_values = _read_column(name, items)
        present_values = flat_values.reshape(len(column), *row_shape, *flat_values.shape[1:])
    else:
        values = (
            column.to_numpy()
            if is_library_instance(column, "polars", "Series")
            else np.asarray(column)
        )
        present_values = np.asarray(read_array(name, values))
    if is_missing is None:
        return present_values
    if present_values.dtype.kind in "iu":
        present_values = _convert_to_widest_float(name, present_values)
    is_number = present_values.dtype.kind in "bfc"
    dtype = np.result_type(present_values, np.float32) if is_number else np.dtype(object)
    array = np.full(is_missing.shape + present_values.shape[1:], np.nan, dtype)
    array[~is_missing] = present_values
    return array
