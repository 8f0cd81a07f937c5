"""Computes the totals with ordinary sums in float64, as float32 is too imprecise for long sums.

Nothing here reshapes data, so any sharding is preserved. `float` is float64 wherever x64 is on.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jmae._base.arguments import Axes
from jmae._base.batch import Batch
from jmae._base.mesh import stack_on_last_axis
from jmae._kernels.terms import (
    ReductionSpec,
    Sums,
    compute_terms,
    get_bin_indices,
    get_id_axes,
    get_row_spec,
)

type SumFunction = Callable[[Sums, Axes], Sums]  # Sums arrays of one shape over the same axes.


def _sum_in_widest_float(arrays: Sums, axes: Axes) -> Sums:
    return tuple(array.astype(float).sum(axes) for array in arrays)


def sum_terms(
    batch: Batch, spec: ReductionSpec, sum_arrays: SumFunction = _sum_in_widest_float
) -> Sums:
    *values, weights = compute_terms(batch, spec)
    summed_axes = spec.get_summed_axes(batch)
    if weights.shape == batch.preds.shape:
        return sum_arrays((*values, weights), summed_axes)
    return *sum_arrays(tuple(values), summed_axes), sum_weights(batch, spec, sum_arrays)


def sum_weights(batch: Batch, spec: ReductionSpec, sum_arrays: SumFunction) -> Array:
    """Returns only the count, without broadcasting the mask or the weights to the batch's shape."""
    weights = compute_terms(batch, spec)[-1]
    shape, axes = batch.preds.shape, spec.get_summed_axes(batch)
    if batch.preds.size == 0:  # No weight applies, so a NaN weight must not propagate.
        weights = jnp.broadcast_to(weights, shape)
    (count,) = sum_arrays((weights,), axes)
    # A weight that broadcasts along a summed axis applies to every element of that axis.
    repeat_count = math.prod(shape[axis] for axis in axes if weights.shape[axis] == 1)
    count *= jnp.asarray(repeat_count, count.dtype)
    return jnp.broadcast_to(count, [shape[axis] for axis in spec.retained_axes])


def compute_totals(
    batch: Batch, spec: ReductionSpec, sum_rows: Callable[[Batch, ReductionSpec], Sums] = sum_terms
) -> Sums:
    """Returns the totals of `batch`. `sum_rows` sums a spec's summed axes, and ignores groups."""
    if not spec.num_groups:
        return sum_rows(batch, spec)
    # Stacked on a last axis, all the sums share one scatter, which reads the batch once.
    row_sums = [array.astype(float) for array in sum_rows(batch, get_row_spec(batch, spec))]
    table = make_empty_table(batch, spec, float, len(row_sums))
    table = scatter_rows(table, stack_on_last_axis(*row_sums), batch, spec)
    return tuple(
        restore_output_order(column, batch, spec) for column in jnp.unstack(table, axis=-1)
    )


def compute_narrow_totals(batch: Batch, spec: ReductionSpec) -> Sums:
    """Returns the totals on other platforms, without widening the terms.

    Apple's platform has no float64, and supports only reducers of one operation.
    """

    def sum_in_own_dtype(arrays: Sums, axes: Axes) -> Sums:
        return tuple(array.sum(axes) for array in arrays)

    return compute_totals(batch, spec, functools.partial(sum_terms, sum_arrays=sum_in_own_dtype))


def sum_linearly(batch: Batch, spec: ReductionSpec) -> Array:
    """Returns the total of `batch.preds`, in a form whose transpose is a broadcast or a gather."""
    rows = batch.preds.sum(get_row_spec(batch, spec).get_summed_axes(batch))
    if not spec.num_groups:
        return rows
    # The terms that belong to no group are already zero, so their ids can be clipped.
    table = scatter_rows(make_empty_table(batch, spec, spec.dtype), rows, batch, spec, mode="clip")
    # The transpose of this gather is a small scatter, which XLA can't fuse. Without it, the table's
    # gradient would be recomputed for every element of the batch.
    return restore_output_order(table[jnp.arange(spec.num_groups)], batch, spec)


def _sort_id_axes_first(batch: Batch, axes: Axes) -> list[int]:
    """Moves the `axes` on which the ids are constant to the end, so a scatter adds whole rows."""
    return sorted(axes, key=lambda axis: axis not in get_id_axes(batch))


def make_empty_table(
    batch: Batch, spec: ReductionSpec, dtype: DTypeLike, *trailing_sizes: int
) -> Array:
    """Returns zeros of shape `(bins, *outputs, *trailing_sizes)` for `scatter_rows` to add to."""
    output_sizes = (
        batch.preds.shape[axis] for axis in _sort_id_axes_first(batch, spec.retained_axes)
    )
    return jnp.zeros_like(
        batch.preds, dtype, shape=(spec.num_groups + 1, *output_sizes, *trailing_sizes)
    )


def scatter_rows(
    table: Array, rows: Array, batch: Batch, spec: ReductionSpec, mode: str = "drop"
) -> Array:
    """Adds `rows`, the sums for `get_row_spec(batch, spec)`, to a `table` of bins and outputs."""
    id_axes = get_id_axes(batch)
    row_axes = get_row_spec(batch, spec).retained_axes
    permutation = [row_axes.index(axis) for axis in _sort_id_axes_first(batch, row_axes)]
    rows = rows.astype(table.dtype).transpose(*permutation, *range(len(permutation), rows.ndim))

    constant_axes = [axis for axis in range(batch.preds.ndim) if axis not in id_axes]
    ids = get_bin_indices(batch, spec).squeeze(constant_axes)
    # Where the ids vary along an output axis, each row keeps its index on that axis. Declaring it
    # as a batching dimension lets the compiler leave the axis sharded.
    batching_axes = tuple(index for index, axis in enumerate(id_axes) if axis in spec.retained_axes)
    dimension_numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(ids.ndim, rows.ndim)),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
        operand_batching_dims=tuple(range(1, 1 + len(batching_axes))),
        scatter_indices_batching_dims=batching_axes,
    )
    return lax.scatter_add(table, ids[..., None], rows, dimension_numbers, mode=mode)


def restore_output_order(table: Array, batch: Batch, spec: ReductionSpec) -> Array:
    """Transposes the output axes of `table` back to their order in `batch`."""
    table_axes = _sort_id_axes_first(batch, spec.retained_axes)
    return table.transpose(0, *(1 + table_axes.index(axis) for axis in spec.retained_axes))
