"""`init` and `reset`, which create empty states."""

from collections.abc import Sequence
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from jmae._base import mesh
from jmae._base.arguments import Shape, get_result_shape
from jmae._base.arrays import DType
from jmae._base.errors import reject_array_arguments
from jmae._base.statistics import DEFAULT_STATISTIC, StatisticName, StatisticNames, check_statistic
from jmae._base.x64 import enable_x64_for
from jmae._inputs.trees import PyTree, map_states
from jmae._state.layout import UNNAMED_LAYOUT
from jmae._state.metadata import StateMetadata
from jmae._state.state import State, get_default_dtype, get_state_class, has_names
from jmae._totals import transfers, unpacked_state
from jmae._totals.execution_mode import (
    ExecutionMode,
    choose_execution_mode,
    is_worth_fetching,
    make_read_only,
)


@overload
def init(
    num_outputs: int | Shape = ...,
    *,
    num_groups: int | None = ...,
    statistic: StatisticName = ...,
    dtype: DTypeLike | None = ...,
    like: PyTree = ...,
) -> State: ...


@overload
def init(
    num_outputs: int | Shape = ...,
    *,
    num_groups: int | None = ...,
    statistic: StatisticNames,
    dtype: DTypeLike | None = ...,
    like: PyTree = ...,
) -> dict[str, State]: ...


@reject_array_arguments
def init(
    num_outputs: int | Shape = 1,
    *,
    num_groups: int | None = None,
    statistic: StatisticName | StatisticNames = DEFAULT_STATISTIC,
    dtype: DTypeLike | None = None,
    like: PyTree = None,
) -> State | dict[str, State]:
    """Creates an empty state, to which `update` adds batches.

    Args:
        num_outputs: 1 for one result over all elements, `n` for one result for each index of the
            data's last axis, or a tuple with the sizes of several last axes. `(1,)` retains one
            axis of size 1.
        num_groups: The size of a leading axis of groups, which `update(groups=)` indexes. None
            means no such axis.
        statistic: "mae", "rmse" or "bias", or a tuple of those.
        dtype: The dtype of the totals: float32, or float64 if x64 is on. The default is float64
            with x64 on, and float32 otherwise. The data may have any dtype.
        like: A JAX array or a `jax.ShapeDtypeStruct`, or a pytree of those. The state is
            replicated on the same devices and, inside `shard_map`, varies over the same mesh axes.

    Returns:
        A `State` of zeros. Its `sum` and `count` have the shape of the result: `num_groups`, if
        given, and then the output sizes. A tuple of statistics gives a dict that maps each
        statistic to its state.

    Raises:
        TypeError: If a size is not an int that is known before tracing.
        ValueError: If a size is below 1, the result would have more than 2**26 elements,
            `statistic` is unknown, or `dtype` is not supported.

    Example:
        >>> jmae.init()
        State(mae=nan, count=0)
        >>> jmae.init(3, num_groups=2).sum.shape
        (2, 3)
    """
    shape = get_result_shape(num_outputs, num_groups)
    checked_statistic = check_statistic(statistic)
    statistics = [checked_statistic] if isinstance(checked_statistic, str) else checked_statistic
    state_classes = [get_state_class(StateMetadata(name, UNNAMED_LAYOUT)) for name in statistics]
    states = make_empty_states(state_classes, shape, dtype, like)
    if isinstance(checked_statistic, str):
        return states[0]
    return dict(zip(statistics, states, strict=True))


def make_empty_states(
    state_classes: Sequence[type[State]], shape: Shape, dtype: DTypeLike | None, like: PyTree
) -> list[State]:
    """Creates an empty state of each of `state_classes`, which differ only in their statistic."""
    dtype = _resolve_totals_dtype(dtype)
    like_leaves = jax.tree.leaves(like)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in like_leaves)
    sharding = (
        None if is_traced else next(filter(None, map(_get_replicated_sharding, like_leaves)), None)
    )
    is_local = sharding is None or sharding.is_fully_addressable
    may_fetch = is_local and is_worth_fetching(shape, has_names(state_classes[0]))
    if choose_execution_mode([], may_fetch) is ExecutionMode.FETCHED:
        host_zeros = [unpacked_state.make_empty_leaves(np, shape, dtype) for _ in state_classes]
        zeros = transfers.put_on_device(host_zeros, sharding or transfers.get_result_sharding(()))
    else:
        zeros = [_make_empty_leaves_jitted(jnp, shape, dtype) for _ in state_classes]
        if is_traced:
            like_arrays = [leaf for leaf in like_leaves if isinstance(leaf, Array)]
            zeros = mesh.match_varying_axes(zeros, like_arrays)
        elif sharding is not None:
            zeros = jax.device_put(zeros, sharding)
    return [
        state_class._make(leaves) for state_class, leaves in zip(state_classes, zeros, strict=True)
    ]


def _resolve_totals_dtype(raw_dtype: DTypeLike | None) -> DType:
    dtype = get_default_dtype() if raw_dtype is None else np.dtype(raw_dtype)
    if dtype not in (np.float32, get_default_dtype()):
        raise ValueError(
            f"dtype must be float32, or float64 with jax_enable_x64 on, but is {dtype}. Omit it "
            "for the default. It is the dtype of the totals: the data can have any dtype."
        )
    return dtype


def _get_replicated_sharding(data: object) -> Sharding | None:
    """Returns the sharding that replicates on the devices of `data`, or None if uncommitted."""
    is_committed = isinstance(data, Array) and data.committed
    if not (is_committed or isinstance(data, jax.ShapeDtypeStruct)):
        return None
    sharding: Sharding | None = data.sharding  # type: ignore[attr-defined]
    if not isinstance(sharding, NamedSharding):
        return sharding
    if not isinstance(sharding.mesh, Mesh):
        return None  # An abstract mesh has no devices, so the mesh of `jax.set_mesh` applies.
    return NamedSharding(sharding.mesh, PartitionSpec())


_make_empty_leaves_jitted = jax.jit(
    unpacked_state.make_empty_leaves, static_argnums=(0, 1, 2), inline=True
)


def reset[States](state: States) -> States:
    """Returns an empty version of a state, as for the start of an epoch.

    Args:
        state: A `State`, a bootstrap, or a pytree of them. It is not modified.

    Returns:
        A pytree with the structure of `state`, in which every array is zero. Each state keeps its
        statistic, labels, settings, shape, dtype and sharding. A NumPy state stays NumPy.

    Raises:
        TypeError: If `state` contains anything but states.

    Example:
        >>> jmae.reset(jmae.update(jmae.init(), [1.0], [0.0]))
        State(mae=nan, count=0)
    """
    empty_state: States = map_states(_reset_state, state)
    return empty_state


def _reset_state(state: State) -> State:
    if choose_execution_mode([state]) is ExecutionMode.NUMPY:
        zeros = [np.zeros_like(leaf) for leaf in transfers.fetch_leaves(state)]
        return type(state)._make(make_read_only(zeros))
    # This is not jitted: the zeros would not depend on `state`, and so would lose its sharding.
    with jax.transfer_guard("allow"), enable_x64_for(state):
        return type(state)._make(map(jnp.zeros_like, state))
