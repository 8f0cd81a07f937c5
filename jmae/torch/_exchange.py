"""Converts arrays and states between jmae and torch, and checks a state against torchmetrics."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
import torch
import torchmetrics
from jax import Array
from torch.utils.dlpack import from_dlpack

import jmae
from jmae._base.arrays import AnyArray, HostArray
from jmae._base.batch import check_array, extend_shape, get_retained_axes
from jmae._base.errors import describe_value
from jmae._base.statistics import DEFAULT_STATISTIC
from jmae._inputs.align import align_arguments
from jmae._inputs.read import fetch_to_host, read_array, read_numbers
from jmae._state.state import get_metadata


def from_torch(tensor: torch.Tensor) -> Array:
    """Copies a torch tensor to a JAX array.

    Args:
        tensor: A dense tensor. It may require gradients, but none flow back to it.

    Returns:
        An array of the same shape that shares no memory with `tensor`, on the same device if JAX
        has that device. It has the same dtype, except that 64-bit dtypes are narrowed to 32 bits
        when x64 is off.

    Raises:
        TypeError: If `tensor` is not a dense tensor of a supported dtype.
        ValueError: If x64 is off, and an integer in `tensor` doesn't fit 32 bits.

    Example:
        >>> jmae.torch.from_torch(torch.tensor([1.0, 2.0]))
        Array([1., 2.], dtype=float32)
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"tensor must be a torch.Tensor, but is {describe_value(tensor)}. For other data, use "
            "jax.numpy.asarray."
        )
    values = read_array("tensor", tensor)
    if isinstance(values, Array):
        return values
    narrowed_values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    if values.dtype.kind in "iu" and (narrowed_values != values).any():
        raise ValueError(
            f"tensor holds {values.dtype} values that don't fit {narrowed_values.dtype}. Turn on "
            "jax_enable_x64, or pass the tensor itself to jmae, which subtracts before it narrows."
        )
    array: Array = jax.device_put(narrowed_values)
    return array


def to_torch(array: AnyArray) -> torch.Tensor:
    """Copies a JAX or NumPy array to a torch tensor.

    Args:
        array: An array of any dtype that torch has, including bfloat16 and most float8 dtypes.

    Returns:
        A tensor of the same shape and dtype that shares no memory with `array`. It is on the same
        GPU if `array` is on exactly one and torch has CUDA, and on the CPU otherwise.

    Raises:
        TypeError: If torch lacks the dtype of `array`.

    Example:
        >>> jmae.torch.to_torch(jax.numpy.array([1.0, 2.0]))
        tensor([1., 2.])
    """
    if isinstance(array, Array) and torch.cuda.is_available():
        device, *other_devices = array.devices()
        if device.platform == "gpu" and not other_devices:
            tensor = from_dlpack(array).clone()
            torch.cuda.synchronize(tensor.device)  # JAX may reuse the buffer after this returns.
            return tensor
    host_array = np.array(jax.device_get(array), order="C")
    dtype = host_array.dtype
    if not hasattr(torch, dtype.name):
        raise TypeError(f"array has dtype {dtype}, which torch lacks. Cast it with astype.")
    # `torch.from_numpy` rejects bfloat16 and float8, so pass their bits as unsigned integers.
    bits = torch.from_numpy(host_array.reshape(-1).view(f"u{min(dtype.itemsize, 8)}"))
    return bits.view(getattr(torch, dtype.name)).reshape(host_array.shape)


def to_torchmetrics(state: jmae.State) -> torchmetrics.MeanAbsoluteError:
    """Converts a state to a torchmetrics metric, which can then take further batches.

    Args:
        state: An MAE state with no period, of shape `()` or `(num_outputs,)`. All its outputs must
            have the same integer count, because torchmetrics stores only one.

    Returns:
        A `torchmetrics.MeanAbsoluteError` on the CPU, with the state's sum in float64 and its exact
        count.

    Raises:
        TypeError: If `state` is not one `jmae.State`.
        ValueError: If `state` has another statistic, a period, several axes, or counts that are
            unequal or not integers.

    Example:
        >>> metric = jmae.torch.to_torchmetrics(jmae.update(jmae.init(), [1, 3], [0, 0]))
        >>> metric.compute()
        tensor(2., dtype=torch.float64)
    """
    total, count = _get_checked_totals(state)
    first_count = count.flat[0]
    if not ((count == first_count).all() and first_count.is_integer() and first_count < 2**63):
        raise ValueError(
            f"torchmetrics holds one integer count for all outputs, but state.count is {count}. "
            "Convert only states with no weights, groups or per-output masks."
        )
    metric = _make_float64_metric(total.size)
    metric.sum_abs_error = torch.tensor(total).reshape(-1)
    metric.total = torch.tensor(int(first_count))
    return metric


def from_torchmetrics(metric: torchmetrics.MeanAbsoluteError) -> jmae.State:
    """Converts a torchmetrics metric to a state, which can then take further batches.

    Args:
        metric: A `torchmetrics.MeanAbsoluteError` or a `jmae.torch.MeanAbsoluteError`.

    Returns:
        An MAE state with the metric's sum and exact count. Its shape is `()` for one output, and
        `(num_outputs,)` for more. It is float32, or float64 with x64 on.

    Raises:
        TypeError: If `metric` is not a `torchmetrics.MeanAbsoluteError`.

    Example:
        >>> metric = jmae.torch.MeanAbsoluteError()
        >>> metric.update(torch.tensor([1.0, 3.0]), torch.zeros(2))
        >>> jmae.torch.from_torchmetrics(metric)
        State(mae=2, count=2)
    """
    if not isinstance(metric, torchmetrics.MeanAbsoluteError):
        raise TypeError(
            f"metric must be a torchmetrics.MeanAbsoluteError, but is {describe_value(metric)}."
        )
    total = metric.sum_abs_error.detach().cpu().double().squeeze(0).numpy()
    return jmae.State.from_totals(total, metric.total.item())


