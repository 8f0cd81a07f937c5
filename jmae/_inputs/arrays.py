"""Reads the arguments of an aligned batch as arrays, and checks their shapes and dtypes.

No batch-sized array is allocated here. A value that must be computed for each element, such as the
index of its label, is a `LazyArray`.
"""

import functools
from types import NoneType
from typing import NamedTuple

import numpy as np
from jax import Array

from jmae._base import float_masks
from jmae._base.arguments import Options, Shape
from jmae._base.arrays import AnyArray, HostArray
from jmae._base.batch import check_array
from jmae._base.tiling import LazyArray
from jmae._inputs.groups import DescribeBadIds, compute_group_ids
from jmae._inputs.layout_matching import MatchedBatch
from jmae._inputs.read import read_numbers
from jmae._inputs.request import UpdateRequest

_HOST_TYPES = np.ndarray, LazyArray, NoneType


class BatchArrays(NamedTuple):
    """A batch whose host arrays still share the caller's memory, with NumPy's masks removed."""

    preds: AnyArray
    target: AnyArray
    mask: AnyArray | LazyArray | None  # On the host, it holds booleans.
    weights: AnyArray | LazyArray | None
    groups: AnyArray | LazyArray | None
    present: LazyArray | None  # False where host data is masked, or is a missing target.
    options: Options
    order: tuple[HostArray, ...]
    describe_bad_ids: DescribeBadIds | None  # Not None if the ids were computed from labels.

    @property
    def are_on_host(self) -> bool:
        arrays = self.preds, self.target, self.mask, self.weights, self.groups
        return all(isinstance(array, _HOST_TYPES) for array in arrays)


def read_arrays(request: UpdateRequest, matched: MatchedBatch) -> BatchArrays:
    inputs, options = matched.inputs, matched.options
    preds = read_numbers("preds", inputs.preds)
    target = read_numbers("target", inputs.target)
    check_array("preds", preds, preds.shape)
    check_array("target", target, preds.shape)
    mask = _read_optional_array("mask", inputs.mask, preds.shape, fill_value=0)
    weights = _read_optional_array("weights", inputs.weights, preds.shape, fill_value=0)
    groups = _read_optional_array("groups", inputs.groups, preds.shape, fill_value=-1)
    describe_bad_ids = None
    if matched.keys:
        groups, describe_bad_ids = compute_group_ids(
            request.layout, matched.keys, preds.shape, request.known_indices
        )
    present = _make_presence_mask(preds, target, bool(options.skip_missing))
    if not (mask is None or isinstance(mask, Array) or mask.dtype == bool):
        if present is not None and mask.dtype.kind == "f":
            mask = LazyArray(bool, float_masks.convert_where_present, mask, present)
        else:
            mask = LazyArray(bool, float_masks.convert_to_booleans, mask)
    preds, target = _drop_mask(preds), _drop_mask(target)
    return BatchArrays(
        preds, target, mask, weights, groups, present, options, matched.order, describe_bad_ids
    )


def _drop_mask(array: AnyArray) -> AnyArray:
    return np.asarray(array) if isinstance(array, np.ndarray) else array


def _read_optional_array(
    name: str, value: object, shape: Shape, fill_value: int
) -> AnyArray | LazyArray | None:
    if value is None:
        return None
    array = read_numbers(name, value)
    if isinstance(value, list | tuple) and array.size == 0:
        array = array.astype(np.int32)  # NumPy infers float64 for an empty list.
    check_array(name, array, shape)
    if not isinstance(array, np.ma.MaskedArray):
        return array
    dtype = np.int64 if array.dtype.kind == "u" else array.dtype
    return LazyArray(dtype, functools.partial(_fill_masked, fill_value), array)


def _fill_masked(fill_value: int, array: HostArray) -> HostArray:
    if array.dtype.kind == "u":  # An unsigned dtype can't hold the fill value -1.
        signed = np.minimum(np.asarray(array, np.uint64), 2**63 - 1).astype(np.int64)
        return np.where(np.ma.getmask(array), fill_value, signed)
    return np.ma.filled(array, fill_value)


def _make_presence_mask(preds: AnyArray, target: AnyArray, skip_missing: bool) -> LazyArray | None:
    masks = []
    if skip_missing and isinstance(target, np.ndarray):
        # Only NaN is unequal to itself.
        masks.append(LazyArray(bool, lambda values: values == values, np.asarray(target)))
    for array in (preds, target):
        if isinstance(array, np.ma.MaskedArray):
            masks.append(LazyArray(bool, np.logical_not, np.asarray(np.ma.getmask(array))))
    if not masks:
        return None
    return functools.reduce(functools.partial(LazyArray, bool, np.logical_and), masks)
