"""Transfers states between devices, and to and from the host."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, get_mesh

from jmae._base.arrays import NUMPY_ARRAYS, AnyArray
from jmae._base.tracing import is_tracing


def fetch_leaves(leaves: Sequence[AnyArray]) -> Any:
    """Returns `leaves` in NumPy, with the dtypes that `jit` uses. They may alias device memory."""
    return tuple(
        [
            np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
            for leaf in convert_leaves_to_numpy(leaves)
        ]
    )


def convert_leaves_to_numpy(leaves: Sequence[AnyArray]) -> Any:
    """Returns `leaves` on the host, with their dtypes unchanged."""
    if all(isinstance(leaf, NUMPY_ARRAYS) for leaf in leaves):
        return leaves
    with jax.transfer_guard_device_to_host("allow"):
        return [np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]


def get_result_sharding(leaves: Iterable[AnyArray]) -> Sharding | None:
    """Returns the replicated sharding for a result of `leaves`, or None for the default device.

    It uses the devices of the first committed array that has the most devices, or else the current
    mesh.
    """
    shardings = [leaf.sharding for leaf in leaves if getattr(leaf, "committed", False)]  # type: ignore[union-attr]
    if not shardings:
        return None if get_mesh().empty else NamedSharding(get_mesh(), PartitionSpec())
    sharding = max(shardings, key=lambda candidate: candidate.num_devices)
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=PartitionSpec())
    return sharding


def put_on_device(tree: object, sharding: Sharding | None) -> Any:
    """Transfers `tree` to `sharding`. On a CPU, JAX may alias its arrays, so don't modify them."""
    with jax.transfer_guard_host_to_device("allow"):
        return jax.device_put(tree, sharding)


def call_colocated[Output](function: Callable[..., Output], states: object, *args: Any) -> Output:
    """Calls the jitted `function(states, *args)`, and transfers `states` if their devices conflict.

    `jit` already compares the devices of its arguments, so they are inspected here only after it
    has raised. The arrays in `args` are never transferred.
    """
    try:
        return function(states, *args)
    except Exception:  # The type differs for two devices, two meshes and the transfer guard.
        colocated = None if is_tracing() else _colocate_states(states, args)
        if colocated is None:
            raise
    return function(colocated, *args)


def _colocate_states(states: object, args: object) -> Any:
    """Returns `states` on the devices of the call, or None if no array can be moved there."""
    leaves, structure = jax.tree.flatten(states)
    # The current mesh takes precedence over the data, and the data over the states.
    sharding = (
        get_result_sharding(())
        or get_result_sharding(jax.tree.leaves(args))
        or get_result_sharding(leaves)
    )
    leaves_to_transfer = {
        id(leaf): leaf for leaf in leaves if get_result_sharding([leaf]) != sharding
    }
    # Processes may hold different states, so nothing is transferred between processes.
    if not leaves_to_transfer or not all(
        map(_is_addressable, (sharding, *leaves_to_transfer.values()))
    ):
        return None
    with jax.transfer_guard("allow"):
        transferred = jax.device_put(leaves_to_transfer, sharding)
    return jax.tree.unflatten(structure, [transferred.get(id(leaf), leaf) for leaf in leaves])


def _is_addressable(array_or_sharding: object) -> bool:
    return getattr(array_or_sharding, "is_fully_addressable", True)
