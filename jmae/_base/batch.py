"""The representations of a batch, and the validation between them.

Inputs      The caller's unvalidated arguments.
JitInputs   Arrays that are safe to pass to `jit`, from `_steps/jit_inputs.py`.
Batch       Arrays of equal rank for the kernels, from `make_checked_batch` or a host tile.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmae._base import float_masks
from jmae._base.arguments import Axes, Options, Shape, resolve_output_axes
from jmae._base.arrays import AnyArray, DType, HostArray, get_array_namespace, where
from jmae._base.statistics import STATISTICS

# A weight between this and 0 is treated as 0. In float32, cos(90 degrees) is -4e-8.
NEGATIVE_WEIGHT_THRESHOLD = -1e-6


class Inputs(NamedTuple):
    """The caller's data arguments. Old pickles depend on the names and order of the fields."""

    preds: object
    target: object
    mask: object
    weights: object
    groups: object


class JitInputs(NamedTuple):
    """Arrays that are safe to pass to `jit`. Device arrays need no preparation."""

    preds: AnyArray
    target: AnyArray | None  # None when the host has subtracted it from `preds`.
    mask: AnyArray | None
    weights: AnyArray | None
    groups: AnyArray | None
    present: HostArray | None = None  # False where host data was masked or missing.
    correction: HostArray | None = None  # The rounding error from narrowing the difference.
    order: tuple[HostArray, ...] = ()  # The indices that reorder each named output axis.


class Batch(NamedTuple):
    """Validated arrays of equal rank. An element is included where all `masks` are nonzero."""

    preds: Array
    target: Array | None = None
    masks: tuple[Array, ...] = ()
    weights: Array | None = None
    groups: Array | None = None
    correction: Array | None = None


class _DTypeRule(NamedTuple):
    dtypes: tuple[Any, ...]
    description: str
    fix: str


_NUMERIC_RULE = _DTypeRule((jnp.bool, jnp.number), "numbers", "Convert it to a numeric dtype.")
_REAL_DTYPES = jnp.bool, jnp.integer, jnp.floating
_DTYPE_RULES = {
    "preds": _NUMERIC_RULE,
    "target": _NUMERIC_RULE,
    "mask": _DTypeRule(
        _REAL_DTYPES, "booleans or real numbers", "Pass a comparison, as mask=m != 0."
    ),
    "weights": _DTypeRule(_REAL_DTYPES, "real numbers", "Pass their modulus or their real part."),
    "groups": _DTypeRule(
        (jnp.integer,),
        "integer ids",
        "Use -1 for a missing id, and convert with groups.astype(int).",
    ),
}


def make_checked_batch(
    jit_inputs: JitInputs, options: Options, state_shape: Shape
) -> tuple[Batch, Shape, Axes]:
    """Validates `jit_inputs` against `state_shape`, and extends its arrays to the rank of `preds`.

    Returns:
        The batch, followed by the two results of `check_state_shape`.
    """
    shape = jit_inputs.preds.shape
    for name in Inputs._fields:
        if (array := getattr(jit_inputs, name)) is not None:
            check_array(name, array, shape)
    group_shape, retained_axes = check_state_shape(
        shape, jit_inputs.groups is not None, options, state_shape
    )

    arrays = jit_inputs._replace(order=())
    extended = jax.tree.map(
        lambda array: array.reshape(extend_shape(array.shape, len(shape))), arrays
    )
    preds, target, mask, weights, groups, present, correction, _ = extended
    if mask is not None and jnp.issubdtype(mask.dtype, jnp.floating):
        weights = float_masks.convert_to_weights(mask, weights)
        mask = None
    masks = tuple(array for array in (mask, present) if array is not None)
    return Batch(preds, target, masks, weights, groups, correction), group_shape, retained_axes


def check_statistic_defined(statistic_name: str, *operands: AnyArray) -> None:
    """Raises TypeError if the statistic is signed and any of `operands` is complex."""
    statistic = STATISTICS[statistic_name]
    if statistic.is_signed and any(map(jnp.iscomplexobj, operands)):
        raise TypeError(
            f"Complex data has no {statistic.title}: statistic={statistic_name!r} requires real "
            "preds and target. Score the real and imaginary parts separately."
        )


def check_state_shape(
    shape: Shape, is_grouped: bool, options: Options, state_shape: Shape
) -> tuple[Shape, Axes]:
    """Raises ValueError unless a state of `state_shape` can accumulate a batch of `shape`.

    Returns:
        The shape of the state's groups, and the batch's retained axes in the state's order.
    """
    if is_grouped and not state_shape:
        raise ValueError(
            "groups was passed, but the state has no group axis. Give num_groups=G to init "
            "or mean_absolute_error."
        )
    group_rank = options.group_rank if is_grouped else 0
    return state_shape[:group_rank], get_retained_axes(
        shape, state_shape[group_rank:], options.output_axes, is_grouped
    )


def is_positive[ArrayT: (Array, HostArray)](weights: ArrayT) -> ArrayT:
    """Tests `weights > 0`, treating subnormals as 0 because some processors flush them to 0."""
    return weights >= float(np.finfo(weights.dtype).tiny)


def has_weight[ArrayT: (Array, HostArray)](weights: ArrayT) -> ArrayT:
    """Returns False for weights that are treated as 0. Invalid ones give True, to propagate NaN."""
    return is_positive(weights) | ~(weights > NEGATIVE_WEIGHT_THRESHOLD)


