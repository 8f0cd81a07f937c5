"""Draws a `Chart` on matplotlib axes, as a heat map, as bars or as lines."""

import datetime
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jmae._base.statistics import STATISTICS
from jmae._labels.values import format_label
from jmae._view.chart import Chart
from jmae._view.ticks import set_tick_labels

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

MAX_INSET_LEGEND_ENTRIES = 4  # A legend with more entries would cover the data.
MAX_BARS = 48
_OUTSIDE_LEGEND_STYLE = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
_MIN_VISIBLE_PIXELS = 2  # A narrower bar or heat map cell may not be rendered.
_MARKER_ROW_HEIGHT = 0.05  # Of one series' non-finite markers, as a fraction of the axes' height.


class _NonFinitePoints(NamedTuple):
    """The points of one series that have a nonzero count, and are NaN or infinite."""

    x: list[Any]
    values: NDArray[np.float64]
    color: Any


def draw_heat_map(ax: "Axes", chart: Chart) -> None:
    grid = np.full((len(chart.series), len(chart.x_axis.labels)), np.nan)
    for row, series in zip(grid, chart.series, strict=True):
        row[: len(series.values)] = series.values
    style: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
    if _is_signed(chart):  # Center the colormap on zero.
        max_magnitude = abs(grid[np.isfinite(grid)]).max(initial=0) or 1
        style |= {"cmap": "coolwarm", "vmin": -max_magnitude, "vmax": max_magnitude}
    style["extent"] = -0.5, grid.shape[1] - 0.5, len(grid) - 0.5, -0.5
    grid = _downsample_rows(_downsample_rows(grid, ax.bbox.height).T, ax.bbox.width).T
    ax.figure.colorbar(ax.imshow(grid, **style), ax=ax, label=_format_value_title(chart))
    set_tick_labels(ax.yaxis, chart.legend)
    set_tick_labels(ax.xaxis, chart.x_axis)


def _downsample_rows(grid: NDArray[np.float64], pixel_count: float) -> NDArray[np.float64]:
    """Bins rows that are too thin to render, and keeps each bin's value of largest magnitude."""
    bin_count = max(1, int(pixel_count / _MIN_VISIBLE_PIXELS))
    if len(grid) <= bin_count:
        return grid
    starts = np.arange(bin_count) * len(grid) // bin_count
    finite_grid = np.where(np.isfinite(grid), grid, np.nan)
    maxima, minima = np.fmax.reduceat(finite_grid, starts), np.fmin.reduceat(finite_grid, starts)
    return np.where(maxima >= -minima, maxima, minima)


def draw_bars(ax: "Axes", chart: Chart) -> None:
    series_count, position_count = len(chart.series), len(chart.x_axis.labels)
    width = 0.8 / series_count
    are_thin = width * ax.bbox.width / position_count < _MIN_VISIBLE_PIXELS
    handles: list[Artist] = []
    non_finite_points = []
    for series_index, series in enumerate(chart.series):
        x = np.arange(position_count) + (series_index - (series_count - 1) / 2) * width
        values, low, high, _ = series
        is_finite = np.isfinite(values)
        if are_thin:  # Unlike a bar's width, a line's doesn't shrink with the number of positions.
            color, indices = f"C{series_index}", series.non_finite_indices
            handles.append(ax.vlines(x[is_finite], 0, values[is_finite], color, linewidth=1))
            non_finite_points.append(_NonFinitePoints(x[indices].tolist(), values[indices], color))
        else:
            handles.append(ax.bar(x, np.where(is_finite, values, 0), width)[0])
            # Annotate non-finite values, because a missing bar would look like an error of zero.
            for position, value in zip(x[~is_finite], values[~is_finite], strict=True):
                rotation = 90 if series_count * position_count > 12 else 0
                ax.text(position, 0, str(value), ha="center", va="bottom", rotation=rotation)
        if series.has_bounds:
            midpoint, half_width, capsize = (low + high) / 2, (high - low) / 2, 0 if are_thin else 3
            ax.errorbar(x, midpoint, half_width, fmt="none", color="k", capsize=capsize)
    margin = max(0.75, position_count / 200)  # The spines would hide a thin bar at the edge.
    ax.set_xlim(-margin, position_count - 1 + margin)
    _draw_ylabel_and_legend(ax, chart, handles)
    _draw_non_finite_markers(ax, non_finite_points)
    set_tick_labels(ax.xaxis, chart.x_axis)


