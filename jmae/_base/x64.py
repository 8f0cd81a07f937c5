"""Enables x64 for a call that receives a 64-bit JAX array.

Such an array, created under `jax.enable_x64()`, keeps its dtype when x64 is off. But most
`jax.numpy` functions then round it to 32 bits.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

_64_BIT_DTYPES = {np.dtype(name) for name in ("float64", "complex128", "int64", "uint64")}
_NULL_CONTEXT = contextlib.nullcontext()


def enable_x64_for(values: Iterable[object]) -> contextlib.AbstractContextManager[object]:
    """Returns a context that turns x64 on if any of `values` is a 64-bit JAX array or tracer."""
    for value in values:
        if value is not None and isinstance(value, Array) and value.dtype in _64_BIT_DTYPES:
            is_enabled = jax.dtypes.canonicalize_dtype(value.dtype) == value.dtype
            return _NULL_CONTEXT if is_enabled else jax.enable_x64(True)
    return _NULL_CONTEXT


def jit_with_x64[Output](
    function: Callable[..., Output], static_argnums: Sequence[int] = ()
) -> Callable[..., Output]:
    """Jits `function`, applying `enable_x64_for` only while tracing, so calls have no overhead."""

    @functools.wraps(function, updated=())
    def trace_function(*args: Any) -> Output:
        with enable_x64_for(jax.tree.leaves(args)):
            return function(*args)

    return jax.jit(trace_function, static_argnums=static_argnums, inline=True)
