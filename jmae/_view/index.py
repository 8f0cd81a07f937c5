"""Builds the pandas indexes of a table's rows and columns."""

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jmae._base.arrays import HostArray
from jmae._labels.levels import count_levels
from jmae._labels.values import Labels, widen_float

type Grid = Sequence[Labels]  # The labels of each axis. Its rows are their Cartesian product.

_STRING_DTYPE = pd.Index([""]).dtype


def make_index(grids: Sequence[Grid], names: Sequence[Hashable]) -> pd.Index:
    """Returns an index of the concatenated rows of `grids`, which have one axis per name."""
    if len(names) == 1:
        labels = list(itertools.chain(*(grid[0] for grid in grids)))
        if not count_levels(labels):
            return _make_flat_index(labels, names[0])
    levels, codes, level_names = [], [], []
    for axis, name in enumerate(names):
        labels, label_indices = _concatenate_axis_labels(grids, axis)
        for level_name, level_labels in _iterate_levels(name, labels):
            level, level_codes = _factorize_level(level_labels)
            levels.append(level)
            codes.append(level_codes[label_indices])
            level_names.append(level_name)
    return pd.MultiIndex(levels, codes, names=level_names, verify_integrity=False)


def make_columns(names: Sequence[str]) -> pd.Index:
    # Return a view of the cached index, because a caller may set its name.
    return _get_cached_columns(tuple(names)).view()


@functools.cache  # There are few combinations of statistics, so the cache stays small.
def _get_cached_columns(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def _iterate_levels(
    name: Hashable, labels: Sequence[Any]
) -> Iterator[tuple[Hashable, Sequence[Hashable]]]:
    """Yields the name and labels of each level. Tuple labels have one level per element.

    Such a level is named by the matching element of `name`, or else by `name` and its number.
    """
    if not (level_count := count_levels(labels)):
        yield name, labels
    has_level_names = isinstance(name, tuple) and len(name) == level_count
    for level in range(level_count):
        numbered_name = None if name is None else f"{name}_{level}"
        level_name = name[level] if has_level_names else numbered_name  # type: ignore[index]
        yield level_name, list(map(operator.itemgetter(level), labels))


def _concatenate_axis_labels(grids: Sequence[Grid], axis: int) -> tuple[list[Hashable], HostArray]:
    """Returns the labels of all `grids` on `axis`, and each row's index into those labels."""
    labels_by_id = {id(grid[axis]): grid[axis] for grid in grids}  # Models may share one list.
    offsets = itertools.accumulate(map(len, labels_by_id.values()), initial=0)
    offset_by_id = dict(zip(labels_by_id, offsets, strict=False))
    indices_per_grid = []
    for grid in grids:
        shape = list(map(len, grid))
        indices = offset_by_id[id(grid[axis])] + np.arange(shape[axis])
        outer_size, inner_size = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        indices_per_grid.append(np.tile(indices.repeat(inner_size), outer_size))
    return list(itertools.chain(*labels_by_id.values())), np.concatenate(indices_per_grid)


def _factorize_level(labels: Sequence[Hashable]) -> tuple[pd.Index, HostArray]:
    """Returns the distinct `labels`, sorted if possible as in pandas, and each label's code."""
    codes, uniques = pd.factorize(np.fromiter(labels, object, len(labels)), use_na_sentinel=False)
    level = _make_flat_index(uniques.tolist())
    if level.is_monotonic_increasing:
        return level, codes
    categorical = pd.Categorical(level)
    return categorical.categories, categorical.codes[codes]


def _make_flat_index(labels: list[Hashable], name: Hashable = None) -> pd.Index:
    label_types = set(map(type, labels))
    if label_types == {str}:  # pandas is slow to infer this dtype.
        return pd.Index(labels, _STRING_DTYPE, name=name)
    if np.float16 in label_types:  # pandas has no float16 index.
        labels = [widen_float(label) if type(label) is np.float16 else label for label in labels]
    return pd.Index(labels, name=name, tupleize_cols=False)
