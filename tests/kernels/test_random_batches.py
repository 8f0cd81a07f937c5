"""Seeded property tests of the kernels. HYPOTHESIS_PROFILE=long draws 1,000 examples."""

import math

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    STATISTICS,
    assert_agrees,
    compute_reference_totals,
    make_mesh,
    mark_slow,
    use_platform_kernels,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import jmae

DTYPES = ["float32", "bfloat16", "float16", "uint8", "int32", "bool", "complex64"]
parametrize_sizes = pytest.mark.parametrize(
    "is_large", [False, mark_slow(True)], ids=["small", "large"]
)


@st.composite
def draw_test_case(draw, is_large):
    """Draws `(init_kwargs, arrays, static_options)`, with NaN in masked elements."""
    if is_large:
        shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 7]), min_size=1, max_size=4))
        shape[draw(st.integers(0, len(shape) - 1))] = draw(st.sampled_from([3, 64, 67, 130]))
        size = draw(st.sampled_from([3, 10, 40])) * 2**13 // math.prod(shape)
        shape.insert(draw(st.integers(0, len(shape))), size + draw(st.integers(2, 5)))
    else:
        # XLA sums axes of length 32 or less sequentially, so several such axes are the worst case.
        short_axes = [(8, 24, 20), (32, 12, 8), (7, 31, 32), (5, 1, 9, 12, 13), (3, 2), (7,)]
        shape = draw(st.permutations(draw(st.sampled_from(short_axes))))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))

    is_constant = not draw(st.booleans())  # Equal values accumulate rounding errors of one sign.

    def draw_option_shape():
        if draw(st.booleans()):
            return shape[: draw(st.integers(0, len(shape)))]
        return [size if draw(st.booleans()) else 1 for size in shape]

    def draw_values():
        dtype = jnp.dtype(draw(st.sampled_from(DTYPES)))
        float64_values = rng.random(shape) * 100 * (rng.random(shape) < 0.9)
        float64_values = (
            np.full(shape, rng.choice([0.1, 7.3, 41.7])) if is_constant else float64_values
        )
        return (float64_values * (1 + 1j) if dtype.kind == "c" else float64_values).astype(dtype)

    has_outputs = shape[1:] and draw(st.booleans())
    retained_axes = (
        draw(st.lists(st.integers(1, len(shape) - 1), unique=True)) if has_outputs else []
    )
    init_kwargs = {"num_outputs": tuple(shape[axis] for axis in retained_axes)}
    static_options = {"output_axes": tuple(retained_axes), "skip_missing": draw(st.booleans())}
    arrays = {"preds": draw_values(), "target": draw_values()}
    if draw(st.booleans()):
        arrays["mask"] = np.asarray(rng.random(draw_option_shape()) < 0.8)
        if arrays["preds"].dtype == np.float32:
            arrays["preds"] = np.where(arrays["mask"].T, arrays["preds"].T, np.nan).T
    if draw(st.booleans()):
        weights = np.maximum(rng.random(draw_option_shape(), np.float32) * 5 - 1, 0)
        weights = np.where(weights < 1.5, 0.1, 0.9) if is_constant else weights
        arrays["weights"] = weights.astype(draw(st.sampled_from(["float32", "uint8", "float16"])))
    if draw(st.booleans()):
        init_kwargs["num_groups"] = draw(st.sampled_from([1, 3, 40, 5000]))
        ids_shape = shape if draw(st.booleans()) else draw_option_shape()
        init_kwargs["num_groups"] = min(
            init_kwargs["num_groups"], 1 + 2**17 // math.prod(init_kwargs["num_outputs"])
        )
        id_limit = min(2, init_kwargs["num_groups"]) if is_constant else init_kwargs["num_groups"]
        arrays["groups"] = rng.integers(-1, id_limit, ids_shape, np.int16)
    if "c" not in {arrays[x].dtype.kind for x in ("preds", "target")}:
        static_options["period"] = draw(st.sampled_from([None, None, None, 24, 2 * math.pi]))
    if static_options["skip_missing"] and jnp.issubdtype(arrays["target"].dtype, jnp.inexact):
        arrays["target"][rng.random(shape) < 0.1] = np.nan
    return init_kwargs, arrays, static_options


def draw_statistics(draw, arrays):
    """Draws a subset of the statistics, as each number of statistics compiles to other code."""
    is_complex = any(np.iscomplexobj(array) for array in arrays.values())
    statistics = draw(st.permutations(("mae", "rmse") if is_complex else STATISTICS))
    return statistics[: draw(st.sampled_from([3, 1, 2, 3]))]


def put_preds_on_device(arrays):
    return arrays | {"preds": jax.device_put(arrays["preds"])}


