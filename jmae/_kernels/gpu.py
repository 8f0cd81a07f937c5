"""Computes the totals on a GPU.

Many GPUs add float64 32 to 64 times slower than float32, so terms are summed in blocks first. The
compiler chooses the order within a block, so each sum tracks its rounding error. Groups are then
scattered in float64, by atomic additions.

Everything here is traced with x64 on. All the sums are float64, so they share one collective.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmae._base.arguments import Axes
from jmae._base.batch import Batch
from jmae._kernels import generic_reduction
from jmae._kernels.blocks import choose_block
from jmae._kernels.compensated_reduction import reduce_arrays, reduce_terms
from jmae._kernels.shards import split_shards
from jmae._kernels.terms import (
    ReductionSpec,
    Sums,
    compute_errors,
    compute_terms,
    convert_to_real_errors,
    get_bin_indices,
    get_id_axes,
    get_inclusion_mask,
    get_static_size,
)
from jmae._totals.compensated import SumAndError, two_sum

_LARGE_BATCH_SIZE = 2**13  # Below this size, one more kernel costs more than float64 does.
_BLOCK_SIZE = 512  # The rounding errors of this many terms need no compensation themselves.
# The block size where one thread sums each block. Shorter blocks occupy more threads.
_THREAD_BLOCK_SIZE = 128
_WARP_SIZE = 32  # The number of threads whose memory reads are coalesced.
_MAX_COPIES = 4096  # On an H100, 16 groups take 40% longer with 256.
_ELEMENTS_PER_SLOT = 256  # Keeps all the copies of a table of groups near 1% of the batch.


def compute_totals(batch: Batch, spec: ReductionSpec) -> Sums:
    if get_static_size(batch) < _LARGE_BATCH_SIZE:
        return generic_reduction.compute_totals(batch, spec)
    return _sum_grouped(batch, spec) if spec.num_groups else _sum_ungrouped(batch, spec)


def _sum_ungrouped(batch: Batch, spec: ReductionSpec) -> Sums:
    shape = spec.get_totals_shape(batch)
    batch, spec, sharded_axes = split_shards(batch, spec)
    shard_axes = tuple(axis for axis in sharded_axes if axis not in spec.retained_axes)
    sums = generic_reduction.compute_totals(
        batch, spec, functools.partial(_sum_terms, shard_axes=shard_axes)
    )
    return tuple(array.reshape(shape) for array in sums)


def _sum_grouped(batch: Batch, spec: ReductionSpec) -> Sums:
    shape = spec.get_totals_shape(batch)
    elements_per_copy = math.prod(shape) * _ELEMENTS_PER_SLOT
    copy_count = get_static_size(batch) // elements_per_copy
    # The batch is too small for copies, or has one id.
    if copy_count < 2 or not get_id_axes(batch):
        return generic_reduction.compute_totals(batch, spec)

    batch, spec, sharded_axes = split_shards(batch, spec, elements_per_copy)
    shard_axes = tuple(axis for axis in sharded_axes if axis not in spec.retained_axes)
    shard_count = math.prod(batch.preds.shape[axis] for axis in shard_axes)
    copies_per_shard = min(max(copy_count // shard_count, 1), _MAX_COPIES)
    sums = _scatter_copies(spec, copies_per_shard, shard_axes, batch)
    return tuple(array.reshape(shape) for array in sums)


def _sum_terms(batch: Batch, spec: ReductionSpec, shard_axes: Axes = ()) -> Sums:
    """Sums the axes that `spec` doesn't retain. No block spans several shards."""
    axes = spec.get_summed_axes(batch)
    *values, weights = compute_terms(batch, spec)
    count = generic_reduction.sum_weights(
        batch, spec, functools.partial(_sum_blocks, shard_axes=shard_axes)
    )
    if len(values) == 1:  # A single statistic has no intermediate array to share.
        return *_sum_blocks(tuple(values), axes, shard_axes), count

    def get_terms(errors: Array, weights: Array | None = None) -> Sums:
        return compute_terms(Batch(errors, weights=weights), spec)[:-1]

    errors = jnp.where(
        get_inclusion_mask(batch, spec),
        convert_to_real_errors(compute_errors(batch, spec), spec),
        0,
    )
    elements = (errors,) if batch.weights is None else jnp.broadcast_arrays(errors, weights)
    return *_sum_blocks(tuple(elements), axes, shard_axes, get_terms), count


def _sum_blocks(
    arrays: Sums, axes: Axes, shard_axes: Axes, get_terms: Callable[..., Sums] | None = None
) -> Sums:
    """Sums `arrays`, or `get_terms(*arrays)`: within blocks in their dtype, and then in float64."""
    intra_shard_axes = tuple(axis for axis in axes if axis not in shard_axes)
    retains_last_axis = arrays[0].ndim - 1 not in axes
    split_into_blocks = _split_for_threads if get_terms and retains_last_axis else _split_for_warps
    retained_axes = tuple(axis for axis in range(arrays[0].ndim) if axis not in axes)
    arrays, block_axes, retained_axes = split_into_blocks(arrays, intra_shard_axes, retained_axes)
    if get_terms is None:
        sums = reduce_arrays(arrays, block_axes, _add_compensated)
    else:
        sums = reduce_terms(get_terms, arrays, block_axes, _add_compensated)
    summed_axes = [axis for axis in range(arrays[0].ndim) if axis not in retained_axes]
    return tuple(
        jnp.expand_dims(array.astype(float), block_axes).sum(summed_axes) for array in sums
    )


