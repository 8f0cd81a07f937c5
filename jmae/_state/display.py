"""Formats host results as text and as HTML."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jmae._base.statistics import STATISTICS
from jmae._labels.values import format_label
from jmae._state.layout import Axis
from jmae._state.summary import Summary

MAX_ROWS = 24

type Row = Sequence[str]  # A row name followed by formatted numbers, or a single note.


def format_title(axes: Iterable[Axis]) -> str:
    return ", ".join(format_label(axis.name) for axis in axes if axis.name is not None)


def format_row_name(key: str, labels: Iterable[object]) -> str:
    """Joins a state's `key` in its tree, unless it is empty, and a result's label on each axis."""
    return format_label((key, *labels) if key else tuple(labels))


def format_state_text(summary: Summary) -> str:
    values = _format_array(f"State({summary.statistic}=", summary.values)
    count = _format_array("      count=", summary.count)
    is_one_line = "\n" not in values + count
    text = f"{values}, {count.lstrip()})" if is_one_line else f"{values},\n{count})"
    note = summary.note or summary.advice
    return f"{text}  # {note}" if note else text


def format_state_html(summary: Summary, axes: Sequence[Axis]) -> str:
    header = [format_title(axes), STATISTICS[summary.statistic].title, "count"]
    note = summary.note or summary.advice
    body = make_rows("", axes, summary.count, [summary.values, summary.count], [note])
    return format_html_table(header, body)


def _format_array(prefix: str, values: NDArray[np.float64]) -> str:
    """Formats `values` after `prefix`, and indents continuation lines by its length."""
    text = np.array2string(
        values, separator=", ", threshold=MAX_ROWS, formatter={"all": _format_number}
    )
    return prefix + text.replace("\n", "\n" + " " * len(prefix))


def make_rows(
    key: str,
    axes: Sequence[Axis],
    count: NDArray[np.float64],
    columns: Sequence[NDArray[np.float64] | None],
    notes: Iterable[str | None],
) -> list[Row]:
    """Returns rows for the first `MAX_ROWS` result elements, then one for each distinct note.

    If there are more elements than that, those whose `count` is 0 are skipped, unless all are.
    An entry of `columns` that is None gives blank cells.
    """
    is_empty = (count == 0).ravel()
    skips_empty = count.size > MAX_ROWS and not is_empty.all()
    flat_indices = (np.flatnonzero(~is_empty) if skips_empty else np.arange(count.size))[:MAX_ROWS]
    rows: list[Row] = []
    for flat_index in flat_indices:
        indices = np.unravel_index(flat_index, count.shape)
        labels = [axis.labels[index] for axis, index in zip(axes, indices, strict=True)]
        cells = [
            "" if column is None else _format_number(column.flat[flat_index]) for column in columns
        ]
        rows.append([format_row_name(key, labels), *cells])
    if (omitted_count := count.size - len(rows)) > 0:
        empty_count = np.count_nonzero(is_empty) - np.count_nonzero(is_empty[flat_indices])
        suffix = f" ({empty_count:,} empty)" if empty_count else ""
        rows.append([f"and {omitted_count:,} more{suffix}"])
    return rows + [[note] for note in dict.fromkeys(notes) if note]


def format_text_table(header: Row, body: Sequence[Row]) -> str:
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in (header, *body)]
    rows_with_columns = [row for row in rows if len(row) > 1]
    widths = [max(map(len, column)) for column in zip(*rows_with_columns, strict=True)]
    lines = []
    for name, *numbers in rows:
        lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])]))
    return "\n".join(line.rstrip() for line in lines)


def format_html_table(header: Row, body: Sequence[Row]) -> str:
    def format_row(row: Row, cell_tag: str) -> str:
        name, *numbers = map(html.escape, row)
        if not numbers:
            return f'<tr><td colspan="{len(header)}">{name}</td></tr>'
        cells = "".join(f"<{cell_tag}>{number}</{cell_tag}>" for number in numbers)
        return f"<tr><th>{name}</th>{cells}</tr>"

    header_html = format_row(header, "th")
    body_html = "".join(format_row(row, "td") for row in body)
    # The CSS classes stop MathJax from typesetting labels that contain dollar signs.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><thead>{header_html}</thead>'
        f"<tbody>{body_html}</tbody></table>"
    )


def _format_number(value: Any) -> str:
    return f"{value:.15g}" if value.is_integer() else f"{value:.6g}"
