"""`merge` and `merge_processes`. `_totals/merge.py` implements their arithmetic."""

import functools
import zlib
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from jmae._api.axes import AxisLocation, get_reduced_state_class, group_levels, map_over_axes
from jmae._api.levels import reduce_levels
from jmae._base.arguments import Axes, AxisNames, normalize_axis_names
from jmae._base.errors import prefix_errors
from jmae._base.x64 import enable_x64_for
from jmae._inputs.trees import FlattenedStates, flatten_states, map_states
from jmae._state.state import (
    State,
    add_states,
    get_leaves,
    get_metadata,
    get_valid_layout,
    restore_state_classes,
)
from jmae._state.union import compute_layout_union
from jmae._totals.execution_mode import (
    ExecutionMode,
    StateOperation,
    choose_execution_mode,
    make_read_only,
)
from jmae._totals.merge import merge_across_devices, merge_across_processes, reduce_axes
from jmae._totals.unpacked_state import Leaves, pack_state, unpack_state


def merge[States](
    *states: States, axis: Hashable | Sequence[Hashable] = None, axis_name: Hashable = None
) -> States:
    """Sums states that hold different data, and optionally reduces over axes and devices.

    The steps are in that order: `states`, then `axis`, then `axis_name`. `a + b` is `merge(a, b)`.
    This function is pure, and works inside every JAX transformation.

    Args:
        *states: One or more states of the same statistic and dtype, or bootstraps, or pytrees of
            those with the same keys. Named axes are joined by label, and other axes by position.
            An axis keeps the first state's order if that state has every label. Otherwise it is
            sorted if it is sorted in every state, and is in order of first appearance if not.
        axis: The name or number of an axis to sum over, or a list or tuple of them: groups,
            outputs, or the axis of a stack of states. The name of a MultiIndex level sums over
            that level, and groups by the other levels.
        axis_name: The name of a mapped axis of `shard_map`, `pmap` or `vmap` to sum over, or a
            tuple of names. This takes one collective for the whole pytree.

    Returns:
        The sum, with the structure and dtype of `states[0]`. It has the labels of all the states,
        and lacks the axes in `axis`. Its result is NaN if jmae detects that copies of one state
        were summed across devices.

    Raises:
        TypeError: If `states` is empty, is one list that was not unpacked, or contains anything
            but states.
        ValueError: If the states differ in keys, statistic, axis names, period or the size of an
            unnamed axis, or if `axis` is unknown, out of range or has a duplicate.

    Example:
        >>> a = jmae.update(jmae.init(), [1.0, 1.0], [0.0, 0.0])
        >>> b = jmae.update(jmae.init(), [4.0], [0.0])
        >>> jmae.merge(a, b)
        State(mae=2, count=3)
        >>> jmae.merge(jmae.score([1, 5], [0, 0], by={"store": ["oslo", "rome"]}), axis="store")
        State(mae=3, count=2)
    """
    is_identity = len(states) == 1 and axis is None and axis_name is None
    if not states or (is_identity and type(states[0]) in (list, tuple)):
        received = f"one {type(states[0]).__name__}" if states else "none"
        raise TypeError(
            f"merge takes at least one state, as separate arguments, but got {received}. For a "
            "list, write jmae.merge(*states)."
        )
    trees = [flatten_states(tree, f"states[{index}]") for index, tree in enumerate(states)]
    first_tree, *other_trees = trees
    for index, tree in enumerate(other_trees, 1):
        if tree.paths != first_tree.paths:
            raise ValueError(
                f"Can't merge trees with different keys: states[0] has {list(first_tree.paths)} "
                f"and states[{index}] has {list(tree.paths)}. Pass only the keys that they share."
            )

    merged: States = first_tree.structure.unflatten(
        _add_trees(trees) if other_trees else first_tree.states
    )
    if axis is not None:
        axes = axis if isinstance(axis, tuple | list) else [axis]
        merged = map_over_axes(_reduce_state, merged, axes, "axis")
    if (axis_names := normalize_axis_names(axis_name)) is not None:
        _, local_states, structure = flatten_states(merged)
        with enable_x64_for(state.sum for state in local_states):
            leaves_per_state = _merge_device_leaves(list(map(get_leaves, local_states)), axis_names)
        merged = structure.unflatten(restore_state_classes(local_states, leaves_per_state))
    return merged


