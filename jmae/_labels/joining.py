"""Joins the labels that several states have on one axis, and drops levels of tuple labels."""

import datetime
import itertools
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jmae._base.arrays import HostArray
from jmae._base.errors import format_first_labels
from jmae._labels.categories import Categories, attach_categories, get_categories
from jmae._labels.indexer import LabelIndexer, MultiLevelIndexer
from jmae._labels.levels import split_levels
from jmae._labels.values import (
    NARROW_FLOATS,
    Labels,
    convert_labels_to_python,
    pick_one_per_type,
    widen_float,
)

_TYPES_BY_DESCRIPTION: dict[str, tuple[type, ...]] = {
    "durations": (datetime.timedelta, np.timedelta64),
    "numbers": (int, float, np.floating),
    "text": (str,),
    "times": (datetime.date, np.datetime64),
}


class JoinedLabels(NamedTuple):
    labels: Labels
    indices_per_list: list[HostArray]  # The index in `labels` of each label of each input list.


def join_labels(label_lists: Sequence[Labels]) -> JoinedLabels:
    """Returns the union of `label_lists`, and the indices of each list's labels in it.

    If the first list has every label, its order is preserved. Otherwise the union is sorted if
    every list is, and in order of first appearance if not. A categorical is sorted by its
    categories.
    """
    _check_label_types(label_lists)
    all_labels = list(itertools.chain.from_iterable(label_lists))
    list_boundaries = list(itertools.accumulate(map(len, label_lists)))[:-1]
    indexer = MultiLevelIndexer(list(map(_unify_float_widths, split_levels(all_labels))))
    first_indices, distinct_indices = _find_first_occurrences(indexer, all_labels)
    labels = label_lists[0]
    if len(distinct_indices) != len(labels):
        categories = _choose_categories(indexer.indexers, label_lists)
        sort_keys = _make_sort_keys(indexer.indexers, categories)
        if _is_each_list_ascending(sort_keys, list_boundaries):
            distinct_indices = _sort_indices(distinct_indices, sort_keys)
        labels = attach_categories(
            [all_labels[index] for index in distinct_indices.tolist()], categories
        )
    new_indices = _compute_new_indices(first_indices, distinct_indices)
    return JoinedLabels(labels, np.split(new_indices, list_boundaries))


def drop_levels(labels: Labels, dropped_levels: Container[int]) -> tuple[Labels, HostArray]:
    """Returns the distinct labels of the remaining levels, and each label's index among them.

    The result is sorted if `labels` are, and in order of first appearance if not.
    """
    levels = split_levels(labels)
    categories = get_categories(labels) or (None,) * len(levels)
    is_sorted = _is_each_list_ascending(
        _make_sort_keys(list(map(LabelIndexer, levels)), categories), []
    )
    levels = [
        level for level_index, level in enumerate(levels) if level_index not in dropped_levels
    ]
    categories = tuple(
        level_categories
        for level_index, level_categories in enumerate(categories)
        if level_index not in dropped_levels
    )
    indexer = MultiLevelIndexer(levels)
    first_indices, distinct_indices = _find_first_occurrences(indexer, labels)
    if is_sorted:
        distinct_indices = _sort_indices(
            distinct_indices, _make_sort_keys(indexer.indexers, categories)
        )
    remaining_levels = [[level[index] for index in distinct_indices.tolist()] for level in levels]
    remaining = (
        convert_labels_to_python(remaining_levels[0])
        if len(remaining_levels) == 1
        else list(zip(*remaining_levels, strict=True))
    )
    new_indices = _compute_new_indices(first_indices, distinct_indices)
    return attach_categories(remaining, categories), new_indices


def _find_first_occurrences(
    indexer: MultiLevelIndexer, labels: Sequence[Hashable]
) -> tuple[HostArray, HostArray]:
    """Returns the index of each label's first occurrence, and those indices deduplicated."""
    first_indices = indexer.get_first_indices()
    if len(missing_indices := np.flatnonzero(first_indices == indexer.size)):
        incomplete_labels = (labels[index] for index in missing_indices.tolist())
        raise ValueError(
            f"the labels {format_first_labels(incomplete_labels)} have a missing level. Select the "
            "other labels by position, with jmae.select."
        )
    return first_indices, np.flatnonzero(first_indices == np.arange(indexer.size))