def assert_matches(
    state: jmae.State, batches: Iterable[Sequence[object]], rtol: float = 1e-5
) -> None:
    """Checks a state's MAE and count against torchmetrics' on the same batches, in float64.

    Args:
        state: An MAE state with no groups, weights or period, of shape `()` or `(num_outputs,)`.
        batches: All the data of `state`, as `(preds, target)` or `(preds, target, mask)` tuples of
            tensors or arrays. `mask` has the leading axes of `preds`, or broadcasts to its shape.
        rtol: The relative tolerance of the MAE. The counts must be equal.

    Raises:
        AssertionError: If the MAE or the count differs. The message shows the values of both.
        TypeError: If `state` is not one `jmae.State`, or an array is not numeric.
        ValueError: If `state` has another statistic, a period or several axes, or if a batch has
            the wrong length or shapes.

    Example:
        >>> batch = [2.5, 0, 2, 8], [3, -0.5, 2, 7]
        >>> jmae.torch.assert_matches(jmae.update(jmae.init(), *batch), [batch])
    """
    total, count = _get_checked_totals(state)
    # A mask can give each output a different count, so each output needs a separate metric.
    metrics = [_make_float64_metric(1, sync_on_compute=False) for _ in range(total.size)]
    for batch in batches:
        arrays_by_output = _split_by_output(batch, total.shape)
        for metric, preds, target, mask in zip(metrics, *arrays_by_output, strict=True):
            metric.update(torch.from_numpy(preds[mask]), torch.from_numpy(target[mask]))

    actual_mae = np.asarray(jax.device_get(jmae.compute(state)))
    expected_mae = np.reshape([metric.compute().item() for metric in metrics], total.shape)
    expected_count = np.reshape([metric.total.item() for metric in metrics], total.shape)
    if (count != expected_count).any() or not np.allclose(
        actual_mae, expected_mae, rtol, 0, equal_nan=True
    ):
        raise AssertionError(
            f"jmae and torchmetrics disagree at rtol={rtol}.\n"
            f"jmae:         MAE {actual_mae}, count {count}\n"
            f"torchmetrics: MAE {expected_mae}, count {expected_count}"
        )


def _get_checked_totals(state: jmae.State) -> tuple[HostArray, HostArray]:
    """Returns `state.totals()`, after checking that torchmetrics has an equivalent metric."""
    if not isinstance(state, jmae.State):
        raise TypeError(
            f"state must be one jmae.State, but is {describe_value(state)}. Pass the states of a "
            "tree one at a time."
        )
    statistic, _, settings = get_metadata(state)
    if statistic != DEFAULT_STATISTIC:
        raise ValueError(
            f"state must be an MAE, as torchmetrics' class is, but has statistic={statistic!r}. "
            "Create it with statistic='mae'."
        )
    if settings.period is not None:
        raise ValueError(
            f"state has period={settings.period}, and torchmetrics' class has no period. Pass a "
            "state without one."
        )
    if state.sum.ndim > 1:
        raise ValueError(
            f"torchmetrics has one axis of outputs, but state has shape {state.sum.shape}. "
            "Sum over the other axes with jmae.merge(state, axis=)."
        )
    return state.totals()


def _make_float64_metric(num_outputs: int, **kwargs: bool) -> torchmetrics.MeanAbsoluteError:
    metric = torchmetrics.MeanAbsoluteError(num_outputs, **kwargs)
    metric.set_dtype(torch.float64)  # `double()` doesn't cast a metric's states.
    # An empty batch prevents torchmetrics' warning that `compute` was called before `update`.
    metric.update(*torch.zeros(2, 0, num_outputs))
    return metric


def _split_by_output(batch: Sequence[object], output_shape: tuple[int, ...]) -> list[HostArray]:
    """Returns double-precision `preds` and `target`, and a boolean mask, with a row per output."""
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise ValueError(
            "batches must yield (preds, target) or (preds, target, mask), but yielded "
            f"{describe_value(batch)}. For a single batch, pass [(preds, target)]."
        )
    arguments = align_arguments(dict(zip(("preds", "target", "mask"), batch, strict=False)))
    arrays = {
        name: fetch_to_host(read_numbers(name, argument))
        for name, argument in arguments.items()
        if argument is not None or name != "mask"
    }
    preds, target = arrays["preds"], arrays["target"]
    for name, array in arrays.items():
        check_array(name, array, preds.shape)
    get_retained_axes(preds.shape, output_shape, None, is_grouped=False)  # Validates the last axis.
    mask = np.ma.filled(arrays.get("mask", np.True_), 0) != 0
    is_unmasked = ~(np.ma.getmaskarray(preds) | np.ma.getmaskarray(target))
    is_included = is_unmasked & mask.reshape(extend_shape(mask.shape, preds.ndim))
    dtype = np.complex128 if "c" in (preds.dtype.kind, target.dtype.kind) else np.float64
    full_arrays = np.asarray(preds, dtype), np.asarray(target, dtype), is_included
    return [np.reshape(array, (-1, *(output_shape or (1,)))).T for array in full_arrays]
