"""Creates bootstraps from states that have a cluster axis.

A replicate's totals are the sum of the clusters' totals, each multiplied by its draw. All the
replicates of all the states are therefore one matrix product.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
from jax import Array

from jmae._base import mesh
from jmae._base.arguments import Axes
from jmae._base.arrays import get_array_namespace, where
from jmae._bootstrap.draws import apply_cluster_draws
from jmae._totals.compensated import CompensatedSum
from jmae._totals.execution_mode import StateOperation
from jmae._totals.merge import reduce_axes
from jmae._totals.provenance import ProvenanceTags
from jmae._totals.unpacked_state import Leaves, UnpackedState, pack_state, unpack_state


@functools.partial(StateOperation, static_argnums=[2, 3])
def make_replicates(
    states: list[Leaves], cluster_ids: Any, cluster_axes: Axes, num_replicates: int
) -> list[list[Leaves]]:
    """Returns `[estimate, replicates]` for each state.

    Axis `cluster_axes[i]` of `states[i]` has one index for each of `cluster_ids`.
    """

    def resample_states(states: list[Leaves], cluster_ids: Any) -> list[list[Leaves]]:
        unpacked_states = list(map(unpack_state, states))
        matrices = list(map(_make_cluster_matrix, unpacked_states, cluster_axes))
        xp = get_array_namespace(matrices[0])
        product = apply_cluster_draws(xp.concatenate(matrices, 1), cluster_ids, num_replicates)
        column_ends = list(itertools.accumulate(matrix.shape[1] for matrix in matrices))
        products = xp.split(product, column_ends[:-1], 1)
        bootstraps = []
        for unpacked, axis, matrix in zip(unpacked_states, cluster_axes, products, strict=True):
            estimate = reduce_axes(unpacked, (axis,))
            replicates = _convert_matrix_to_replicates(matrix, estimate)
            bootstraps.append([pack_state(estimate), pack_state(replicates)])
        return bootstraps

    return mesh.call_as_auto(resample_states, states, cluster_ids)


def _make_cluster_matrix(unpacked: UnpackedState, cluster_axis: int) -> Array:
    """Returns a matrix with one row per cluster, which has its totals and then its counts."""
    xp = get_array_namespace(unpacked.total.rounded)
    stacked = xp.stack([unpacked.total.to_widest_float(), unpacked.weight.to_widest_float()])
    rows = xp.moveaxis(stacked, 1 + cluster_axis, 0)
    matrix: Array = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    return matrix


def _convert_matrix_to_replicates(matrix: Array, estimate: UnpackedState) -> UnpackedState:
    """Converts a matrix with one row per replicate, which has its totals and then its counts."""
    xp, dtype = get_array_namespace(matrix), estimate.total.rounded.dtype
    stacked = matrix.reshape(len(matrix), 2, *estimate.total.rounded.shape)
    total = CompensatedSum.from_exact(propagate_nan(stacked[:, 0], estimate.total), dtype)
    weight = CompensatedSum.from_exact(propagate_nan(stacked[:, 1], estimate.weight), dtype)
    # The replicates have the same provenance as the estimate.
    local, merged = (xp.broadcast_to(tag, stacked[:, 0].shape) for tag in estimate.provenance_tags)
    return UnpackedState(total, weight, ProvenanceTags(local, merged))


def propagate_nan(replicate_sums: Array, estimate_sum: CompensatedSum) -> Array:
    """Sets every replicate to NaN where `estimate_sum` is not finite, whatever its draws."""
    is_finite = get_array_namespace(replicate_sums).isfinite(estimate_sum.rounded)[None]
    sums_with_nan: Array = where(is_finite, replicate_sums, np.nan)
    return sums_with_nan
