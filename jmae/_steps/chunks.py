"""Sums dask arrays chunk by chunk, so that they don't have to fit in memory.

Totals are additive, so this is a map-reduce. Each chunk is summed like any other host data, and
dask adds the chunks' totals on the active scheduler. All the states of a call share one
`dask.compute`, so each chunk is read once.
"""

import functools
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jmae._base.arguments import Axes
from jmae._base.arrays import HostArray
from jmae._base.batch import Inputs, check_shape, check_state_shape
from jmae._base.errors import prefix_errors
from jmae._base.third_party_types import ThirdPartyObject, is_dask_array, is_xarray
from jmae._inputs.arrays import read_arrays
from jmae._inputs.groups import convert_key_to_array
from jmae._inputs.layout_matching import MatchedBatch, match_labels
from jmae._inputs.read import fetch_to_host, read_numbers
from jmae._inputs.request import UpdateRequest
from jmae._labels.keys import read_keys
from jmae._labels.values import convert_labels_to_python
from jmae._state.layout import UNNAMED_LAYOUT, Layout
from jmae._steps.host import arrange_outputs, split_by_statistic, sum_on_host
from jmae._totals.unpacked_state import HostTotals

_NO_INPUTS = Inputs(None, None, None, None, None)


class LazyTotals(NamedTuple):
    """Totals that dask has not computed yet, and the arguments that arrange them for a state."""

    # A dask array. Axis 0 flattens the totals and groups, and the data's retained axes follow.
    totals: ThirdPartyObject
    request: UpdateRequest
    retained_axes: Axes
    output_order: tuple[HostArray, ...]


class _ChunkTask(NamedTuple):
    """The static arguments for summing a chunk. They are pickled for a cluster's workers."""

    # These have no inputs, and their shape and layout have only the group axes.
    same_batch_requests: list[UpdateRequest]
    # The fields of `Inputs` that the first arrays fill. Any further arrays are named group keys.
    argument_names: tuple[str, ...]


def is_lazy(matched: MatchedBatch) -> bool:
    """Returns whether `matched` has dask arrays that can be summed chunk by chunk.

    If an argument is a tracer or has unknown chunk sizes, the arrays are loaded into memory.
    """
    arguments: list[ThirdPartyObject] = [*matched.inputs, *matched.keys.values()]
    if not _may_hold_dask(*map(type, arguments)) or "dask.array" not in sys.modules:
        return False
    dask_arrays = list(filter(is_dask_array, arguments))
    if not dask_arrays or any(isinstance(argument, jax.core.Tracer) for argument in arguments):
        return False
    return all(array.size > 0 for array in dask_arrays)  # An unknown size is NaN.


def make_lazy_totals(same_batch_requests: list[UpdateRequest], matched: MatchedBatch) -> LazyTotals:
    """Builds the dask graph for requests that differ only in their statistic."""
    request, (inputs, keys, _, options, output_order) = same_batch_requests[0], matched
    arguments = {"preds": inputs.preds, "target": inputs.target}
    arguments |= {name: value for name, value in inputs._asdict().items() if value is not None}
    arrays = {name: _convert_to_dask(name, value) for name, value in arguments.items()}
    arrays |= {name: _convert_key_to_dask(name, key) for name, key in keys.items()}
    shape = arrays["preds"].shape
    for name, array in arrays.items():
        check_shape(name, array.shape, shape)
    is_grouped = bool(keys) or inputs.groups is not None
    group_shape, retained_axes = check_state_shape(shape, is_grouped, options, request.shape)

    layout = Layout(request.layout.groups, ()) if keys else UNNAMED_LAYOUT
    chunk_requests = []
    for original in same_batch_requests:
        chunk_options = original.options._replace(output_axes=tuple(sorted(retained_axes)))
        chunk_requests.append(
            UpdateRequest(
                _NO_INPUTS, chunk_options, group_shape, original.dtype, layout, original.path
            )
        )
    totals_size = (len(same_batch_requests) + 1) * math.prod(group_shape)
    task = _ChunkTask(chunk_requests, tuple(arguments))
    totals = _build_sum_graph(task, list(arrays.values()), totals_size, retained_axes)
    return LazyTotals(totals, request, retained_axes, output_order)


