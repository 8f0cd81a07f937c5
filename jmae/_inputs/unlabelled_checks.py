"""Rejects an unlabelled argument whose positions could follow either of two orders.

If `preds` runs north to south and `target` south to north, they are matched by label. But
unlabelled `weights` could have been derived from either one, so their order is ambiguous. The same
applies to two models whose dates are shifted by a day.
"""

import itertools
from collections.abc import Mapping

import numpy as np

from jmae._base.batch import is_aligned_with
from jmae._base.third_party_types import ThirdPartyObject, is_frame, is_library_instance
from jmae._inputs.dimensions import get_comparable_indexes
from jmae._inputs.rows import select_levels
from jmae._labels.axes import get_axis_labels, get_dimension_indexes, have_permuted_names
from jmae._labels.matching import (
    are_labels_equal,
    are_misaligned,
    get_levels,
    is_default_index,
    match_names,
)


def check_unlabelled_arguments(
    references: Mapping[str, ThirdPartyObject], other_arguments: Mapping[str, ThirdPartyObject]
) -> None:
    """Raises ValueError if any of `other_arguments` is unlabelled and its order is ambiguous.

    `references` are the labelled arrays whose order it might follow.
    """
    unlabelled = {
        name: x
        for name, x in other_arguments.items()
        if x is not None and not _is_fully_labelled(x)
    }
    if len(references) < 2 or not unlabelled:
        return
    for (a_name, a), (b_name, b) in itertools.permutations(_deduplicate_by_order(references), 2):
        for axis in range(len(a.shape)):
            has_misaligned_labels = _are_labels_misaligned(a, b, axis)
            if not (has_misaligned_labels or _is_axis_permuted(a, b, axis)):
                continue
            for name, value in unlabelled.items():
                is_third_argument = value is not a and value is not b
                if is_third_argument and _is_paired_by_position(
                    value, a, b, axis, has_misaligned_labels
                ):
                    description = (
                        _describe_axis_labels(a, axis)
                        if has_misaligned_labels
                        else "their dimensions"
                    )
                    raise ValueError(
                        f"{a_name} and {b_name} have {description} in different orders or ranges, "
                        f"and {name} has no labels to say which it follows. Give {name} its "
                        f"labels, or put {a_name} and {b_name} in the order of {name} first."
                    )


def _get_dims(value: ThirdPartyObject) -> ThirdPartyObject:
    return value.dims if is_library_instance(value, "xarray", "DataArray") else None


def _is_fully_labelled(value: ThirdPartyObject) -> bool:
    return _get_dims(value) is not None and all(
        get_dimension_indexes(value, dim) for dim in value.dims
    )


def _describe_axis_labels(array: ThirdPartyObject, axis: int) -> str:
    if _get_dims(array):
        return f"the labels of {array.dims[axis]!r}"
    return "their columns" if axis else "their rows"


def _deduplicate_by_order(
    references: Mapping[str, ThirdPartyObject],
) -> list[tuple[str, ThirdPartyObject]]:
    """Keeps one of `references` for each order, to avoid comparing every pair of many models."""
    distinct: list[tuple[str, ThirdPartyObject]] = []
    for name, value in references.items():
        if not any(_have_same_order(value, other) for _, other in distinct):
            distinct.append((name, value))
    return distinct


def _have_same_order(a: ThirdPartyObject, b: ThirdPartyObject) -> bool:
    if (type(a), a.shape, _get_dims(a)) != (type(b), b.shape, _get_dims(b)):
        return False
    if have_permuted_names(a, b):
        return False
    for axis in range(len(a.shape)):
        a_labels, b_labels = get_axis_labels(a, axis), get_axis_labels(b, axis)
        a_dtype = getattr(a_labels, "dtype", type(a_labels))
        b_dtype = getattr(b_labels, "dtype", type(b_labels))
        have_same_dtype = a_dtype == b_dtype
        if not have_same_dtype:
            return False
        if a_labels is not None and not are_labels_equal(a_labels, b_labels):
            return False
    return True


def _are_labels_misaligned(a: ThirdPartyObject, b: ThirdPartyObject, axis: int) -> bool:
    """Returns whether the labels of `b` overlap those of `a` along `axis`, but differ."""
    if _get_dims(a) and _get_dims(b):
        indexes = get_dimension_indexes(a, a.dims[axis]), get_dimension_indexes(b, a.dims[axis])
        return all(indexes) and are_misaligned(*get_comparable_indexes(*indexes))
    a_labels, b_labels = get_axis_labels(a, axis), get_axis_labels(b, axis)
    if a_labels is None or b_labels is None or len(a_labels) != len(b_labels):
        return False
    if axis == 1 and (is_frame(a) or is_frame(b)):
        if are_labels_equal(a_labels, b_labels):
            return False
        order, has_overlap = match_names(a_labels, b_labels)
        return has_overlap and (order is None or bool((np.diff(order) != 1).any()))
    a_labels, b_labels = select_levels(a_labels, b_labels)
    return are_misaligned(get_levels(a_labels), get_levels(b_labels))


def _are_transposed(a: ThirdPartyObject, b: ThirdPartyObject) -> bool:
    return bool(_get_dims(a) and _get_dims(b) and a.dims != b.dims and set(a.dims) == set(b.dims))


def _is_axis_permuted(a: ThirdPartyObject, b: ThirdPartyObject, axis: int) -> bool:
    if a.shape == b.shape and have_permuted_names(a, b):
        return True
    return _are_transposed(a, b) and a.dims[axis] != b.dims[axis]


def _is_paired_by_position(
    value: ThirdPartyObject,
    a: ThirdPartyObject,
    b: ThirdPartyObject,
    axis: int,
    has_misaligned_labels: bool,
) -> bool:
    """Returns whether `value` fits `a` and `b`, and varies along `axis` of `a` without labels."""
    if _get_dims(value) and _get_dims(a):  # Its dimensions are matched by name.
        dim = a.dims[axis]
        return has_misaligned_labels and dim in value.dims and not get_dimension_indexes(value, dim)
    shape = np.shape(value)
    if axis >= len(shape) or not shape[axis] == a.shape[axis] > 1:
        return False
    if _are_transposed(a, b) and not is_aligned_with(shape, b.shape):
        return False
    labels, expected_labels = get_axis_labels(value, axis), get_axis_labels(a, axis)
    if labels is None or expected_labels is None or (axis == 0 and is_default_index(labels)):
        return True
    return not match_names(labels, expected_labels).has_overlap
