"""Copies host `preds` and `target` for JAX, without losing the precision of their difference.

With x64 off, JAX would round 64-bit values before jmae subtracts them. If both operands are on the
host, they are subtracted here. If only one is, it is narrowed, and its rounding error is passed as
`JitInputs.correction`.
"""

import functools

import jax
import numpy as np
from jax import Array

from jmae._base.arrays import AnyArray, DType, HostArray, where
from jmae._base.batch import JitInputs
from jmae._base.tiling import TILE_SIZE, LazyArray, copy_host_array
from jmae._kernels.difference import compute_difference, get_working_dtype


def _fetch_operand_if_faster(preds: AnyArray, target: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Views a JAX array on one CPU as host data, if the other operand is large 64-bit host data.

    The view needs no copy. Subtracting then writes one array, whereas narrowing would write two.
    """
    if isinstance(preds, np.ndarray) == isinstance(target, np.ndarray) or preds.size <= TILE_SIZE:
        return preds, target
    jax_array, host_array = (target, preds) if isinstance(preds, np.ndarray) else (preds, target)
    if isinstance(jax_array, np.ndarray | jax.core.Tracer):
        return preds, target
    is_on_one_cpu = [device.platform for device in jax_array.devices()] == ["cpu"]
    if is_on_one_cpu and jax.dtypes.canonicalize_dtype(host_array.dtype) != host_array.dtype:
        fetched_array = jax.device_get(jax_array)
        return (fetched_array, target) if jax_array is preds else (preds, fetched_array)
    return preds, target


def prepare_operands(
    preds: AnyArray, target: AnyArray, dtype: DType, period: float | None
) -> JitInputs:
    """Returns `JitInputs` in which only `preds`, `target` and `correction` may be set."""
    preds, target = _fetch_operand_if_faster(preds, target)
    if isinstance(preds, np.ndarray) and isinstance(target, np.ndarray):
        return JitInputs(_subtract_on_host(preds, target, dtype, period), None, None, None, None)
    preds, preds_rounding_error = _narrow_operand(preds)
    target, target_rounding_error = _narrow_operand(target)
    correction = preds_rounding_error if target_rounding_error is None else -target_rounding_error
    return JitInputs(preds, target, None, None, None, correction=correction)


def _subtract_on_host(
    preds: HostArray, target: HostArray, dtype: DType, period: float | None
) -> HostArray:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    working_dtype = get_working_dtype(dtype, preds.dtype, target.dtype)
    if working_dtype.kind == "c":
        dtype = np.promote_types(dtype, np.complex64)
    subtract_tiles = functools.partial(compute_difference, dtype=working_dtype, period=period)
    return copy_host_array(dtype, LazyArray(dtype, subtract_tiles, preds, target))


def _narrow_operand(array: AnyArray) -> tuple[AnyArray, HostArray | None]:
    """Returns `array` in a dtype that JAX supports, and its rounding error if it was narrowed."""
    if isinstance(array, Array):
        return array, None
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    jax_dtype = jax.dtypes.canonicalize_dtype(np.complex128 if dtype.kind == "c" else np.float64)
    if dtype.itemsize <= jax_dtype.itemsize:
        return copy_host_array(dtype, array), None

    def compute_rounding_error(exact: HostArray, rounded: HostArray) -> HostArray:
        difference = compute_difference(exact, rounded, get_working_dtype(jax_dtype, dtype))
        return where(np.isfinite(rounded), difference, 0)

    rounded = copy_host_array(jax_dtype, array)
    rounding_error = LazyArray(jax_dtype, compute_rounding_error, array, rounded)
    return rounded, copy_host_array(jax_dtype, rounding_error)
