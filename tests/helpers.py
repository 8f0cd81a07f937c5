"""The float64 reference implementation, and the utilities that several test modules share."""

import contextlib
import importlib.util
import math
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jmae

ROOT = Path(__file__).parent.parent


def compute_reference_totals(
    preds,
    target,
    num_outputs=1,
    *,
    num_groups=None,
    mask=None,
    weights=None,
    groups=None,
    output_axes=None,
    skip_missing=False,
    period=None,
    statistic="mae",
):
    """Returns `(sum, count)` in NumPy float64. It shares no code with jmae."""
    preds, target = np.asarray(preds), np.asarray(target)
    wide_dtype = np.complex128 if "c" in (preds.dtype.kind, target.dtype.kind) else np.float64
    preds, target = preds.astype(wide_dtype), target.astype(wide_dtype)

    def broadcast_option(option, default):
        option = np.asarray(default if option is None else option).astype(np.float64)
        return np.broadcast_to(option.T, preds.T.shape).T

    weight = np.where(broadcast_option(mask, 1) != 0, broadcast_option(weights, 1), 0)
    if skip_missing:
        weight = np.where(np.isnan(target), 0, weight)
    with np.errstate(invalid="ignore"):
        error = preds - target
        if period:
            remainder = abs(error) % period
            error = np.sign(error) * np.where(remainder > period / 2, remainder - period, remainder)
        error = {"mae": abs(error), "rmse": abs(error) ** 2, "bias": error.real}[statistic]
        error = np.where(weight != 0, error * weight, 0)

    output_shape = num_outputs
    if not isinstance(num_outputs, tuple):
        output_shape = () if num_outputs == 1 else (num_outputs,)
    retained_axes = (
        range(-len(output_shape), 0) if output_axes is None else np.atleast_1d(output_axes)
    )
    flat_indices = broadcast_option(groups, 0).astype(int)
    has_group = flat_indices >= 0
    for axis, size in zip(retained_axes, output_shape, strict=True):
        flat_indices = flat_indices * size + np.indices(preds.shape, sparse=True)[int(axis)]
    result_shape = output_shape if num_groups is None else (num_groups, *output_shape)
    result_count = math.prod(result_shape)
    return tuple(
        np.bincount(flat_indices[has_group], x[has_group], result_count).reshape(result_shape)
        for x in (error, weight)
    )


def compute_reference(*args, **kwargs):
    total, count = compute_reference_totals(*args, **kwargs)
    with np.errstate(invalid="ignore"):
        return np.sqrt(total / count) if kwargs.get("statistic") == "rmse" else total / count


def assert_close(actual, expected, rtol=1e-6):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=rtol)


def assert_totals(state, expected, rtol=1e-6):
    for actual_total, expected_total in zip(state.totals(), expected, strict=True):
        assert_close(actual_total, expected_total, rtol)


STATISTICS = ("mae", "rmse", "bias")
parametrize_statistics = pytest.mark.parametrize("statistic", STATISTICS)


def assert_agrees(states, *args, **kwargs):
    """Checks each state in the dict `states` against the float64 reference.

    The tolerance of a bias is relative to the MAE, because signed errors cancel.
    """
    assert states
    for statistic, state in states.items():
        expected = compute_reference(*args, **kwargs, statistic=statistic)
        scale = compute_reference(*args, **kwargs) if statistic == "bias" else expected
        total, count = state.totals()
        assert_close(count, compute_reference_totals(*args, **kwargs)[1])
        with np.errstate(invalid="ignore"):
            from_totals = np.sqrt(total / count) if statistic == "rmse" else total / count
        for actual in (np.asarray(jmae.compute(state)), from_totals):
            is_finite = np.isfinite(expected)
            np.testing.assert_array_equal(*(np.where(is_finite, 0, x) for x in (actual, expected)))
            with np.errstate(invalid="ignore"):
                is_close = abs(actual - expected) <= 1e-6 * scale
            assert (is_close | ~is_finite).all(), (statistic, actual, expected)


def make_mesh(axis_type=AxisType.Auto, **axis_sizes):
    devices = jax.devices("cpu")[: math.prod(axis_sizes.values())]
    return jax.make_mesh(
        tuple(axis_sizes.values()),
        tuple(axis_sizes),
        (axis_type,) * len(axis_sizes),
        devices=devices,
    )


