"""Matches two lists of labels, or describes their differences.

An axis may have several levels of labels, as a pandas MultiIndex does. Two labels then match if
they are equal on every level.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jmae._base.arrays import HostArray
from jmae._base.errors import format_first_labels
from jmae._base.third_party_types import ThirdPartyObject, is_library_instance
from jmae._labels.compare import find_differences
from jmae._labels.indexer import MultiLevelIndexer
from jmae._labels.keys import read_keys
from jmae._labels.levels import split_levels
from jmae._labels.values import convert_labels_to_python, format_label

type Levels = Sequence[ThirdPartyObject]

_COMPARISON_TILE_SIZE = 2**15  # Tiles let a comparison stop early, at the first difference.


class Match(NamedTuple):
    order: HostArray | None  # Each expected label's index, if the labels match one to one.
    has_overlap: bool  # Whether the lists have any label in common.


def get_levels(labels: ThirdPartyObject) -> Levels:
    if is_library_instance(labels, "pandas", "MultiIndex"):
        return [labels.get_level_values(level) for level in range(labels.nlevels)]
    is_object_index = is_library_instance(labels, "pandas", "Index") and labels.dtype == object
    return split_levels(labels) if is_object_index or isinstance(labels, list | tuple) else [labels]


def find_first_differences(a: ThirdPartyObject, b: ThirdPartyObject) -> list[int]:
    """Returns up to six of the first indices at which the equal-length `a` and `b` differ."""
    if _are_identical(a, b):
        return []
    for start in range(0, len(a), _COMPARISON_TILE_SIZE):
        tile = slice(start, start + _COMPARISON_TILE_SIZE)
        a_levels, b_levels = get_levels(a[tile]), get_levels(b[tile])
        if len(a_levels) != len(b_levels):
            return list(range(min(len(a), 6)))
        is_different = np.zeros(len(a_levels[0]), bool)
        for a_level, b_level in zip(a_levels, b_levels, strict=True):
            if not _are_identical(a_level, b_level):
                is_different |= find_differences(read_keys(a_level), read_keys(b_level))
        if is_different.any():
            return (start + np.flatnonzero(is_different)[:6]).tolist()
    return []


def are_labels_equal(a: ThirdPartyObject, b: ThirdPartyObject) -> bool:
    """Returns whether `a` and `b` hold the same labels in the same order."""
    return len(a) == len(b) and not find_first_differences(a, b)


def are_reordered(a: Levels, b: Levels) -> bool:
    """Returns whether `a` and `b` hold the same multiset of labels in different orders."""
    if not are_misaligned(a, b):
        return False
    return np.array_equal(np.sort(_find_indices(a, a)), np.sort(_find_indices(b, a)))


def are_misaligned(a: Levels, b: Levels) -> bool:
    """Returns whether `a` and `b` have equal lengths, overlap, and are reordered or shifted."""
    if len(a[0]) != len(b[0]) or not share_labels(a, b):
        return False
    return not np.array_equal(_find_indices(a, a), _find_indices(b, a))


def share_labels(a: Levels, b: Levels) -> bool:
    """Returns whether any label of `b` is in `a`."""
    try:
        return bool((_find_indices(b, a) < len(a[0])).any())
    except ValueError:  # Incomparable labels, such as zoned and naive times, are unequal.
        return False


def match_label_lists(labels: Levels, expected: Levels) -> Match:
    return make_match(_find_indices(labels, expected), len(expected[0]))


def make_match(indices: HostArray, size: int) -> Match:
    """Creates a `Match` from the `indices` of the labels among `size` expected labels."""
    is_permutation = np.array_equal(np.sort(indices), np.arange(size))
    return Match(np.argsort(indices) if is_permutation else None, bool((indices < size).any()))


def match_names(names: ThirdPartyObject, expected: ThirdPartyObject) -> Match:
    """Matches the column `names` to `expected`.

    If they share no complete label, the levels that hold a single value are dropped.
    """
    levels, expected_levels = get_levels(names), get_levels(expected)
    full_match = _match_values_or_text(levels, expected_levels)
    if full_match.has_overlap or len(levels) == len(expected_levels) == 1:
        return full_match
    if len(levels) != len(expected_levels):  # Arrow writes a tuple as one string.
        full_match = match_label_lists(
            [_convert_to_strings(names)], [_convert_to_strings(expected)]
        )
        if full_match.has_overlap:
            return full_match
    levels, expected_levels = _drop_constant_levels(levels), _drop_constant_levels(expected_levels)
    if not levels or not expected_levels:
        return full_match
    if len(levels) == len(expected_levels) and all(map(are_labels_equal, levels, expected_levels)):
        return Match(np.arange(len(names)), has_overlap=True)
    if (partial_match := _match_values_or_text(levels, expected_levels)).has_overlap:
        return partial_match
    # Pairing by position must not pair different labels of a level that both sides have.
    pairs = (
        zip(levels, expected_levels, strict=True)
        if len(levels) == len(expected_levels)
        else itertools.product(levels, expected_levels)
    )
    overlapping_pairs = [(a, b) for a, b in pairs if share_labels([a], [b])]
    has_conflict = bool(overlapping_pairs) and not any(
        itertools.starmap(are_labels_equal, overlapping_pairs)
    )
    return Match(None, has_conflict and not (is_default_index(names) or is_default_index(expected)))


def _match_values_or_text(names: Levels, expected: Levels) -> Match:
    """Matches by value, or else as strings, since a CSV file or conversion may stringify names."""
    by_value = match_label_lists(names, expected)
    if by_value.has_overlap:
        return by_value
    by_text = match_label_lists(
        list(map(_convert_to_strings, names)), list(map(_convert_to_strings, expected))
    )
    if by_text.order is None and (is_default_index(names[0]) or is_default_index(expected[0])):
        return by_value  # Default column numbers overlap with "1", "2", ... by chance.
    return by_text


def _drop_constant_levels(levels: Levels) -> Levels:
    if len(levels) == 1:
        return levels
    return [level for level in levels if not are_labels_equal(level[1:], level[:-1])]


def _convert_to_strings(names: ThirdPartyObject) -> list[str]:
    return [
        str(name) if isinstance(name, tuple) else format_label(name)
        for name in convert_labels_to_python(names)
    ]


def is_default_index(index: ThirdPartyObject) -> bool:
    """Returns whether `index` is the RangeIndex that pandas gives an unlabelled axis."""
    is_range_index = is_library_instance(index, "pandas", "RangeIndex")
    return is_range_index and (index.start, index.step) == (0, 1)


def find_duplicates(first_indices: HostArray) -> HostArray:
    """Returns the indices of the labels that are missing or that duplicate an earlier label."""
    return np.flatnonzero(first_indices != np.arange(len(first_indices)))


def format_labels_at(labels: Levels, indices: Sequence[int] | HostArray) -> str:
    """Formats the first few of the `labels` at `indices`, for an error message."""
    selected_levels = [
        convert_labels_to_python([level[int(index)] for index in indices[:6]]) for level in labels
    ]
    return format_first_labels(
        selected_levels[0] if len(selected_levels) == 1 else zip(*selected_levels, strict=True)
    )


def make_mismatch_error(axis: str, labels_by_argument: dict[str, Levels]) -> ValueError:
    """Creates the error for two lists of labels that don't match one to one."""
    return ValueError(
        f"The labels of {axis} don't match: {describe_mismatch(labels_by_argument)}. Select "
        "the same labels, once each, or pass unlabelled arrays to pair by position."
    )


