"""The names and labels of a state's axes.

A layout describes the trailing axes of a state. Leading axes, such as that of a stack of states,
are unnamed.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, Self

from jmae._base.arguments import Axes, Shape, get_result_shape
from jmae._labels.categories import Categories, attach_categories, get_categories
from jmae._labels.digest import canonicalize_axis, canonicalize_label, compute_digest
from jmae._labels.indexer import LabelIndexer
from jmae._labels.levels import count_levels, split_levels
from jmae._labels.matching import are_labels_equal
from jmae._labels.values import NARROW_FLOATS, Labels

type AxisTuples = tuple[tuple[Hashable, Labels] | tuple[Hashable, Labels, Categories], ...]

_LOCK = threading.Lock()  # Stops two threads from interning two layouts for the same key.


class Axis(NamedTuple):
    """The name and labels of one axis. Pickles depend on this class's name and field order."""

    name: Hashable | None
    labels: Labels

    @property
    def level_names(self) -> tuple[Hashable, ...]:
        """`name` if it is a tuple with one entry for each level of `labels`, or else ()."""
        is_named = isinstance(self.name, tuple) and len(self.name) == count_levels(self.labels)
        return self.name if is_named else ()  # type: ignore[return-value]


class _LayoutKey(NamedTuple):
    """The key under which a layout is interned."""

    axes: tuple[Axis, ...]
    group_rank: int
    label_types: Hashable
    label_attributes: Hashable

    def __hash__(self) -> int:
        # Hashing a tuple reads every element on each call, so long ones are subsampled.
        return hash(tuple(labels[:: 1 + len(labels) // 256] for _, labels in self.axes))


class Layout:
    """The axes of a result: the group axes, then the output axes.

    Layouts are interned, so comparing or hashing one doesn't read its labels.
    """

    groups: tuple[Axis, ...]
    outputs: tuple[Axis, ...]
    axes: tuple[Axis, ...]
    shape: Shape
    has_named_groups: bool
    has_named_outputs: bool
    label_types: tuple[frozenset[type], ...]  # The types of each axis's labels. Empty for a range.
    _interned: ClassVar[weakref.WeakValueDictionary[Hashable, Any]] = weakref.WeakValueDictionary()

    def __new__(cls, groups: AxisTuples, outputs: AxisTuples) -> Self:
        layout = super().__new__(cls)
        layout.groups = tuple(itertools.starmap(_make_axis, groups))
        layout.outputs = tuple(itertools.starmap(_make_axis, outputs))
        layout.axes = layout.groups + layout.outputs
        layout.shape = get_result_shape(tuple([len(axis.labels) for axis in layout.axes]))
        layout.has_named_groups = any(axis.name is not None for axis in layout.groups)
        layout.has_named_outputs = any(axis.name is not None for axis in layout.outputs)
        # 1, 1.0 and True compare equal, as does one instant in different time zones. They print
        # differently, so the key includes the labels' types and attributes.
        label_types = tuple(map(_get_label_types, layout.axes))
        label_attributes = tuple(map(_get_label_attributes, layout.axes, label_types))
        layout.label_types = label_types
        key = _LayoutKey(layout.axes, len(layout.groups), label_types, label_attributes)
        with _LOCK:
            interned_layout: Self = cls._interned.setdefault(key, layout)
        return interned_layout

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, self.to_tuples()

    def to_tuples(self) -> tuple[AxisTuples, AxisTuples]:
        """Returns the constructor's arguments as plain tuples, which contain no jmae class."""
        return (
            tuple(map(_convert_axis_to_tuple, self.groups)),
            tuple(map(_convert_axis_to_tuple, self.outputs)),
        )

    def is_same_as(self, other: "Layout") -> bool:
        """Returns whether `other` has equal names and labels in equal order, however they print."""
        if [axis.name for axis in self.axes] != [axis.name for axis in other.axes]:
            return False
        return all(
            are_labels_equal(axis.labels, other_axis.labels)
            for axis, other_axis in zip(self.axes, other.axes, strict=True)
        )

    @functools.cached_property
    def indexers(self) -> list[LabelIndexer]:
        """One indexer for each axis. Their lookup tables are cached for this layout's lifetime."""
        return [LabelIndexer(axis.labels) for axis in self.axes]

    @functools.cached_property
    def digest(self) -> str:
        """Eight hex digits that depend only on the axis names and the labels' values and order."""
        axes = [[canonicalize_label(name), canonicalize_axis(labels)] for name, labels in self.axes]
        return compute_digest(axes)[:4].hex()

    def fits_shape(self, shape: Shape) -> bool:
        """Returns whether `shape` ends with `self.shape`."""
        return len(shape) >= len(self.shape) and shape[len(shape) - len(self.shape) :] == self.shape

    def get_if_valid(self, shape: Shape) -> "Layout":
        """Returns `self`, or `UNNAMED_LAYOUT` if `shape` doesn't match it, as after indexing."""
        return self if self.fits_shape(shape) else UNNAMED_LAYOUT

    def get_axes(self, shape: Shape) -> tuple[Axis, ...]:
        """Returns all the axes of a state of `shape`. Leading ones get their indices as labels."""
        leading_shape = shape[: len(shape) - len(self.shape)]
        return (*(Axis(None, range(size)) for size in leading_shape), *self.axes)

    def replace_axis(self, index: int, new_axis: Axis) -> "Layout":
        other_axes = self.axes[:index] + self.axes[index + 1 :]
        if any(axis.name == new_axis.name for axis in other_axes):
            raise ValueError(
                f"The remaining level {new_axis.name!r} has the name of another axis. Sum over "
                "that axis first, with jmae.merge(state, axis=)."
            )
        axes = (*other_axes[:index], new_axis, *other_axes[index:])
        return Layout(axes[: len(self.groups)], axes[len(self.groups) :])

    def drop_axes(self, axes: Axes, rank: int) -> "Layout":
        """Returns the layout that remains when `axes` of a state of `rank` are removed."""
        leading_rank = rank - len(self.axes)
        retained = [
            (index, axis)
            for index, axis in enumerate(self.axes)
            if leading_rank + index not in axes
        ]
        if len(retained) == len(self.axes):
            return self
        groups = tuple(axis for index, axis in retained if index < len(self.groups))
        outputs = tuple(axis for index, axis in retained if index >= len(self.groups))
        return Layout(groups, outputs)


def _make_axis(name: Hashable, labels: Labels, categories: Categories = ()) -> Axis:
    return Axis(name, attach_categories(labels, categories) if categories else labels)


def _convert_axis_to_tuple(axis: Axis) -> tuple[Any, ...]:
    categories = get_categories(axis.labels)
    return (axis.name, tuple(axis.labels), categories) if categories else tuple(axis)


def _get_label_attributes(axis: Axis, label_types: frozenset[type]) -> Hashable:
    """Returns what `==` on labels ignores: time zones, each level's precision, and categories."""
    if label_types != {tuple}:
        return _get_time_zones(axis, label_types), get_categories(axis.labels)
    # Each level of a MultiIndex has one dtype, so a subsample is enough.
    sampled_labels = axis.labels[:: 1 + len(axis.labels) // 32]
    levels = [Axis(None, level) for level in split_levels(sampled_labels)]
    level_types = tuple(map(_get_label_types, levels))
    precisions = tuple(types.intersection(NARROW_FLOATS) for types in level_types)
    return precisions, tuple(map(_get_time_zones, levels, level_types)), get_categories(axis.labels)


def _get_label_types(axis: Axis) -> frozenset[type]:
    return frozenset(() if isinstance(axis.labels, range) else map(type, axis.labels))


def _get_time_zones(axis: Axis, label_types: frozenset[type]) -> frozenset[str]:
    if not any(hasattr(label_type, "tzinfo") for label_type in label_types):
        return frozenset()
    time_zones = [getattr(label, "tzinfo", None) for label in axis.labels]
    return frozenset(str(time_zone) for time_zone, _ in itertools.groupby(time_zones))


UNNAMED_LAYOUT = Layout((), ())
