"""Splits labels that are all tuples of one length into levels, as in a MultiIndex."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

from jmae._base.third_party_types import ThirdPartyObject


def count_levels(labels: ThirdPartyObject) -> int:
    """Returns the tuple length if `labels` are all tuples of one length, or else 0."""
    if type(next(iter(labels), None)) is not tuple or set(map(type, labels)) != {tuple}:
        return 0
    lengths = set(map(len, labels))
    return lengths.pop() if len(lengths) == 1 else 0


def split_levels(labels: ThirdPartyObject) -> list[ThirdPartyObject]:
    """Returns one list for each level of `labels`, or `[labels]` if they have no levels."""
    return split_tuples(labels, count_levels(labels)) or [labels]


def split_tuples(tuples: ThirdPartyObject, level_count: int) -> list[list[Any]]:
    return [list(map(operator.itemgetter(level), tuples)) for level in range(level_count)]


def are_names_permuted(a: Sequence[Hashable], b: Sequence[Hashable]) -> bool:
    """Returns whether the level names that `a` and `b` share are in different positions."""
    shared_names = [name for name in dict.fromkeys(a) if name is not None and name in b]
    if len(a) == len(b):
        return any((name, name) not in zip(a, b, strict=True) for name in shared_names)
    # A grouped pandas operation may prepend a duplicate name, so use the last occurrence.
    return sorted(shared_names, key=a[::-1].index) != sorted(shared_names, key=b[::-1].index)
