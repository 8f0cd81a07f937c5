"""Checks the labels of arrays that are the items of a Python list. Items are never reordered."""

from jmae._base.batch import Inputs
from jmae._base.errors import prefix_errors
from jmae._base.third_party_types import ThirdPartyObject, is_xarray
from jmae._inputs.align import Arguments, align_arguments
from jmae._labels.axes import get_axis_labels, has_labels
from jmae._labels.matching import are_misaligned, get_levels

_LIST_TYPES = list, tuple


def check_lists(inputs: Inputs) -> None:
    """Raises ValueError if a list's items have labels that conflict with another argument's."""
    for value in inputs:
        if isinstance(value, _LIST_TYPES):
            arguments = inputs._asdict()
            arrays = {name: array for name, array in arguments.items() if has_labels(array)}
            return _check_items(arguments, arrays, depth=1)


def _check_items(arguments: Arguments, arrays: Arguments, depth: int) -> None:
    """Checks list items, whose first axis is axis `depth` of the non-list arguments `arrays`."""
    lists = {name: value for name, value in arguments.items() if _has_labelled_items(value)}
    for values in zip(*lists.values(), strict=False):  # Their lengths are checked with the shapes.
        items = dict(zip(lists, values, strict=True))
        _check_items(items, arrays, depth + 1)
        with prefix_errors(argument=f"the items of {' and '.join(lists)}"):
            aligned = align_arguments({"preds": None, "target": None} | items)
        for name, item in items.items():
            is_reordered = aligned[name] is not item
            if is_reordered or any(_is_misaligned(item, x, depth) for x in arrays.values()):
                raise ValueError(
                    f"{name} is a list whose items have their labels in another order or range "
                    "than another argument has. Join the items with concat to match by label, or "
                    "convert them to NumPy arrays to pair by position."
                )


def _has_labelled_items(value: ThirdPartyObject) -> bool:
    if not isinstance(value, _LIST_TYPES):
        return False
    item_by_type = dict(zip(map(type, value), value, strict=True))
    if any(map(has_labels, item_by_type.values())):
        return True
    return not item_by_type.keys().isdisjoint(_LIST_TYPES) and any(map(_has_labelled_items, value))


def _is_misaligned(item: ThirdPartyObject, array: ThirdPartyObject, depth: int) -> bool:
    """Returns whether `item` is misaligned with the axes of `array` from `depth` onward."""
    if not has_labels(item):
        return False
    if is_xarray(item) and is_xarray(array):
        dims = array.dims[depth:]
        if item.dims != dims and set(item.dims) == set(dims):
            return True
    pairs = (
        (get_axis_labels(item, axis), get_axis_labels(array, depth + axis))
        for axis in range(len(item.shape))
    )
    return any(
        a is not None and b is not None and are_misaligned(get_levels(a), get_levels(b))
        for a, b in pairs
    )
