"""Sums the absolute errors of a batch of tensors with torch, in a dtype that holds both inputs.

On a CPU, allocating a large temporary costs more than the arithmetic. So a large batch is summed
in tiles that fit in the cache.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jmae._base.errors import describe_value

_LARGE_BATCH_SIZE = 2**21  # Below this many elements, the whole batch fits in the cache.
_TILE_SIZE = 2**19
_EXACT_IN_FLOAT32 = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16}
_EXACT_IN_FLOAT32 |= {torch.float16, torch.bfloat16, torch.float32}
_EXACT_IN_FLOAT64 = _EXACT_IN_FLOAT32 | {torch.int32, torch.uint32, torch.float64}


class ShapeError(ValueError, RuntimeError):
    """A shape mismatch, for which jmae raises `ValueError` and torchmetrics `RuntimeError`."""


def get_float64_device(device: torch.device) -> torch.device:
    """Returns `device`, or the CPU if `device` is Apple's MPS, which has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def sum_absolute_errors(preds: Tensor, target: Tensor, num_outputs: int) -> Tensor:
    """Returns the sum of `|preds - target|` for each output, in float32 or wider."""
    for name, tensor in (("preds", preds), ("target", target)):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise TypeError(
                f"{name} must be a dense torch.Tensor, but is {describe_value(tensor)}. Convert it "
                "with torch.as_tensor or to_dense."
            )
    if preds.shape != target.shape or (num_outputs != 1 and preds.shape[-1:] != (num_outputs,)):
        last_axis_rule = "" if num_outputs == 1 else f", with num_outputs={num_outputs} last"
        raise ShapeError(
            f"preds has shape {tuple(preds.shape)} and target has shape {tuple(target.shape)}. "
            f"They are expected to have the same shape{last_axis_rule}."
        )
    if (
        torch.compiler.is_compiling()
        or preds.numel() < _LARGE_BATCH_SIZE
        or not (_is_plain_cpu_tensor(preds) and _is_plain_cpu_tensor(target))
    ):
        return _sum_untiled(preds, target, num_outputs)
    return _sum_in_tiles(preds.reshape(-1, num_outputs), target.reshape(-1, num_outputs))


def _is_plain_cpu_tensor(tensor: Tensor) -> bool:
    """Returns whether `tensor` is on the CPU, with no subclass or mode (`make_fx`) intercepting."""
    is_on_cpu = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu
    return is_on_cpu and not torch.overrides.has_torch_function((tensor,))


def _is_tracked(tensor: Tensor) -> bool:
    """Returns whether autograd or a `torch.func` transform tracks the operations on `tensor`."""
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or torch.func.debug_unwrap(tensor) is not tensor  # As under vmap, grad and jvp.
        or forward_ad.unpack_dual(tensor).tangent is not None
    )


def _sum_in_tiles(preds: Tensor, target: Tensor) -> Tensor:
    """Sums the absolute errors of two tensors of shape `(row_count, num_outputs)` over axis 0."""
    num_outputs = preds.shape[1]
    rows_per_tile = max(1, _TILE_SIZE // num_outputs)
    tiles = zip(preds.split(rows_per_tile), target.split(rows_per_tile), strict=True)
    dtypes = {preds.dtype, target.dtype}
    if _is_tracked(preds) or _is_tracked(target) or not dtypes <= _EXACT_IN_FLOAT64:
        totals = [_sum_untiled(*tile, num_outputs) for tile in tiles]
    else:
        dtype = torch.float32 if dtypes <= _EXACT_IN_FLOAT32 else torch.float64
        buffers = preds.new_empty((2, rows_per_tile, num_outputs), dtype=dtype)
        totals = [
            _sum_absolute_values(_subtract_into_buffers(buffers, *tile), num_outputs)
            for tile in tiles
        ]
    return torch.stack(totals).sum(0, dtype=torch.float64)


def _subtract_into_buffers(buffers: Tensor, preds: Tensor, target: Tensor) -> Tensor:
    """Computes `preds - target` in the dtype of `buffers`, and returns a view of `buffers[0]`."""
    errors, target_buffer = buffers[:, : len(preds)]
    # `torch.sub` computes in the dtype of its inputs, so a narrower input is widened first.
    preds = preds if preds.dtype == errors.dtype else errors.copy_(preds)
    target = target if target.dtype == errors.dtype else target_buffer.copy_(target)
    return torch.sub(preds, target, out=errors)


def _sum_untiled(preds: Tensor, target: Tensor, num_outputs: int) -> Tensor:
    return _sum_absolute_values(_compute_difference(preds, target), num_outputs)


def _sum_absolute_values(errors: Tensor, num_outputs: int) -> Tensor:
    # `abs_` saves a temporary, but a backward pass needs the signs of `errors`.
    errors = errors.abs() if errors.requires_grad or errors.is_complex() else errors.abs_()
    return errors.sum() if num_outputs == 1 else errors.reshape(-1, num_outputs).sum(0)


def _compute_difference(preds: Tensor, target: Tensor) -> Tensor:
    """Computes `preds - target` in a dtype that holds both."""
    if preds.dtype in _EXACT_IN_FLOAT32 and target.dtype in _EXACT_IN_FLOAT32:
        return preds.float() - target.float()
    preds, preds_low_bits = _split_low_bits(preds)
    target, target_low_bits = _split_low_bits(target)
    errors = preds - target
    if preds_low_bits is not None:
        errors = errors + preds_low_bits
    return errors if target_low_bits is None else errors - target_low_bits


def _split_low_bits(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """Splits `tensor` exactly into a double-precision part and, for 64-bit integers, low bits."""
    tensor = tensor.to(get_float64_device(tensor.device))
    if tensor.dtype not in (torch.int64, torch.uint64):
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64), None
    bits = tensor.view(torch.int64)
    low_bits = bits & (2**11 - 1)  # float64 holds 53 of the 64 bits.
    return (bits - low_bits).view(tensor.dtype).double(), low_bits
