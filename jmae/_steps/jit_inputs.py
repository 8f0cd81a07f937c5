"""Prepares the host arrays of a batch that also has JAX arrays, so that `jit` can take them.

Each host array is copied, in a dtype that JAX won't round or overflow on conversion.
"""

from collections.abc import Hashable

import jax
import numpy as np

from jmae._base.arrays import AnyArray, HostArray
from jmae._base.batch import JitInputs
from jmae._base.tiling import LazyArray, copy_host_array
from jmae._inputs.arrays import BatchArrays
from jmae._inputs.bad_values import check_values
from jmae._inputs.request import UpdateRequest
from jmae._steps.operands import prepare_operands

# The operands prepared for other states of a tree, keyed by the ids of `preds` and `target`.
type OperandCache = dict[Hashable, JitInputs]


# Masked elements of `arrays` may be NaN or inf, so suppress NumPy's floating-point warnings.
@np.errstate(all="ignore")
def prepare_jit_inputs(
    request: UpdateRequest, arrays: BatchArrays, operand_cache: OperandCache
) -> JitInputs:
    dtype, period = request.dtype, arrays.options.period
    mask: AnyArray | LazyArray | None = arrays.mask
    weights, groups, present = arrays.weights, arrays.groups, arrays.present
    if isinstance(groups, LazyArray):  # Evaluate once, for both the check and the copy.
        groups = np.asarray(groups)
    check_values(arrays._replace(groups=groups), request.shape, dtype)

    if isinstance(mask, np.ndarray | LazyArray):
        mask = copy_host_array(bool, mask)
    if isinstance(weights, np.ndarray | LazyArray):
        weights = copy_host_array(jax.dtypes.canonicalize_dtype(dtype), weights)
    if isinstance(groups, np.ndarray):
        groups = _narrow_group_ids(groups)
    is_present = None if present is None else copy_host_array(bool, present)

    cache_key = id(request.inputs.preds), id(request.inputs.target), dtype, period
    if cache_key not in operand_cache:
        operand_cache[cache_key] = prepare_operands(arrays.preds, arrays.target, dtype, period)
    return operand_cache[cache_key]._replace(
        mask=mask, weights=weights, groups=groups, present=is_present, order=arrays.order
    )


def _narrow_group_ids(group_ids: HostArray) -> HostArray:
    if group_ids.itemsize < 8:
        return copy_host_array(group_ids.dtype.newbyteorder("="), group_ids)
    # Clip first, so that an out-of-range id can't wrap around to a valid one.
    return np.asarray(LazyArray(np.int32, lambda ids: np.clip(ids, -2.0, 2.0**30), group_ids))
