"""Converts Arrow and polars columns to a dtype that NumPy reads exactly, or rejects the dtype."""

import sys

from jmae._base.arrow import expand_storage
from jmae._base.third_party_types import ThirdPartyObject


def decode_arrow(column: ThirdPartyObject) -> ThirdPartyObject:
    """Returns `column` without chunks, views, run-end encoding or an extension type.

    Dictionary encoding is preserved.
    """
    pyarrow, column = sys.modules["pyarrow"], expand_storage(column)
    # NumPy would convert an extension type's integers to floats, if any were null.
    if isinstance(column, pyarrow.ExtensionArray):
        return decode_arrow(column.storage)
    value_type = column.type.value_type if pyarrow.types.is_dictionary(column.type) else column.type
    if pyarrow.types.is_nested(value_type):
        raise _make_nested_error(f"Arrow type {column.type}")
    if value_type == pyarrow.time64("ns"):
        _check_microseconds(column.cast(value_type).cast("int64").drop_null().to_numpy())
    return column


def decode_polars(column: ThirdPartyObject) -> ThirdPartyObject:
    """Returns `column` as a polars Series, or as a list if it has 128-bit integers."""
    polars, dtype = sys.modules["polars"], column.dtype
    if isinstance(dtype, polars.BaseExtension):
        return decode_polars(column.ext.storage())
    if dtype.is_nested():
        raise _make_nested_error(f"polars dtype {dtype}")
    if isinstance(dtype, polars.Time):
        _check_microseconds(column.to_physical().drop_nulls().to_numpy())
    return column.to_list() if isinstance(dtype, polars.Int128 | polars.UInt128) else column


def _make_nested_error(type_name: str) -> TypeError:
    return TypeError(
        f"labels can't have the nested {type_name}. Pass each field as a separate key, or join "
        "the fields with pd.MultiIndex.from_frame."
    )


def _check_microseconds(nanoseconds: ThirdPartyObject) -> None:
    if (is_inexact := nanoseconds % 1000 != 0).any():
        raise ValueError(
            "labels of a Time or time64[ns] dtype can't have nanoseconds, as datetime.time has "
            f"none, but one is {nanoseconds[is_inexact][0]} ns after midnight. Cast them to a "
            "duration."
        )
