"""Validates float masks, which may hold only 0 and 1, as other values may be intended as weights.

On the host, any other value raises ValueError. Device code can't raise, so there the value becomes
a NaN weight. A nullable boolean column is read as a float mask, with NaN for each null.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmae._base.arrays import HostArray


def convert_to_booleans(mask: HostArray) -> HostArray:
    """Converts a host `mask` of any dtype. Raises ValueError for a float other than 0 and 1."""
    if mask.dtype.kind not in "biu" and (is_invalid := _is_invalid(mask)).any():
        raise ValueError(
            f"A float mask must hold only 0 and 1, but holds {mask[is_invalid][0]}. Pass "
            "mask=m > 0 to select elements, or weights=m to weight them. A mask with missing "
            "values needs fillna(False) or fill_null(False), unless skip_missing=True skips those "
            "elements."
        )
    return mask.astype(bool)


def convert_where_present(mask: HostArray, is_present: HostArray) -> HostArray:
    """Returns `convert_to_booleans(mask) & is_present`, allowing NaN where `is_present` is False.

    A mask such as `target > 0` is missing wherever the data is.
    """
    is_missing = np.isnan(mask)
    if is_missing.any():
        mask = np.where(is_missing & ~is_present, 0, mask)
    return convert_to_booleans(mask) & is_present


def convert_to_weights(mask: Array, weights: Array | None) -> Array:
    """Returns `weights`, with 0 where `mask` is 0 and NaN where `mask` is neither 0 nor 1."""
    weights = jnp.ones(()) if weights is None else weights.astype(float)
    return jnp.where(mask == 0, 0, jnp.where(_is_invalid(mask), jnp.nan, weights))


def _is_invalid[ArrayT: (Array, HostArray)](mask: ArrayT) -> ArrayT:
    is_invalid: ArrayT = (mask != 0) & (mask != 1)
    return is_invalid
