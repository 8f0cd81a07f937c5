"""Tests that merges across devices give the same result for every mesh and sharding."""

import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    STATISTICS,
    add_errors,
    assert_agrees,
    assert_close,
    assert_totals,
    compute_reference,
    compute_reference_totals,
    get_last_member,
    make_batch_with_all_options,
    make_mesh,
    make_normal_array,
    mark_slow,
    parametrize_maps,
    run_on_devices,
)
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jmae


def find_collectives(function, *args):
    """Returns the name and element count of each collective in the compiled `function`."""
    hlo_text = function.lower(*args).compile().as_text()
    pattern = (
        r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    )
    return [
        (
            name,
            sum(
                math.prod(map(int, re.findall(r"\d+", x)))
                for x in re.findall(r"\[(.*?)\]", result_types)
            ),
        )
        for result_types, name in re.findall(pattern, hlo_text)
    ]


@parametrize_maps
@pytest.mark.parametrize("row_count", [8, mark_slow(2100)], ids=["small", "large"])
def test_every_merge_pattern_with_every_option_inside_scan(map_kind, row_count):
    init_kwargs, arrays, static_options = make_batch_with_all_options(4 * 2 * row_count)

    def evaluate_batch(arrays):
        batches = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), arrays)

        def run_step(carry, batch):
            running_state = jmae.update(carry[0], **batch, **static_options, axis_name="d")
            return (running_state, jmae.update(carry[1], **batch, **static_options)), None

        initial_carry = tuple(
            jmae.init(**init_kwargs, statistic=STATISTICS, like=x) for x in (None, arrays)
        )
        (running_state, local_state), _ = lax.scan(run_step, initial_carry, batches)
        single_call_result = jmae.mean_absolute_error(
            **arrays, **init_kwargs, **static_options, axis_name="d"
        )
        return (
            running_state,
            jmae.merge(local_state, axis_name="d"),
            lax.psum(local_state, "d"),
        ), single_call_result

    states_per_pattern, single_call_result = get_last_member(
        run_on_devices(map_kind, evaluate_batch, arrays)
    )
    assert_close(single_call_result, compute_reference(**arrays, **init_kwargs, **static_options))
    for states in states_per_pattern:
        assert_agrees(states, **arrays, **init_kwargs, **static_options)


@parametrize_maps
def test_fully_masked_shards(map_kind):
    def evaluate_batch(errors, mask):
        return jmae.update(jmae.init(), errors, 0 * errors, mask=mask, axis_name="d")

    state = run_on_devices(
        map_kind, evaluate_batch, np.array([2, 4] + [np.nan] * 6), np.arange(8) < 2
    )
    assert_totals(get_last_member(state), (6, 2))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("errors", [np.ones((4, 6), "f"), np.abs(make_normal_array(4, 6))])
def test_states_merge_over_a_2d_mesh(check_vma, errors):
    mask = np.array([1, 0, 1, 0])

    def evaluate_batch(errors, mask):
        local_state = add_errors(jmae.init(like=errors), errors, mask=mask)
        return (
            add_errors(jmae.init(), errors, mask=mask, axis_name=("a", "b")),
            jmae.merge(local_state, axis_name=("b", "a")),
            jmae.merge(jmae.merge(local_state, axis_name="a"), axis_name="b"),
            jmae.merge(add_errors(jmae.init(), errors, mask=mask, axis_name="b"), axis_name="a"),
            lax.psum(add_errors(jmae.init(), errors, mask=mask), ("a", "b")),
        )

    mesh, in_specs = make_mesh(a=2, b=2), (P("a", "b"), P("a"))
    mapped_function = jax.shard_map(
        evaluate_batch, mesh=mesh, in_specs=in_specs, out_specs=P(), check_vma=check_vma
    )
    for state in jax.jit(mapped_function)(errors, mask):
        assert_totals(state, compute_reference_totals(errors, 0 * errors, mask=mask))


def test_data_replicated_over_an_axis_is_counted_once():
    errors = {
        "sharded": np.abs(make_normal_array(4, 6)),
        "replicated": np.abs(make_normal_array(4, 6, seed=1)),
    }

    def evaluate_batch(errors):
        states = {key: jmae.init() for key in errors}
        return jmae.update(
            states, errors, jax.tree.map(jnp.zeros_like, errors), axis_name=("a", "b")
        )

    in_specs = ({"sharded": P("a", "b"), "replicated": P("a")},)
    states = jax.shard_map(
        evaluate_batch, mesh=make_mesh(a=2, b=2), in_specs=in_specs, out_specs=P()
    )(errors)
    for key, state in states.items():
        assert_totals(state, (errors[key].sum(dtype=float), 24))


