"""The order of a categorical's labels, which a state stores so that a merge can sort by it."""

from collections.abc import Hashable, Sequence
from typing import Self

import numpy as np

from jmae._base.third_party_types import ThirdPartyObject, is_library_instance
from jmae._labels.distinct import argsort_labels
from jmae._labels.keys import read_keys
from jmae._labels.values import Labels, convert_labels_to_python

# For each level, all of its categories in order, or None if its labels sort by value.
type Categories = tuple[tuple[Hashable, ...] | None, ...]


class CategoricalLabels(tuple[Hashable, ...]):
    """Labels that sort by `categories`, not by value. The checkpoint key omits `categories`."""

    categories: Categories

    def __new__(cls, labels: Sequence[Hashable], categories: Categories = ()) -> Self:
        instance = super().__new__(cls, labels)
        instance.categories = categories
        return instance


def get_categories(labels: Labels) -> Categories:
    return labels.categories if isinstance(labels, CategoricalLabels) else ()


def attach_categories(labels: Sequence[Hashable], categories: Categories) -> Labels:
    """Returns `labels` as a tuple that stores `categories`, if they are needed for sorting.

    A flat axis that has every category stays a plain tuple, so its state has the same class as a
    Metric's.
    """
    if not any(categories) or (len(categories) == 1 and len(categories[0] or ()) == len(labels)):
        return tuple(labels)
    return CategoricalLabels(labels, categories)


def find_categories(column: ThirdPartyObject) -> Categories:
    """Returns the categories of each level of `column`, or None for a level sorted by value."""
    levels = column.levels if is_library_instance(column, "pandas", "MultiIndex") else [column]
    return tuple(map(_find_level_categories, levels))


def _find_level_categories(column: ThirdPartyObject) -> tuple[Hashable, ...] | None:
    is_arrow = is_library_instance(column, "pyarrow", "Array", "ChunkedArray")
    dtype: ThirdPartyObject = column.type if is_arrow else getattr(column, "dtype", None)
    if is_library_instance(dtype, "pandas", "CategoricalDtype"):  # pandas caches this test.
        is_ascending = dtype.categories.is_monotonic_increasing
        return None if is_ascending else tuple(convert_labels_to_python(dtype.categories))
    is_ordered_arrow = getattr(getattr(dtype, "pyarrow_dtype", dtype), "ordered", False)
    if not (is_ordered_arrow or is_library_instance(dtype, "polars", "Enum")):
        return None
    keys = read_keys(column)
    categories = convert_labels_to_python(keys.values)
    is_ascending = np.array_equal(argsort_labels(categories), np.arange(len(categories)))
    return (
        tuple(categories) if keys.is_categorical and not (is_ascending or keys.has_zone) else None
    )
