"""Converts labels to the Python values that a state stores and a table displays."""

import datetime
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from jmae._base.arrays import HostArray
from jmae._base.arrow import decode_dictionary, unwrap_arrow
from jmae._base.errors import require_extra
from jmae._base.third_party_types import (
    ThirdPartyObject,
    get_xarray_data,
    is_library_instance,
    is_xarray,
)
from jmae._labels.columns import decode_arrow, decode_polars

type Labels = tuple[Hashable, ...] | range  # The labels of one axis.

NARROW_FLOATS = np.float32, np.float16
EPOCH, MICROSECOND = datetime.datetime(1970, 1, 1), datetime.timedelta(microseconds=1)
_UNCONVERTED_TYPES = {str, int, float, tuple}


def convert_labels_to_python(labels: ThirdPartyObject) -> list[Hashable]:
    """Returns `labels` as a list of Python values. A time keeps its time zone."""
    labels = unwrap_arrow(get_xarray_data(labels) if is_xarray(labels) else labels)
    if is_library_instance(labels, "pandas", "MultiIndex"):
        return _convert_multi_index(labels)
    if is_library_instance(labels, "polars", "Series"):
        labels = decode_polars(labels)
        if zone := getattr(getattr(labels, "dtype", None), "time_zone", None):
            labels = _localize_times(labels.to_numpy(), zone, labels.to_list)
    elif is_library_instance(labels, "pyarrow", "Array", "ChunkedArray"):
        labels = decode_dictionary(decode_arrow(labels))
        labels = labels.to_pylist() if getattr(labels.type, "tz", None) else labels
    items = np.asarray(labels) if hasattr(labels, "__array__") else labels
    if isinstance(items, np.ndarray) and items.ndim == 1:
        if items.dtype.kind in "Mm":
            return _convert_times_to_python(items)
        if items.dtype.kind in "biuU" or items.dtype == np.float64:
            return items.tolist()  # type: ignore[no-any-return]
        items = items.tolist() if items.dtype == object else items
    items = list(items)
    if set(map(type, items)) <= _UNCONVERTED_TYPES:
        return items
    return list(map(_convert_label_to_python, items))


def _convert_multi_index(index: ThirdPartyObject) -> list[Hashable]:
    """Returns the tuples of a MultiIndex, preserving float32, which pandas would widen."""
    if not any(map(_is_float32, index.levels)):
        return list(index.tolist())
    levels = map(index.get_level_values, range(index.nlevels))
    return list(zip(*map(convert_level_to_list, levels), strict=True))


def convert_level_to_list(level: ThirdPartyObject) -> list[Any]:
    """Returns the labels of one MultiIndex level, with the types that they have in its tuples."""
    # Python's garbage collector must track a tuple that holds a Timestamp, but not a datetime.
    has_naive_times = level.dtype.kind == "M" and isinstance(level.dtype, np.dtype)
    if has_naive_times and fits_unit(level.to_numpy(), np.dtype("M8[us]")).all():
        return convert_labels_to_python(level)
    return convert_labels_to_python(level) if _is_float32(level) else list(level.tolist())


def _is_float32(level: ThirdPartyObject) -> bool:
    dtype = (
        level.categories.dtype
        if is_library_instance(level, "pandas", "CategoricalIndex")
        else level.dtype
    )
    return bool(getattr(dtype, "numpy_dtype", dtype) == np.float32)


def _localize_times(utc_times: HostArray, zone: str, to_list: Callable[[], list[Any]]) -> list[Any]:
    """Returns `utc_times` in `zone`. Only pandas has a type with both a zone and nanoseconds."""
    if np.array_equal(utc_times.astype("M8[us]"), utc_times, equal_nan=True):
        return to_list()
    with require_extra("pandas"):
        import pandas
    return list(pandas.DatetimeIndex(utc_times, tz="UTC").tz_convert(zone))


def fits_unit(times: Any, dtype: np.dtype[Any]) -> Any:
    """Returns whether the unit of `dtype` represents each time or duration exactly."""
    if not np.can_cast(times.dtype, dtype):  # The unit of `dtype` is coarser.
        return times.astype(dtype).astype(times.dtype) == times
    limit = np.array(2**63 - 1).view(dtype).astype(times.dtype).view(np.int64)
    return abs(times.view(np.int64)) <= limit


def _convert_times_to_python(times: HostArray) -> list[Hashable]:
    """Converts `times` to Python values, and NaT to None.

    A time or duration that Python can't represent remains a NumPy scalar.
    """
    microsecond_dtype = np.dtype(f"{times.dtype.kind}8[us]")
    is_representable = fits_unit(times, microsecond_dtype) | np.isnat(times)
    in_range = np.where(is_representable, times, np.zeros((), times.dtype))
    items: list[Any] = in_range.astype(microsecond_dtype).tolist()
    if int in set(map(type, items)):  # Python has no year before 1 or past 9999.
        is_representable &= [type(item) is not int for item in items]
    for index in np.flatnonzero(~is_representable).tolist():
        items[index] = times[index]
    return items


def pick_one_per_type(labels: Sequence[Hashable]) -> Sequence[Hashable]:
    if len(set(map(type, labels))) == 1:
        return labels[:1]
    return list({type(label): label for label in labels}.values())


def is_number(label: object) -> bool:
    return isinstance(label, int | float | np.floating)


def widen_float(label: Any) -> float:
    """Returns the float that a narrow float prints as. The float32 nearest to 0.1 becomes 0.1."""
    return float(label) if label.is_integer() else float(np.format_float_scientific(label))


def format_label(label: object) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(format_label, label))
    return label if isinstance(label, str) else str(label).removesuffix(" 00:00:00")


def _convert_label_to_python(label: Any) -> Any:
    if isinstance(label, np.datetime64 | np.timedelta64):
        return _convert_times_to_python(np.array([label]))[0]
    if isinstance(label, NARROW_FLOATS):  # A Python float would lose the dtype's precision.
        return label
    if isinstance(label, np.generic):
        return label.item()
    if type(label) is datetime.date:
        return datetime.datetime(label.year, label.month, label.day)
    return disambiguate_time(label)


def disambiguate_time(label: Any) -> Any:
    """Replaces the time zone of an ambiguous datetime with its fixed UTC offset.

    Python treats the two 02:30s at the end of daylight saving time as equal. With fixed offsets,
    they compare as distinct instants.
    """
    if type(label) is tuple:
        return tuple(map(disambiguate_time, label))
    if type(label) is not datetime.datetime or (offset := label.utcoffset()) is None:
        return label
    is_ambiguous = label.replace(fold=1 - label.fold).utcoffset() != offset
    return label.replace(tzinfo=datetime.timezone(offset), fold=0) if is_ambiguous else label
