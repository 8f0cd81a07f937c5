"""`State`, and its subclasses for each statistic, layout and settings.

The three arrays of a `State` are the saved format, and `_totals/` implements their arithmetic. The
state's class holds its `StateMetadata`.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jmae._base.arrays import DType
from jmae._base.errors import describe_value
from jmae._base.statistics import STATISTICS
from jmae._base.x64 import enable_x64_for
from jmae._state import display
from jmae._state.layout import UNNAMED_LAYOUT, AxisTuples, Layout
from jmae._state.metadata import DEFAULT_METADATA, Settings, StateMetadata
from jmae._state.subclasses import (
    disable_tuple_operators,
    get_static_data,
    make_subclass,
    rename_last_field,
)
from jmae._state.summary import is_deleted, is_readable, summarize_state
from jmae._state.union import UnionFunction, compute_layout_union, plan_sum
from jmae._totals import transfers
from jmae._totals.addition import add_all_states, add_two_states
from jmae._totals.by_label import ResultIndices, add_by_label
from jmae._totals.execution_mode import ExecutionMode, choose_execution_mode, is_worth_fetching
from jmae._totals.unpacked_state import (
    HostTotals,
    Leaves,
    PackedTotals,
    get_exact_totals,
    pack_state,
    unpack_state,
)

type _LayoutTuples = tuple[AxisTuples, AxisTuples]  # The group axes and the output axes.
_CLASS_COUNTER = itertools.count(1)


@disable_tuple_operators
class State(NamedTuple):
    """The running totals of a mean absolute error, an RMSE or a bias.

    Create one with `jmae.init`, `Metric.init` or `jmae.score`, add batches with `jmae.update`, and
    read the result with `jmae.compute`. A state is an immutable pytree of three additive arrays of
    one dtype, float32 or float64. `a + b` and `sum(states)` merge states. `*` and the ordering
    comparisons raise `TypeError`.

    `State` itself is an MAE with no axis names or settings. Any other state is an instance of a
    subclass, which holds its statistic, labels and settings as static data.

    Attributes:
        sum: The weighted sum of absolute, squared or signed errors. It has the result's shape:
            the group axes, then the output axes.
        count: The sum of weights, with the shape of `sum`.
        residue: An array of shape `(*sum.shape, 4)`. The last axis holds the rounding errors of
            `sum` and of `count`, then two provenance tags that detect double counting.

    Example:
        >>> state = jmae.update(jmae.init(), [1.0, 3.0], [0.0, 0.0])
        >>> state
        State(mae=2, count=2)
        >>> state + jmae.update(jmae.init(), [5.0], [0.0])
        State(mae=3, count=3)
    """

    sum: Array
    count: Array  # type: ignore[assignment]
    residue: Array

    def totals(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Fetches `sum` and `count` to the host, and adds their rounding errors from `residue`.

        The totals are therefore more precise than the fields of a float32 state. The call waits
        for the device, and can't be traced by `jax.jit`.

        Returns:
            `(total, count)`, as NumPy float64 arrays with the shape of `sum`. `total` is the
            weighted sum of absolute, squared or signed errors, and `count` is the sum of weights.
            `total` is NaN after a double count, or a restore that lost `residue`.

        Example:
            >>> state = jmae.update(jmae.init(2), [[1.0, 2.0], [3.0, 4.0]], np.zeros((2, 2)))
            >>> state.totals()
            (array([4., 6.]), array([2., 2.]))
        """
        return get_exact_totals(unpack_state(jax.device_get(get_leaves(self))))

    @classmethod
    def from_totals(cls, total: ArrayLike, count: ArrayLike) -> Self:
        """Creates a state from host totals. This is the inverse of `totals`.

        `State.from_totals` gives an MAE with no axis names or settings. Call it on an existing
        state to get that state's statistic, labels and settings. Its arrays are not used.

        Args:
            total: The weighted sum of absolute, squared or signed errors, as a real number or
                an array with the result's shape. It is converted to float64.
            count: The sum of weights. It is broadcast against `total`.

        Returns:
            A state of JAX arrays, whose `sum` has the broadcast shape. Its dtype is float32, or
            float64 if `jax_enable_x64` is on. `residue` holds the rounding errors of that cast.

        Raises:
            ValueError: If `total` and `count` can't be broadcast together.

        Example:
            >>> jmae.State.from_totals([3.0, 8.0], 2)
            State(mae=[1.5, 4], count=[2, 2])
            >>> jmae.init(statistic="rmse").from_totals(18.0, 2)
            State(rmse=3, count=2)
        """
        totals = np.array(np.broadcast_arrays(total, count), float)
        packed_totals = HostTotals(totals[0], totals[1], get_default_dtype()).pack_totals()
        may_fetch = is_worth_fetching(totals.shape[1:], has_names(cls))
        if choose_execution_mode([], may_fetch) is ExecutionMode.FETCHED:
            leaves = pack_state(packed_totals.to_unpacked_state())
            return cls._make(transfers.put_on_device(leaves, transfers.get_result_sharding(())))
        return cls._make(_convert_totals_to_leaves(jax.device_put(packed_totals)))

    def __add__(self, other: "State") -> "State":  # type: ignore[override]
        """Merges two states, and matches their result elements by label."""
        # This fast path keeps a running sum to microseconds. A NumPy state and a JAX state need
        # `add_states`, so that `jit` doesn't narrow only one of two float64 states.
        if type(other) is type(self) and type(other.sum) is type(self.sum):
            return type(self)(*add_two_states(get_leaves(self), get_leaves(other)))
        if not isinstance(other, State):
            raise TypeError(
                f"Both operands of + must be a State, but one is {describe_value(other)}. To add "
                "data to a state, use jmae.update."
            )
        return add_states([self, other])

    def __radd__(self, other: "State | int") -> "State":
        """Supports the builtin `sum`, which starts from the integer 0."""
        if isinstance(other, int) and other == 0:
            return self
        return self + other  # type: ignore[operator]

    def __reduce__(self) -> tuple[Any, ...]:
        if type(self) is State:
            return State, tuple(self)
        statistic, axes, settings = _convert_metadata_to_tuples(get_metadata(self))
        return State._restore, (statistic, axes, *self, settings)

    @classmethod
    def _restore(cls, statistic: str, axes: _LayoutTuples, *leaves_and_settings: Any) -> "State":
        """Rebuilds a state. Pickles call this, so its name and arguments must not change.

        Pickles of format 3 pass the three leaves and no settings.
        """
        return State._type(statistic, axes, *leaves_and_settings[3:])(*leaves_and_settings[:3])

    @classmethod
    def _type(
        cls,
        statistic: str,
        axes: _LayoutTuples,
        settings: tuple[Any, ...] = (),
        _unused: bool = False,
    ) -> type["State"]:
        """Returns a state class. Pickles call this, so its name and arguments must not change.

        Only pickles of format 4 pass `_unused`.
        """
        return get_state_class(StateMetadata(statistic, Layout(*axes), Settings(*settings)))

    @classmethod
    def _reduce_class(cls) -> tuple[Any, ...]:
        return State._type, _convert_metadata_to_tuples(get_metadata(cls))

    def __repr__(self) -> str:
        if is_readable(self):
            return display.format_state_text(summarize_state(self, get_metadata(self).statistic))
        leaves = ("<deleted>" if is_deleted(leaf) else repr(leaf) for leaf in self)
        return "State(sum={}, count={}, residue={})".format(*leaves)

    def _repr_html_(self) -> str | None:
        if not is_readable(self):
            return None
        axes = get_valid_layout(self).get_axes(self.sum.shape)
        return display.format_state_html(summarize_state(self, get_metadata(self).statistic), axes)