def describe_mismatch(labels_by_argument: dict[str, Levels]) -> str:
    differences = []
    swapped = reversed(labels_by_argument.values())
    for (name, labels), other_labels in zip(labels_by_argument.items(), swapped, strict=True):
        is_extra = _find_indices(labels, other_labels) == len(other_labels[0])
        if len(extra_indices := np.flatnonzero(is_extra)):
            differences.append(f"only {name} has {format_labels_at(labels, extra_indices)}")
        if len(duplicate_indices := find_duplicates(_find_indices(labels, labels))):
            differences.append(f"{name} repeats {format_labels_at(labels, duplicate_indices)}")
    return ", and ".join(differences)


def _are_identical(a: ThirdPartyObject, b: ThirdPartyObject) -> bool:
    """Tests equality quickly, for most calls. False is inconclusive.

    Within one dtype, pandas' equality is the same as jmae's.
    """
    if a is b:
        return True
    if is_library_instance(a, "pandas", "Index") and is_library_instance(b, "pandas", "Index"):
        have_same_dtype = a.nlevels == b.nlevels == 1 and a.dtype == b.dtype
        return bool(have_same_dtype and a.equals(b))
    are_lists = type(a) is list and type(b) is list
    return bool(are_lists and all(type(label) is str for label in a) and a == b)


def _find_indices(labels: Levels, expected: Levels) -> HostArray:
    """Returns each label's first index in `expected`, or the number of expected labels."""
    return MultiLevelIndexer(expected).find_indices(labels)
