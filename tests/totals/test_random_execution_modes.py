"""Tests that a seeded random batch agrees with float64 in every execution mode.

To run more seeds than the suite does:

`PYTHONPATH=tests python tests/totals/test_random_execution_modes.py FIRST LAST`
"""

import itertools
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    STATISTICS,
    assert_agrees,
    assert_totals,
    compute_reference_totals,
    get_member,
    mark_slow,
    use_platform_kernels,
)

import jmae

# The kernels branch on the length of an axis, the element count and the group count. A state with
# more than 16 results uses another execution mode. Draws fall on both sides of each threshold.
LENGTH_THRESHOLDS = [16, 32, 64, 384, 512]
SIZE_THRESHOLDS = [2**13, 2**14, 2**16, 2**18]
GROUP_COUNTS = [1, 2, 16, 17, 32, 33, 700]


def draw_near_threshold(rng, thresholds):
    return int(rng.choice(thresholds) + rng.integers(-1, 2))


def draw_shapes(rng):
    """Returns the size of a vmap axis and the shape of one member. Either or both may be large."""
    candidate_lengths = [1, 1, 2, 3, draw_near_threshold(rng, LENGTH_THRESHOLDS)]
    shape = [int(rng.choice(candidate_lengths)) for _ in range(rng.integers(0, 5))]
    while math.prod(shape) > 2**13:
        shape[int(np.argmax(shape))] = 1
    scale_factor = max(
        1, round(rng.choice(SIZE_THRESHOLDS, p=[0.6, 0.2, 0.15, 0.05]) / math.prod(shape))
    )
    scale_factor = max(1, scale_factor + int(rng.integers(-1, 2)))
    large_dimension = rng.choice(["members", "shape", "neither"], p=[0.4, 0.4, 0.2])
    if large_dimension == "shape" and shape:
        shape[rng.integers(len(shape))] *= scale_factor
    return scale_factor if large_dimension == "members" else int(rng.integers(1, 4)), tuple(shape)


def draw_test_case(rng):
    """Returns `(init_kwargs, arrays, static_options)`. Axis 0 of each array is the vmap axis."""
    member_count, shape = draw_shapes(rng)

    def draw_option_shape():
        if rng.random() < 0.5:
            return member_count, *shape[: rng.integers(len(shape) + 1)]
        return member_count, *(size if rng.random() < 0.6 else 1 for size in shape)

    dtype = rng.choice(["float32", "float32", "float32", "bfloat16", "int32"])
    arrays = {
        "preds": (9 * rng.normal(size=(member_count, *shape))).astype(np.float32),
        "target": (9 * rng.normal(size=(member_count, *shape))).astype(jnp.dtype(dtype)),
    }
    retained_axes = [axis for axis in rng.permutation(len(shape)).tolist() if rng.random() < 0.3]
    init_kwargs = {"num_outputs": tuple(shape[axis] for axis in retained_axes)}
    static_options = {"output_axes": tuple(retained_axes), "skip_missing": bool(rng.random() < 0.3)}
    if rng.random() < 0.2:
        static_options["period"] = 24
    if static_options["skip_missing"] and dtype != "int32":
        arrays["target"][rng.random((member_count, *shape)) < 0.1] = np.nan
    if rng.random() < 0.5:
        is_included = rng.random(draw_option_shape()) < 0.8
        arrays["preds"] = np.where(is_included.T, arrays["preds"].T, np.nan).T
        arrays["mask"] = is_included.astype(rng.choice(["bool", "float32", "int8"]))
    if rng.random() < 0.6:
        arrays["weights"] = np.maximum(5 * rng.random(draw_option_shape(), np.float32) - 1, 0)
    if rng.random() < 0.4:
        max_group_count = 2**20 // (member_count * math.prod(init_kwargs["num_outputs"]))
        init_kwargs["num_groups"] = max(1, min(int(rng.choice(GROUP_COUNTS)), max_group_count))
        ids_shape = (member_count, *shape) if rng.random() < 0.4 else draw_option_shape()
        arrays["groups"] = rng.integers(-1, init_kwargs["num_groups"], ids_shape, np.int32)
    return init_kwargs, arrays, static_options


