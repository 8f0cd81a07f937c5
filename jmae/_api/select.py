"""`select`, which indexes a state and its labels together."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jmae._api.axes import AxisLocation, get_reduced_state_class, map_over_axes
from jmae._api.levels import drop_axis_levels
from jmae._base import mesh
from jmae._base.arguments import Axes, is_integer
from jmae._base.arrays import AnyArray, HostArray, get_array_namespace
from jmae._base.errors import describe_value, format_first_labels
from jmae._inputs.trees import flatten_states
from jmae._labels.categories import attach_categories, get_categories
from jmae._labels.indexer import LabelIndexer, MultiLevelIndexer
from jmae._labels.keys import read_keys
from jmae._labels.levels import split_levels
from jmae._labels.matching import are_labels_equal
from jmae._labels.values import Labels, convert_labels_to_python
from jmae._state.layout import Axis, Layout
from jmae._state.state import (
    State,
    get_leaves,
    get_metadata,
    get_state_class,
    get_valid_layout,
    has_names,
)
from jmae._totals import provenance
from jmae._totals.compensated import CompensatedSum
from jmae._totals.execution_mode import StateOperation, is_worth_fetching
from jmae._totals.unpacked_state import Leaves, UnpackedState, pack_state, unpack_state


def select[States](states: States, where: Mapping[Any, Any]) -> States:
    """Indexes a state by label or by position, and keeps its labels consistent.

    Use this rather than `jax.tree.map`, which would leave the old labels on the new order.

    Args:
        states: A `State`, a bootstrap, or a pytree of them.
        where: A dict that maps axes to selectors. The name of an axis or of a MultiIndex level
            takes labels, and an axis number takes positions or a slice. A single label or position
            drops the axis, and a list retains it, in the list's order. Inside `jit`, a position may
            be traced, and one that is out of range gives NaN. Labels, and a list of positions on a
            named axis, must be known before tracing.

    Returns:
        The selected results and their labels, with the structure and dtype of `states`.

    Raises:
        TypeError: If `states` contains anything but states, `where` is not a dict, or a selector
            has the wrong type or is traced where it must not be.
        ValueError: If an axis or a label is unknown, a position is out of range, a list for a named
            axis is empty or has duplicates, or a position would select different labels in
            different states.

    Example:
        >>> metric = jmae.Metric({"store": ["oslo", "rome"]})
        >>> state = metric.update(metric.init(), [4, 9], [0, 0])
        >>> jmae.select(state, {"store": "rome"})
        State(mae=9, count=1)
        >>> jmae.table(jmae.select(state, {0: [1, 0]})).to_dict()
        {'mae/rome': 9.0, 'mae/oslo': 4.0}
    """
    flatten_states(states, "states")  # Rejects a tree that contains anything but states.
    if not isinstance(where, Mapping):
        raise TypeError(
            "where must be a dict from axes to labels or positions, such as {'store': 'oslo'}, "
            f"but is {describe_value(where)}."
        )
    labels_by_name: dict[Hashable, Labels] = {}  # For the axes that are indexed by position.

    def check_and_select(state: State, locations: Sequence[AxisLocation]) -> tuple[State, Axes]:
        state_axes = get_valid_layout(state).get_axes(state.sum.shape)
        for key, (axis, _) in zip(where, locations, strict=True):
            if is_integer(key):
                _check_same_labels(key, state_axes[axis], labels_by_name)
        return _select_from_state(where, state, locations)

    selected_states: States = map_over_axes(check_and_select, states, where, "where")
    return selected_states


def _check_same_labels(key: int, axis: Axis, labels_by_name: dict[Hashable, Labels]) -> None:
    """Checks that a position on `axis` means the same label in every state of a tree."""
    first_labels = labels_by_name.setdefault(axis.name, axis.labels)
    if axis.name is not None and not are_labels_equal(first_labels, axis.labels):
        raise ValueError(
            f"where[{key}] can't select {axis.name!r} by position, because one state has the "
            f"labels {format_first_labels(first_labels)} and this one has "
            f"{format_first_labels(axis.labels)}. Select by label, as in {{{axis.name!r}: ...}}, "
            "or by position from each state alone."
        )


def _select_from_state(
    where: Mapping[Any, Any], state: State, locations: Sequence[AxisLocation]
) -> tuple[State, Axes]:
    """Returns the selection and the dropped axes. `locations` are those of the keys of `where`."""
    shape, layout = state.sum.shape, get_valid_layout(state)
    state_axes = list(layout.get_axes(shape))
    stack_rank = len(shape) - len(layout.axes)
    indices_by_axis: dict[int, AnyArray] = {}
    level_selectors: dict[int, dict[int, Any]] = {}
    for (axis, level), (key, selector) in zip(locations, where.items(), strict=True):
        if level is not None:
            level_selectors.setdefault(axis, {})[level] = selector
            continue
        if is_integer(key):
            indices = _resolve_positions(key, selector, shape[axis])
        else:
            indices = _find_labels(state_axes[axis], layout.indexers[axis - stack_rank], selector)
        if indices.ndim and axis >= stack_rank:
            state_axes[axis] = _take_labels(state_axes[axis], indices)
        indices_by_axis[axis] = indices
    for axis, selectors in level_selectors.items():
        state_axes[axis], indices_by_axis[axis] = _select_levels(state_axes[axis], selectors)
        if indices_by_axis[axis].ndim:
            layout = layout.replace_axis(axis - stack_rank, state_axes[axis])

    dropped_axes = tuple(axis for axis, indices in indices_by_axis.items() if not indices.ndim)
    state_class = get_reduced_state_class(state, dropped_axes)
    if layout.axes:
        layout_axes, group_rank = tuple(state_axes[stack_rank:]), len(layout.groups)
        selected_layout = Layout(layout_axes[:group_rank], layout_axes[group_rank:])
        selected_layout = selected_layout.drop_axes(dropped_axes, len(shape))
        state_class = get_state_class(get_metadata(state_class)._replace(layout=selected_layout))

    axes, indices_per_axis = tuple(indices_by_axis), list(indices_by_axis.values())
    may_fetch = is_worth_fetching(shape, has_names(state))
    with jax.transfer_guard_host_to_device("allow"):
        leaves = _take_results(
            [get_leaves(state)], indices_per_axis, axes, dropped_axes, may_fetch=may_fetch
        )
    return state_class._make(leaves), dropped_axes


def _select_levels(axis: Axis, selectors: Mapping[int, Any]) -> tuple[Axis, HostArray]:
    """Returns the remaining axis and the indices to take, which are 0-D if no level remains."""
    levels, level_names = split_levels(axis.labels), axis.level_names
    # For each selected level, the rank of each label in the selector, or -1 if it is not there.
    ranks_by_level, dropped_levels = {}, []
    for level, selector in selectors.items():
        name, labels = level_names[level], levels[level]
        indexer = LabelIndexer(labels)
        level_indices = _find_labels(Axis(name, tuple(dict.fromkeys(labels))), indexer, selector)
        if level_indices.ndim:
            _take_labels(Axis(name, labels), level_indices)  # Rejects duplicate labels.
        else:
            dropped_levels.append(level)
        rank_by_index = np.full(len(axis.labels) + 1, -1)
        rank_by_index[level_indices.ravel()] = np.arange(level_indices.size)
        ranks_by_level[level] = rank_by_index[indexer.get_first_indices()]
    indices = np.flatnonzero(np.min(list(ranks_by_level.values()), 0) >= 0)
    if not len(indices):
        level_where = {level_names[level]: selector for level, selector in selectors.items()}
        raise ValueError(
            f"where selects {level_where}, but {axis.name!r} has no label with that combination. "
            f"Select from its labels, {format_first_labels(axis.labels)}."
        )
    if len(dropped_levels) == len(levels):
        return axis, indices[:1].reshape(())
    # A list orders its level within each label of the preceding levels, as on separate axes.
    sort_keys = [
        ranks_by_level[level]
        if level in ranks_by_level
        else MultiLevelIndexer(levels[: level + 1]).get_first_indices()
        for level in range(max(ranks_by_level.keys() - dropped_levels, default=-1) + 1)
    ]
    if sort_keys:
        indices = indices[np.lexsort([key[indices] for key in reversed(sort_keys)])]
    selected_axis = _take_labels(axis, indices)
    if not dropped_levels:
        return selected_axis, indices
    remaining_axis, remaining_indices = drop_axis_levels(selected_axis, dropped_levels)
    return remaining_axis, indices[np.argsort(remaining_indices)]


def _find_labels(axis: Axis, indexer: LabelIndexer, selector: Any) -> HostArray:
    """Returns the indices of the labels in `selector`: 0-D for one label, and 1-D for a list."""
    if isinstance(selector, jax.core.Tracer):
        raise TypeError(
            f"The labels in where[{axis.name!r}] must be known before tracing, but are traced. To "
            "select by a traced position, give the axis by its number."
        )
    if isinstance(selector, slice):
        raise TypeError(
            f"where[{axis.name!r}] must be a label or a list of labels, but is {selector}. List "
            "the labels, as with range, or give the axis by its number to slice by position."
        )
    is_tuple_label = isinstance(selector, tuple) and isinstance(axis.labels[0], tuple)
    is_text = isinstance(selector, str | bytes)
    is_sequence = hasattr(selector, "__len__") and getattr(selector, "ndim", 1) > 0
    is_single_label = is_text or is_tuple_label or not is_sequence
    if is_single_label:
        selector = np.ravel(selector) if hasattr(selector, "__array__") else [selector]
    labels = convert_labels_to_python(selector)
    indices = indexer.find_indices(read_keys(labels))
    unknown_labels = [
        label for label, index in zip(labels, indices, strict=True) if index == indexer.size
    ]
    if unknown_labels:
        raise ValueError(
            f"In where, the axis {axis.name!r} has no label {format_first_labels(unknown_labels)}. "
            f"Select from its labels, {format_first_labels(axis.labels)}."
        )
    return indices.reshape(()) if is_single_label else indices


def _resolve_positions(key: int, selector: Any, size: int) -> AnyArray:
    """Converts `selector` to indices into an axis of length `size`, by NumPy's indexing rules.

    A traced `selector` can't be checked against `size`. If it is out of range, the result is NaN.
    """
    if isinstance(selector, jax.core.Tracer):
        indices: Any = selector
    else:
        try:
            is_slice = isinstance(selector, slice)
            host_selector = selector if is_slice else np.asarray(jax.device_get(selector))
            indices = np.asarray(np.arange(size)[host_selector])
        except IndexError as error:
            raise ValueError(
                f"where[{key}] takes positions below {size}, but is {describe_value(selector)}: "
                f"{error}. To select by label, give the axis by its name."
            ) from None
    if indices.ndim > 1 or indices.dtype.kind not in "iu":
        raise TypeError(
            f"where[{key}] must be one position or a list of positions, but is "
            f"{describe_value(selector)}."
        )
    return indices  # type: ignore[no-any-return]


def _take_labels(axis: Axis, indices: AnyArray) -> Axis:
    """Returns `axis` with only the labels at `indices`, which is 1-D."""
    if axis.name is None:
        return Axis(None, range(len(indices)))
    if isinstance(indices, Array):
        raise TypeError(
            f"where has a traced list of positions for {axis.name!r}. It must be known before "
            "tracing, because it determines the labels of the result. Pass a Python list."
        )
    labels = tuple(axis.labels[index] for index in indices.tolist())
    if not labels or len(np.unique(indices)) < len(labels):
        raise ValueError(
            f"where must select one or more labels of {axis.name!r}, once each, but selects "
            f"{format_first_labels(labels)}."
        )
    return Axis(axis.name, attach_categories(labels, get_categories(axis.labels)))


@functools.partial(StateOperation, static_argnums=[2, 3])
def _take_results(
    leaves_per_state: list[Leaves], indices_per_axis: Sequence[Any], axes: Axes, dropped_axes: Axes
) -> Leaves:
    def take_from_leaves(leaves: Leaves, indices_per_axis: Sequence[Any]) -> Leaves:
        unpacked = unpack_state(leaves)
        for axis, indices in zip(axes, indices_per_axis, strict=True):
            take_indices = functools.partial(_take_on_axis, axis, indices.reshape(-1))
            total, weight = (
                CompensatedSum(*map(take_indices, compensated_sum))
                for compensated_sum in (unpacked.total, unpacked.weight)
            )
            tags = provenance.select_tags(unpacked.provenance_tags, axis, take_indices)
            unpacked = UnpackedState(total, weight, tags)
        total_leaf, count, residue = (leaf.squeeze(dropped_axes) for leaf in pack_state(unpacked))
        return total_leaf, count, residue

    return mesh.call_as_auto(take_from_leaves, leaves_per_state[0], indices_per_axis)


def _take_on_axis(axis: int, indices: Any, array: Array) -> Array:
    # `jnp.take` gives NaN for an index that is out of range.
    selected: Array = get_array_namespace(array).take(array, indices, axis)
    return selected
