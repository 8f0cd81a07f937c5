"""jmae as a CLU metric. This module requires the `clu` extra."""

import functools
from typing import Any, ClassVar, NoReturn, Self, cast

from jax import Array

import jmae
from jmae._api.adapters import make_adapter_keywords
from jmae._api.keywords import Keywords
from jmae._api.metric import get_single_state_class
from jmae._base.errors import SINGLE_CALL_HINT, describe_value, require_extra
from jmae._state.layout import UNNAMED_LAYOUT
from jmae._state.state import get_metadata

with require_extra("clu"):
    from clu import metrics
    from flax import struct

__all__ = ["MeanAbsoluteError"]


@struct.dataclass
class MeanAbsoluteError(metrics.Metric):
    """The MAE as a `clu.metrics.Metric`, for use alone or in a `Collection`.

    An instance is an immutable pytree. Create one with `empty` or `from_model_output`. `configure`
    returns a subclass with outputs, groups, another statistic or other keywords.

    Attributes:
        state: The totals as a `jmae.State`, to merge, print or plot.

    Raises:
        TypeError: If the constructor's positional argument is not a `jmae.State`.

    Example:
        >>> Metric = jmae.clu.MeanAbsoluteError.configure(target="labels")
        >>> float(Metric.from_model_output(preds=[1.0, 3.0], labels=[0.0, 0.0]).compute())
        2.0
    """

    state: jmae.State
    keywords: ClassVar[Keywords[jmae.Metric]] = Keywords(jmae.Metric())

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Rejects a call such as `MeanAbsoluteError(preds, target)`."""
        # Pytree unflattening passes `state` by keyword, so `args` can only come from a user.
        if args and not isinstance(args[0], jmae.State):
            raise TypeError(
                f"state must be a jmae.State, but is {describe_value(args[0])}. Start with empty() "
                f"or from_model_output(). {SINGLE_CALL_HINT}"
            )
        return super().__new__(cls)

    @classmethod
    def configure(
        cls, num_outputs: int | tuple[int, ...] | jmae.Metric = 1, **settings: Any
    ) -> type[Self]:
        """Returns a subclass of this metric that has the given shape, settings and keywords.

        Across devices, use the collection's `gather_from_model_output`, and omit `axis_name`.

        Args:
            num_outputs: 1 for one result over all elements, `n` for one result for each index of
                the data's last axis, or a tuple with the sizes of several last axes. Or a
                `jmae.Metric` of one statistic, which then supplies every setting but the keywords.
            **settings: Any of these, by keyword:

                - `num_groups`: The number of groups, for integer group ids.
                - `statistic`: "mae" (the default), "rmse" or "bias".
                - `dtype`: The dtype of the totals: float32, or float64 if x64 is on.
                - `output_axes`: The axes of `preds` to retain, if they are not the last ones.
                - `skip_missing`: Whether to exclude the elements whose target is NaN.
                - `period`: The period of circular data, such as 360 for degrees.
                - `axis_name`: Mapped axes over which to sum each batch's totals.
                - `preds`, `target`, `mask`, `weights`, `groups`: The keyword from which to read
                  that array. `mask=None` and `weights=None` ignore it. A renamed one is required.

        Returns:
            A metric class. Equal arguments give the same class.

        Raises:
            TypeError: If a setting is unknown or has the wrong type, or if a Metric is passed
                together with a setting that is not a keyword.
            ValueError: If a setting is out of range, `statistic` is a tuple, or `groups` is
                renamed although the metric has no groups.

        Example:
            >>> jmae.clu.MeanAbsoluteError.configure(2, statistic="rmse").empty().state
            State(rmse=[nan, nan], count=[0, 0])
        """
        keywords = make_adapter_keywords(num_outputs, settings)
        configured_class: type[Self] = _make_configured_class(cast(type, cls), keywords)
        return configured_class

    @classmethod
    def empty(cls) -> Self:
        """Creates a metric with no data.

        Returns:
            An instance whose `state` is all zeros, with the configured shape and dtype.

        Example:
            >>> jmae.clu.MeanAbsoluteError.empty().state
            State(mae=nan, count=0)
        """
        return cls(state=cls.keywords.metric.init())

    @classmethod
    def from_model_output(cls, *unnamed: object, **arrays: object) -> Self:
        """Creates a metric from one batch.

        Args:
            *unnamed: Must be empty. `from_fun` passes one if its function doesn't return a dict.
            **arrays: The batch, under the configured keywords. Other keywords are ignored. `preds`
                and `target` have the same shape, and any numeric dtypes. `mask` and `weights` are
                optional, and `groups` is required if the metric has groups. Those three have the
                leading axes of `preds`, or all of its axes with size 1 where they broadcast. An
                element counts where `mask` is nonzero.

        Returns:
            An instance whose `state` holds the batch's totals.

        Raises:
            TypeError: If an argument is positional, a required keyword is missing, or weights are
                passed as `weight`, `sample_weight` or `sample_weights` without being configured so.
            ValueError: If shapes or labels don't match, or host data has an invalid weight or
                group id.

        Example:
            >>> jmae.clu.MeanAbsoluteError.from_model_output(preds=[1, 3], target=[0, 0]).state
            State(mae=2, count=2)
        """
        if unnamed:
            raise TypeError(
                "from_model_output takes preds and target by keyword, but got the positional "
                f"argument {describe_value(unnamed[0])}. A function for from_fun must return a "
                "dict, as in {'preds': ..., 'target': ...}."
            )
        return cls(state=cls.keywords.update_state(cls.keywords.metric.init(), arrays))

    @classmethod
    def from_output(cls, name: str) -> NoReturn:
        """Always raises, because this metric reads two model outputs. Use `configure` instead.

        Args:
            name: The keyword of one model output.

        Raises:
            TypeError: Always.

        Example:
            >>> jmae.clu.MeanAbsoluteError.from_output("logits")  # doctest: +ELLIPSIS
            Traceback (most recent call last):
            TypeError: ... Use configure(preds='logits', target=...).
        """
        raise TypeError(
            f"from_output({name!r}) names one model output, but the MAE needs two. "
            f"Use configure(preds={name!r}, target=...)."
        )

    def merge(self, other: Self) -> Self:
        """Sums this metric and another one that holds different data.

        Args:
            other: A metric of the same class.

        Returns:
            A new metric with the data of both.

        Raises:
            ValueError: If `other` has another statistic, shape or period.

        Example:
            >>> a = jmae.clu.MeanAbsoluteError.from_model_output(preds=[1, 1], target=[0, 0])
            >>> b = jmae.clu.MeanAbsoluteError.from_model_output(preds=[4], target=[0])
            >>> a.merge(b).state
            State(mae=2, count=3)
        """
        return type(self)(state=self.state + other.state)

    def reduce(self) -> Self:
        """Sums a stack of metrics, as `vmap` or `all_gather` returns, over its leading axis.

        Returns:
            A new metric whose `state` lacks axis 0.

        Raises:
            ValueError: If `state` is a scalar.

        Example:
            >>> from_model_output = jax.vmap(jmae.clu.MeanAbsoluteError.from_model_output)
            >>> from_model_output(preds=np.ones((4, 2)), target=np.zeros((4, 2))).reduce().state
            State(mae=1, count=8)
        """
        return type(self)(state=jmae.merge(self.state, axis=0))

    def compute(self) -> Array:
        """Computes the configured statistic of all the data in this metric.

        Returns:
            An array with the shape and dtype of `state.sum`, which is NaN where there is no data.

        Example:
            >>> jmae.clu.MeanAbsoluteError.from_model_output(preds=[1, 3], target=[0, 0]).compute()
            Array(2., dtype=float32)
        """
        return jmae.compute(self.state)


@functools.cache  # Equal `keywords` give one class, and so one pytree type and one trace.
def _make_configured_class(base_class: type, keywords: Keywords[jmae.Metric]) -> Any:
    def reduce_for_pickle(self: MeanAbsoluteError) -> tuple[Any, ...]:
        # pickle can't import `configured_class` by name, but it can import a user's subclass of it.
        if type(self) is configured_class:
            return _restore, (base_class, keywords, self.state)
        return type(self), (self.state,)

    members = {"keywords": keywords, "__reduce__": reduce_for_pickle}
    configured_class = struct.dataclass(type(base_class.__name__, (base_class,), members))
    return configured_class


def _restore(base_class: type, keywords: Keywords[jmae.Metric], state: jmae.State) -> Any:
    """Recreates an instance of the class that `base_class.configure` returned for `keywords`.

    Pickles call this function, so its module, name and argument order must not change.
    """
    state_class = get_single_state_class(keywords.metric)
    # In format 2, `state` has no layout. In format 3, it has no settings.
    if get_metadata(state).layout in (UNNAMED_LAYOUT, get_metadata(state_class).layout):
        state = state_class._make(state)
    return _make_configured_class(base_class, keywords)(state)
