"""Compiles jmae for H100s with XLA's GPU compiler, which needs no GPU, and analyses the HLO.

As a script, it prints a Markdown table of static costs. It measures no times.
"""

import math
import re
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from cases import (
    FORMS,
    GROUPS,
    LATITUDE,
    MASK,
    NO_OPTIONS,
    OUTPUTS,
    STATISTICS,
    Case,
    make_grouped_case,
)
from jax.experimental import topologies
from jax.sharding import PartitionSpec as P

import jmae

H100_DEVICE_INFO = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")
# These opcodes launch no kernel.
FREE_OPCODES = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "partition-id")
# The groups are an HLO instruction's name, type, opcode, operands and attributes.
INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", re.MULTILINE)


class Cost(NamedTuple):
    """The static cost of a compiled program on one device.

    Attributes:
        kernel_count: The number of kernel launches.
        traffic_ratio: The bytes that all kernels read and write, over the input bytes.
        temporary_ratio: The bytes of temporaries, over the input bytes.
        float64_ratio: The size of the largest float64 array, over that of the largest input.
        collectives: The opcode and the element count of each collective.
    """

    kernel_count: int
    traffic_ratio: float
    temporary_ratio: float
    float64_ratio: float
    collectives: list


@cache
def get_h100_mesh(device_count):
    """Returns a mesh of compile-only H100 devices, with the one axis "d"."""
    info = " ".join(f"{name}: {value}" for name, value in H100_DEVICE_INFO.items())
    config = f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{ {info} }}'
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{device_count}"
    )
    return jax.sharding.Mesh(np.array(topology.devices), ("d",))


def count_elements_and_bytes(hlo_type):
    """Returns the total elements and bytes of the arrays in `hlo_type`, which may be a tuple."""
    arrays = [
        (math.prod(map(int, re.findall(r"\d+", shape))), int(bits or 8))
        for bits, shape in re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[(.*?)\]", hlo_type)
    ]
    return sum(size for size, _ in arrays), sum(size * bits / 8 for size, bits in arrays)


def iterate_kernels(hlo_text, computation, default_trip_count):
    """Yields (opcode, elements read, bytes read and written) for each kernel of `computation`.

    A loop whose trip count XLA does not know is counted `default_trip_count` times.
    """
    pattern = rf"^{re.escape(computation)} [^\n]*\{{\n(.*?)^\}}"
    body = re.search(pattern, hlo_text, re.MULTILINE | re.DOTALL)[1]
    hlo_types = {}
    for name, hlo_type, opcode, operands, attributes in INSTRUCTION.findall(body):
        hlo_types[name] = hlo_type
        if opcode == "while":
            match = re.search(r'known_trip_count":\{"n":"(\d+)', attributes)
            trip_count = int(match[1]) if match else default_trip_count
            loop_body = re.search(r"body=(%[\w.-]+)", attributes)[1]
            yield from trip_count * list(iterate_kernels(hlo_text, loop_body, default_trip_count))
        elif opcode == "async-start":
            callee = re.search(r"calls=(%[\w.-]+)", attributes)[1]
            yield from iterate_kernels(hlo_text, callee, default_trip_count)
        elif opcode not in FREE_OPCODES and not opcode.endswith("-done"):
            operand_names = set(re.findall(r"%[\w.-]+", operands))
            operand_types = " ".join(hlo_types[operand] for operand in operand_names)
            elements_read, bytes_read = count_elements_and_bytes(operand_types)
            _, bytes_written = count_elements_and_bytes(hlo_type)
            yield opcode.removesuffix("-start"), elements_read, bytes_read + bytes_written


def measure_cost(step, state, arrays, device_count=1, use_shard_map=False):
    """Returns the `Cost` of `step(state, arrays)`.

    `state` is replicated, and `arrays` are sharded along axis 0.
    """
    mesh = get_h100_mesh(device_count)

    def get_partition_spec(array):
        return P("d") if array.shape[0] > 1 else P()

    def attach_sharding(array, partition_spec):
        sharding = jax.NamedSharding(mesh, partition_spec)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    if use_shard_map:
        in_specs = P(), jax.tree.map(get_partition_spec, arrays)
        step = jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=P())
    state = jax.tree.map(lambda leaf: attach_sharding(leaf, P()), state)
    arrays = jax.tree.map(lambda array: attach_sharding(array, get_partition_spec(array)), arrays)
    executable = jax.jit(step).lower(state, arrays).compile()
    hlo_text = executable.as_text()

    inputs = jax.tree.leaves(arrays)
    input_size = max(array.size for array in inputs) // device_count
    input_bytes = sum(array.size * array.dtype.itemsize for array in inputs) / device_count
    # The only loop with an unknown trip count runs once for each bit of the batch's length.
    kernels = list(iterate_kernels(hlo_text, "ENTRY", input_size.bit_length()))
    float64_types = re.findall(r"f64\[[\d,]*\]", hlo_text)
    float64_size = max((count_elements_and_bytes(x)[0] for x in float64_types), default=0)
    return Cost(
        kernel_count=len(kernels),
        traffic_ratio=sum(byte_count for _, _, byte_count in kernels) / input_bytes,
        temporary_ratio=executable.memory_analysis().temp_size_in_bytes / input_bytes,
        float64_ratio=float64_size / input_size,
        collectives=[(opcode, size) for opcode, size, _ in kernels if opcode in COLLECTIVES],
    )


