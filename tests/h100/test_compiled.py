"""Tests of the HLO that XLA compiles for H100s. `python3 run.py h100` runs them."""

import math
import re

import compiled
import jax
import pytest
from cases import FORMS, GROUPS, MASK, NO_OPTIONS, OUTPUTS, STATISTICS, Case, make_grouped_case

import jmae

ODD_SIZE = 9_999_991
GROUPED_CASES = [
    *map(make_grouped_case, (2, 21, 5000, 100_000)),
    *(
        Case(
            f"{num_groups:,} groups, all options",
            dtype="bfloat16",
            mask_axes=(0,),
            weight_axes=(0,),
            group_axes=(0,),
            num_groups=num_groups,
            skip_missing=True,
        )
        for num_groups in (2, 100_000)
    ),
    Case("groups of pixels", (-1, 97, 131), group_axes=(0, 1, 2), num_groups=19),
]
BOOTSTRAP_CASES = [
    NO_OPTIONS,
    MASK,
    *map(make_grouped_case, (2, 16, 1000)),
    Case("groups within samples", (-1, 48), group_axes=(0, 1), num_groups=8),
]


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def test_measure_cost_detects_a_temporary():
    def compute_cumulative_sum(_, arrays):
        return jax.numpy.cumsum(jax.numpy.abs(arrays["preds"] - arrays["target"]))[::2].sum()

    arrays = NO_OPTIONS.make_abstract_arrays(ODD_SIZE)
    cost = compiled.measure_cost(compute_cumulative_sum, None, arrays)
    assert cost.traffic_ratio > 1.5
    assert cost.temporary_ratio > 0.4


@parametrize_cases(FORMS + GROUPED_CASES)
@pytest.mark.parametrize("size", [2**24, ODD_SIZE, 2**28 - 57])
def test_one_device_reads_the_batch_once(case, size):
    jmae_cost, jnp_cost = compiled.measure_update(case, size)
    assert jmae_cost.traffic_ratio < 1.2
    assert jmae_cost.temporary_ratio < 0.05
    # Separate kernels round and add the sums of the blocks.
    assert case.group_axes or jmae_cost.kernel_count <= jnp_cost.kernel_count + 3


@parametrize_cases([NO_OPTIONS, MASK, OUTPUTS, *GROUPED_CASES, GROUPS])
@pytest.mark.parametrize("use_shard_map", [False, True], ids=["jit", "axis_name"])
def test_four_devices_use_one_collective(case, use_shard_map):
    jmae_cost, _ = compiled.measure_update(case, 4 * ODD_SIZE, 4, use_shard_map)
    ((opcode, element_count),) = jmae_cost.collectives
    assert opcode == "all-reduce"
    assert element_count < 12 * (case.num_groups or 3)
    assert jmae_cost.traffic_ratio < 1.5
    assert jmae_cost.temporary_ratio < (0.1 if case.num_groups == 100_000 else 0.05)
    assert case.group_axes or not use_shard_map or jmae_cost.kernel_count <= 8


@parametrize_cases([case for case in FORMS if case.dtype == "float32"])
@pytest.mark.parametrize("size", [2**24, ODD_SIZE])
def test_a_gradient_alone_does_not_sum_the_errors(case, size):
    jmae_cost, jnp_cost = compiled.measure_gradient(case, size)
    # One scatter computes the sum and the count, so XLA cannot eliminate the unused sum.
    max_traffic_ratio = 2.7 if case.group_axes else max(1.7, jnp_cost.traffic_ratio * 1.01)
    assert jmae_cost.traffic_ratio < max_traffic_ratio
    assert jmae_cost.temporary_ratio < 0.05


@pytest.mark.parametrize("device_count", [1, 4])
def test_a_tree_is_read_once_and_uses_one_collective(device_count):
    cases = {"a": MASK, "b": OUTPUTS, "c": GROUPS}

    def update_states(states, batches):
        names = ("preds", "target", "mask", "groups")
        arguments = {name: {key: batches[key].get(name) for key in cases} for name in names}
        return jmae.update(states, **arguments, axis_name="d")

    states = {key: jax.eval_shape(case.init_state) for key, case in cases.items()}
    batches = {
        key: case.make_abstract_arrays(ODD_SIZE, device_count) for key, case in cases.items()
    }
    cost = compiled.measure_cost(update_states, states, batches, device_count, use_shard_map=True)
    assert cost.traffic_ratio < 1.1
    assert cost.temporary_ratio < 0.05
    assert len(cost.collectives) == (device_count > 1)


@parametrize_cases(BOOTSTRAP_CASES)
@pytest.mark.parametrize("size", [8192, 65_540])
def test_a_bootstrap_communicates_only_its_totals(case, size):
    (cost,) = compiled.measure_bootstrap(case, size, 1000, 4)
    assert {opcode for opcode, _ in cost.collectives} == {"all-reduce"}
    assert sum(size for _, size in cost.collectives) < 6000 * (case.num_groups or 1)
    arrays = case.make_abstract_arrays(size).values()
    input_bytes = sum(array.size * array.dtype.itemsize for array in arrays) / 4
    assert cost.temporary_ratio * input_bytes < 200 * 2**20


