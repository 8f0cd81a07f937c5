"""Factorizes a column into its distinct labels and each element's index among them."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jmae._base.arrays import HostArray
from jmae._base.arrow import unwrap_arrow
from jmae._base.third_party_types import ThirdPartyObject, is_library_instance
from jmae._base.tiling import LazyArray, iterate_tiles, read_tile
from jmae._labels.columns import decode_arrow
from jmae._labels.indexer import LabelIndexer, map_codes_to_indices
from jmae._labels.keys import Keys, read_keys
from jmae._labels.levels import count_levels
from jmae._labels.values import convert_labels_to_python, convert_level_to_list

_MAX_SPAN_PER_KEY = 4  # Integers this dense are deduplicated with a mask, not by sorting.
_SORT_TILE_SIZE = 2**22


class FactorizedColumn(NamedTuple):
    labels: ThirdPartyObject  # Distinct, and sorted by value or in a categorical's order.
    indices: LazyArray  # A missing label has the index `len(labels)`.


def factorize_column(column: ThirdPartyObject) -> FactorizedColumn:
    if is_library_instance(column, "pandas", "MultiIndex") and _has_usable_codes(column):
        return _factorize_tuples(column)
    keys = read_keys(column)
    if keys.has_zone:  # Only the column's library knows which time zone to display.
        if is_library_instance(column := unwrap_arrow(column), "pyarrow", "Array", "ChunkedArray"):
            column = decode_arrow(column)
        column = column.unique() if hasattr(column, "unique") else np.ravel(column)
    if keys.codes is None:
        values = read_keys(column).values if keys.has_zone else keys.values
        values = _find_distinct_sorted(values if keys.missing is None else values[~keys.missing])
        indexer = LabelIndexer.from_ascending(values)
    else:
        is_used = _make_occurrence_mask(keys.codes, 0, len(keys.values))
        is_used &= keys.values == keys.values
        if keys.values.dtype == object:
            return _factorize_objects(keys, keys.codes, np.flatnonzero(is_used))
        values, first_indices = np.unique(keys.values[is_used], return_index=True)
        values = values[first_indices.argsort()] if keys.is_categorical else values
        indexer = LabelIndexer(values)
    indices = indexer.find_lazily(keys._replace(has_zone=False))
    return FactorizedColumn(
        _restore_time_zone(values, column) if keys.has_zone else values, indices
    )


def _factorize_objects(keys: Keys, codes: HostArray, used_codes: HostArray) -> FactorizedColumn:
    """Sorts the codes of object keys, which `read_keys` has already hashed and deduplicated."""
    if not keys.is_categorical:
        used_codes = used_codes[argsort_labels(keys.values[used_codes].tolist())]
    labels, ranks = keys.values[used_codes], np.arange(len(used_codes))
    if count_levels(labels):  # Tuples that are unequal in Python may be equal on every level.
        first_indices, ranks = np.unique(
            LabelIndexer(labels).get_first_indices(), return_inverse=True
        )
        labels = labels[first_indices]
    indices = np.full(len(keys.values), len(labels))
    indices[used_codes] = ranks
    return FactorizedColumn(labels, map_codes_to_indices(codes, indices, len(labels)))


def _has_usable_codes(index: ThirdPartyObject) -> bool:
    """Returns whether each row of the MultiIndex can be encoded as one order-preserving int64."""
    inferred_types = [level.inferred_type for level in index.levels]
    has_mixed_level = any("mixed" in name for name in inferred_types)
    is_orderable = "categorical" in inferred_types or not has_mixed_level
    return is_orderable and math.prod(size + 1 for size in index.levshape) < 2**63


def _factorize_tuples(index: ThirdPartyObject) -> FactorizedColumn:
    """Factorizes a MultiIndex without creating a tuple for each row.

    Each row is encoded as an integer that sorts in the order of its levels.
    """
    levels, ranks = [], []
    is_present = np.ones(len(index), bool)
    for level, codes in zip(index.levels, index.codes, strict=True):
        labels, level_ranks = _rank_level(level)
        levels.append(labels)
        ranks.append(np.append(level_ranks, len(labels))[codes])  # A missing label's code is -1.
        is_present &= ranks[-1] < len(labels)
    shape = [len(labels) + 1 for labels in levels]
    combined = np.asarray(np.ravel_multi_index(ranks, shape))
    distinct = _find_distinct_sorted(combined[is_present])
    level_values = map(np.take, levels, np.unravel_index(distinct, shape))
    tuples = list(zip(*(values.tolist() for values in level_values), strict=True))
    return FactorizedColumn(
        tuples, LabelIndexer.from_ascending(distinct).find_lazily(Keys(combined))
    )


def _rank_level(level: ThirdPartyObject) -> tuple[HostArray, HostArray]:
    """Returns the sorted distinct labels of `level`, and the rank of each of its entries."""
    items = np.fromiter(convert_level_to_list(level), object, len(level))
    if level.dtype != object and level.is_monotonic_increasing:
        return items, np.arange(len(level))
    distinct, indices = factorize_column(level)
    ranks, labels = np.asarray(indices).astype(np.intp), np.empty(len(distinct) + 1, object)
    labels[ranks] = items
    return labels[:-1], ranks


def argsort_labels(labels: list[Any]) -> HostArray:
    order: Sequence[int] = range(len(labels))
    with contextlib.suppress(TypeError):  # Unorderable labels keep their input order.
        order = sorted(order, key=labels.__getitem__)
    return np.array(order, np.intp)


def _find_distinct_sorted(values: HostArray) -> HostArray:
    """Returns `np.unique(values)` without NaN or NaT. NumPy's hash table is many times slower."""
    if values.dtype.kind in "Mm":
        times = _find_distinct_sorted(values.view(np.int64)).view(values.dtype)
        return times[~np.isnat(times)]
    if np.can_cast(values.dtype, np.int64) and values.size:
        minimum, maximum = int(values.min()), int(values.max())
        if maximum - minimum < _MAX_SPAN_PER_KEY * values.size:
            offsets = np.flatnonzero(_make_occurrence_mask(values, minimum, maximum - minimum + 1))
            return (minimum + offsets).astype(values.dtype)
    if values.size > _SORT_TILE_SIZE:
        tiles = (
            read_tile(values, tile)
            for tile in iterate_tiles(values.shape, max_size=_SORT_TILE_SIZE)
        )
        values = np.concatenate(list(map(_sort_and_deduplicate, tiles)))
    return _sort_and_deduplicate(values)


def _sort_and_deduplicate(values: HostArray) -> HostArray:
    values = np.sort(values, axis=None)
    is_first = values == values
    is_first[1:] &= values[1:] != values[:-1]
    distinct: HostArray = values[is_first]
    return distinct


def _make_occurrence_mask(integers: HostArray, minimum: int, size: int) -> HostArray:
    """Returns whether each of the `size` integers from `minimum` upward is in `integers`."""
    is_present = np.zeros(size + 1, bool)  # A missing label's code, -1, indexes the last entry.
    for tile in iterate_tiles(integers.shape):
        is_present[np.subtract(read_tile(integers, tile), minimum, dtype=np.intp)] = True
        if is_present[:-1].all():
            break
    return is_present[:-1]


def _restore_time_zone(utc_times: HostArray, zoned_times: ThirdPartyObject) -> list[Hashable]:
    times = convert_labels_to_python(zoned_times)
    indices = LabelIndexer(zoned_times).find_indices(Keys(utc_times, has_zone=True))
    return [times[index] for index in indices.tolist()]
