"""Reduces one batch to its totals.

These modules define the totals:

    casts.py                   Casts that preserve a caller's rounding.
    difference.py              `preds - target`, without rounding the operands.
    periodic_difference.py     The difference modulo `period`.
    terms.py                   Each element's contribution to the totals.
    generic_reduction.py       The reference reduction of those terms.

The others compute the same totals efficiently, or their derivatives:

    cpu.py, gpu.py, tpu.py     The reduction for each platform.
    host.py                    The reduction of host data, in NumPy.
    blocks.py                  The blocks of terms that CPUs and GPUs sum in float32.
    compensated_reduction.py   Variadic reduces that track rounding errors, for GPUs and TPUs.
    shards.py                  Reshapes that are valid for any sharding.
    derivatives.py             The JVP rule and its transpose.

A kernel is a function from a `Batch` and a `ReductionSpec` to `Sums`: a total for each of
`spec.statistics`, and one count. Every platform's kernel is traced, and JAX lowers only the one
that it needs.
"""

import contextlib
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jmae._base import mesh
from jmae._base.arguments import Axes, Options, Shape
from jmae._base.arrays import DType
from jmae._base.batch import Batch, JitInputs, make_checked_batch, reorder_outputs
from jmae._kernels import cpu, derivatives, generic_reduction, gpu, tpu
from jmae._kernels.difference import hide_constants
from jmae._kernels.terms import ReductionSpec, RoundedTotals, Sums, get_static_size
from jmae._totals.compensated import CompensatedSum
from jmae._totals.unpacked_state import UnpackedState, make_batch_state

type _Kernel = Callable[[Batch], RoundedTotals]


def sum_batch(
    jit_inputs: JitInputs, options: Options, statistics: tuple[str, ...], shape: Shape, dtype: DType
) -> list[UnpackedState]:
    """Validates `jit_inputs` and sums it in one pass, to one state for each of `statistics`.

    Each state has `shape` and `dtype`.
    """
    batch, group_shape, retained_axes = make_checked_batch(jit_inputs, options, shape)
    sums = sum_axes(batch, options, statistics, group_shape, retained_axes, dtype)
    totals, *count = jax.tree.map(
        lambda array: reorder_outputs(array.reshape(shape), jit_inputs.order), sums
    )
    return [
        make_batch_state(CompensatedSum.from_rounded(total), CompensatedSum(*count))
        for total in totals
    ]


def sum_axes(
    batch: Batch,
    options: Options,
    statistics: tuple[str, ...],
    group_shape: Shape,
    retained_axes: Axes,
    dtype: DType,
) -> RoundedTotals:
    """Sums all but the `retained_axes` of `batch`. Any groups are flattened to a first axis."""
    num_groups = math.prod(group_shape) if group_shape else 0
    ascending_axes = tuple(sorted(retained_axes))
    spec = ReductionSpec(
        retained_axes=ascending_axes,
        num_groups=num_groups,
        skip_missing=bool(options.skip_missing),
        dtype=np.dtype(dtype),
        period=options.period,
        statistics=statistics,
    )

    def reduce_batch(batch: Batch) -> RoundedTotals:
        batch = mesh.match_varying_axes(batch, batch)
        return _dispatch_kernel(hide_constants(batch, spec.dtype, spec.period), spec)

    sums = mesh.call_as_auto(reduce_batch, batch)
    # The kernels return the retained axes in ascending order, so restore the caller's order.
    permutation = [ascending_axes.index(axis) for axis in retained_axes]
    if group_shape:
        permutation = [0, *(1 + index for index in permutation)]
    transposed: RoundedTotals = jax.tree.map(lambda array: array.transpose(permutation), sums)
    return transposed


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _dispatch_kernel(batch: Batch, spec: ReductionSpec) -> RoundedTotals:
    def bind_kernel(kernel: Callable[[Batch, ReductionSpec], Sums], needs_x64: bool) -> _Kernel:
        def run_kernel(batch: Batch) -> RoundedTotals:
            # No 64-bit value leaves this block.
            with jax.enable_x64(True) if needs_x64 else contextlib.nullcontext():
                return _finalize_sums(kernel(batch, spec), spec)

        return run_kernel

    size = get_static_size(batch)
    cpu_kernel = _select_kernel_by_size(
        bind_kernel(generic_reduction.compute_totals, needs_x64=True),
        bind_kernel(cpu.compute_totals, needs_x64=True),
        size,
    )
    gpu_kernel = bind_kernel(gpu.compute_totals, needs_x64=True)
    needs_int64 = size >= 2**31  # A smaller count fits int32.
    kernels = {
        "cpu": cpu_kernel,
        "cuda": gpu_kernel,
        "rocm": gpu_kernel,
        "tpu": bind_kernel(tpu.compute_totals, needs_x64=needs_int64),
        "default": bind_kernel(generic_reduction.compute_narrow_totals, needs_x64=needs_int64),
    }
    sums: RoundedTotals = lax.platform_dependent(batch, **kernels)
    return sums


_dispatch_kernel.defjvp(
    functools.partial(derivatives.compute_jvp, _dispatch_kernel), symbolic_zeros=True
)


def _select_kernel_by_size(small_kernel: _Kernel, large_kernel: _Kernel, size: int) -> _Kernel:
    """Returns the kernel for a batch of `size` elements.

    Under `vmap`, many small batches are read as one large batch, which needs `large_kernel`.
    """
    if size == 0 or size >= cpu.LARGE_BATCH_SIZE:
        return large_kernel if size else small_kernel
    kernel = custom_vmap(small_kernel)

    @kernel.def_vmap
    def run_vmapped(
        axis_size: int, are_mapped: list[Batch], batch: Batch
    ) -> tuple[RoundedTotals, RoundedTotals]:
        total_size = 0 if jax.export.is_symbolic_dim(axis_size) else size * axis_size
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, are_mapped)
        sums = _select_kernel_by_size(
            jax.vmap(small_kernel, axes), jax.vmap(large_kernel, axes), total_size
        )(batch)
        return sums, jax.tree.map(lambda _: True, sums)

    return kernel


def _finalize_sums(sums: Sums, spec: ReductionSpec) -> RoundedTotals:
    """Drops the bin of out-of-range ids, and narrows `sums` to `spec.dtype`."""
    *totals, count = (array[:-1] for array in sums) if spec.num_groups else sums
    rounded, rounding_error = _narrow_count(count, spec.dtype)
    if spec.num_groups:
        has_bad_ids = sums[-1][-1].any()  # Those elements could belong to any group.
        rounded = jnp.where(has_bad_ids, jnp.nan, rounded)
    return RoundedTotals(
        tuple(total.astype(spec.dtype) for total in totals), rounded, rounding_error
    )


def _narrow_count(count: Array, dtype: DType) -> CompensatedSum:
    if count.dtype == dtype:
        return CompensatedSum.from_rounded(count)
    # When split at 2**20, both parts of a count below 2**44 are exact in float32.
    is_integer = jnp.issubdtype(count.dtype, jnp.integer)
    quotient = count >> 20 if is_integer else jnp.floor(count / 2**20)
    high = quotient * 2**20
    low = count - high
    rounded = count.astype(dtype)
    rounding_error = (high.astype(dtype) - rounded) + low.astype(dtype)
    return CompensatedSum(rounded, jnp.where(jnp.isfinite(rounded), rounding_error, 0))
