"""The state of a bootstrap, which is a pair of `State`s.

The two states hold the statistic, layout and settings. A bootstrap that was created from a `Metric`
also has the fields of `FromMetric`, which are static data of its class.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from jmae._base.arguments import Axes, check_positive_size
from jmae._base.errors import describe_value
from jmae._state.metadata import Settings
from jmae._state.state import State, get_metadata, get_state_class, get_valid_layout
from jmae._state.subclasses import disable_tuple_operators, get_static_data, make_subclass


class FromMetric(NamedTuple):
    """The options of a `Metric` that `StateMetadata` lacks. Pickles depend on the field order."""

    axis_name: Hashable
    has_groups: bool


@disable_tuple_operators
class Bootstrap(NamedTuple):
    """The state of a Poisson bootstrap: an estimate and its replicates.

    Create one with `jmae.bootstrap.init` or `jmae.bootstrap.resample`, and pass it to
    `jmae.bootstrap.interval` for a confidence interval. It is an immutable pytree of two states,
    so `jmae.merge`, `jmae.compute` and `jmae.reset` accept it, and `a + b` merges two bootstraps.

    Attributes:
        estimate: The state of the data without resampling. Its `sum` has the result's shape.
        replicates: The states of the resampled data, stacked on a new first axis. Its `sum` has
            the shape `(num_replicates, *estimate.sum.shape)` and the dtype of `estimate.sum`.

    Example:
        >>> state = jmae.bootstrap.init(100, num_outputs=3)
        >>> state.estimate.sum.shape, state.replicates.sum.shape
        ((3,), (100, 3))
    """

    estimate: State
    replicates: State

    def __add__(self, other: "Bootstrap") -> "Bootstrap":  # type: ignore[override]
        """Merges two bootstraps, by adding their estimates and their replicates."""
        if not isinstance(other, Bootstrap):
            raise TypeError(
                f"Both operands of + must be bootstraps, but one is {describe_value(other)}. To "
                "add data to a bootstrap, use jmae.bootstrap.update."
            )
        return type(self)(self.estimate + other.estimate, self.replicates + other.replicates)

    def __reduce__(self) -> tuple[Any, ...]:
        from_metric = get_static_data(self, None)
        if from_metric is None:
            return Bootstrap, tuple(self)
        return Bootstrap._restore, (tuple(from_metric), *self)

    @classmethod
    def _restore(cls, static_fields: tuple[Any, ...], *states: State) -> "Bootstrap":
        """Rebuilds a bootstrap. Pickles call this, so its name and arguments must not change.

        `static_fields` ends with the fields of `FromMetric`. In format 3, those of `Settings`
        precede them.
        """
        if len(static_fields) > len(FromMetric._fields):
            output_axes, skip_missing, period, *_ = static_fields
            settings = Settings(output_axes, skip_missing or None, period)
            state_class = get_state_class(get_metadata(states[0])._replace(settings=settings))
            states = tuple(map(state_class._make, states))
        return Bootstrap._type(*static_fields[-2:])(*states)

    @classmethod
    def _type(cls, axis_name: Hashable, has_groups: bool) -> type["Bootstrap"]:
        """Returns the subclass for a `Metric` with this `axis_name`, with or without groups.

        Pickles call this, so its name and arguments must not change.
        """
        name = f"Bootstrap[axis_name={axis_name}, has_groups={has_groups}]"
        return make_subclass(Bootstrap, FromMetric(axis_name, has_groups), lambda: (name, {}))

    @classmethod
    def _reduce_class(cls) -> tuple[Any, ...]:
        return Bootstrap._type, tuple(get_static_data(cls, ()))


# Pickles name the public module.
Bootstrap.__module__ = "jmae.bootstrap"


def check_num_replicates(num_replicates: object) -> None:
    if check_positive_size("num_replicates", num_replicates) < 2:
        raise ValueError(
            f"num_replicates must be at least 2, but is {num_replicates}. Use 1000 for a 95% "
            "interval."
        )


def check_bootstrap(argument_name: str, state: object) -> None:
    """Raises unless `state` is a single bootstrap, as opposed to a stack of them."""
    if not isinstance(state, Bootstrap):
        raise TypeError(
            f"{argument_name} must be a bootstrap, but is {describe_value(state)}. Create one with "
            "jmae.bootstrap.init or jmae.bootstrap.resample."
        )
    if state.replicates.sum.shape[1:] != state.estimate.sum.shape:
        raise ValueError(
            f"{argument_name} is a stack of bootstraps: its estimate has shape "
            f"{state.estimate.sum.shape} and its replicates have shape "
            f"{state.replicates.sum.shape}. If they are of different models, use jax.vmap on this "
            "function. If they are parts of one model's data, as from several devices, sum them "
            f"with jmae.merge({argument_name}, axis=0)."
        )


def get_replicate_axes(state: Bootstrap, axes: Axes) -> Axes:
    """Maps `axes` of `state.estimate` to those of `state.replicates`, which has one more axis."""
    candidates = set()
    for replicate_axis in _find_possible_replicate_axes(state):
        candidates.add(tuple(axis if axis < replicate_axis else axis + 1 for axis in axes))
    if len(candidates) != 1:
        raise ValueError(
            f"Can't determine which axis of the shape {state.replicates.sum.shape} holds the "
            "replicates. Choose a num_replicates that differs from the numbers of groups, outputs "
            "and stacked states."
        )
    return candidates.pop()


def get_reduced_bootstrap_class(state: Bootstrap, axes: Axes) -> type[Bootstrap]:
    """Returns the class that `state` has after `axes` of its estimate are removed."""
    from_metric: FromMetric | None = get_static_data(state, None)
    if from_metric is None or not from_metric.has_groups:
        return type(state)
    # The estimate's group axes start where the replicates have their extra axis.
    first_group_axis = _find_possible_replicate_axes(state)[0]
    group_rank = len(get_valid_layout(state.estimate).groups) or 1
    group_axes = range(first_group_axis, first_group_axis + group_rank)
    return Bootstrap._type(from_metric.axis_name, not set(group_axes) <= set(axes))


def _find_possible_replicate_axes(state: Bootstrap) -> list[int]:
    """Returns each axis of `state.replicates` whose removal leaves the shape of the estimate.

    The replicate axis follows any axes on which bootstraps were stacked, so only the shapes
    identify it.
    """
    estimate_shape, replicates_shape = state.estimate.sum.shape, state.replicates.sum.shape
    leading_axes = range(len(replicates_shape) - len(get_valid_layout(state.estimate).axes))
    return [
        axis
        for axis in leading_axes
        if replicates_shape[:axis] + replicates_shape[axis + 1 :] == estimate_shape
    ]
