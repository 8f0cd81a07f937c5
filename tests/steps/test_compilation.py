"""Tests of compilation: host data compiles nothing for a new length or a new set of labels."""

import gc
import tracemalloc

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    STATISTICS,
    assert_close,
    assert_totals,
    make_mesh,
    make_normal_array,
    mark_slow,
    record_compilations,
)
from jax.sharding import AxisType

import jmae


def score_stores(labels, like=None):
    metric = jmae.Metric(groups={"store": labels}, statistic="bias")
    errors = np.arange(len(labels))
    return metric.update(metric.init(like), errors, 0 * errors, groups=np.array(labels))


def test_record_compilations_detects_a_compilation():
    with record_compilations() as compiled:
        jax.jit(lambda x: x)(1)
    assert len(compiled) == 1


@pytest.mark.parametrize("num_groups", [3, 40])
@pytest.mark.parametrize("num_batches", [50, mark_slow(5000)])
def test_new_batch_lengths_compile_nothing_and_retain_no_memory(num_batches, num_groups):
    errors, ids = make_normal_array(num_batches + 1), np.arange(num_batches + 1) % num_groups

    def add_batch(states, length):
        return jmae.update(states, errors[:length], 0 * errors[:length], groups=ids[:length])

    states = add_batch(jmae.init(num_groups=num_groups, statistic=STATISTICS), 1)
    tracemalloc.start()
    with record_compilations() as compiled:
        for length in range(2, num_batches + 2):
            states = add_batch(states, length)
    gc.collect()
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert compiled == []
    assert retained_bytes < 2**18
    assert states["rmse"].totals()[1].sum() == sum(range(num_batches + 2))


def test_new_labels_compile_nothing_from_init_to_table():
    with record_compilations() as compiled:
        states = [score_stores(list(range(size))) for size in range(1, 51)]
        totals = [sum(states), jmae.merge(*states), jmae.merge({"a": states[0]}, {"a": states[9]})]
        metric = jmae.Metric({"part": [*"xyz"]}, groups={"store": [*"abcde"]}, statistic=STATISTICS)
        dask_errors = da.ones((7, 3), chunks=2)
        _, values = metric.forward(metric.init(), dask_errors, 0 * dask_errors, groups=["b"] * 7)
        per_series = jmae.mean_absolute_error(np.ones((2, 71)), np.zeros((2, 71)), 71)
        table = jmae.table(totals[0]).to_dict()
        restored = type(totals[0]).from_totals(*totals[0].totals())
    assert compiled == []
    for total in (*totals[:2], restored):
        assert_totals(total, (np.arange(50) * np.arange(50, 0, -1), np.arange(50, 0, -1)))
    assert table["bias/7"] == 7
    assert_close(values["rmse"][1], [1, 1, 1])
    assert_close(per_series, np.ones(71))


def make_ones(state):
    return np.ones(state.sum.shape)


# call_name: (call, whether it compiles for every JAX state of a new shape), as documented in the
# section "NumPy or JAX" of docs/reference.md.
CALLS = {
    "compute": (jmae.compute, True),
    "reset": (jmae.reset, True),
    "reduce": (lambda state: jmae.merge(state, axis=0), True),
    "add": (lambda state: state + state, True),
    "update": (lambda state: jmae.update(state, make_ones(state), make_ones(state)), False),
    "select": (lambda state: jmae.select(state, {0: 1}), False),
}


@pytest.mark.parametrize("call_name", CALLS)
@pytest.mark.parametrize("state_case", ["numpy", "named", "17 results", "16 results", "sharded"])
def test_compilation_behaviour_matches_the_reference_page(state_case, call_name):
    state = {
        "numpy": lambda: jax.device_get(jmae.init(5)),
        "named": lambda: jmae.Metric({"part": [*"xyz"]}).init(),
        "17 results": lambda: jmae.init(17),
        "16 results": lambda: jmae.init(16),
        "sharded": lambda: jax.device_put(
            jmae.init(32), jax.NamedSharding(make_mesh(d=4), jax.P("d"))
        ),
    }[state_case]()
    call, always_compiles = CALLS[call_name]
    jax.clear_caches()
    with record_compilations() as table_compilations:
        repr(jmae.table(state, baseline=state))
    with record_compilations() as first_compilations:
        call(state)
    with record_compilations() as second_compilations:
        call(state)
    assert table_compilations == second_compilations == []
    assert bool(first_compilations) == (
        state_case in ("16 results", "sharded") or (always_compiles and state_case != "numpy")
    )


