"""Implements `update` and `forward`, from their arguments to the new states.

A tree of states and its arguments are split into one batch for each state. Each batch is one of:

    host data     It contains no JAX array. NumPy sums it, so a new length causes no compilation.
    device data   Its host arrays are converted to `JitInputs`, and `compiled.py` sums it.

If all the batches are host data, `_totals/execution_mode.py` chooses the library that adds their
totals to the states. Otherwise one compiled call adds them, and does any merge across devices.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence

import jax
from jax import Array

from jmae._base.arguments import AxisNames, Options, Shape, make_options, normalize_axis_names
from jmae._base.arrays import DType
from jmae._base.batch import Inputs
from jmae._base.x64 import enable_x64_for, jit_with_x64
from jmae._inputs.request import NO_KNOWN_INDICES, KnownIndices, UpdateRequest, make_request
from jmae._inputs.shared import read_shared_inputs
from jmae._inputs.trees import PyTree, flatten_states, split_inputs, split_setting
from jmae._state.state import State, has_names, restore_state_classes
from jmae._steps import compiled
from jmae._steps.compiled import CallOptions, JitBatch, UpdateResult
from jmae._steps.prepare import PreparedBatch, are_on_device, prepare_batches
from jmae._totals import host_totals, transfers
from jmae._totals.execution_mode import ExecutionMode, choose_execution_mode, is_worth_fetching
from jmae._totals.transfers import call_colocated
from jmae._totals.unpacked_state import HostTotals

_DEFAULT_CALL_OPTIONS = {
    returns_values: CallOptions((Options(),), None, returns_values)
    for returns_values in (False, True)
}
_compute_device_result = jit_with_x64(compiled.compute_batch_result, static_argnums=[1, 2, 3, 4])


def make_call_options(
    states: PyTree,
    output_axes: object,
    skip_missing: object,
    period: object,
    axis_name: Hashable,
    returns_values: bool,
) -> CallOptions:
    """Validates a call's static arguments. A mapping gives each of `states` its own value."""
    if output_axes is None and skip_missing is None and period is None and axis_name is None:
        return _DEFAULT_CALL_OPTIONS[returns_values]
    arguments = {"output_axes": output_axes, "skip_missing": skip_missing, "period": period}
    if isinstance(states, State) or not any(
        isinstance(value, Mapping) for value in arguments.values()
    ):
        options = [make_options(output_axes, skip_missing, period)]
    else:
        flatten_states(states)  # Raises if a leaf is not a state.
        split_arguments = [split_setting(name, value, states) for name, value in arguments.items()]
        options = list(map(make_options, *split_arguments))
    return CallOptions(tuple(options), normalize_axis_names(axis_name), returns_values)


def update_states(
    states: PyTree,
    inputs: Inputs,
    call_options: CallOptions,
    known_indices: KnownIndices = NO_KNOWN_INDICES,
) -> tuple[PyTree, PyTree]:
    """Returns the new states and, if `call_options.returns_values`, the batch's results."""
    # A small batch takes only microseconds, so a single state has fast paths.
    is_unnamed = type(states) is State or (isinstance(states, State) and not has_names(states))
    if is_unnamed and are_on_device(*inputs):
        (state,), (value,) = call_colocated(_update_one_under_jit, [states], [inputs], call_options)
        return state, value
    if isinstance(states, State):
        (state,), (value,) = _dispatch_update([states], [inputs], call_options, known_indices)
        return state, value

    paths, flat_states, structure = flatten_states(states)
    options, axis_names, returns_values, _ = call_options
    options_per_state = options * len(paths) if len(options) == 1 else options
    call_options = CallOptions(options_per_state, axis_names, returns_values, paths)
    inputs_per_state = split_inputs(inputs, states)
    new_states, values = _dispatch_update(
        flat_states, inputs_per_state, call_options, known_indices
    )
    return structure.unflatten(new_states), structure.unflatten(values)