def draw_lines(ax: "Axes", chart: Chart) -> None:
    x: Sequence[Any] = chart.x_axis.labels
    if isinstance(x[0], datetime.timedelta):
        x = [duration / datetime.timedelta(hours=1) for duration in x]
        ax.xaxis.set_major_formatter("{x:g} h")
    elif isinstance(x[0], datetime.datetime):
        ax.tick_params("x", labelrotation=90)
    elif all(isinstance(label, int) for label in x):
        ax.locator_params(axis="x", integer=True)

    handles, non_finite_points = [], []
    for series in chart.series:
        values, series_x = series.values, x[: len(series.values)]
        markevery = None if len(x) <= MAX_BARS else _find_isolated_points(values)
        (line,) = ax.plot(series_x, values, marker=".", markevery=markevery)
        handles.append(line)
        color, indices = line.get_color(), series.non_finite_indices
        if series.has_bounds:
            ax.fill_between(series_x, series.low, series.high, color=color, alpha=0.2, lw=0)
        non_finite_x = [x[index] for index in indices]
        non_finite_points.append(_NonFinitePoints(non_finite_x, values[indices], color))
    _draw_ylabel_and_legend(ax, chart, handles)
    _draw_non_finite_markers(ax, non_finite_points)
    xlabel = "" if chart.x_axis.name is None else format_label(chart.x_axis.name)
    ax.set_xlabel(xlabel, parse_math=False)


def _find_isolated_points(values: NDArray[np.float64]) -> list[bool]:
    """Returns a mask of the finite `values` with no finite neighbour, which no line shows."""
    is_finite = np.pad(np.isfinite(values), 1)
    is_isolated: list[bool] = (is_finite[1:-1] & ~is_finite[:-2] & ~is_finite[2:]).tolist()
    return is_isolated


def _draw_non_finite_markers(ax: "Axes", points_per_series: Sequence[_NonFinitePoints]) -> None:
    """Draws crosses in a band below the data, so that a diverged run differs from a short one."""
    from matplotlib.transforms import offset_copy

    rows = [points for points in points_per_series if points.x]
    if not rows:
        return
    low, high = ax.get_ylim()
    band_fraction = _MARKER_ROW_HEIGHT * len(rows)
    bottom = low - (high - low) * band_fraction / (1 - band_fraction)
    ax.axhspan(bottom, low, color="0.92", zorder=0)
    ax.set_ylim(bottom, high)
    marker_transform = ax.get_xaxis_transform()
    text_transform = offset_copy(marker_transform, ax.get_figure(root=True), x=-6, units="points")
    for row_index, (x, values, color) in enumerate(rows):
        height = _MARKER_ROW_HEIGHT * (row_index + 0.5)
        ax.plot(x, [height] * len(x), "x", color=color, transform=marker_transform)
        style: dict[str, Any] = {"color": color, "ha": "right", "va": "center"}
        ax.text(x[0], height, str(values[0]), transform=text_transform, **style)


def _draw_ylabel_and_legend(ax: "Axes", chart: Chart, handles: Sequence["Artist"]) -> None:
    ax.set_ylabel(_format_value_title(chart))
    if _is_signed(chart):
        ax.axhline(0, color="k", linewidth=0.8)
    labels = list(map(format_label, chart.legend.labels))
    if any(labels):
        title = None if chart.legend.name is None else format_label(chart.legend.name)
        is_outside = len(labels) > MAX_INSET_LEGEND_ENTRIES
        style: dict[str, Any] = _OUTSIDE_LEGEND_STYLE if is_outside else {}
        legend = ax.legend(handles, labels, title=title, **style)
        for text in (*legend.get_texts(), legend.get_title()):
            text.set_parse_math(False)


def _format_value_title(chart: Chart) -> str:
    title = ", ".join(STATISTICS[name].title for name in chart.statistics)
    return f"{title} minus the baseline's" if chart.has_baseline else title


def _is_signed(chart: Chart) -> bool:
    return chart.has_baseline or any(STATISTICS[name].is_signed for name in chart.statistics)