# Pickles and exported functions name the public module.
State.__module__ = "jmae"
jax.export.register_namedtuple_serialization(State, serialized_name="jmae.State")


def get_state_class(metadata: StateMetadata) -> type[State]:
    """Returns the unique class for `metadata`, and creates it on first use."""
    if not (metadata.layout.has_named_groups or metadata.layout.has_named_outputs):
        metadata = metadata._replace(layout=UNNAMED_LAYOUT)
    if metadata == DEFAULT_METADATA:
        return State

    def make_name_and_members() -> tuple[str, dict[str, Any]]:
        # JAX's errors show only the names of two mismatched classes, so those must differ.
        suffix = "" if metadata.layout is UNNAMED_LAYOUT else f"#{next(_CLASS_COUNTER)}"
        return metadata.type_name + suffix, rename_last_field(lambda: metadata.residue_key)

    state_class = make_subclass(State, metadata, make_name_and_members)
    # JAX never frees a registered class, so only the few with no axis names are registered.
    if metadata.layout is UNNAMED_LAYOUT and state_class not in _EXPORTABLE_CLASSES:
        _EXPORTABLE_CLASSES.add(state_class)
        jax.export.register_namedtuple_serialization(
            state_class, serialized_name=f"jmae.{state_class.__name__}"
        )
    return state_class


