"""Prepares each state's batch: sums host data, and converts mixed data to `JitInputs`."""

from collections.abc import Hashable, Sequence

from jax import Array

from jmae._base.arguments import Options
from jmae._base.batch import Inputs, JitInputs
from jmae._base.errors import prefix_errors
from jmae._inputs.arrays import read_arrays
from jmae._inputs.layout_matching import MatchedBatch, match_labels
from jmae._inputs.request import UpdateRequest
from jmae._steps import chunks
from jmae._steps.host import split_by_statistic, sum_on_host
from jmae._steps.jit_inputs import OperandCache, prepare_jit_inputs
from jmae._totals.unpacked_state import HostTotals

type PreparedBatch = Inputs | JitInputs | HostTotals


def prepare_batches(requests: Sequence[UpdateRequest]) -> list[tuple[PreparedBatch, Options]]:
    """Returns each request's batch, and its options with any `output_axes` that labels imply."""
    batches_and_options: list[tuple[PreparedBatch, Options]] = []
    # States that differ only in their statistic share one pass over their batch.
    indices_by_batch: dict[Hashable, list[int]] = {}
    for index, request in enumerate(requests):
        batches_and_options.append((request.inputs, request.options))
        if request.layout.groups or not are_on_device(*request.inputs):
            indices_by_batch.setdefault(request.get_batch_key(), []).append(index)

    operand_cache: OperandCache = {}
    pending_batches, matched_output_axes = [], []
    for indices in indices_by_batch.values():
        same_batch_requests = [requests[index] for index in indices]
        with prefix_errors(same_batch_requests[0].path):
            matched = match_labels(same_batch_requests[0])
        pending_batches.append(_prepare_shared_batch(same_batch_requests, matched, operand_cache))
        matched_output_axes.append(matched.options.output_axes)

    computed_batches = chunks.compute_lazy_totals(pending_batches)
    for indices, output_axes, batches in zip(
        indices_by_batch.values(), matched_output_axes, computed_batches, strict=True
    ):
        for index, batch in zip(indices, batches, strict=True):
            options = requests[index].options
            if output_axes != options.output_axes:
                options = options._replace(output_axes=output_axes)
            batches_and_options[index] = batch, options
    return batches_and_options


def are_on_device(
    preds: object, target: object, mask: object, weights: object, groups: object
) -> bool:
    """Returns whether all the arguments that are set are JAX arrays, which need no preparation."""
    return (
        isinstance(preds, Array)
        and isinstance(target, Array)
        and (mask is None or isinstance(mask, Array))
        and (weights is None or isinstance(weights, Array))
        and (groups is None or isinstance(groups, Array))
    )


def _prepare_shared_batch(
    same_batch_requests: list[UpdateRequest], matched: MatchedBatch, operand_cache: OperandCache
) -> Sequence[PreparedBatch] | chunks.LazyTotals:
    """Returns a batch for each request or, for dask data, one `LazyTotals` for all of them."""
    request = same_batch_requests[0]
    with prefix_errors(request.path):
        if chunks.is_lazy(matched):
            return chunks.make_lazy_totals(same_batch_requests, matched)
        arrays = read_arrays(request, matched)
        if not arrays.are_on_host:
            return [prepare_jit_inputs(request, arrays, operand_cache)] * len(same_batch_requests)
    return split_by_statistic(sum_on_host(same_batch_requests, arrays), request.dtype)