@parametrize_cases([NO_OPTIONS, MASK, OUTPUTS])
@pytest.mark.parametrize("device_count", [1, 4])
def test_three_statistics_share_their_passes_and_one_collective(case, device_count):
    def update_states(states, arrays):
        return jmae.update(states, **arrays, axis_name="d")

    states = jax.eval_shape(lambda: jmae.init(case.output_shape, statistic=STATISTICS))
    arrays = case.make_abstract_arrays(ODD_SIZE, device_count)
    cost = compiled.measure_cost(update_states, states, arrays, device_count, use_shard_map=True)
    assert cost.traffic_ratio < 1.15
    assert len(cost.collectives) == (device_count > 1)


@parametrize_cases(
    [case for case in FORMS if case.dtype == "float32" and math.prod(case.output_shape) < 1000]
)
def test_three_statistics_add_little_memory_traffic(case):
    mae_cost, statistics_cost = compiled.measure_statistics(case, 14_000_003)
    assert statistics_cost.traffic_ratio < 1.15 * mae_cost.traffic_ratio
    assert statistics_cost.temporary_ratio < 0.05


@parametrize_cases([case for case in FORMS if not case.group_axes])
@pytest.mark.parametrize("size", [2**24, ODD_SIZE, 2**28 - 57])
def test_float64_arrays_are_small(case, size):
    jmae_cost, _ = compiled.measure_update(case, size)
    assert jmae_cost.float64_ratio <= 0.01


@parametrize_cases([NO_OPTIONS, MASK, OUTPUTS])
@pytest.mark.parametrize("use_shard_map", [False, True], ids=["jit", "axis_name"])
def test_float64_arrays_are_small_on_four_devices(case, use_shard_map):
    jmae_cost, _ = compiled.measure_update(case, 4 * ODD_SIZE, 4, use_shard_map)
    assert jmae_cost.float64_ratio <= 0.01


def test_measure_cost_detects_float64():
    def sum_in_float64(_, arrays):
        with jax.enable_x64():
            return arrays["preds"].astype(float).sum().astype("float32")

    arrays = NO_OPTIONS.make_abstract_arrays(ODD_SIZE)
    assert compiled.measure_cost(sum_in_float64, None, arrays).float64_ratio >= 1


@pytest.mark.parametrize("num_groups", [2, 16, 32])
@pytest.mark.parametrize("size", [2**24, ODD_SIZE])
@pytest.mark.parametrize("axes", [None, (0,)], ids=["no options", "mask and weights"])
def test_the_tpu_kernel_reads_few_groups_in_a_few_passes(num_groups, size, axes):
    case = Case("", mask_axes=axes, weight_axes=axes, group_axes=(0,), num_groups=num_groups)
    jmae_cost, _ = compiled.measure_tpu_kernels(case, size)
    assert jmae_cost.traffic_ratio < 8


def test_the_tpu_kernel_reads_few_groups_in_a_few_passes_for_three_statistics():
    _, statistics_cost = compiled.measure_tpu_kernels(GROUPS, ODD_SIZE, compiled.measure_statistics)
    assert statistics_cost.traffic_ratio < 8


NARROW_HLO_DTYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    **{
        name: name.replace("float", "f").replace("_", "")
        for name in dir(jax.numpy)
        if name.startswith(("float8_", "float4_"))
    },
}


def compile_to_hlo(function, dtype="float32"):
    sharding = jax.NamedSharding(compiled.get_h100_mesh(1), jax.P())
    argument = jax.ShapeDtypeStruct([ODD_SIZE], dtype, sharding=sharding)
    return jax.jit(function).lower(argument).compile().as_text()


def has_cast(hlo_text, hlo_dtype):
    return re.search(rf"= {hlo_dtype}\[[\d,]+\]\S* convert\(", hlo_text) is not None


def test_xla_removes_a_narrowing_cast_from_plain_jnp():
    assert not has_cast(compile_to_hlo(lambda x: abs(x.astype("bfloat16") - x).mean()), "bf16")


@pytest.mark.parametrize("dtype", NARROW_HLO_DTYPES)
@pytest.mark.parametrize("order", [1, -1], ids=["preds", "target"])
def test_a_narrowing_cast_is_preserved(dtype, order):
    hlo_text = compile_to_hlo(lambda x: jmae.mean_absolute_error(*(x.astype(dtype), x)[::order]))
    assert has_cast(hlo_text, NARROW_HLO_DTYPES[dtype])


def test_a_narrowing_cast_is_preserved_in_weights_gradients_and_from_float64():
    def compute_loss(target, values):
        return jmae.mean_absolute_error(values.astype("bfloat16"), target)

    assert has_cast(compile_to_hlo(lambda x: jax.grad(compute_loss)(x, x)), "bf16")
    hlo_text = compile_to_hlo(
        lambda x: jmae.mean_absolute_error(x, -x, weights=x.astype("float16"))
    )
    assert has_cast(hlo_text, "f16")
    with jax.enable_x64():
        hlo_text = compile_to_hlo(lambda x: jmae.mean_absolute_error(x.astype("f"), x), "float64")
    assert has_cast(hlo_text, "f32")


def test_a_narrowing_cast_costs_no_memory_traffic():
    def compute_rounding_error(_, values):
        return jmae.mean_absolute_error(values.astype("bfloat16"), values)

    values = NO_OPTIONS.make_abstract_arrays(ODD_SIZE)["preds"]
    assert compiled.measure_cost(compute_rounding_error, None, values).traffic_ratio < 1.05
