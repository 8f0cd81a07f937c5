"""Matches a batch to the names and labels of a state's axes."""

from collections.abc import Container, Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jmae._base.arguments import (
    Options,
    check_groups_given,
    resolve_output_axes,
)
from jmae._base.arrays import HostArray
from jmae._base.batch import Inputs
from jmae._base.errors import describe_value, format_first_labels
from jmae._base.third_party_types import (
    ThirdPartyObject,
    get_column_names,
    is_column_of_integers,
    is_library_instance,
    is_table,
)
from jmae._inputs.align import align_arguments
from jmae._inputs.lists import check_lists
from jmae._inputs.request import UpdateRequest
from jmae._labels.axes import get_axis_labels, has_labels
from jmae._labels.indexer import LabelIndexer
from jmae._labels.keys import read_keys
from jmae._labels.levels import are_names_permuted
from jmae._labels.matching import (
    get_levels,
    is_default_index,
    make_match,
    make_mismatch_error,
    match_names,
)
from jmae._state.layout import UNNAMED_LAYOUT, Axis, Layout


class MatchedBatch(NamedTuple):
    """A batch whose arguments are aligned with each other, and match the state's layout."""

    inputs: Inputs  # Without named groups.
    keys: dict[str, ThirdPartyObject]  # Named groups, under names such as "groups['store']".
    clusters: ThirdPartyObject
    options: Options  # Its `output_axes` are the axes of the named outputs.
    order: tuple[HostArray, ...]  # For each named output axis, its labels' indices in the data.


class ByKeys(dict[Hashable, ThirdPartyObject]):
    """Keys that were passed to `score` as `by`, so that errors name that parameter."""


def get_keys_by_expression(
    groups: ThirdPartyObject, names: Iterable[Hashable]
) -> dict[str, ThirdPartyObject]:
    """Returns `groups[name]` for each of `names`, under the expression that errors use for it."""
    argument = "by" if isinstance(groups, ByKeys) else "groups"
    return {f"{argument}[{name!r}]": groups[name] for name in names}


def convert_groups_to_keys(groups: ThirdPartyObject, layout: Layout) -> ThirdPartyObject:
    """Wraps an array of labels in a dict, if `layout` has exactly one group axis."""
    if len(layout.groups) == 1 and not is_table(groups):
        return {layout.groups[0].name: groups}
    return groups


def match_labels(request: UpdateRequest, clusters: ThirdPartyObject = None) -> MatchedBatch:
    """Aligns `request.inputs` and a bootstrap's `clusters`, and matches `request.layout`."""
    inputs, options, layout = request.inputs, request.options, request.layout
    check_lists(inputs)
    if layout is UNNAMED_LAYOUT and not any(map(has_labels, (*inputs, clusters))):
        return MatchedBatch(inputs, {}, clusters, options, ())
    if layout is not UNNAMED_LAYOUT:
        check_groups_given(bool(layout.groups), inputs.groups)
    keys = {}
    if layout.has_named_groups:
        keys = _select_keys(layout, inputs.groups, request.known_indices)
        inputs = inputs._replace(groups=None)

    aligned = align_arguments(inputs._asdict() | keys | {"clusters": clusters})
    inputs = Inputs._make(aligned[name] for name in Inputs._fields)
    keys = {name: aligned[name] for name in keys}
    order: tuple[HostArray, ...] = ()
    if layout.has_named_outputs:
        options, order = _match_outputs(layout, inputs, options)
    return MatchedBatch(inputs, keys, aligned["clusters"], options, order)


def _match_outputs(
    layout: Layout, inputs: Inputs, options: Options
) -> tuple[Options, tuple[HostArray, ...]]:
    arguments = {"preds": inputs.preds, "target": inputs.target}
    labelled = {name: value for name, value in arguments.items() if has_labels(value)}
    if not labelled:
        return options, ()
    output_axes = _find_output_axes(layout, next(iter(labelled.values())), options)
    indexers = layout.indexers[len(layout.groups) :]
    outputs = zip(layout.outputs, indexers, output_axes, strict=True)
    order = tuple(
        _find_order(axis, indexer, labelled, data_axis) for axis, indexer, data_axis in outputs
    )
    return options._replace(output_axes=output_axes), order


def _select_keys(
    layout: Layout, groups: ThirdPartyObject, known_key_ids: Container[int]
) -> dict[str, ThirdPartyObject]:
    names = [axis.name for axis in layout.groups]
    requirement = f"groups must be a dict or a frame with the keys {names}"
    if not is_table(groups):
        raise ValueError(f"{requirement}, but is {describe_value(groups)}.")
    available_names = groups if isinstance(groups, Mapping) else get_column_names(groups)
    if not all(name in available_names for name in names):
        raise ValueError(f"{requirement}, but has {format_first_labels(available_names)}.")
    keys = get_keys_by_expression(groups, names)
    for index, (name, key) in enumerate(keys.items()):
        _check_level_names(layout.groups[index], name, key)
        if id(key) in known_key_ids or not is_column_of_integers(key):
            continue
        # Month numbers, read as positions among month names, would be off by one.
        if layout.indexers[index].are_text_or_dates:
            axis = layout.groups[index]
            raise ValueError(
                f"{name} is a column of integers, but the labels are "
                f"{format_first_labels(axis.labels)}. Pass the labels themselves, or give the "
                "Metric those integers as labels. If they are zero-based positions among the "
                "labels, pass np.asarray of the column."
            )
    return keys


def _check_level_names(axis: Axis, argument: str, labels: ThirdPartyObject) -> None:
    if not (isinstance(axis.name, tuple) and is_library_instance(labels, "pandas", "MultiIndex")):
        return
    if are_names_permuted(axis.name, list(labels.names)):
        raise ValueError(
            f"{argument} has the levels {list(labels.names)}, but the state has {list(axis.name)}. "
            "Put them in that order, with reorder_levels."
        )


def _find_output_axes(layout: Layout, data: ThirdPartyObject, options: Options) -> tuple[int, ...]:
    names = [axis.name for axis in layout.outputs]
    if is_library_instance(data, "xarray", "DataArray"):
        if missing := [name for name in names if name not in data.dims]:
            raise ValueError(
                f"The Metric's outputs have the axes {missing}, but the data has only the "
                f"dimensions {data.dims}. Rename the dimensions or the outputs to match."
            )
        return tuple(map(data.get_axis_num, names))
    axes = options.output_axes or range(-len(names), 0)
    if len(axes) != len(names):
        raise ValueError(f"output_axes={axes} must have one axis for each of {names}.")
    return resolve_output_axes(tuple(axes), tuple(data.shape))


def _find_order(
    axis: Axis, indexer: LabelIndexer, labelled: dict[str, ThirdPartyObject], data_axis: int
) -> HostArray:
    """Returns the index along `data_axis` of each label of `axis`.

    The first of `labelled` that has those labels is used. If none has, they pair by position.
    """
    for name, value in labelled.items():
        labels = get_axis_labels(value, data_axis)
        is_coordinate = is_library_instance(value, "xarray", "DataArray")
        if labels is None or (is_default_index(labels) and not is_coordinate):
            continue
        _check_level_names(axis, name, labels)
        order, has_overlap = make_match(indexer.find_indices(read_keys(labels)), indexer.size)
        if not (has_overlap or is_coordinate):
            order, has_overlap = match_names(labels, axis.labels)
        if order is not None:
            return order.astype(np.int32)
        if has_overlap or is_coordinate:
            raise make_mismatch_error(
                repr(axis.name), {"the Metric": get_levels(axis.labels), name: get_levels(labels)}
            )
    return np.arange(indexer.size, dtype=np.int32)
