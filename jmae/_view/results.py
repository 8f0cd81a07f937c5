"""Fetches the results of a tree of states to the host, with their key paths and labels."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey, SequenceKey, keystr
from numpy.typing import NDArray

from jmae._base.errors import describe_value, format_first_labels, prefix_errors
from jmae._base.statistics import STATISTICS
from jmae._base.third_party_types import ThirdPartyObject
from jmae._bootstrap.interval import align_bootstraps, check_same_statistic, compute_bounds
from jmae._inputs.trees import PyTree, flatten_states, is_result, split_setting
from jmae._labels.values import convert_labels_to_python
from jmae._state.bootstrap import Bootstrap, check_bootstrap
from jmae._state.display import format_row_name
from jmae._state.layout import Axis
from jmae._state.state import State, align_state_labels, get_metadata, get_valid_layout
from jmae._state.summary import Summary, summarize_state
from jmae._totals.transfers import convert_leaves_to_numpy

type _Path = tuple[Hashable, ...]  # The keys from the root of a tree to a state or bootstrap.


class Result(NamedTuple):
    """One state's host results. A pickled `Table` depends on this class's name and fields."""

    path: _Path
    axes: tuple[Axis, ...]
    summary: Summary
    bounds: tuple[NDArray[np.float64], ...]  # `(low, high)` for a bootstrap, or else ().

    @property
    def key(self) -> str:
        return "/".join(map(str, self.path))

    def drop_statistic_key(self) -> "Result":
        """Removes the statistic's name from `path`, so that a model's statistics share one path."""
        # A model may be named after its training loss, so only the last occurrence is removed.
        indices = [index for index, key in enumerate(self.path) if key == self.summary.statistic]
        if not indices:
            return self
        return self._replace(path=self.path[: indices[-1]] + self.path[indices[-1] + 1 :])

    def permute_arrays(
        self, permuted_axes: tuple[Axis, ...], permute_array: Callable[[Any], Any]
    ) -> "Result":
        """Applies `permute_array` to each array. It must map `self.axes` to `permuted_axes`."""
        values, count = permute_array(self.summary.values), permute_array(self.summary.count)
        summary = self.summary._replace(values=values, count=count)
        return Result(self.path, permuted_axes, summary, tuple(map(permute_array, self.bounds)))

    def iterate_labels(self, stop_axis: int | None = None) -> Iterator[tuple[object, ...]]:
        """Iterates over the Cartesian product of the labels of `axes[:stop_axis]`."""
        return itertools.product(*(axis.labels for axis in self.axes[:stop_axis]))

    def iterate_row_names(self, stop_axis: int | None = None) -> Iterator[str]:
        key = self.key
        return (format_row_name(key, labels) for labels in self.iterate_labels(stop_axis))


def fetch_results(
    states: PyTree, tree_name: str, labels: object, confidence: float, baseline: PyTree
) -> list[Result]:
    """Returns a result per state or bootstrap. Those that differ only in statistic are adjacent.

    `states` must have passed `flatten_states`. `tree_name` is the public parameter that holds it,
    for error messages.
    """
    if isinstance(labels, Mapping) and isinstance(states, Mapping):
        if unknown_keys := [key for key in labels if key not in states]:
            raise ValueError(
                f"labels has the keys {format_first_labels(unknown_keys)}, but a dict of labels "
                f"must use the keys of the states, {format_first_labels(states)}. To label the "
                "axes of all the states, pass one sequence (or None) per axis."
            )
        labels = dict.fromkeys(states) | dict(labels)
    leaves = jax.tree.leaves_with_path(states, is_result)
    labels_per_leaf = split_setting("labels", labels, states)

    baseline_by_path = {} if baseline is None else _fetch_baselines(baseline)

    results_by_key: dict[str, list[Result]] = {}
    for (key_path, leaf), leaf_labels in zip(leaves, labels_per_leaf, strict=True):
        path = tuple(map(_get_path_key, key_path))
        with prefix_errors(keystr(key_path), tree_name):
            leaf = _fetch_leaf(leaf, tree_name + keystr(key_path))
            if baseline is None:
                result = _make_result(path, leaf, leaf_labels, confidence)
            else:
                leaf_baseline = _find_baseline(path, baseline_by_path)
                result = _make_difference_result(path, leaf, leaf_baseline, leaf_labels, confidence)
        results_by_key.setdefault(result.drop_statistic_key().key, []).append(result)
    return [
        result
        for same_key_results in results_by_key.values()
        for result in sorted(same_key_results, key=_get_statistic_index)
    ]


def _make_result(path: _Path, leaf: State | Bootstrap, labels: object, confidence: float) -> Result:
    state = _get_estimate(leaf)
    bounds = compute_bounds(leaf, confidence) if isinstance(leaf, Bootstrap) else ()
    return Result(path, _relabel_axes(state, labels), _make_summary(state), _cast_bounds(bounds))


def _make_difference_result(
    path: _Path, leaf: Any, baseline: Any, labels: object, confidence: float
) -> Result:
    if isinstance(leaf, Bootstrap) != isinstance(baseline, Bootstrap):
        bootstrap_name = "the state" if isinstance(leaf, Bootstrap) else "baseline"
        raise TypeError(
            "A state and its baseline must both be bootstraps, or neither, but only "
            f"{bootstrap_name} is one. For the difference without an interval, pass the "
            "bootstrap's .estimate."
        )
    if isinstance(leaf, Bootstrap):
        leaf, baseline = align_bootstraps(leaf, baseline)
    else:
        check_same_statistic(leaf, baseline)
        leaf, baseline = align_state_labels([leaf, baseline])
    state, baseline_state = _get_estimate(leaf), _get_estimate(baseline)
    if state.sum.shape != baseline_state.sum.shape:
        raise ValueError(
            f"baseline has shape {baseline_state.sum.shape}, and the state has {state.sum.shape}. "
            "Pass a baseline with the same groups and outputs."
        )
    summary, baseline_summary = _make_summary(state), _make_summary(baseline_state)
    with np.errstate(invalid="ignore"):
        difference = summary._replace(
            values=summary.values - baseline_summary.values,
            note=summary.note or baseline_summary.note,
            advice=summary.advice or baseline_summary.advice,
        )
    bounds = compute_bounds(leaf, confidence, baseline) if isinstance(leaf, Bootstrap) else ()
    return Result(path, _relabel_axes(state, labels), difference, _cast_bounds(bounds))


def _fetch_baselines(baseline: PyTree) -> dict[_Path, State | Bootstrap]:
    if isinstance(baseline, str | int):
        raise TypeError(
            f"baseline must be a state or a bootstrap, but is {describe_value(baseline)}. To "
            f"compare with one model of a dict, pass states[{baseline!r}]."
        )
    flatten_states(baseline, "baseline")  # Raises if a leaf is not a state.
    leaves = jax.tree.leaves_with_path(baseline, is_result)
    return {
        tuple(map(_get_path_key, key_path)): _fetch_leaf(leaf, f"baseline{keystr(key_path)}")
        for key_path, leaf in leaves
    }


def _find_baseline(
    path: _Path, baseline_by_path: dict[_Path, State | Bootstrap]
) -> State | Bootstrap:
    """Returns the baseline for the longest suffix of `path`, as ("mae",) is of ("ets", "mae")."""
    for start in range(len(path) + 1):
        if path[start:] in baseline_by_path:
            return baseline_by_path[path[start:]]
    keys = format_first_labels("/".join(map(str, key_path)) for key_path in baseline_by_path)
    raise ValueError(
        f"baseline has no state to match this one. It has only {keys}. Add this state's key to "
        "baseline, or pass a single state as baseline."
    )


def _get_estimate(leaf: State | Bootstrap) -> State:
    return leaf.estimate if isinstance(leaf, Bootstrap) else leaf


def _make_summary(state: State) -> Summary:
    return summarize_state(state, get_metadata(state).statistic)


def _fetch_leaf(leaf: State | Bootstrap, argument: str) -> Any:
    """Returns `leaf` with NumPy arrays, so that later operations cause no compilation."""
    if isinstance(leaf, State):
        return type(leaf)._make(convert_leaves_to_numpy(leaf))
    check_bootstrap(argument, leaf)
    return Bootstrap(*(_fetch_leaf(state, argument) for state in leaf))


def _cast_bounds(bounds: tuple[jax.Array, ...]) -> tuple[NDArray[np.float64], ...]:
    return tuple(np.asarray(bound, np.float64) for bound in bounds)


def get_statistics(results: Iterable[Result]) -> list[str]:
    """Returns the distinct statistics of `results`, in the order of `STATISTICS`."""
    names = {result.summary.statistic for result in results}
    return [name for name in STATISTICS if name in names]


def _get_path_key(entry: object) -> Hashable:
    if isinstance(entry, DictKey):
        key: Hashable = entry.key
        return key
    return entry.idx if isinstance(entry, SequenceKey) else keystr((entry,), simple=True)


def _get_statistic_index(result: Result) -> int:
    return list(STATISTICS).index(result.summary.statistic)


def _relabel_axes(state: State, labels: ThirdPartyObject) -> tuple[Axis, ...]:
    """Returns the axes of `state`, with the caller's `labels` wherever those are not None."""
    shape = state.sum.shape
    state_axes = get_valid_layout(state).get_axes(shape)
    if labels is None:
        return state_axes
    labels_per_axis = [labels] if len(shape) == 1 else list(labels)
    axes = []
    for axis_labels, axis in zip(labels_per_axis, state_axes, strict=False):
        if axis_labels is None:
            axes.append(axis)
        elif isinstance(axis_labels, Iterable) and not isinstance(axis_labels, str):
            axes.append(Axis(None, tuple(convert_labels_to_python(axis_labels))))
    if len(labels_per_axis) != len(shape) or tuple(len(axis.labels) for axis in axes) != shape:
        raise ValueError(
            f"labels don't fit a state of shape {shape}: got {describe_value(labels)}. Pass one "
            "label per group or output or, for several axes, one sequence (or None) per axis."
        )
    return tuple(axes)
