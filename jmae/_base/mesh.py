"""Reads sharding information from array types, and provides operations that work on any mesh.

A device map is a `pmap` or a `shard_map`. Inside one, each device runs the function on its own
shard. With `check_vma`, which is `shard_map`'s default, an array's type also lists the axes that it
varies over. It is known to be replicated along the others.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, get_abstract_mesh

from jmae._base.arguments import AxisNames
from jmae._base.arrays import get_array_namespace


def get_varying_axes(tree: Any) -> frozenset[Hashable]:
    """Returns the `shard_map` axes over which any leaf of `tree` varies."""
    leaf_types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(leaf_type.manual_axis_type.varying for leaf_type in leaf_types))


def match_varying_axes[Tree](tree: Tree, reference: Any) -> Tree:
    """Casts every leaf of `tree` to vary over all the axes that `reference` varies over."""
    axes = get_varying_axes(reference)

    def cast_to_varying(leaf: jax.Array) -> jax.Array:
        missing_axes = tuple(axes - get_varying_axes(leaf))
        result: jax.Array = lax.pcast(leaf, missing_axes, to="varying") if missing_axes else leaf
        return result

    result: Tree = jax.tree.map(cast_to_varying, tree)
    return result


def get_device_axes(extra_axis_names: AxisNames = ()) -> AxisNames:
    """Returns the enclosing device map's axes of size above 1, followed by `extra_axis_names`."""
    mesh = get_abstract_mesh()
    multi_device_axes = [name for name in mesh.manual_axes if mesh.shape[name] > 1]
    return tuple(dict.fromkeys((*multi_device_axes, *extra_axis_names)))


def get_partitioning_axes(tree: Any, axis_names: AxisNames) -> AxisNames:
    """Returns those of `axis_names` along which devices may hold different shards of `tree`.

    Only `shard_map` with `check_vma` can prove that `tree` is replicated along an axis.
    """
    try:
        tracked_axes = get_varying_axes([lax.axis_index(name) for name in axis_names])
    except NameError as error:
        raise ValueError(
            f"axis_name={axis_names} is not bound here ({error}). It must name an axis of an "
            "enclosing shard_map, pmap or vmap. Under jit with sharded inputs, leave it out."
        ) from error
    replicated_axes = tracked_axes - get_varying_axes(tree)
    return tuple(name for name in axis_names if name not in replicated_axes)


def call_as_auto[Tree](
    function: Callable[..., Tree], *args: Any, elementwise: bool = False
) -> Tree:
    """Calls `function(*args)` with the Explicit mesh axes treated as Auto.

    The result is replicated, so a state that accumulates it can be a `scan` carry. If `elementwise`
    is True, the result has the argument's sharding instead.
    """
    for leaf in jax.tree.leaves(args):
        if not isinstance(leaf, jax.Array):
            continue
        sharding = jax.typeof(leaf).sharding
        if axes := sharding.mesh.explicit_axes:
            result_sharding = (
                sharding if elementwise else NamedSharding(sharding.mesh, PartitionSpec())
            )
            function = auto_axes(function, axes=axes, out_sharding=result_sharding)
            break
    return function(*args)


def stack_on_last_axis(*arrays: jax.Array) -> jax.Array:
    """Computes `stack(arrays, axis=-1)`, including under `vmap` over an Explicit mesh axis.

    There, `jnp.stack` can't join a mapped array and a constant. So each array is made to depend on
    the first, through a select that XLA removes.
    """
    if (xp := get_array_namespace(arrays[0])) is not jnp:
        stacked: jax.Array = xp.concatenate([array[..., None] for array in arrays], -1)
        return stacked
    all_true = (arrays[0] != 0) | True
    return jnp.stack([jnp.where(all_true, array, 0) for array in arrays], axis=-1)


def concatenate_arrays(arrays: Sequence[jax.Array], axis: int) -> jax.Array:
    """Concatenates `arrays` of any Explicit shardings, by the method of `stack_on_last_axis`."""
    if (xp := get_array_namespace(arrays[0])) is jnp:
        true_masks = [(array != 0).any(axis, keepdims=True) | True for array in arrays]
        all_true = functools.reduce(operator.or_, true_masks)
        arrays = [jnp.where(all_true, array, 0) for array in arrays]
    concatenated: jax.Array = xp.concatenate(arrays, axis)
    return concatenated
