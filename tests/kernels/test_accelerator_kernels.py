"""Tests the GPU and TPU kernels, run on the current backend and lowered for their platforms."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    STATISTICS,
    assert_agrees,
    assert_close,
    assert_totals,
    compute_reference_totals,
    make_batch_with_all_options,
    make_mesh,
    use_platform_kernels,
)
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jmae


@pytest.fixture(params=["cuda", "tpu"], ids=["gpu", "tpu"])
def accelerator(request):
    with use_platform_kernels(request.param):
        yield


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("num_groups", [None, 2, 100_000])
def test_long_run_of_equal_values_does_not_drift(num_groups):
    tenths = jnp.full(2**20 + 3, 0.1)
    groups = num_groups and jnp.ones(len(tenths), int)
    state = jmae.init(num_groups=num_groups)
    state = jmae.update(state, tenths, 0 * tenths, weights=7 * tenths, groups=groups)
    assert_close([x.sum() / len(tenths) for x in state.totals()], [0.07, 0.7])


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("size", [10, 50_000])
def test_nan_or_inf_affects_only_its_group(size):
    ids = jnp.arange(size) % 5 - 1
    preds = jnp.ones(size).at[:4].set(jnp.array([np.nan, np.nan, 1, np.inf]))
    values = jmae.mean_absolute_error(preds, jnp.zeros(size), num_groups=5, groups=ids)
    assert_close(values, [np.nan, 1, np.inf, 1, np.nan])
    assert_close(jmae.mean_absolute_error(preds[2:], jnp.zeros(size - 2)), np.inf)
    for invalid_id in (-2, 5):
        values = jmae.mean_absolute_error(ids, ids, num_groups=5, groups=ids.at[0].set(invalid_id))
        assert np.isnan(values).all()


@pytest.mark.usefixtures("accelerator")
def test_empty_batch_sums_to_zero():
    init_kwargs, arrays, static_options = make_batch_with_all_options(0)
    assert_totals(
        jmae.update(jmae.init(**init_kwargs), **jax.device_put(arrays), **static_options),
        np.zeros((2, 3, 4)),
    )


@pytest.mark.usefixtures("accelerator")
def test_kernels_under_shard_map_and_sharded_jit():
    init_kwargs, arrays, static_options = make_batch_with_all_options(4000)

    def run_step(arrays, **extra_options):
        return jmae.update(
            jmae.init(**init_kwargs, statistic=STATISTICS),
            **arrays,
            **static_options,
            **extra_options,
        )

    mapped_step = jax.shard_map(
        lambda x: run_step(x, axis_name="d"), mesh=make_mesh(d=4), in_specs=P("d"), out_specs=P()
    )
    for function, axis_type in [
        (mapped_step, AxisType.Auto),
        (run_step, AxisType.Auto),
        (run_step, AxisType.Explicit),
    ]:
        sharded_arrays = jax.device_put(
            arrays, jax.NamedSharding(make_mesh(axis_type, d=4), P("d"))
        )
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            compiled = jax.jit(function).lower(sharded_arrays).compile()
        assert_agrees(compiled(sharded_arrays), **arrays, **init_kwargs, **static_options)
        gathered_shapes = re.findall(r"\[([\d,]*)\]\S* all-(?:gather|to-all)", compiled.as_text())
        assert all(np.prod(list(map(int, x.split(",")))) < 500 for x in gathered_shapes)


def lower_to_mlir(function, *args, platform):
    return jax.export.export(jax.jit(function), platforms=[platform])(*args).mlir_module()


def lower_all_forms(row_count, platform):
    """Returns the MLIR, for `platform`, of a program that uses every form of update and merge."""
    init_kwargs, arrays, static_options = make_batch_with_all_options(row_count)
    metric = jmae.Metric(groups={"a": [3, 5, 10**6], "b": range(2)}, period=360)

    def evaluate_batch(arrays):
        preds, target, ids = arrays["preds"], arrays["target"], arrays["groups"]
        key = jax.random.wrap_key_data(jnp.zeros(2, jnp.uint32))

        def compute_loss(preds):
            return jmae.mean_absolute_error(
                **arrays | {"preds": preds}, **init_kwargs, **static_options
            ).sum()

        gradient = jax.grad(compute_loss)(preds)
        tangent = jax.jvp(compute_loss, (preds,), (preds,))[1]
        states = [
            jmae.update(
                jmae.init(4, statistic=STATISTICS),
                (gradient + tangent).astype(jnp.bfloat16),
                target.astype("i"),
            ),
            jmae.update(jmae.init(num_groups=3), preds, target, groups=preds.astype("i")),
            jmae.merge(
                jmae.forward(jmae.init(**init_kwargs), **arrays, **static_options)[0], axis=0
            ),
            metric.update(metric.init(), preds, target, groups={"a": ids, "b": ids}),
            jmae.bootstrap.update(jmae.bootstrap.init(9), key, preds, target),
            jmae.bootstrap.update(
                jmae.bootstrap.init(9, num_groups=99), key, preds, target, groups=ids, clusters=ids
            ),
        ]
        merged = jmae.merge(states, axis_name="d")
        running_state = jmae.update(
            jmae.init(**init_kwargs), **arrays, **static_options, axis_name="d"
        )
        return merged, running_state, lax.psum(states[0], "d"), jmae.bootstrap.interval(merged[-1])

    mapped_function = jax.shard_map(
        evaluate_batch, mesh=make_mesh(d=4), in_specs=P("d"), out_specs=P()
    )
    return lower_to_mlir(mapped_function, jax.tree.map(jnp.asarray, arrays), platform=platform)


def find_64_bit_operations(mlir_text):
    """Returns the operations with 64-bit types. Attributes, such as axis numbers, are ignored."""
    lines = (re.sub(r"<\{.*?\}>|\{.*?\}|loc\(.*", "", line) for line in mlir_text.splitlines())
    return [line for line in lines if re.search(r"tensor<[^>]*[fi]64", line)]


@pytest.mark.parametrize("row_count", [8, 8192], ids=["small", "large"])
@pytest.mark.slow
def test_tpu_program_has_no_64_bit_data_with_x64_off(row_count):
    assert find_64_bit_operations(lower_all_forms(row_count, "tpu")) == []
    assert find_64_bit_operations(lower_all_forms(row_count, "cuda"))  # Positive control.


@pytest.mark.slow
def test_tpu_program_has_no_64_bit_bitcast_with_x64_on():
    with jax.enable_x64():
        wide_operations = find_64_bit_operations(lower_all_forms(8192, "tpu"))
    assert wide_operations
    assert [line for line in wide_operations if "bitcast_convert" in line] == []


def test_only_the_count_of_a_large_batch_is_64_bit_on_a_tpu():
    def run_step(preds, mask):
        return jmae.update(jmae.init(), preds, -preds, mask=mask)

    abstract_batch = [jax.ShapeDtypeStruct((2**16, 2**15), dtype) for dtype in (jnp.float32, bool)]
    wide_operations = "\n".join(
        find_64_bit_operations(lower_to_mlir(run_step, *abstract_batch, platform="tpu"))
    )
    assert "i64" in wide_operations
    assert not re.search(r"x\d+xf64", wide_operations)


@pytest.mark.parametrize("row_count", [8, 4000])
def test_other_platforms_use_the_generic_32_bit_reduction(row_count):
    init_kwargs, arrays, static_options = make_batch_with_all_options(row_count)

    def run_step(arrays):
        ungrouped = jmae.update(jmae.init(), arrays["preds"], 0 * arrays["preds"])
        return jmae.update(jmae.init(**init_kwargs), **arrays, **static_options), ungrouped

    with use_platform_kernels("default"):
        grouped, _ = jax.jit(run_step)(arrays)
        mlir_text = lower_to_mlir(run_step, jax.device_put(arrays), platform="cpu")
    assert_totals(
        grouped, compute_reference_totals(**arrays, **init_kwargs, **static_options), rtol=1e-5
    )
    assert find_64_bit_operations(mlir_text) == []
    assert "stablehlo.sort" not in mlir_text
    reducers = re.findall(r"stablehlo.reduce\(.*", mlir_text)
    assert reducers
    assert all(" applies " in reducer for reducer in reducers)  # Each has one operation.