def compute_lazy_totals[EagerT](
    batches: Sequence[EagerT | LazyTotals],
) -> Sequence[EagerT | list[HostTotals]]:
    """Replaces each `LazyTotals` in `batches` with its computed totals, one for each statistic."""
    lazy_by_index = {
        index: batch for index, batch in enumerate(batches) if isinstance(batch, LazyTotals)
    }
    computed_batches: list[ThirdPartyObject] = list(batches)
    if not lazy_by_index:
        return computed_batches
    import dask

    computed_totals = dask.compute(*(lazy.totals for lazy in lazy_by_index.values()))
    for (index, lazy), totals in zip(lazy_by_index.items(), computed_totals, strict=True):
        arranged_totals = arrange_outputs(totals, lazy.retained_axes, lazy.output_order)
        computed_batches[index] = split_by_statistic(
            arranged_totals.reshape(-1, *lazy.request.shape), lazy.request.dtype
        )
    return computed_batches


@functools.lru_cache  # Caching by type keeps this check out of the latency of a small call.
def _may_hold_dask(*value_types: type) -> bool:
    return any(hasattr(value_type, "chunks") for value_type in value_types)


def _build_sum_graph(
    task: _ChunkTask, arrays: list[ThirdPartyObject], totals_size: int, retained_axes: Axes
) -> ThirdPartyObject:
    """Returns a dask array that maps `_sum_chunk` over `arrays` and adds the chunks' totals."""
    import dask.array

    axes = tuple(range(arrays[0].ndim))
    summed_axes = tuple(axis for axis in axes if axis not in retained_axes)
    arrays_and_axes = []
    for array in arrays:
        trailing_axes = (np.newaxis,) * (len(axes) - array.ndim)
        arrays_and_axes += [array[..., *trailing_axes], axes]
    totals_per_chunk = dask.array.blockwise(
        functools.partial(_sum_chunk, task),
        (-1, *axes),
        *arrays_and_axes,
        new_axes={-1: totals_size},
        adjust_chunks=dict.fromkeys(summed_axes, 1),
        meta=np.empty((0,) * (1 + len(axes))),
    )
    return totals_per_chunk.sum(tuple(1 + axis for axis in summed_axes))


def _drop_empty_chunks(array: ThirdPartyObject) -> ThirdPartyObject:
    """Removes chunks of size 0, which strided slices and filters create and dask can't align."""
    for axis, sizes in enumerate(array.chunks):
        if 0 in sizes:
            array = array.blocks[(slice(None),) * axis + (np.flatnonzero(sizes).tolist(),)]
    return array


def _convert_to_dask(name: str, value: ThirdPartyObject) -> ThirdPartyObject:
    if is_dask_array(value):
        return _drop_empty_chunks(value.data if is_xarray(value) else value)
    return _wrap_in_one_chunk(fetch_to_host(read_numbers(name, value)))


def _convert_key_to_dask(name: str, key: ThirdPartyObject) -> ThirdPartyObject:
    if is_dask_array(key):
        return _convert_to_dask(name, key)
    array = convert_key_to_array(name, key)
    if isinstance(array, jax.Array | np.ndarray):
        return _wrap_in_one_chunk(fetch_to_host(array))
    keys = read_keys(array)
    if keys.codes is None and keys.missing is None and not keys.has_zone:
        return _wrap_in_one_chunk(keys.values)
    return _wrap_in_one_chunk(np.fromiter(convert_labels_to_python(array), object, len(array)))


def _wrap_in_one_chunk(array: HostArray) -> ThirdPartyObject:
    import dask.array

    return dask.array.from_array(array, chunks=-1, name=False, asarray=False)


def _sum_chunk(task: _ChunkTask, *chunks: HostArray) -> HostArray:
    """Returns totals with a new leading axis, and size 1 on each summed axis."""
    host_chunks, argument_count = list(map(fetch_to_host, chunks)), len(task.argument_names)
    arguments, keys = host_chunks[:argument_count], host_chunks[argument_count:]
    inputs = _NO_INPUTS._replace(**dict(zip(task.argument_names, arguments, strict=True)))
    first_request = task.same_batch_requests[0]
    if keys:
        group_names = [axis.name for axis in first_request.layout.groups]
        inputs = inputs._replace(groups=dict(zip(group_names, keys, strict=True)))
    chunk_shape, retained_axes = np.shape(host_chunks[0]), first_request.options.output_axes or ()
    state_shape = (*first_request.shape, *(chunk_shape[axis] for axis in retained_axes))
    same_batch_requests = [
        request._replace(inputs=inputs, shape=state_shape) for request in task.same_batch_requests
    ]
    with prefix_errors(first_request.path):
        arrays = read_arrays(same_batch_requests[0], match_labels(same_batch_requests[0]))
    totals = sum_on_host(same_batch_requests, arrays)
    reduced_shape = (size if axis in retained_axes else 1 for axis, size in enumerate(chunk_shape))
    return totals.reshape(-1, *reduced_shape)
