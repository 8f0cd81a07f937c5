"""jmae as a Keras 3 metric, for the JAX backend. This module requires the `keras` extra."""

import datetime
import importlib.util
import sys
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

import jmae
from jmae._api.metric import get_single_state_class
from jmae._base.errors import reject_array_arguments, require_extra
from jmae._base.statistics import STATISTICS

_BACKEND_MESSAGE = (
    "jmae.keras needs Keras' JAX backend, but the backend is {!r}. Set KERAS_BACKEND=jax before "
    "importing Keras."
)

if sys.version_info >= (3, 15) and importlib.util.find_spec("keras") is None:
    raise ModuleNotFoundError(
        "No module named 'keras'. The extra jmae[keras] omits it on Python 3.15, for which h5py "
        'has no build. In a clone of jmae, run with Python 3.14: pip install ".[keras]"',
        name="keras",
    )

with require_extra("keras"):
    try:
        import keras
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":  # Keras' default backend.
            raise
        raise ImportError(_BACKEND_MESSAGE.format(error.name)) from error

__all__ = ["MeanAbsoluteError"]


@keras.saving.register_keras_serializable("jmae")
class MeanAbsoluteError(keras.Metric):  # type: ignore[misc]
    """The MAE as a `keras.Metric`, for `metrics=` or `weighted_metrics=` of `Model.compile`.

    It has Keras' argument order and shapes, and is saved with the model. Import `jmae.keras`
    before `keras.saving.load_model`.

    Args:
        num_outputs: 1 for one result over all elements, `n` for one result for each index of the
            data's last axis, or a tuple with the sizes of several last axes. Or a `jmae.Metric` of
            one statistic, for groups, an RMSE, a bias, a period or another setting.
        name: The name in Keras' logs. The default is "mean_absolute_error", or for the other
            statistics "root_mean_squared_error" or "mean_bias_error".
        dtype: The dtype of the result. The totals are never narrower than float32.

    Raises:
        RuntimeError: If Keras' backend is not JAX.
        TypeError: If `num_outputs` has the wrong type.
        ValueError: If a size is below 1, or the Metric has a tuple of statistics.

    Example:
        >>> metric = jmae.keras.MeanAbsoluteError()
        >>> float(metric(np.zeros(2), np.array([1.0, 3.0])))
        2.0
    """

    @reject_array_arguments
    def __init__(
        self,
        num_outputs: int | tuple[int, ...] | jmae.Metric = 1,
        *,
        name: str | None = None,
        dtype: str | None = None,
    ) -> None:
        if (backend := keras.config.backend()) != "jax":
            raise RuntimeError(_BACKEND_MESSAGE.format(backend))
        metric = num_outputs if isinstance(num_outputs, jmae.Metric) else jmae.Metric(num_outputs)
        get_single_state_class(metric)  # Rejects a tuple of statistics.
        statistic = STATISTICS[str(metric.statistic)]
        super().__init__(name=name or statistic.long_name, dtype=dtype)
        self.metric = metric
        # Callbacks such as EarlyStopping read `_direction`. A bias has none, so they need `mode=`.
        if not statistic.is_signed:
            self._direction = "down"
        # Variable paths must be unique in a model. A name scope would give "<name>/count", which
        # is also the path in Keras' own metric of the same name.
        prefix = self.name.replace("/", ">")
        names = [f"{prefix}_{field}" for field in jmae.State._fields]
        self.sum, self.count, self.residue = map(_make_variable, names, self.metric.init())

    @property
    def state(self) -> jmae.State:
        """The totals as a `jmae.State`, to merge, print or plot.

        Example:
            >>> jmae.keras.MeanAbsoluteError(2).state
            State(mae=[nan, nan], count=[0, 0])
        """
        state_class = get_single_state_class(self.metric)
        return state_class(self.sum.value, self.count.value, self.residue.value)

    def update_state(
        self, y_true: Any, y_pred: Any, sample_weight: Any = None, groups: object = None
    ) -> None:
        """Adds a batch, in place.

        Args:
            y_true: True values, of any numeric dtype.
            y_pred: Predictions, with the shape of `y_true`. Either may omit a last axis of size 1.
                Keras' mask of `y_pred`, as from `Embedding(mask_zero=True)`, applies.
            sample_weight: Non-negative weights, with the leading axes of `y_pred`.
            groups: Integer group ids or labels, with the leading axes of `y_pred`. They are
                required if the metric has groups. `Model.fit` and `evaluate` don't pass them.

        Raises:
            TypeError: If an array is not numeric.
            ValueError: If shapes or labels don't match, `groups` is missing or unexpected, or host
                data has an invalid weight or group.

        Example:
            >>> metric = jmae.keras.MeanAbsoluteError()
            >>> metric.update_state([0, 0], [[1], [5]], sample_weight=[3, 1])
            >>> metric.state
            State(mae=2, count=4)
        """
        mask = _get_padding_mask(y_pred)
        # In Keras, a last axis of size 1 is optional, and weights align with the leading axes.
        rank = max(np.ndim(y_true), np.ndim(y_pred))
        y_true = _reshape_to_rank(y_true, min(rank, np.ndim(y_true) + 1))
        y_pred = _reshape_to_rank(y_pred, min(rank, np.ndim(y_pred) + 1))
        weights = None if sample_weight is None else _reshape_to_rank(sample_weight, rank)
        state = self.metric.update(self.state, y_pred, y_true, mask, weights, groups)
        for variable, leaf in zip((self.sum, self.count, self.residue), state, strict=True):
            variable.assign(leaf)

    def result(self) -> Array:
        """Computes the metric's statistic of all the data since the last `reset_state`.

        Returns:
            An array of dtype `self.dtype`, with the shape of the groups and then the outputs: a
            scalar by default. It is NaN where there is no data.

        Example:
            >>> metric = jmae.keras.MeanAbsoluteError(2)
            >>> metric.update_state(np.zeros((2, 2)), [[1, 2], [3, 6]])
            >>> metric.result()
            Array([2., 4.], dtype=float32)
        """
        return jmae.compute(self.state).astype(self.dtype)

    def get_config(self) -> dict[str, Any]:
        """Returns the configuration from which `from_config` recreates this metric.

        Returns:
            A serializable dict with the keys "name", "dtype" and "metric". The last holds the
            arguments of a `jmae.Metric`. The totals are not included.

        Example:
            >>> metric = jmae.keras.MeanAbsoluteError(jmae.Metric(period=360))
            >>> metric.get_config()["metric"]["period"]
            360.0
        """
        arguments = self.metric.__getstate__()
        for parameter_name in ("outputs", "groups"):
            if isinstance(axes := arguments[parameter_name], dict):
                arguments[parameter_name] = {
                    name: list(map(_serialize_label, labels)) for name, labels in axes.items()
                }
        if arguments["dtype"] is not None:
            arguments["dtype"] = arguments["dtype"].name
        return {**super().get_config(), "metric": arguments}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Creates an empty metric from a configuration.

        Args:
            config: A dict that `get_config` returned, before or after Keras' serialization.

        Returns:
            A metric with the same name, dtype, labels and settings, and no data.

        Example:
            >>> config = jmae.keras.MeanAbsoluteError(name="error").get_config()
            >>> jmae.keras.MeanAbsoluteError.from_config(config).name
            'error'
        """
        saved_arguments = keras.saving.deserialize_keras_object(config["metric"])
        arguments: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in saved_arguments.items()
        }
        for parameter_name in ("outputs", "groups"):
            if isinstance(axes := arguments[parameter_name], dict):
                arguments[parameter_name] = {
                    name: list(map(_deserialize_label, labels)) for name, labels in axes.items()
                }
        return cls(jmae.Metric(**arguments), name=config["name"], dtype=config["dtype"])


def _make_variable(name: str, leaf: Array) -> Any:
    """Creates a Keras variable of zeros, with the shape and dtype of `leaf`."""
    dtype = leaf.dtype.name
    return keras.Variable("zeros", leaf.shape, dtype, trainable=False, autocast=False, name=name)


def _serialize_label(label: Any) -> Any:
    """Encodes a `label` that has no JSON type as a dict, which no label can be."""
    if isinstance(label, datetime.datetime):
        return {"time": label.isoformat()}
    if isinstance(label, datetime.timedelta):
        label = np.timedelta64(label)
    if isinstance(label, np.generic):
        number = label.astype(np.int64) if label.dtype.kind in "Mm" else label
        return {"dtype": label.dtype.name, "value": number.item()}
    return label


def _deserialize_label(label: Any) -> Any:
    if not isinstance(label, dict):
        return label
    if "time" in label:
        return datetime.datetime.fromisoformat(label["time"])
    return np.array(label["value"], label["dtype"])[()]


class _UnitLoss(keras.Loss):  # type: ignore[misc]
    """A loss of 1, which Keras multiplies by its padding mask. No public API returns that mask."""

    def call(self, y_true: Array, y_pred: Array) -> Array:
        return jnp.ones(())


def _get_padding_mask(y_pred: Any) -> Array | None:
    if not isinstance(y_pred, Array):
        return None
    masked_ones: Array = _UnitLoss(reduction=None)(y_pred, y_pred)
    return masked_ones != 0 if masked_ones.ndim else None


def _reshape_to_rank(array: Any, rank: int) -> Any:
    """Appends axes of size 1, or drops one. If `array` has `rank` already, it keeps its labels."""
    shape = np.shape(array)
    has_extra_axis = shape[rank:] == (1,)
    new_shape = shape[:-1] if has_extra_axis else shape + (1,) * (rank - len(shape))
    if new_shape == shape:
        return array
    if hasattr(array, "to_frame") and len(new_shape) == 2:
        return array.to_frame()
    return (jnp if isinstance(array, Array) else np).reshape(array, new_shape)
