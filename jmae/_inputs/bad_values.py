"""Rejects invalid group ids and weights of included elements, where the host can detect them.

If a check would have to wait for a device, it is skipped, and the kernels return NaN instead.
"""

import math

import numpy as np
from jax import Array

from jmae._base.arguments import Shape
from jmae._base.arrays import DType, HostArray
from jmae._base.batch import NEGATIVE_WEIGHT_THRESHOLD, extend_shape, has_weight
from jmae._base.tiling import LazyArray
from jmae._inputs.arrays import BatchArrays


def check_values(batch: BatchArrays, state_shape: Shape, dtype: DType) -> None:
    if batch.groups is None and batch.weights is None:
        return
    if not state_shape and batch.groups is not None:  # A later check has a better message.
        return
    num_groups = math.prod(state_shape[: batch.options.group_rank])
    if not (_has_invalid_ids(batch.groups, num_groups) or _has_negative_weights(batch.weights)):
        return
    inclusion_arrays = [batch.mask, batch.weights, batch.groups]
    if batch.options.skip_missing:
        inclusion_arrays.append(batch.target)
    if any(isinstance(array, Array) for array in inclusion_arrays):
        return

    def broadcast_to_batch(array: object, default: int) -> HostArray:
        values = np.asarray(default if array is None else array)
        aligned = values.reshape(extend_shape(values.shape, batch.preds.ndim))
        return np.broadcast_to(aligned, batch.preds.shape)

    weights = broadcast_to_batch(batch.weights, 1)
    ids = broadcast_to_batch(batch.groups, 0)
    is_included = broadcast_to_batch(batch.mask, True) & broadcast_to_batch(batch.present, True)
    is_included = is_included & has_weight(weights.astype(dtype)) & (ids != -1)
    if (is_invalid := is_included & ((ids >= num_groups) | (ids < -1))).any():
        if batch.describe_bad_ids is not None:
            raise ValueError(batch.describe_bad_ids(is_invalid))
        raise ValueError(
            f"groups holds the id {ids[is_invalid][0]}, but the state has num_groups={num_groups}. "
            f"Pass ids from 0 to {num_groups - 1}, or -1 for no group."
        )
    if (is_invalid := is_included & (weights <= NEGATIVE_WEIGHT_THRESHOLD)).any():
        raise ValueError(
            f"weights must not be negative, but holds {weights[is_invalid][0]}. "
            "Use a weight of 0 to exclude an element."
        )


def _has_invalid_ids(groups: object, num_groups: int) -> bool:
    if not isinstance(groups, np.ndarray | LazyArray):
        return False
    ids = np.asarray(groups)
    return bool(ids.max(initial=0) >= num_groups or ids.min(initial=0) < -1)


def _has_negative_weights(weights: object) -> bool:
    is_on_host = isinstance(weights, np.ndarray | LazyArray)
    return is_on_host and bool((np.asarray(weights) <= NEGATIVE_WEIGHT_THRESHOLD).any())
