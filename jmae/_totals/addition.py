"""Adds states of equal shape elementwise."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jmae._totals.execution_mode import StateOperation
from jmae._totals.unpacked_state import Leaves, add_to_state, unpack_state

_MAX_UNROLLED_STATES = 8  # A longer chain is scanned, so that XLA compiles one addition.


def add_all_states(states: Sequence[Leaves]) -> Leaves:
    total: Leaves
    if len(states) <= _MAX_UNROLLED_STATES or not _can_be_scanned(states):
        total = functools.reduce(add_two_states, states)
    else:
        stacked_tail = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states[1:])
        total, _ = jax.lax.scan(lambda a, b: (add_two_states(a, b), None), states[0], stacked_tail)
    return total


def add_two_states(a: Leaves, b: Leaves, may_fetch: bool = False) -> Leaves:
    return _add_pair([a, b], may_fetch=may_fetch)


@StateOperation
def _add_pair(states: list[Leaves]) -> Leaves:
    return add_to_state(states[0], unpack_state(states[1]))


def _can_be_scanned(states: Sequence[Leaves]) -> bool:
    """Returns whether `states` are being traced, and all have the same array types."""
    if not isinstance(states[-1][0], jax.core.Tracer):
        return False
    return len({tuple(map(jax.typeof, state)) for state in states}) == 1
