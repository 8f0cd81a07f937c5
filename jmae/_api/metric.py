"""`Metric`, which binds axis names, labels and settings.

A Metric creates states that carry its statistic, layout and settings. `Metric.update` checks that
the states match the Metric, and then does what `jmae.update` does, with the Metric's `axis_name`.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

import jax
import numpy as np
from jax.typing import DTypeLike

from jmae._api.init import make_empty_states
from jmae._api.keywords import Keywords
from jmae._base.arguments import (
    Axes,
    Options,
    Shape,
    check_groups_given,
    make_options,
    normalize_axis_names,
)
from jmae._base.batch import Inputs
from jmae._base.errors import format_first_labels, reject_array_arguments
from jmae._base.statistics import DEFAULT_STATISTIC, StatisticName, StatisticNames, check_statistic
from jmae._inputs.layout_matching import convert_groups_to_keys
from jmae._inputs.metric_axes import make_layout
from jmae._inputs.trees import PyTree, map_states
from jmae._state.layout import UNNAMED_LAYOUT, Axis, Layout
from jmae._state.metadata import NO_SETTINGS, Settings, StateMetadata
from jmae._state.state import State, get_metadata, get_state_class
from jmae._steps.compiled import CallOptions
from jmae._steps.update_states import update_states
from jmae._view.plot import plot
from jmae._view.table import Table, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    # The default makes an unsubscripted `Metric` a valid annotation. Python 3.12, on which the
    # source must run, has no syntax for a type parameter's default.
    _EmptyState = TypeVar("_EmptyState", default=Any)
else:
    _EmptyState = TypeVar("_EmptyState")  # The return type of `Metric.init`.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class Metric(Generic[_EmptyState]):  # noqa: UP046
    """The axis names, labels and settings of a metric, bound once for a loop.

    A Metric is frozen and hashable, and holds no data. Its states carry everything but `axis_name`,
    so `jmae.update`, `merge`, `compute`, `table` and `plot` take them without the Metric.

    Args:
        outputs: 1 for one result over all elements, `n` for one result for each index of the
            data's last axis, a tuple with the sizes of several last axes, or a dict that maps each
            output axis's name to its labels or its size.
        groups: The number of groups, or a dict that maps each key's name to its labels or its
            size. With several keys, every combination of labels is a group. None means no groups.
        statistic: "mae", "rmse" or "bias". With a tuple of those, `init` returns a dict of states.
        dtype: The dtype of the totals: float32, or float64 if x64 is on. The default is float64
            with x64 on, and float32 otherwise. `init` validates it.
        output_axes: The axes of `preds` to retain, in the order of `outputs`. The default is the
            last axes, or for labelled data the axes with the names in `outputs`.
        skip_missing: Whether to exclude the elements whose target is NaN.
        period: The period of circular data, such as 360 for degrees. The error is then the
            shortest distance modulo `period`.
        axis_name: The name of a mapped axis of `shard_map`, `pmap` or `vmap`, or a tuple of
            names. `update` and `forward` sum each batch's totals over those axes.

    Attributes:
        shape: The shape of a result: the groups, then the outputs. Each argument is an attribute
            too, in normalized form.

    Raises:
        TypeError: If a size, a sequence of labels or an option has the wrong type.
        ValueError: If a size is below 1, an axis has duplicate or missing labels, a name is in both
            `groups` and `outputs`, `statistic` is unknown, or `period` is not positive and finite.

    Example:
        >>> metric = jmae.Metric(groups={"store": ["north", "south"]})
        >>> metric.update(metric.init(), [1, 5], [0, 0], groups=["south", "north"])
        State(mae=[5, 1], count=[1, 1])
    """

    outputs: Shape | tuple[Axis, ...]
    groups: int | tuple[Axis, ...] | None
    statistic: str | tuple[str, ...]
    dtype: DTypeLike | None
    output_axes: Axes | None
    skip_missing: bool
    period: float | None
    axis_name: Hashable
    shape: Shape = dataclasses.field(init=False)
    _layout: Layout = dataclasses.field(init=False, repr=False, compare=False)

    @overload
    def __init__(
        self: "Metric[State]",
        outputs: int | Shape | Mapping[Any, Any] = ...,
        *,
        groups: int | Mapping[Any, Any] | None = ...,
        statistic: StatisticName = ...,
        dtype: DTypeLike | None = ...,
        output_axes: int | Axes | None = ...,
        skip_missing: bool = ...,
        period: float | None = ...,
        axis_name: Hashable = ...,
    ) -> None: ...

    @overload
    def __init__(
        self: "Metric[dict[str, State]]",
        outputs: int | Shape | Mapping[Any, Any] = ...,
        *,
        groups: int | Mapping[Any, Any] | None = ...,
        statistic: StatisticNames,
        dtype: DTypeLike | None = ...,
        output_axes: int | Axes | None = ...,
        skip_missing: bool = ...,
        period: float | None = ...,
        axis_name: Hashable = ...,
    ) -> None: ...

    @reject_array_arguments
    def __init__(
        self,
        outputs: int | Shape | Mapping[Any, Any] = 1,
        *,
        groups: int | Mapping[Any, Any] | None = None,
        statistic: StatisticName | StatisticNames = DEFAULT_STATISTIC,
        dtype: DTypeLike | None = None,
        output_axes: int | Axes | None = None,
        skip_missing: bool = False,
        period: float | None = None,
        axis_name: Hashable = None,
    ) -> None:
        layout = make_layout(groups, outputs)
        options = make_options(output_axes, skip_missing, period)
        output_sizes = layout.shape[len(layout.groups) :]
        vars(self).update(  # A frozen dataclass raises on attribute assignment.
            outputs=layout.outputs if layout.has_named_outputs else output_sizes,
            groups=layout.groups if layout.has_named_groups else groups or None,
            statistic=check_statistic(statistic),
            dtype=None if dtype is None else np.dtype(dtype),
            output_axes=options.output_axes,
            skip_missing=bool(options.skip_missing),
            period=options.period,
            axis_name=normalize_axis_names(axis_name),
            shape=layout.shape,
            _layout=layout,
        )

    def init(self, like: PyTree = None) -> _EmptyState:
        """Creates an empty state that carries this Metric's statistic, labels and settings.

        Args:
            like: A JAX array or a `jax.ShapeDtypeStruct`, or a pytree of those. The state is
                replicated on the same devices and, inside `shard_map`, varies over the same mesh
                axes.

        Returns:
            A `State` of zeros, whose `sum` and `count` have the shape `self.shape`. A tuple of
            statistics gives a dict that maps each statistic to its state.

        Raises:
            ValueError: If `self.dtype` is neither float32 nor, with x64 on, float64.

        Example:
            >>> jmae.Metric({"variable": ["temp", "rain"]}).init()
            State(mae=[nan, nan], count=[0, 0])
        """
        state_classes = self._state_classes
        states = make_empty_states(list(state_classes.values()), self.shape, self.dtype, like)
        states_by_statistic = dict(zip(state_classes, states, strict=True))
        is_single = isinstance(self.statistic, str)
        return cast(_EmptyState, states[0] if is_single else states_by_statistic)

    def update[States](
        self,
        state: States,
        preds: object,
        target: object,
        mask: object = None,
        weights: object = None,
        groups: object = None,
    ) -> States:
        """Adds a batch to a state, with this Metric's settings, and returns the new state.

        `mask`, `weights` and `groups` have either the leading axes of `preds`, so that the shape
        `(B,)` means one value per sample, or all of its axes, with size 1 where they broadcast.
        Labelled data is aligned by its labels.

        Args:
            state: A state from `init`, or a pytree of them. A state with no names is accepted if
                it has this Metric's shape and statistic.
            preds: Predictions of any numeric or boolean dtype, as an array, a list or a labelled
                container. For a pytree of states, each array argument may be a matching pytree.
            target: True values, with exactly the shape of `preds`. The dtype may differ.
            mask: Booleans, integers, or floats that are all 0 or 1. An element counts where the
                mask is nonzero.
            weights: Non-negative weights. An element of weight 0 does not count.
            groups: Required if the Metric has groups. For unnamed groups, integer ids, or -1 for
                no group. For named groups, a dict or a frame that maps their names to labels, or
                the labels alone if there is one name. Inside `jit`, pass integer positions in
                place of text or date labels.

        Returns:
            The updated state, with the structure, shape and dtype of `state`, which is not
            modified.

        Raises:
            TypeError: If `state` contains anything but states, or an array is not numeric.
            ValueError: If `state` has another statistic, shape, labels or settings, if `groups` is
                missing or unexpected, or if the arrays' shapes or labels don't match. Also if host
                data has an invalid mask value, weight or group. In a JAX array, such a value makes
                the result NaN instead.

        Example:
            >>> metric = jmae.Metric(period=360)
            >>> metric.update(metric.init(), [350, 100], [10, 90])
            State(mae=15, count=2)
        """
        inputs = Inputs(preds, target, mask, weights, groups)
        new_state: States
        new_state, _ = self._update_states(state, inputs, self._call_options)
        return new_state

    def forward[States](
        self,
        state: States,
        preds: object,
        target: object,
        mask: object = None,
        weights: object = None,
        groups: object = None,
    ) -> tuple[States, PyTree]:
        """Adds a batch to a state, and also returns the differentiable result of that batch alone.

        `mask`, `weights` and `groups` have either the leading axes of `preds`, so that the shape
        `(B,)` means one value per sample, or all of its axes, with size 1 where they broadcast.
        Labelled data is aligned by its labels.

        Args:
            state: A state from `init`, or a pytree of them. A state with no names is accepted if
                it has this Metric's shape and statistic.
            preds: Predictions of any numeric or boolean dtype, as an array, a list or a labelled
                container. For a pytree of states, each array argument may be a matching pytree.
            target: True values, with exactly the shape of `preds`. The dtype may differ.
            mask: Booleans, integers, or floats that are all 0 or 1. An element counts where the
                mask is nonzero.
            weights: Non-negative weights. An element of weight 0 does not count.
            groups: Required if the Metric has groups. For unnamed groups, integer ids, or -1 for
                no group. For named groups, a dict or a frame that maps their names to labels, or
                the labels alone if there is one name. Inside `jit`, pass integer positions in
                place of text or date labels.

        Returns:
            A tuple `(new_state, result)`. `new_state` has the structure, shape and dtype of
            `state`. `result` has the shape `self.shape` and the state's dtype, and is NaN where no
            element counts. For a pytree of states, it is a pytree of such arrays.

        Raises:
            TypeError: If `state` contains anything but states, or an array is not numeric.
            ValueError: If `state` has another statistic, shape, labels or settings, if `groups` is
                missing or unexpected, or if the arrays' shapes or labels don't match. Also if host
                data has an invalid mask value, weight or group. In a JAX array, such a value makes
                the result NaN instead.

        Example:
            >>> metric = jmae.Metric(statistic="bias")
            >>> state, bias = metric.forward(metric.init(), [1.0, -3.0], [0.0, 0.0])
            >>> float(bias)
            -1.0
        """
        inputs = Inputs(preds, target, mask, weights, groups)
        return self._update_states(state, inputs, self._call_options._replace(returns_values=True))

    def table(self, state: PyTree, *, confidence: float = 0.95, baseline: PyTree = None) -> Table:
        """Tabulates results with their labels, to print, log or convert to a DataFrame.

        Args:
            state: A state, a bootstrap or a pytree of them. A state with no names gets this
                Metric's names and labels, if its shape fits them.
            confidence: The confidence level of a bootstrap's intervals, between 0 and 1.
            baseline: A state, a bootstrap or a matching pytree, whose results are subtracted. The
                intervals of bootstraps are then paired.

        Returns:
            A `Table` of each state's results and counts, and of each bootstrap's intervals.

        Raises:
            TypeError: If `state` contains anything but states and bootstraps.
            ValueError: If `confidence` is out of range, or `baseline` doesn't match `state`.

        Example:
            >>> metric = jmae.Metric({"variable": ["temp", "rain"]})
            >>> metric.table(jmae.update(jmae.init(2), [[1, 4]], [[0, 0]])).to_dict()
            {'mae/temp': 1.0, 'mae/rain': 4.0}
        """
        named_state = map_states(self._attach_layout, state)
        return table(named_state, confidence=confidence, baseline=baseline)

    def plot(
        self,
        state_or_list: PyTree,
        ax: Any = None,
        *,
        confidence: float = 0.95,
        baseline: PyTree = None,
    ) -> tuple["Figure", Any]:
        """Draws results with their labels, as bars, lines or a heat map.

        Args:
            state_or_list: A state, a bootstrap or a dict of them, or a list of those to draw as
                curves over time. A state with no names gets this Metric's names and labels, if its
                shape fits them.
            ax: The matplotlib `Axes` to draw on, or one for each panel. None creates a figure.
            confidence: The confidence level of a bootstrap's intervals, between 0 and 1.
            baseline: A state, a bootstrap or a matching pytree, whose results are subtracted. The
                intervals of bootstraps are then paired.

        Returns:
            A tuple `(figure, ax)`. `ax` is an array of `Axes` if each statistic has its own panel.

        Raises:
            ModuleNotFoundError: If matplotlib, from the `plot` extra, is not installed.
            TypeError: If `state_or_list` contains anything but states and bootstraps.
            ValueError: If `confidence` is out of range, or `baseline` doesn't match the states.

        Example:
            >>> metric = jmae.Metric({"variable": ["temp", "rain"]})
            >>> figure, ax = metric.plot(metric.update(metric.init(), [[1, 4]], [[0, 0]]))
            >>> [label.get_text() for label in ax.get_xticklabels()]
            ['temp', 'rain']
        """
        named_states = map_states(self._attach_layout, state_or_list, tree_name="state_or_list")
        return plot(named_states, ax, confidence=confidence, baseline=baseline)

    def __getstate__(self) -> dict[str, Any]:
        """Returns the constructor arguments that recreate this Metric."""
        arguments = {name: getattr(self, name) for name in _PARAMETER_NAMES}
        for name in ("outputs", "groups"):
            if _has_named_axes(arguments[name]):
                arguments[name] = dict(arguments[name])
        return arguments

    def __setstate__(self, saved: dict[str, Any]) -> None:
        arguments = {name: saved[name] for name in _PARAMETER_NAMES if name in saved}
        for name in ("outputs", "groups"):
            # `make_layout` does not validate the labels in a tuple of `Axis` a second time.
            if isinstance(arguments.get(name), dict):
                arguments[name] = tuple(map(Axis._make, arguments[name].items()))
        Metric.__init__(cast(Any, self), **arguments)

    def _with_keywords(self, *keywords: Any) -> object:
        """Creates a `Keywords`. Pickles of the NNX and CLU metrics call this method by name."""
        return Keywords(self, *keywords)

    @functools.cached_property
    def _state_classes(self) -> dict[str, type[State]]:
        statistics = [self.statistic] if isinstance(self.statistic, str) else self.statistic
        return {
            statistic: get_state_class(StateMetadata(statistic, self._layout, self._settings))
            for statistic in statistics
        }

    @property
    def _settings(self) -> Settings:
        return Settings(self.output_axes, self.skip_missing or None, self.period)

    @functools.cached_property
    def _call_options(self) -> CallOptions:
        return CallOptions(
            (Options(*self._settings),), normalize_axis_names(self.axis_name), returns_values=False
        )

    def _attach_layout(self, state: State) -> State:
        """Gives `state` this Metric's layout, if it has no names and its shape fits."""
        metadata = get_metadata(state)
        if metadata.layout is UNNAMED_LAYOUT and self._layout.fits_shape(state.sum.shape):
            return get_state_class(metadata._replace(layout=self._layout))(*state)
        return state

    def _update_states(
        self, states: PyTree, inputs: Inputs, call_options: CallOptions
    ) -> tuple[PyTree, PyTree]:
        check_groups_given(self.groups is not None, inputs.groups)
        if self._layout.has_named_groups:
            inputs = inputs._replace(groups=convert_groups_to_keys(inputs.groups, self._layout))
        if type(states) in self._state_classes.values() and states.sum.shape == self.shape:
            return update_states(states, inputs, call_options)
        converted_states = map_states(self._convert_state, states)
        new_states, results = update_states(converted_states, inputs, call_options)
        # Each state keeps its original class, because the carry of a `scan` can't change type.
        return map_states(lambda old, new: type(old)(*new), states, new_states), results

    def _convert_state(self, state: State) -> State:
        """Checks that `state` matches this Metric, and gives it this Metric's layout."""
        statistic, layout, settings = get_metadata(state)
        if statistic not in self._state_classes:
            raise ValueError(
                f"state measures {statistic!r}, but this Metric has statistic={self.statistic!r}. "
                "Start from metric.init()."
            )
        if layout not in (UNNAMED_LAYOUT, self._layout) and not layout.is_same_as(self._layout):
            raise ValueError(
                f"state has the labels {_format_layout(layout)}, but this Metric has "
                f"{_format_layout(self._layout)}. Start from metric.init(), and add the two states "
                "with jmae.merge, which aligns them by label."
            )
        if state.sum.shape != self.shape:
            raise ValueError(
                f"state has shape {state.sum.shape}, but this Metric's results have shape "
                f"{self.shape}. Start from metric.init()."
            )
        if settings in (NO_SETTINGS, self._settings):
            return self._state_classes[statistic](*state)
        return get_state_class(StateMetadata(statistic, self._layout, settings))(*state)


Metric.__module__ = "jmae"  # Pickles then name the public module.
_PARAMETER_NAMES = [field.name for field in dataclasses.fields(Metric) if field.init]


def get_single_state_class(metric: Metric) -> type[State]:
    """Returns the class of `metric`'s state, for adapters and bootstraps, which hold only one.

    Raises:
        ValueError: If `metric.statistic` is a tuple.
    """
    if not isinstance(metric.statistic, str):
        raise ValueError(
            f"statistic must be one statistic's name, but is {metric.statistic}. Create an NNX, "
            "CLU or Keras metric, or a bootstrap, for each statistic, and keep them in a dict."
        )
    return metric._state_classes[metric.statistic]


def _has_named_axes(axes: object) -> bool:
    return isinstance(axes, tuple) and any(isinstance(axis, Axis) for axis in axes)


def _format_layout(layout: Layout) -> str:
    descriptions = [f"{name!r}: {format_first_labels(labels)}" for name, labels in layout.axes]
    return ", ".join(descriptions) or "none"
