"""Compensated summation, which tracks the rounding error of each addition.

float32 has a 24-bit significand, so small batches soon stop changing a running total. Each total is
therefore a `CompensatedSum`: its rounded value and its rounding error.

`add_compensated` adds two of those. A collective or a sum over an axis supports only ordinary
addition. For those, `split_into_limbs` splits a total into limbs with few enough bits that an
ordinary sum is exact, and `combine_limbs` recombines the summed limbs.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmae._base.arguments import Axes
from jmae._base.arrays import DType, HostArray, get_array_namespace, stop_gradient, where

_FRACTION_BITS = 23  # The bits of a float32 significand after its leading 1.
_EXPONENT_BIAS = 127
_LIMB_BITS = 11  # This leaves 13 of float32's 24 bits free, so 2**13 limbs sum exactly.
_LANE_COUNT = 4

type SumAndError = tuple[Array, Array]  # A `CompensatedSum` as `lax.reduce` takes it.


class CompensatedSum(NamedTuple):
    """A sum and its rounding error. Gradients flow through `rounded` only."""

    rounded: Array
    rounding_error: Array

    @classmethod
    def from_rounded(cls, value: Array) -> "CompensatedSum":
        return cls(value, get_array_namespace(value).zeros_like(value))

    @classmethod
    def from_exact(cls, exact: Any, dtype: DType) -> "CompensatedSum":
        """Rounds `exact` to `dtype`. This is the inverse of `to_widest_float`."""
        rounded = exact.astype(dtype)
        if get_array_namespace(exact) is jnp:
            return cls.from_rounded(rounded)
        rounding_error: Any = where(np.isfinite(rounded), exact - rounded, 0)
        return cls(rounded, rounding_error.astype(dtype))

    def to_widest_float(self) -> Any:
        """Returns the float64 sum of both fields in NumPy, or `rounded` in JAX.

        JAX may have no float64.
        """
        if get_array_namespace(self.rounded) is jnp:
            return self.rounded
        return np.add(*self, dtype=np.float64)


def two_sum[ArrayT: (Array, HostArray)](a: ArrayT, b: ArrayT) -> tuple[ArrayT, ArrayT]:
    """Returns `a + b` and its exact rounding error, by the 2Sum algorithm."""
    total = a + b
    rounded_b = total - a
    return total, (a - (total - rounded_b)) + (b - rounded_b)


def add_compensated(a: CompensatedSum, b: CompensatedSum) -> CompensatedSum:
    """Adds `a` and `b` with about twice the precision of their dtype."""
    rounded = a.rounded + b.rounded
    is_finite = get_array_namespace(rounded).isfinite(rounded)

    def zero_unless_finite(value: Array) -> Array:
        # Selecting keeps an infinite total from turning into NaN. It also hides a constant
        # operand from XLA, which would simplify the rounding error to zero.
        return where(is_finite, stop_gradient(value), 0)

    total, addition_error = two_sum(zero_unless_finite(a.rounded), zero_unless_finite(b.rounded))
    rounding_error = zero_unless_finite(a.rounding_error + b.rounding_error) + addition_error
    # Renormalize: `rounded` absorbs as much of `rounding_error` as it can represent.
    absorbed_error = (total + rounding_error) - total
    return CompensatedSum(rounded + rounding_error, rounding_error - absorbed_error)


def sum_over_axes(total: CompensatedSum, axes: Axes) -> CompensatedSum:
    if get_array_namespace(total.rounded) is jnp:
        return combine_limbs(split_into_limbs(total).sum(axes))
    # NumPy sums in float64, which is precise enough without limbs.
    return CompensatedSum.from_exact(total.to_widest_float().sum(axes), total.rounded.dtype)


def split_into_limbs(total: CompensatedSum) -> Array:
    """Splits `total` into limbs, on a new last axis, that an ordinary sum adds exactly.

    Every total is split at the same absolute bit positions, as in multiple-precision arithmetic.
    Limb `i` goes to index `i % 4` of the new axis, its lane. Limbs that share a lane either align
    or differ by more than the dtype's precision. So the devices need no common scale, which would
    cost a second collective.
    """
    if total.rounded.dtype == jnp.float64:  # It is precise enough, and a TPU can't split it.
        return jnp.stack(total, axis=-1)
    return _split_float32(total.rounded) + _split_float32(lax.stop_gradient(total.rounding_error))


def combine_limbs(limbs: Array) -> CompensatedSum:
    """Recombines summed `limbs`. This is the inverse of `split_into_limbs`."""
    return functools.reduce(
        add_compensated, map(CompensatedSum.from_rounded, jnp.unstack(limbs, axis=-1))
    )


def _split_float32(value: Array) -> Array:
    """Returns the four highest limbs of `value`, each in its lane of a new last axis."""
    value = value[..., None]
    finite = jnp.where(jnp.isfinite(value), lax.stop_gradient(value), 0)
    bits = lax.bitcast_convert_type(finite, jnp.int32)
    exponent = ((bits >> _FRACTION_BITS) & 0xFF) - _EXPONENT_BIAS

    def clear_bits_below(limb: Array) -> Array:
        cleared_bit_count = limb * _LIMB_BITS - (exponent - _FRACTION_BITS)
        retained_bits = bits & (-1 << jnp.clip(cleared_bit_count, 0, _FRACTION_BITS))
        return jnp.where(cleared_bit_count > _FRACTION_BITS, 0, retained_bits).view(jnp.float32)

    highest_limb = exponent // _LIMB_BITS
    lane = lax.broadcasted_iota(jnp.int32, (*value.shape[:-1], _LANE_COUNT), value.ndim - 1)
    limb = highest_limb - (highest_limb - lane) % _LANE_COUNT
    # The lowest limb takes the remainder, including any inf or NaN, and the gradient.
    is_lowest = limb == highest_limb - (_LANE_COUNT - 1)
    return jnp.where(is_lowest, value, clear_bits_below(limb)) - clear_bits_below(limb + 1)
