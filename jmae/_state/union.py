"""Computes the union of layouts, so that states with different labels can be summed."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jmae._base.arguments import Axes, Shape
from jmae._base.arrays import HostArray
from jmae._base.errors import format_first_labels, prefix_errors
from jmae._labels.joining import join_labels
from jmae._state.layout import UNNAMED_LAYOUT, Axis, Layout
from jmae._state.metadata import StateMetadata, merge_metadata
from jmae._totals.by_label import ResultIndices


class LayoutUnion(NamedTuple):
    """The layout of a sum of states, and the flat indices of each state's result elements in it."""

    layout: Layout
    indices_per_state: list[ResultIndices]


type UnionFunction = Callable[[tuple[Layout, ...]], LayoutUnion]


def plan_sum(
    metadata_per_state: Sequence[StateMetadata],
    shapes: Sequence[Shape],
    compute_union: UnionFunction,
) -> tuple[StateMetadata, list[ResultIndices]]:
    """Returns the metadata of a sum of states, and the flat indices of each state in the sum.

    `compute_union` is `compute_layout_union`, or a memoized version of it.
    """
    layouts = tuple(metadata.layout for metadata in metadata_per_state)
    valid_layouts = tuple(map(Layout.get_if_valid, layouts, shapes))
    layout, indices_per_state = compute_union(valid_layouts)
    was_indexed = valid_layouts != layouts
    has_axes = shapes[0] != ()
    if was_indexed and has_axes:
        layout = _get_layout_of_indexed_states(layouts, valid_layouts)
    return merge_metadata(metadata_per_state, layout), indices_per_state


def _get_layout_of_indexed_states(
    layouts: Sequence[Layout], valid_layouts: Sequence[Layout]
) -> Layout:
    """Returns the common layout of states whose leaves were indexed.

    Indexing may have removed any axis, so such a state can't be aligned with other labels.
    """
    first_layout, *other_layouts = (layout for layout in layouts if layout is not UNNAMED_LAYOUT)
    are_all_invalid = set(valid_layouts) == {UNNAMED_LAYOUT}
    if not are_all_invalid or not all(map(first_layout.is_same_as, other_layouts)):
        raise ValueError(
            "Can't match a state to other labels, as its shape no longer fits its named axes, "
            f"{_describe_axes(first_layout)}. Use jmae.select instead of indexing its leaves."
        )
    return first_layout


def compute_layout_union(layouts: tuple[Layout, ...]) -> LayoutUnion:
    """Joins the labels of `layouts` on each axis, in the axis order of the first named layout."""
    named_layouts = [layout for layout in dict.fromkeys(layouts) if layout is not UNNAMED_LAYOUT]
    reference = named_layouts[0] if named_layouts else UNNAMED_LAYOUT
    if len(named_layouts) < 2:
        return LayoutUnion(reference, [None] * len(layouts))

    axis_orders = {layout: _match_axes(layout, reference) for layout in named_layouts}
    axes: list[Axis] = []
    indices_per_axis: dict[Layout, list[HostArray]] = {layout: [] for layout in named_layouts}
    for axis, (name, _) in enumerate(reference.axes):
        label_lists = [layout.axes[axis_orders[layout][axis]].labels for layout in named_layouts]
        with prefix_errors(argument=f"the axis {name!r}"):
            joined = join_labels(label_lists)
        axes.append(Axis(name, joined.labels))
        for layout, indices in zip(named_layouts, joined.indices_per_list, strict=True):
            indices_per_axis[layout].append(indices)

    # An unnamed state is matched by position, which requires the other states to have one order.
    if UNNAMED_LAYOUT in layouts and not all(
        itertools.starmap(Layout.is_same_as, itertools.pairwise(named_layouts))
    ):
        raise ValueError(
            "Can't align a state that has no names, as the other states' labels differ on the axes "
            f"{_describe_axes(reference)}. Merge it first with the state whose labels it shares."
        )
    group_rank = len(reference.groups)
    union = Layout(tuple(axes[:group_rank]), tuple(axes[group_rank:]))
    flat_indices = {
        layout: _ravel_indices(indices_per_axis[layout], axis_orders[layout], union.shape)
        for layout in named_layouts
        if layout is not union
    }
    return LayoutUnion(union, [flat_indices.get(layout) for layout in layouts])


def _ravel_indices(indices_per_axis: list[HostArray], axis_order: Axes, shape: Shape) -> HostArray:
    """Returns the flat index, in a sum of `shape`, of each result element of one state.

    `indices_per_axis[i]` indexes axis `i` of the sum, which is axis `axis_order[i]` of the state.
    """
    flat_indices = indices_per_axis[0]
    for indices, size in zip(indices_per_axis[1:], shape[1:], strict=True):
        flat_indices = flat_indices[..., None] * size + indices
    if len(axis_order) == 1:
        return flat_indices
    return np.moveaxis(flat_indices, range(len(axis_order)), axis_order).ravel()


def _match_axes(layout: Layout, reference: Layout) -> Axes:
    """Returns, for each axis of `reference`, the index of the corresponding axis of `layout`."""
    axis_keys, reference_keys = _get_axis_keys(layout), _get_axis_keys(reference)
    if set(axis_keys) != set(reference_keys):
        raise ValueError(
            f"Can't merge states with different axes: {_describe_axes(reference)} and "
            f"{_describe_axes(layout)}. Sum over the axes that differ with "
            "jmae.merge(state, axis=)."
        )
    return tuple(map(axis_keys.index, reference_keys))


def _get_axis_keys(layout: Layout) -> list[object]:
    """Identifies a named axis by its name, and an unnamed axis by its index and size."""
    return [
        (index, len(axis.labels)) if axis.name is None else (axis.name,)
        for index, axis in enumerate(layout.axes)
    ]


def _describe_axes(layout: Layout) -> str:
    return format_first_labels(
        len(labels) if name is None else name for name, labels in layout.axes
    )