def _add_trees(trees: Sequence[FlattenedStates]) -> list[State]:
    """Returns the sum, over `trees`, of the states at each key path."""
    # The states of a tree's statistics share their labels, so each union is computed once.
    find_union = functools.cache(compute_layout_union)
    summed_states = []
    for path, *states in zip(trees[0].paths, *(tree.states for tree in trees), strict=True):
        with prefix_errors(path, "states"):
            summed_states.append(add_states(states, find_union))
    return summed_states


def merge_processes[States](state: States) -> States:
    """Sums the states of all `jax.distributed` processes.

    Every process must call this, outside `jit`, even if it has seen no data. To continue
    afterwards, update the process's own state rather than the sum.

    Args:
        state: This process's `State` or bootstrap, or a pytree of them. Every process must have
            the same statistic, shape and labels, and no conflicting period.

    Returns:
        The sum on every process, with the structure, shape and dtype of `state`. A state is
        returned unchanged if there is only one process, or if it consists of global arrays, which
        already cover every process. A sum of all processes that each of them holds, as after
        restoring one checkpoint, counts once. If data was added to such a sum, the result is NaN.

    Raises:
        TypeError: If `state` contains anything but states.
        ValueError: On every process, if the states differ in statistic, labels, period or shape.

    Example:
        >>> jmae.merge_processes(jmae.update(jmae.init(), [1.0], [0.0]))
        State(mae=1, count=1)
    """
    merged: States = map_states(_merge_process_states, state)
    return merged


def _merge_process_states(state: State) -> State:
    is_global = isinstance(state.sum, jax.Array) and not state.sum.is_fully_addressable
    if jax.process_count() == 1 or is_global:
        return state
    with jax.transfer_guard("allow"), enable_x64_for(state):
        _check_process_metadata(state)
        stacked_leaves = multihost_utils.process_allgather(jax.device_get(get_leaves(state)))
        leaves = _merge_process_leaves(stacked_leaves)
        is_numpy_state = choose_execution_mode([state]) is ExecutionMode.NUMPY
        return type(state)._make(make_read_only(leaves) if is_numpy_state else leaves)


def _check_process_metadata(state: State) -> None:
    """Compares checksums on every process, so that all of them raise and none deadlocks."""
    statistic, _, settings = get_metadata(state)
    layout, shape = get_valid_layout(state), state.sum.shape
    checksum = zlib.crc32(repr((statistic, layout.digest, shape)).encode())
    period_checksum = zlib.crc32(str(settings.period or "").encode())  # 0 if there is no period.
    checksums, period_checksums = multihost_utils.process_allgather(
        np.array([checksum, period_checksum], np.uint32)
    ).T
    if len(set(checksums)) > 1 or len(set(period_checksums) - {0}) > 1:
        raise ValueError(
            "The processes' states differ in statistic, labels, period or shape. In process "
            f"{jax.process_index()}, state has statistic={statistic!r}, period={settings.period} "
            f"and shape {shape}. Create the states from one Metric that has every label. To give "
            "a state that Metric's labels, use jmae.merge(metric.init(), state)."
        )


def _reduce_state(state: State, locations: Sequence[AxisLocation]) -> tuple[State, Axes]:
    """Sums `state` over `locations`. Returns the new state, and the axes that it no longer has."""
    summed_axes: Axes = ()
    for axis, levels in group_levels(locations).items():
        if levels and len(levels) < _count_axis_levels(state, axis):
            state = reduce_levels(state, axis, levels)
        else:
            summed_axes += (axis,)
    if locations and not summed_axes:
        return state, summed_axes
    state_class = get_reduced_state_class(state, summed_axes)
    return state_class._make(_reduce_leaves([get_leaves(state)], summed_axes)), summed_axes


def _count_axis_levels(state: State, axis: int) -> int:
    return len(get_valid_layout(state).get_axes(state.sum.shape)[axis].level_names)


@functools.partial(StateOperation, static_argnums=[1])
def _reduce_leaves(leaves_per_state: list[Leaves], summed_axes: Axes) -> Leaves:
    return pack_state(reduce_axes(unpack_state(leaves_per_state[0]), summed_axes))


@jax.jit(static_argnums=1, inline=True)
def _merge_device_leaves(leaves_per_state: list[Leaves], axis_names: AxisNames) -> list[Leaves]:
    unpacked_states = list(map(unpack_state, leaves_per_state))
    return list(map(pack_state, merge_across_devices(unpacked_states, axis_names)))


@jax.jit
def _merge_process_leaves(stacked_leaves: Leaves) -> Leaves:
    return pack_state(merge_across_processes(unpack_state(stacked_leaves)))
