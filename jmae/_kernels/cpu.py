"""Computes the totals of a large batch, in forms that XLA:CPU runs at memory bandwidth.

XLA:CPU materializes the operand of an ordinary sum or scatter, unless it is exactly `abs(a - b)`.
It does fuse elementwise operations, and the operands of a reduce with several results. So there are
three ways to read a batch only once:

- Blocks. One reduce sums short runs of terms in float32, and their sums are added in float64. This
  is fastest when the runs lie along the last axis, as each is then spread over the vector lanes.
- Folding. A loop adds slices of the batch elementwise, which suits any other layout.
- Chunks. For groups, a loop scatters as many rows at once as fit in the cache. A few groups are
  faster as one-hot terms, summed in blocks.

Everything here is traced with x64 on.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmae._base.arguments import Axes
from jmae._base.batch import Batch
from jmae._base.mesh import stack_on_last_axis
from jmae._kernels import generic_reduction
from jmae._kernels.blocks import choose_block
from jmae._kernels.shards import count_devices, split_shards
from jmae._kernels.terms import (
    ReductionSpec,
    Sums,
    apply_weights_to_counts,
    compute_terms,
    get_row_spec,
)

LARGE_BATCH_SIZE = 2**13  # From this size, temporaries cost more than extra kernels.
_BLOCK_SIZE = 512  # The terms that are summed in float32, across vector lanes, before float64.
_MIN_AXIS_SIZE = 64  # A shorter axis is not worth vectorizing or folding.
_FOLD_STEPS = 128  # Keeps the running sums near 1/500 of the batch, yet worth two threads.
_SLICES_PER_STEP = 4  # The slices that are read for each write of the running sums.
_SLICE_ALIGNMENT = 16  # A multiple of this width splits evenly over threads.
_MIN_RUN_SIZE = 256  # Shorter contiguous runs of a slice waste most of each memory read.
_MIN_SLICE_COUNT = 32  # For each statistic. Keeps the running sums within 3% of a float32 batch.
_MAX_ONE_HOT_GROUPS = 32  # Up to this, comparing each id with every group beats a scatter.
_CHUNK_ROWS = 2**14  # The rows in one scatter, which fit in the L2 cache.


def compute_totals(batch: Batch, spec: ReductionSpec) -> Sums:
    shape = spec.get_totals_shape(batch)
    # One-hot terms repeat the work on each element for every group, so that work must be minimal.
    non_group_leaves = jax.tree.leaves(batch._replace(groups=None))
    is_unweighted_float32 = batch.weights is None and all(
        leaf.dtype == jnp.float32 for leaf in non_group_leaves
    )
    one_hot = is_unweighted_float32 and _prefers_one_hot(batch, spec)

    batch, spec, sharded_axes = split_shards(batch, spec._replace(one_hot=one_hot))
    # Without the barrier, XLA moves the reshapes past the arithmetic, and then needs divisions to
    # compute each element's original index.
    batch = lax.optimization_barrier(batch)
    sum_batch = _scatter_chunks if spec.num_groups and not one_hot else _sum_by_shard
    sums = tuple(array.reshape(shape) for array in sum_batch(batch, spec, sharded_axes))

    # A gradient needs only the count, so XLA would reduce that alone, without fusion. XLA can't
    # prove that a count is never -inf, so this keeps two results of the reduce live.
    always_false = (sums[-1].astype(float) == -jnp.inf) & (sums[0] < 0)
    return tuple(jnp.where(always_false, 0, array) for array in sums)


def _prefers_one_hot(batch: Batch, spec: ReductionSpec) -> bool:
    has_id_per_element = batch.groups is not None and batch.groups.shape == batch.preds.shape
    return (
        has_id_per_element
        and spec.num_groups * len(spec.statistics) <= _MAX_ONE_HOT_GROUPS
        and not spec.retained_axes
    )


def _sum_by_shard(batch: Batch, spec: ReductionSpec, sharded_axes: Axes) -> Sums:
    """Sums each shard, then adds the shards with `sum`, as only that becomes an all-reduce."""
    retained_axes = tuple(sorted({*spec.retained_axes, *sharded_axes}))
    sum_shards = _sum_blocks if spec.one_hot else _sum_ungrouped
    sums = sum_shards(batch, spec._replace(retained_axes=retained_axes))
    shard_axes = [
        index for index, axis in enumerate(retained_axes) if axis not in spec.retained_axes
    ]
    return tuple(array.sum(shard_axes) for array in sums)


def _sum_ungrouped(batch: Batch, spec: ReductionSpec) -> Sums:
    axis = _choose_fold_axis(batch, spec)
    return _sum_blocks(batch, spec) if axis is None else _fold_along_axis(batch, spec, axis)


def _choose_fold_axis(batch: Batch, spec: ReductionSpec) -> int | None:
    """Returns the longest summed axis, or None if blocks are faster or it is too short to fold."""
    shape, summed_axes = batch.preds.shape, spec.get_summed_axes(batch)
    longest_axis = max(summed_axes, key=shape.__getitem__, default=None)
    if (
        longest_axis is None
        or shape[longest_axis] < _MIN_AXIS_SIZE
        or _is_vectorizable(batch, summed_axes)
    ):
        return None
    return longest_axis


def _is_vectorizable(batch: Batch, summed_axes: Axes) -> bool:
    """Returns whether `summed_axes` include a contiguous run that is long enough to vectorize."""
    return batch.preds.ndim - 1 in summed_axes and batch.preds.shape[-1] >= _MIN_AXIS_SIZE


def _sum_blocks(batch: Batch, spec: ReductionSpec) -> Sums:
    """Sums blocks of at most `_BLOCK_SIZE` terms in one fused pass, and then the blocks' sums."""
    shape, summed_axes = batch.preds.shape, spec.get_summed_axes(batch)
    max_block_size = _BLOCK_SIZE
    if batch.weights is not None and _is_vectorizable(batch, summed_axes):
        if batch.weights.shape[-1] == 1:
            summed_axes = summed_axes[-1:]  # With one weight, a block has a faster integer count.
        else:
            max_block_size //= 2  # The rounding error of the count adds to that of the total.
    block = choose_block(shape, summed_axes, max_block_size)
    if block.split_axis is None:
        return _sum_fused(batch, spec, block.whole_axes)

    block_axes = (block.split_axis, *block.whole_axes)
    remainder_size = shape[block.split_axis] % block.width
    divisible_size = shape[block.split_axis] - remainder_size
    blocks = jax.tree.map(
        block.split_array, _slice_batch(batch, block.split_axis, 0, divisible_size)
    )
    blocks_spec = spec._replace(retained_axes=block.renumber_axes(spec.retained_axes))
    result = _sum_fused(blocks, blocks_spec, block.renumber_axes(block_axes))
    if remainder_size:
        remainder = _slice_batch(batch, block.split_axis, divisible_size, remainder_size)
        return _add_sums(result, _sum_fused(remainder, spec, block_axes))
    return result


