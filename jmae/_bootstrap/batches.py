"""Adds a batch to every replicate of a bootstrap, in compiled code.

A replicate counts each sample (an index of axis 0) a random number of times, which is its draw. The
replicate's totals are therefore the sum, over the samples, of the draw times the sample's totals:

1. The kernels sum each sample once, whatever the number of replicates.
2. The draws are generated for a few replicates at a time, and weight those sums.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmae._base import mesh
from jmae._base.arguments import Axes, AxisNames, Options, Shape
from jmae._base.arrays import AnyArray, DType
from jmae._base.batch import Batch, check_statistic_defined, make_checked_batch, reorder_outputs
from jmae._base.statistics import IDENTITY_STATISTIC
from jmae._bootstrap.draws import apply_draws, convert_to_threefry, make_cluster_key, map_over_draws
from jmae._bootstrap.replicates import propagate_nan
from jmae._bootstrap.samples import Samples
from jmae._kernels import sum_axes, sum_batch
from jmae._kernels.terms import get_id_axes
from jmae._totals.compensated import CompensatedSum
from jmae._totals.merge import accumulate_totals
from jmae._totals.unpacked_state import Leaves, make_batch_state

# A table of this many result elements per sample is cheap, even for samples of one element.
_SMALL_RESULT_COUNT = 8
# Up to this many groups, a matrix product per group is faster than a scatter per replicate.
_MAX_ONE_HOT_GROUPS = 16


class _SampleSums(NamedTuple):
    """A closure over the totals of each sample, which computes replicates from them."""

    # Maps draws of shape (samples, replicates) to totals of shape (replicates, *result, 2).
    compute_replicates: Callable[[Array], Array]
    size_per_replicate: int  # The number of values that `compute_replicates` holds in memory.


@jax.jit(static_argnums=(4, 5), inline=True)
def add_batch(
    estimate: Leaves,
    replicates: Leaves,
    key: Array,
    samples: Samples,
    options: Options,
    axis_names: AxisNames | None,
) -> Sequence[Leaves]:
    """Adds `samples` to `estimate` and to every replicate, and returns the new leaves of both."""
    jit_inputs, target, cluster_ids, is_valid = samples
    total, count, _ = estimate
    shape, dtype = total.shape, total.dtype
    batch, group_shape, retained_axes = make_checked_batch(jit_inputs, options, shape)
    check_statistic_defined(options.statistic, *jax.tree.leaves(jit_inputs[:2]))
    if batch.preds.size == 0:
        return [estimate, replicates]
    if target is None:
        key = make_cluster_key()
    else:
        device_axes = mesh.get_partitioning_axes(batch, mesh.get_device_axes(axis_names or ()))
        hashes = _hash_array(count), _hash_array(target.real, is_valid)
        key = _derive_batch_key(convert_to_threefry(key), hashes, device_axes)

    def compute_replicate_totals(key: Array, batch: Batch, cluster_ids: Array | None) -> Array:
        compute_replicates, size = _sum_samples(batch, options, group_shape, retained_axes, dtype)
        ids = jnp.arange(len(batch.preds), dtype=jnp.uint32) if cluster_ids is None else cluster_ids
        return map_over_draws(compute_replicates, key, ids, len(replicates[0]), size)

    totals_and_counts = mesh.call_as_auto(compute_replicate_totals, key, batch, cluster_ids)
    batch_totals = sum_batch(jit_inputs, options, (options.statistic,), shape, dtype)
    replicate_sums = []
    for index, estimate_sum in enumerate((batch_totals[0].total, batch_totals[0].weight)):
        sums = reorder_outputs(totals_and_counts[..., index].reshape(-1, *shape), jit_inputs.order)
        replicate_sums.append(CompensatedSum.from_rounded(propagate_nan(sums, estimate_sum)))
    batch_totals.append(make_batch_state(*replicate_sums))
    new_leaves, _ = accumulate_totals([estimate, replicates], batch_totals, axis_names)
    return new_leaves


def _derive_batch_key(key: Array, hashes: tuple[Array, Array], device_axes: AxisNames) -> Array:
    """Folds `hashes` and the device's index into `key`.

    Reusing draws for another batch or device would make the intervals far too narrow.
    """
    key = functools.reduce(jax.random.fold_in, hashes, key)
    return jax.random.fold_in(key, lax.axis_index(device_axes)) if device_axes else key


def _sum_samples(
    batch: Batch, options: Options, group_shape: Shape, retained_axes: Axes, dtype: DType
) -> _SampleSums:
    """Sums each sample's elements within each group, as they always share one draw."""
    inner_id_axes = tuple(axis for axis in get_id_axes(batch) if axis not in (0, *retained_axes))
    ids_per_sample = math.prod(batch.preds.shape[axis] for axis in inner_id_axes)
    num_groups = math.prod(group_shape)
    result_count = num_groups * math.prod(batch.preds.shape[axis] for axis in retained_axes)
    # A dense table per sample is fastest. In these cases it is not much larger than the sample.
    if num_groups <= ids_per_sample or result_count <= _SMALL_RESULT_COUNT:
        return _sum_samples_dense(batch, options, group_shape, retained_axes, dtype)
    if num_groups <= _MAX_ONE_HOT_GROUPS and get_id_axes(batch) == (0,):
        return _sum_samples_one_hot(batch, options, num_groups, retained_axes, dtype)
    return _sum_samples_sparse(batch, options, group_shape, inner_id_axes, retained_axes, dtype)


