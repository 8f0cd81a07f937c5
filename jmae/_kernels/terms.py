"""Computes each element's contribution to the totals, for every kernel including NumPy's."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmae._base.arguments import Axes, Shape
from jmae._base.arrays import DType, get_array_namespace, intersect_masks, where
from jmae._base.batch import (
    NEGATIVE_WEIGHT_THRESHOLD,
    Batch,
    convert_ids_to_bins,
    has_weight,
    is_positive,
)
from jmae._base.statistics import DEFAULT_STATISTIC, STATISTICS
from jmae._kernels.casts import cast_array
from jmae._kernels.difference import compute_difference, get_working_dtype

type Sums = tuple[Array, ...]  # One array for each statistic, followed by one for the count.


class RoundedTotals(NamedTuple):
    """A batch's totals in the state's dtype."""

    totals: tuple[Array, ...]  # One for each statistic.
    count: Array  # type: ignore[assignment]
    count_rounding_error: Array  # The error of rounding the count to that dtype.


class ReductionSpec(NamedTuple):
    """The static parameters of a kernel.

    Grouped totals have shape `(num_groups + 1, *retained_sizes)`. Each index of the first axis is a
    bin: one for each group, and a last one that collects out-of-range ids.
    """

    retained_axes: Axes  # The axes that are not summed, in ascending order.
    num_groups: int  # 0 without groups.
    skip_missing: bool
    dtype: DType
    period: float | None = None
    statistics: tuple[str, ...] = (DEFAULT_STATISTIC,)
    is_differentiated: bool = False  # Whether the terms are traced for their derivative.
    one_hot: bool = False  # Whether the terms get a last axis with one entry per bin.

    def get_summed_axes(self, batch: Batch) -> Axes:
        return tuple(axis for axis in range(batch.preds.ndim) if axis not in self.retained_axes)

    def get_totals_shape(self, batch: Batch) -> Shape:
        output_shape = tuple(batch.preds.shape[axis] for axis in self.retained_axes)
        return (self.num_groups + 1, *output_shape) if self.num_groups else output_shape


def get_static_size(batch: Batch) -> int:
    """Returns the number of elements in `batch`, or 0 if it is symbolic, as in `jax.export`."""
    return 0 if jax.export.is_symbolic_dim(batch.preds.size) else batch.preds.size


def compute_terms(batch: Batch, spec: ReductionSpec) -> Sums:
    """Returns each element's weighted terms, followed by its weight, which may need broadcasting.

    If `batch.weights` is None, the weight is an int32 0 or 1, which is exact and faster to add.
    """
    errors = compute_errors(batch, spec)
    counts = get_inclusion_mask(batch, spec)
    weights = None if batch.weights is None else cast_array(batch.weights, spec.dtype)

    if spec.is_differentiated:
        # Selecting before any arithmetic keeps NaN and inf out of the gradient.
        if batch.groups is not None:
            counts &= get_bin_indices(batch, spec) >= 0
        if weights is not None:
            counts &= has_weight(weights)
            weights = jnp.where(counts, weights, 0)
        errors = jnp.where(counts, errors, 0)
    errors = convert_to_real_errors(errors, spec)

    if spec.one_hot:
        counts = counts[..., None] & encode_bins_one_hot(batch, spec)
        errors = errors[..., None]
        weights = None if weights is None else weights[..., None]
    unweighted_terms = [
        jnp.where(counts, STATISTICS[name].term(errors), 0) for name in spec.statistics
    ]
    counts = counts.astype(jnp.int32)
    if weights is None:
        return *unweighted_terms, counts
    weighted_terms = [apply_weights_to_errors(terms, counts, weights) for terms in unweighted_terms]
    return *weighted_terms, apply_weights_to_counts(counts, weights)


def compute_errors(batch: Batch, spec: ReductionSpec) -> Array:
    if batch.target is None:  # `preds` already holds the errors.
        return batch.preds
    dtypes = (
        array.dtype for array in (batch.preds, batch.target, batch.correction) if array is not None
    )
    dtype = get_working_dtype(spec.dtype, *dtypes)
    return compute_difference(batch.preds, batch.target, dtype, spec.period, batch.correction)


def convert_to_real_errors(errors: Array, spec: ReductionSpec) -> Array:
    """Casts `errors` to `spec.dtype`, after taking the modulus of complex ones."""
    return cast_array(abs(errors) if errors.dtype.kind == "c" else errors, spec.dtype)


def get_inclusion_mask(batch: Batch, spec: ReductionSpec) -> Array:
    """Returns booleans that broadcast to `batch`: False where an element is masked or missing."""
    xp = get_array_namespace(batch.preds)
    conditions = [cast_array(mask, np.dtype(bool)) for mask in batch.masks]
    if spec.skip_missing and batch.target is not None:
        conditions.append(~xp.isnan(batch.target))
    if not conditions:
        all_true: Array = xp.ones_like(batch.preds, bool, shape=(1,) * batch.preds.ndim)
        return all_true
    return functools.reduce(operator.and_, conditions)


def apply_weights_to_errors(errors: Array, counts: Array, weights: Array) -> Array:
    """Multiplies `errors`, or sums of them, by `weights`, which have the state's dtype."""
    return where(intersect_masks(counts != 0, is_positive(weights)), errors * weights, 0)


def apply_weights_to_counts(counts: Array, weights: Array) -> Array:
    """Multiplies `counts`, or sums of them, by `weights`. An invalid weight gives NaN."""
    checked_weights = where(
        weights > NEGATIVE_WEIGHT_THRESHOLD, where(is_positive(weights), weights, 0), np.nan
    )
    return where(counts != 0, checked_weights * cast_array(counts, weights.dtype), 0)


def get_bin_indices(batch: Batch, spec: ReductionSpec) -> Array:
    assert batch.groups is not None
    return convert_ids_to_bins(spec.num_groups, batch.groups).astype(jnp.int32)


def encode_bins_one_hot(batch: Batch, spec: ReductionSpec) -> Array:
    """Returns the one-hot encoding of `get_bin_indices` on a new last axis.

    It runs for every bin, so it uses only two operations for each element.
    """
    assert batch.groups is not None
    ids = batch.groups if batch.groups.dtype == jnp.int32 else get_bin_indices(batch, spec)
    bin_indices = lax.broadcasted_iota(jnp.uint32, (*ids.shape, spec.num_groups + 1), ids.ndim)
    # An id is in a bin if it exceeds the bin's index by at most `width`, which is 0 for a group's
    # bin. The last bin spans num_groups to 2**32 - 2, which is -2 as a uint32.
    width = jnp.where(bin_indices == spec.num_groups, np.uint32(2**32 - 2 - spec.num_groups), 0)
    return ids.astype(jnp.uint32)[..., None] - bin_indices <= width


def get_id_axes(batch: Batch) -> Axes:
    """Returns the axes along which `batch.groups` varies."""
    shape = () if batch.groups is None else batch.groups.shape
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


def get_row_spec(batch: Batch, spec: ReductionSpec) -> ReductionSpec:
    """Returns the spec of the reduction before a scatter, which leaves one row for each id."""
    return spec._replace(retained_axes=tuple(sorted({*spec.retained_axes, *get_id_axes(batch)})))
