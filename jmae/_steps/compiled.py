"""The jitted calls that sum batches, merge the totals across devices, and add them to states.

They receive no labels, so states that differ only in their labels share compiled code.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.tree_util import PyTreeDef

from jmae._base.arguments import AxisNames, Options, Shape
from jmae._base.arrays import DType
from jmae._base.batch import Inputs, JitInputs, check_statistic_defined
from jmae._base.errors import prefix_errors
from jmae._base.statistics import DEFAULT_STATISTIC
from jmae._kernels import sum_batch
from jmae._state.state import State, restore_state_classes
from jmae._totals.merge import accumulate_totals, merge_across_devices
from jmae._totals.unpacked_state import PackedTotals, UnpackedState, check_leaves, compute_result

type JitBatch = Inputs | JitInputs | PackedTotals  # `Inputs` here holds only JAX arrays.
# The new states, and each batch's result if `CallOptions.returns_values` is set.
type UpdateResult = tuple[list[State], Sequence[Array | None]]


class CallOptions(NamedTuple):
    """The static options of one call of `update` or `forward`."""

    options: tuple[Options, ...]  # One entry for all the states, or one for each.
    axis_names: AxisNames | None
    returns_values: bool  # Whether to return each batch's result, as `forward` does.
    paths: tuple[str, ...] = ("",)  # The states' key paths, for error messages.


class _ReductionKey(NamedTuple):
    """Identifies one pass over a batch, which can compute any number of statistics."""

    batch_key: Hashable
    options: Options
    shape: Shape
    dtype: DType


def _run_update(
    states: Sequence[State], batches: Sequence[JitBatch], call_options: CallOptions
) -> UpdateResult:
    """Adds each batch to its state. `make_request` must have resolved `call_options.options`."""
    # States that have the same input arrays and differ only in their statistic share a reduction.
    indices_by_reduction: dict[_ReductionKey, list[int]] = defaultdict(list)
    statistics = []
    arguments = zip(call_options.paths, states, batches, call_options.options, strict=True)
    for index, (path, state, batch, options) in enumerate(arguments):
        with prefix_errors(path):
            check_leaves(state)
            if not isinstance(batch, PackedTotals):
                check_statistic_defined(options.statistic, *jax.tree.leaves(batch[:2]))
        leaves, structure = jax.tree.flatten(batch)
        reduction_key = _ReductionKey(
            batch_key=(structure, *map(id, leaves)),
            options=options._replace(statistic=DEFAULT_STATISTIC),
            shape=state.sum.shape,
            dtype=state.sum.dtype,
        )
        indices_by_reduction[reduction_key].append(index)
        statistics.append(options.statistic)

    totals_by_index: dict[int, UnpackedState] = {}
    for (_, options, shape, dtype), indices in indices_by_reduction.items():
        batch_statistics = tuple(statistics[index] for index in indices)
        with prefix_errors(call_options.paths[indices[0]]):
            totals = _compute_totals(batches[indices[0]], options, batch_statistics, shape, dtype)
        totals_by_index.update(zip(indices, totals, strict=True))

    batch_totals = [totals_by_index[index] for index in range(len(states))]
    new_leaves, batch_totals = accumulate_totals(states, batch_totals, call_options.axis_names)
    new_states = restore_state_classes(states, new_leaves)
    if not call_options.returns_values:
        return new_states, [None] * len(states)
    return new_states, list(map(compute_result, batch_totals, statistics))


def jit_with_shared_arguments[BatchT](
    function: Callable[[list[State], list[BatchT], CallOptions], UpdateResult],
) -> Callable[[list[State], list[BatchT], CallOptions], UpdateResult]:
    """Jits `function` so that an object in several batches is still one object in the trace.

    `jax.jit` alone makes each occurrence a separate argument, which it transfers and reads again.
    """
    call_directly: Callable[..., UpdateResult] = jax.jit(function, static_argnums=2, inline=True)

    @jax.jit(static_argnums=(2, 3, 4), inline=True)
    def call_with_distinct_leaves(
        states: list[State],
        distinct_leaves: list[object],
        structure: PyTreeDef,
        indices: tuple[int, ...],
        call_options: CallOptions,
    ) -> UpdateResult:
        batches = structure.unflatten(distinct_leaves[index] for index in indices)
        return function(states, batches, call_options)

    def deduplicate_leaves_and_call(
        states: list[State], batches: list[BatchT], call_options: CallOptions
    ) -> UpdateResult:
        if len(batches) == 1:  # Deduplication would add a third to the time of a small call.
            return call_directly(states, batches, call_options)
        # A dict of group keys is treated as one leaf, so that its identity is preserved too.
        leaves, structure = jax.tree.flatten(batches, lambda node: type(node) is dict)
        leaf_by_id = {id(leaf): leaf for leaf in leaves}
        index_by_id = {leaf_id: index for index, leaf_id in enumerate(leaf_by_id)}
        indices = tuple(index_by_id[id(leaf)] for leaf in leaves)
        update_result: UpdateResult = call_with_distinct_leaves(
            states, [*leaf_by_id.values()], structure, indices, call_options
        )
        return update_result

    return deduplicate_leaves_and_call


run_update_with_shared_arrays = jit_with_shared_arguments(_run_update)


@jax.jit(static_argnums=(1, 2, 3, 4), inline=True)
def compute_batch_result(
    batch: JitBatch, options: Options, shape: Shape, dtype: DType, axis_names: AxisNames | None
) -> Array:
    (batch_totals,) = _compute_totals(batch, options, (options.statistic,), shape, dtype)
    if axis_names is not None:
        (batch_totals,) = merge_across_devices([batch_totals], axis_names)
    return compute_result(batch_totals, options.statistic)


def _compute_totals(
    batch: JitBatch, options: Options, statistics: tuple[str, ...], shape: Shape, dtype: DType
) -> list[UnpackedState]:
    if isinstance(batch, PackedTotals):
        return [batch.to_unpacked_state()] * len(statistics)
    return sum_batch(JitInputs(*batch), options, statistics, shape, dtype)
