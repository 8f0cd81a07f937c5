"""Adds states whose labels differ, in time proportional to their sizes.

A result element is one position on a state's named axes. The elements of all the states are
concatenated. Those with the same flat index in the sum are added pairwise, in rounds, until one
remains:

    flat indices       0 2 | 0 1 | 0    of three states
    after one round    0 0 1 2
    after two rounds   0 1 2

NumPy plans the rounds from the indices alone. Either NumPy or JAX then executes the plan.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jmae._base import mesh
from jmae._base.arguments import Shape
from jmae._base.arrays import HostArray, get_array_namespace, where
from jmae._totals import provenance
from jmae._totals.execution_mode import StateOperation
from jmae._totals.unpacked_state import (
    Leaves,
    add_unpacked_states,
    check_addable,
    check_leaves,
    pack_state,
    unpack_state,
)

# The flat index in the sum of each element of a state. None if the state has the sum's labels.
type ResultIndices = HostArray | None

type _JoinTags = Callable[
    [provenance.ProvenanceTags, provenance.ProvenanceTags], provenance.ProvenanceTags
]

_NO_ELEMENT = -1  # The element index that selects an empty element.


class _AdditionPlan(NamedTuple):
    rounds: list[tuple[Any, Any]]  # The indices of each pair's first and second elements.
    source_indices: Any  # For each flat index of the sum, its element's index after the last round.


def add_by_label(
    states: list[Leaves], indices_per_state: Sequence[ResultIndices], named_shape: Shape
) -> Leaves:
    """Adds `states` at their `indices_per_state`, into a sum with named axes of `named_shape`.

    An element of the sum that no state contributes to is empty.
    """
    _check_states_addable(states, indices_per_state, named_shape)
    result_count = math.prod(named_shape)
    flat_indices = [
        np.arange(result_count) if indices is None else indices for indices in indices_per_state
    ]
    with jax.transfer_guard_host_to_device("allow"):
        return _execute_plan(
            states,
            _make_plan(np.concatenate(flat_indices), result_count),
            named_shape,
            provenance.join_tags_elementwise,
            may_fetch=True,
        )


def reduce_by_label(state: Leaves, flat_indices: HostArray, named_shape: Shape) -> Leaves:
    """Adds the result elements of `state` that have equal `flat_indices` into `named_shape`."""
    check_leaves(state)
    with jax.transfer_guard_host_to_device("allow"):
        plan = _make_plan(flat_indices, math.prod(named_shape))
        return _execute_plan([state], plan, named_shape, _join_tags_within_state, may_fetch=True)


def _join_tags_within_state(
    a: provenance.ProvenanceTags, b: provenance.ProvenanceTags
) -> provenance.ProvenanceTags:
    """Joins the tags of two elements of one state. A sum of per-device data stays per-device."""
    return provenance.join_tags_elementwise(a, b)._replace(
        local=get_array_namespace(a.local).maximum(a.local, b.local)
    )


def _check_states_addable(
    states: list[Leaves], indices_per_state: Sequence[ResultIndices], named_shape: Shape
) -> None:
    aligned_types = []
    for state, flat_indices in zip(states, indices_per_state, strict=True):
        check_leaves(state)
        dtype, shape = jax.dtypes.canonicalize_dtype(state[0].dtype), state[0].shape
        aligned_types.append(
            (dtype, shape if flat_indices is None else (*shape[: -len(named_shape)], *named_shape))
        )
        check_addable(aligned_types[0], aligned_types[-1])


def _make_plan(flat_indices: HostArray, result_count: int) -> _AdditionPlan:
    element_indices = np.argsort(flat_indices, kind="stable")
    flat_indices = flat_indices[element_indices]  # Equal indices now form a run.
    rounds = []
    while (is_second := _get_rank_in_run(flat_indices) % 2 == 1).any():
        first_positions = np.flatnonzero(~is_second)
        next_indices = np.append(np.where(is_second, element_indices, _NO_ELEMENT)[1:], _NO_ELEMENT)
        rounds.append((element_indices[first_positions], next_indices[first_positions]))
        flat_indices = flat_indices[first_positions]
        element_indices = np.arange(len(first_positions))
    source_indices = np.full(result_count, _NO_ELEMENT)
    source_indices[flat_indices] = element_indices
    return _AdditionPlan(rounds, source_indices)


def _get_rank_in_run(flat_indices: HostArray) -> HostArray:
    return np.arange(len(flat_indices)) - np.searchsorted(flat_indices, flat_indices)


@functools.partial(StateOperation, static_argnums=[2, 3])
def _execute_plan(
    states: list[Leaves], plan: _AdditionPlan, named_shape: Shape, join: _JoinTags
) -> Leaves:
    leading_shape = states[0][0].shape[: -len(named_shape)]  # Any axes before the named ones.
    axis = len(leading_shape)
    element_counts = [math.prod(total.shape[axis:]) for total, _, _ in states]

    def concatenate_leaves(leaves: Sequence[Array]) -> Array:
        trailing_shape = leaves[0].shape[axis + len(named_shape) :]  # Empty except for `residue`.
        flattened = [
            leaf.reshape(*leading_shape, size, *trailing_shape)
            for leaf, size in zip(leaves, element_counts, strict=True)
        ]
        return mesh.concatenate_arrays(flattened, axis)

    elements: Sequence[Array] = [concatenate_leaves(leaves) for leaves in zip(*states, strict=True)]
    for first_indices, second_indices in plan.rounds:
        pair = (
            unpack_state(_take_elements(elements, first_indices, axis)),
            unpack_state(_take_elements(elements, second_indices, axis)),
        )
        elements = pack_state(add_unpacked_states(*pair, join=join))
    elements = _take_elements(elements, plan.source_indices, axis)
    total, count, residue = (
        leaf.reshape(*leading_shape, *named_shape, *leaf.shape[axis + 1 :]) for leaf in elements
    )
    if not mesh.get_device_axes():
        return total, count, residue
    unpacked = unpack_state((total, count, residue))
    operand_tags = [unpack_state(state).provenance_tags for state in states]
    tags = provenance.tag_mixed_provenance(unpacked.provenance_tags, operand_tags)
    return pack_state(unpacked._replace(provenance_tags=tags))


def _take_elements(elements: Sequence[Array], indices: Any, axis: int) -> Any:
    xp = get_array_namespace(elements[0])
    total, count, residue = (xp.take(leaf, indices, axis) for leaf in elements)
    is_filled = (indices != _NO_ELEMENT).reshape(*(1,) * axis, -1)
    residue = where(is_filled[..., None], residue, 0)
    return where(is_filled, total, 0), where(is_filled, count, 0), residue
