"""The tick labels of a figure's axes."""

from typing import TYPE_CHECKING, Any

from jmae._labels.values import format_label
from jmae._state.layout import Axis
from jmae._view.chart import is_ordered

if TYPE_CHECKING:
    from matplotlib.axis import XAxis, YAxis

_MAX_TICK_LABELS = 400
_INCHES_PER_LABEL = 0.17
_POINTS_PER_CHARACTER, _POINTS_PER_LINE = 7, 11  # In the default font.


def get_label_inches(axis: Axis) -> float:
    """Returns the length needed for all the labels of `axis`, or 0 if not all must be shown."""
    shows_all_labels = not is_ordered(axis) and len(axis.labels) <= _MAX_TICK_LABELS
    return len(axis.labels) * _INCHES_PER_LABEL if shows_all_labels else 0


def set_tick_labels(plot_axis: "XAxis | YAxis", axis: Axis) -> None:
    """Sets the ticks and title of matplotlib's `plot_axis` from the labels and name of `axis`."""
    label_count, is_x_axis = len(axis.labels), plot_axis.axis_name == "x"
    title = "" if axis.name is None else format_label(axis.name)
    if label_count > _MAX_TICK_LABELS and not is_ordered(axis):
        # A subset of unordered labels would appear to apply to the positions between them.
        plot_axis.set_ticks([])
        title = f"{title} ({label_count:,}, too many to name)".strip()
        plot_axis.set_label_text(title, parse_math=False)
        return
    can_skip_labels = label_count > 24 and is_ordered(axis)
    ticks = range(0, label_count, label_count // 10 if can_skip_labels else 1)
    tick_labels = [format_label(axis.labels[index]) for index in ticks]
    pixel_count = plot_axis.axes.bbox.width if is_x_axis else plot_axis.axes.bbox.height
    points_per_label = 72 * pixel_count / plot_axis.axes.figure.dpi / len(tick_labels)

    style: dict[str, Any] = {"parse_math": False, "rotation": 0}
    if is_x_axis and _POINTS_PER_CHARACTER * max(map(len, tick_labels)) > points_per_label:
        style["rotation"] = 90  # Slanted text would extend under the neighbouring bars.
    if points_per_label < _POINTS_PER_LINE:
        style["fontsize"] = points_per_label * 0.9
    plot_axis.set_ticks(ticks, tick_labels, **style)
    plot_axis.set_label_text(title, parse_math=False)
