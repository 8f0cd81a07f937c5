"""Casts arrays without undoing a caller's narrowing cast.

XLA's GPU compiler removes a narrowing cast that a widening one follows. In
`mean_absolute_error(x.astype(bfloat16), x)`, that would remove the error that is being measured.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmae._base.arrays import NUMPY_ARRAYS, DType, HostArray

# XLA keeps a cast to a float of 8 bits or fewer.
_REMOVABLE_CASTS = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))


def cast_array[ArrayT: (Array, HostArray)](array: ArrayT, dtype: DType) -> ArrayT:
    """Casts the values that `array` has in its own dtype to `dtype`. It may return `array`."""
    if array.dtype == dtype:
        return array
    if not isinstance(array, NUMPY_ARRAYS) and array.dtype in _REMOVABLE_CASTS:
        array = _force_rounding(array)
    return array.astype(dtype)


@jax.custom_jvp
def _force_rounding(array: Array) -> Array:
    """Computes the identity on the bits of `array`, so that XLA must produce those bits.

    XLA removes two adjacent bitcasts. It keeps these integer operations, which LLVM then
    eliminates. `lax.reduce_precision` would flush subnormals, and a barrier would materialize
    `array`.
    """
    bits = lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")
    one = np.ones((), bits.dtype)
    return lax.bitcast_convert_type((bits ^ one) ^ one, array.dtype)


_force_rounding.defjvps(lambda tangent, _output, _array: tangent)
