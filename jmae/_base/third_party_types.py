"""Identifies the objects of optional libraries without importing those libraries."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

type ThirdPartyObject = Any

_DASK_DATAFRAME_MODULE = "dask.dataframe"
# Attributes of frames, and of columns, which may wrap a pandas index that they don't expose.
_LABELLED_TYPE_ATTRIBUTES = (
    "columns",
    "column_names",
    "colnames",
    "isna",
    "is_null",
    "__arrow_c_stream__",
)


def is_library_instance(value: object, library: str, *class_names: str) -> bool:
    """Returns whether `value` is an instance of one of the `class_names` in the module `library`.

    A library that has not been imported has no instances.
    """
    return _is_library_subclass(type(value), library, class_names)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_library_subclass(value_type: type, library: str, class_names: tuple[str, ...]) -> bool:
    module = sys.modules.get(library)
    return module is not None and issubclass(
        value_type, tuple(getattr(module, name) for name in class_names)
    )


def cache_by_type(predicate: Callable[[object], bool]) -> Callable[[object], bool]:
    """Caches a `predicate` that depends only on its argument's type, as each update repeats it."""
    results: dict[type, bool] = {}

    @functools.wraps(predicate)
    def get_result(value: object) -> bool:
        if (result := results.get(type(value))) is None:
            result = results[type(value)] = predicate(value)
        return result

    return get_result


@cache_by_type
def is_xarray(value: object) -> bool:
    return is_library_instance(value, "xarray", "DataArray", "Variable")


@cache_by_type
def is_pandas(value: object) -> bool:
    return is_library_instance(value, "pandas", "Series", "DataFrame")


@cache_by_type
def is_frame(value: object) -> bool:
    return (
        is_library_instance(value, "pandas", "DataFrame")
        or is_library_instance(value, "polars", "DataFrame")
        or is_library_instance(value, "pyarrow", "Table", "RecordBatch")
    )


@cache_by_type
def is_column(value: object) -> bool:
    """Returns whether `value` is a one-dimensional container of pandas, polars or Arrow."""
    return (
        is_library_instance(value, "pandas", "Series", "Index")
        or is_library_instance(value, "polars", "Series")
        or is_library_instance(value, "pyarrow", "Array", "ChunkedArray")
        or is_library_instance(value, "pandas.api.extensions", "ExtensionArray")
    )


@cache_by_type
def is_table(value: object) -> bool:
    """Returns whether `value` is a mapping or a data frame, which both hold arrays by name."""
    return (
        isinstance(value, Mapping)
        or is_frame(value)
        or is_library_instance(value, _DASK_DATAFRAME_MODULE, "DataFrame")
    )


def is_dask_array(value: ThirdPartyObject) -> bool:
    """Returns whether `value` is a dask array, or an xarray object that wraps one."""
    if is_xarray(value):  # Reading `data` would load a lazy array that has no chunks.
        return value.chunks is not None and is_dask_array(value.data)
    return is_library_instance(value, "dask.array", "Array")


@cache_by_type
def is_dask_frame(value: object) -> bool:
    return is_library_instance(value, _DASK_DATAFRAME_MODULE, "DataFrame", "Series")


def has_readable_labels(value: object) -> bool:
    return is_xarray(value) or is_pandas(value) or is_frame(value)


def has_unreadable_labels(value: ThirdPartyObject) -> bool:
    """Returns whether `value` may have row, column or dimension labels that jmae can't read."""
    if is_column(value) or has_readable_labels(value):
        return False
    has_label_attribute = any(
        hasattr(type(value), name) or name in getattr(value, "__dict__", ())
        for name in _LABELLED_TYPE_ATTRIBUTES
    )
    has_row_index = not callable(getattr(value, "index", len))  # A list's `index` is a method.
    return has_label_attribute or has_row_index or isinstance(getattr(value, "dims", None), tuple)


def is_column_of_integers(value: ThirdPartyObject) -> bool:
    """Returns whether `value` is an integer column of pandas, polars, Arrow, dask or xarray."""
    if is_library_instance(value, "polars", "Series"):
        return bool(value.dtype.is_integer())
    if is_library_instance(value, "pyarrow", "Array", "ChunkedArray"):
        return bool(sys.modules["pyarrow"].types.is_integer(value.type))
    has_dtype_kind = (
        is_column(value)
        or is_xarray(value)
        or is_library_instance(value, _DASK_DATAFRAME_MODULE, "Series")
    )
    return has_dtype_kind and value.dtype.kind in "iu"


def get_column_names(frame: ThirdPartyObject) -> ThirdPartyObject:
    """Returns the column names of `frame`: an Index for pandas, and otherwise a list."""
    return (
        frame.column_names
        if is_library_instance(frame, "pyarrow", "Table", "RecordBatch")
        else frame.columns
    )


def get_xarray_data(array: ThirdPartyObject) -> ThirdPartyObject:
    """Returns `array.data`, or an Index where `data` would drop a time zone or categories."""
    is_pandas_dtype = not isinstance(array.dtype, np.dtype)
    return array.to_index() if is_pandas_dtype and array.ndim == 1 else array.data
