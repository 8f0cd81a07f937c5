"""Gets the labels on each axis of an xarray array or a frame."""

from collections.abc import Hashable

from jmae._base.third_party_types import (
    ThirdPartyObject,
    cache_by_type,
    get_column_names,
    has_readable_labels,
    is_dask_frame,
    is_frame,
    is_library_instance,
    is_pandas,
)
from jmae._labels.levels import are_names_permuted


@cache_by_type
def has_labels(value: object) -> bool:
    return has_readable_labels(value) or is_dask_frame(value)


def get_axis_labels(value: ThirdPartyObject, axis: int) -> ThirdPartyObject:
    """Returns the labels of `value` along `axis`, or None if it has none.

    If an xarray dimension has several indexes, the one named after the dimension has priority.
    """
    if is_pandas(value):
        return value.axes[axis] if axis < value.ndim else None
    if is_library_instance(value, "xarray", "DataArray"):
        indexes = get_dimension_indexes(value, value.dims[axis]) if axis < value.ndim else {}
        return next(iter(indexes.values()), None)
    return (
        get_column_names(value) if axis == 1 and (is_frame(value) or is_dask_frame(value)) else None
    )


def get_axis_names(value: ThirdPartyObject) -> list[list[Hashable]]:
    """Returns the level names of each axis of the pandas object `value`."""
    return [list(index.names) for index in value.axes]


def have_permuted_names(a: ThirdPartyObject, b: ThirdPartyObject) -> bool:
    """Returns whether two pandas objects have an axis or level name in different positions."""
    if not (is_pandas(a) and is_pandas(b)):
        return False
    a_names, b_names = get_axis_names(a), get_axis_names(b)
    if a_names == b_names:
        return False
    shared_names = set().union(*a_names) & set().union(*b_names) - {None}
    shared_names_per_axis = [set(x) & set(y) for x, y in zip(a_names, b_names, strict=False)]
    has_changed_axis = bool(shared_names.difference(*shared_names_per_axis))
    return has_changed_axis or any(map(are_names_permuted, a_names, b_names))


def get_dimension_indexes(
    array: ThirdPartyObject, dim: Hashable
) -> dict[Hashable, ThirdPartyObject]:
    """Returns every index of `array` along `dim`, by name, with the one named `dim` first."""
    variables = array.xindexes.variables
    names = [name for name, variable in variables.items() if variable.dims == (dim,)]
    return {name: variables[name].to_index() for name in sorted(names, key=lambda x: x != dim)}