def _sum_fused(batch: Batch, spec: ReductionSpec, block_axes: Axes) -> Sums:
    """Sums `block_axes` while reading `batch`, and the other summed axes afterwards."""
    weights, terms = batch.weights, compute_terms(batch, spec)
    # A weight that a whole block shares is applied after counting, so that the count is an integer
    # sum. The errors are weighted first, as their unweighted sum could overflow despite a small
    # weight.
    defers_weights = weights is not None and all(weights.shape[axis] == 1 for axis in block_axes)
    if defers_weights:
        terms = *terms[:-1], compute_terms(batch._replace(weights=None), spec)[-1]
    # Without vector lanes, one sequence of float32 additions would accumulate too much error.
    is_vectorized = _is_vectorizable(batch, block_axes)
    block_sums = (
        _sum_vectorized(terms, block_axes)
        if is_vectorized
        else _sum_variadic(_widen_floats(terms), block_axes)
    )
    *sums, count = (jnp.expand_dims(array, block_axes) for array in block_sums)
    if weights is not None and defers_weights:
        count = apply_weights_to_counts(count, weights.astype(spec.dtype))
    return _reduce_partial_sums((*sums, count), spec.get_summed_axes(batch))


def _fold_along_axis(batch: Batch, spec: ReductionSpec, axis: int) -> Sums:
    """Adds slices of `axis` elementwise, which reads memory sequentially for any retained axes."""
    size, summed_axes = batch.preds.shape[axis], spec.get_summed_axes(batch)
    width = _choose_slice_width(batch, spec, axis)
    stride = width * _SLICES_PER_STEP
    # A flattened slice of any other size may lose its vectorization when it is split over threads.
    is_aligned = width % _SLICE_ALIGNMENT == 0
    flat_batch, row_size = _flatten_rows(batch, axis) if is_aligned else (batch, 1)

    def add_slices(index: Array, running_sums: Sums) -> Sums:
        starts = (index * stride + slice_index * width for slice_index in range(_SLICES_PER_STEP))
        slice_terms = (
            compute_terms(_slice_batch(flat_batch, axis, start * row_size, width * row_size), spec)
            for start in starts
        )
        return _add_sums(running_sums, stack_totals(functools.reduce(_add_sums, slice_terms)))

    def stack_totals(sums: Sums) -> Sums:
        # Stacked in one array, the statistics need only one kernel in each step.
        return _widen_floats((jnp.stack(sums[:-1]), sums[-1]))

    def make_zeros(source: Batch, slice_size: int) -> Sums:
        terms = compute_terms(_slice_batch(source, axis, 0, slice_size), spec)
        return tuple(map(jnp.zeros_like, stack_totals(terms)))

    sums = lax.fori_loop(0, size // stride, add_slices, make_zeros(flat_batch, width * row_size))
    stacked, count = map(jnp.reshape, sums, map(jnp.shape, make_zeros(batch, width)))
    result = _reduce_partial_sums((*jnp.unstack(stacked), count), summed_axes)
    if remainder_size := size % stride:
        remainder = _slice_batch(batch, axis, size - remainder_size, remainder_size)
        return _add_sums(result, _sum_fused(remainder, spec, summed_axes))
    return result


def _choose_slice_width(batch: Batch, spec: ReductionSpec, axis: int) -> int:
    """Returns how many indices of `axis` each slice of a fold spans."""
    shape, size = batch.preds.shape, batch.preds.shape[axis]
    # Each index of the leading axes, such as a member of a `vmap`, needs a long contiguous run.
    run_width = min(
        _MIN_RUN_SIZE // math.prod(shape[axis + 1 :]),
        size // (_MIN_SLICE_COUNT * len(spec.statistics)),
    )
    # A slice vectorizes best when it splits evenly over threads, and not along its last axis.
    is_one_row = size == math.prod(shape[:-1])
    width = max(2 if is_one_row else 1, run_width, size // (_FOLD_STEPS * _SLICES_PER_STEP))
    alignment = min(_SLICE_ALIGNMENT, 1 << (width.bit_length() - 1))
    return width - width % alignment


def _flatten_rows(batch: Batch, axis: int) -> tuple[Batch, int]:
    """Merges the axes after `axis` into it if possible, as XLA vectorizes short rows poorly.

    Returns the batch, and the number of its elements for each original index on `axis`.
    """
    trailing_shape = batch.preds.shape[axis:]
    mergeable_shapes = trailing_shape, (1,) * len(trailing_shape)
    is_mergeable = all(leaf.shape[axis:] in mergeable_shapes for leaf in jax.tree.leaves(batch))
    if not is_mergeable or count_devices(batch) > 1:  # A later axis may be sharded.
        return batch, 1
    flat_batch = jax.tree.map(lambda leaf: lax.collapse(leaf, axis), batch)
    return flat_batch, math.prod(trailing_shape[1:])


def _scatter_chunks(batch: Batch, spec: ReductionSpec, sharded_axes: Axes) -> Sums:
    # All the sums share one scatter. Two are fastest as one complex number, and more as a row.
    sum_count = len(spec.statistics) + 1
    is_pair = sum_count == 2

    def pack_row(sums: Sums) -> Array:
        sums = tuple(array.astype(float) for array in sums)
        return lax.complex(*sums) if is_pair else stack_on_last_axis(*sums)

    def scatter_chunk(table: Array, chunk: Batch) -> Array:
        return generic_reduction.scatter_rows(
            table, pack_row(_sum_ungrouped(chunk, get_row_spec(chunk, spec))), chunk, spec
        )

    # With its own ids, each shard scatters its row sums before any cross-device communication.
    assert batch.groups is not None
    shape = batch.preds.shape
    ids_shape = [
        shape[axis_index] if axis_index in sharded_axes else size
        for axis_index, size in enumerate(batch.groups.shape)
    ]
    batch = batch._replace(groups=jnp.broadcast_to(batch.groups, ids_shape))

    dtype, row_shape = (complex, ()) if is_pair else (float, (sum_count,))
    table = generic_reduction.make_empty_table(batch, spec, dtype, *row_shape)
    row_spec = get_row_spec(batch, spec)
    row_count = math.prod(shape[axis] for axis in row_spec.retained_axes)
    candidate_axes = [
        axis for axis in row_spec.retained_axes if axis not in (*spec.retained_axes, *sharded_axes)
    ]
    # A fold leaves few rows, and would have to copy each chunk to loop over it.
    if (
        row_count <= _CHUNK_ROWS
        or not candidate_axes
        or _choose_fold_axis(batch, row_spec) is not None
    ):
        table = scatter_chunk(table, batch)
    else:
        axis = max(candidate_axes, key=shape.__getitem__)
        width = max(1, shape[axis] * _CHUNK_ROWS // row_count)
        step_count, remainder_size = divmod(shape[axis], width)

        def scatter_step(index: Array, table: Array) -> Array:
            return scatter_chunk(table, _slice_batch(batch, axis, index * width, width))

        table = lax.fori_loop(0, step_count, scatter_step, table)
        if remainder_size:
            table = scatter_chunk(
                table, _slice_batch(batch, axis, step_count * width, remainder_size)
            )
    columns = (table.real, table.imag) if is_pair else jnp.unstack(table, axis=-1)
    return tuple(generic_reduction.restore_output_order(column, batch, spec) for column in columns)


def _slice_batch(batch: Batch, axis: int, start: int | Array, size: int) -> Batch:
    def slice_leaf(leaf: Array) -> Array:
        if leaf.shape[axis] == 1:
            return leaf
        return lax.dynamic_slice_in_dim(leaf, start, size, axis, allow_negative_indices=False)

    if not isinstance(start, int):
        # XLA:CPU widens bfloat16 before it slices, and would hoist that out of the loop for the
        # whole array. A dependency on the loop index keeps the widening fused.
        batch, start = lax.optimization_barrier((batch, start))
    sliced: Batch = jax.tree.map(slice_leaf, batch)
    return sliced


def _add_sums(a: Sums, b: Sums) -> Sums:
    return tuple(map(operator.add, a, b))


def _widen_floats(sums: Sums) -> Sums:
    return tuple(array if array.dtype == jnp.int32 else array.astype(float) for array in sums)


def _sum_variadic(arrays: Sums, axes: Axes) -> Sums:
    arrays = tuple(jnp.broadcast_to(array, arrays[0].shape) for array in arrays)
    zeros = tuple(np.zeros((), array.dtype) for array in arrays)
    sums: Sums = lax.reduce(arrays, zeros, _add_sums, sorted(axes)) if axes else arrays
    return sums


def _sum_vectorized(arrays: Sums, axes: Axes) -> Sums:
    """Sums `arrays` over `axes` with one float addition, as XLA vectorizes no reducer with more.

    The float arrays share that addition as a new last axis. Each block is then read from the L1
    cache for all but the first of them.
    """
    if arrays[-1].dtype != jnp.int32:
        # XLA fuses only a reduce with several results, so this adds one and keeps it live.
        is_nonzero = jnp.int32(arrays[-1] != 0)
        *totals, weight, nonzero_count = _sum_vectorized((*arrays, is_nonzero), axes)
        return *totals, jnp.where(nonzero_count == 0, 0, weight)
    *values, count = (array[..., None] for array in arrays)
    shape = (*values[0].shape[:-1], len(values))
    array_index = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    stacked = values[0]
    for index, value in enumerate(values[1:], 1):
        stacked = jnp.where(array_index == index, value, stacked)
    sums, count = _sum_variadic((stacked, count), axes)
    return *jnp.unstack(sums, axis=-1), count[..., 0]


def _reduce_partial_sums(sums: Sums, axes: Axes) -> Sums:
    """Sums `sums` over `axes` in 64 bits, in one kernel. Each separate `sum` would need three."""
    return _sum_variadic(
        tuple(array.astype(int if array.dtype.kind == "i" else float) for array in sums), axes
    )