LIKE_FACTORIES = {
    "uncommitted": lambda: None,
    "one device": lambda: jax.device_put(0, jax.devices("cpu")[2]),
    "auto mesh": lambda: jax.device_put(0, jax.NamedSharding(make_mesh(d=4), jax.P())),
    "explicit mesh": lambda: jax.device_put(
        0, jax.NamedSharding(make_mesh(AxisType.Explicit, d=4), jax.P())
    ),
}


def assert_same_sharding(state, expected):
    for leaf, expected_leaf in zip(state, expected, strict=True):
        assert isinstance(leaf, jax.Array)
        assert (leaf.committed, jax.typeof(leaf)) == (
            expected_leaf.committed,
            jax.typeof(expected_leaf),
        )
        assert leaf.sharding.is_equivalent_to(expected_leaf.sharding, leaf.ndim)


@pytest.mark.parametrize("sharding_case", LIKE_FACTORIES)
def test_host_computed_states_have_the_sharding_of_jit_outputs(sharding_case):
    like = LIKE_FACTORIES[sharding_case]()
    with jax.transfer_guard("disallow"):
        state = score_stores([1, 2], like)
        merged = score_stores([1], like) + score_stores([2], like)
    expected = jax.jit(lambda state: state)(jmae.init(2, like=like))
    assert_same_sharding(state, expected)
    assert_same_sharding(merged, expected)


def test_host_computed_states_use_the_current_mesh():
    state_without_mesh = score_stores([1, 2])
    with jax.set_mesh(make_mesh(AxisType.Explicit, d=4)):
        updated = jmae.update(state_without_mesh, [1], [0], groups={"store": [1]})
        for state in (score_stores([1, 2]), updated, state_without_mesh + score_stores([2])):
            assert_same_sharding(state, jmae.init(2))


def test_jitted_step_that_donates_host_computed_states_traces_once():
    traces = []

    @jax.jit(donate_argnums=0)
    def update_state(state, errors):
        traces.append(state)
        return jmae.update(state, errors, 0 * errors, groups={"store": jnp.array([1, 2])})

    state = score_stores([1, 2])
    for _ in range(3):
        state = jmae.update(update_state(state, jnp.ones(2)), [1], [0], groups={"store": [2]})
    assert len(traces) == 1
    assert_totals(state, ([3, 7], [4, 7]))


def test_sharded_state_keeps_its_sharding():
    sharding = jax.NamedSharding(make_mesh(d=4), jax.P("d"))
    state = jmae.update(jax.device_put(jmae.init(32), sharding), np.ones(32), np.zeros(32))
    assert state.sum.sharding.is_equivalent_to(sharding, 1)
    assert_totals(state, np.ones((2, 32)))


@pytest.mark.parametrize("has_clusters", [False, True])
def test_bootstrap_pads_host_data_and_keeps_its_draws(has_clusters):
    key, errors, ids = jax.random.key(1), make_normal_array(256, 2), np.arange(256) // 3

    def add_batch(state, length, to_array):
        target = np.ma.masked_greater(errors[:length] ** 2, 3)
        options = {"weights": abs(errors[:1]), "groups": ids[:length] % 2}
        options |= {"clusters": ids[:length]} if has_clusters else {}
        return jmae.bootstrap.update(state, key, to_array(errors[:length]), target, **options)

    on_host = on_device = jmae.bootstrap.init(12, num_groups=2)
    for length in (1, 7, 129):
        on_host, on_device = (
            add_batch(on_host, length, np.asarray),
            add_batch(on_device, length, jnp.asarray),
        )
    assert_totals(on_host.replicates, on_device.replicates.totals(), rtol=1e-5)
    with record_compilations() as compiled:
        for length in range(65, 257, 10):
            on_host = add_batch(on_host, length, np.asarray)
    # The padded sizes 96, 128 and 256 compile; 192 was compiled above. NumPy sums clustered data.
    assert len(compiled) == (0 if has_clusters else 3)


@pytest.mark.parametrize("uses_merge", [False, True])
def test_barrier_separates_the_steps_of_an_unrolled_loop(uses_merge):
    """Without the barriers, XLA's compile time is superlinear in the number of steps."""

    def run_steps(state, errors):
        for row in errors:
            if uses_merge:
                state += jmae.update(jmae.init(), row, 0 * row)
            else:
                state = jmae.update(state, row, 0 * row)
        return state

    errors = make_normal_array(4, 8)
    lowered = jax.jit(run_steps).lower(jmae.init(), errors)
    assert lowered.as_text().count("optimization_barrier") == len(errors) * (1 + uses_merge)
    assert_totals(lowered.compile()(jmae.init(), errors), (np.float64(abs(errors)).sum(), 32))