@pytest.mark.parametrize("merging_function", ["update", "merge"])
def test_tree_of_states_uses_one_collective(merging_function):
    def evaluate_batch(x):
        states = {
            "a": jmae.init(),
            "b": jmae.init(3, statistic=STATISTICS),
            "c": jmae.init(num_groups=2),
        }
        data = dict.fromkeys(states, x)
        groups = {"a": None, "b": None, "c": (x > 0).astype(int)}
        if merging_function == "update":
            return jmae.update(states, data, data, groups=groups, axis_name=("a", "b"))
        return jmae.merge(jmae.update(states, data, data, groups=groups), axis_name=("a", "b"))

    mapped_function = jax.shard_map(
        evaluate_batch, mesh=make_mesh(a=2, b=2), in_specs=P(("a", "b")), out_specs=P()
    )
    assert str(jax.make_jaxpr(mapped_function)(make_normal_array(8, 3))).count("psum") == 1
    assert [
        name for name, _ in find_collectives(jax.jit(mapped_function), make_normal_array(8, 3))
    ] == ["all-reduce"]


# The value of "mask", "weights" or "groups" is that array's rank.
SHARDED_CASES = {
    "no options": {},
    "outputs": {"num_outputs": 4},
    "mask": {"mask": 3, "skip_missing": True},
    "weights": {"weights": 1, "num_outputs": 4},
    "few groups": {"num_groups": 3, "groups": 3},
    "many groups": {"num_groups": 30, "groups": 3, "mask": 2},
    "groups of rows": {"num_groups": 3, "groups": 1},
    "groups and outputs": {"num_groups": 3, "groups": 2, "num_outputs": 4},
}


@pytest.mark.parametrize("case_name", SHARDED_CASES)
@pytest.mark.parametrize(
    "partition_spec",
    [mark_slow(P(("a", "b"))), mark_slow(P(None, ("a", "b"))), P("a", None, "b")],
    ids=str,
)
@pytest.mark.parametrize("sharding_method", ["auto", mark_slow("in_shardings"), "explicit"])
@pytest.mark.parametrize("shape", [(28, 36, 4), (268, 524, 4)], ids=["small", "large"])
def test_only_totals_are_communicated_under_sharded_jit(
    case_name, partition_spec, sharding_method, shape
):
    if sharding_method == "in_shardings" and jax.default_backend() != "cpu":
        pytest.skip("With no mesh in the types, jmae plans for the default backend's devices")
    rng, case = np.random.default_rng(0), SHARDED_CASES[case_name]
    init_kwargs = {key: value for key, value in case.items() if key.startswith("num_")}
    static_options = {"skip_missing": "skip_missing" in case}
    arrays = {"preds": make_normal_array(*shape), "target": make_normal_array(*shape, seed=1)}
    for key in case.keys() & {"mask", "weights", "groups"}:
        arrays[key] = rng.integers(0, 3, shape[: case[key]], np.int32)
    mesh = make_mesh(
        AxisType.Explicit if sharding_method == "explicit" else AxisType.Auto, a=2, b=2
    )
    shardings = {
        key: NamedSharding(mesh, P(*partition_spec[: x.ndim])) for key, x in arrays.items()
    }

    def evaluate_batch(arrays):
        return jmae.update(jmae.init(**init_kwargs), **arrays, **static_options)

    if sharding_method == "in_shardings":
        jitted_function, inputs = jax.jit(evaluate_batch, in_shardings=(shardings,)), arrays
    else:
        jitted_function, inputs = jax.jit(evaluate_batch), jax.device_put(arrays, shardings)
    state = jitted_function(inputs)
    assert_totals(state, compute_reference_totals(**arrays, **init_kwargs, **static_options))
    collectives = find_collectives(jitted_function, inputs)
    assert collectives
    # Outside the large CPU kernels, a row that is sharded over devices is summed before it
    # is scattered, so the collectives include those row sums.
    row_sum_count = shape[0] if case_name == "groups of rows" and shape[0] < 100 else 0
    assert max(size for _, size in collectives) <= 4 * (state.sum.size + 4) + 2 * row_sum_count, (
        collectives
    )
    if state.sum.ndim == 0:
        assert {operation for operation, _ in collectives} == {"all-reduce"}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_step_traces_once_scans_and_differentiates(axis_type):
    mesh = make_mesh(axis_type, d=4)
    init_kwargs, arrays, static_options = make_batch_with_all_options(2048)
    sharded_arrays = jax.device_put(arrays, NamedSharding(mesh, P("d")))

    def compute_loss(preds, state, arrays):
        state, value = jmae.forward(state, **arrays | {"preds": preds}, **static_options)
        return value.sum(), state

    chex.clear_trace_counter()
    run_step = jax.jit(jax.grad(chex.assert_max_traces(compute_loss, 1), has_aux=True))
    state = jmae.init(**init_kwargs, like=sharded_arrays)
    for _ in range(2):
        gradient, state = run_step(sharded_arrays["preds"], jmae.reset(state), sharded_arrays)
    assert_close(
        gradient,
        jax.grad(compute_loss, has_aux=True)(arrays["preds"], jmae.init(**init_kwargs), arrays)[0],
        1e-5,
    )

    with jax.set_mesh(mesh):
        updated_twice, _ = lax.scan(
            lambda s, _: (jmae.update(s, **sharded_arrays, **static_options), None), state, length=1
        )
        reduced = jmae.merge(updated_twice, axis=0)
    assert_totals(
        reduced,
        [2 * x.sum(0) for x in compute_reference_totals(**arrays, **init_kwargs, **static_options)],
    )


