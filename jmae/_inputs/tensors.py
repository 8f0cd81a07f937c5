"""Reads torch tensors as arrays."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

from jmae._base.arrays import AnyArray, DType, HostArray
from jmae._base.third_party_types import ThirdPartyObject, is_library_instance

# Each has the same name and the same bits in NumPy, or in the dtypes that JAX adds to NumPy.
# torch's other dtypes are quantized, pack several values in a byte, or have no defined values.
_SHARED_DTYPES = frozenset({
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "bfloat16", "float16", "float32", "float64", "complex64", "complex128",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
})  # fmt: skip
# JAX can't compute with these, so torch converts them to a dtype that holds them exactly.
_WIDER_DTYPES = {"complex32": "complex64", "bcomplex32": "complex64", "float8_e5m3fnu": "float32"}


def read_tensor(name: str, tensor: ThirdPartyObject) -> AnyArray:
    """Returns a NumPy array that may share the tensor's memory, or a JAX copy on its GPU."""
    torch = sys.modules["torch"]
    _check_is_dense(name, tensor)
    dtype = _get_numpy_dtype(tensor.dtype)
    if dtype is None:
        return read_tensor(name, _widen_tensor(name, tensor))
    if tensor.is_cuda and dtype.itemsize < 8 and jax.default_backend() == "gpu":
        # The copy is contiguous, aligned as XLA needs, and safe from later writes.
        with torch.cuda.device(tensor.device):  # torch exports only from its current device.
            return jnp.from_dlpack(tensor.detach().clone(memory_format=torch.contiguous_format))
    if dtype.isbuiltin != 1:  # torch can't export bfloat16 or float8, so view them as integers.
        tensor = tensor.detach().resolve_neg().view(getattr(torch, f"int{8 * dtype.itemsize}"))
    array: HostArray = tensor.numpy(force=True).view(dtype)
    return array


def _check_is_dense(name: str, tensor: ThirdPartyObject) -> None:
    if tensor.is_nested:
        description, hint = "a nested tensor", "Pad it with .to_padded_tensor(0), and pass mask=."
    elif tensor.layout != sys.modules["torch"].strided:
        description, hint = f"a tensor of layout {tensor.layout}", "Make it dense, with to_dense()."
    elif tensor.is_meta:
        description, hint = "a meta tensor", "Pass a tensor that has values."
    elif is_library_instance(tensor, "torch.masked", "MaskedTensor"):
        description, hint = "a MaskedTensor", "Pass its .get_data(), and its .get_mask() as mask=."
    else:
        return
    raise TypeError(f"{name} must be one array, but is {description}. {hint}")


@functools.cache
def _get_numpy_dtype(torch_dtype: object) -> DType | None:
    dtype_name = str(torch_dtype).removeprefix("torch.")
    return np.dtype(dtype_name) if dtype_name in _SHARED_DTYPES else None


def _widen_tensor(name: str, tensor: ThirdPartyObject) -> ThirdPartyObject:
    wider_name = _WIDER_DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    if wider_name is None:
        hint = "Call .dequantize()." if tensor.is_quantized else "Convert it to floats or integers."
        raise TypeError(f"{name} has the dtype {tensor.dtype}, which jmae doesn't read. {hint}")
    return tensor.detach().to(getattr(sys.modules["torch"], wider_name))
