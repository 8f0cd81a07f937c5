"""`plot`, which chooses the chart type and the figure size for a tree of states."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jmae._base.errors import require_extra
from jmae._inputs.trees import PyTree
from jmae._view.chart import Chart, fetch_steps, is_line_axis, is_ordered, make_chart
from jmae._view.draw import MAX_BARS, MAX_INSET_LEGEND_ENTRIES, draw_bars, draw_heat_map, draw_lines
from jmae._view.ticks import get_label_inches

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_SERIES = 10  # The length of matplotlib's default color cycle.
_MIN_PANEL_INCHES = 5
_LEGEND_INCHES = 2


def plot(
    state_or_list: PyTree,
    ax: Any = None,
    *,
    labels: object = None,
    confidence: float = 0.95,
    baseline: PyTree = None,
) -> tuple["Figure", Any]:
    """Plots the results of a state, a bootstrap, or a tree of them, with matplotlib.

    A list of states gives curves over time. Otherwise, a named axis of numbers or dates gives
    lines, a single other axis gives bars, and more axes give a heat map. More than 10 series always
    give a heat map. A bootstrap adds error bars or a band to bars and lines.

    Args:
        state_or_list: A state or bootstrap of any shape, or a tree of them such as a dict of
            models. Each list in it, alone or in a dict, has one entry for each time step.
        ax: The matplotlib axes to draw on. The default is a new figure, large enough for every
            label. For several panels, pass one `Axes` for each, or one subplot to be split.
        labels: Labels that replace the state's own, with one for each group or output. For a state
            with several axes, pass one sequence (or None) per axis. For a dict of states, it may
            be a dict of those.
        confidence: The confidence level of a bootstrap's interval, strictly between 0 and 1.
        baseline: A state or bootstrap, or a tree of them, whose results are subtracted from those
            with the same labels. Each state uses the baseline whose key path ends its own, so a
            single baseline applies to all. Two bootstraps give their paired interval. For curves,
            it may be a list with one entry for each step.

    Returns:
        `(fig, ax)`, the matplotlib `Figure` and `Axes`. Statistics that would share a heat map get
        one panel each, and `ax` is then a 1-D array of `Axes`.

    Raises:
        ModuleNotFoundError: If matplotlib is not installed. It is in the extra `jmae[plot]`.
        TypeError: If a leaf of `state_or_list` or `baseline` is not a state or bootstrap, or if
            only one of a state and its baseline is a bootstrap.
        ValueError: If a list is empty or its states differ in statistic, shape or labels, if
            `labels` or `baseline` doesn't match the states, if `confidence` is out of range for a
            bootstrap, or if `ax` doesn't match the number of panels.

    Example:
        >>> from matplotlib.figure import Figure
        >>> state = jmae.update(jmae.init(2), [1.0, 2.0], [0.0, 0.0])
        >>> fig, ax = jmae.plot(state, Figure().subplots(), labels=["wind", "rain"])
        >>> [label.get_text() for label in ax.get_xticklabels()]
        ['wind', 'rain']
        >>> [float(bar.get_height()) for bar in ax.patches]
        [1.0, 2.0]
    """
    with require_extra("plot"):
        from matplotlib import pyplot

    fetched_steps = fetch_steps(state_or_list, labels, confidence, baseline)
    charts = [make_chart(fetched_steps)]
    if _choose_draw_function(charts[0]) is draw_heat_map and len(charts[0].statistics) > 1:
        charts = [make_chart(fetched_steps.select_statistic(name)) for name in charts[0].statistics]
    if ax is None:
        width, height = np.max([_get_panel_inches(chart) for chart in charts], axis=0)
        min_width, min_height = pyplot.rcParams["figure.figsize"]
        figsize = max(width * len(charts), min_width), max(height, min_height)
        _, ax = pyplot.subplots(1, len(charts), figsize=figsize, layout="constrained")
    panels = _make_panels(np.ravel(ax), len(charts))
    for panel, chart in zip(panels, charts, strict=True):
        _choose_draw_function(chart)(panel, chart)
    return panels[0].get_figure(root=True), panels if len(charts) > 1 else panels[0]


def _get_panel_inches(chart: Chart) -> tuple[float, float]:
    """Returns the minimum width and height of the panel for `chart`."""
    width = max(get_label_inches(chart.x_axis) + 2, _MIN_PANEL_INCHES)
    if _choose_draw_function(chart) is draw_heat_map:
        return width, get_label_inches(chart.legend) + 2
    return width + (_LEGEND_INCHES if len(chart.series) > MAX_INSET_LEGEND_ENTRIES else 0), 0


def _make_panels(subplots: NDArray[Any], panel_count: int) -> NDArray[Any]:
    """Returns `subplots` if there is one for each panel, or else splits a single subplot."""
    if len(subplots) == panel_count:
        return subplots
    subplot_spec = subplots[0].get_subplotspec()
    if len(subplots) > 1 or subplot_spec is None:
        raise ValueError(
            f"This figure has {panel_count} panels, but ax has {len(subplots)}. Pass one Axes for "
            "each panel, or one subplot to be split."
        )
    subplots[0].remove()
    panels: NDArray[Any] = subplot_spec.subgridspec(1, panel_count).subplots()
    return panels


def _choose_draw_function(chart: Chart) -> Callable[["Axes", Chart], None]:
    if len(chart.series) > _MAX_SERIES:
        return draw_heat_map
    if chart.is_over_time or is_line_axis(chart.x_axis):
        return draw_lines
    has_bounds = any(series.has_bounds for series in chart.series)
    if chart.has_series_axis and not has_bounds:
        return draw_heat_map
    bar_count = len(chart.series) * len(chart.x_axis.labels)
    return draw_lines if is_ordered(chart.x_axis) and bar_count > MAX_BARS else draw_bars
