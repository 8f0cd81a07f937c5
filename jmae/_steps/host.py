"""Sums a batch that contains no JAX array, with NumPy."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jmae._base.arguments import Axes
from jmae._base.arrays import DType, HostArray
from jmae._base.batch import Batch, check_state_shape, check_statistic_defined, reorder_outputs
from jmae._base.errors import prefix_errors
from jmae._base.tiling import Tile, read_tile
from jmae._inputs.arrays import BatchArrays
from jmae._inputs.bad_values import check_values
from jmae._inputs.request import UpdateRequest
from jmae._kernels import host
from jmae._kernels.terms import ReductionSpec
from jmae._totals.unpacked_state import HostTotals


# Masked elements of `arrays` may be NaN or inf, so suppress NumPy's floating-point warnings.
@np.errstate(all="ignore")
def sum_on_host(same_batch_requests: Sequence[UpdateRequest], arrays: BatchArrays) -> HostArray:
    """Sums `arrays` for requests that differ only in their statistic.

    Returns:
        An array whose axis 0 has each request's total and then the count. Its other axes have the
        state's shape.
    """
    statistics = tuple([request.options.statistic for request in same_batch_requests])
    if "c" in (arrays.preds.dtype.kind, arrays.target.dtype.kind):
        for request, statistic in zip(same_batch_requests, statistics, strict=True):
            with prefix_errors(request.path):
                check_statistic_defined(statistic, arrays.preds, arrays.target)
    with prefix_errors(same_batch_requests[0].path):
        return _sum_arrays(same_batch_requests[0], arrays, statistics)


def split_by_statistic(totals: HostArray, dtype: DType) -> list[HostTotals]:
    """Splits the result of `sum_on_host` into one `HostTotals` for each statistic."""
    return [HostTotals(totals[index], totals[-1], dtype) for index in range(len(totals) - 1)]


def _sum_arrays(
    request: UpdateRequest, arrays: BatchArrays, statistics: tuple[str, ...]
) -> HostArray:
    preds, options, shape = np.asarray(arrays.preds), arrays.options, request.shape
    is_grouped = arrays.groups is not None
    group_shape, retained_axes = check_state_shape(preds.shape, is_grouped, options, shape)
    spec = ReductionSpec(
        retained_axes=tuple(sorted(retained_axes)),
        num_groups=math.prod(group_shape) if group_shape else 0,
        skip_missing=False,  # `arrays.present` already masks the missing values.
        dtype=request.dtype,
        period=options.period,
        statistics=statistics,
    )
    read_batch_tile = functools.partial(_read_batch_tile, arrays)
    totals = host.compute_totals(read_batch_tile, preds if preds.ndim else preds[None], spec)
    may_be_invalid = is_grouped or arrays.weights is not None
    if may_be_invalid and math.isnan(totals[-1].sum()):
        check_values(arrays, shape, request.dtype)  # Raises an error that names the invalid value.
    return arrange_outputs(totals, retained_axes, arrays.order).reshape(len(totals), *shape)


def arrange_outputs(
    totals: HostArray, retained_axes: Axes, output_order: tuple[HostArray, ...]
) -> HostArray:
    """Permutes the trailing axes of `totals`, and their labels, from data order to state order."""
    if len(retained_axes) > 1:
        leading_rank = totals.ndim - len(retained_axes)
        permutation = (leading_rank + sorted(retained_axes).index(axis) for axis in retained_axes)
        totals = totals.transpose(*range(leading_rank), *permutation)
    return reorder_outputs(totals, output_order)


def _read_batch_tile(arrays: BatchArrays, tile: Tile) -> Batch:
    sources: Any = arrays[:6]
    slices: list[Any] = [None if array is None else read_tile(array, tile) for array in sources]
    preds, target, mask, weights, groups, present = slices
    masks = [array for array in (mask, present) if array is not None]
    return Batch(preds, target, tuple(masks), weights, groups)
