"""Builds a layout from a Metric's `groups` and `outputs`, given as sizes or as labels by name."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Set

import numpy as np

from jmae._base.arguments import Shape, check_positive_size, get_result_shape, is_integer
from jmae._base.errors import describe_value, format_first_labels, prefix_errors
from jmae._base.third_party_types import is_library_instance
from jmae._inputs.read import fetch_to_host, read_array
from jmae._labels.categories import CategoricalLabels
from jmae._labels.indexer import LabelIndexer
from jmae._labels.matching import find_duplicates, format_labels_at
from jmae._labels.values import Labels, convert_labels_to_python, is_number, pick_one_per_type
from jmae._state.layout import Axis, Layout


def make_layout(groups: object, outputs: object, is_inferred: bool = False) -> Layout:
    """Validates `groups` and `outputs`, and returns their layout.

    `is_inferred` means that `score` inferred them from `by` and `keep`, so the group labels are
    known to be distinct.
    """
    groups_parameter, outputs_parameter = ("by", "keep") if is_inferred else ("groups", "outputs")
    group_axes = _make_axes(groups_parameter, groups, lambda size: get_result_shape(1, size))
    output_axes = _make_axes(outputs_parameter, outputs, get_result_shape)
    group_names = {axis.name for axis in group_axes if axis.name is not None}
    if shared_names := group_names.intersection(axis.name for axis in output_axes):
        raise ValueError(
            f"{groups_parameter} and {outputs_parameter} both have the axes "
            f"{sorted(map(str, shared_names))}, but a name can't be shared by groups and outputs. "
            "Rename the axis in one of them."
        )
    layout = Layout(group_axes, output_axes)
    for index, label_types in enumerate(layout.label_types):
        have_one_type = len(label_types - {np.datetime64, np.timedelta64}) <= 1
        is_group = index < len(group_axes)
        was_checked = isinstance(groups if is_group else outputs, tuple)  # By another Metric.
        is_known_valid = was_checked or (is_inferred and is_group and have_one_type)
        if not (is_known_valid or isinstance(layout.axes[index].labels, range)):
            parameter = groups_parameter if is_group else outputs_parameter
            _check_labels(parameter, layout.axes[index], layout.indexers[index])
    return layout


def _make_axes(
    parameter: str, raw_axes: object, get_shape: Callable[[object], Shape]
) -> tuple[Axis, ...]:
    """Creates axes from a dict of labels by name, or from sizes."""
    if isinstance(raw_axes, tuple) and all(isinstance(axis, Axis) for axis in raw_axes):
        return raw_axes
    if not isinstance(raw_axes, Mapping):
        return tuple(Axis(None, range(size)) for size in get_shape(raw_axes))
    return tuple(
        Axis(name, _make_labels(f"{parameter}[{name!r}]", labels))
        for name, labels in raw_axes.items()
    )


def _make_labels(argument: str, raw_labels: object) -> Labels:
    if is_integer(raw_labels):
        return range(check_positive_size(f"The size of {argument}", raw_labels))
    if isinstance(raw_labels, str | Set) or not isinstance(raw_labels, Iterable):
        raise TypeError(
            f"{argument} must be a sequence of labels, but is {describe_value(raw_labels)}."
        )
    labels = (
        raw_labels
        if isinstance(raw_labels, range | CategoricalLabels)
        else _read_labels(argument, raw_labels)
    )
    check_positive_size(f"The number of labels of {argument}", len(labels))
    return labels


def _read_labels(argument: str, raw_labels: object) -> Labels:
    with prefix_errors(argument=argument):
        is_tensor = is_library_instance(raw_labels, "torch", "Tensor")
        labels = tuple(
            convert_labels_to_python(
                fetch_to_host(read_array("labels", raw_labels)) if is_tensor else raw_labels
            )
        )
        if labels and not isinstance(labels[0], Hashable):
            raise TypeError(
                f"a label must be hashable, but one is {describe_value(labels[0])}. Pass a 1-D "
                "sequence, with a tuple for a label that has several levels."
            )
    return labels


def _check_labels(parameter: str, axis: Axis, indexer: LabelIndexer) -> None:
    name, labels = axis
    if len(indices := find_duplicates(indexer.get_first_indices())):
        raise ValueError(
            f"In {parameter}, the labels of {name!r} are repeated or missing: "
            f"{format_labels_at([labels], indices)}. Remove the duplicate and missing labels."
        )
    if len(set(map(is_number, pick_one_per_type(labels)))) > 1:
        raise TypeError(
            f"In {parameter}, the labels of {name!r} must be all numbers or none: "
            f"{format_first_labels(labels)}. Convert them to one type."
        )
