"""Computes the float64 totals of host data in NumPy, with no compilation and no copy of the batch.

The batch is read one tile at a time, once for all the statistics. For each tile:

1. Terms that share one weight and one group id are summed, as along a circle of latitude.
2. Those sums are weighted, and summed over the axes on which the id is constant.
3. The remaining sums are added to their groups' rows of the table.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jmae._base.arguments import Axes, Shape
from jmae._base.arrays import HostArray, where
from jmae._base.batch import Batch, convert_ids_to_bins
from jmae._base.statistics import STATISTICS
from jmae._base.tiling import TILE_SIZE, Tile, iterate_tiles
from jmae._kernels.terms import (
    ReductionSpec,
    apply_weights_to_counts,
    apply_weights_to_errors,
    compute_errors,
    convert_to_real_errors,
    get_inclusion_mask,
)

_MIN_RUN_SIZE = 64  # NumPy is slow to sum shorter contiguous runs, as each run is one call.
# Up to this size, a vectorized sum is as accurate as a pairwise one, and twice as fast.
_MAX_EINSUM_SIZE = 384


def compute_totals(
    read_batch_tile: Callable[[Tile], Batch], preds: HostArray, spec: ReductionSpec
) -> HostArray:
    """Returns an array of each statistic's total followed by the count.

    Each has any groups on its first axis, followed by `spec.retained_axes`. `read_batch_tile`
    returns the batch for one tile of `preds`.
    """
    output_shape = tuple(preds.shape[axis] for axis in spec.retained_axes)
    # The groups are followed by one bin for out-of-range ids, and one for the id -1.
    bin_shape = (spec.num_groups + 2,) if spec.num_groups else ()
    table = np.zeros((len(spec.statistics) + 1, *bin_shape, *output_shape))
    # A scatter has several 64-bit temporaries. Without one, a larger tile fits in the cache.
    max_tile_size = TILE_SIZE if spec.num_groups else 16 * TILE_SIZE // max(preds.itemsize, 4)
    for tile in iterate_tiles(preds.shape, preds.strides, max_tile_size):
        batch = read_batch_tile(tile)
        rows = _sum_rows(batch, spec)
        if batch.groups is None:
            _add_rows(table, rows, tile, spec)
        else:
            _scatter_rows(table, rows, _compute_flat_indices(batch, tile, spec, preds.shape))
    if not spec.num_groups:
        return table
    if table[-1, -2].any():  # Elements with out-of-range ids could belong to any group.
        table[-1] = np.nan
    return table[:, :-2]


def _sum_rows(batch: Batch, spec: ReductionSpec) -> list[Any]:
    """Returns the totals for each group id and output. Summed axes are retained with size 1."""
    errors = convert_to_real_errors(compute_errors(batch, spec), spec)
    is_included: Any = np.array(True, ndmin=errors.ndim)
    if batch.masks:
        is_included = get_inclusion_mask(batch, spec)
        errors = where(is_included, errors, 0)

    summed_axes = _get_constant_axes(batch.groups, spec.get_summed_axes(batch))
    same_weight_axes = _get_constant_axes(batch.weights, summed_axes)
    sums = [
        _sum_over_axes(STATISTICS[name].term(errors), same_weight_axes) for name in spec.statistics
    ]
    # An array that broadcasts along a summed axis applies to every element of that axis.
    repeat_count = math.prod(
        [errors.shape[axis] for axis in same_weight_axes if is_included.shape[axis] == 1]
    )
    count = _sum_over_axes(is_included, same_weight_axes)
    count = count if repeat_count == 1 else count * repeat_count
    if batch.weights is None:
        return [*sums, count]
    weights = batch.weights.astype(spec.dtype, copy=False)
    if same_weight_axes and not all(np.isfinite(partial_sums).all() for partial_sums in sums):
        # An unweighted float32 sum may overflow where the weighted sum would not.
        sums = [
            _sum_over_axes(STATISTICS[name].term(errors).astype(float), same_weight_axes)
            for name in spec.statistics
        ]
    weighted = [apply_weights_to_errors(partial_sums, count, weights) for partial_sums in sums]
    return [
        _sum_over_axes(partial_sums, summed_axes)
        for partial_sums in (*weighted, apply_weights_to_counts(count, weights))
    ]


def _get_constant_axes(array: Any, axes: Axes) -> Axes:
    return axes if array is None else tuple(axis for axis in axes if array.shape[axis] == 1)


def _sum_over_axes(terms: Any, axes: Axes) -> Any:
    if terms.size == 1 or not (axes := tuple([axis for axis in axes if terms.shape[axis] > 1])):
        return terms
    sizes = [terms.shape[axis] for axis in axes]
    if math.prod(sizes) == terms.size:
        sum_elements: Any = np.count_nonzero if terms.dtype == bool else np.add.reduce
        return np.array(sum_elements(terms.ravel("K")), float, ndmin=terms.ndim)
    for axis, size in zip(axes, sizes, strict=True):
        if terms.strides[axis] == terms.itemsize and size >= _MIN_RUN_SIZE:
            return np.add.reduce(_sum_contiguous_axis(terms, axis), axes, float, keepdims=True)
    sums = np.tensordot(np.ones(sizes), terms.astype(float), (tuple(range(len(axes))), axes))
    return sums.reshape([1 if axis in axes else size for axis, size in enumerate(terms.shape)])


def _sum_contiguous_axis(terms: Any, axis: int) -> Any:
    """Sums `terms` over a contiguous `axis`, which is accurate even in float32."""
    if terms.dtype == bool or terms.shape[axis] > _MAX_EINSUM_SIZE:
        return np.add.reduce(terms, axis, keepdims=True)  # Pairwise summation.
    all_axes = list(range(terms.ndim))
    # Vectorized summation.
    sums = np.einsum(terms, all_axes, all_axes[:axis] + all_axes[axis + 1 :])
    return sums.reshape(*terms.shape[:axis], 1, *terms.shape[axis + 1 :])


def _add_rows(table: HostArray, rows: list[Any], tile: Tile, spec: ReductionSpec) -> None:
    output_slices: list[Any] = [tile[axis] for axis in spec.retained_axes]
    summed_index = tuple(
        [slice(None) if axis in spec.retained_axes else 0 for axis in range(len(tile))]
    )
    for column, row in enumerate(rows):
        table[column, *output_slices] += row[summed_index]


def _compute_flat_indices(batch: Batch, tile: Tile, spec: ReductionSpec, shape: Shape) -> Any:
    """Returns each row's index in the flattened table. A negative index counts from the end."""
    assert batch.groups is not None
    bins = convert_ids_to_bins(spec.num_groups, batch.groups)
    flat_indices: Any = bins.astype(np.intp, copy=False)
    for axis in spec.retained_axes:
        axis_indices = np.arange(*tile[axis].indices(shape[axis]))
        trailing_ones = (1,) * (len(shape) - axis - 1)
        flat_indices = flat_indices * shape[axis] + axis_indices.reshape(-1, *trailing_ones)
    return flat_indices


def _scatter_rows(table: HostArray, rows: list[Any], flat_indices: HostArray) -> None:
    # `np.add.at` is fast only for a scalar, or for flat arrays of the table's dtype.
    raveled_indices = flat_indices.ravel()
    for column, row in zip(table.reshape(len(table), -1), rows, strict=True):
        if row.size == 1:
            np.add.at(column, raveled_indices, float(row.item()))
        else:
            if row.shape != flat_indices.shape:
                row = np.broadcast_to(row, flat_indices.shape)
            np.add.at(column, raveled_indices, row.astype(float, order="C", copy=False).ravel())
