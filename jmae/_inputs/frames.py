"""Aligns the columns of frames to one order."""

from jmae._base.third_party_types import ThirdPartyObject, is_library_instance, is_pandas
from jmae._inputs.rows import get_row_labels
from jmae._labels.axes import get_axis_labels, have_permuted_names
from jmae._labels.matching import (
    are_labels_equal,
    get_levels,
    is_default_index,
    make_mismatch_error,
    match_names,
)


class ColumnAligner:
    """Records the column names of each argument. Disjoint lists of names pair by position."""

    def __init__(self) -> None:
        self._names_by_argument: dict[str, ThirdPartyObject] = {}

    def align_frame(self, name: str, value: ThirdPartyObject) -> ThirdPartyObject:
        column_names = get_axis_labels(value, 1)
        if column_names is None or not len(column_names):
            return value
        for expected in self._names_by_argument.values():
            if are_labels_equal(column_names, expected):
                return value
        order = self._find_order(name, column_names)
        if order is None:
            self._names_by_argument[name] = column_names
            return value
        return _take_columns(value, order)

    def align_series(
        self, name: str, series: ThirdPartyObject, arguments: dict[str, ThirdPartyObject]
    ) -> ThirdPartyObject:
        """Aligns a `series` that is indexed by column names, as a row with a value per column."""
        frames = {argument: arguments[argument] for argument in self._names_by_argument}
        if not _is_indexed_by_column(series, frames):
            return series
        order = self._find_order(name, series.index)
        return series if order is None else series.to_numpy()[None, order]

    def _find_order(self, name: str, column_names: ThirdPartyObject) -> list[int] | None:
        for reference_name, expected in self._names_by_argument.items():
            order, has_overlap = match_names(column_names, expected)
            if order is not None:
                return order.tolist()  # type: ignore[no-any-return]
            if has_overlap:
                raise make_mismatch_error(
                    "the columns",
                    {reference_name: get_levels(expected), name: get_levels(column_names)},
                )
        return None


def _is_indexed_by_column(series: ThirdPartyObject, frames: dict[str, ThirdPartyObject]) -> bool:
    """Returns whether the index of `series` may hold column names. Axis names have priority."""
    if any(_is_named_after_rows(series, frame) for frame in frames.values()):
        return False
    if any(have_permuted_names(series, frame) for frame in frames.values()):
        return True
    row_indexes = get_row_labels(frames).values()
    if is_default_index(series.index) or any(
        are_labels_equal(series.index, row_index) for row_index in row_indexes
    ):
        return False
    for frame in frames.values():
        num_rows, num_columns = frame.shape[:2]
        fits_only_rows = len(series) == num_rows != num_columns
        is_unnamed_square = len(series) == num_rows and is_default_index(get_axis_labels(frame, 1))
        if not (fits_only_rows or is_unnamed_square):
            return True
    return False


def _take_columns(value: ThirdPartyObject, order: list[int]) -> ThirdPartyObject:
    if is_library_instance(value, "polars", "DataFrame"):
        # polars' column selection would interpret names as patterns.
        return type(value)([value.to_series(index) for index in order])
    if is_library_instance(value, "pyarrow", "Table", "RecordBatch"):
        return value.select(order)
    return (
        value.iloc[:, order]
        if is_library_instance(value, "pandas", "DataFrame")
        else value[:, order]
    )


def _is_named_after_rows(series: ThirdPartyObject, frame: ThirdPartyObject) -> bool:
    level_names = set(series.index.names) - {None}
    return is_pandas(frame) and any(
        name in frame.index.names and name not in frame.columns.names for name in level_names
    )
