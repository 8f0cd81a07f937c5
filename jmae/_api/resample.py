"""`bootstrap.resample`, which creates bootstraps from states with a result for each cluster."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, overload

import jax
import numpy as np

from jmae._api.axes import find_axes, get_reduced_state_class
from jmae._api.levels import drop_axis_levels, separate_level
from jmae._api.merge import merge
from jmae._api.select import select
from jmae._base.arguments import MAX_RESULT_COUNT
from jmae._base.errors import prefix_errors
from jmae._bootstrap.clusters import compute_cluster_ids
from jmae._bootstrap.replicates import make_replicates
from jmae._inputs.trees import PyTree, flatten_states, is_result
from jmae._labels.levels import split_levels
from jmae._labels.values import Labels, convert_labels_to_python
from jmae._state.bootstrap import Bootstrap, check_num_replicates
from jmae._state.state import State, get_leaves, get_metadata, get_valid_layout, has_names
from jmae._totals.unpacked_state import Leaves, check_leaves

# The maximum number of result elements in a chunk, after one level has become a separate axis.
_RESULTS_PER_CHUNK = 2**22


class _ClusteredState(NamedTuple):
    """A state, with the number and the labels of its axis of clusters."""

    state: State
    axis: int
    labels: Labels


@overload
def resample(states: State, axis: Hashable, num_replicates: int = ...) -> Bootstrap: ...
@overload
def resample[Key](
    states: Mapping[Key, State], axis: Hashable, num_replicates: int = ...
) -> dict[Key, Bootstrap]: ...
@overload
def resample(states: object, axis: Hashable, num_replicates: int = ...) -> PyTree: ...
def resample(states: PyTree, axis: Hashable, num_replicates: int = 1000) -> PyTree:
    """Creates a bootstrap of a state by resampling the clusters along one of its axes.

    Each replicate counts each cluster a Poisson(1) number of times. The draws depend only on the
    cluster's label, so bootstraps of different models or files can be paired and merged. They are
    also the draws of `bootstrap.update(..., clusters=)`.

    Args:
        states: A `State`, or a pytree of them, with a result for each cluster. A cluster is an
            independent unit of the data, such as a series or a patient.
        axis: The name or number of the axis of clusters. Its labels identify the clusters, or its
            positions if it has none. The name of a MultiIndex level resamples that level, and
            retains the other levels.
        num_replicates: The number of replicates, at least 2. 1000 suits a 95% interval.

    Returns:
        A `Bootstrap` in place of each state, for `interval`, `jmae.table` or `jmae.plot`. Its
        `estimate` is the state summed over `axis`. Its `replicates` has the same dtype, and one
        more leading axis, of size `num_replicates`.

    Raises:
        TypeError: If `states` contains a bootstrap or anything else that is not a state, or if
            `axis` or `num_replicates` has the wrong type.
        ValueError: If a state has no such axis, `num_replicates` is below 2, or the replicates of
            all the states would have more than 2**26 result elements.

    Example:
        >>> errors = np.random.default_rng(0).exponential(size=1000)
        >>> state = jmae.score(errors, np.zeros(1000), by={"series": np.arange(1000) // 10})
        >>> low, high = jmae.bootstrap.interval(jmae.bootstrap.resample(state, "series"))
        >>> bool(low < errors.mean() < high)
        True
    """
    check_num_replicates(num_replicates)
    paths, flat_states, structure = flatten_states(states, "states")
    if any(isinstance(node, Bootstrap) for node in jax.tree.leaves(states, is_result)):
        raise TypeError(
            "states must contain only jmae.State objects, but got a bootstrap. Pass its .estimate."
        )
    chunks_per_state, result_count = [], 0
    for path, state in zip(paths, flat_states, strict=True):
        with prefix_errors(path, "states"):
            chunks, estimate_size = _split_into_chunks(state, axis)
        chunks_per_state.append(chunks)
        result_count += estimate_size
    _check_result_count(result_count, num_replicates)

    all_chunks = [chunk for chunks in chunks_per_state for chunk in chunks]
    all_bootstraps = iter(_resample_chunks(all_chunks, num_replicates))
    bootstraps_per_state = [[next(all_bootstraps) for _ in chunks] for chunks in chunks_per_state]
    return structure.unflatten(
        merge(*bootstraps) if len(bootstraps) > 1 else bootstraps[0]
        for bootstraps in bootstraps_per_state
    )


def _split_into_chunks(state: State, name_or_number: Hashable) -> tuple[list[_ClusteredState], int]:
    """Returns chunks whose bootstraps merge to that of `state`, and the size of its estimate."""
    check_leaves(state)
    ((axis_number, level),) = find_axes(state, [name_or_number], "axis")
    shape, layout = state.sum.shape, get_valid_layout(state)
    axis = layout.get_axes(shape)[axis_number]
    retained_size = math.prod(shape[:axis_number] + shape[axis_number + 1 :])
    if level is None:
        return [_ClusteredState(state, axis_number, axis.labels)], retained_size
    if len(axis.level_names) == 1:
        labels = tuple(convert_labels_to_python(split_levels(axis.labels)[0]))
        return [_ClusteredState(state, axis_number, labels)], retained_size

    # Separating `level` makes a dense product of it and the remaining levels, most of which may be
    # empty. To bound its size, each chunk takes only some of the remaining labels.
    remaining_axis, indices = drop_axis_levels(axis, [level])
    cluster_count = len(set(split_levels(axis.labels)[level]))
    chunk_ids = indices // max(1, _RESULTS_PER_CHUNK // max(1, cluster_count * retained_size))
    stack_rank, chunks = len(shape) - len(layout.axes), []
    for chunk_id in range(chunk_ids.max() + 1):
        chunk = select(state, {axis_number: np.flatnonzero(chunk_ids == chunk_id)})
        chunk = separate_level(chunk, axis_number, level)
        chunks.append(_ClusteredState(chunk, stack_rank, get_valid_layout(chunk).axes[0].labels))
    return chunks, retained_size * len(remaining_axis.labels)


def _check_result_count(result_count: int, num_replicates: int) -> None:
    if result_count * int(num_replicates) > MAX_RESULT_COUNT:
        raise ValueError(
            f"num_replicates={num_replicates:_} replicates of {result_count:,} results are more "
            f"than the limit of {MAX_RESULT_COUNT:,}. Sum over the axes that you don't need with "
            "jmae.merge(states, axis=), select some labels with jmae.select, or reduce "
            "num_replicates."
        )


def _resample_chunks(chunks: Sequence[_ClusteredState], num_replicates: int) -> list[Bootstrap]:
    """Returns a bootstrap of each chunk. Chunks with the same clusters share one set of draws."""
    indices_by_clusters: dict[Hashable, list[int]] = defaultdict(list)
    for index, (state, _, labels) in enumerate(chunks):
        labels_key = labels if isinstance(labels, range) else id(labels)
        indices_by_clusters[labels_key, state.sum.dtype].append(index)
    bootstraps_by_index: dict[int, Bootstrap] = {}
    for indices in indices_by_clusters.values():
        same_cluster_chunks = [chunks[index] for index in indices]
        bootstraps = _resample_with_shared_draws(same_cluster_chunks, int(num_replicates))
        bootstraps_by_index.update(zip(indices, bootstraps, strict=True))
    return [bootstraps_by_index[index] for index in range(len(chunks))]


def _resample_with_shared_draws(
    chunks: Sequence[_ClusteredState], num_replicates: int
) -> list[Bootstrap]:
    leaves_per_state = [get_leaves(chunk.state) for chunk in chunks]
    cluster_ids = compute_cluster_ids(chunks[0].labels)
    cluster_axes = tuple(chunk.axis for chunk in chunks)
    with jax.transfer_guard_host_to_device("allow"):
        leaves_per_bootstrap = make_replicates(
            leaves_per_state, cluster_ids, cluster_axes, num_replicates, may_fetch=True
        )
    return list(map(_make_bootstrap, chunks, leaves_per_bootstrap))


def _make_bootstrap(chunk: _ClusteredState, leaves_per_state: Sequence[Leaves]) -> Bootstrap:
    """Uses the class that `bootstrap.init` gives for a Metric with the retained axes of `chunk`."""
    state_class = get_reduced_state_class(chunk.state, (chunk.axis,))
    estimate, replicates = map(state_class._make, leaves_per_state)
    if not has_names(state_class):
        return Bootstrap(estimate, replicates)
    has_groups = bool(get_metadata(state_class).layout.groups)
    return Bootstrap._type(None, has_groups)(estimate, replicates)