def _compute_new_indices(first_indices: HostArray, distinct_indices: HostArray) -> HostArray:
    new_indices = np.empty(len(first_indices), np.intp)
    new_indices[distinct_indices] = np.arange(len(distinct_indices))
    return new_indices[first_indices]


def _choose_categories(levels: Sequence[LabelIndexer], label_lists: Sequence[Labels]) -> Categories:
    """Returns, for each level, the first list of categories that contains all of its labels."""
    candidates = list(dict.fromkeys(filter(None, map(get_categories, label_lists))))

    def choose_for_level(level_index: int, level: LabelIndexer) -> tuple[Hashable, ...] | None:
        orders = (option[level_index] for option in candidates if len(option) == len(levels))
        for order in orders:
            if order and (LabelIndexer(order).find_indices(level.labels) < len(order)).all():
                return order
        return None

    return tuple(itertools.starmap(choose_for_level, enumerate(levels)))


def _make_sort_keys(levels: Sequence[LabelIndexer], categories: Categories) -> HostArray:
    columns = [
        LabelIndexer(order).find_indices(level.labels) if order else level.labels.values
        for level, order in zip(levels, categories, strict=True)
    ]
    if len(columns) == 1:
        return columns[0]
    return np.fromiter(zip(*(x.tolist() for x in columns), strict=True), object, len(columns[0]))


def _is_each_list_ascending(sort_keys: HostArray, list_boundaries: list[int]) -> bool:
    try:
        is_ascending = sort_keys[:-1] < sort_keys[1:]
    except TypeError:  # The labels are not orderable.
        return False
    is_ascending[np.array(list_boundaries, np.intp) - 1] = True  # The next list starts here.
    return bool(is_ascending.all())


def _sort_indices(indices: HostArray, sort_keys: HostArray) -> HostArray:
    try:
        return indices[np.argsort(sort_keys[indices])]
    except TypeError:  # The labels are not orderable.
        return indices


def _check_label_types(label_lists: Sequence[Sequence[Hashable]]) -> None:
    """Raises TypeError if two lists have no label type in common.

    Otherwise the string "2024-01-06" and that date would be two rows that print identically.
    """
    examples = {
        frozenset(map(_describe_label_type, pick_one_per_type(labels))): labels[0]
        for labels in label_lists
    }
    for a, b in itertools.combinations(examples, 2):
        if a.isdisjoint(b):
            raise TypeError(
                f"the labels are {min(a)} in one state and {min(b)} in another, as in "
                f"{format_first_labels([examples[a], examples[b]])}. Convert the keys to "
                "one type."
            )


def _describe_label_type(label: object) -> str:
    if isinstance(label, tuple):
        return f"({', '.join(map(_describe_label_type, label))})"
    descriptions = (
        name for name, classes in _TYPES_BY_DESCRIPTION.items() if isinstance(label, classes)
    )
    return next(descriptions, "other objects")


@np.errstate(over="ignore")
def _unify_float_widths(labels: list[Any]) -> list[Any]:
    """Replaces each narrow float in `labels` with the wider float that rounds to it.

    Rounding every label instead could merge two wide labels that are unrelated to any narrow one.
    """
    types = set(map(type, labels))
    if len(types) == 1:
        return labels
    for narrow_type in filter(types.__contains__, NARROW_FLOATS):
        replacements = {label: widen_float(label) for label in labels if type(label) is narrow_type}
        wide_by_rounded: dict[Any, float] = {}
        for wide in (label for label in labels if isinstance(label, float)):
            rounded = narrow_type(wide)
            if rounded in replacements and wide_by_rounded.setdefault(rounded, wide) != wide:
                raise ValueError(
                    f"the labels {format_first_labels([wide_by_rounded[rounded], wide])} can't "
                    f"be told apart in the {narrow_type.__name__} that another state's labels "
                    "have. Build every state from float64 labels."
                )
        replacements |= wide_by_rounded
        labels = [replacements[label] if type(label) is narrow_type else label for label in labels]
    return labels
