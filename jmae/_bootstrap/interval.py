"""Computes a confidence interval from a bootstrap's replicates."""

import functools

import jax
import numpy as np
from jax import Array

from jmae._base.arrays import get_array_namespace, where
from jmae._base.statistics import STATISTICS
from jmae._bootstrap.expansion import compute_expansion_factor
from jmae._state.bootstrap import Bootstrap, check_bootstrap
from jmae._state.state import State, align_state_labels, get_leaves, get_metadata
from jmae._totals.execution_mode import StateOperation
from jmae._totals.unpacked_state import Leaves, compute_result, unpack_state


def interval(
    state: Bootstrap, confidence: float = 0.95, baseline: Bootstrap | None = None
) -> tuple[Array, Array]:
    """Computes the confidence interval of a bootstrap's result, for each group and output.

    This is the percentile interval of the replicates, widened by Student's t so that it has the
    nominal coverage with few clusters. Without `baseline`, the bounds of an MAE or RMSE are
    clipped at 0. The function works under `jax.jit`, with a static `confidence`.

    Args:
        state: A bootstrap from `jmae.bootstrap.init` or `jmae.bootstrap.resample`.
        confidence: The probability with which the interval should cover the true value, strictly
            between 0 and 1.
        baseline: The bootstrap of another model, for a paired interval of the result of `state`
            minus that of `baseline`. Both must have the same statistic, number of replicates,
            rows, masks and weights. Without clusters, they must also have had the same keys,
            targets and batches. Their result elements are matched by label.

    Returns:
        `(low, high)`, each with the shape and dtype of `state.estimate.sum`. They are NumPy values
        if the bootstraps hold NumPy arrays, and otherwise JAX arrays. Both are NaN for a result
        element that is not finite, or that has fewer than two samples or clusters.

    Raises:
        TypeError: If `state` or `baseline` is not a bootstrap.
        ValueError: If `confidence` is out of range, if `state` or `baseline` is a stack of
            bootstraps, or if `baseline` has another statistic or shape, or labels that `state`
            lacks. Also if `baseline` was resampled differently, which under `jax.jit` gives NaN
            bounds instead.

    Example:
        >>> key, target = jax.random.key(0), np.zeros(1000)
        >>> preds = np.random.default_rng(0).exponential(size=1000)
        >>> state = jmae.bootstrap.update(jmae.bootstrap.init(1000), key, preds, target)
        >>> low, high = jmae.bootstrap.interval(state)
        >>> bool(low < jmae.compute(state.estimate) < high)
        True
        >>> baseline = jmae.bootstrap.update(jmae.bootstrap.init(1000), key, 1.1 * preds, target)
        >>> low, high = jmae.bootstrap.interval(state, baseline=baseline)
        >>> bool(high < 0)  # `state` has a significantly lower MAE.
        True
    """
    check_bootstrap("state", state)
    if baseline is not None:
        _, baseline = align_bootstraps(state, baseline)
    return compute_bounds(state, confidence, baseline)


def compute_bounds(
    state: Bootstrap, confidence: float, baseline: Bootstrap | None = None
) -> tuple[Array, Array]:
    """Implements `interval` for bootstraps that are already validated and aligned."""
    if not 0 < confidence < 1:
        raise ValueError(
            f"confidence must be between 0 and 1, but is {confidence}. Use 0.95 for a 95% interval."
        )
    if baseline is not None and baseline.replicates.sum.shape != state.replicates.sum.shape:
        raise ValueError(
            f"baseline has replicates of shape {baseline.replicates.sum.shape} and state has "
            f"{state.replicates.sum.shape}. Give both the same num_replicates and the same axes. "
            "For labels that only baseline has, use jmae.table."
        )
    states = list(map(get_leaves, (*state, *(baseline or ()))))
    statistic = get_metadata(state.estimate).statistic
    low, high, is_paired = _compute_bounds_from_leaves(states, statistic, float(confidence))
    can_check_pairing = baseline is not None and not isinstance(is_paired, jax.core.Tracer)
    if can_check_pairing and not jax.device_get(is_paired):
        raise ValueError(
            "baseline was resampled differently from state, so they can't be paired. Both need "
            "the same rows, masks and weights. Without clusters, they also need the same keys, "
            "targets, batches and labels."
        )
    return low, high