def reorder_outputs[ArrayT: (Array, HostArray)](
    results: ArrayT, order: tuple[HostArray, ...]
) -> ArrayT:
    """Permutes the last axes of `results` by `order`, which is cheaper than permuting the data."""
    for axis, indices in enumerate(order, start=-len(order)):
        results = results.take(indices, axis)
    return results


def convert_ids_to_bins[ArrayT: (Array, HostArray)](num_groups: int, ids: ArrayT) -> ArrayT:
    """Replaces out-of-range `ids` with `num_groups`. An id of -1, for no group, is unchanged."""
    xp = get_array_namespace(ids)
    if xp is np and ids.min(initial=0) >= -1 and ids.max(initial=0) <= num_groups:
        return ids  # In NumPy, checking the range is faster than writing a new array.
    if ids.dtype.itemsize < 4:  # The dtype may be too narrow for `num_groups`.
        ids = ids.astype(np.int32)
    if ids.dtype.kind == "i":
        ids = where(ids < -1, num_groups, ids)
    bins: ArrayT = xp.minimum(ids, num_groups)
    return bins


def extend_shape(shape: Shape, rank: int) -> Shape:
    """Appends axes of size 1 up to `rank`, so that `shape` aligns with the leading axes."""
    return shape + (1,) * (rank - len(shape))


def check_array(name: str, array: AnyArray, preds_shape: Shape) -> None:
    """Validates the dtype and shape of `array`, the argument called `name`."""
    _check_dtype(name, array.dtype)
    if array.shape != preds_shape:
        check_shape(name, array.shape, preds_shape)


@functools.cache
def _check_dtype(name: str, dtype: DType) -> None:
    dtypes, description, fix = _DTYPE_RULES[name]
    if not any(jnp.issubdtype(dtype, category) for category in dtypes):
        raise TypeError(f"{name} must hold {description}, but has dtype {dtype}. {fix}")


def check_shape(name: str, shape: Shape, preds_shape: Shape) -> None:
    """Raises ValueError if `shape`, of the argument called `name`, doesn't suit `preds_shape`."""
    if name == "target" and shape != preds_shape:
        fix = "Squeeze or reshape one of them, or use broadcast_to if you mean to repeat it."
        if shape == preds_shape[:-1] and preds_shape[-1] > 1:
            fix = (
                "If the columns of preds are several models, pass jmae.score a dict of them, as "
                "dict(frame) makes. If they are one model's, repeat target with broadcast_to."
            )
        raise ValueError(
            f"preds has shape {preds_shape} and target has shape {shape}, but they must be "
            f"equal: they are never broadcast. {fix}"
        )
    if not is_aligned_with(shape, preds_shape):
        index = _format_aligning_index(shape, preds_shape)
        example = "" if index is None else f", as {name}[{index}] has"
        raise ValueError(
            f"{name} has shape {shape}, which doesn't align with preds of shape {preds_shape}. "
            f"Give it the leading axes of preds, or the same rank with axes of size 1{example}."
        )


def is_aligned_with(shape: Shape, preds_shape: Shape) -> bool:
    """Returns whether `shape` is a prefix of `preds_shape`, or broadcasts to it at equal rank."""
    are_broadcastable = (
        size in (1, preds_size) for size, preds_size in zip(shape, preds_shape, strict=False)
    )
    has_same_rank = len(shape) == len(preds_shape)
    return (has_same_rank and all(are_broadcastable)) or shape == preds_shape[: len(shape)]


def _format_aligning_index(shape: Shape, preds_shape: Shape) -> str | None:
    """Returns an index such as "None, :" that aligns `shape` with `preds_shape`, or None.

    Each axis is matched to the last available axis of `preds_shape` that it broadcasts to.
    """
    unmatched_sizes = list(shape)
    reversed_terms = []
    for preds_size in reversed(preds_shape):
        if unmatched_sizes and unmatched_sizes[-1] in (1, preds_size):
            unmatched_sizes.pop()
            reversed_terms.append(":")
        else:
            reversed_terms.append("None")
    return None if unmatched_sizes else ", ".join(reversed(reversed_terms))


def get_retained_axes(
    shape: Shape, output_shape: Shape, output_axes: Axes | None, is_grouped: bool
) -> Axes:
    """Returns the axes of `shape` that are not reduced, which must have `output_shape`.

    They are `output_axes`, or the last axes if that is None. `is_grouped` only selects the error's
    hint.
    """
    if output_axes is None:
        axes = tuple(range(max(len(shape) - len(output_shape), 0), len(shape)))
    else:
        axes = resolve_output_axes(output_axes, shape)
    actual_shape = tuple(shape[axis] for axis in axes)
    if actual_shape != output_shape:
        location = "its last axes" if output_axes is None else f"output_axes={output_axes}"
        hint = (
            "With groups=, the state's first axis must come from num_groups."
            if is_grouped
            else "If the state has num_groups, pass groups=."
        )
        if (output_shape, actual_shape) == ((), (1,)):
            hint = "To keep an axis of size 1, write num_outputs=(1,), as 1 keeps no axis."
        raise ValueError(
            f"The state has outputs of shape {output_shape}, but preds of shape {shape} has "
            f"{actual_shape} on {location}. Make num_outputs match the axes to keep, and name "
            f"them with output_axes if they are not the last. {hint}"
        )
    return axes