def draw_memory_order(draw, array):
    order = draw(st.permutations(range(array.ndim)))
    permuted = np.asarray(array.transpose(order), order="C").transpose(
        np.argsort(order).astype(int)
    )
    return permuted[::-1].copy("K")[::-1] if array.ndim and draw(st.booleans()) else permuted


def draw_masked_arrays(draw, arrays):
    """Returns masked arrays with invalid masked values, and the equivalent unmasked arrays."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    masked_arrays = dict(arrays)
    unmasked_arrays = dict(arrays)
    is_included = np.ones(arrays["preds"].shape, bool)
    for name in draw(st.lists(st.sampled_from(sorted(arrays)), unique=True)):
        array = arrays[name]
        is_masked = np.asarray(rng.random(array.shape) < 0.2)
        invalid_value = np.array(-99).astype(array.dtype)
        masked_arrays[name] = np.ma.array(np.where(is_masked, invalid_value, array), mask=is_masked)
        is_included = (is_included.T & ~is_masked.T).T
    unmasked_arrays["mask"] = (is_included.T & arrays.get("mask", np.True_).T).T
    return masked_arrays, unmasked_arrays


def draw_dask_array(draw, array):
    """Returns `array` as a dask array. Equal split indices, or one at an end, give empty chunks."""

    def draw_chunk_sizes(length):
        split_indices = draw(st.lists(st.sampled_from([0, 1, length // 2, length]), max_size=2))
        return tuple(np.diff([0, *sorted(split_indices), length]).tolist())

    chunks = [
        draw_chunk_sizes(length) if axis < 3 else (length,)
        for axis, length in enumerate(array.shape)
    ]
    return da.from_array(array, tuple(chunks), name=False, asarray=False)


@parametrize_sizes
@pytest.mark.parametrize("use_dask", [False, True], ids=["numpy", "dask"])
@given(data=st.data())
def test_host_data_agrees_with_float64_in_any_container_and_memory_order(is_large, use_dask, data):
    init_kwargs, arrays, static_options = data.draw(draw_test_case(is_large))
    arrays = {name: draw_memory_order(data.draw, np.asarray(x)) for name, x in arrays.items()}
    masked_arrays, unmasked_arrays = draw_masked_arrays(data.draw, arrays)
    if use_dask:
        for name in data.draw(
            st.lists(st.sampled_from(sorted(masked_arrays)), unique=True, min_size=1)
        ):
            masked_arrays[name] = draw_dask_array(data.draw, masked_arrays[name])
    states = jmae.update(
        jmae.init(**init_kwargs, statistic=draw_statistics(data.draw, arrays)),
        **masked_arrays,
        **static_options,
    )
    assert_agrees(states, **unmasked_arrays, **init_kwargs, **static_options)


@parametrize_sizes
@given(data=st.data())
def test_device_data_agrees_with_float64_for_any_batching(is_large, data):
    init_kwargs, arrays, static_options = data.draw(draw_test_case(is_large))
    row_count = len(arrays["preds"])
    split_indices = sorted(data.draw(st.lists(st.integers(0, row_count), max_size=2)))
    # The CPU kernels split axes differently if the sharding shows that there is one device.
    single_device_sharding = NamedSharding(make_mesh(d=1), PartitionSpec())
    put_on_device = data.draw(
        st.sampled_from(
            [
                put_preds_on_device,
                jax.device_put,
                lambda x: jax.device_put(x, single_device_sharding),
            ]
        )
    )
    states = jmae.init(**init_kwargs, statistic=draw_statistics(data.draw, arrays))
    for start, stop in zip([0, *split_indices], [*split_indices, row_count], strict=True):
        batch = {k: x[start:stop] if x.shape[:1] == (row_count,) else x for k, x in arrays.items()}
        states = jmae.update(states, **put_on_device(batch), **static_options)

    assert_agrees(states, **arrays, **init_kwargs, **static_options)
    if "weights" not in arrays:
        _, count = compute_reference_totals(**arrays, **init_kwargs, **static_options)
        for state in states.values():
            np.testing.assert_array_equal(state.totals()[1], count)
    if is_large:
        jax.clear_caches()


@parametrize_sizes
@pytest.mark.parametrize("platform", ["cuda", "tpu"], ids=["gpu", "tpu"])
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
@pytest.mark.slow
def test_accelerator_kernels_agree_with_float64(platform, is_large, data):
    init_kwargs, arrays, static_options = data.draw(draw_test_case(is_large))
    with use_platform_kernels(platform):
        empty_states = jmae.init(**init_kwargs, statistic=draw_statistics(data.draw, arrays))
        states = jmae.update(empty_states, **jax.device_put(arrays), **static_options)
    assert_agrees(states, **arrays, **init_kwargs, **static_options)
