"""Removes Arrow's encodings, which change how a column is stored but not its values."""

import sys

import numpy as np

from jmae._base.third_party_types import ThirdPartyObject, is_library_instance


def unwrap_arrow(column: ThirdPartyObject) -> ThirdPartyObject:
    """Returns the Arrow array of a pandas column of `ArrowDtype`, or else `column` itself."""
    if is_library_instance(getattr(column, "dtype", None), "pandas", "ArrowDtype"):
        return sys.modules["pyarrow"].array(getattr(column, "array", column))
    return column


def combine_chunks(column: ThirdPartyObject) -> ThirdPartyObject:
    return (
        column.combine_chunks()
        if is_library_instance(column, "pyarrow", "ChunkedArray")
        else column
    )


def expand_storage(column: ThirdPartyObject) -> ThirdPartyObject:
    """Returns `column` without chunks, views or run-end encoding. It keeps dictionary encoding."""
    column = combine_chunks(_replace_views(column))
    if not sys.modules["pyarrow"].types.is_run_end_encoded(column.type):
        return column
    # Unlike `run_end_decode`, `take` supports values of any type.
    row_indices = np.arange(column.offset, column.offset + len(column))
    run_indices = np.searchsorted(np.asarray(column.run_ends), row_indices, side="right")
    return expand_storage(column.values).take(run_indices)


def decode_dictionary(array: ThirdPartyObject) -> ThirdPartyObject:
    """Decodes any dictionary encoding of `array`, which must not be chunked."""
    if not sys.modules["pyarrow"].types.is_dictionary(array.type):
        return array
    return expand_storage(array.dictionary).take(array.indices)


def _replace_views(column: ThirdPartyObject) -> ThirdPartyObject:
    """Casts view types, in which polars exports strings, as Arrow can't index or filter them."""
    pyarrow, dtype = sys.modules["pyarrow"], column.type
    is_dictionary = pyarrow.types.is_dictionary(dtype)
    value_type = dtype.value_type if is_dictionary else dtype
    if pyarrow.types.is_string_view(value_type):
        value_type = pyarrow.large_string()
    elif pyarrow.types.is_binary_view(value_type):
        value_type = pyarrow.large_binary()
    else:
        return column
    if is_dictionary:
        return column.cast(pyarrow.dictionary(dtype.index_type, value_type, dtype.ordered))
    return column.cast(value_type)
