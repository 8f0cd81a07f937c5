"""Adds a batch to bootstraps, in one of two ways.

host data with clusters   NumPy sums each cluster, and `replicates.py` weights those sums.
any other data            It is converted to `JitInputs`, and `batches.py` adds it under `jit`.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jmae._base.arguments import AxisNames, Options, check_groups_given, normalize_axis_names
from jmae._base.arrays import AnyArray, HostArray
from jmae._base.batch import Inputs, check_state_shape, convert_ids_to_bins
from jmae._base.errors import prefix_errors
from jmae._base.tiling import LazyArray
from jmae._bootstrap.batches import add_batch
from jmae._bootstrap.clusters import Clusters, read_clusters
from jmae._bootstrap.replicates import make_replicates
from jmae._bootstrap.samples import Samples, pad_samples
from jmae._inputs.arrays import BatchArrays, read_arrays
from jmae._inputs.bad_values import check_values
from jmae._inputs.groups import combine_ids
from jmae._inputs.layout_matching import convert_groups_to_keys, match_labels
from jmae._inputs.read import read_numbers
from jmae._inputs.request import UpdateRequest, make_request
from jmae._state.bootstrap import Bootstrap, FromMetric
from jmae._state.state import get_leaves, get_valid_layout, restore_state_classes
from jmae._state.subclasses import get_static_data
from jmae._steps.host import split_by_statistic, sum_on_host
from jmae._steps.jit_inputs import prepare_jit_inputs
from jmae._totals.addition import add_two_states
from jmae._totals.execution_mode import ExecutionMode, choose_execution_mode
from jmae._totals.transfers import call_colocated
from jmae._totals.unpacked_state import Leaves, pack_state

# The host path has a table with one total for each cluster and result element. Its size is limited
# to the larger of a constant and a multiple of the size of `preds`.
_SMALL_TABLE_SIZE = 2**20
_MAX_TABLE_SIZE_PER_ELEMENT = 16

# Keyed by the labels' id and the shape of `preds`. An entry holds the labels, so that Python
# doesn't reuse their id.
type _ClusterCache = dict[Hashable, tuple[object, Clusters]]


class _BootstrapBatch(NamedTuple):
    """One bootstrap and its validated batch."""

    state: Bootstrap
    request: UpdateRequest
    arrays: BatchArrays
    target: AnyArray  # Unlike `arrays.target`, this may be a masked array.
    clusters: Clusters | None
    axis_names: AxisNames | None


def update_bootstraps(
    state_by_path: dict[str, Bootstrap],
    inputs_per_state: Sequence[Inputs],
    key: Array,
    clusters: object,
    options: Options,
    axis_name: Hashable,
) -> list[Bootstrap]:
    """Adds each entry of `inputs_per_state` to its bootstrap, and returns them in that order."""
    cluster_cache: _ClusterCache = {}
    new_states: dict[str, Bootstrap] = {}
    host_batches_by_draws: dict[Hashable, dict[str, _BootstrapBatch]] = defaultdict(dict)
    for (path, state), inputs in zip(state_by_path.items(), inputs_per_state, strict=True):
        with prefix_errors(path):
            batch = _read_batch(state, inputs, clusters, options, axis_name, cluster_cache)
            if _can_add_on_host(batch):
                host_batches_by_draws[id(batch.clusters), len(state.replicates.sum)][path] = batch
            else:
                new_states[path] = _add_batch_under_jit(batch, key)
    for batch_by_path in host_batches_by_draws.values():
        new_states |= _add_batches_on_host(batch_by_path)
    return [new_states[path] for path in state_by_path]


def _read_batch(
    state: Bootstrap,
    inputs: Inputs,
    clusters: object,
    options: Options,
    axis_name: Hashable,
    cluster_cache: _ClusterCache,
) -> _BootstrapBatch:
    from_metric: FromMetric | None = get_static_data(state, None)
    if from_metric is not None:
        check_groups_given(from_metric.has_groups, inputs.groups)
        axis_name = from_metric.axis_name if axis_name is None else axis_name
    if (layout := get_valid_layout(state.estimate)).has_named_groups:
        inputs = inputs._replace(groups=convert_groups_to_keys(inputs.groups, layout))

    request = make_request(state.estimate, inputs, options)
    matched = match_labels(request, clusters)
    target = read_numbers("target", matched.inputs.target)
    arrays = read_arrays(request, matched._replace(inputs=matched.inputs._replace(target=target)))
    shape, is_grouped = arrays.preds.shape, arrays.groups is not None
    _, retained_axes = check_state_shape(shape, is_grouped, arrays.options, request.shape)
    if not shape or 0 in retained_axes:
        raise ValueError(
            f"The bootstrap resamples axis 0, but preds has shape {shape}, in which that axis is "
            "missing or is an output axis. Add a sample axis with preds[None] and target[None]."
        )
    batch_clusters = None
    if clusters is not None:
        cache_key = id(matched.clusters), shape
        if cache_key not in cluster_cache:
            with jax.transfer_guard("allow"):
                cluster_cache[cache_key] = matched.clusters, read_clusters(matched.clusters, shape)
        _, batch_clusters = cluster_cache[cache_key]
    axis_names = normalize_axis_names(axis_name)
    return _BootstrapBatch(state, request, arrays, target, batch_clusters, axis_names)


def _can_add_on_host(batch: _BootstrapBatch) -> bool:
    if batch.clusters is None or batch.clusters.indices is None or batch.axis_names is not None:
        return False
    element_count = batch.arrays.preds.size
    table_size = len(batch.clusters.ids) * batch.state.estimate.sum.size
    max_table_size = max(_SMALL_TABLE_SIZE, _MAX_TABLE_SIZE_PER_ELEMENT * element_count)
    if element_count == 0 or table_size > max_table_size:
        return False
    mode = choose_execution_mode(batch.state, may_fetch=True)
    return batch.arrays.are_on_host and mode is not ExecutionMode.COMPILED


def _add_batch_under_jit(batch: _BootstrapBatch, key: Array) -> Bootstrap:
    state, request, arrays, target, clusters, axis_names = batch
    jit_inputs = prepare_jit_inputs(request, arrays, operand_cache={})
    with jax.transfer_guard("allow"):
        if clusters is None:
            samples = Samples(jit_inputs, _cast_host_target(target), None)
        else:
            samples = Samples(jit_inputs, None, clusters.get_sample_ids())
        if arrays.are_on_host and not isinstance(samples.cluster_ids, Array):
            samples = pad_samples(samples)
        # `key` is transferred with the states, as a checkpoint may have committed it to a device.
        new_leaves = call_colocated(
            lambda states_and_key, *arguments: add_batch(*states_and_key, *arguments),
            (*map(get_leaves, state), key),
            samples,
            arrays.options,
            axis_names,
        )
    return _replace_leaves(state, new_leaves)


@np.errstate(all="ignore")
def _cast_host_target(target: AnyArray) -> AnyArray:
    """Returns the real part of a host `target` in float32, with 0 for masked elements."""
    return target if isinstance(target, Array) else np.ma.filled(target.real, 0).astype(np.float32)


def _add_batches_on_host(batch_by_path: dict[str, _BootstrapBatch]) -> dict[str, Bootstrap]:
    """Updates bootstraps that have the same clusters and number of replicates, and so draws."""
    first_batch = next(iter(batch_by_path.values()))
    assert first_batch.clusters is not None
    cluster_ids, cluster_indices = first_batch.clusters
    assert cluster_indices is not None
    cluster_states = []
    for path, batch in batch_by_path.items():
        with prefix_errors(path):
            cluster_states.append(_sum_by_cluster(batch, cluster_indices, len(cluster_ids)))
    cluster_axes, num_replicates = (0,) * len(batch_by_path), len(first_batch.state.replicates.sum)
    batch_totals = make_replicates(cluster_states, cluster_ids, cluster_axes, num_replicates)

    new_states = {}
    add_totals = functools.partial(add_two_states, may_fetch=True)
    for (path, batch), totals in zip(batch_by_path.items(), batch_totals, strict=True):
        new_states[path] = _replace_leaves(batch.state, list(map(add_totals, batch.state, totals)))
    return new_states


def _sum_by_cluster(
    batch: _BootstrapBatch, cluster_indices: HostArray, cluster_count: int
) -> Leaves:
    """Returns the batch's totals as a state with a cluster axis before its group axes."""
    request, arrays = batch.request, batch.arrays
    group_ids: Any = LazyArray(cluster_indices.dtype, np.asarray, cluster_indices)
    options = arrays.options
    # Check before the ids are combined, so that an error names the caller's group ids.
    check_values(arrays, request.shape, request.dtype)
    if arrays.groups is not None:
        num_groups = math.prod(request.shape[: options.group_rank])
        bins = LazyArray(
            np.int64, functools.partial(convert_ids_to_bins, num_groups), np.asarray(arrays.groups)
        )
        group_ids = combine_ids([group_ids, bins], (cluster_count, num_groups), arrays.preds.ndim)
        options = options._replace(group_rank=1 + options.group_rank)
    request = request._replace(shape=(cluster_count, *request.shape))
    totals = sum_on_host([request], arrays._replace(groups=group_ids, options=options))
    (batch_totals,) = split_by_statistic(totals, request.dtype)
    return pack_state(batch_totals.pack_totals().to_unpacked_state())


def _replace_leaves(state: Bootstrap, new_leaves: Sequence[Leaves]) -> Bootstrap:
    return type(state)(*restore_state_classes(state, new_leaves))