def test_stacked_states_keep_their_sharding_and_can_be_reduced():
    mesh = make_mesh(AxisType.Explicit, d=4)
    errors = jax.device_put(np.abs(make_normal_array(4, 5)), NamedSharding(mesh, P("d")))
    update_per_device = jax.vmap(add_errors, (None, 0))
    stacked = jax.shard_map(update_per_device, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))(
        jmae.init(), errors
    )
    assert_totals(jmae.merge(stacked, axis=0), (np.sum(np.asarray(errors), dtype=float), 20))
    for leaf, reset_leaf in zip(stacked, jmae.reset(stacked), strict=True):
        assert reset_leaf.sharding == leaf.sharding
        assert not np.any(np.asarray(reset_leaf))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("row_count", [8, mark_slow(2048)], ids=["small", "large"])
@pytest.mark.parametrize(
    "omitted_arguments", [(), ("mask", "weights", "groups"), ("weights", "groups")]
)
def test_vmap_over_a_sharded_axis(axis_type, row_count, omitted_arguments):
    init_kwargs, arrays, _ = make_batch_with_all_options(4 * row_count)
    arrays = {key: np.nan_to_num(x) for key, x in arrays.items() if key not in omitted_arguments}
    init_kwargs["num_groups"] = 3 if "groups" in arrays else None
    stacked = jax.tree.map(lambda x: x.reshape(4, row_count, *x.shape[1:]), arrays)
    stacked = jax.device_put(stacked, NamedSharding(make_mesh(axis_type, d=4), P("d")))
    states = jax.vmap(lambda batch: jmae.update(jmae.init(**init_kwargs), **batch))(stacked)
    assert_totals(jmae.merge(states, axis=0), compute_reference_totals(**arrays, **init_kwargs))

    def update_running_state(batch):
        return jmae.update(jmae.init(**init_kwargs), **batch, axis_name="v")

    mapped_function = jax.jit(jax.vmap(update_running_state, axis_name="v", out_axes=None))
    if axis_type == AxisType.Auto:  # Over an Explicit axis, even lax.psum fails under vmap.
        assert_totals(mapped_function(stacked), compute_reference_totals(**arrays, **init_kwargs))
        assert max(size for _, size in find_collectives(mapped_function, stacked)) < 200


@parametrize_maps
@pytest.mark.parametrize("statistic", ["mae", mark_slow("rmse"), mark_slow("bias")])
def test_gradients_across_devices(map_kind, statistic):
    init_kwargs, arrays, static_options = make_batch_with_all_options(32)

    def compute_loss(scale, arrays, axis_name=None):
        arrays = arrays | {"preds": scale * arrays["preds"]}
        empty_state = jmae.init(**init_kwargs, statistic=statistic)
        return jmae.forward(empty_state, **arrays, **static_options, axis_name=axis_name)[1].sum()

    def compute_gradient(arrays):
        local_gradient = jax.grad(compute_loss)(1.5, arrays, "d")
        return local_gradient if map_kind == "shard_map" else lax.pmean(local_gradient, "d")

    assert_close(
        get_last_member(run_on_devices(map_kind, compute_gradient, arrays)),
        jax.grad(compute_loss)(1.5, arrays),
        1e-5,
    )


@pytest.mark.parametrize("log_spread", [0, 1, 8])
@pytest.mark.parametrize(("max_count", "count_rtol"), [(2.1e9, 0), (1e12, 1e-12)])
def test_4096_devices_and_trillions_of_elements(log_spread, max_count, count_rtol):
    """Counts are exact up to a total of 2**43, which is 2.147e9 for each device."""
    rng = np.random.default_rng(0)
    counts = np.round(max_count * np.exp(-log_spread * rng.random(4096))) + 1
    sums = counts * 0.1 * np.exp(log_spread * rng.standard_normal(4096))
    stacked = jmae.State.from_totals(sums, counts)
    merge_across_devices = jax.vmap(
        lambda s: jmae.merge(s, axis_name="d"), axis_name="d", out_axes=None
    )
    for state in (merge_across_devices(stacked), jmae.merge(stacked, axis=0)):
        assert_close(jmae.compute(state), sums.sum() / counts.sum())
        assert_close(state.totals()[1], counts.sum(), rtol=count_rtol)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_abstract_like_argument_sets_the_states_sharding(axis_type):
    mesh = make_mesh(axis_type, d=4)
    errors = jax.device_put(np.ones(8, np.float32), NamedSharding(mesh, P("d")))
    abstract_errors = jax.ShapeDtypeStruct(errors.shape, errors.dtype, sharding=errors.sharding)
    chex.clear_trace_counter()
    run_step = jax.jit(chex.assert_max_traces(lambda *args: add_errors(*args), 1))
    unsharded_struct = jax.ShapeDtypeStruct((8,), np.float32)
    assert_totals(
        run_step(run_step(jmae.init(like=(unsharded_struct, abstract_errors)), errors), errors),
        (16, 16),
    )
    with jax.set_mesh(mesh):
        state = jmae.init(like=jax.eval_shape(jnp.negative, errors))
    assert state.sum.devices() == errors.devices()
