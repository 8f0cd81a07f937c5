"""Tests that no large batch allocates a temporary of the inputs' size."""

import math

import jax
import jax.numpy as jnp
import pytest
from helpers import make_mesh
from jax.sharding import NamedSharding, PartitionSpec

import jmae

SIZE = 2**24 - 3

# case_name: (shape, init_kwargs, option_shapes, static_options)
CASES = {
    "no options": ((SIZE,), {}, {}, {}),
    "no options, rank 5": ((12, 31, 64, 100, 7), {}, {}, {}),
    "mask": ((SIZE,), {}, {"mask": (SIZE,)}, {}),
    "sample mask": ((SIZE // 301, 301), {}, {"mask": (SIZE // 301,)}, {}),
    "narrow sample mask": ((SIZE // 3, 3), {}, {"mask": (SIZE // 3,)}, {}),
    "weights": ((SIZE,), {}, {"weights": (SIZE,), "mask": (SIZE,)}, {}),
    "latitude weights": (
        (8, 10, 13, 121, 133),
        {"num_outputs": (10, 13)},
        {"weights": (1, 1, 1, 121, 1)},
        {"output_axes": (1, 2)},
    ),
    "missing": ((4099, 4093), {}, {}, {"skip_missing": True}),
    "3 outputs": ((SIZE // 3, 3), {"num_outputs": 3}, {}, {}),
    "1000 outputs": (
        (SIZE // 1000, 1000),
        {"num_outputs": 1000},
        {"mask": (SIZE // 1000, 1000)},
        {},
    ),
    "16 groups": ((SIZE,), {"num_groups": 16}, {"groups": (SIZE,)}, {}),
    "1024 groups": ((SIZE,), {"num_groups": 1024}, {"groups": (SIZE,)}, {}),
    "groups of rows": (
        (SIZE // 3, 3),
        {"num_groups": 9, "num_outputs": 3},
        {"groups": (SIZE // 3,)},
        {},
    ),
}


OPERATIONS = {
    "update": lambda state, **batch: jmae.update(state, **batch),
    "sum only": lambda state, **batch: jmae.update(state, **batch).sum,
    "gradient only": lambda state, preds, **batch: jax.grad(
        lambda preds: jmae.forward(state, preds, **batch)[1].sum()
    )(preds),
}


@pytest.mark.parametrize("case_name", CASES)
@pytest.mark.parametrize(
    ("operation_name", "dtype"),
    [
        *((operation_name, "float32") for operation_name in OPERATIONS),
        ("update", "bfloat16"),
        ("update", "uint8"),
    ],
)
@pytest.mark.slow
def test_temporaries_stay_under_5_percent_of_the_inputs(case_name, operation_name, dtype):
    shape, init_kwargs, option_shapes, static_options = CASES[case_name]
    sharding = NamedSharding(make_mesh(d=1), PartitionSpec())
    dtypes = {
        "preds": dtype,
        "target": dtype,
        "mask": bool,
        "weights": "float32",
        "groups": "int32",
    }
    arrays = {
        key: jax.ShapeDtypeStruct(array_shape, jnp.dtype(dtypes[key]), sharding=sharding)
        for key, array_shape in {"preds": shape, "target": shape, **option_shapes}.items()
    }
    run_step = jax.jit(
        lambda state, arrays: OPERATIONS[operation_name](state, **arrays, **static_options)
    )
    memory = run_step.lower(jmae.init(**init_kwargs), arrays).compile().memory_analysis()
    input_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays.values())
    assert memory.temp_size_in_bytes < 0.05 * input_bytes


def test_vmap_of_small_batches_allocates_no_large_temporary():
    sharding = NamedSharding(make_mesh(d=1), PartitionSpec())
    abstract_array = jax.ShapeDtypeStruct((2000, 3000), jnp.float32, sharding=sharding)
    mapped_mae = jax.vmap(lambda p, t: jmae.mean_absolute_error(p, t, mask=t > 0))
    memory = jax.jit(mapped_mae).lower(abstract_array, abstract_array).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.2 * 2 * 4 * math.prod(
        abstract_array.shape
    )  # Includes the mask.


@pytest.mark.parametrize("statistic", ["mae", ("mae", "rmse", "bias")])
@pytest.mark.parametrize("row_count", [300, 384, 1000, 2048, 9000])
def test_vmap_with_outputs_keeps_temporaries_under_5_percent(row_count, statistic):
    sharding = NamedSharding(make_mesh(d=1), PartitionSpec())
    batches = jax.ShapeDtypeStruct((500, row_count, 3), jnp.float32, sharding=sharding)
    update_members = jax.jit(jax.vmap(jmae.update, (None, 0, 0)))
    compiled = update_members.lower(jmae.init(3, statistic=statistic), batches, batches).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.05 * 2 * 4 * batches.size
