"""Finds a state's axes and levels by name or by number, for `merge`, `select` and `resample`."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax

from jmae._base.arguments import Axes, is_integer, resolve_axis
from jmae._base.errors import describe_value, prefix_errors
from jmae._inputs.trees import PyTree, is_result
from jmae._state.bootstrap import Bootstrap, get_reduced_bootstrap_class, get_replicate_axes
from jmae._state.layout import UNNAMED_LAYOUT, Axis
from jmae._state.state import State, get_metadata, get_state_class, get_valid_layout


class AxisLocation(NamedTuple):
    """An axis of a state, or one MultiIndex level of that axis."""

    axis: int
    level: int | None = None  # None means the whole axis.


def map_over_axes(
    function: Callable[[State, Sequence[AxisLocation]], tuple[State, Axes]],
    states: PyTree,
    axes: Iterable[object],
    parameter_name: str,
) -> PyTree:
    """Calls `function` on each state in `states`, with the locations of `axes` in that state.

    Args:
        function: Returns the new state, and the numbers of the axes that it dropped.
        states: A state, a bootstrap or a pytree of them.
        axes: Axis names, level names or axis numbers. In a bootstrap, they refer to `estimate`.
        parameter_name: The public parameter that holds `axes`, for error messages.
    """

    def transform_node(path: tuple[Hashable, ...], node: State | Bootstrap) -> State | Bootstrap:
        with prefix_errors(jax.tree_util.keystr(path), "states"):
            if isinstance(node, State):
                return function(node, find_axes(node, axes, parameter_name))[0]
            locations = find_axes(node.estimate, axes, parameter_name)
            estimate, dropped_axes = function(node.estimate, locations)
            replicate_axes = get_replicate_axes(node, tuple(axis for axis, _ in locations))
            replicate_locations = [
                AxisLocation(axis, location.level)
                for axis, location in zip(replicate_axes, locations, strict=True)
            ]
            replicates, _ = function(node.replicates, replicate_locations)
            return get_reduced_bootstrap_class(node, dropped_axes)(estimate, replicates)

    if is_result(states):
        return transform_node((), states)
    return jax.tree.map_with_path(transform_node, states, is_leaf=is_result)


def get_reduced_state_class(state: State, dropped_axes: Axes) -> type[State]:
    """Returns the class that `state` has after `dropped_axes` are removed."""
    metadata, shape, layout = get_metadata(state), state.sum.shape, get_valid_layout(state)
    reduced_metadata = metadata._replace(layout=layout).drop_axes(dropped_axes, len(shape))
    reduced_shape = tuple(size for axis, size in enumerate(shape) if axis not in dropped_axes)
    if layout is UNNAMED_LAYOUT and reduced_shape and not metadata.layout.fits_shape(reduced_shape):
        # A layout that no longer fits the shape still prevents a match with other labels.
        reduced_metadata = reduced_metadata._replace(layout=metadata.layout)
    return get_state_class(reduced_metadata)


def find_axes(state: State, axes: Iterable[object], parameter_name: str) -> list[AxisLocation]:
    """Resolves each of `axes` to a non-negative axis number of `state`, and possibly a level.

    An integer is always an axis number. An axis name takes precedence over a level name.
    """
    shape = state.sum.shape
    state_axes = get_valid_layout(state).get_axes(shape)
    names = [axis.name for axis in state_axes]
    locations = []
    for name_or_number in axes:
        is_name = isinstance(name_or_number, Hashable) and name_or_number is not None
        if is_integer(name_or_number):
            number = resolve_axis(parameter_name, name_or_number, "a state", shape)
            locations.append(AxisLocation(number))
        elif is_name and name_or_number in names:
            locations.append(AxisLocation(names.index(name_or_number)))
        else:
            locations.append(_find_level(state_axes, name_or_number, parameter_name))
    # Distinct levels of one axis count as one use of that axis. Any other duplicate is an error.
    whole_axes = [axis for axis, level in locations if level is None]
    level_axes = {axis for axis, level in locations if level is not None}
    if len(set(locations)) < len(locations) or not level_axes.isdisjoint(whole_axes):
        raise ValueError(
            f"{parameter_name} must name distinct axes, and each level once, but has {list(axes)}. "
            "Remove the duplicate."
        )
    return locations


def _find_level(state_axes: Sequence[Axis], name: object, parameter_name: str) -> AxisLocation:
    level_names = {
        AxisLocation(axis_number, level): level_name
        for axis_number, axis in enumerate(state_axes)
        for level, level_name in enumerate(axis.level_names)
    }
    is_name = isinstance(name, Hashable) and name is not None and not isinstance(name, jax.Array)
    matches = [location for location in level_names if is_name and level_names[location] == name]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(
            f"{parameter_name} has {name!r}, which names {len(matches)} levels. Give the levels "
            "distinct names."
        )
    names = [*(axis.name for axis in state_axes), *level_names.values()]
    valid_names = [valid_name for valid_name in names if valid_name is not None]
    error_type = ValueError if isinstance(name, str) else TypeError
    raise error_type(
        f"{parameter_name} must identify an axis by an int or one of the names {valid_names}, "
        f"known before tracing, but has {describe_value(name)}."
    )


def group_levels(locations: Iterable[AxisLocation]) -> dict[int, list[int]]:
    """Maps each axis in `locations` to its levels there, or to an empty list for a whole axis."""
    levels_by_axis: dict[int, list[int]] = {}
    for axis, level in locations:
        levels_by_axis.setdefault(axis, []).extend([] if level is None else [level])
    return levels_by_axis
