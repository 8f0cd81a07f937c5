"""Finds the indices of many keys among one axis's labels, like pandas' `Index.get_indexer`.

The index of an unknown or missing key is the number of labels. For each key dtype, the labels are
converted once and a lookup from `lookups.py` is cached.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jmae._base.arrays import HostArray, where
from jmae._base.errors import format_first_labels
from jmae._base.third_party_types import ThirdPartyObject
from jmae._base.tiling import LazyArray
from jmae._labels.compare import convert_keys, find_missing, get_common_dtype, is_float
from jmae._labels.keys import Keys, read_keys
from jmae._labels.levels import count_levels, split_tuples
from jmae._labels.lookups import Lookup, make_dict_lookup, make_search_lookup, make_table_lookup

_INTEGER_PATTERN = re.compile(r"\s*[-+]?\d+(\.0*)?\s*")


class LabelIndexer:
    """Maps keys to their indices in `labels`. A duplicate label maps to its first index."""

    def __init__(self, labels: ThirdPartyObject) -> None:
        self.size = len(labels)
        self._raw_labels = labels
        self._lookups: dict[np.dtype[Any], Lookup] = {}

    @classmethod
    def from_ascending(cls, values: HostArray) -> Self:
        """Creates an indexer for numbers or times that are ascending, distinct and not missing."""
        indexer = cls(values)
        indexer.labels = Keys(values)
        indices = np.arange(len(values), dtype=np.int32)
        indexer._lookups[values.dtype] = _make_number_lookup(values, indices, len(values))
        return indexer

    @functools.cached_property
    def labels(self) -> Keys:
        return read_keys(self._raw_labels).expand_codes()

    @functools.cached_property
    def string_labels(self) -> list[str] | None:
        """The labels if they are all strings, or else None."""
        if self.labels.values.dtype != object:
            return None
        items = self.labels.values.tolist()
        return items if all(isinstance(item, str) for item in items) else None

    @functools.cached_property
    def are_text_or_dates(self) -> bool:
        """Whether all labels are strings or dates, including pandas periods and cftime dates."""
        values = self.labels.values
        if values.dtype != object:
            return values.dtype.kind == "M"
        return all(isinstance(item, str) or hasattr(item, "year") for item in values.tolist())

    def check_accepts_positions(self) -> None:
        """Raises ValueError if an integer key could be read as either a position or a label.

        Among the labels "1", "2" and "3", the key 1 could mean the first or the second.
        """
        if self._ambiguous_labels:
            raise ValueError(
                "integer keys are positions, but the labels "
                f"{format_first_labels(self._ambiguous_labels)} read as other positions than "
                "their own. Pass the keys as strings, or give the Metric numeric labels."
            )

    @functools.cached_property
    def _ambiguous_labels(self) -> list[str]:
        ambiguous_labels = []
        for index, label in enumerate(self.labels.values.tolist()):
            is_integer = isinstance(label, str) and _INTEGER_PATTERN.fullmatch(label)
            if is_integer and -1 <= float(label) < self.size and float(label) != index:
                ambiguous_labels.append(label)
        return ambiguous_labels

    def get_first_indices(self) -> HostArray:
        """Returns the index of each label's first occurrence, or `size` for a missing label."""
        return self.find_indices(self.labels)

    def find_indices(self, keys: Keys) -> HostArray:
        """Returns the index of each key, or `size` for an unknown or missing key."""
        return np.asarray(self.find_lazily(keys))

    def find_lazily(self, keys: Keys) -> LazyArray:
        """Returns the result of `find_indices` as an array that is evaluated tile by tile."""
        dtype = get_common_dtype(self.labels, keys.values.dtype, keys.has_zone)
        lookup = self._get_lookup(dtype)

        def find_indices(values: HostArray) -> Any:
            if values.dtype != dtype:
                values, _ = convert_keys(keys._replace(values=values), dtype)
            return lookup(_convert_to_numbers(values))

        if keys.codes is not None:
            return map_codes_to_indices(keys.codes, find_indices(keys.values), self.size)
        indices = LazyArray(get_smallest_integer_dtype(self.size), find_indices, keys.values)
        return (
            indices if keys.missing is None else replace_indices(keys.missing, self.size, indices)
        )

    def find_on_device(self, keys: Array) -> Array:
        """Returns the index of each of the device array `keys`. The labels must be numbers."""
        dtype = get_common_dtype(self.labels, keys.dtype, has_zone=False)
        may_be_wrapped = dtype in (np.int32, np.uint32) and not jax.config.jax_enable_x64
        if may_be_wrapped and self.labels.values.dtype.kind in "iu":
            self._check_distinct(dtype)
        indices: Array = self._get_lookup(dtype)(_convert_to_numbers(keys.astype(dtype)))
        return indices

    @np.errstate(all="ignore")
    def _check_distinct(self, dtype: np.dtype[Any]) -> None:
        """Raises ValueError if `dtype`, which keys may have been cast to, merges two labels."""
        labels = self.labels.values[~find_missing(self.labels)]
        if labels.dtype != dtype:
            labels = labels[np.isfinite(labels.astype(dtype))]
            if len(np.unique(labels.astype(dtype))) < len(np.unique(labels)):
                raise ValueError(
                    f"Keys of dtype {dtype} can't tell these labels apart: "
                    f"{format_first_labels(labels)}. Pass 64-bit keys, with jax_enable_x64 on if "
                    "they are arguments of a jitted function."
                )

    def _get_lookup(self, dtype: np.dtype[Any]) -> Lookup:
        if dtype not in self._lookups:
            self._lookups[dtype] = self._make_lookup(dtype)
        return self._lookups[dtype]

    def _make_lookup(self, dtype: np.dtype[Any]) -> Lookup:
        converted, is_representable = convert_keys(self.labels, dtype)
        indices = np.flatnonzero(is_representable & ~find_missing(self.labels))
        if dtype.kind == "O":
            make_lookup = (
                _make_tuple_lookup if count_levels(converted[indices]) else make_dict_lookup
            )
            return make_lookup(converted[indices], indices, self.size)
        distinct, first_indices = np.unique(converted[indices], return_index=True)
        if is_float(dtype):
            self._check_distinct(dtype)
        return _make_number_lookup(distinct, indices[first_indices].astype(np.int32), self.size)


