"""Reads labels from a list or from a NumPy, pandas, polars, Arrow or xarray container."""

import datetime
import itertools
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jmae._base.arrays import HostArray
from jmae._base.arrow import combine_chunks, decode_dictionary, unwrap_arrow
from jmae._base.errors import format_first_labels
from jmae._base.third_party_types import (
    ThirdPartyObject,
    get_xarray_data,
    is_library_instance,
    is_xarray,
)
from jmae._labels.columns import decode_arrow, decode_polars
from jmae._labels.values import (
    EPOCH,
    MICROSECOND,
    NARROW_FLOATS,
    convert_labels_to_python,
    disambiguate_time,
    fits_unit,
    widen_float,
)


class Keys(NamedTuple):
    """Labels in a form that is independent of their container.

    Attributes:
        values: Numbers, datetime64, timedelta64, or else Python objects.
        codes: If not None, `values` holds the distinct labels, and this holds each element's index
            into `values`, or -1 if the element is missing.
        missing: If not None, True where an element is missing and its value is a fill value.
        has_zone: Whether these are times with a time zone. `values` then holds them in UTC.
        is_categorical: Whether `values` are in an order that the user chose.
    """

    values: HostArray
    codes: HostArray | None = None
    missing: HostArray | None = None
    has_zone: bool = False
    is_categorical: bool = False

    def expand_codes(self) -> "Keys":
        """Returns the same keys with one value for each element, and `codes=None`."""
        if self.codes is None:
            return self
        values, missing = self.values, None
        if np.count_nonzero(is_missing := self.codes < 0):
            values, missing = np.concatenate([values, np.zeros(1, values.dtype)]), is_missing
        return Keys(values[self.codes], None, missing, self.has_zone, self.is_categorical)


def read_keys(labels: ThirdPartyObject, expected: Sequence[str] | None = None) -> Keys:
    """Reads `labels` as `Keys`. A string that is not in `expected`, if given, may be missing."""
    if isinstance(labels, list | tuple):
        return _read_objects(labels, (len(labels),))
    if is_xarray(labels):
        return read_keys(get_xarray_data(labels))
    if is_library_instance(labels, "pandas", "MultiIndex"):
        return read_keys(convert_labels_to_python(labels))
    if is_library_instance(labels, "pandas", "Series", "Index"):
        return _read_pandas(labels)
    if is_library_instance(labels, "pandas.api.extensions", "ExtensionArray"):
        return _read_pandas(sys.modules["pandas"].Series(labels, copy=False))
    if is_library_instance(labels, "polars", "Series"):
        return _read_polars(labels, expected)
    if is_library_instance(labels, "pyarrow", "Array", "ChunkedArray"):
        return _read_arrow(labels)
    if isinstance(labels, range):
        return _read_numpy(np.arange(labels.start, labels.stop, labels.step))
    return _read_numpy(np.asarray(labels))


def make_zone_error(description: str) -> ValueError:
    return ValueError(
        f"Times with a zone can't be compared with times without one, but {description}. Give both "
        "a time zone, as with tz_localize('UTC'), or remove it from both, as with "
        "tz_localize(None)."
    )


def _read_numpy(array: HostArray) -> Keys:
    if array.dtype.kind not in "OSTUc":
        return Keys(array.astype(array.dtype.newbyteorder("="), copy=False))
    return _read_objects(array.ravel().tolist(), array.shape)


def _read_objects(items: Sequence[Any], shape: tuple[int, ...]) -> Keys:
    distinct, codes = _factorize_items(items)
    scalars, value_types = distinct, set(map(type, distinct))
    if tuple in value_types:
        scalars = [
            scalar for item in distinct for scalar in (item if type(item) is tuple else [item])
        ]
        value_types = set(map(type, scalars))
    has_times = any(issubclass(value_type, datetime.datetime) for value_type in value_types)
    if has_times and any(getattr(scalar, "tzinfo", None) for scalar in scalars):
        distinct, codes = _factorize_items(list(map(disambiguate_time, items)))
    if not value_types <= {str, int}:
        is_present = np.array([not _is_missing(item) for item in distinct], bool)
        distinct = list(itertools.compress(distinct, is_present))
        codes = np.where(is_present, np.cumsum(is_present, dtype=np.int32) - 1, -1)[codes]
    return _read_distinct_items(distinct)._replace(codes=codes.reshape(shape))


def _factorize_items(items: Sequence[Any]) -> tuple[list[Any], HostArray]:
    """Returns the distinct `items` in order of first appearance, and each item's index in them."""
    code_by_item: dict[Any, int] = defaultdict(itertools.count().__next__)
    codes = np.fromiter(map(code_by_item.__getitem__, items), np.int32, len(items))
    return list(code_by_item), codes


