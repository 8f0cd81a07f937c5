"""Converts the labels of named groups to one group id for each element.

On each axis, an unknown or missing label gets the index `len(labels)`, and -1 means no group. An
unknown label on any axis makes the id out of range, which the id checks then reject.
"""

import datetime
import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmae._base.arguments import Shape
from jmae._base.arrays import AnyArray, HostArray, where
from jmae._base.arrow import unwrap_arrow
from jmae._base.batch import check_shape, convert_ids_to_bins, extend_shape
from jmae._base.errors import format_first_labels, prefix_errors
from jmae._base.mesh import call_as_auto
from jmae._base.third_party_types import (
    ThirdPartyObject,
    get_xarray_data,
    is_column,
    is_library_instance,
    is_xarray,
)
from jmae._base.tiling import LazyArray
from jmae._inputs.read import read_array, reject_unreadable_labels
from jmae._labels.columns import decode_arrow
from jmae._labels.compare import find_missing
from jmae._labels.indexer import LabelIndexer, get_smallest_integer_dtype, replace_indices
from jmae._labels.keys import read_keys
from jmae._labels.values import convert_labels_to_python
from jmae._state.layout import Layout

# Maps a mask of the elements that have invalid ids to an error message.
type DescribeBadIds = Callable[[HostArray], str]
type GroupIds = Array | LazyArray


def compute_group_ids(
    layout: Layout,
    keys: dict[str, ThirdPartyObject],
    shape: Shape,
    known_indices: Mapping[int, LazyArray],
) -> tuple[GroupIds, DescribeBadIds]:
    """Returns each element's group id, and a function that describes the invalid ids.

    `keys` holds the labels for each group axis, under the name that errors use for them.
    """
    indices_per_axis = []
    for axis_index, (name, key) in enumerate(keys.items()):
        indices: GroupIds | None = known_indices.get(id(key))
        if indices is None:
            with prefix_errors(argument=name):
                array = convert_key_to_array(name, key)
                indices = _find_key_indices(array, layout.indexers[axis_index])
        if indices.shape != shape:
            check_shape(name, indices.shape, shape)
        indices_per_axis.append(indices)

    def describe_bad_ids(is_invalid: HostArray) -> str:
        for (name, key), axis, axis_indices in zip(
            keys.items(), layout.groups, indices_per_axis, strict=True
        ):
            indices = np.asarray(axis_indices).reshape(extend_shape(axis_indices.shape, len(shape)))
            if (is_unknown := is_invalid & (indices == len(axis.labels))).any():
                flat_indices = np.broadcast_to(
                    np.arange(indices.size).reshape(indices.shape), shape
                )
                array = convert_key_to_array(name, key)
                unknown_labels = _take_labels(array, flat_indices[is_unknown][:1000])
                if find_missing(read_keys(unknown_labels).expand_codes()).all():
                    return (
                        f"{name} holds {format_first_labels(unknown_labels[:1])}, a missing label. "
                        "Fill the missing labels, or exclude those elements with mask=."
                    )
                return (
                    f"{name} holds {format_first_labels(dict.fromkeys(unknown_labels))}, which the "
                    f"Metric's labels {format_first_labels(axis.labels)} don't. Add them to the "
                    "Metric's groups, or exclude those elements with mask=."
                )
        raise AssertionError("An id is out of range only if a label is unknown.")

    sizes = layout.shape[: len(indices_per_axis)]
    return combine_ids(indices_per_axis, sizes, len(shape)), describe_bad_ids


def convert_key_to_array(name: str, key: ThirdPartyObject) -> ThirdPartyObject:
    """Returns `key` as a JAX or NumPy array, or as a column that `read_keys` accepts."""
    if is_xarray(key):
        return convert_key_to_array(name, get_xarray_data(key))
    if isinstance(key, list | tuple):
        return _read_label_list(name, key)
    if isinstance(key, Array | np.ndarray):
        return key
    reject_unreadable_labels(name, key)
    if is_column(key):
        return key
    is_scalar_label = isinstance(key, str | datetime.date | datetime.timedelta | enum.Enum)
    return np.array(key, object) if is_scalar_label else read_array(name, key)


