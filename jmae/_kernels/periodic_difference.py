"""Subtracts whole periods from a difference, exactly, in JAX or in NumPy.

`fmod` does that, but is not vectorized, so this module uses long division. In float32, the period
is split into two halves of 12 bits, so the product of either half and a quotient of up to 12 bits
is exact. Each step subtracts such a multiple: of 2**22 periods, then of 2**11, then of one period.
"""

import math

import numpy as np
from jax import Array

from jmae._base.arrays import HostArray, get_array_namespace


def wrap_difference[ArrayT: (Array, HostArray)](
    high: ArrayT, rounding_error: ArrayT, period: float
) -> ArrayT:
    """Returns `high + rounding_error`, minus the multiple of `period` that is nearest to it.

    Exactly half a period keeps its sign. Beyond 2**34 periods, in float32, the result is NaN.
    """
    xp, float_info = get_array_namespace(high), np.finfo(high.dtype)
    rounded_period = float(high.dtype.type(period))
    quotient_bits = (float_info.nmant + 1) // 2
    # NumPy can inspect the values, and skip the steps whose quotient would be 0.
    max_magnitude = float(float_info.max)
    if xp is np:
        max_magnitude = min(max_magnitude, float(np.fmax.reduce(abs(high), None, initial=0)))

    wrapped = high
    if max_magnitude >= (limit := rounded_period * 2 ** (3 * quotient_bits - 2)):
        wrapped = xp.where(abs(high) < limit, high, np.nan)
    for step in (2, 1):
        if max_magnitude >= (period_multiple := rounded_period * 2 ** (step * (quotient_bits - 1))):
            wrapped = _subtract_multiple(
                wrapped, xp.trunc(_estimate_quotient(wrapped, period_multiple)), period_multiple
            )
    wrapped = _subtract_multiple(
        wrapped, xp.rint(_estimate_quotient(wrapped, rounded_period)), rounded_period
    )

    # Each period that was subtracted repeats the error of rounding `period`.
    if period != rounded_period:
        rounding_error = rounding_error - (high - wrapped) * (period / rounded_period - 1)
    wrapped = wrapped + rounding_error
    return _subtract_multiple(
        wrapped, xp.rint(_estimate_quotient(wrapped, rounded_period)), rounded_period
    )


def _estimate_quotient[ArrayT: (Array, HostArray)](value: ArrayT, divisor: float) -> ArrayT:
    """Returns `value / divisor`, biased toward zero so that rounding never overestimates it."""
    return value * ((1 - 2 * float(np.finfo(value.dtype).eps)) / divisor)


def _subtract_multiple[ArrayT: (Array, HostArray)](
    value: ArrayT, quotient: ArrayT, divisor: float
) -> ArrayT:
    """Returns `value - quotient * divisor`, with no rounding error."""
    half_bits = (np.finfo(value.dtype).nmant + 1) // 2
    fraction, exponent = math.frexp(divisor)
    divisor_high = math.ldexp(math.floor(fraction * 2**half_bits), exponent - half_bits)
    value = value - quotient * divisor_high
    remainder: ArrayT = (
        value if divisor_high == divisor else value - quotient * (divisor - divisor_high)
    )
    return remainder