def make_normal_array(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def make_batch_with_all_options(rows, columns=4, seed=0):
    """Returns `(init_kwargs, arrays, static_options)` for a batch of shape `(rows, columns, 4)`."""
    rng = np.random.default_rng(seed)
    shape = (rows, columns, 4)
    arrays = {
        "preds": make_normal_array(*shape, seed=seed),
        "target": np.where(
            rng.random(shape) < 0.1, np.nan, make_normal_array(*shape, seed=seed + 1)
        ),
        "mask": rng.random((rows, columns)) < 0.8,
        "weights": rng.random((rows, 1, 4), np.float32),
        "groups": rng.integers(-1, 3, rows, np.int32),
    }
    init_kwargs = {"num_outputs": columns, "num_groups": 3}
    return init_kwargs, arrays, {"output_axes": 1, "skip_missing": True}


def add_errors(state, errors, **options):
    """Updates `state` with `errors` as the predictions and a target of zeros."""
    return jmae.update(state, errors, 0 * errors, **options)


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


MAP_KINDS = ["vmap", "pmap", "shard_map", "unchecked shard_map"]
parametrize_maps = pytest.mark.parametrize("map_kind", MAP_KINDS)


def run_on_devices(map_kind, function, *trees):
    """Maps `function` over four devices, splitting the rows of `trees`, and stacks the results.

    `map_kind` is one of `MAP_KINDS`. The mapped axis is named "d".
    """
    trees = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), trees)
    if map_kind == "vmap":
        return jax.vmap(function, axis_name="d")(*trees)
    if map_kind == "pmap":
        return jax.pmap(function, "d", devices=jax.devices("cpu"))(*trees)

    def run_on_shard(*trees):
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], trees)))

    mapped_function = jax.shard_map(
        run_on_shard,
        mesh=make_mesh(d=4),
        in_specs=P("d"),
        out_specs=P("d"),
        check_vma=map_kind == "shard_map",
    )
    return jax.jit(mapped_function)(*trees)


def get_member(stack, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], stack)


def get_last_member(stack):
    return get_member(stack, -1)


@contextlib.contextmanager
def use_platform_kernels(platform):
    """Runs the kernels of `platform` on the current backend, and checks that one was called."""
    kernel_calls = []

    def dispatch_kernel(batch, **kernels):
        kernel_calls.append(platform)
        return kernels[platform](batch)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(jax.lax, "platform_dependent", dispatch_kernel)
        jax.clear_caches()
        yield
    jax.clear_caches()
    assert kernel_calls, f"No {platform!r} kernel was called. Pass JAX arrays, not host data."


@contextlib.contextmanager
def record_compilations():
    """Yields a list that receives one entry for each XLA compilation."""
    compilations = []

    def record_event(event, *_, **details):
        if event.endswith("backend_compile_duration"):
            compilations.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def require_packages(*package_names):
    """Skips the test unless the packages that its subprocess imports are installed."""
    for package_name in package_names:
        if importlib.util.find_spec(package_name) is None:
            pytest.skip(f"No module named {package_name!r}")


def run_workers(script, rendezvous_address, **environment):
    """Runs `script` in two processes, with `rendezvous_address` and the rank as arguments."""
    import_path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.getenv("PYTHONPATH")]))
    workers = [
        subprocess.Popen(
            [sys.executable, script, rendezvous_address, str(rank)],
            env=os.environ | {"PYTHONPATH": import_path} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("all checks passed" in output for output in outputs), "\n".join(outputs)


DTYPES = [
    "bool", "int4", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64",
    "float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64",
    "complex64", "complex128",
]  # fmt: skip


def make_edge_values(dtype_name):
    """Returns the extremes of a dtype, and adjacent values that are equal in a narrower dtype."""
    dtype = jnp.dtype(dtype_name)
    if dtype_name == "bool":
        return np.array([False, True])
    centers = [0, 1, 255, 257, 2**24, 2**31, 2**32, 2**53, 2**62]
    centers += [-center for center in centers[1:]]
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
        candidates = {center + offset for center in centers for offset in (-1, 0, 1)} | {low, high}
        return np.array([x for x in sorted(candidates) if low <= x <= high], dtype)
    max_value, eps = min(float(jnp.finfo(dtype).max), 1e30), float(jnp.finfo(dtype).eps)
    candidates = [center * (1 + offset) for center in centers for offset in (-eps, 0, eps)]
    candidates += [max_value, -max_value]
    values = np.array([x for x in candidates if abs(x) <= max_value], dtype)
    return np.append(values, dtype.type(3 + 4j)) if dtype.kind == "c" else values


def compute_exact_distance(a, b):
    a, b = a.item(), b.item()
    return abs(complex(Fraction(a.real) - Fraction(b.real), a.imag - b.imag))
