"""Reshapes a batch for a kernel, in a way that is valid for any sharding.

A kernel is fastest on a few long axes. But under `jit`, an input's sharding is unknown while
tracing, and a reshape across a shard boundary transfers data between devices. The number of shards
divides both the axis size and the number of devices, so that factor is split into an axis of its
own. With four devices, a batch of shape (1000, 7, 5) with no retained axes becomes (4, 8750).
"""

import math
from typing import NamedTuple

import jax

from jmae._base.arguments import Axes
from jmae._base.batch import Batch
from jmae._kernels.terms import ReductionSpec, get_static_size


class _AxisRole(NamedTuple):
    """How a kernel treats an axis. Adjacent axes with equal roles can be merged."""

    is_retained: bool
    is_sharded: bool
    is_in_leaf: tuple[bool, ...]  # False for each array that broadcasts along it.


class _Axis(NamedTuple):
    size: int
    role: _AxisRole


def split_shards(
    batch: Batch, spec: ReductionSpec, min_shard_size: int = 0
) -> tuple[Batch, ReductionSpec, Axes]:
    """Returns the reshaped `batch`, its `spec`, and the axes that may be sharded.

    Any axis may be the sharded one, so there can be more shards than devices. A kernel that needs a
    table for each shard limits the extra shards with `min_shard_size`, a number of elements.
    """
    leaves, structure = jax.tree.flatten(batch)
    device_count = count_devices(batch)
    max_shard_count = (
        max(device_count, get_static_size(batch) // min_shard_size) if min_shard_size else math.inf
    )

    axes: list[_Axis] = []
    for index, size in enumerate(batch.preds.shape):
        role = _AxisRole(
            index in spec.retained_axes, False, tuple(leaf.shape[index] == size for leaf in leaves)
        )
        shard_count = 1 if jax.export.is_symbolic_dim(size) else math.gcd(size, device_count)
        if 1 < shard_count <= max_shard_count:
            axes.append(_Axis(shard_count, role._replace(is_sharded=True)))
            max_shard_count /= shard_count
            size //= shard_count
        if axes and axes[-1].role == role:
            axes[-1] = _Axis(axes[-1].size * size, role)
        elif size != 1:
            axes.append(_Axis(size, role))

    reshaped_leaves = [
        leaf.reshape([axis.size if axis.role.is_in_leaf[index] else 1 for axis in axes])
        for index, leaf in enumerate(leaves)
    ]
    retained_axes = tuple(index for index, axis in enumerate(axes) if axis.role.is_retained)
    sharded_axes = tuple(index for index, axis in enumerate(axes) if axis.role.is_sharded)
    return (
        jax.tree.unflatten(structure, reshaped_leaves),
        spec._replace(retained_axes=retained_axes),
        sharded_axes,
    )


def count_devices(batch: Batch) -> int:
    """Returns how many devices the compiler may shard `batch` over: 1 in a `shard_map`."""
    mesh = jax.typeof(batch.preds).sharding.mesh
    if mesh.empty:
        return jax.device_count()
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)