def _is_missing(item: object) -> bool:
    if isinstance(item, str):
        return False
    if isinstance(item, tuple):
        return any(map(_is_missing, item))
    equals_itself = item == item  # pandas' NA gives NA.
    return item is None or not isinstance(equals_itself, bool | np.bool) or not equals_itself


def _read_distinct_items(items: Sequence[Any]) -> Keys:
    """Reads Python objects, in a native dtype if they are all numbers, times or durations."""
    value_types = set(map(type, items))

    def are_all_instances(*classes: type) -> bool:
        return bool(value_types) and all(
            issubclass(value_type, classes) for value_type in value_types
        )

    if value_types == {str}:
        return Keys(np.fromiter(items, object, len(items)))
    # NumPy's conversion of dates and times is many times slower than the next two branches.
    if value_types == {datetime.date}:
        days = np.fromiter(map(datetime.date.toordinal, items), np.int64, len(items))
        return Keys((days - EPOCH.toordinal()).view("M8[D]"))
    if value_types == {datetime.datetime} and not any(item.tzinfo for item in items):
        microseconds = ((item - EPOCH) // MICROSECOND for item in items)
        return Keys(np.fromiter(microseconds, np.int64, len(items)).view("M8[us]"))
    if are_all_instances(datetime.date, np.datetime64):
        item_by_has_zone = {getattr(item, "tzinfo", None) is not None: item for item in items}
        if len(item_by_has_zone) > 1:
            examples = format_first_labels(map(str, item_by_has_zone.values()))
            raise make_zone_error(f"the labels include {examples}")
        return Keys(
            _convert_to_finest_unit(list(map(_convert_to_datetime64, items))),
            has_zone=True in item_by_has_zone,
        )
    if are_all_instances(datetime.timedelta, np.timedelta64):
        return Keys(
            _convert_to_finest_unit([np.timedelta64(getattr(item, "asm8", item)) for item in items])
        )
    if len(value_types) == 1 and are_all_instances(float, np.floating):
        return Keys(np.array(items))
    if are_all_instances(bool, np.bool):
        return Keys(np.array(items, bool))
    if not value_types.isdisjoint(NARROW_FLOATS):
        items = [widen_float(item) if type(item) in NARROW_FLOATS else item for item in items]
    objects = np.fromiter(items, object, len(items))
    if are_all_instances(int, np.integer, np.bool):
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(items) and max(items) <= np.iinfo(dtype).max:
                return Keys(objects.astype(dtype))
    elif (
        are_all_instances(int, np.integer, float, np.floating)
        and (objects.astype(float) == objects).all()
    ):
        return Keys(objects.astype(float))
    return Keys(objects)


def _convert_to_finest_unit(times: list[Any]) -> HostArray:
    """Converts `times` to their finest unit, raising ValueError where NumPy would overflow."""
    dtypes = {time.dtype for time in times}
    finest_dtype = np.result_type(*dtypes)
    for dtype in dtypes - {finest_dtype}:
        coarse_times = np.array([time for time in times if time.dtype == dtype])
        if not (is_representable := fits_unit(coarse_times, finest_dtype)).all():
            out_of_range = format_first_labels(map(str, coarse_times[~is_representable]))
            raise ValueError(
                f"The labels {out_of_range} are out of range for {finest_dtype}, the dtype of "
                "other labels. Round the other labels to microseconds."
            )
    return np.array(times, finest_dtype)


def _convert_to_datetime64(time: Any) -> Any:
    if hasattr(time, "asm8"):  # A pandas Timestamp, which may have nanoseconds.
        return time.asm8
    if getattr(time, "tzinfo", None) is not None:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(time)


def _attach_codes(distinct: Keys, codes: HostArray) -> Keys:
    """Returns the keys of a categorical whose `codes` index into `distinct`."""
    if distinct.codes is not None:
        codes = np.append(distinct.codes, [-1])[codes]
    return Keys(distinct.values, codes, has_zone=distinct.has_zone)


def _read_pandas(column: ThirdPartyObject) -> Keys:
    pandas, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return _read_numpy(column.to_numpy())
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return Keys(np.asarray(column, dtype.base), has_zone=True)
    if isinstance(dtype, pandas.ArrowDtype):
        return _read_arrow(unwrap_arrow(column))
    if isinstance(dtype, pandas.StringDtype) and dtype.storage == "pyarrow":
        return _read_arrow_strings(sys.modules["pyarrow"].array(column.array))
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):  # A nullable dtype.
        values = column.to_numpy(dtype.numpy_dtype, na_value=0)
        return _read_numpy(values)._replace(missing=np.asarray(column.isna()))
    is_categorical = isinstance(dtype, pandas.CategoricalDtype)
    if not is_categorical and pandas.api.types.infer_dtype(column) == "datetime":
        return _read_numpy(np.asarray(column))  # pandas would compare them as Python does.
    if not is_categorical:
        # ExtensionArray.factorize avoids the Index that pandas.factorize builds for its result.
        has_extension_array = not isinstance(dtype, np.dtype)
        codes, distinct = (
            column.array.factorize() if has_extension_array else pandas.factorize(column)
        )
        items = distinct.tolist()
        return _attach_codes(
            _read_distinct_items(items) if has_extension_array else read_keys(items), codes
        )
    codes, categories = column.array.codes, dtype.categories
    if len(column) < len(categories):  # Read only the categories that occur.
        used_codes = np.unique(codes[codes >= 0])
        codes = np.where(codes < 0, -1, np.searchsorted(used_codes, codes))
        categories = categories[used_codes]
    has_object_dtype = categories.dtype.kind == "O"
    labels = (
        _read_distinct_items(categories.tolist()) if has_object_dtype else _read_pandas(categories)
    )
    return _attach_codes(labels, codes)._replace(is_categorical=True)


