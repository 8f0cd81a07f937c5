"""Helpers for functions that accept both NumPy and JAX arrays.

Such a function selects the library from its argument:

    xp = get_array_namespace(errors)
    largest = xp.max(errors)
"""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

type HostArray = NDArray[Any]
type AnyArray = Array | HostArray
type DType = np.dtype[Any]

NUMPY_ARRAYS = np.ndarray, np.generic


def get_array_namespace(array: object) -> ModuleType:
    return np if isinstance(array, NUMPY_ARRAYS) else jnp


def stop_gradient[ArrayT: (Array, HostArray)](array: ArrayT) -> ArrayT:
    return array if isinstance(array, NUMPY_ARRAYS) else lax.stop_gradient(array)


def intersect_masks[ArrayT: (Array, HostArray)](a: ArrayT, b: ArrayT) -> ArrayT:
    """Returns `a & b` for arrays of equal rank, avoiding NumPy's slow broadcast of one boolean."""
    return b if isinstance(a, NUMPY_ARRAYS) and a.size == 1 and a.item() else a & b


def where[ArrayT: (Array, HostArray)](
    condition: ArrayT, if_true: ArrayT | float, if_false: ArrayT | float
) -> ArrayT:
    """Computes `xp.where`, but may return `if_true` or `if_false` without copying it.

    The special cases avoid `np.where`, which branches on each element.
    """
    if not isinstance(condition, NUMPY_ARRAYS):
        return jnp.where(condition, if_true, if_false)
    true_count = np.count_nonzero(condition)
    if true_count == condition.size and _has_result_shape(if_true, condition, if_false):
        return if_true  # type: ignore[return-value]
    if true_count == 0 and _has_result_shape(if_false, condition, if_true):
        return if_false  # type: ignore[return-value]
    fills_with_zero = type(if_false) is int and if_false == 0
    if fills_with_zero and isinstance(if_true, np.ndarray) and if_true.itemsize <= 8:
        # NaN * 0 is NaN, so multiply the bit patterns as integers.
        bits: HostArray = if_true.view(f"i{if_true.itemsize}") * condition
        return bits.view(if_true.dtype)
    return np.where(condition, if_true, if_false)


def _has_result_shape(operand: object, condition: HostArray, other: object) -> bool:
    """Returns whether `operand` is a NumPy array with the broadcast shape of all three."""
    if not isinstance(operand, NUMPY_ARRAYS):
        return False
    if operand.shape == condition.shape and getattr(other, "shape", ()) in ((), operand.shape):
        return True
    return operand.shape == np.broadcast(operand, condition, other).shape  # type: ignore[arg-type]
