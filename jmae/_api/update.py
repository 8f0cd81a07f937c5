"""`update` and `forward`. `_steps/update_states.py` implements both."""

from collections.abc import Hashable, Mapping
from typing import Any

from jmae._base.arguments import Axes
from jmae._base.batch import Inputs
from jmae._inputs.trees import PyTree
from jmae._steps.update_states import make_call_options, update_states


def update[States](
    state: States,
    preds: object,
    target: object,
    *,
    mask: object = None,
    weights: object = None,
    groups: object = None,
    output_axes: int | Axes | Mapping[Any, PyTree] | None = None,
    skip_missing: bool | Mapping[Any, PyTree] | None = None,
    period: float | Mapping[Any, PyTree] | None = None,
    axis_name: Hashable = None,
) -> States:
    """Adds a batch to a state, and returns the new state.

    For an MAE, this adds `sum(weights * |preds - target|)` to `sum`, and `sum(weights)` to
    `count`. It is pure, and works inside `jit`, `vmap`, `scan`, `grad`, `pmap` and `shard_map`.
    `output_axes`, `skip_missing`, `period` and `axis_name` must be known before tracing.

    `mask`, `weights` and `groups` have either the leading axes of `preds`, so that the shape
    `(B,)` means one value per sample, or all of its axes, with size 1 where they broadcast.
    Labelled data is aligned by its labels.

    Args:
        state: A `State`, or a pytree of them. For a pytree, each array argument is one array for
            all the states or a matching pytree, and `output_axes`, `skip_missing` and `period`
            are each one value or a dict with the keys of `state`.
        preds: Predictions of any numeric or boolean dtype: a JAX or NumPy array, a list, a torch
            tensor, or a pandas, polars, Arrow, xarray or dask container.
        target: True values, with exactly the shape of `preds`. The dtype may differ.
        mask: Booleans, integers, or floats that are all 0 or 1. An element counts where the mask
            is nonzero.
        weights: Non-negative weights. An element of weight 0 does not count.
        groups: Integer ids below the state's `num_groups`, or -1 for no group. For a state with
            named groups, a dict or a frame that maps their names to labels.
        output_axes: The axes of `preds` to retain, in the state's order. The default is the
            state's setting, or else the last axes.
        skip_missing: Whether to exclude the elements whose target is NaN. The default is the
            state's setting, or else False.
        period: The period of circular data, such as 360 for degrees. The error is then the
            shortest distance modulo `period`. The default is the state's setting, if any.
        axis_name: The name of a mapped axis of `shard_map`, `pmap` or `vmap`, or a tuple of
            names. The batch's totals are summed over those axes before they are added.

    Returns:
        The updated state, with the structure, shape and dtype of `state`, which is not modified.

    Raises:
        TypeError: If `state` contains anything but states, an array is not numeric, or an option
            has the wrong type or is traced.
        ValueError: If shapes or labels don't match, or an option contradicts the state's setting.
            Also if host data has an invalid mask value, weight or group id. In a JAX array, such
            a value makes the result NaN instead, and the printed state gives the cause.

    Example:
        >>> state = jmae.update(jmae.init(), [2.5, 0, 2, 8], [3, -0.5, 2, 7])
        >>> state
        State(mae=0.5, count=4)
        >>> jmae.update(state, [3, 99], [0, 0], mask=[True, False])
        State(mae=1, count=5)
    """
    call_options = make_call_options(
        state, output_axes, skip_missing, period, axis_name, returns_values=False
    )
    new_state: States
    new_state, _ = update_states(state, Inputs(preds, target, mask, weights, groups), call_options)
    return new_state


def forward[States](
    state: States,
    preds: object,
    target: object,
    *,
    mask: object = None,
    weights: object = None,
    groups: object = None,
    output_axes: int | Axes | Mapping[Any, PyTree] | None = None,
    skip_missing: bool | Mapping[Any, PyTree] | None = None,
    period: float | Mapping[Any, PyTree] | None = None,
    axis_name: Hashable = None,
) -> tuple[States, PyTree]:
    """Adds a batch to a state, and also returns the result of that batch alone.

    The batch's result is differentiable with respect to `preds`, `target` and `weights`, so it can
    serve as a loss. This function is pure, and works inside every JAX transformation.
    `output_axes`, `skip_missing`, `period` and `axis_name` must be known before tracing.

    `mask`, `weights` and `groups` have either the leading axes of `preds`, so that the shape
    `(B,)` means one value per sample, or all of its axes, with size 1 where they broadcast.
    Labelled data is aligned by its labels.

    Args:
        state: A `State`, or a pytree of them. For a pytree, each array argument is one array for
            all the states or a matching pytree, and `output_axes`, `skip_missing` and `period`
            are each one value or a dict with the keys of `state`.
        preds: Predictions of any numeric or boolean dtype: a JAX or NumPy array, a list, a torch
            tensor, or a pandas, polars, Arrow, xarray or dask container.
        target: True values, with exactly the shape of `preds`. The dtype may differ.
        mask: Booleans, integers, or floats that are all 0 or 1. An element counts where the mask
            is nonzero.
        weights: Non-negative weights. An element of weight 0 does not count.
        groups: Integer ids below the state's `num_groups`, or -1 for no group. For a state with
            named groups, a dict or a frame that maps their names to labels.
        output_axes: The axes of `preds` to retain, in the state's order. The default is the
            state's setting, or else the last axes.
        skip_missing: Whether to exclude the elements whose target is NaN. The default is the
            state's setting, or else False.
        period: The period of circular data, such as 360 for degrees. The error is then the
            shortest distance modulo `period`. The default is the state's setting, if any.
        axis_name: The name of a mapped axis of `shard_map`, `pmap` or `vmap`, or a tuple of
            names. The batch's totals are summed over those axes before they are added.

    Returns:
        A tuple `(new_state, result)`. `new_state` has the structure, shape and dtype of `state`.
        `result` is the batch's MAE, RMSE or bias, with the shape and dtype of `state.sum`, and is
        NaN where no element counts. For a pytree of states, it is a pytree of such arrays.

    Raises:
        TypeError: If `state` contains anything but states, an array is not numeric, or an option
            has the wrong type or is traced.
        ValueError: If shapes or labels don't match, or an option contradicts the state's setting.
            Also if host data has an invalid mask value, weight or group id. In a JAX array, such
            a value makes the result NaN instead, and the printed state gives the cause.

    Example:
        >>> state, loss = jmae.forward(jmae.init(), [1.0, 3.0], [0.0, 0.0])
        >>> state, loss = jmae.forward(state, [5.0], [0.0])
        >>> state, float(loss)
        (State(mae=3, count=3), 5.0)
    """
    call_options = make_call_options(
        state, output_axes, skip_missing, period, axis_name, returns_values=True
    )
    return update_states(state, Inputs(preds, target, mask, weights, groups), call_options)