def measure_update(case, size, device_count=1, use_shard_map=False):
    """Returns the costs of one update by jmae and by `jnp`."""

    def update_with_jmae(state, arrays):
        axis_name = "d" if use_shard_map else None
        return jmae.update(state, **arrays, **case.static_options, axis_name=axis_name)

    def update_with_jnp(totals, arrays):
        if not use_shard_map:
            return case.update_with_jnp(totals, **arrays)
        batch_totals = jax.lax.psum(case.update_with_jnp((0, 0), **arrays), "d")
        return jax.tree.map(jnp.add, totals, batch_totals)

    state, arrays = jax.eval_shape(case.init_state), case.make_abstract_arrays(size, device_count)
    return [
        measure_cost(update_with_jmae, state, arrays, device_count, use_shard_map),
        measure_cost(update_with_jnp, state[:2], arrays, device_count, use_shard_map),
    ]


def measure_statistics(case, size):
    """Returns the costs of one update of the MAE alone, and of all three statistics."""

    def update_states(states, arrays):
        return jmae.update(states, **arrays, **case.static_options)

    def measure_statistic(statistic):
        states = jax.eval_shape(partial(case.init_state, statistic))
        return measure_cost(update_states, states, case.make_abstract_arrays(size))

    return [measure_statistic("mae"), measure_statistic(STATISTICS)]


def measure_tpu_kernels(case, size, measure_costs=measure_update):
    """Returns `measure_costs(case, size)` with jmae's TPU kernels selected.

    They are compiled for an H100, because the TPU's compiler requires libtpu.
    """
    with mock.patch("jax.lax.platform_dependent", lambda x, **kernels: kernels["tpu"](x)):
        jax.clear_caches()
        costs = measure_costs(case, size)
    jax.clear_caches()
    return costs


def measure_gradient(case, size):
    """Returns the costs of the gradient with respect to `preds`, by jmae and by `jnp`."""

    def compute_with_jmae(**arrays):
        return jmae.forward(case.init_state(), **arrays, **case.static_options)[1]

    def compute_with_jnp(**arrays):
        return jnp.divide(*case.update_with_jnp((0, 0), **arrays))

    def measure_implementation(compute_mae):
        def compute_gradient(_, arrays):
            def compute_loss(preds):
                return compute_mae(**arrays | {"preds": preds}).sum()

            return jax.grad(compute_loss)(arrays["preds"])

        return measure_cost(compute_gradient, None, case.make_abstract_arrays(size))

    return [measure_implementation(compute_with_jmae), measure_implementation(compute_with_jnp)]


def measure_bootstrap(case, size, num_replicates, device_count):
    """Returns the cost of one `bootstrap.update`, in a list of length 1 since it has no peer."""

    def init_carry():
        state = jmae.bootstrap.init(num_replicates, case.output_shape, num_groups=case.num_groups)
        return state, jax.random.key(0)

    def update_bootstrap(carry, arrays):
        return jmae.bootstrap.update(*carry, **arrays, **case.static_options)

    arrays = case.make_abstract_arrays(size, device_count)
    return [measure_cost(update_bootstrap, jax.eval_shape(init_carry), arrays, device_count)]


def make_rows(size):
    """Returns `{row name: function that measures the row's costs}`."""
    cases = [*FORMS, make_grouped_case(100_000)]
    rows = {case.name: partial(measure_update, case, size) for case in cases}
    for case in (NO_OPTIONS, MASK, OUTPUTS, GROUPS):
        rows[f"grad, {case.name}"] = partial(measure_gradient, case, size)
        measure_sharded = partial(measure_update, case, size, device_count=4)
        rows[f"4 devices, axis_name, {case.name}"] = partial(measure_sharded, use_shard_map=True)
        rows[f"4 devices, jit, {case.name}"] = measure_sharded
    for case in (MASK, OUTPUTS, LATITUDE, GROUPS):
        name = f"three statistics, {case.name}"
        rows[name] = lambda case=case: measure_statistics(case, size)[1:]
    bootstrap_case = Case("rows of 2,048", (-1, 2048))
    rows["4 devices, 1,000 replicates"] = partial(measure_bootstrap, bootstrap_case, size, 1000, 4)
    for case in (GROUPS, make_grouped_case(1024)):
        rows[f"TPU kernel, {case.name}"] = partial(measure_tpu_kernels, case, size)
    return rows


def format_cost(cost):
    return (
        str(cost.kernel_count),
        f"{cost.traffic_ratio:.2f}",
        f"{cost.temporary_ratio:.1%}",
        f"{cost.float64_ratio:.2%}",
        str(len(cost.collectives)),
    )


def main(size=2**24):
    print(f"Compiled for H100s by JAX {jax.__version__}. Each cell is jmae, then jnp.\n")
    print("| Form | Kernels | Traffic | Temporaries | float64 | Collectives |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, measure_costs in make_rows(size).items():
        columns = zip(*map(format_cost, measure_costs()), strict=True)
        print(f"| {name} | {' | '.join(map(', '.join, columns))} |", flush=True)


if __name__ == "__main__":
    main()