def _convert_metadata_to_tuples(metadata: StateMetadata) -> tuple[Any, ...]:
    """Returns `metadata` without any jmae class, so that a pickle names no private module."""
    return metadata.statistic, metadata.layout.to_tuples(), tuple(metadata.settings)


# Registered at import, because an exported function can be loaded before any state is created.
_EXPORTABLE_CLASSES: set[type[State]] = set()
for _statistic in STATISTICS:
    get_state_class(StateMetadata(_statistic))


def has_names(state: State | type[State]) -> bool:
    return get_metadata(state).layout is not UNNAMED_LAYOUT


def get_metadata(state: State | type[State]) -> StateMetadata:
    metadata: StateMetadata = get_static_data(state, DEFAULT_METADATA)
    return metadata


def get_valid_layout(state: State) -> Layout:
    return get_metadata(state).layout.get_if_valid(state.sum.shape)


def get_leaves(state: State) -> Leaves:
    """Returns a plain tuple, so that jmae's jitted calls don't recompile for each set of labels."""
    return state[:]


def restore_state_classes(states: Sequence[State], new_leaves: Sequence[Leaves]) -> list[State]:
    """Wraps each entry of `new_leaves` in the class of the corresponding entry of `states`."""
    return [type(state)._make(leaves) for state, leaves in zip(states, new_leaves, strict=True)]


def add_states(
    states: Sequence[State], compute_union: UnionFunction = compute_layout_union
) -> State:
    """Sums `states`, and matches their result elements by label."""
    leaves_per_state = list(map(get_leaves, states))
    with enable_x64_for(state.sum for state in states):
        if len(set(map(type, states))) == 1:
            return type(states[0])(*add_all_states(leaves_per_state))
        return _add_at_indices(leaves_per_state, *_plan_state_sum(states, compute_union))


def align_state_labels(states: Sequence[State]) -> list[State]:
    """Reindexes `states` to one class with the union of their labels. New elements are empty."""
    metadata, indices_per_state = _plan_state_sum(states, compute_layout_union)
    pairs = zip(map(get_leaves, states), indices_per_state, strict=True)
    return [_add_at_indices([leaves], metadata, [indices]) for leaves, indices in pairs]


def _plan_state_sum(
    states: Sequence[State], compute_union: UnionFunction
) -> tuple[StateMetadata, list[ResultIndices]]:
    shapes = [state.sum.shape for state in states]
    return plan_sum(list(map(get_metadata, states)), shapes, compute_union)


def _add_at_indices(
    leaves_per_state: list[Leaves], metadata: StateMetadata, indices_per_state: list[ResultIndices]
) -> State:
    state_class = get_state_class(metadata)
    if all(indices is None for indices in indices_per_state):
        return state_class(*add_all_states(leaves_per_state))
    return state_class(*add_by_label(leaves_per_state, indices_per_state, metadata.layout.shape))


def get_default_dtype() -> DType:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


@jax.jit
def _convert_totals_to_leaves(packed_totals: PackedTotals) -> Leaves:
    return pack_state(packed_totals.to_unpacked_state())
