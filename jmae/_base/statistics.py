"""Defines each of the three statistics by an elementwise term and a function of the term's mean.

    result = finalize(sum(weights * term(preds - target)) / sum(weights))

Every kernel, derivative, merge, table and plot uses these definitions.
"""

from collections.abc import Callable
from typing import Any, Final, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmae._base.arrays import get_array_namespace, where
from jmae._base.errors import describe_value

type StatisticName = Literal["mae", "rmse", "bias"]
type StatisticNames = tuple[StatisticName, ...] | list[StatisticName]


class Statistic(NamedTuple):
    """The definition of one statistic. `term` and `finalize` accept both NumPy and JAX arrays."""

    title: str  # The label of a table column or a plot axis.
    long_name: str  # The name in Keras' logs.
    term: Callable[[Array], Array]  # Takes a real error, or the modulus of a complex one.
    finalize: Callable[[Any], Any] = lambda mean: mean
    is_squared: bool = False  # If True, a total of -inf means that a term overflowed.
    is_signed: bool = False  # If True, 0 is the best result, and complex data is rejected.


# The derivative of jnp.abs at 0 is 1. This function's is 0, as in torch.
_compute_jax_abs = jax.custom_jvp(lambda errors: jnp.abs(errors))
_compute_jax_abs.defjvps(lambda tangent, _, errors: jnp.sign(errors) * tangent)


def _compute_abs(errors: Array) -> Array:
    return abs(errors) if get_array_namespace(errors) is np else _compute_jax_abs(errors)


def _compute_square(errors: Array) -> Array:
    """Squares `errors`. Underflow gives the smallest normal number, and overflow gives -inf."""
    tiny = float(np.finfo(errors.dtype).tiny)
    squares = errors * errors
    # Each NumPy operation is a pass over memory, so one reduction first rules out each case.
    xp = get_array_namespace(errors)
    if xp is jnp or not squares.min(initial=np.inf) >= tiny:
        squares = where((squares < tiny) & (errors != 0), tiny, squares)
    if xp is jnp or not squares.max(initial=0) < np.inf:
        squares = where((squares == np.inf) & xp.isfinite(errors), -np.inf, squares)
    return squares


def _compute_sqrt(mean: Array) -> Array:
    """Returns the square root of `mean`, with a derivative of 0 instead of inf at 0."""
    is_zero = mean <= 0
    return where(is_zero, 0, get_array_namespace(mean).sqrt(where(is_zero, 1, mean)))


DEFAULT_STATISTIC: Final = "mae"
IDENTITY_STATISTIC = "bias"  # Its term is the identity, so it also sums precomputed terms.
STATISTICS = {
    "mae": Statistic("MAE", "mean_absolute_error", _compute_abs),
    "rmse": Statistic(
        "RMSE", "root_mean_squared_error", _compute_square, _compute_sqrt, is_squared=True
    ),
    "bias": Statistic("bias", "mean_bias_error", lambda errors: errors, is_signed=True),
}


def check_statistic(statistic: object) -> str | tuple[str, ...]:
    """Validates `statistic`, and returns it as one name or as a tuple of distinct names."""
    names = tuple(statistic) if isinstance(statistic, tuple | list) else (statistic,)
    are_known = all(isinstance(name, str) and name in STATISTICS for name in names)
    if not names or not are_known or len(set(names)) < len(names):
        raise ValueError(
            f"statistic must be one of {list(STATISTICS)} or a tuple of distinct names, but is "
            f"{describe_value(statistic)}."
        )
    return statistic if isinstance(statistic, str) else names
