"""Labelled results as text, as HTML, as a flat dict or as a DataFrame."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from jmae._base.errors import format_first_labels, require_extra
from jmae._base.statistics import DEFAULT_STATISTIC, STATISTICS
from jmae._inputs.trees import PyTree, flatten_states
from jmae._labels.values import Labels, format_label
from jmae._state import display
from jmae._view.results import Result, fetch_results, get_statistics

if TYPE_CHECKING:
    from pandas import DataFrame

type _RowGroup = list[Result]  # Different statistics of the same data, which share their rows.


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Table:
    """Labelled results on the host, as returned by `jmae.table` and `Metric.table`.

    A table is immutable. It prints as aligned text, and a notebook renders it as HTML. Both show
    at most 24 rows for each state, and a note if a result needs one. `to_dict` and `to_pandas`
    return every result element.

    Example:
        >>> state = jmae.update(jmae.init(2), [1.0, 2.0], [0.0, 0.0])
        >>> jmae.table(state, ["wind", "rain"])
              MAE  count
        wind    1      1
        rain    2      1
    """

    # Pickles depend on the names of these fields, and of the cached `_statistics`.
    _results: list[Result]
    _has_baseline: bool = False

    @property
    def html(self) -> str:
        """The printed rows as a string with one HTML `<table>` element. Labels are escaped.

        Example:
            >>> state = jmae.update(jmae.init(2), [1.0, 2.0], [0.0, 0.0])
            >>> "<th>a &lt; b</th>" in jmae.table(state, ["a < b", "a > b"]).html
            True
        """
        return display.format_html_table(*self._make_header_and_body())

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return display.format_text_table(*self._make_header_and_body())

    def to_dict(self, prefix: str | None = None) -> dict[str, float]:
        """Returns the results as a flat dict, for a logger.

        Args:
            prefix: The start of each key. It replaces the statistic's name or, if the table has
                several statistics, precedes it. An empty string adds nothing.

        Returns:
            A Python float for each result element, without counts or bounds. Its key joins the
            statistic, the state's keys in its tree and the element's labels, as "mae/north/wind".

        Raises:
            ValueError: If several result elements have the same key.

        Example:
            >>> state = jmae.update(jmae.init(2), [1.0, 2.0], [0.0, 0.0])
            >>> jmae.table(state, ["wind", "rain"]).to_dict()
            {'mae/wind': 1.0, 'mae/rain': 2.0}
            >>> jmae.table(state, ["wind", "rain"]).to_dict("val")
            {'val/wind': 1.0, 'val/rain': 2.0}
        """
        has_several_statistics = len(self._statistics) > 1
        keys = []
        for result in self._results:
            segments = [prefix] if prefix else []
            if prefix is None or has_several_statistics:
                segments.append(result.summary.statistic)
            if result.key:
                segments.append(result.key)
            keys += [
                "/".join([*segments, *map(format_label, labels)])
                for labels in result.iterate_labels()
            ]
        if duplicate_keys := [key for key, count in Counter(keys).items() if count > 1]:
            raise ValueError(
                f"Several results would have the same key: {format_first_labels(duplicate_keys)}. "
                "Rename their labels, or their states' keys in the tree."
            )
        values = np.concatenate([result.summary.values.ravel() for result in self._results])
        return dict(zip(keys, values.tolist(), strict=True))

    def to_pandas(self) -> "DataFrame":
        """Returns the results as a pandas DataFrame, with one row for each result element.

        Returns:
            A DataFrame of float64 columns: one for each statistic, then `count`, then `low` and
            `high` for bootstraps. With several statistics, the bounds have names such as
            "rmse low". The index has a level for each level of the tree, and then for each axis
            or each level of a MultiIndex axis. A statistic or bound that a row lacks is NaN.

        Raises:
            ModuleNotFoundError: If pandas is not installed. It is in the extra `jmae[pandas]`.

        Example:
            >>> state = jmae.update(jmae.init(2), [1.0, 2.0], [0.0, 0.0])
            >>> jmae.table(state, ["wind", "rain"]).to_pandas()
                  mae  count
            wind  1.0    1.0
            rain  2.0    1.0
        """
        with require_extra("pandas"):
            import pandas as pd

            from jmae._view.index import make_columns, make_index

        rank = max(len(result.axes) for result in self._results)
        depth = max(len(result.path) for result in self._results)
        index_names = [None] * depth + [self._get_axis_name(axis) for axis in range(rank)]
        column_names = self._get_column_names()
        grids, values = [], []
        for row_group in self._group_results():
            path, axes = row_group[0].path, row_group[0].axes
            path_levels = _pad_levels([(key,) for key in path], depth)
            grids.append(path_levels + _pad_levels([axis.labels for axis in axes], rank))
            columns = self._get_columns(row_group)
            nan_column = np.full_like(columns["count"], np.nan)
            values.append([columns.get(name, nan_column).ravel() for name in column_names])
        index = make_index(grids, index_names) if index_names else None
        rows = np.concatenate(values, axis=1).T
        return pd.DataFrame(rows, index, make_columns(column_names), copy=False)

    @functools.cached_property
    def _statistics(self) -> list[str]:
        return get_statistics(self._results)

    def _get_axis_name(self, axis: int) -> Hashable:
        """Returns the name of `axis` if all the results that have it agree, or else None."""
        names = {result.axes[axis].name for result in self._results if axis < len(result.axes)}
        return names.pop() if len(names) == 1 else None

    def _group_results(self) -> list[_RowGroup]:
        row_groups: list[_RowGroup] = []
        for result in self._results:
            if row_groups and _can_share_rows(row_groups[-1][-1], result):
                row_groups[-1].append(result)
            else:
                row_groups.append([result])
        return row_groups

    def _get_bound_names(self, statistic: str) -> list[str]:
        if len(self._statistics) == 1:
            return ["low", "high"]
        return [f"{statistic} low", f"{statistic} high"]

    def _get_column_names(self) -> list[str]:
        names = [*self._statistics, "count"]
        for statistic in get_statistics(result for result in self._results if result.bounds):
            names += self._get_bound_names(statistic)
        return names

    def _get_columns(self, row_group: _RowGroup) -> dict[str, NDArray[np.float64]]:
        columns = {"count": row_group[0].summary.count}
        for _, _, summary, bounds in row_group:
            columns[summary.statistic] = summary.values
            columns.update(zip(self._get_bound_names(summary.statistic), bounds, strict=False))
        return columns

    def _make_header_and_body(self) -> tuple[display.Row, list[display.Row]]:
        column_names = self._get_column_names()
        body = []
        for row_group in self._group_results():
            key, axes, columns = row_group[0].key, row_group[0].axes, self._get_columns(row_group)
            notes = [result.summary.note or result.summary.advice for result in row_group]
            values = [columns.get(name) for name in column_names]
            body += display.make_rows(key, axes, columns["count"], values, notes)
        if self._has_baseline:
            body.append(["Each result is the difference from the baseline."])
        index_titles = {display.format_title(result.axes) for result in self._results}
        titles = [STATISTICS[name].title if name in STATISTICS else name for name in column_names]
        return [index_titles.pop() if len(index_titles) == 1 else "", *titles], body


def _pad_levels(levels: list[Labels], level_count: int) -> list[Labels]:
    return levels + [("",)] * (level_count - len(levels))


def _can_share_rows(first: Result, second: Result) -> bool:
    return (
        (first.key, first.axes) == (second.key, second.axes)
        and first.summary.statistic != second.summary.statistic
        and np.array_equal(first.summary.count, second.summary.count, equal_nan=True)
    )


def table(
    state: PyTree, labels: object = None, *, confidence: float = 0.95, baseline: PyTree = None
) -> Table:
    """Fetches the results and counts of a state, a bootstrap, or a tree of them, as a table.

    Each result element gets a row, named by its state's keys in the tree and by its labels.
    Different statistics of the same data are columns of the same rows. Labels are shown as text,
    never as markup. The arrays are copied to the host, so the call can't be traced by `jax.jit`.

    Args:
        state: A state or bootstrap of any shape, or a tree of them such as a dict of models. A
            bootstrap adds the columns `low` and `high`.
        labels: Labels that replace the state's own, with one for each group or output. For a state
            with several axes, pass one sequence (or None) per axis. For a dict of states, it may
            be a dict of those.
        confidence: The confidence level of a bootstrap's interval, strictly between 0 and 1.
        baseline: A state or bootstrap, or a tree of them, whose results are subtracted from those
            with the same labels. Each state uses the baseline whose key path ends its own, so one
            model of a dict can be the baseline of all. Two bootstraps give their paired interval.

    Returns:
        A `Table` of float64 values. It prints as text, renders as HTML in a notebook, and has the
        methods `to_dict` and `to_pandas`.

    Raises:
        TypeError: If a leaf of `state` or `baseline` is not a state or bootstrap, or if only one
            of a state and its baseline is a bootstrap.
        ValueError: If `labels` doesn't match a state's shape or the dict's keys, if `confidence`
            is out of range for a bootstrap, or if `baseline` has no matching key, has another
            statistic or shape, or was resampled differently.

    Example:
        >>> state = jmae.update(jmae.init(2), [1.0, 2.0], [0.0, 0.0])
        >>> jmae.table(state, ["wind", "rain"]).to_dict()
        {'mae/wind': 1.0, 'mae/rain': 2.0}
        >>> baseline = jmae.update(jmae.init(2), [3.0, 3.0], [0.0, 0.0])
        >>> jmae.table(state, ["wind", "rain"], baseline=baseline).to_dict()
        {'mae/wind': -2.0, 'mae/rain': -1.0}
    """
    flatten_states(state)  # Raises if a leaf is not a state.
    results = fetch_results(state, "state", labels, confidence, baseline)
    if get_statistics(results) != [DEFAULT_STATISTIC]:
        # The columns name the statistics, so the row names don't have to.
        results = [result.drop_statistic_key() for result in results]
    return Table(results, baseline is not None)