def compute_batch_result(
    inputs: Inputs, options: Options, shape: Shape, dtype: DType, axis_names: AxisNames | None
) -> Array:
    """Returns the result of one batch, without creating a state."""
    value: Array
    if are_on_device(*inputs):
        value = _compute_device_result(inputs, options, shape, dtype, axis_names)
        return value
    with enable_x64_for(inputs):
        ((batch, options),) = prepare_batches([UpdateRequest(inputs, options, shape, dtype)])
        may_fetch = axis_names is None and is_worth_fetching(shape)
        if (
            isinstance(batch, HostTotals)
            and choose_execution_mode([], may_fetch) is ExecutionMode.FETCHED
        ):
            host_value = host_totals.compute_host_result(batch, options.statistic)
            value = transfers.put_on_device(host_value, transfers.get_result_sharding(()))
        else:
            # By passing host data, the caller has requested this transfer.
            with jax.transfer_guard_host_to_device("allow"):
                jit_batch = _convert_to_jit_batch(batch)
                value = compiled.compute_batch_result(jit_batch, options, shape, dtype, axis_names)
    return value


def _dispatch_update(
    states: list[State],
    inputs_per_state: list[Inputs],
    call_options: CallOptions,
    known_indices: KnownIndices,
) -> UpdateResult:
    """Calls `_update_flat_states`, under `jit` if named group keys and the data are JAX arrays.

    Group labels are looked up while a batch is read, so that lookup then joins the compiled call.
    """
    keys = [inputs.groups.values() for inputs in inputs_per_state if type(inputs.groups) is dict]
    with enable_x64_for(itertools.chain(*states, *inputs_per_state, *keys)):
        if keys and all(map(_can_trace_inputs, inputs_per_state)):
            update_result: UpdateResult = call_colocated(
                _update_all_under_jit, states, inputs_per_state, call_options
            )
            return update_result
        return _update_flat_states(states, inputs_per_state, call_options, known_indices)


def _can_trace_inputs(inputs: Inputs) -> bool:
    preds, target, mask, weights, groups = inputs
    keys = groups.values() if type(groups) is dict else [groups]
    return all(are_on_device(preds, target, mask, weights, key) for key in keys)


def _update_flat_states(
    states: list[State],
    inputs_per_state: Sequence[Inputs],
    call_options: CallOptions,
    known_indices: KnownIndices = NO_KNOWN_INDICES,
) -> UpdateResult:
    options, axis_names, returns_values, paths = call_options
    inputs_per_state = read_shared_inputs(inputs_per_state, paths)
    arguments_per_state = zip(states, inputs_per_state, options, paths, strict=True)
    requests = [make_request(*arguments, known_indices) for arguments in arguments_per_state]
    batches, resolved_options = zip(*prepare_batches(requests), strict=True)
    call_options = CallOptions(resolved_options, axis_names, returns_values, paths)
    batch_totals = [batch for batch in batches if isinstance(batch, HostTotals)]
    if len(batch_totals) == len(states) and axis_names is None:
        may_fetch = any(is_worth_fetching(state.sum.shape, has_names(state)) for state in states)
        if (mode := choose_execution_mode(states, may_fetch)) is not ExecutionMode.COMPILED:
            return _add_totals_on_host(states, batch_totals, call_options, mode)
    jit_batches = list(map(_convert_to_jit_batch, batches))
    # Without their metadata, states that differ only in their labels share compiled code.
    base_states = [state if type(state) is State else State(*state) for state in states]
    with jax.transfer_guard_host_to_device("allow"):
        base_states, values = call_colocated(
            compiled.run_update_with_shared_arrays, base_states, jit_batches, call_options
        )
    return restore_state_classes(states, base_states), values


_update_one_under_jit = jit_with_x64(_update_flat_states, static_argnums=[2])
_update_all_under_jit = compiled.jit_with_shared_arguments(_update_flat_states)


def _add_totals_on_host(
    states: list[State],
    batch_totals: list[HostTotals],
    call_options: CallOptions,
    mode: ExecutionMode,
) -> UpdateResult:
    new_states = restore_state_classes(states, host_totals.add_totals(states, batch_totals, mode))
    if not call_options.returns_values:
        return new_states, [None] * len(states)
    values = []
    for state, totals, options in zip(states, batch_totals, call_options.options, strict=True):
        value = host_totals.compute_host_result(totals, options.statistic)
        if mode is ExecutionMode.FETCHED:
            value = transfers.put_on_device(value, transfers.get_result_sharding(state))
        values.append(value)
    return new_states, values


def _convert_to_jit_batch(batch: PreparedBatch) -> JitBatch:
    return batch.pack_totals() if isinstance(batch, HostTotals) else batch
