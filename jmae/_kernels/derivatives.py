"""Defines the derivatives of the totals.

A total is a sum of terms, so its tangent is the sum of the terms' tangents, which JAX derives from
`terms.py`. In forward mode, as in `jax.jvp`, the same kernels sum the tangents and the terms, with
the same accuracy. In reverse mode, as in `jax.grad`, JAX needs the transpose of that sum, which the
optimized kernels lack. It uses the transpose of an ordinary sum instead: a broadcast or a gather.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jmae._base.batch import Batch
from jmae._base.statistics import IDENTITY_STATISTIC
from jmae._base.x64 import enable_x64_for
from jmae._kernels import generic_reduction
from jmae._kernels.terms import ReductionSpec, RoundedTotals, Sums, compute_terms

type LinearFunction = Callable[[Array], Array]
type _Unknowns = tuple[Array, Array]  # The `u` and `v` of `_call_with_transpose`.


def compute_jvp(
    kernel: Callable[[Batch, ReductionSpec], RoundedTotals],
    spec: ReductionSpec,
    primals: tuple[Batch],
    tangents: tuple[Batch],
) -> tuple[RoundedTotals, RoundedTotals]:
    """Returns the totals of `kernel` and their tangents, as a `jax.custom_jvp` rule."""
    # JAX may call this rule after the call that turned x64 on has returned.
    is_float64 = spec.dtype == jnp.float64
    with jax.enable_x64(True) if is_float64 else enable_x64_for(jax.tree.leaves(primals)):
        return _compute_jvp(kernel, spec, primals, tangents)


def _compute_jvp(
    kernel: Callable[[Batch, ReductionSpec], RoundedTotals],
    spec: ReductionSpec,
    primals: tuple[Batch],
    tangents: tuple[Batch],
) -> tuple[RoundedTotals, RoundedTotals]:
    (batch,), (batch_tangent,) = primals, tangents
    leaves, structure = jax.tree.flatten(batch)
    # Only the leaves that have a tangent are differentiated. The keys are their leaf indices.
    nonzero_tangents = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(batch_tangent))
        if not isinstance(tangent, SymbolicZero)
    }

    def compute_terms_at(varied_leaves: dict[int, Array]) -> Sums:
        arrays = [varied_leaves.get(index, leaf) for index, leaf in enumerate(leaves)]
        return compute_terms(
            jax.tree.unflatten(structure, arrays), spec._replace(is_differentiated=True)
        )

    def sum_tangents(term_tangents: Array) -> Array:
        linear_spec = ReductionSpec(
            spec.retained_axes, spec.num_groups, False, spec.dtype, statistics=(IDENTITY_STATISTIC,)
        )
        return _call_with_transpose(
            lambda x: kernel(Batch(x, groups=batch.groups), linear_spec).totals[0],
            lambda x: generic_reduction.sum_linearly(Batch(x, groups=batch.groups), linear_spec),
            jnp.broadcast_to(term_tangents, batch.preds.shape),
        )

    varied_leaves = {index: leaves[index] for index in nonzero_tangents}
    _, (*error_tangents, weight_tangents) = jax.jvp(
        compute_terms_at, (varied_leaves,), (nonzero_tangents,)
    )
    sums = kernel(batch, spec)
    zeros = jnp.zeros_like(sums.count)
    has_weight_tangent = not isinstance(batch_tangent.weights, SymbolicZero | None)
    return sums, RoundedTotals(
        tuple(map(sum_tangents, error_tangents)),
        sum_tangents(weight_tangents) if has_weight_tangent else zeros,
        zeros,
    )


def _call_with_transpose(
    accurate_sum: LinearFunction, transposable_sum: LinearFunction, x: Array
) -> Array:
    """Returns `accurate_sum(x)`, with the transpose of the equivalent `transposable_sum`.

    A linear solve is JAX's only public way to define a transpose that also works under `vmap`. So
    this solves `(u, v - f(u)) = (x, 0)`, whose `v` is `f(x)`.
    """
    shape = jax.eval_shape(transposable_sum, x).shape

    def make_dependent_zeros(x: Array) -> Array:
        # JAX 0.11 can only transpose a solve whose inputs and outputs are all in use.
        return jnp.where(False, jnp.broadcast_to(x.sum(), shape), 0)

    def apply_operator(unknowns: _Unknowns) -> _Unknowns:
        u, v = unknowns
        return u, v - transposable_sum(u)

    def solve_system(_: object, unknowns: _Unknowns) -> _Unknowns:
        u, v = unknowns
        return u, v + accurate_sum(u)

    def solve_transposed_system(_: object, unknowns: _Unknowns) -> _Unknowns:
        u, v = unknowns
        _, pullback = jax.vjp(transposable_sum, u)
        return u + pullback(v)[0], v

    u, v = lax.custom_linear_solve(
        apply_operator, (x, make_dependent_zeros(x)), solve_system, solve_transposed_system
    )
    result: Array = v + make_dependent_zeros(u)
    return result
