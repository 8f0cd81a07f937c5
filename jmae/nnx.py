"""jmae as a Flax NNX metric. This module requires the `nnx` extra."""

from typing import Any

import jax
from jax import Array

import jmae
from jmae._api.adapters import make_adapter_keywords
from jmae._api.metric import get_single_state_class
from jmae._base.errors import reject_array_arguments, require_extra

with require_extra("nnx"):
    import flax

try:
    from flax import nnx
except (ImportError, AttributeError) as error:  # flax.nnx depends on private names of JAX.
    raise ImportError(
        f"flax.nnx of Flax {flax.__version__} can't be imported on JAX {jax.__version__}. "
        "Run: pip install --upgrade flax jax"
    ) from error

__all__ = ["MeanAbsoluteError"]


class MeanAbsoluteError(nnx.Metric):
    """The MAE as an `nnx.Metric`, for use alone or in `nnx.MultiMetric`.

    It is mutable, and works under `nnx.jit` and `nnx.vmap`.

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

    Raises:
        TypeError: If a setting is unknown or has the wrong type, or if a Metric is passed
            together with a setting that is not a keyword.
        ValueError: If a setting is out of range, `statistic` is a tuple, or `groups` is
            renamed although the metric has no groups.

    Example:
        >>> metric = jmae.nnx.MeanAbsoluteError(target="labels")
        >>> metric.update(preds=[1.0, 3.0], labels=[0.0, 0.0], loss=0.7)
        >>> float(metric.compute())
        2.0
    """

    @reject_array_arguments
    def __init__(
        self, num_outputs: int | tuple[int, ...] | jmae.Metric = 1, **settings: Any
    ) -> None:
        self.keywords = make_adapter_keywords(num_outputs, settings)
        # These attribute names are checkpoint keys. The third encodes the statistic and the labels.
        for name, leaf in self.keywords.metric.init()._asdict().items():
            setattr(self, name, nnx.metrics.MetricState(leaf))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """Renames the third array, which pickles of formats 2 to 4 always call "residue"."""
        vars(self).update(saved)
        residue_key = get_single_state_class(self.keywords.metric)._fields[-1]
        if residue_key not in saved:
            delattr(self, "residue")
            setattr(self, residue_key, saved["residue"])

    @property
    def state(self) -> jmae.State:
        """The totals as a `jmae.State`, to merge, print or plot.

        It shares the metric's arrays, so a step that donates the metric deletes them. To keep a
        history in that case, store `jax.device_get(metric.state)`.

        Example:
            >>> jmae.nnx.MeanAbsoluteError(2).state
            State(mae=[nan, nan], count=[0, 0])
        """
        state_class = get_single_state_class(self.keywords.metric)
        return state_class._make(getattr(self, name).get_value() for name in state_class._fields)

    def update(self, **arrays: object) -> None:
        """Adds a batch, in place.

        Args:
            **arrays: The batch, under the configured keywords. Other keywords are ignored. `preds`
                and `target` have the same shape, and any numeric dtypes. `mask` and `weights` are
                optional, and `groups` is required if the metric has groups. Those three have the
                leading axes of `preds`, or all of its axes with size 1 where they broadcast. An
                element counts where `mask` is nonzero.

        Raises:
            TypeError: If a required keyword is missing, or weights are passed as `weight`,
                `sample_weight` or `sample_weights` without being configured so.
            ValueError: If shapes or labels don't match, or host data has an invalid weight or
                group id.

        Example:
            >>> metric = jmae.nnx.MeanAbsoluteError()
            >>> metric.update(preds=[1, 99], target=[0, 0], mask=[True, False])
            >>> metric.state
            State(mae=1, count=1)
        """
        self._store_state(self.keywords.update_state(self.state, arrays))

    def compute(self) -> Array:
        """Computes the configured statistic of all the data since the last `reset`.

        Returns:
            An array with the shape and dtype of `state.sum`, which is NaN where there is no data.

        Example:
            >>> metric = jmae.nnx.MeanAbsoluteError(2)
            >>> metric.update(preds=[[1, 2], [3, 6]], target=np.zeros((2, 2)))
            >>> metric.compute()
            Array([2., 4.], dtype=float32)
        """
        return jmae.compute(self.state)

    def reset(self) -> None:
        """Sets the totals to zero, in place, and keeps their shape, dtype and sharding.

        Example:
            >>> metric = jmae.nnx.MeanAbsoluteError()
            >>> metric.update(preds=[1.0], target=[0.0])
            >>> metric.reset()
            >>> metric.state
            State(mae=nan, count=0)
        """
        self._store_state(jmae.reset(self.state))

    def _store_state(self, state: jmae.State) -> None:
        for name, leaf in state._asdict().items():
            getattr(self, name).set_value(leaf)
