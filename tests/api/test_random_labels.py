"""The same labels give the same result, in any container, dtype, time zone and order."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import jmae

ZONES = ["UTC", "Europe/Oslo", "America/St_Johns"]
HOURS = pd.to_datetime("2026-10-24 23:00") + pd.to_timedelta([0, 1, 2, 3, 900], "h")
DAYS = pd.to_datetime(["1969-12-31", "2026-01-01", "2026-02-01", "2026-02-02", "2100-01-01"])


def make_indexes(values, *dtypes):
    return [pd.Index(values).astype(dtype) for dtype in dtypes]


# Five labels of each type, in several representations. Index 4 is reserved as an unknown label.
LABEL_REPRESENTATIONS = {
    "integers": make_indexes(
        [0, 3, 4, 100, 1], "int64", "uint8", "float32", "Int16", "int64[pyarrow]", object
    ),
    "large integers": make_indexes(
        [2**62 + x for x in range(5)], "int64", "uint64", "Int64", object
    ),
    "floats": make_indexes(
        [0.1, -0.2, 1 / 3, 1e9, 0.3], "float64", "float32", "Float32", "double[pyarrow]"
    ),
    "text": make_indexes(["", "a", "A", "1", "nan"], object, "string", "string[pyarrow]"),
    "days": [
        *map(DAYS.as_unit, ["s", "us", "ns"]),
        pd.Index(DAYS.date),
        pd.Index(DAYS.date, "date32[pyarrow]"),
    ],
    "instants": [
        *(HOURS.tz_localize("UTC").tz_convert(zone) for zone in ZONES),
        HOURS.tz_localize("UTC").astype(pd.ArrowDtype(pa.timestamp("ms", ZONES[1]))),
    ],
    "durations": [
        *map((HOURS - HOURS[0]).as_unit, ["s", "ns"]),
        pd.Index([datetime.timedelta(hours=x) for x in (0, 1, 2, 3, 900)], object),
    ],
}
COLUMN_FACTORIES = {
    "Index": lambda index: index,
    "Series": pd.Series,
    "array": lambda index: index.array,
    "Categorical": pd.Categorical,
    "NumPy": np.asarray,
    "list": lambda index: list(np.asarray(index)),
    "Arrow": lambda index: pa.array(pd.Series(index)),
    "Arrow dictionary": lambda index: pa.chunked_array(
        [pa.array(pd.Series(index)).dictionary_encode()]
    ),
    "polars": lambda index: pl.from_arrow(pa.array(pd.Series(index))),
    "xarray": lambda index: xr.DataArray(np.zeros(len(index)), {"row": index}).row,
}
ERRORS = np.array([1.0, 2, 4, 8])
parametrize_label_types = pytest.mark.parametrize("label_type", LABEL_REPRESENTATIONS)
permutations = st.permutations(range(4))


def draw_index(data, label_type, indices):
    return data.draw(st.sampled_from(LABEL_REPRESENTATIONS[label_type]))[list(indices)]


def draw_column(data, label_type, indices):
    return COLUMN_FACTORIES[data.draw(st.sampled_from(sorted(COLUMN_FACTORIES)))](
        draw_index(data, label_type, indices)
    )


@parametrize_label_types
@given(data=st.data(), order=permutations, row_order=permutations)
def test_groups_and_merges_match_labels_in_any_container(label_type, data, order, row_order):
    def score_in_order(order):
        metric = jmae.Metric(groups={"key": draw_column(data, label_type, order)})
        keys = draw_column(data, label_type, row_order * 2)
        return metric, metric.update(metric.init(), ERRORS[row_order * 2], np.zeros(8), groups=keys)

    metric, state = score_in_order(order)
    for result in (state, state + score_in_order(row_order)[1]):
        assert_close(jmae.compute(result), ERRORS[order])
    with pytest.raises(ValueError, match=r"groups\['key'\] holds"):
        metric.update(
            state,
            np.zeros(8),
            np.zeros(8),
            groups=draw_column(data, label_type, [4, *row_order, 0, 0, 0]),
        )


def draw_labelled_errors(data, label_type, indices, container):
    index = draw_index(data, label_type, indices)
    index = pd.CategoricalIndex(index) if data.draw(st.booleans()) else index
    values = np.append(ERRORS, 0)[list(indices)]
    if container == "rows":
        return pd.Series(values, index)
    if container == "columns":
        return pd.DataFrame([values], columns=index)
    return xr.DataArray(values, {"key": index})


@parametrize_label_types
@settings(max_examples=settings().max_examples * 2)
@given(st.data(), permutations, permutations, st.sampled_from(["rows", "columns", "coordinate"]))
def test_inputs_and_outputs_match_labels_in_any_container(
    label_type, data, preds_order, target_order, container
):
    preds = draw_labelled_errors(data, label_type, preds_order, container) * 3
    metric = jmae.Metric({"key": draw_column(data, label_type, range(4))})

    def compute_mae(indices):
        return metric.forward(
            metric.init(), preds, draw_labelled_errors(data, label_type, indices, container)
        )[1]

    assert_close(compute_mae(preds_order), 2 * ERRORS)
    if container == "rows" and preds_order != target_order:
        with pytest.raises(ValueError, match="row index"):
            compute_mae(target_order)
    else:
        assert_close(compute_mae(target_order), 2 * ERRORS)
    with pytest.raises(ValueError, match=r"row index|labels of .* don't match"):
        compute_mae([4, *preds_order[1:]])