def _compute_total_and_count(
    batch: Batch, options: Options, group_shape: Shape, retained_axes: Axes, dtype: DType
) -> Array:
    """Returns the total and the count, stacked on a last axis."""
    statistics = (options.statistic,)
    (total,), count, _ = sum_axes(batch, options, statistics, group_shape, retained_axes, dtype)
    return jnp.stack([total, count], axis=-1)


def _sum_samples_dense(
    batch: Batch, options: Options, group_shape: Shape, retained_axes: Axes, dtype: DType
) -> _SampleSums:
    """Gives each sample a table of all the groups, so that a replicate is one matrix product."""
    tables = _compute_total_and_count(batch, options, group_shape, (0, *retained_axes), dtype)
    if group_shape:
        tables = tables.swapaxes(0, 1)  # The sample axis must precede the group axis.
    return _SampleSums(functools.partial(apply_draws, tables), len(tables))


def _sum_samples_one_hot(
    batch: Batch, options: Options, num_groups: int, retained_axes: Axes, dtype: DType
) -> _SampleSums:
    """Handles one group id per sample, by zeroing each group's draws for the other samples."""
    assert batch.groups is not None
    ungrouped_batch = batch._replace(groups=None)
    rows = _compute_total_and_count(ungrouped_batch, options, (), (0, *retained_axes), dtype)
    rows = jnp.where(jnp.isfinite(rows), rows, 0)  # 0 * NaN would make every group NaN.
    is_member = jax.nn.one_hot(batch.groups.reshape(-1), num_groups, dtype=bool)

    def compute_replicates(draws: Array) -> Array:
        draws_by_group = jnp.where(is_member[:, None, :], draws.astype(dtype)[:, :, None], 0)
        return apply_draws(rows, draws_by_group)

    return _SampleSums(compute_replicates, is_member.size)


def _sum_samples_sparse(
    batch: Batch,
    options: Options,
    group_shape: Shape,
    inner_id_axes: Axes,
    retained_axes: Axes,
    dtype: DType,
) -> _SampleSums:
    """Computes one row of sums per group id, which each replicate scatters into its groups.

    `inner_id_axes` are the summed axes along which the group ids vary within a sample.
    """
    assert batch.groups is not None
    row_axes = (0, *inner_id_axes, *retained_axes)
    row_rank = len(row_axes)
    rows = _compute_total_and_count(batch._replace(groups=None), options, (), row_axes, dtype)
    group_ids = jnp.moveaxis(batch.groups, row_axes, range(row_rank))
    group_ids = group_ids.reshape(group_ids.shape[:row_rank])

    def compute_replicates(draws: Array) -> Array:
        # The axes are `row_axes`, then the replicates, then the total and the count.
        draws = jnp.expand_dims(draws.astype(dtype), (*range(1, row_rank), -1))
        weighted_batch = Batch(draws * rows[..., None, :], groups=group_ids[..., None, None])
        output_axes = range(1 + len(inner_id_axes), row_rank)
        result_axes = (row_rank, *output_axes, row_rank + 1)
        group_sums = sum_axes(
            weighted_batch, Options(), (IDENTITY_STATISTIC,), group_shape, result_axes, dtype
        )
        return group_sums.totals[0].swapaxes(0, 1)

    return _SampleSums(compute_replicates, rows.size)


def _hash_array(values: AnyArray, is_valid: AnyArray | None = None) -> Array:
    """Returns a uint32 hash of the values and their indices, independent of sharding or padding."""
    bits = lax.stop_gradient(jnp.asarray(values)).astype(jnp.float32).view(jnp.uint32)
    for axis in range(bits.ndim):
        indices = lax.broadcasted_iota(bits.dtype, bits.shape, axis)
        # The multiplication mixes low bits into high bits, and the shift does the reverse.
        bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D + indices
    bits *= 0x297A2D39
    return (bits ^ (bits >> 15)).sum(dtype=jnp.uint32, where=is_valid)
