"""Arranges results for a figure: one value for each series at each x position."""

import datetime
import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jmae._inputs.trees import PyTree, flatten_states, is_result
from jmae._labels.keys import read_keys
from jmae._state import display
from jmae._state.layout import Axis
from jmae._view.results import Result, fetch_results, get_statistics


class Series(NamedTuple):
    """Arrays with one element per x position. Without a bootstrap, `low` and `high` are NaN."""

    values: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    counts: NDArray[np.float64]

    @property
    def has_bounds(self) -> bool:
        return not np.isnan(self.low).all()

    @property
    def non_finite_indices(self) -> NDArray[np.intp]:
        """The indices at which the count is nonzero and the value is NaN or infinite."""
        return np.flatnonzero(~np.isfinite(self.values) & (self.counts != 0))


class Chart(NamedTuple):
    """The data of one subplot."""

    x_axis: Axis
    legend: Axis  # One label for each series.
    series: list[Series]  # Over time, a series may be shorter than `x_axis`.
    statistics: list[str]
    has_series_axis: bool  # Whether an axis of one state gives several of the series.
    is_over_time: bool
    has_baseline: bool = False


class FetchedSteps(NamedTuple):
    """The host results of each time step."""

    steps: list[list[Result]]
    is_over_time: bool
    has_baseline: bool

    def select_statistic(self, statistic: str) -> "FetchedSteps":
        def select_results(results: list[Result]) -> list[Result]:
            return [
                result.drop_statistic_key()
                for result in results
                if result.summary.statistic == statistic
            ]

        return self._replace(steps=list(filter(None, map(select_results, self.steps))))


def fetch_steps(
    states: PyTree, labels: object, confidence: float, baseline: PyTree
) -> FetchedSteps:
    """Fetches one step for each index of the lists in `states`, or one step if it has no list."""
    lengths, baseline_lengths = _get_list_lengths(states), _get_list_lengths(baseline)
    if 0 in lengths:
        raise ValueError(
            "state_or_list is or contains an empty list. Give each list at least one state."
        )
    flatten_states(states, "state_or_list")  # Raises if a leaf is not a state.
    step_count = max(lengths, default=1)
    if invalid_lengths := set(baseline_lengths) - ({step_count} if lengths else set()):
        curves = f"curves of length {step_count}" if lengths else "no list"
        raise ValueError(
            f"baseline has a list of length {min(invalid_lengths)}, but state_or_list has "
            f"{curves}. Pass one state for each step of the curves, or one state for all the steps."
        )
    steps = []
    for step in range(step_count):
        step_states, step_baseline = _select_step(states, step), _select_step(baseline, step)
        results = fetch_results(step_states, "state_or_list", labels, confidence, step_baseline)
        steps.append(list(map(_sort_labels, results)))
    return FetchedSteps(steps, is_over_time=bool(lengths), has_baseline=baseline is not None)


def make_chart(fetched_steps: FetchedSteps) -> Chart:
    if fetched_steps.is_over_time:
        chart = _make_time_chart(fetched_steps.steps)
    else:
        chart = _make_single_step_chart(_append_statistic_keys(fetched_steps.steps[0]))
    return chart._replace(has_baseline=fetched_steps.has_baseline)


def is_ordered(axis: Axis) -> bool:
    """Returns whether `axis` has two or more numbers or times, which `fetch_steps` has sorted."""
    ordered_types = (int, float, np.floating, datetime.datetime, datetime.timedelta)
    are_ordered = all(
        isinstance(label, ordered_types) and not isinstance(label, bool) for label in axis.labels
    )
    return are_ordered and len(axis.labels) > 1


def is_line_axis(axis: Axis) -> bool:
    """Returns whether `axis` suits the x axis of a line plot."""
    # The numbers of an unnamed axis may be ids of groups or devices, which have no order.
    return axis.name is not None and is_ordered(axis)


def _sort_labels(result: Result) -> Result:
    """Sorts each axis in ascending order, unless its labels are objects other than dates."""
    for axis_index, (name, labels) in enumerate(result.axes):
        if isinstance(labels, range) and labels.step > 0:
            continue
        sort_keys = read_keys(labels).expand_codes().values
        if sort_keys.dtype != object or all(hasattr(label, "year") for label in labels):
            order = np.argsort(sort_keys, kind="stable")
            sorted_axis = Axis(name, tuple(labels[index] for index in order))
            axes = (*result.axes[:axis_index], sorted_axis, *result.axes[axis_index + 1 :])
            permute_array = functools.partial(np.take, indices=order, axis=axis_index)
            result = result.permute_arrays(axes, permute_array)
    return result


