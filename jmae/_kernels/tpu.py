"""Computes the totals on a TPU, which has no float64.

Every sum tracks its rounding error, so it is accurate in any order. A scatter can't do that, so
groups are summed in one of two other ways. Both start from one row of sums for each id:

- With few groups, each row is broadcast to every bin, and is zeroed in all but its own.
- With many, the rows are sorted by id, and each run of equal ids is summed pairwise.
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
from jmae._kernels.compensated_reduction import reduce_arrays
from jmae._kernels.shards import split_shards
from jmae._kernels.terms import (
    ReductionSpec,
    Sums,
    encode_bins_one_hot,
    get_bin_indices,
    get_row_spec,
)
from jmae._totals.compensated import SumAndError, two_sum

_MAX_ONE_HOT_GROUPS = 32


def compute_totals(batch: Batch, spec: ReductionSpec) -> Sums:
    if not spec.num_groups or batch.preds.size == 0:
        return generic_reduction.compute_totals(
            batch, spec, functools.partial(generic_reduction.sum_terms, sum_arrays=_sum_compensated)
        )
    if spec.num_groups <= _MAX_ONE_HOT_GROUPS:
        return _sum_groups_one_hot(batch, spec)
    return _sum_groups_by_sorting(batch, spec)


def _sum_groups_one_hot(batch: Batch, spec: ReductionSpec) -> Sums:
    row_spec = get_row_spec(batch, spec)
    *row_totals, row_counts = generic_reduction.sum_terms(batch, row_spec, _sum_compensated)
    # The bins and the statistics are the first two axes, so the axes of the rows shift by two.
    summed_axes = tuple(
        2 + index
        for index, axis in enumerate(row_spec.retained_axes)
        if axis not in spec.retained_axes
    )

    def sum_by_bin(rows: Array, is_in_bin: Array) -> Sums:
        is_in_bin = jnp.moveaxis(is_in_bin.squeeze(row_spec.get_summed_axes(batch)), -1, 0)
        (table,) = _sum_compensated((jnp.where(is_in_bin[:, None], rows[None], 0),), summed_axes)
        return jnp.unstack(table, axis=1)

    # These two encodings are equal. If both sums shared one, XLA would materialize it for every
    # bin.
    is_equal = jax.nn.one_hot(get_bin_indices(batch, spec), spec.num_groups + 1, dtype=bool)
    count = sum_by_bin(row_counts[None], encode_bins_one_hot(batch, spec))
    return sum_by_bin(jnp.stack(row_totals), is_equal) + count


def _sum_groups_by_sorting(batch: Batch, spec: ReductionSpec) -> Sums:
    shape = spec.get_totals_shape(batch)
    batch, spec, sharded_axes = split_shards(batch, spec, min_shard_size=math.prod(shape))
    # Each output of each shard sorts its own rows, so no row is transferred between devices.
    independent_axes = tuple(sorted({*spec.retained_axes, *sharded_axes}))
    row_spec = get_row_spec(batch, spec._replace(retained_axes=independent_axes))
    row_sums = generic_reduction.sum_terms(batch, row_spec, _sum_compensated)
    ids = jnp.broadcast_to(
        get_bin_indices(batch, spec).squeeze(row_spec.get_summed_axes(batch)), row_sums[0].shape
    )

    def flatten_sort_axes(rows: Array) -> Array:
        """Moves `independent_axes` to the front, and flattens the other axes into one."""
        rows = jnp.moveaxis(
            rows,
            [row_spec.retained_axes.index(axis) for axis in independent_axes],
            range(len(independent_axes)),
        )
        return rows.reshape(*rows.shape[: len(independent_axes)], -1)

    sum_runs: Callable[..., Sums] = functools.partial(_sum_runs, spec.num_groups + 1)
    for _ in independent_axes:
        sum_runs = jax.vmap(sum_runs)
    tables = sum_runs(flatten_sort_axes(ids), tuple(map(flatten_sort_axes, row_sums)))
    shard_axes = tuple(
        index for index, axis in enumerate(independent_axes) if axis not in spec.retained_axes
    )
    return tuple(
        jnp.moveaxis(array, -1, 0).reshape(shape) for array in _sum_compensated(tables, shard_axes)
    )


def _sum_runs(num_bins: int, ids: Array, row_sums: Sums) -> Sums:
    """Returns the sums of `row_sums` for each of `num_bins` ids, by sorting and a segmented scan.

    In each step, every row adds the row that is `offset` before it if their ids are equal, and
    `offset` is then halved. The last row of each run of equal ids ends with that run's sums.
    Selecting confines a NaN to its own run.
    """
    ids, *sorted_sums = lax.sort((ids, *row_sums), is_stable=False)
    row_count = jnp.asarray(ids.shape[0], jnp.int32)
    row_indices, bin_indices = lax.iota(jnp.int32, ids.shape[0]), lax.iota(jnp.int32, num_bins)

    def add_shifted_rows(carry: tuple[Array, Array, Sums]) -> tuple[Array, Array, Sums]:
        offset, last_rows, sums = carry
        has_same_id = (row_indices >= offset) & (jnp.roll(ids, offset) == ids)
        sums = jax.tree.map(
            lambda array: array + jnp.where(has_same_id, jnp.roll(array, offset), 0), sums
        )
        # The same steps bisect for each run's last row, as jnp.searchsorted rejects a symbolic
        # length.
        candidate_rows = jnp.minimum(last_rows + offset, row_count - 1)
        offset //= 2
        last_rows = jnp.where(ids[candidate_rows] <= bin_indices, candidate_rows, last_rows)
        return offset, last_rows, sums

    highest_power_of_two = 1 << (31 - lax.clz(row_count))
    initial_carry = highest_power_of_two, jnp.zeros_like(ids, shape=num_bins), tuple(sorted_sums)
    _, last_rows, sums = lax.while_loop(lambda carry: carry[0] > 0, add_shifted_rows, initial_carry)
    has_run = ids[last_rows] == bin_indices
    return tuple(jnp.where(has_run, array[last_rows], 0) for array in sums)


def _sum_compensated(arrays: Sums, axes: Axes) -> Sums:
    """Sums `arrays` over `axes`, tracking rounding errors so that any order is accurate."""

    def add_compensated(a: SumAndError, b: SumAndError) -> SumAndError:
        total, rounding_error = two_sum(a[0], b[0])
        # Renormalize, or the rounding errors would themselves form a long uncompensated sum.
        rounding_error = jnp.where(jnp.isfinite(total), rounding_error + (a[1] + b[1]), 0)
        high = total + rounding_error
        return high, rounding_error - (high - total)

    # `int` is int64 only where x64 is on, as for a batch of 2**31 or more elements.
    arrays = tuple(array.astype(int) if array.dtype.kind == "i" else array for array in arrays)
    return reduce_arrays(arrays, axes, add_compensated)
