"""Reduces over, or separates, the levels of an axis whose labels are tuples."""

import math
from collections.abc import Collection

import numpy as np

from jmae._base.arrays import HostArray
from jmae._base.errors import prefix_errors
from jmae._labels.joining import drop_levels
from jmae._state.layout import Axis, Layout
from jmae._state.state import State, get_leaves, get_metadata, get_state_class, get_valid_layout
from jmae._totals.by_label import reduce_by_label


def drop_axis_levels(axis: Axis, dropped_levels: Collection[int]) -> tuple[Axis, HostArray]:
    """Returns the axis of the remaining levels, and the index on it of each label of `axis`."""
    names = tuple(
        name for level, name in enumerate(axis.level_names) if level not in dropped_levels
    )
    with prefix_errors(argument=f"the axis {axis.name!r}"):
        labels, indices = drop_levels(axis.labels, dropped_levels)
    return Axis(names[0] if len(names) == 1 else names, labels), indices


def reduce_levels(state: State, axis: int, levels: Collection[int]) -> State:
    """Sums `state` over `levels` of `axis`. At least one level of `axis` must remain."""
    layout = get_valid_layout(state)
    layout_axis = axis - (state.sum.ndim - len(layout.axes))
    remaining_axis, indices = drop_axis_levels(layout.axes[layout_axis], levels)
    reduced_layout = layout.replace_axis(layout_axis, remaining_axis)
    flat_indices = _make_flat_indices(reduced_layout).take(indices, layout_axis).ravel()
    leaves = reduce_by_label(get_leaves(state), flat_indices, reduced_layout.shape)
    return get_state_class(get_metadata(state)._replace(layout=reduced_layout))._make(leaves)


def separate_level(state: State, axis: int, level: int) -> State:
    """Makes `level` of `axis` the first named axis. Combinations that don't occur are empty."""
    layout = get_valid_layout(state)
    stack_rank = state.sum.ndim - len(layout.axes)
    layout_axis = axis - stack_rank
    source_axis = layout.axes[layout_axis]
    other_levels = set(range(len(source_axis.level_names))) - {level}
    remaining_axis, indices = drop_axis_levels(source_axis, [level])
    level_axis, level_indices = drop_axis_levels(source_axis, other_levels)
    remaining_layout = layout.replace_axis(layout_axis, remaining_axis)
    separated_layout = Layout((level_axis, *remaining_layout.groups), remaining_layout.outputs)

    trailing_rank = len(remaining_layout.axes) - layout_axis - 1
    offsets = level_indices.reshape(-1, *[1] * trailing_rank) * math.prod(remaining_layout.shape)
    flat_indices = _make_flat_indices(remaining_layout).take(indices, layout_axis) + offsets
    total, count, residue = (leaf[(slice(None),) * stack_rank + (None,)] for leaf in state)
    leaves = reduce_by_label((total, count, residue), flat_indices.ravel(), separated_layout.shape)
    return get_state_class(get_metadata(state)._replace(layout=separated_layout))._make(leaves)


def _make_flat_indices(layout: Layout) -> HostArray:
    return np.arange(math.prod(layout.shape)).reshape(layout.shape)
