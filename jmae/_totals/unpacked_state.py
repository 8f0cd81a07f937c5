"""Unpacks a state's arrays, adds states, and computes their results.

`UnpackedState` names the four numbers that a state packs into its `residue`:

    unpacked = add_unpacked_states(unpack_state(state), make_batch_state(total, weight))
    result = compute_result(unpacked, "mae")

The functions accept both NumPy and JAX arrays.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jmae._base import mesh
from jmae._base.arguments import Shape
from jmae._base.arrays import AnyArray, DType, HostArray, get_array_namespace, where
from jmae._base.statistics import STATISTICS
from jmae._totals import compensated, provenance
from jmae._totals.compensated import CompensatedSum
from jmae._totals.provenance import ProvenanceTags

type Leaves = tuple[Array, Array, Array]  # A state's `sum`, `count` and `residue`.

RESIDUE_WIDTH = 4
# The count of a result that was restored without its `residue`. It propagates through any sum.
LOST_RESIDUE_COUNT = -np.inf
_ARRAY_TYPES = np.ndarray, Array
_STATE_DTYPES = np.dtype(np.float32), np.dtype(np.float64)


class UnpackedState(NamedTuple):
    """A state with its residue unpacked."""

    total: CompensatedSum
    weight: CompensatedSum
    provenance_tags: ProvenanceTags


class HostTotals(NamedTuple):
    """A batch's float64 totals on the host, for a state of `dtype`."""

    total: HostArray
    count: HostArray  # type: ignore[assignment]
    dtype: DType

    @np.errstate(over="ignore", invalid="ignore")
    def pack_totals(self) -> "PackedTotals":
        exact = np.array([self.total, self.count])
        return PackedTotals(np.array(CompensatedSum.from_exact(exact, self.dtype)))


class PackedTotals(NamedTuple):
    """`HostTotals` as compensated sums, in one array because each `jit` argument adds overhead."""

    array: Any  # Its axes are (rounded or rounding error, total or count, *result shape).

    def to_unpacked_state(self) -> UnpackedState:
        array = self.array
        return make_batch_state(
            CompensatedSum(array[0, 0], array[1, 0]), CompensatedSum(array[0, 1], array[1, 1])
        )


class NanCauses(NamedTuple):
    """Why a result is NaN, other than a NaN total. Each field broadcasts to the result's shape."""

    has_invalid_weights: Array  # The count is 0, infinite, or so small that terms may underflow.
    is_double_counted: Array
    has_overflowed: Array | bool  # A squared error overflowed.

    def any(self) -> Array:
        return self.has_invalid_weights | self.is_double_counted | self.has_overflowed


def make_empty_leaves(xp: ModuleType, shape: Shape, dtype: DType) -> Leaves:
    return xp.zeros(shape, dtype), xp.zeros(shape, dtype), xp.zeros((*shape, RESIDUE_WIDTH), dtype)


def unpack_state(state: Leaves) -> UnpackedState:
    check_leaves(state)
    total, count, residue = expand_residue(state)
    local, merged = residue[..., 2], residue[..., 3]
    # Data always sets a tag, so a count without one was restored into a state with an empty
    # `residue`.
    count = where((local == 0) & (merged == 0) & (count != 0), LOST_RESIDUE_COUNT, count)
    tags = provenance.read_tags(local, merged)
    return UnpackedState(
        CompensatedSum(total, residue[..., 0]), CompensatedSum(count, residue[..., 1]), tags
    )


def expand_residue(state: Leaves) -> Leaves:
    """Restores the last axis of a `residue` that was summed to a scalar.

    Flax's examples reduce their metrics with `jax.tree.map(jnp.sum, states)`. That loses the
    rounding errors, but `sum` and `count` stay correct.
    """
    total, count, residue = state
    if residue.shape != ():
        return state
    zero = get_array_namespace(residue).zeros_like(residue)
    return (
        total,
        count,
        mesh.stack_on_last_axis(zero, zero, *provenance.recover_summed_tags(residue, count)),
    )


def pack_state(unpacked: UnpackedState) -> Leaves:
    residue = mesh.stack_on_last_axis(
        unpacked.total.rounding_error, unpacked.weight.rounding_error, *unpacked.provenance_tags
    )
    return unpacked.total.rounded, unpacked.weight.rounded, residue


def check_leaves(state: Sequence[AnyArray]) -> None:
    if (error := find_leaf_error(state)) is not None:
        raise error


