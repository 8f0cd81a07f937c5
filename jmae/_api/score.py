"""`score`, which infers a layout from labelled data and returns its states in one call."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from jmae._base.arguments import make_options
from jmae._base.batch import Inputs
from jmae._base.statistics import DEFAULT_STATISTIC, StatisticName, StatisticNames, check_statistic
from jmae._inputs.inferred_axes import (
    check_result_count,
    find_groups,
    get_columns_by_name,
    get_retained_labels,
)
from jmae._inputs.metric_axes import make_layout
from jmae._inputs.shared import list_arrays, load_inputs, map_arrays
from jmae._inputs.trees import PyTree
from jmae._state.metadata import Settings, StateMetadata
from jmae._state.state import State, get_default_dtype, get_state_class
from jmae._steps.update_states import make_call_options, update_states
from jmae._totals import unpacked_state


@overload
def score[Key](  # type: ignore[overload-overlap]
    preds: Mapping[Key, object],
    target: object,
    *,
    by: object = ...,
    keep: Hashable | Sequence[Hashable] = ...,
    statistic: StatisticName | StatisticNames = ...,
    mask: object = ...,
    weights: object = ...,
    skip_missing: bool = ...,
    period: float | None = ...,
) -> dict[Key, Any]: ...


@overload
def score(
    preds: object,
    target: object,
    *,
    by: object = ...,
    keep: Hashable | Sequence[Hashable] = ...,
    statistic: StatisticName = ...,
    mask: object = ...,
    weights: object = ...,
    skip_missing: bool = ...,
    period: float | None = ...,
) -> State: ...


@overload
def score(
    preds: object,
    target: object,
    *,
    by: object = ...,
    keep: Hashable | Sequence[Hashable] = ...,
    statistic: StatisticNames,
    mask: object = ...,
    weights: object = ...,
    skip_missing: bool = ...,
    period: float | None = ...,
) -> dict[str, State]: ...


def score(
    preds: object,
    target: object,
    *,
    by: object = None,
    keep: Hashable | Sequence[Hashable] = (),
    statistic: StatisticName | StatisticNames = DEFAULT_STATISTIC,
    mask: object = None,
    weights: object = None,
    skip_missing: bool = False,
    period: float | None = None,
) -> PyTree:
    """Computes the state of labelled data in one call, grouped by the labels that occur in it.

    Pass the state to `compute`, `table` or `plot` to see its results. States of different files
    `merge` by label, and `select` and `bootstrap.resample` take their axis names.

    `mask`, `weights` and each key in `by` have either the leading axes of `preds`, so that the
    shape `(B,)` means one value per sample, or all of its axes, with size 1 where they broadcast.
    Labelled data is aligned by its labels.

    Args:
        preds: Predictions of any numeric or boolean dtype: a JAX or NumPy array, a list, a torch
            tensor, or a pandas, polars, Arrow, xarray or dask container. For several models, a
            dict of those.
        target: True values, with exactly the shape of `preds`. The dtype may differ.
        by: The keys to group by: a frame, a dict that maps names to labels, a named Series,
            DataArray or MultiIndex, or a list of those. Each key becomes an axis of the labels that
            occur in it, sorted or in a categorical's own order. A MultiIndex is one key whose
            labels are tuples, and `merge`, `select` and `bootstrap.resample` take its level names.
        keep: The name of an xarray dimension to retain, or a list of names. "columns" retains a
            frame's columns.
        statistic: "mae", "rmse" or "bias", or a tuple of those.
        mask: Booleans, integers, or floats that are all 0 or 1. An element counts where the mask
            is nonzero.
        weights: Non-negative weights. An element of weight 0 does not count.
        skip_missing: Whether to exclude the elements whose target is NaN.
        period: The period of circular data, such as 360 for degrees. The error is then the
            shortest distance modulo `period`.

    Returns:
        A `State` with one axis for each key in `by`, and then one for each name in `keep`. It is
        float32, or float64 with x64 on, and consists of NumPy arrays if no input is a JAX array.
        A combination of labels with no data has a count of 0 and a result of NaN. A tuple of
        statistics gives a dict of states, and a dict of `preds` gives a dict with the same keys,
        as in `states[model][statistic]`.

    Raises:
        TypeError: If an array is not numeric, or `by` or an option has the wrong type.
        ValueError: If shapes or labels don't match, a name in `keep` is unknown, a key is empty or
            has a missing label in a row that counts, or the states would have more than 2**26
            result elements. Also if host data has an invalid mask value or weight. In a JAX array,
            such a value makes the result NaN instead.

    Example:
        >>> jmae.table(jmae.score([8, 5, 1], [5, 5, 5], by={"store": ["oslo", "rome", "oslo"]}))
        store  MAE  count
        oslo   3.5      2
        rome     0      1
        >>> jmae.score({"old": [3, 1], "new": [1, 1]}, [0, 0])
        {'old': State(mae=2, count=2), 'new': State(mae=1, count=2)}
    """
    statistics = check_statistic(statistic)
    options = make_options(None, skip_missing, period)
    (inputs,) = load_inputs([Inputs(preds, target, mask, weights, get_columns_by_name(by))])
    groups = find_groups(inputs.groups)  # type: ignore[arg-type]
    outputs = get_retained_labels(keep, [*list_arrays(inputs.preds), *list_arrays(inputs.target)])
    state_count = len(list_arrays(preds)) * (1 if isinstance(statistics, str) else len(statistics))
    check_result_count(groups.labels, tuple(map(len, outputs.values())), state_count)
    layout = make_layout(groups.labels or None, outputs or 1, is_inferred=True)

    settings = Settings(skip_missing=options.skip_missing or None, period=options.period)
    zeros = unpacked_state.make_empty_leaves(np, layout.shape, get_default_dtype())

    def make_empty_state(statistic_name: str) -> PyTree:
        return get_state_class(StateMetadata(statistic_name, layout, settings))._make(zeros)

    if isinstance(statistics, str):
        empty_states = make_empty_state(statistics)
    else:
        empty_states = {name: make_empty_state(name) for name in statistics}
    # The options are None because `empty_states` carry `settings`.
    call_options = make_call_options(empty_states, None, None, None, None, returns_values=False)
    states, _ = update_states(
        map_arrays(lambda _: empty_states, preds),
        inputs._replace(groups=groups.keys or None),
        call_options,
        groups.known_indices,
    )
    return {key: states[key] for key in preds} if isinstance(preds, Mapping) else states