def _add_compensated(a: SumAndError, b: SumAndError) -> SumAndError:
    total, rounding_error = two_sum(a[0], b[0])
    return total, rounding_error + (a[1] + b[1])


def _split_for_warps(
    arrays: Sums, summed_axes: Axes, retained_axes: Axes
) -> tuple[Sums, Axes, Axes]:
    """Returns the reshaped `arrays`, the axes of a block, and the renumbered `retained_axes`."""
    shape = arrays[0].shape
    block = choose_block(shape, summed_axes, _BLOCK_SIZE)
    if block.split_axis is None:
        return arrays, block.whole_axes, retained_axes
    block_count = math.ceil(shape[block.split_axis] / block.width)
    whole_axes = block.renumber_axes(block.whole_axes)
    new_retained_axes = block.renumber_axes(retained_axes)
    if len(shape) - 1 in retained_axes and shape[-1] < _WARP_SIZE:
        # Most threads would be idle. So each block takes every nth row instead of adjacent rows,
        # and the n blocks then form one wide retained axis.
        return (
            _split_axis(arrays, block.split_axis, block.width, block_count),
            (block.split_axis, *whole_axes),
            new_retained_axes,
        )
    return (
        _split_axis(arrays, block.split_axis, block_count, block.width),
        (block.split_axis + 1, *whole_axes),
        new_retained_axes,
    )


def _split_for_threads(
    arrays: Sums, summed_axes: Axes, retained_axes: Axes
) -> tuple[Sums, Axes, Axes]:
    """Replaces `_split_for_warps` for a reduce with many accumulators that retains the last axis.

    XLA's column reduction has shared memory for only two accumulators. With a retained axis between
    two summed ones, XLA assigns each block to one thread instead, which needs no shared memory.
    """
    shape = arrays[0].shape
    if math.prod(shape[axis] for axis in summed_axes) < _WARP_SIZE:  # XLA does that already.
        return arrays, summed_axes, retained_axes
    whole_axes, split_axis, width = choose_block(shape, summed_axes, _THREAD_BLOCK_SIZE // 2)
    if split_axis is None:
        split_axis = max(whole_axes, key=shape.__getitem__)
        whole_axes = tuple(axis for axis in whole_axes if axis != split_axis)
        width = math.ceil(shape[split_axis] / 4)
    arrays = _split_axis(
        arrays, split_axis, 2, 2, width, math.ceil(shape[split_axis] / (4 * width))
    )

    def renumber_axes(axes: Axes) -> Axes:
        return tuple(axis if axis < split_axis else axis + 3 for axis in axes)

    block_axes = (split_axis, split_axis + 2, *renumber_axes(whole_axes))
    return arrays, block_axes, renumber_axes(retained_axes)


def _split_axis(arrays: Sums, axis: int, *sizes: int) -> Sums:
    """Pads `axis` with zeros and reshapes it to `sizes`. XLA fuses both into the reduce."""
    shape = arrays[0].shape
    padding = [(0, 0)] * len(shape)
    padding[axis] = (0, math.prod(sizes) - shape[axis])
    new_shape = (*shape[:axis], *sizes, *shape[axis + 1 :])
    return tuple(jnp.pad(array, padding).reshape(new_shape) for array in arrays)


def _scatter_copies(spec: ReductionSpec, copy_count: int, shard_axes: Axes, batch: Batch) -> Sums:
    """Scatters into `copy_count` copies of the table, as atomic additions to one address serialize.

    Copy `c` of bin `b` is bin `b * copy_count + c` of a spec with more groups.
    """
    if shard_axes:
        return _scatter_each_shard(spec, copy_count, shard_axes, batch)
    ids = get_bin_indices(batch, spec)
    index_sums = sum(
        lax.broadcasted_iota(jnp.uint32, ids.shape, axis) for axis in get_id_axes(batch)
    )
    copy_indices = jnp.int32(index_sums % copy_count)  # Adjacent elements use different copies.
    copies_batch = batch._replace(groups=jnp.where(ids < 0, -1, ids * copy_count + copy_indices))
    copies_spec = spec._replace(num_groups=(spec.num_groups + 1) * copy_count)
    tables = generic_reduction.compute_totals(copies_batch, copies_spec, _sum_terms)
    return tuple(table[:-1].reshape(-1, copy_count, *table.shape[1:]).sum(1) for table in tables)


def _scatter_each_shard(
    spec: ReductionSpec, copy_count: int, shard_axes: Axes, batch: Batch
) -> Sums:
    """Scatters each shard into its own copies, and sums those before the cross-device sum."""
    axis, *other_axes = shard_axes

    def insert_placeholder_axis(array: Array) -> Array:
        # vmap removes the shard axis, and an axis of size 1 replaces it.
        shape = (*array.shape[:axis], batch.preds.shape[axis], *array.shape[axis + 1 :])
        return jnp.expand_dims(jnp.broadcast_to(array, shape), axis + 1)

    scatter_shard = functools.partial(_scatter_copies, spec, copy_count, tuple(other_axes))
    sums = jax.vmap(scatter_shard, axis)(jax.tree.map(insert_placeholder_axis, batch))
    return tuple(array.sum(0) for array in sums)