def make_reference_arguments(init_kwargs, arrays, static_options):
    """Returns the reference's arguments, with the vmap axis as the first output axis."""
    output_shape = len(arrays["preds"]), *init_kwargs["num_outputs"]
    output_axes = 0, *(1 + axis for axis in static_options["output_axes"])
    return (
        init_kwargs
        | arrays
        | static_options
        | {"num_outputs": output_shape, "output_axes": output_axes}
    )


def check_updates(rng, init_kwargs, arrays, static_options):
    first_member, jax_states = get_member(arrays, 0), jmae.init(**init_kwargs, statistic=STATISTICS)
    device_argument = rng.choice(sorted(first_member))
    batch_variants = [
        first_member,
        jax.device_put(first_member),
        first_member | {device_argument: jnp.asarray(first_member[device_argument])},
    ]
    numpy_states = jax.device_get(jax_states)
    for states in (jax_states, numpy_states, jax_states | {"rmse": numpy_states["rmse"]}):
        for batch in batch_variants:
            assert_agrees(
                jmae.update(states, **batch, **static_options),
                **first_member,
                **init_kwargs,
                **static_options,
            )

    # Merge every pair of a JAX state and a NumPy state, and reduce over all axes.
    updated = [
        jmae.update(states, **first_member, **static_options)
        for states in (jax_states, numpy_states)
    ]
    batch_totals = compute_reference_totals(**first_member, **init_kwargs, **static_options)
    for a, b in itertools.product(updated, repeat=2):
        reduced = jmae.merge(a["mae"], b["mae"], axis=tuple(range(batch_totals[0].ndim)))
        assert_totals(reduced, [2 * total.sum() for total in batch_totals])


def check_vmap(init_kwargs, arrays, static_options, statistic):
    empty_state = jmae.init(**init_kwargs, statistic=statistic)
    # In the reference, the group axis precedes the vmap axis.
    member_axis = int("num_groups" in init_kwargs)
    run_step = jax.vmap(
        lambda batch: jmae.update(empty_state, **batch, **static_options), out_axes=member_axis
    )
    assert_agrees(
        {statistic: run_step(arrays)},
        **make_reference_arguments(init_kwargs, arrays, static_options),
    )


@np.errstate(all="ignore")
def compute_exact_derivatives(batch, direction, statistic):
    """Returns, for each member, the directional derivative of the sum of its results."""
    errors = np.float64(batch["preds"]) - np.float64(batch["target"])
    if period := batch.get("period"):
        errors -= period * np.round(errors / period)
    term, term_derivative = {
        "mae": (abs(errors), np.sign(errors)),
        "rmse": (errors**2, 2 * errors),
        "bias": (errors, 1),
    }[statistic]

    def compute_weighted_totals(values, weights):
        overrides = {"preds": values, "target": 0 * batch["target"], "weights": weights}
        return compute_reference_totals(**batch | overrides | {"period": None}, statistic="bias")

    total, count = compute_weighted_totals(term, batch.get("weights"))
    preds_tangent, _ = compute_weighted_totals(
        term_derivative * direction["preds"], batch.get("weights")
    )
    weights_tangent, count_tangent = compute_weighted_totals(term, direction.get("weights", 0))
    derivatives = (preds_tangent + weights_tangent - total / count * count_tangent) / count
    if statistic == "rmse":
        derivatives /= 2 * np.sqrt(total / count)
    derivatives = np.moveaxis(np.where(count == 0, 0, derivatives), int("num_groups" in batch), 0)
    return derivatives.reshape(len(derivatives), -1).sum(1)


