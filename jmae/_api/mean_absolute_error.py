"""`mean_absolute_error`: the result of one batch, with no state."""

from collections.abc import Hashable

from jax import Array

from jmae._base.arguments import (
    Axes,
    Shape,
    check_groups_given,
    get_result_shape,
    make_options,
    normalize_axis_names,
)
from jmae._base.batch import Inputs
from jmae._state.state import get_default_dtype
from jmae._steps.update_states import compute_batch_result


def mean_absolute_error(
    preds: object,
    target: object,
    num_outputs: int | Shape = 1,
    *,
    num_groups: int | None = None,
    mask: object = None,
    weights: object = None,
    groups: object = None,
    output_axes: int | Axes | None = None,
    skip_missing: bool = False,
    period: float | None = None,
    axis_name: Hashable = None,
) -> Array:
    """Computes `sum(weights * |preds - target|) / sum(weights)` for one batch, with no state.

    This function is pure, and is differentiable with respect to `preds`, `target` and `weights`.
    The sizes, `output_axes`, `skip_missing`, `period` and `axis_name` must be known before tracing.

    `mask`, `weights` and `groups` have either the leading axes of `preds`, so that the shape
    `(B,)` means one value per sample, or all of its axes, with size 1 where they broadcast.
    Labelled data is aligned by its labels.

    Args:
        preds: Predictions of any numeric or boolean dtype: a JAX or NumPy array, a list, a torch
            tensor, or a pandas, polars, Arrow, xarray or dask container.
        target: True values, with exactly the shape of `preds`. The dtype may differ.
        num_outputs: 1 for one result over all elements, `n` for one result for each index of the
            last axis of `preds`, or a tuple with the sizes of several last axes.
        num_groups: The number of groups. Pass it together with `groups`.
        mask: Booleans, integers, or floats that are all 0 or 1. An element counts where the mask
            is nonzero.
        weights: Non-negative weights. An element of weight 0 does not count.
        groups: Integer ids below `num_groups`, or -1 for no group.
        output_axes: The axes of `preds` to retain, in the result's order. The default is the last
            axes.
        skip_missing: Whether to exclude the elements whose target is NaN.
        period: The period of circular data, such as 360 for degrees. The error is then the
            shortest distance modulo `period`.
        axis_name: The name of a mapped axis of `shard_map`, `pmap` or `vmap`, or a tuple of
            names. The result then covers the data of every member of those axes.

    Returns:
        A JAX array whose shape is `num_groups`, if given, and then the output sizes: a scalar by
        default. It is float32, or float64 with x64 on, and is NaN where no element counts.

    Raises:
        TypeError: If an array is not numeric, or a size or option has the wrong type or is traced.
        ValueError: If shapes or labels don't match, or only one of `num_groups` and `groups` is
            given. Also if host data has an invalid mask value, weight or group id. In a JAX array,
            such a value makes the result NaN instead.

    Example:
        >>> jmae.mean_absolute_error([[1, 2], [3, 6]], np.zeros((2, 2)), num_outputs=2)
        Array([2., 4.], dtype=float32)
        >>> float(jmae.mean_absolute_error([350, 100], [10, 90], period=360))
        15.0
    """
    shape = get_result_shape(num_outputs, num_groups)
    check_groups_given(num_groups is not None, groups)
    inputs = Inputs(preds, target, mask, weights, groups)
    options = make_options(output_axes, skip_missing, period)
    return compute_batch_result(
        inputs, options, shape, get_default_dtype(), normalize_axis_names(axis_name)
    )