def _read_label_list(name: str, items: Sequence[Any]) -> AnyArray:
    """Reads a list of labels. Non-integers stay objects, as `read_array` would coerce them."""
    value_types = set(map(type, items))
    if any(issubclass(value_type, np.ndarray | Array) for value_type in value_types):
        return read_array(name, items)
    objects = np.array(items, object)
    value_types = set(map(type, objects.flat)) if objects.ndim > 1 else value_types
    if all(value_type is int or np.dtype(value_type).kind in "iu" for value_type in value_types):
        integers = np.asarray(items, np.int64 if not objects.size else None)
        return integers if integers.dtype.kind != "f" else objects
    return objects


def _take_labels(array: ThirdPartyObject, indices: HostArray) -> list[Any]:
    if isinstance(array, np.ndarray):
        return convert_labels_to_python(array.ravel()[indices])
    if is_library_instance(array := unwrap_arrow(array), "pyarrow", "Array", "ChunkedArray"):
        array = decode_arrow(array)
    return convert_labels_to_python(
        array.take(indices) if hasattr(array, "take") else array.gather(indices)
    )


def _find_key_indices(array: ThirdPartyObject, indexer: LabelIndexer) -> GroupIds:
    if isinstance(array, Array):
        indices: Array = _find_key_indices_on_device(array, indexer)
        return indices
    if isinstance(array, np.ma.MaskedArray):
        unmasked_indices = _find_key_indices(array.data, indexer)
        assert isinstance(unmasked_indices, LazyArray)
        return replace_indices(np.asarray(np.ma.getmask(array)), -1, unmasked_indices)
    keys = read_keys(array, indexer.string_labels)
    # An integer never equals a string or a date, so among such labels it is a position.
    is_integer_array = isinstance(array, np.ndarray) and array.dtype.kind in "iu"
    if not (is_integer_array and array.size and indexer.are_text_or_dates):
        return indexer.find_lazily(keys)
    indexer.check_accepts_positions()
    convert_to_bins = functools.partial(convert_ids_to_bins, indexer.size)
    return LazyArray(get_smallest_integer_dtype(indexer.size), convert_to_bins, keys.values)


@jax.jit(static_argnums=1, inline=True)
def _find_key_indices_on_device(keys: Array, indexer: LabelIndexer) -> Array:
    find_indices: Callable[[Array], Array]
    if indexer.are_text_or_dates and jnp.issubdtype(keys.dtype, jnp.integer):
        indexer.check_accepts_positions()
        find_indices = functools.partial(convert_ids_to_bins, indexer.size)
    elif indexer.labels.values.dtype.kind not in "OMm":
        find_indices = indexer.find_on_device
    else:
        raise TypeError(
            "a device array can hold only labels that are numbers, or the integer positions of "
            f"labels that are text or dates, but this one has dtype {keys.dtype}. Pass such "
            "positions, or pass the labels in a NumPy array or a list."
        )
    with jax.numpy_dtype_promotion("standard"):
        indices: Array = call_as_auto(find_indices, keys, elementwise=True)
    return indices.astype(jnp.int32)


def combine_ids(indices_per_axis: Sequence[GroupIds], sizes: Shape, rank: int) -> GroupIds:
    """Returns the row-major flat id of the indices on several axes of the given `sizes`."""
    if len(indices_per_axis) == 1:
        return indices_per_axis[0]
    host_indices = [indices for indices in indices_per_axis if isinstance(indices, LazyArray)]
    if len(host_indices) == len(indices_per_axis):
        flatten_indices = functools.partial(_flatten_indices, sizes, rank)
        return LazyArray(
            get_smallest_integer_dtype(math.prod(sizes)), flatten_indices, *host_indices
        )
    arrays = [np.asarray(x) if isinstance(x, LazyArray) else x for x in indices_per_axis]
    with jax.transfer_guard_host_to_device("allow"):
        ids: Array = _flatten_indices_on_device(sizes, rank, *arrays)
    return ids


def _flatten_indices(sizes: Shape, rank: int, *indices_per_axis: Any) -> Any:
    group_count = math.prod(sizes)
    dtype = get_smallest_integer_dtype(group_count)
    ids, *other_indices = (
        x.astype(dtype).reshape(extend_shape(x.shape, rank)) for x in indices_per_axis
    )
    is_unknown, has_no_group = ids == sizes[0], ids == -1
    for indices, size in zip(other_indices, sizes[1:], strict=True):
        ids = ids * size + indices
        is_unknown = is_unknown | (indices == size)
        has_no_group = has_no_group | (indices == -1)
    return where(has_no_group, -1, where(is_unknown, group_count, ids))


_flatten_indices_on_device = jax.jit(_flatten_indices, static_argnums=(0, 1), inline=True)
