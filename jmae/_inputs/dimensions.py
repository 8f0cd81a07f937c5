"""Aligns xarray arrays to one order of dimensions, and one order of labels along each."""

from collections.abc import Hashable

import numpy as np

from jmae._base.third_party_types import ThirdPartyObject, get_xarray_data
from jmae._labels.axes import get_dimension_indexes
from jmae._labels.matching import (
    Levels,
    are_labels_equal,
    get_levels,
    make_mismatch_error,
    match_label_lists,
)


class DimensionAligner:
    """Records each dimension's size and indexes from the first argument that has them."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, tuple[str, int]] = {}
        self._indexes: dict[Hashable, tuple[str, dict[Hashable, ThirdPartyObject]]] = {}

    def align_array(
        self, name: str, array: ThirdPartyObject, dims: tuple[Hashable, ...]
    ) -> ThirdPartyObject:
        """Reorders the labels of `array`, and transposes it to a prefix of `dims`.

        If its dimensions are not such a prefix, it is expanded to all of `dims`.
        """
        for dim, size in array.sizes.items():
            array = self._reorder_labels(name, array, dim)
            reference_name, expected_size = self._sizes.setdefault(dim, (name, size))
            if size != expected_size:
                raise ValueError(
                    f"Dimension {dim!r} has size {size} in {name}, {expected_size} in "
                    f"{reference_name}. Select the same range of both."
                )
        leading_dims = dims[: array.ndim]
        if set(array.dims) == set(leading_dims):
            return array if array.dims == leading_dims else array.transpose(*leading_dims)
        variable = array.variable
        if not isinstance(variable.dtype, np.dtype):  # A pandas extension array must stay 1-D.
            objects = np.asarray(get_xarray_data(variable), object)
            variable = type(variable)(variable.dims, objects, fastpath=True)
        return variable.set_dims(dims)

    def _reorder_labels(
        self, name: str, array: ThirdPartyObject, dim: Hashable
    ) -> ThirdPartyObject:
        if not (indexes := get_dimension_indexes(array, dim)):
            return array
        reference_name, reference_indexes = self._indexes.setdefault(dim, (name, indexes))
        levels, expected_levels = get_comparable_indexes(indexes, reference_indexes)
        if len(levels) == len(expected_levels) and all(
            map(are_labels_equal, levels, expected_levels)
        ):
            return array
        order = match_label_lists(levels, expected_levels).order
        if order is None:
            raise make_mismatch_error(
                f"dimension {dim!r}", {reference_name: expected_levels, name: levels}
            )
        is_reversed = (np.diff(order) == -1).all()  # A reversed slice needs no copy.
        return array.isel({dim: slice(None, None, -1) if is_reversed else order})


def get_comparable_indexes(
    indexes: dict[Hashable, ThirdPartyObject], other_indexes: dict[Hashable, ThirdPartyObject]
) -> tuple[Levels, Levels]:
    """Returns the indexes whose names are in both dicts, or else the first index of each."""
    pairs = [(indexes[name], other_indexes[name]) for name in indexes if name in other_indexes]
    if not pairs:
        pairs = [(next(iter(indexes.values())), next(iter(other_indexes.values())))]
    # A MultiIndex's levels are indexes too, and pair by name in whatever order they were stacked.
    flat_pairs = [(a, b) for a, b in pairs if a.nlevels == b.nlevels == 1]
    if flat_pairs:
        return [a for a, _ in flat_pairs], [b for _, b in flat_pairs]
    a, b = pairs[0]
    return get_levels(a), get_levels(b)
