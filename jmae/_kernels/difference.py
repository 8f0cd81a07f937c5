"""Computes `preds - target` for every pair of dtypes, in JAX or in NumPy.

The difference of two large, close values is lost if either is rounded first. So a value that the
working dtype can't represent is split into a high part and a small low part. The high parts are
subtracted first, which is exact where they are close, and the low parts are added afterwards.
"""

import functools

import numpy as np
from jax import Array, lax

from jmae._base.arrays import DType, HostArray
from jmae._base.batch import Batch
from jmae._kernels.casts import cast_array
from jmae._kernels.periodic_difference import wrap_difference
from jmae._totals.compensated import two_sum


@functools.cache
def get_working_dtype(min_dtype: DType, *dtypes: DType) -> DType:
    """Returns the dtype to subtract in: at least `min_dtype`, and exact for the float `dtypes`."""
    working_dtype = np.dtype(min_dtype)
    for dtype in dtypes:
        if dtype.kind in "fc" and dtype.itemsize >= 4:
            working_dtype = np.promote_types(working_dtype, dtype)
        elif dtype.itemsize == 8:
            working_dtype = np.promote_types(working_dtype, np.float64)
    return working_dtype


@functools.cache
def _count_excess_bits(source_dtype: DType, dtype: DType) -> int:
    """Returns how many more bits an integer `source_dtype` has than the significand of `dtype`."""
    if source_dtype.kind not in "iu":
        return 0
    return max(0, 8 * source_dtype.itemsize - (np.finfo(dtype).nmant + 1))


def _split_exactly[ArrayT: (Array, HostArray)](
    array: ArrayT, dtype: DType
) -> tuple[ArrayT, ArrayT | None]:
    """Returns high and low parts that are exact in `dtype` and sum to `array`. None means 0."""
    if array.dtype == dtype:
        return array, None
    if not (excess_bits := _count_excess_bits(array.dtype, dtype)):
        return cast_array(array, dtype), None
    # Rounding toward zero keeps the high part near `array` or at 0, so that subtracting a nearby
    # float from it is exact.
    low = array & (2**excess_bits - 1)
    if array.dtype.kind == "i":
        rounds_up = (array < 0) & (low != 0)
        low = low - (rounds_up.astype(array.dtype) << excess_bits)
    return (array - low).astype(dtype), low.astype(dtype)


def hide_constants(batch: Batch, dtype: DType, period: float | None) -> Batch:
    """Keeps XLA from reassociating the operations of `compute_difference`, if it has several.

    If `target` is a constant of a jitted function, XLA rewrites `(preds - target) + correction` as
    `preds - (target - correction)`, which loses `correction` to rounding.
    """
    if batch.target is None:
        return batch
    source_dtypes = batch.preds.dtype, batch.target.dtype
    has_wide_integers = any(
        _count_excess_bits(source_dtype, get_working_dtype(dtype, *source_dtypes))
        for source_dtype in source_dtypes
    )
    if period is None and batch.correction is None and not has_wide_integers:
        return batch
    operands = batch.preds, batch.target, batch.correction
    preds, target, correction = lax.optimization_barrier(operands)
    return batch._replace(preds=preds, target=target, correction=correction)


def compute_difference[ArrayT: (Array, HostArray)](
    preds: ArrayT,
    target: ArrayT,
    dtype: DType,
    period: float | None = None,
    correction: ArrayT | None = None,
) -> ArrayT:
    """Returns `preds - target + correction` in `dtype`, wrapped to `period` unless that is None.

    Integer operands don't overflow, and no operand is rounded before the subtraction.
    """
    preds, low = _split_exactly(preds, dtype)
    target, target_low = _split_exactly(target, dtype)
    if target_low is not None:
        low = -target_low if low is None else low - target_low
    low_terms = [term.astype(dtype) for term in (low, correction) if term is not None]
    if period is None:
        return sum(low_terms, preds - target)
    if dtype.kind == "c":
        raise TypeError(
            f"period needs real data, but period={period} and preds or target is complex. "
            "Pass its angle, as np.angle computes."
        )

    # 359.9 - 0.1 wraps to a small value, so the subtraction's rounding error is significant. It is
    # added back after the whole periods are removed.
    high, rounding_error = two_sum(preds, -target)
    for term in low_terms:
        high, addition_error = two_sum(high, term)
        rounding_error += addition_error
    return wrap_difference(high, rounding_error, period)