def find_leaf_error(state: Sequence[AnyArray]) -> Exception | None:
    """Returns the error for leaves that are references, or were cast or reshaped, or else None."""
    total, count, residue = state
    for leaf in state:
        # The second test is slow.
        if not isinstance(leaf, _ARRAY_TYPES) and isinstance(leaf, jax.Ref):
            return TypeError(
                "A state must hold arrays, but holds a jax.Ref. Read it with "
                "jax.tree.map(lambda ref: ref[...], state)."
            )
    if not (total.dtype == count.dtype == residue.dtype and total.dtype in _STATE_DTYPES):
        dtypes = sorted({leaf.dtype.name for leaf in state})
        return TypeError(
            f"A state must be all float32 or all float64, but has {dtypes}, so its totals "
            "are invalid. Exclude the state when you cast a model, and start again from "
            "jmae.init()."
        )
    are_scalars = total.shape == count.shape == residue.shape == ()
    if residue.shape != (*total.shape, RESIDUE_WIDTH) and not are_scalars:
        return ValueError(
            f"A state of shape {total.shape} can't have a residue of shape {residue.shape}. "
            "Index only the leading axes of its leaves, and sum with jmae.merge."
        )
    return None


def make_batch_state(total: CompensatedSum, weight: CompensatedSum) -> UnpackedState:
    return UnpackedState(total, weight, provenance.make_batch_tags(weight.rounded))


def check_addable(a: tuple[DType, Shape], b: tuple[DType, Shape]) -> None:
    """Raises ValueError unless `a` and `b`, each a state's `(dtype, shape)`, are equal."""
    if a != b:
        raise ValueError(
            f"Can't merge a {a[0]} state of shape {a[1]} with a {b[0]} state of "
            f"shape {b[1]}. Make both with the same arguments to init."
        )


def add_unpacked_states(
    a: UnpackedState,
    b: UnpackedState,
    *,
    join: Callable[[ProvenanceTags, ProvenanceTags], ProvenanceTags] = provenance.join_tags,
) -> UnpackedState:
    total_a, total_b = a.total.rounded, b.total.rounded
    check_addable((total_a.dtype, total_a.shape), (total_b.dtype, total_b.shape))
    total = compensated.add_compensated(a.total, b.total)
    weight = compensated.add_compensated(a.weight, b.weight)
    return UnpackedState(total, weight, join(a.provenance_tags, b.provenance_tags))


def add_to_state(state: Leaves, unpacked: UnpackedState) -> Leaves:
    """Adds `unpacked` to `state`, as one step of a chain that may be unrolled."""
    if isinstance(state[0], jax.core.Tracer):
        # Without a barrier, XLA's compile time is superlinear in the length of the chain. It is on
        # the input, so that the last step still fuses with its consumers.
        state = jax.lax.optimization_barrier(state)
    return pack_state(add_unpacked_states(unpack_state(state), unpacked))


def compute_result(unpacked: UnpackedState, statistic: str) -> Array:
    total, count = unpacked.total.rounded, unpacked.weight.rounded
    # Dividing by 1 instead of 0 keeps the gradient of an empty batch at zero.
    mean = total / where(count == 0, 1, count)
    is_nan = find_nan_causes(unpacked, statistic).any()
    value: Array = STATISTICS[statistic].finalize(mean)
    # Adding the NaN instead of selecting it keeps the gradient independent of the total.
    return value + where(is_nan, np.nan, get_array_namespace(total).zeros_like(total))


def find_nan_causes(unpacked: UnpackedState, statistic: str) -> NanCauses:
    total, count = unpacked.total.rounded, unpacked.weight.rounded
    has_overflowed = STATISTICS[statistic].is_squared and total == -np.inf
    return NanCauses(
        _has_invalid_weights(total, count),
        provenance.is_double_counted(unpacked.provenance_tags),
        has_overflowed,
    )


def get_exact_totals(unpacked: UnpackedState) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns the float64 total and count of a state whose arrays are on the host.

    The total is NaN after a double count, or a restore that lost `residue`.
    """
    total, count = unpacked.total.to_widest_float(), unpacked.weight.to_widest_float()
    is_double_counted = provenance.is_double_counted(unpacked.provenance_tags)
    is_unknown = is_double_counted | (count == LOST_RESIDUE_COUNT)
    return np.where(is_unknown, np.nan, total), np.asarray(count)


def _has_invalid_weights(total: Array, count: Array) -> Array:
    tiny = float(np.finfo(count.dtype).tiny)
    total, count = abs(total), abs(count)
    has_tiny_weights = count < tiny**0.5
    is_near_underflow = (total < tiny * 2**20) | (count < tiny * 2**20)
    is_out_of_range: Array = (count == np.inf) | (has_tiny_weights & is_near_underflow)
    return is_out_of_range