def check_same_statistic(state: State, baseline: State) -> None:
    statistics = [get_metadata(state).statistic, get_metadata(baseline).statistic]
    if statistics[0] != statistics[1]:
        raise ValueError(
            f"state and baseline must have one statistic, but have {statistics}. Pass a baseline "
            f"with statistic={statistics[0]!r}."
        )


def align_bootstraps(state: Bootstrap, baseline: Bootstrap) -> tuple[Bootstrap, Bootstrap]:
    """Validates `baseline`, and reindexes both bootstraps to the union of their labels."""
    check_bootstrap("baseline", baseline)
    check_same_statistic(state.estimate, baseline.estimate)
    estimates = align_state_labels([state.estimate, baseline.estimate])
    replicates = align_state_labels([state.replicates, baseline.replicates])
    return Bootstrap(estimates[0], replicates[0]), Bootstrap(estimates[1], replicates[1])


@functools.partial(StateOperation, static_argnums=[1, 2])
def _compute_bounds_from_leaves(
    states: list[Leaves], statistic: str, confidence: float
) -> list[Array]:
    """Returns the two bounds, and whether the bootstrap and its baseline had the same draws.

    `states` holds the estimate and the replicates, followed by those of any baseline.
    """
    estimate, replicates, *baseline = map(unpack_state, states)
    count, replicate_counts = estimate.weight.rounded, replicates.weight.rounded
    xp, values = get_array_namespace(replicate_counts), compute_result(replicates, statistic)
    center, is_paired = compute_result(estimate, statistic), xp.array(True)
    if baseline:
        baseline_count, baseline_replicate_counts = (state.weight.rounded for state in baseline)
        values = values - compute_result(baseline[1], statistic).astype(values.dtype)
        center = center - compute_result(baseline[0], statistic).astype(center.dtype)
        baseline_replicate_counts = baseline_replicate_counts.astype(replicate_counts.dtype)
        are_close = xp.isclose(replicate_counts, baseline_replicate_counts, atol=0, equal_nan=True)
        is_paired = (are_close.all(0) | (count == 0) | (baseline_count == 0)).all()

    # A replicate that drew no sample is NaN, and is ignored. Any other NaN must propagate.
    has_nan = (xp.isnan(values) & (replicate_counts != 0)).any(0)
    relative_counts = replicate_counts / where(count == 0, 1, count)[None]
    is_defined = is_paired & ~has_nan & ~_has_single_sample(relative_counts)
    factor = compute_expansion_factor(relative_counts, confidence)
    quantiles = _compute_quantiles(values, (1 - confidence) / 2, (1 + confidence) / 2)
    bounds = [center + (quantile - center) * factor for quantile in quantiles]
    if not (baseline or STATISTICS[statistic].is_signed):
        bounds = [xp.maximum(bound, 0) for bound in bounds]
    low, high = (where(is_defined, bound, np.nan).astype(values.dtype)[()] for bound in bounds)
    return [low, high, is_paired]


def _compute_quantiles(values: Array, *probabilities: float) -> list[Array]:
    """Computes `nanquantile` along axis 0. NumPy's version makes a call for each column."""
    xp = get_array_namespace(values)
    sorted_values = xp.sort(values, axis=0)  # NaN sorts last.
    last_index = xp.maximum((~xp.isnan(values)).sum(0, keepdims=True) - 1, 0).astype(values.dtype)
    quantiles = []
    for probability in probabilities:
        fractional_index = probability * last_index
        lower, upper = (
            xp.take_along_axis(sorted_values, index.astype(np.int32), 0)
            for index in (xp.floor(fractional_index), xp.ceil(fractional_index))
        )
        fraction = fractional_index - xp.floor(fractional_index)
        quantiles.append((lower + (upper - lower) * fraction)[0])
    return quantiles


def _has_single_sample(relative_counts: Array) -> Array:
    """Detects a single sample, which gives no variance: all `relative_counts` are then integers."""
    rounded = get_array_namespace(relative_counts).round(relative_counts)
    are_integers: Array = (abs(relative_counts - rounded) <= 1e-5 * rounded).all(0)
    return are_integers
