"""Validates static arguments: sizes, axes and options."""

import math
import numbers
from collections.abc import Hashable
from typing import NamedTuple, TypeGuard

import numpy as np

from jmae._base.errors import SINGLE_CALL_HINT, describe_value
from jmae._base.statistics import DEFAULT_STATISTIC

type Shape = tuple[int, ...]
type Axes = tuple[int, ...]  # Axis numbers of an array.
type AxisNames = tuple[Hashable, ...]  # Names of mapped axes, normalized from `axis_name`.

MAX_RESULT_COUNT = 2**26


class Options(NamedTuple):
    """The static options of one state's update."""

    output_axes: Axes | None = None
    skip_missing: bool | None = None  # None uses the state's setting.
    period: float | None = None
    group_rank: int = 1  # The number of leading axes of the state that the group ids index.
    statistic: str = DEFAULT_STATISTIC


def make_options(output_axes: object, skip_missing: object, period: object) -> Options:
    """Validates the arguments of a call, and returns them as hashable `Options`."""
    if not isinstance(skip_missing, bool | np.bool | None):
        raise TypeError(
            "skip_missing must be True or False, known before tracing, but is "
            f"{describe_value(skip_missing)}. To exclude specific elements, use mask=."
        )
    if period is not None:
        if not isinstance(period, numbers.Real) or isinstance(period, bool):
            raise TypeError(
                "period must be one number, known before tracing, but is "
                f"{describe_value(period)}. Pass a Python number, such as period=360."
            )
        period = float(period)
        if not 0 < period < math.inf:
            raise ValueError(
                f"period must be positive and finite, but is {period}. Pass the length of one "
                "cycle, such as period=360, or None for data that is not periodic."
            )
    axes = None if output_axes is None else normalize_axes("output_axes", output_axes)
    return Options(axes, None if skip_missing is None else bool(skip_missing), period)


def normalize_axis_names(axis_name: Hashable) -> AxisNames | None:
    if axis_name is None:
        return None
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def normalize_axes(argument_name: str, axes: object) -> Axes:
    """Converts an int or a sequence of ints to a tuple. Error messages use `argument_name`."""
    axis_sequence = axes if isinstance(axes, tuple | list) else (axes,)
    if not all(map(is_integer, axis_sequence)):
        raise TypeError(
            f"{argument_name} must be an int or a tuple of ints, known before tracing, "
            f"but is {describe_value(axes)}."
        )
    return tuple(int(axis) for axis in axis_sequence if is_integer(axis))


def resolve_output_axes(output_axes: Axes, shape: Shape) -> Axes:
    """Returns `output_axes` as non-negative and distinct axis numbers of preds of `shape`."""
    resolved = tuple(resolve_axis("output_axes", axis, "preds", shape) for axis in output_axes)
    if len(set(resolved)) < len(resolved):
        raise ValueError(
            f"output_axes={output_axes} must name distinct axes of preds of shape {shape}. "
            "Remove the duplicate."
        )
    return resolved


def resolve_axis(parameter_name: str, axis: int, array_name: str, shape: Shape) -> int:
    """Returns `axis` as a non-negative axis number of `shape`, or raises ValueError."""
    rank = len(shape)
    if not -rank <= axis < rank:
        hint = f"Use numbers from {-rank} to {rank - 1}." if rank else "A scalar has no axes."
        raise ValueError(
            f"{parameter_name} has the number {axis}, but {array_name} of shape {shape} has no "
            f"such axis. {hint}"
        )
    return int(axis) % rank


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_positive_size(argument_name: str, value: object, expected: str = "an int") -> int:
    """Returns `value` as an int of at least 1. `expected` describes the valid types in errors."""
    if not is_integer(value):
        raise TypeError(
            f"{argument_name} must be {expected}, known before tracing, but is "
            f"{describe_value(value)}. {SINGLE_CALL_HINT}"
        )
    if value < 1:
        raise ValueError(f"{argument_name} must be at least 1, but is {value}.")
    return int(value)


def get_result_shape(num_outputs: object, num_groups: object = None) -> Shape:
    """Returns `(num_groups, *num_outputs)`, without an axis for None or for `num_outputs=1`."""
    sizes = num_outputs if isinstance(num_outputs, tuple) else (num_outputs,)
    shape = tuple(
        check_positive_size("num_outputs", size, "an int or a tuple of ints") for size in sizes
    )
    if shape == (1,) and not isinstance(num_outputs, tuple):
        shape = ()
    if num_groups is not None:
        shape = (check_positive_size("num_groups", num_groups), *shape)
    if math.prod(shape) > MAX_RESULT_COUNT:
        raise ValueError(
            f"A state of shape {shape} holds {math.prod(shape):,} results, and the limit for "
            f"groups times outputs is {MAX_RESULT_COUNT:,}. Every combination of labels is a "
            "group, so join keys that depend on each other into one, as pd.MultiIndex.from_frame "
            "does. Or renumber sparse ids with np.unique(ids, return_inverse=True), or split the "
            "outputs over several states."
        )
    return shape


def check_groups_given(has_groups: bool, groups: object) -> None:
    """Raises ValueError unless `groups` is passed exactly when the result `has_groups`.

    Only a caller that knows the layout can check this, because a state with unnamed axes doesn't
    distinguish groups from outputs.
    """
    if has_groups and groups is None:
        raise ValueError("groups is None, but the result has groups, so pass groups=.")
    if not has_groups and groups is not None:
        raise ValueError(
            "groups= was passed, but the result has none. Omit groups=, or declare the groups "
            "with num_groups= or jmae.Metric(groups=)."
        )
