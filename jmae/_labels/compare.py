"""Converts two `Keys` to one dtype, in which `==` is label equality."""

import datetime
from typing import Any

import jax.numpy as jnp
import numpy as np

from jmae._base.arrays import HostArray
from jmae._base.errors import format_first_labels
from jmae._labels.keys import Keys, make_zone_error
from jmae._labels.values import convert_labels_to_python, fits_unit


def get_common_dtype(labels: Keys, dtype: np.dtype[Any], has_zone: bool) -> np.dtype[Any]:
    """Returns the dtype in which to compare `labels` with keys of `dtype`, preferring `dtype`."""
    label_dtype = labels.values.dtype
    if label_dtype == dtype and labels.has_zone == has_zone:
        return dtype
    if _get_dtype_family(label_dtype) != _get_dtype_family(dtype):
        return np.dtype(object)
    if labels.has_zone != has_zone:
        examples = format_first_labels(map(str, labels.values.flat))
        difference = "(in UTC) have a zone" if labels.has_zone else "have no zone"
        raise make_zone_error(f"only the labels {examples} {difference}")
    are_narrower_floats = (
        is_float(label_dtype) and is_float(dtype) and label_dtype.itemsize < dtype.itemsize
    )
    return label_dtype if are_narrower_floats else dtype


@np.errstate(all="ignore")
def convert_keys(keys: Keys, dtype: np.dtype[Any]) -> tuple[HostArray, HostArray]:
    """Returns `keys.values` in `dtype`, and a mask of the values that `dtype` can represent."""
    values = keys.values
    if values.dtype == dtype:
        return values, np.ones(values.shape, bool)
    if dtype.kind == "O":
        return _convert_to_objects(keys), np.ones(values.shape, bool)
    if dtype.kind in "Mm":  # Outside the unit's range, NumPy would overflow or raise.
        is_representable = fits_unit(values, dtype)
        in_range = np.where(is_representable, values, np.zeros((), values.dtype))
        return in_range.astype(dtype), is_representable
    converted = values.astype(dtype)
    if is_float(values.dtype) and is_float(dtype):  # Rounding is intended here.
        return converted, np.isinf(converted) == np.isinf(values)
    is_representable = converted.astype(values.dtype) == values
    if dtype.kind in "iu":  # A signed-unsigned round trip wraps twice, so compare the signs.
        is_representable &= (converted < 0) == (values < 0)
    return converted, is_representable


def find_differences(a: Keys, b: Keys) -> HostArray:
    """Returns a mask of where the equal-length `a` and `b` differ. Missing labels are equal."""
    a, b = a.expand_codes(), b.expand_codes()
    dtype = get_common_dtype(a, b.values.dtype, b.has_zone)
    a_values, a_is_representable = convert_keys(a, dtype)
    b_values, b_is_representable = convert_keys(b, dtype)
    are_equal = a_is_representable & b_is_representable & (a_values == b_values)
    a_is_missing, b_is_missing = find_missing(a), find_missing(b)
    are_present = ~a_is_missing & ~b_is_missing
    is_different: HostArray = (a_is_missing != b_is_missing) | (are_present & ~are_equal)
    return is_different


def find_missing(keys: Keys) -> HostArray:
    """Returns a mask of the missing elements of `keys`, whose `codes` must be None."""
    is_nan: HostArray = keys.values != keys.values
    return is_nan if keys.missing is None else is_nan | keys.missing


def is_float(dtype: np.dtype[Any]) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))  # np.issubdtype excludes bfloat16.


def _get_dtype_family(dtype: np.dtype[Any]) -> str:
    return dtype.kind if dtype.kind in "OMm" else "numbers"


def _convert_to_objects(keys: Keys) -> HostArray:
    if keys.values.dtype.kind not in "Mm":
        return keys.values.astype(object)
    items: list[Any] = convert_labels_to_python(keys.values.ravel())
    if keys.has_zone:
        items = [x.replace(tzinfo=datetime.UTC) if hasattr(x, "tzinfo") else x for x in items]
    return np.fromiter(items, object, len(items)).reshape(keys.values.shape)
