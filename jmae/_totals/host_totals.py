"""Adds the totals of host data to states, in NumPy.

The arithmetic is that of `unpacked_state.py`. Here each state is flattened to one axis of result
elements, and only the elements that receive data are updated.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from jmae._base.arguments import Shape
from jmae._base.arrays import HostArray
from jmae._totals import transfers
from jmae._totals.execution_mode import ExecutionMode, make_read_only
from jmae._totals.unpacked_state import (
    RESIDUE_WIDTH,
    HostTotals,
    Leaves,
    UnpackedState,
    add_unpacked_states,
    check_leaves,
    compute_result,
    expand_residue,
    pack_state,
    unpack_state,
)

type _FlatLeaves = tuple[Any, Any, Any]  # A state's NumPy leaves, flattened to one axis of results.


@np.errstate(all="ignore")
def compute_host_result(totals: HostTotals, statistic: str) -> Any:
    return compute_result(totals.pack_totals().to_unpacked_state(), statistic)


@np.errstate(all="ignore")
def add_totals(
    states: Sequence[Leaves], totals: Sequence[HostTotals], mode: ExecutionMode
) -> list[Leaves]:
    """Adds each of `totals` to the corresponding state. `mode` is NUMPY or FETCHED."""
    # NumPy's overhead is per call, so states of equal shape, dtype and sharding are added together.
    indices_by_type = defaultdict(list)
    for index, (state, batch_totals) in enumerate(zip(states, totals, strict=True)):
        check_leaves(state)
        sharding = None if mode is ExecutionMode.NUMPY else transfers.get_result_sharding(state)
        indices_by_type[batch_totals.count.shape, batch_totals.dtype, sharding].append(index)

    new_states: dict[int, Leaves] = {}
    for (shape, _, sharding), indices in indices_by_type.items():
        flat_leaves = _concatenate_states(
            [expand_residue(transfers.fetch_leaves(states[index])) for index in indices]
        )
        _add_at_indices(
            flat_leaves, *_select_nonempty_elements([totals[index] for index in indices])
        )
        outputs = _split_states(flat_leaves, len(indices), shape)
        if mode is ExecutionMode.FETCHED:
            outputs = transfers.put_on_device(outputs, sharding)
        new_states.update(zip(indices, outputs, strict=True))
    return [new_states[index] for index in range(len(states))]


def _select_nonempty_elements(
    same_shape_totals: Sequence[HostTotals],
) -> tuple[HostArray, UnpackedState]:
    """Returns the flat indices and the values of the stacked totals whose count is nonzero."""
    total, count, dtype = same_shape_totals[0]
    if len(same_shape_totals) > 1:
        total = np.array([totals.total for totals in same_shape_totals])
        count = np.array([totals.count for totals in same_shape_totals])
    flat_indices = np.flatnonzero(count != 0)
    nonempty_totals = HostTotals(total.take(flat_indices), count.take(flat_indices), dtype)
    return flat_indices, nonempty_totals.pack_totals().to_unpacked_state()


def _concatenate_states(states: Sequence[Leaves]) -> _FlatLeaves:
    """Returns a flattened copy of the result elements of all `states`."""
    totals, counts, residues = zip(*states, strict=True)
    residue = np.concatenate(residues, axis=None).reshape(-1, RESIDUE_WIDTH)
    return np.concatenate(totals, axis=None), np.concatenate(counts, axis=None), residue


def _split_states(flat_leaves: _FlatLeaves, state_count: int, shape: Shape) -> list[Leaves]:
    """Returns read-only views of each state. This is the inverse of `_concatenate_states`."""
    total, count, residue = make_read_only(flat_leaves)
    total, count = total.reshape(state_count, *shape), count.reshape(state_count, *shape)
    residue = residue.reshape(state_count, *shape, RESIDUE_WIDTH)
    return [(total[row, ...], count[row, ...], residue[row]) for row in range(state_count)]


def _add_at_indices(
    flat_leaves: _FlatLeaves, flat_indices: HostArray, unpacked: UnpackedState
) -> None:
    """Adds `unpacked` to `flat_leaves` at `flat_indices`, in place."""
    total, count, residue = flat_leaves
    if count.any() or total.any() or residue.any():  # An empty state needs no addition.
        current_leaves: Any = (
            total.take(flat_indices),
            count.take(flat_indices),
            residue.take(flat_indices, 0),
        )
        unpacked = add_unpacked_states(unpack_state(current_leaves), unpacked)
    for leaf, new_values in zip(flat_leaves, pack_state(unpacked), strict=True):
        leaf[flat_indices] = new_values
