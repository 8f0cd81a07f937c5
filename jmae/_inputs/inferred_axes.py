"""Infers a state's axes from the data: the labels that occur in `by`, and those of `keep`."""

import math
from collections.abc import Hashable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from jmae._base.arguments import MAX_RESULT_COUNT, Shape
from jmae._base.errors import describe_value, format_first_labels, prefix_errors
from jmae._base.third_party_types import (
    ThirdPartyObject,
    get_column_names,
    is_dask_array,
    is_library_instance,
    is_table,
    is_xarray,
)
from jmae._base.tiling import LazyArray
from jmae._inputs.groups import convert_key_to_array
from jmae._inputs.layout_matching import ByKeys
from jmae._inputs.read import reject_unreadable_labels
from jmae._inputs.request import KnownIndices
from jmae._labels.axes import get_axis_labels
from jmae._labels.categories import attach_categories, find_categories
from jmae._labels.distinct import factorize_column
from jmae._labels.values import convert_labels_to_python


class InferredGroups(NamedTuple):
    keys: ByKeys  # The columns, on the host.
    labels: dict[Hashable, ThirdPartyObject]
    known_indices: KnownIndices


def get_columns_by_name(by: ThirdPartyObject) -> dict[Any, ThirdPartyObject]:
    columns: dict[Hashable, ThirdPartyObject] = {}
    for source in () if by is None else by if isinstance(by, list | tuple) else [by]:
        if is_table(source):
            names = source if isinstance(source, Mapping) else get_column_names(source)
            named_columns = [(name, source[name]) for name in names]
        else:
            named_columns = [(_get_key_name(source), source)]
        for name, column in named_columns:
            if name is None or name == "":
                reject_unreadable_labels("by", column)
                raise ValueError(
                    f"by needs a name for each key, but got {describe_value(column)}. Pass a "
                    "frame, a named Series or DataArray, or a dict such as {'store': labels}."
                )
            if name in columns:
                raise ValueError(f"by has the name {name!r} twice. Rename one of them.")
            columns[name] = column
    return columns


def _get_key_name(column: ThirdPartyObject) -> Hashable:
    if is_library_instance(column, "pandas", "MultiIndex"):
        return None if None in column.names else tuple(column.names)
    if is_library_instance(column, "dask.array", "Array"):  # Its `name` is a task graph key.
        return None
    if is_library_instance(column, "polars", "Expr"):  # Its `name` is a namespace of methods.
        return None
    return getattr(column, "name", None)


def check_result_count(
    labels: Mapping[Hashable, Sized], output_shape: Shape, state_count: int
) -> None:
    """Raises ValueError if all the states together exceed `MAX_RESULT_COUNT` results.

    `labels` holds the labels of each group axis.
    """
    sizes = [*map(len, labels.values()), *output_shape]
    if (result_count := state_count * math.prod(sizes)) <= MAX_RESULT_COUNT:
        return
    hint = "Score fewer models, statistics or labels at a time."
    if len(labels) > 1:
        hint = (
            "Every combination of labels is a group. To keep only those that occur, combine the "
            f"keys into one: by=pd.MultiIndex.from_frame(df[{list(labels)}])."
        )
    raise ValueError(
        f"This score would hold {result_count:,} results, as each model and statistic has a state "
        f"of shape {tuple(sizes)}. The limit for all of them is {MAX_RESULT_COUNT:,}. {hint}"
    )


def find_groups(columns: Mapping[Hashable, ThirdPartyObject]) -> InferredGroups:
    """Finds the distinct labels of each of the key `columns`."""
    keys = ByKeys()
    labels: dict[Hashable, ThirdPartyObject] = {}
    known_indices: dict[int, LazyArray] = {}
    for name, column in columns.items():
        argument = f"by[{name!r}]"
        with prefix_errors(argument=argument):
            is_list = isinstance(column, list | tuple)  # A list is slow to read, so read it once.
            keys[name] = key = _fetch_key_to_host(
                convert_key_to_array(argument, column) if is_list else column
            )
            if is_dask_array(key):
                labels[name] = _find_labels_in_chunks(key.data if is_xarray(key) else key)
            elif np.ma.isMaskedArray(
                array := _fetch_key_to_host(convert_key_to_array(argument, key))
            ):
                labels[name] = _find_distinct_labels(array)
            else:
                labels[name], known_indices[id(key)] = factorize_column(array)
                if any(categories := find_categories(array)):
                    labels[name] = attach_categories(
                        convert_labels_to_python(labels[name]), categories
                    )
        if not len(labels[name]):
            raise ValueError(
                f"{argument} has no labels: it is empty, or all of them are missing. Pass data "
                "that has at least one label."
            )
    return InferredGroups(keys, labels, known_indices)


def _fetch_key_to_host(array: ThirdPartyObject) -> ThirdPartyObject:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"labels must be known before tracing, but are a tracer of shape {array.shape}. "
            "Inside jit, use a jmae.Metric."
        )
    return jax.device_get(array) if isinstance(array, jax.Array) else array


def _find_labels_in_chunks(dask_array: ThirdPartyObject) -> ThirdPartyObject:
    import dask

    labels_per_chunk = dask.compute(
        *map(dask.delayed(_find_distinct_labels), dask_array.to_delayed().flat)
    )
    return _find_distinct_labels(
        convert_key_to_array("by", [label for labels in labels_per_chunk for label in labels])
    )


def _find_distinct_labels(array: ThirdPartyObject) -> list[Hashable]:
    unmasked = array.compressed() if np.ma.isMaskedArray(array) else _fetch_key_to_host(array)
    return convert_labels_to_python(factorize_column(unmasked).labels)


def get_retained_labels(
    keep: ThirdPartyObject, arrays: Sequence[ThirdPartyObject]
) -> dict[Hashable, ThirdPartyObject]:
    """Returns the labels of each axis that `keep` names, from the first of `arrays` with any."""
    retained_labels = {}
    for name in keep if isinstance(keep, list | tuple) else [keep]:
        array_axes = [(x, axis) for x in arrays if (axis := _find_axis(name, x)) is not None]
        if not array_axes:
            known_dims = {dim for x in arrays for dim in getattr(x, "dims", ())}
            raise ValueError(
                f"keep={name!r} must be a dimension of an xarray array, or 'columns' for a frame, "
                "but the data has the dimensions "
                f"{format_first_labels(sorted(known_dims, key=str))}."
            )
        labels_per_array = (get_axis_labels(array, axis) for array, axis in array_axes)
        first_array, axis = array_axes[0]
        retained_labels[name] = next((x for x in labels_per_array if x is not None), None)
        if retained_labels[name] is None:
            retained_labels[name] = range(first_array.shape[axis])
    return retained_labels


def _find_axis(name: Hashable, array: ThirdPartyObject) -> int | None:
    if is_library_instance(array, "xarray", "DataArray"):
        return array.dims.index(name) if name in array.dims else None
    return 1 if name == "columns" and is_table(array) else None
