"""A replacement for torchmetrics' MAE, and conversions between jmae and torch.

This module requires the `torch` extra.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from jmae._base.errors import reject_array_arguments, require_extra

with require_extra("torch"):
    import torch
    import torchmetrics
    from torch import Tensor

from jmae.torch._exchange import (
    assert_matches,
    from_torch,
    from_torchmetrics,
    to_torch,
    to_torchmetrics,
)
from jmae.torch._sums import get_float64_device, sum_absolute_errors

__all__ = [
    "MeanAbsoluteError",
    "assert_matches",
    "from_torch",
    "from_torchmetrics",
    "mean_absolute_error",
    "to_torch",
    "to_torchmetrics",
]

_TOTAL_DTYPES = {"sum_abs_error": torch.float64, "total": torch.int64}


def mean_absolute_error(preds: Tensor, target: Tensor, num_outputs: int = 1) -> Tensor:
    """Computes the MAE of two tensors, in place of `torchmetrics.functional.mean_absolute_error`.

    torch subtracts in a dtype that holds both inputs, so integers don't wrap and half precision
    doesn't overflow. The result is differentiable.

    Args:
        preds: Predictions, as a dense tensor of any dtype that torch can cast to float64 or
            complex128.
        target: True values, with exactly the shape of `preds`. The dtype may differ.
        num_outputs: 1 for one result over all elements, or the size of the last axis for one
            result for each of its indices.

    Returns:
        A scalar, or a tensor of shape `(num_outputs,)`, on the device of `preds`. Its dtype is the
        promoted real float dtype of the inputs, ignoring integers and float8. If there is none, it
        is torch's default dtype.

    Raises:
        TypeError: If `preds` or `target` is not a dense tensor.
        ValueError: If the shapes differ, or the last axis doesn't match `num_outputs`. The
            exception is also a `RuntimeError`, as in torchmetrics.

    Example:
        >>> jmae.torch.mean_absolute_error(torch.tensor([1.0, 3.0]), torch.zeros(2))
        tensor(2.)
    """
    total = sum_absolute_errors(preds, target, num_outputs)
    mean = total.squeeze() / (preds.numel() // num_outputs)
    return mean.to(_get_result_dtype(preds.dtype, target.dtype)).to(preds.device)


def _get_result_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """Promotes the real float dtypes of 16 bits or more, or returns the default if there is none.

    torch can't promote float8 or the wider unsigned integers, and float8 can't hold a mean.
    """
    real_dtypes = [dtype.to_real() if dtype.is_complex else dtype for dtype in dtypes]
    floats = [dtype for dtype in real_dtypes if dtype.is_floating_point and dtype.itemsize > 1]
    return torch.promote_types(floats[0], floats[-1]) if floats else torch.get_default_dtype()


class MeanAbsoluteError(torchmetrics.MeanAbsoluteError):
    """A subclass of `torchmetrics.MeanAbsoluteError` with jmae's rules for shapes and dtypes.

    torch subtracts in a dtype that holds both inputs, so integers don't wrap and half precision
    doesn't overflow. The running totals are tensors, as synchronization, `forward` and `state_dict`
    require. They stay float64 and int64: a cast changes only the dtype of the result.

    Args:
        num_outputs: 1 for one result over all elements, or the size of the data's last axis for
            one result for each of its indices.
        **kwargs: The options of `torchmetrics.Metric`, such as `sync_on_compute`.

    Raises:
        TypeError: If `num_outputs` is an array or a list.
        ValueError: If torchmetrics rejects `num_outputs` or an option.

    Example:
        >>> metric = jmae.torch.MeanAbsoluteError()
        >>> metric(torch.tensor([3], dtype=torch.uint8), torch.tensor([5], dtype=torch.uint8))
        tensor(2.)
    """

    @reject_array_arguments
    def __init__(self, num_outputs: int = 1, **kwargs: Any) -> None:
        super().__init__(num_outputs, **kwargs)
        self._convert_totals()

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Adds a batch, in place.

        Args:
            preds: Predictions, as a dense tensor of any dtype that torch can cast to float64 or
                complex128. If `num_outputs` is above 1, it is the size of the last axis.
            target: True values, with exactly the shape of `preds`. The dtype may differ.

        Raises:
            TypeError: If `preds` or `target` is not a dense tensor.
            ValueError: If the shapes differ, or the last axis doesn't match `num_outputs`. The
                exception is also a `RuntimeError`, as in torchmetrics.

        Example:
            >>> metric = jmae.torch.MeanAbsoluteError()
            >>> metric.update(torch.tensor([1.0, 3.0]), torch.zeros(2))
            >>> metric.total
            tensor(2)
        """
        batch_total = sum_absolute_errors(preds, target, self.num_outputs)
        self.sum_abs_error.add_(batch_total.to(self.total.device))
        self.total.add_(preds.numel() // self.num_outputs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Adds a batch, and returns the differentiable MAE of that batch alone.

        Calling the metric calls this method. If it raises, the totals are unchanged.

        Args:
            *args: `preds` and `target`: dense tensors of the same shape, and of any dtypes.
            **kwargs: `preds` and `target`, if they are passed by keyword.

        Returns:
            A scalar, or a tensor of shape `(num_outputs,)`, with the metric's dtype and device.

        Raises:
            TypeError: If `preds` or `target` is not a dense tensor.
            ValueError: If the shapes differ, or the last axis doesn't match `num_outputs`. The
                exception is also a `RuntimeError`, as in torchmetrics.

        Example:
            >>> metric = jmae.torch.MeanAbsoluteError()
            >>> metric.update(torch.tensor([1.0]), torch.zeros(1))
            >>> metric(torch.tensor([5.0]), torch.zeros(1)), metric.compute()
            (tensor(5.), tensor(3.))
        """
        if torch.compiler.is_compiling():  # torch 2.11's compiler can't trace the rollback below.
            return super().forward(*args, **kwargs)
        # torchmetrics resets the totals before it calls `update`, and an exception would lose them.
        snapshot = vars(self) | {name: getattr(self, name).clone() for name in _TOTAL_DTYPES}
        try:
            return super().forward(*args, **kwargs)
        except BaseException:
            vars(self).update(snapshot)
            raise

    def compute(self) -> Tensor:
        """Computes the MAE of all the data since the last `reset`.

        Returns:
            A scalar, or a tensor of shape `(num_outputs,)`, with the metric's dtype and device. It
            is NaN if there is no data.

        Example:
            >>> metric = jmae.torch.MeanAbsoluteError(num_outputs=2)
            >>> metric.update(torch.tensor([[1, 2], [3, 6]]), torch.zeros(2, 2))
            >>> metric.compute()
            tensor([2., 4.])
        """
        return super().compute().to(self.dtype).to(self.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Self:
        original_dtype = self.dtype
        super()._apply(fn, exclude_state=(*exclude_state, *_TOTAL_DTYPES))
        preserves_dtype = all(
            fn(torch.zeros(1, dtype=dtype)).dtype == dtype for dtype in (torch.half, torch.float)
        )
        if preserves_dtype:  # A device transfer must not change the dtype of the result.
            self._dtype = original_dtype
        self._convert_totals()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._computed = None
        self._convert_totals(copy=True)

    def _convert_totals(self, copy: bool = False) -> None:
        """Gives the totals and their defaults `_TOTAL_DTYPES`, on a device that has float64."""
        device = get_float64_device(self.device)
        for name, dtype in _TOTAL_DTYPES.items():
            total = getattr(self, name)
            self._defaults[name] = zeros = torch.zeros(total.shape, dtype=dtype, device=device)
            total = zeros.clone() if total.is_meta else total.to(device, copy=copy)
            setattr(self, name, total.to(dtype))
