"""Merges states over an array axis, across devices or across processes.

In JAX, each merge splits the totals into limbs that an ordinary sum adds exactly (see
`compensated.py`). The tags of `provenance.py` detect whether it sums copies of a state.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jmae._base import mesh
from jmae._base.arguments import Axes, AxisNames
from jmae._totals import merge_scope, provenance
from jmae._totals.compensated import CompensatedSum, combine_limbs, split_into_limbs, sum_over_axes
from jmae._totals.unpacked_state import Leaves, UnpackedState, add_to_state


def accumulate_totals(
    states: Sequence[Leaves], batch_totals: list[UnpackedState], axis_names: AxisNames | None
) -> tuple[list[Leaves], list[UnpackedState]]:
    """Adds each of `batch_totals` to its state, after merging it over any `axis_names`.

    Returns:
        The new states, and the totals that were added.
    """
    if axis_names is not None:
        batch_totals = merge_across_devices(batch_totals, axis_names)
    pairs = zip(states, batch_totals, strict=True)
    return [add_to_state(state, unpacked) for state, unpacked in pairs], batch_totals


def reduce_axes(unpacked: UnpackedState, axes: Axes) -> UnpackedState:
    total, weight = sum_over_axes(unpacked.total, axes), sum_over_axes(unpacked.weight, axes)
    return UnpackedState(total, weight, provenance.reduce_tags(unpacked.provenance_tags, axes))


def merge_across_devices(
    unpacked_states: Sequence[UnpackedState], axis_names: AxisNames
) -> list[UnpackedState]:
    """Merges each state over `axis_names`, with one collective for each set of varying axes."""
    states_by_varying_axes: dict[frozenset[Hashable], dict[int, UnpackedState]] = defaultdict(dict)
    for index, unpacked in enumerate(unpacked_states):
        states_by_varying_axes[mesh.get_varying_axes(unpacked)][index] = unpacked
    merged: dict[int, UnpackedState] = {}
    for states_by_index in states_by_varying_axes.values():
        merged |= _merge_with_one_collective(states_by_index, axis_names)
    return [merged[index] for index in range(len(unpacked_states))]


class _MergeScope(NamedTuple):
    """The devices that a merge covers."""

    summed_axes: AxisNames  # The types show that the state is replicated along the other axes.
    is_complete: bool  # Whether no other axis partitions the data.
    scope_id: float


def _merge_with_one_collective(
    states_by_index: dict[int, UnpackedState], axis_names: AxisNames
) -> dict[int, UnpackedState]:
    scope = _get_merge_scope(states_by_index, axis_names)
    overlapping_scope_ids = merge_scope.get_overlapping_scope_ids(scope.summed_axes)
    psum_operands = {}
    for index, unpacked in states_by_index.items():
        psum_operands[index] = (
            _split_total_and_weight(unpacked),
            provenance.count_possible_duplicates(unpacked.provenance_tags, overlapping_scope_ids),
        )

    merged = {}
    sums = _psum_as_one_buffer(psum_operands, scope.summed_axes)
    for index, (limbs, duplicate_count) in sums.items():
        total, weight = _combine_total_and_weight(limbs)
        # One possible duplicate is valid, unless a later merge over the other axes adds a second.
        is_mixed = (duplicate_count == 1) & (not scope.is_complete)
        merged[index] = _make_merged_state(
            total, weight, scope.scope_id, is_mixed, is_double_counted=duplicate_count > 1
        )
    return merged


def _get_merge_scope(states: object, axis_names: AxisNames) -> _MergeScope:
    partitioning_axes = mesh.get_partitioning_axes(states, mesh.get_device_axes(axis_names))
    summed_axes = tuple(name for name in axis_names if name in partitioning_axes)
    is_complete = set(summed_axes) == set(partitioning_axes)
    if is_complete and merge_scope.has_device_axis(axis_names):
        return _MergeScope(summed_axes, is_complete, merge_scope.get_all_devices_id())
    return _MergeScope(summed_axes, is_complete, merge_scope.get_scope_id(axis_names))


def _psum_as_one_buffer[Tree](tree: Tree, axis_names: AxisNames) -> Tree:
    with jax.numpy_dtype_promotion("standard"):
        buffer, unravel = ravel_pytree(tree)
    summed: Tree = unravel(lax.psum(buffer, axis_names))
    return summed


def _split_total_and_weight(unpacked: UnpackedState) -> Array:
    """Returns the limbs of the total and the weight, stacked to halve the number of kernels."""
    rounded = mesh.stack_on_last_axis(unpacked.total.rounded, unpacked.weight.rounded)
    rounding_error = mesh.stack_on_last_axis(
        unpacked.total.rounding_error, unpacked.weight.rounding_error
    )
    return split_into_limbs(CompensatedSum(rounded, rounding_error))


def _combine_total_and_weight(limbs: Array) -> tuple[CompensatedSum, CompensatedSum]:
    rounded, rounding_error = combine_limbs(limbs)
    total = CompensatedSum(rounded[..., 0], rounding_error[..., 0])
    weight = CompensatedSum(rounded[..., 1], rounding_error[..., 1])
    return total, weight


def merge_across_processes(stacked: UnpackedState) -> UnpackedState:
    """Merges the states of all processes, which `stacked` holds on its first axis."""
    are_copies = _are_copies_of_global_total(stacked)

    def select_first_if_copies(per_process: Array, summed: Array) -> Array:
        return jnp.where(are_copies, per_process[0], summed)

    total, weight, _ = jax.tree.map(select_first_if_copies, stacked, reduce_axes(stacked, (0,)))
    # A merge scope id of 1 or more comes from a merge that spanned processes.
    tags = stacked.provenance_tags
    merged_tags = tags.merged.reshape(len(tags.merged), -1)
    duplicate_count = ((merged_tags >= 1) | (merged_tags < 0)).any(1).sum()
    is_double_counted = ((duplicate_count > 1) & ~are_copies) | provenance.is_double_counted(tags)
    return _make_merged_state(
        total, weight, merge_scope.ALL_DEVICES_ID, jnp.array(False), is_double_counted
    )


def _are_copies_of_global_total(stacked: UnpackedState) -> Array:
    """Returns whether each process holds only the result of a merge over all devices."""
    local, merged = stacked.provenance_tags
    covers_all_devices = (merged >= 1) & (merged <= merge_scope.ALL_DEVICES_ID)
    has_no_other_data = (local == 0) & (covers_all_devices | (merged == 0))
    # Equal totals prove nothing, but unequal ones can't be copies.
    are_equal = [((leaf == leaf[:1]) | jnp.isnan(leaf)).all() for leaf in jax.tree.leaves(stacked)]
    return has_no_other_data.all() & jnp.stack(are_equal).all()


def _make_merged_state(
    total: CompensatedSum,
    weight: CompensatedSum,
    scope_id: float,
    is_mixed: Array,
    is_double_counted: Array,
) -> UnpackedState:
    total = CompensatedSum(
        jnp.where(is_double_counted, jnp.nan, total.rounded), total.rounding_error
    )
    tags = provenance.make_merge_tags(weight.rounded, scope_id, is_mixed, is_double_counted)
    return UnpackedState(total, weight, tags)
