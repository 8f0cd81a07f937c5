"""Chooses between NumPy and JAX, from the types of the states' arrays.

    The states hold                    Mode       The result holds
    NumPy arrays                       NUMPY      NumPy arrays, which are read-only in a state
    JAX arrays                         COMPILED   JAX arrays
    JAX arrays, with labels to align   FETCHED    JAX arrays that NumPy computed
    anything, inside a trace           COMPILED   tracers

XLA compiles and caches a program for each shape, and each new set of labels is a new shape. So
FETCHED is faster despite its transfers to and from the host.
"""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.sharding import get_mesh

from jmae._base.arguments import Shape
from jmae._base.arrays import NUMPY_ARRAYS, AnyArray
from jmae._base.tracing import is_tracing
from jmae._base.x64 import enable_x64_for, jit_with_x64
from jmae._totals import transfers
from jmae._totals.unpacked_state import Leaves

_MAX_UNFETCHED_RESULTS = 16


class ExecutionMode(enum.Enum):
    NUMPY = enum.auto()
    FETCHED = enum.auto()
    COMPILED = enum.auto()


def choose_execution_mode(states: Sequence[Leaves], may_fetch: bool = False) -> ExecutionMode:
    """Returns the execution mode for a call on `states` whose other arguments are on the host.

    FETCHED requires `may_fetch`. If `states` is empty, the mode is never NUMPY.
    """
    # The first leaf decides most calls. That matters, as a small call takes only microseconds.
    is_first_leaf_numpy = len(states) > 0 and isinstance(states[0][0], NUMPY_ARRAYS)
    are_numpy = is_first_leaf_numpy and all(
        isinstance(leaf, NUMPY_ARRAYS) for state in states for leaf in state
    )
    if not (are_numpy or may_fetch) or is_tracing():
        return ExecutionMode.COMPILED
    if are_numpy:
        return ExecutionMode.NUMPY
    is_single_process = get_mesh().empty or not get_mesh().is_multi_process
    if is_single_process and all(_is_replicated_in_process(total) for total, _, _ in states):
        return ExecutionMode.FETCHED
    return ExecutionMode.COMPILED


def is_worth_fetching(shape: Shape, has_names: bool = False) -> bool:
    """Returns whether NumPy should compute for a JAX state of `shape`.

    A small state with unnamed axes has few shapes to compile, and a transfer takes longer than a
    compiled call.
    """
    return has_names or len(shape) > 1 or math.prod(shape) > _MAX_UNFETCHED_RESULTS


class StateOperation[Output]:
    """Wraps a `function` of a list of states, so that it runs in any execution mode."""

    def __init__(self, function: Callable[..., Output], static_argnums: Sequence[int] = ()) -> None:
        self._numpy_function = np.errstate(all="ignore")(function)
        self._jitted_function = jit_with_x64(function, static_argnums)

    def __call__(self, states: list[Leaves], *args: object, may_fetch: bool = False) -> Output:
        mode = choose_execution_mode(states, may_fetch)
        if mode is ExecutionMode.COMPILED:
            return transfers.call_colocated(self._jitted_function, states, *args)
        with enable_x64_for(state[0] for state in states):
            output = self._numpy_function(list(map(transfers.fetch_leaves, states)), *args)
            if mode is ExecutionMode.FETCHED:
                sharding = transfers.get_result_sharding(itertools.chain(*states))
                device_output: Output = transfers.put_on_device(output, sharding)
                return device_output
        read_only_output: Output = _make_states_read_only(output)
        return read_only_output


def _make_states_read_only(output: Any) -> Any:
    if isinstance(output, list):
        return list(map(_make_states_read_only, output))
    return make_read_only(output) if isinstance(output, tuple) else output


def make_read_only(state: Sequence[Any]) -> Leaves:
    """Returns read-only views of the leaves of `state`, so that states can safely share arrays."""
    total, count, residue = views = [np.asarray(leaf).view() for leaf in state]
    for view in views:
        view.setflags(write=False)
    return total, count, residue  # type: ignore[return-value]


def _is_replicated_in_process(leaf: AnyArray) -> bool:
    """Returns False if `leaf` is sharded or spans processes. Such a state is never fetched."""
    if isinstance(leaf, NUMPY_ARRAYS):
        return True
    return leaf.is_fully_replicated and leaf.is_fully_addressable
