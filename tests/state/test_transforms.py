"""Tests the state and the core functions under each JAX transformation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_totals,
    compute_reference,
    compute_reference_totals,
    make_batch_with_all_options,
    make_mesh,
    make_normal_array,
)

import jmae

PREDS, TARGET = jnp.array([2.5, 0, 2, 8]), jnp.array([3, -0.5, 2, 7])


class TestVariants(chex.TestCase):
    @chex.all_variants
    def test_update_and_compute(self):
        state = self.variant(jmae.update)(jmae.init(), PREDS, TARGET)
        assert_close(self.variant(jmae.compute)(state), 0.5)

    @chex.all_variants
    def test_multiple_outputs(self):
        preds = jnp.array([[1, 2, 3], [1, 2, 3]])
        state = self.variant(jmae.update)(jmae.init(3), preds, 0 * preds)
        assert_close(jmae.compute(state), [1, 2, 3])

    @chex.all_variants
    def test_forward_merge_and_reset(self):
        previous_state = jmae.update(jmae.init(), [3.0], [0.0])
        state, value = self.variant(jmae.forward)(previous_state, PREDS, TARGET)
        assert_close(value, 0.5)
        assert_totals(state, (5, 5))
        assert_totals(self.variant(jmae.merge)(state, previous_state), (8, 6))
        chex.assert_trees_all_equal(self.variant(jmae.reset)(state), jmae.init())

    @chex.all_variants
    def test_mean_absolute_error(self):
        assert_close(self.variant(jmae.mean_absolute_error)(PREDS, TARGET), 0.5)


def test_vmap_then_merge_over_the_mapped_axis():
    preds, target = make_normal_array(5, 7, 3), make_normal_array(5, 7, 3, seed=1)
    states = jax.vmap(jmae.update, (None, 0, 0))(jmae.init(3), preds, target)
    assert_close(jmae.compute(states), compute_reference(preds, target, (5, 3), output_axes=(0, 2)))
    assert_totals(jmae.merge(states, axis=0), compute_reference_totals(preds, target, 3))
    assert_totals(jmae.merge(states, axis=(0, -1)), compute_reference_totals(preds, target))


@pytest.mark.parametrize("row_count", [100, 2051], ids=["small", "large"])
@pytest.mark.parametrize("mapped_argument", ["preds", "target", "mask", "weights", "groups"])
def test_vmap_over_each_array_argument(row_count, mapped_argument):
    init_kwargs, arrays, static_options = make_batch_with_all_options(row_count)
    stacked = np.stack([arrays[mapped_argument], arrays[mapped_argument][::-1]])
    values = jax.vmap(
        lambda x: jmae.mean_absolute_error(
            **arrays | {mapped_argument: x}, **init_kwargs, **static_options
        )
    )(stacked)
    assert_close(
        values,
        [
            compute_reference(**arrays | {mapped_argument: x}, **init_kwargs, **static_options)
            for x in stacked
        ],
    )


def test_jitted_update_traces_once_and_donates_the_state(x64):
    chex.clear_trace_counter()
    run_step = jax.jit(
        chex.assert_max_traces(lambda *args: jmae.update(*args), 1), donate_argnums=0
    )
    batch = jnp.ones(3, jnp.bfloat16), jnp.zeros(3, jnp.bfloat16)
    state = jmae.init()
    for index in range(6):
        donated_state = jmae.reset(state) if index == 3 else state
        state = run_step(donated_state, *batch)
        assert all(leaf.is_deleted() for leaf in donated_state)
    assert_totals(state, (9, 9))
    assert {leaf.dtype.name for leaf in state} == {"float64" if x64 else "float32"}


def test_float32_state_stays_float32_with_x64_on():
    with jax.enable_x64():
        preds, target = jnp.array([1e8 + 1]), jnp.array([1e8])
        state = jmae.update(jmae.init(dtype="float32"), preds, target, weights=jnp.array([2.0]))
    assert {leaf.dtype.name for leaf in state} == {"float32"}
    assert_totals(state, (2, 2))


def test_operators_add_and_never_concatenate():
    state = jmae.update(jmae.init(), PREDS, TARGET)
    for merged in (state + state, sum([state, state]), jax.tree.map(jnp.add, state, state)):
        assert_totals(merged, (4, 8))
    for misuse_operator in (
        lambda: state * 2,
        lambda: 2 * state,
        lambda: state + 1,
        lambda: (1,) + state,  # noqa: RUF005
    ):
        with pytest.raises(TypeError, match="State"):
            misuse_operator()


@pytest.mark.parametrize("mask", [None, np.zeros(0, bool)])
def test_empty_batch_leaves_the_state_unchanged(mask):
    state = jmae.update(jmae.init(2), make_normal_array(3, 2), make_normal_array(3, 2, seed=1))
    empty_array = jnp.zeros((0, 2))
    for weights in (None, jnp.full((1, 2), jnp.nan)):
        updated = jmae.update(state, empty_array, empty_array, mask=mask, weights=weights)
        chex.assert_trees_all_equal(updated, state)


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_inf_and_nan_propagate_through_every_merge(value):
    state = jmae.update(jmae.init(), [value, 1], [0, 0])
    state = jmae.update(state, PREDS, TARGET)
    stacked = jax.tree.map(lambda *x: jnp.stack(x), state, jmae.init())
    merge_across_devices = jax.vmap(
        lambda s: jmae.merge(s, axis_name="d"), axis_name="d", out_axes=None
    )
    for result in (
        state,
        state + state,
        jmae.merge(stacked, axis=0),
        merge_across_devices(stacked),
    ):
        assert_close(jmae.compute(result), value)


def test_totals_round_trip():
    totals = np.array([1e9 + 0.25, np.inf]), np.array([2.0**43 + 1, 3])
    assert_totals(jmae.State.from_totals(*totals), totals, rtol=0)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_export_with_a_symbolic_batch_size(platform):
    init_kwargs, arrays, static_options = make_batch_with_all_options(5000)
    (row_count,) = jax.export.symbolic_shape("rows")

    def run_step(arrays):
        scalar_state = jmae.update(jmae.init(), arrays["preds"], 0 * arrays["preds"])
        return scalar_state, jmae.update(jmae.init(**init_kwargs), **arrays, **static_options)

    arrays = jax.device_put(arrays)
    abstract_arrays = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((row_count, *x.shape[1:]), x.dtype), arrays
    )
    platforms = sorted({jax.export.default_export_platform(), platform})
    exported = jax.export.export(jax.jit(run_step), platforms=platforms)(abstract_arrays)
    for length in (3, 5000):
        batch = jax.tree.map(lambda x, n=length: x[:n], arrays)
        scalar_state, grouped_state = exported.call(batch)
        assert_totals(scalar_state, compute_reference_totals(batch["preds"], 0 * batch["preds"]))
        assert_totals(
            grouped_state, compute_reference_totals(**batch, **init_kwargs, **static_options)
        )


def test_jitted_merge_of_many_states_is_not_unrolled():
    states = [jmae.State.from_totals(index, 1) for index in range(64)]
    assert_totals(jax.jit(jmae.merge)(*states), (2016, 64), rtol=0)
    assert str(jax.make_jaxpr(jmae.merge)(*states)).count("is_finite") == 2


@pytest.mark.parametrize("mapped_shape", [(1,), (3,), (700,), (30, 20)], ids=str)
def test_vmap_of_small_batches_agrees_with_float64_at_any_total_size(mapped_shape):
    init_kwargs, arrays, static_options = make_batch_with_all_options(5)
    preds = make_normal_array(*mapped_shape, *arrays.pop("preds").shape)

    def score_batch(preds):
        return jmae.mean_absolute_error(preds, **arrays, **init_kwargs, **static_options)

    for _ in mapped_shape:
        score_batch = jax.vmap(score_batch)
    expected = [
        compute_reference(x, **arrays, **init_kwargs, **static_options)
        for x in preds.reshape(-1, 5, 4, 4)
    ]
    assert_close(score_batch(preds), np.reshape(expected, (*mapped_shape, 3, 4)))


@pytest.mark.parametrize("map_kind", ["vmap", "shard_map"])
def test_named_metric_in_a_callback_under_an_unjitted_map(map_kind):
    metric, logged_results = jmae.Metric(groups={"store": ["a", "b"]}), []

    def log_result(errors):
        errors = np.asarray(errors)
        state = metric.update(metric.init(), errors, 0 * errors, groups=["b"])
        logged_results.append(jmae.table(state).to_dict()["mae/b"])

    def run_step(errors):
        jax.debug.callback(log_result, errors.reshape(1))
        return errors

    if map_kind == "vmap":
        jax.vmap(run_step, axis_name="d")(jnp.arange(4.0))
    else:
        jax.shard_map(run_step, mesh=make_mesh(d=4), in_specs=jax.P("d"), out_specs=jax.P("d"))(
            jnp.arange(4.0)
        )
    jax.effects_barrier()
    assert sorted(logged_results) == [0, 1, 2, 3]