def check_gradients(rng, init_kwargs, arrays, static_options, statistic):
    """Checks a directional derivative, in forward and reverse mode, against float64."""
    primals = {name: arrays[name] for name in ("preds", "weights") if name in arrays}
    direction = {name: rng.random(x.shape, np.float32) for name, x in primals.items()}
    if "weights" in primals:
        direction["weights"] *= primals["weights"]  # A weight of 0 must have a tangent of 0.

    def compute_loss(primals, other_arrays):
        empty_state = jmae.init(**init_kwargs, statistic=statistic)
        state, value = jmae.forward(empty_state, **other_arrays | primals, **static_options)
        return jnp.where(state.count == 0, 0, value).sum()

    def compute_derivatives(primals, direction, other_arrays):
        _, forward_derivative = jax.jvp(
            lambda primals: compute_loss(primals, other_arrays), (primals,), (direction,)
        )
        return forward_derivative, jax.grad(compute_loss)(primals, other_arrays)

    forward_derivative, gradients = jax.jit(jax.vmap(compute_derivatives))(
        primals, direction, arrays
    )
    products = (np.float64(gradients[name]) * direction[name] for name in primals)
    reverse_derivative = sum(x.reshape(len(x), -1).sum(1) for x in products)
    expected = compute_exact_derivatives(
        make_reference_arguments(init_kwargs, arrays, static_options), direction, statistic
    )
    scale = math.prod(init_kwargs["num_outputs"]) * init_kwargs.get("num_groups", 1)
    for actual in (forward_derivative, reverse_derivative):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5 * scale)


def check_seed(seed):
    rng = np.random.default_rng(seed)
    test_case, statistic = draw_test_case(rng), STATISTICS[seed % 3]
    check_updates(rng, *test_case)
    check_vmap(*test_case, statistic)
    check_gradients(rng, *test_case, statistic)


@pytest.mark.parametrize("seed", [*range(16), *map(mark_slow, range(16, 60))])
def test_every_execution_mode_agrees_with_float64(seed):
    check_seed(seed)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerator_kernels_agree_with_float64(platform):
    with use_platform_kernels(platform):
        for seed in range(6):
            check_seed(seed)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("option", ["weights", "mask"])
def test_vmap_over_many_weighted_scalars(option, shape):
    rng = np.random.default_rng(0)
    preds, selection_scores = rng.normal(size=(2, 2**13, *shape)).astype(np.float32)
    arrays = {"preds": preds, "target": 0 * preds, option: np.float32(selection_scores > 0)}
    test_case = {"num_outputs": ()}, arrays, {"output_axes": ()}
    check_vmap(*test_case, "mae")
    check_gradients(rng, *test_case, "mae")


parametrize_array_types = pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])


@parametrize_array_types
@pytest.mark.parametrize("column_count", [100, 1000, 10_000])
@pytest.mark.parametrize(("statistic", "error"), [("rmse", 1e18), ("mae", 1e37), ("bias", -1e37)])
def test_small_weights_keep_a_large_sum_in_range(statistic, error, column_count, to_array):
    errors = np.full((4, column_count), error, np.float32)
    arrays = {
        "preds": errors,
        "target": 0 * errors,
        "weights": np.full(4, 0.25 / column_count, "f"),
    }
    state = jmae.update(jmae.init(statistic=statistic), **jax.tree.map(to_array, arrays))
    assert_agrees({statistic: state}, **arrays)


@parametrize_array_types
@pytest.mark.parametrize("column_count", [1, 100, 10_000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_subnormal_weight_is_treated_as_zero(dtype, column_count, to_array):
    errors, weights = np.repeat([[np.nan], [1]], column_count, 1), np.array([1e-40, 1], dtype)
    arrays = {"preds": to_array(errors), "target": np.zeros(errors.shape), "weights": weights}
    assert jmae.mean_absolute_error(**arrays) == 1
    assert jmae.mean_absolute_error(**arrays, num_groups=1, groups=[7, 0]) == 1


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, flush=True)
        check_seed(seed)
        jax.clear_caches()
