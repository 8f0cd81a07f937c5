"""Fetches a state's results to the host, with a note that explains any misleading value."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jmae._base.arrays import DType, HostArray
from jmae._base.statistics import STATISTICS, Statistic
from jmae._totals import provenance
from jmae._totals.transfers import convert_leaves_to_numpy
from jmae._totals.unpacked_state import (
    LOST_RESIDUE_COUNT,
    Leaves,
    NanCauses,
    find_leaf_error,
    find_nan_causes,
    get_exact_totals,
    unpack_state,
)

_DOUBLE_COUNT_NOTE = (
    "NaN because states that may be copies of each other were summed across devices or "
    "processes, which would count their data once for each. If they are copies, keep one "
    "running state with update(..., axis_name=). If they hold different data, start from "
    "empty states, and add the old ones after the merge."
)
_LOST_RESIDUE_NOTE = (
    "NaN because a checkpoint was restored without its third array, residue, whose key did not "
    "match. It has another statistic or other labels than its template, or an earlier release "
    "saved it. Restore into the template that it was saved from, or see "
    "'Opening an old checkpoint' in jmae's docs/checkpoints.md."
)
_INVALID_VALUE_NOTE = (
    "NaN because a weight was negative or NaN, a float mask held a value other than 0 and 1, "
    "or a group id or label was unknown."
)
_WEIGHT_RANGE_NOTE = "NaN because the weights are too large or too small for {dtype}. Rescale them."
_RESCALE_HINT = "Rescale the data, or turn on jax_enable_x64."
_SQUARE_OVERFLOW_NOTE = "NaN because an error's square is too large for {dtype}. " + _RESCALE_HINT
_SQUARE_UNDERFLOW_NOTE = (
    "An RMSE below {min_rmse:.0e} is only known to be that small, as its squared errors underflow "
    "in {dtype}. " + _RESCALE_HINT
)
_INFINITE_NOTE = (
    "inf because an error is infinite, or the total is too large for {dtype}. " + _RESCALE_HINT
)
_UNMERGED_ADVICE = (
    "This is one device's data, or a stack of such states. That is right if each device has its "
    "own model, and after lax.pmean. If the devices share one model's data, get the total with "
    "jmae.merge(stack, axis=0), or with update(..., axis_name=) in the step."
)


class Summary(NamedTuple):
    """A state's results on the host. A pickled `Table` depends on this class's name and fields.

    Attributes:
        statistic: The name of the statistic.
        values: The result elements.
        count: The sum of weights for each result element.
        note: Why a value is non-finite or inaccurate. NaN data and empty results have no note.
        advice: Why a correct value may cover only part of the data. `note` takes precedence.
    """

    statistic: str
    values: NDArray[np.float64]
    count: NDArray[np.float64]  # type: ignore[assignment]
    note: str | None
    advice: str | None


@np.errstate(all="ignore")
def summarize_state(state: Leaves, statistic_name: str) -> Summary:
    statistic, unpacked = STATISTICS[statistic_name], unpack_state(convert_leaves_to_numpy(state))
    total, count = get_exact_totals(unpacked)
    nan_causes = find_nan_causes(unpacked, statistic_name)
    values = np.where(nan_causes.any(), np.nan, statistic.finalize(np.asarray(total / count)))

    # Every note concerns a non-finite value, or an RMSE whose squares underflow.
    may_have_note = statistic.is_squared or not np.isfinite(values).all()
    dtype = unpacked.total.rounded.dtype
    note = _choose_note(values, count, nan_causes, statistic, dtype) if may_have_note else None
    advice = _UNMERGED_ADVICE if provenance.is_unmerged(unpacked.provenance_tags) else None
    return Summary(statistic_name, values, count, note, advice)


def _choose_note(
    values: HostArray, count: HostArray, nan_causes: NanCauses, statistic: Statistic, dtype: DType
) -> str | None:
    template = ""
    min_rmse = 10 ** np.ceil(np.log10(float(np.finfo(dtype).tiny)) / 2)  # 1e-18 for float32.
    if (count == LOST_RESIDUE_COUNT).any():
        template = _LOST_RESIDUE_NOTE
    elif nan_causes.is_double_counted:
        template = _DOUBLE_COUNT_NOTE
    elif np.isnan(count).any():
        template = _INVALID_VALUE_NOTE
    elif (nan_causes.has_invalid_weights & (count != 0)).any():
        template = _WEIGHT_RANGE_NOTE
    elif np.any(nan_causes.has_overflowed):
        template = _SQUARE_OVERFLOW_NOTE
    elif np.isinf(values).any():
        template = _INFINITE_NOTE
    elif statistic.is_squared and ((values > 0) & (values < 0.99 * min_rmse)).any():
        template = _SQUARE_UNDERFLOW_NOTE
    return template.format(dtype=dtype, min_rmse=min_rmse) or None


def is_deleted(leaf: object) -> bool:
    return isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer) and leaf.is_deleted()


def is_readable(state: Leaves) -> bool:
    """Returns whether the leaves are valid arrays that this process can fetch.

    They may instead be tracers, deleted arrays, or other objects such as partition specs.
    """

    def can_fetch_leaf(leaf: object) -> bool:
        if isinstance(leaf, jax.core.Tracer) or is_deleted(leaf):
            return False
        if isinstance(leaf, Array):
            return leaf.is_fully_addressable or leaf.is_fully_replicated
        return isinstance(leaf, np.ndarray | np.generic)

    return all(map(can_fetch_leaf, state)) and find_leaf_error(state) is None
