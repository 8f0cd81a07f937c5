"""Sums several arrays in one `lax.reduce`, so that their shared inputs are read once.

Each float32 sum has a second accumulator for its rounding error, which the caller's `add` updates.
Integers and float64 need none.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmae._base.arguments import Axes
from jmae._kernels.terms import Sums
from jmae._totals.compensated import SumAndError

type _AddFunction = Callable[[SumAndError, SumAndError], SumAndError]
type _Accumulators = list[Any]  # Each is an array or a `SumAndError`.
type _Operand = tuple[Any, Any, _Accumulators]  # `(is_element, element, accumulators)`


def reduce_arrays(arrays: Sums, axes: Axes, add: _AddFunction) -> Sums:
    """Sums arrays of one shape over `axes`, each in its own dtype."""
    if not axes:
        return arrays
    sums = _reduce_tree(_make_accumulators(arrays), axes, lambda a, b: _add_accumulators(a, b, add))
    return _read_accumulators(sums)


def reduce_terms(
    get_terms: Callable[..., Sums], elements: Sums, axes: Axes, add: _AddFunction
) -> Sums:
    """Computes `reduce_arrays(get_terms(*elements), axes, add)` with `get_terms` in the reducer.

    XLA's GPU compiler materializes an array that three operands of a reduce depend on. Here each of
    `elements` is one operand, and a flag lets the reducer distinguish an element from a partial
    sum.
    """
    if not axes:
        return get_terms(*elements)

    def get_accumulators(operand: _Operand) -> _Accumulators:
        is_element, element, accumulators = operand
        terms = _make_accumulators(get_terms(*element))
        selected: _Accumulators = jax.tree.map(
            lambda term, partial_sum: jnp.where(is_element, term, partial_sum), terms, accumulators
        )
        return selected

    def add_operands(a: _Operand, b: _Operand) -> _Operand:
        sums = _add_accumulators(get_accumulators(a), get_accumulators(b), add)
        return np.False_, _make_zeros(elements), sums

    zeros = jax.tree.map(jnp.zeros_like, _make_accumulators(get_terms(*elements)))
    operand: _Operand = jnp.ones_like(elements[0], bool), elements, zeros
    # Over a single element, the reducer may never run.
    return _read_accumulators(get_accumulators(_reduce_tree(operand, axes, add_operands)))


def _reduce_tree[Tree](operands: Tree, axes: Axes, reducer: Callable[[Tree, Tree], Tree]) -> Tree:
    reduced: Tree = lax.reduce(operands, _make_zeros(operands), reducer, sorted(axes))
    return reduced


def _make_zeros(arrays: object) -> Any:
    return jax.tree.map(lambda array: np.zeros((), array.dtype), arrays)


def _make_accumulators(arrays: Sums) -> _Accumulators:
    return [
        (array, jnp.zeros_like(array)) if array.dtype == jnp.float32 else array for array in arrays
    ]


def _add_accumulators(
    left: _Accumulators, right: _Accumulators, add: _AddFunction
) -> _Accumulators:
    return [add(a, b) if isinstance(a, tuple) else a + b for a, b in zip(left, right, strict=True)]


def _read_accumulators(accumulators: _Accumulators) -> Sums:
    def add_error(total: Array, rounding_error: Array) -> Array:
        return total + jnp.where(jnp.isfinite(total), rounding_error, 0)

    return tuple(
        add_error(*accumulator) if isinstance(accumulator, tuple) else accumulator
        for accumulator in accumulators
    )