class MultiLevelIndexer:
    """Holds a `LabelIndexer` for each level. A key must match a label on every level."""

    def __init__(self, levels: Sequence[ThirdPartyObject]) -> None:
        self.size = len(levels[0])
        self.indexers = list(map(LabelIndexer, levels))

    def find_indices(self, levels: Sequence[ThirdPartyObject]) -> HostArray:
        if len(levels) != len(self.indexers):
            return np.full(len(levels[0]), self.size)
        indices = self.indexers[0].find_indices(read_keys(levels[0]))
        other_levels = zip(self.indexers[1:], levels[1:], self._prefix_indexers, strict=True)
        for indexer, level, prefix_indexer in other_levels:
            combined = self._combine_indices(indices, indexer.find_indices(read_keys(level)))
            indices = prefix_indexer.find_indices(Keys(combined))
        return indices

    def get_first_indices(self) -> HostArray:
        return (self._prefix_indexers or self.indexers)[-1].get_first_indices()

    @functools.cached_property
    def _prefix_indexers(self) -> list[LabelIndexer]:
        """Entry `i` is the indexer of the combined indices of the first `i + 2` levels."""
        prefix_indexers = self.indexers[:1]
        for indexer in self.indexers[1:]:
            previous, current = prefix_indexers[-1].get_first_indices(), indexer.get_first_indices()
            is_missing = (previous == self.size) | (current == self.size)
            prefix_indexers.append(LabelIndexer(self._combine_indices(previous, current)))
            prefix_indexers[-1].labels = prefix_indexers[-1].labels._replace(missing=is_missing)
        return prefix_indexers[1:]

    def _combine_indices(self, previous: HostArray, current: HostArray) -> HostArray:
        combined: HostArray = previous.astype(np.int64) * (self.size + 1) + current
        return combined


def _make_number_lookup(labels: HostArray, indices: HostArray, unknown_index: int) -> Lookup:
    labels = _convert_to_numbers(labels)
    table_lookup = make_table_lookup(labels, indices, unknown_index)
    return table_lookup or make_search_lookup(labels, indices, unknown_index)


def _make_tuple_lookup(labels: HostArray, indices: HostArray, unknown_index: int) -> Lookup:
    level_count = len(labels[0])
    indexer = MultiLevelIndexer(split_tuples(labels, level_count))
    indices = np.append(indices, unknown_index)

    def find_indices(keys: HostArray) -> HostArray:
        has_all_levels = [isinstance(key, tuple) and len(key) == level_count for key in keys.flat]
        is_tuple = np.array(has_all_levels, bool).reshape(keys.shape)
        key_indices = np.full(keys.shape, unknown_index, np.int32)
        key_indices[is_tuple] = indices[
            indexer.find_indices(split_tuples(keys[is_tuple], level_count))
        ]
        return key_indices

    return find_indices


def map_codes_to_indices(
    codes: HostArray, index_per_code: HostArray, unknown_index: int
) -> LazyArray:
    """Returns `index_per_code[codes]` lazily, with `unknown_index` for the code -1."""
    dtype = get_smallest_integer_dtype(unknown_index)
    table = np.full(len(index_per_code) + 1, unknown_index, dtype)  # A missing key's code is -1.
    table[:-1] = index_per_code
    is_identity = bool((index_per_code == np.arange(len(index_per_code))).all())

    def find_indices(codes: HostArray) -> HostArray:
        return codes if is_identity and codes.min(initial=0) >= 0 else table.take(codes)

    return LazyArray(dtype, find_indices, codes)


def replace_indices(condition: HostArray, replacement: int, indices: LazyArray) -> LazyArray:
    def replace_in_tile(is_replaced: HostArray, tile_indices: HostArray) -> HostArray:
        return where(is_replaced, replacement, tile_indices.astype(indices.dtype))

    return LazyArray(indices.dtype, replace_in_tile, condition, indices)


def get_smallest_integer_dtype(limit: int) -> np.dtype[Any]:
    return np.dtype(np.int16 if limit < 2**15 else np.int32)


def _convert_to_numbers(values: Any) -> Any:
    """Converts booleans, and times of one unit, to integers. Other dtypes are unchanged."""
    if values.dtype == bool:
        return values.astype(np.uint8)
    return values.view(np.int64) if values.dtype.kind in "Mm" else values