def _read_polars(column: ThirdPartyObject, expected: Sequence[str] | None) -> Keys:
    polars, dtype = sys.modules["polars"], column.dtype
    if dtype == polars.String:
        if expected is None:  # Finding the distinct strings takes a second pass.
            expected = column.drop_nulls().unique().to_list()
        encoded = column.cast(polars.Enum(expected), strict=False)
        return Keys(np.array(expected, object), _get_polars_codes(encoded))
    if dtype == polars.Enum:
        return Keys(dtype.categories.to_numpy(), _get_polars_codes(column), is_categorical=True)
    if dtype == polars.Categorical:  # Its codes may be shared with other columns, and have gaps.
        distinct = column.unique().drop_nulls()
        distinct_codes = _get_polars_codes(distinct)
        values = np.full(int(distinct_codes.max(initial=0)) + 1, None)
        values[distinct_codes] = distinct.to_list()
        return Keys(values, _get_polars_codes(column))
    if (decoded := decode_polars(column)) is not column:
        return read_keys(decoded)
    if dtype.is_integer() and column.null_count():
        keys = _read_numpy(column.fill_null(0).to_numpy())
        return keys._replace(missing=column.is_null().to_numpy())
    keys = _read_numpy(column.to_numpy())
    return keys._replace(has_zone=True) if getattr(dtype, "time_zone", None) else keys


def _get_polars_codes(column: ThirdPartyObject) -> HostArray:
    codes = column.to_physical()
    return np.asarray((codes.cast(int).fill_null(-1) if codes.null_count() else codes).to_numpy())


def _read_arrow(column: ThirdPartyObject) -> Keys:
    pyarrow, column = sys.modules["pyarrow"], decode_arrow(column)
    is_categorical = pyarrow.types.is_dictionary(column.type) and column.type.ordered
    if pyarrow.types.is_string(column.type) or pyarrow.types.is_large_string(column.type):
        return _read_arrow_strings(column)
    if pyarrow.types.is_dictionary(column.type) and not column.dictionary.null_count:
        keys = _attach_codes(_read_flat_arrow(column.dictionary), _get_arrow_codes(column))
        return keys._replace(is_categorical=is_categorical)
    return _read_flat_arrow(decode_dictionary(column))


def _read_arrow_strings(column: ThirdPartyObject) -> Keys:
    encoded = combine_chunks(column.dictionary_encode())
    return Keys(encoded.dictionary.to_numpy(zero_copy_only=False), _get_arrow_codes(encoded))


def _get_arrow_codes(array: ThirdPartyObject) -> HostArray:
    indices = array.indices
    if indices.null_count:
        return np.asarray(indices.cast("int32").fill_null(-1))
    return np.asarray(indices.to_numpy(), np.int32)


def _read_flat_arrow(column: ThirdPartyObject) -> Keys:
    if sys.modules["pyarrow"].types.is_integer(column.type) and column.null_count:
        keys = _read_numpy(column.fill_null(0).to_numpy())
        return keys._replace(missing=np.asarray(column.is_null()))
    keys = _read_numpy(np.asarray(column))
    return keys._replace(has_zone=True) if getattr(column.type, "tz", None) else keys
