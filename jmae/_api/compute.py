"""`compute`: the result of a state."""

import functools
from collections.abc import Mapping
from typing import overload

from jax import Array

from jmae._base.errors import prefix_errors
from jmae._inputs.trees import PyTree, flatten_states
from jmae._state.state import State, get_leaves, get_metadata
from jmae._totals.execution_mode import StateOperation
from jmae._totals.unpacked_state import Leaves, compute_result, unpack_state


@overload
def compute(state: State) -> Array: ...
@overload
def compute[Key](state: Mapping[Key, State]) -> dict[Key, Array]: ...
@overload
def compute(state: list[State]) -> list[Array]: ...
@overload
def compute(state: object) -> PyTree: ...
def compute(state: PyTree) -> PyTree:
    """Computes the MAE, RMSE or bias of all the data in a state.

    The state determines the statistic. This function is pure and differentiable, and works
    inside `jit`, `vmap`, `scan`, `pmap` and `shard_map`.

    Args:
        state: A `State`, a bootstrap, or a pytree of them.

    Returns:
        An array with the shape and dtype of `state.sum`, or a pytree with one such array in place
        of each state. An element with no data is NaN, and so is one that received a NaN error or
        an invalid weight, mask value or group id. Print the state to see the cause. A state of
        NumPy arrays, as `score` returns for host data, gives a NumPy result.

    Raises:
        TypeError: If `state` contains anything but states, or a state that was cast to a dtype
            other than float32 and float64.
        ValueError: If the shapes of a state's three arrays are inconsistent.

    Example:
        >>> jmae.compute(jmae.update(jmae.init(2), [[1, 2], [3, 6]], [[0, 0], [0, 0]]))
        Array([2., 4.], dtype=float32)
    """
    if isinstance(state, State):
        return _compute_results([get_leaves(state)], (get_metadata(state).statistic,), ("",))[0]
    paths, states, structure = flatten_states(state)
    statistics = tuple(metadata.statistic for metadata in map(get_metadata, states))
    return structure.unflatten(_compute_results(list(map(get_leaves, states)), statistics, paths))


@functools.partial(StateOperation, static_argnums=[1, 2])
def _compute_results(
    leaves_per_state: list[Leaves], statistics: tuple[str, ...], paths: tuple[str, ...]
) -> list[Array]:
    results = []
    for leaves, statistic, path in zip(leaves_per_state, statistics, paths, strict=True):
        with prefix_errors(path):
            results.append(compute_result(unpack_state(leaves), statistic))
    return results