def _is_list_or_result(node: object) -> bool:
    return isinstance(node, list) or is_result(node)


def _get_list_lengths(tree: PyTree) -> list[int]:
    nodes = jax.tree.leaves(tree, _is_list_or_result)
    return [len(node) for node in nodes if isinstance(node, list)]


def _select_step(tree: PyTree, step: int) -> PyTree:
    """Replaces each list in `tree` with its entry `step`, or with None if it is too short."""

    def select_entry(node: PyTree) -> PyTree:
        if not isinstance(node, list):
            return node
        return node[step] if step < len(node) else None

    return jax.tree.map(select_entry, tree, is_leaf=_is_list_or_result)


def _make_single_step_chart(results: list[Result]) -> Chart:
    share_last_axis = bool(results[0].axes) and len({result.axes[-1:] for result in results}) == 1
    if share_last_axis:
        results = _move_line_axis_last(results)
        x_axis, legend = results[0].axes[-1], _flatten_axes(results, -1)
    else:
        x_axis, legend = _flatten_axes(results), Axis(None, ("",))
    fields = np.hstack([_stack_series_fields(result) for result in results])
    series = [Series(*rows) for rows in np.split(fields, len(legend.labels), axis=1)]
    has_series_axis = len(series) > len(results)
    statistics = get_statistics(results)
    return Chart(x_axis, legend, series, statistics, has_series_axis, is_over_time=False)


def _make_time_chart(steps: list[list[Result]]) -> Chart:
    def get_signatures(results: list[Result]) -> set[tuple[object, ...]]:
        return {(result.key, result.summary.statistic, result.axes) for result in results}

    for step, (previous, current) in enumerate(itertools.pairwise(steps), start=1):
        if not get_signatures(current) <= get_signatures(previous):
            raise ValueError(
                "A curve needs states of one layout, but the keys, statistic, shape or labels in "
                f"state_or_list change at step {step}. Create each list's states from one Metric."
            )
    fields_by_key: dict[str, list[NDArray[np.float64]]] = {result.key: [] for result in steps[0]}
    for result in itertools.chain(*steps):
        fields_by_key[result.key].append(_stack_series_fields(result))
    series: list[Series] = []
    for fields_per_step in fields_by_key.values():
        fields = np.stack(fields_per_step, axis=-1)  # The shape is (4, result elements, steps).
        series += [Series(*rows) for rows in fields.swapaxes(0, 1)]
    legend = _flatten_axes(_append_statistic_keys(steps[0]))
    x_axis, statistics = Axis("step", range(len(steps))), get_statistics(steps[0])
    return Chart(x_axis, legend, series, statistics, has_series_axis=False, is_over_time=True)


def _append_statistic_keys(results: list[Result]) -> list[Result]:
    """Ends each result's path with its statistic, if `results` has several statistics."""
    if len(get_statistics(results)) == 1:
        return results
    return [
        result._replace(path=(*result.drop_statistic_key().path, result.summary.statistic))
        for result in results
    ]


def _move_line_axis_last(results: list[Result]) -> list[Result]:
    """Moves the longest axis that satisfies `is_line_axis` to the end, where it becomes x."""
    axes = results[0].axes
    line_axes = [index for index, axis in enumerate(axes) if is_line_axis(axis)]
    if not line_axes or any(result.axes != axes for result in results):
        return results
    longest = max(line_axes, key=lambda index: len(axes[index].labels))
    permuted_axes = (*axes[:longest], *axes[longest + 1 :], axes[longest])
    return [
        result.permute_arrays(permuted_axes, lambda array: np.moveaxis(array, longest, -1))
        for result in results
    ]


def _flatten_axes(results: list[Result], stop_axis: int | None = None) -> Axis:
    """Flattens `axes[:stop_axis]` of all `results` into one axis."""
    axes = results[0].axes[:stop_axis]
    if len(axes) == 1 and not results[0].key:
        return axes[0]
    names = tuple(name for result in results for name in result.iterate_row_names(stop_axis))
    return Axis(display.format_title(axes) or None, names)


def _stack_series_fields(result: Result) -> NDArray[np.float64]:
    """Returns a matrix with one row for each field of `Series`."""
    values = result.summary.values
    low, high = result.bounds or (values * np.nan, values * np.nan)
    return np.reshape([values, low, high, result.summary.count], (4, -1))
