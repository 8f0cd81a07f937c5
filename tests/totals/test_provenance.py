"""Tests that provenance tags turn a sum of copies into NaN, and allow a sum of different data.

BATCH_A is 8 errors of 9 and BATCH_B is 8 errors of 1, so together they have MAE 5 and count 16.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    MAP_KINDS,
    add_errors,
    assert_totals,
    get_last_member,
    get_member,
    make_mesh,
    parametrize_maps,
    run_on_devices,
)
from jax import lax
from jax.sharding import PartitionSpec as P

import jmae

BATCH_A, BATCH_B = np.full(8, 9, np.float32), np.ones(8, np.float32)
COMBINED_TOTALS = 80, 16
parametrize_device_maps = pytest.mark.parametrize("map_kind", MAP_KINDS[1:])
parametrize_check_vma = pytest.mark.parametrize("check_vma", [True, False])


def assert_double_count_reported(state):
    assert np.isnan(jmae.compute(state)).all()
    assert np.isnan(state.totals()[0]).all()
    assert "update(..., axis_name=)" in repr(state)


def run_on_copies(map_kind, run_step, state, errors):
    """Maps `run_step` over copies of `state` and quarters of `errors`, and stacks the results."""
    state = jax.device_get(state)
    if map_kind == "pmap":
        return jax.pmap(run_step, "d", in_axes=(None, 0), backend="cpu")(
            state, errors.reshape(4, -1)
        )
    mapped_function = jax.shard_map(
        lambda *args: jax.tree.map(lambda x: x[None], run_step(*args)),
        mesh=make_mesh(d=4),
        in_specs=(P(), P("d")),
        out_specs=P("d"),
        check_vma=map_kind == "shard_map",
    )
    return jax.jit(mapped_function)(state, errors)


def update_copies_and_sum(map_kind, sum_method, state, errors, update_state=add_errors):
    """Updates a copy of `state` on each device, then sums the devices by `sum_method`."""
    if sum_method == "axis":
        return jmae.merge(run_on_copies(map_kind, update_state, state, errors), axis=0)
    if sum_method == "slices":
        stacked = jax.device_get(run_on_copies(map_kind, update_state, state, errors))
        return jmae.merge(*(get_member(stacked, index) for index in range(4)))
    sum_devices = {"psum": lax.psum, "axis_name": jmae.merge}[sum_method]
    return get_last_member(
        run_on_copies(
            map_kind, lambda *x: sum_devices(update_state(*x), axis_name="d"), state, errors
        )
    )


SUM_METHODS = ["psum", "axis_name", "axis", "slices"]


@parametrize_device_maps
@pytest.mark.parametrize("sum_method", SUM_METHODS)
def test_summing_copies_of_a_nonempty_state_gives_nan(map_kind, sum_method):
    previous_states = [
        update_copies_and_sum(map_kind, first_method, jmae.init(), BATCH_A)
        for first_method in SUM_METHODS
    ]
    for previous_state in [
        *previous_states,
        add_errors(jmae.init(), BATCH_A),
        jmae.State.from_totals(72, 8),
    ]:
        assert_totals(previous_state, (72, 8))
        double_counted = update_copies_and_sum(map_kind, sum_method, previous_state, BATCH_B)
        assert_double_count_reported(double_counted)
    assert_double_count_reported(add_errors(double_counted, BATCH_B) + jmae.init())
    assert_double_count_reported(
        update_copies_and_sum(map_kind, sum_method, double_counted, BATCH_B)
    )
    assert_totals(
        update_copies_and_sum(map_kind, sum_method, jmae.reset(double_counted), BATCH_B), (8, 8)
    )


@parametrize_device_maps
@pytest.mark.parametrize("sum_method", ["psum", "axis_name"])
def test_summing_a_running_state_gives_nan_by_the_second_step(map_kind, sum_method):
    update_running_state = functools.partial(add_errors, axis_name="d")
    state = update_copies_and_sum(
        map_kind,
        sum_method,
        update_copies_and_sum(map_kind, sum_method, jmae.init(), BATCH_A, update_running_state),
        BATCH_B,
        update_running_state,
    )
    if (map_kind, sum_method) == ("shard_map", "axis_name"):  # The types show the replication.
        assert_totals(state, COMBINED_TOTALS)
    else:
        assert_double_count_reported(state)


@parametrize_device_maps
@pytest.mark.parametrize("sum_method", SUM_METHODS)
def test_summed_copies_give_nan_if_one_device_updates_another_group(map_kind, sum_method):
    def update_state(state, errors):
        return add_errors(state, errors, groups=jnp.ones(2, int), mask=lax.axis_index("d") == 1)

    double_counted = update_copies_and_sum(
        map_kind,
        sum_method,
        add_errors(jmae.init(num_groups=2), BATCH_A, groups=[0] * 8),
        BATCH_B,
        update_state,
    )
    assert_double_count_reported(jmae.merge(double_counted, axis=0))


@parametrize_device_maps
def test_resumed_running_state_can_be_reduced_over_groups(map_kind):
    def run_step(state, errors):
        return add_errors(state, errors[:, None] * jnp.ones(3), groups=jnp.arange(2), axis_name="d")

    saved_state = add_errors(
        jmae.init(3, num_groups=2), np.tile(BATCH_A, (3, 1)).T, groups=[0, 1] * 4
    )
    stacked = run_on_copies(map_kind, run_step, saved_state, BATCH_B)
    state = get_last_member(stacked)
    for reduced in (jmae.merge(state, axis=(0, 1)), jmae.merge(jmae.merge(state, axis=1), axis=0)):
        assert_totals(reduced, (240, 48))
    assert_totals(get_last_member(jmae.merge(stacked, axis=(1, 2))), (240, 48))


@parametrize_device_maps
def test_copies_are_detected_after_a_reduction_over_groups(map_kind):
    def run_step(state, errors):
        return add_errors(state, errors, groups=jnp.arange(2))

    saved_state = add_errors(jmae.init(num_groups=2), BATCH_A, groups=[0, 1] * 4)
    stacked = run_on_copies(map_kind, run_step, saved_state, BATCH_B)
    assert_double_count_reported(jmae.merge(jmae.merge(stacked, axis=1), axis=0))
    assert_double_count_reported(
        update_copies_and_sum(
            map_kind, "psum", saved_state, BATCH_B, lambda *x: jmae.merge(run_step(*x), axis=0)
        )
    )


@parametrize_device_maps
def test_stacked_states_with_different_data_can_be_summed(map_kind):
    def resume_and_sum(states, errors):
        state = add_errors(jax.tree.map(lambda x: x[0], states), errors)
        return state, jmae.merge(state, axis_name="d"), lax.psum(state, "d")

    per_device_states = jax.device_get(run_on_copies(map_kind, add_errors, jmae.init(), BATCH_A))
    stacked, merged, summed = run_on_devices(map_kind, resume_and_sum, per_device_states, BATCH_B)
    for state in (jmae.merge(stacked, axis=0), get_last_member(merged), get_last_member(summed)):
        assert_totals(state, COMBINED_TOTALS)

    saved_on_first_device = jmae.State.from_totals([72, 0, 0, 0], [8, 0, 0, 0])
    stacked, merged, summed = run_on_devices(
        map_kind, resume_and_sum, saved_on_first_device, BATCH_B
    )
    for state in (jmae.merge(stacked, axis=0), get_last_member(merged), get_last_member(summed)):
        assert_totals(state, COMBINED_TOTALS)


@parametrize_maps
def test_equal_totals_do_not_imply_copies(map_kind):
    def merge_devices(states):
        return jmae.merge(jax.tree.map(lambda x: x[0], states), axis_name="d")

    assert_totals(
        get_last_member(
            run_on_devices(map_kind, merge_devices, jmae.State.from_totals([2] * 4, 2))
        ),
        (8, 8),
    )
    # Four merged runs with equal totals are indistinguishable from copies.
    runs = run_on_devices(map_kind, lambda x: add_errors(jmae.init(), x, axis_name="d"), BATCH_B)
    assert_double_count_reported(
        get_last_member(run_on_devices(map_kind, merge_devices, jax.device_get(runs)))
    )


@parametrize_maps
@pytest.mark.parametrize("add_method", ["update", "forward", "+", "tree.map"])
def test_merging_merged_data_again_in_one_program_gives_nan(map_kind, add_method):
    def evaluate_batch(first_errors, second_errors):
        merged_state = add_errors(jmae.init(), first_errors, axis_name="d")
        local_state = add_errors(jmae.init(), second_errors)
        mixed = {
            "update": lambda: add_errors(merged_state, second_errors),
            "forward": lambda: jmae.forward(merged_state, second_errors, 0 * second_errors)[0],
            "+": lambda: local_state + merged_state,
            "tree.map": lambda: jax.tree.map(jnp.add, merged_state, local_state),
        }[add_method]()
        double_counted = jmae.merge(mixed, axis_name="d")
        return double_counted, jmae.merge(
            add_errors(double_counted, second_errors, axis_name="d"), axis_name="d"
        )

    for state in get_last_member(run_on_devices(map_kind, evaluate_batch, BATCH_A, BATCH_B)):
        assert_double_count_reported(state)


def map_over_2d_mesh(run_step, check_vma, partition_spec=P(("a", "b"))):  # noqa: B008
    partition_specs = {"in_specs": (P(), partition_spec), "out_specs": P()}
    return jax.jit(
        jax.shard_map(run_step, mesh=make_mesh(a=2, b=2), **partition_specs, check_vma=check_vma)
    )


@parametrize_check_vma
@pytest.mark.parametrize("sum_devices", [jmae.merge, lax.psum])
def test_running_state_on_one_axis_summed_over_the_other_gives_nan(check_vma, sum_devices):
    run_step = map_over_2d_mesh(
        lambda s, x: sum_devices(add_errors(s, x, axis_name="b"), axis_name="a"), check_vma
    )
    assert_totals(run_step(jmae.init(), BATCH_A), (72, 8))
    assert_double_count_reported(run_step(run_step(jmae.init(), BATCH_A), BATCH_B))


@parametrize_check_vma
@pytest.mark.parametrize(
    "merge_sequence", [["a", "a", "b"], [("a", "b"), "b"], ["a", ("a", "b")]], ids=str
)
def test_second_merge_over_an_axis_is_correct_only_with_check_vma(check_vma, merge_sequence):
    def run_step(state, errors):
        state = add_errors(state, errors)
        for axis_names in merge_sequence:
            state = jmae.merge(state, axis_name=axis_names)
        return state

    state = map_over_2d_mesh(run_step, check_vma)(jmae.init(), BATCH_A)
    assert_totals(state, (72, 8)) if check_vma else assert_double_count_reported(state)


@parametrize_check_vma
def test_running_state_on_a_mesh_with_a_model_axis(check_vma):
    run_step = map_over_2d_mesh(functools.partial(add_errors, axis_name="a"), check_vma, P("a"))
    for initial_state in (run_step(jmae.init(), BATCH_A), add_errors(jmae.init(), BATCH_A)):
        assert_totals(run_step(initial_state, BATCH_B), COMBINED_TOTALS)


@pytest.mark.parametrize("sum_devices", [jmae.merge, lax.psum])
@pytest.mark.parametrize("order", [1, -1])
def test_sharded_and_replicated_data_in_one_state_gives_nan(sum_devices, order):
    def evaluate_batch(*batches):
        return sum_devices(
            functools.reduce(add_errors, batches[::order], jmae.init()), axis_name="d"
        )

    mapped_function = jax.shard_map(
        evaluate_batch, mesh=make_mesh(d=4), in_specs=(P("d"), P()), out_specs=P()
    )
    assert_double_count_reported(jax.jit(mapped_function)(BATCH_A, BATCH_B))


@parametrize_device_maps
@pytest.mark.parametrize("origin", ["unmapped", "another axis name"])
def test_resumed_runs_can_be_summed_by_every_method(map_kind, origin):
    if origin == "unmapped":
        saved_state = add_errors(jmae.init(), BATCH_A)
    else:
        run_step = jax.pmap(lambda x: add_errors(jmae.init(), x, axis_name="e"), "e", backend="cpu")
        saved_state = get_last_member(run_step(BATCH_A.reshape(4, 2)))
    resumed = get_last_member(
        run_on_copies(map_kind, functools.partial(add_errors, axis_name="d"), saved_state, BATCH_B)
    )
    stacked = jax.tree.map(lambda x: np.stack([x, x]), resumed)
    for merged in (
        resumed + resumed,
        jax.tree.map(jnp.add, resumed, resumed),
        jmae.merge(stacked, axis=0),
    ):
        assert_totals(merged, (160, 32))


@parametrize_device_maps
def test_resumed_ensemble_can_be_reduced(map_kind):
    def run_step(states, errors):
        return jax.vmap(lambda state: add_errors(state, errors, axis_name="d"))(states)

    saved_state = jax.vmap(lambda errors: add_errors(jmae.init(), errors))(
        np.stack([BATCH_A, BATCH_A])
    )
    ensemble = get_last_member(run_on_copies(map_kind, run_step, saved_state, BATCH_B))
    merge_by_axis_name = jax.vmap(
        lambda state: jmae.merge(state, axis_name="model"), axis_name="model"
    )
    for merged in (jmae.merge(ensemble, axis=0), get_last_member(merge_by_axis_name(ensemble))):
        assert_totals(merged, (160, 32))


@parametrize_device_maps
@pytest.mark.parametrize("sum_method", SUM_METHODS)
def test_merged_checkpoint_restored_on_one_device(map_kind, sum_method):
    def update_state(saved_state, errors):
        return add_errors(zero_state_unless(lax.axis_index("d") == 0, saved_state), errors)

    saved_state = update_copies_and_sum(map_kind, "axis_name", jmae.init(), BATCH_A)
    assert_totals(
        update_copies_and_sum(map_kind, sum_method, saved_state, BATCH_B, update_state),
        COMBINED_TOTALS,
    )


def zero_state_unless(condition, state):
    return jax.tree.map(lambda leaf: jnp.where(condition, leaf, 0), state)


@parametrize_check_vma
def test_totals_only_on_the_last_stage_of_a_model_axis(check_vma):
    def run_step(state, errors):
        state = zero_state_unless(
            lax.axis_index("b") == 1, add_errors(state, errors, axis_name="a")
        )
        return jmae.merge(state, axis_name="b")

    assert_totals(map_over_2d_mesh(run_step, check_vma, P("a"))(jmae.init(), BATCH_A), (72, 8))


def test_scan_carry_that_varies_over_more_axes_than_the_data():
    def evaluate_batch(errors, params):
        empty_state = jmae.init(like=(errors, params))
        local_state, _ = lax.scan(
            lambda state, x: (add_errors(state, x), None), empty_state, errors
        )
        return jax.tree.map(lambda x: x[None], jmae.merge(local_state, axis_name="a"))

    partition_specs = {"in_specs": (P("a"), P("b")), "out_specs": P("b")}
    mapped_function = jax.shard_map(evaluate_batch, mesh=make_mesh(a=2, b=2), **partition_specs)
    assert_totals(jax.jit(mapped_function)(BATCH_A, BATCH_B), ([72, 72], [8, 8]))


@parametrize_check_vma
def test_copies_on_one_axis_are_detected_after_a_merge_over_the_other(check_vma):
    def run_step(saved_state, errors):
        state = add_errors(zero_state_unless(lax.axis_index("a") == 0, saved_state), errors)
        return jmae.merge(jmae.merge(state, axis_name="a"), axis_name="b")

    assert_double_count_reported(
        map_over_2d_mesh(run_step, check_vma)(add_errors(jmae.init(), BATCH_A), BATCH_B)
    )
