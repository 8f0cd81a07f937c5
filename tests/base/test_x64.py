"""Tests that with x64 off, a 64-bit JAX array keeps its precision, as data or as a state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_totals, make_mesh

import jmae

pytestmark = pytest.mark.filterwarnings("error")  # JAX warns when it truncates a dtype.

LARGE_VALUE = 1e9 + 1  # float32 rounds it to 1e9.


def put_64_bit(tree):
    with jax.enable_x64():
        return jax.device_put(tree)


def make_float64_state(total, state_class=jmae.State):
    with jax.enable_x64():
        return state_class.from_totals(total, 1)


def make_named_state(stores):
    state_class = type(jmae.Metric(groups={"store": stores}).init())
    return make_float64_state(np.full(len(stores), LARGE_VALUE), state_class)


def assert_float64_totals(state, expected):
    assert {leaf.dtype.name for leaf in state} == {"float64"}
    assert_totals(state, expected, rtol=1e-14)


def compute_loss(preds, target):
    return jmae.mean_absolute_error(preds, target)


def compute_forward_loss(preds, target):
    return jmae.forward({"a": jmae.init()}, preds, target, mask=[True])[1]["a"]


GRADIENT_FUNCTIONS = {
    "grad": jax.grad(compute_loss),
    "forward": jax.grad(compute_forward_loss),
    "jit of grad": jax.jit(jax.grad(compute_loss)),
    "grad of jit": jax.grad(jax.jit(compute_loss)),
    "jacfwd": jax.jacfwd(compute_loss),
}


@pytest.mark.parametrize("function_name", GRADIENT_FUNCTIONS)
def test_gradient_uses_the_full_precision_of_a_float64_target(function_name):
    jax.clear_caches()  # Another case's trace of the derivative rule would hide a failure.
    gradient = GRADIENT_FUNCTIONS[function_name](
        jnp.array([1e9]), put_64_bit(np.array([LARGE_VALUE]))
    )
    assert gradient.dtype == np.float32
    assert_close(gradient, [-1])


@pytest.mark.parametrize(
    ("preds", "target", "expected"),
    [
        (LARGE_VALUE, LARGE_VALUE + 2, 2),
        (2**60, 2**60 + 3, 3),
        (LARGE_VALUE + 0j, LARGE_VALUE + 3 + 4j, 5),
    ],
)
def test_64_bit_data_is_subtracted_before_it_is_narrowed(preds, target, expected):
    preds, target = np.array([preds]), put_64_bit(np.array([target]))
    values = [
        jmae.mean_absolute_error(preds, target),
        jmae.compute(jmae.update(jmae.init(), put_64_bit(preds), target)),
        jmae.compute(jmae.score(preds, target)),
    ]
    assert [(value.dtype, value.item()) for value in values] == [(np.float32, expected)] * 3


def test_64_bit_masks_weights_and_group_ids_do_not_wrap():
    errors, int64_values = jnp.array([1.0, 3.0]), put_64_bit(np.array([2**32, 3 * 2**32]))
    assert_close(
        jmae.mean_absolute_error(errors, 0 * errors, mask=int64_values, weights=int64_values), 2.5
    )
    assert np.isnan(
        jmae.mean_absolute_error(errors, 0 * errors, num_groups=2, groups=int64_values)
    ).all()


@pytest.mark.parametrize("put_keys", [put_64_bit, np.asarray])
def test_64_bit_group_labels_stay_distinct(put_keys):
    labels = [2**40, 2**40 + 1]
    metric, errors = jmae.Metric(groups={"id": labels}), jnp.array([1.0, 3.0])
    keys = {"id": put_keys(np.array(labels[::-1]))}
    assert_totals(metric.update(metric.init(), errors, 0 * errors, groups=keys), ([3, 1], [1, 1]))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_float64_state_stays_float64(transform):
    state, ones = make_float64_state(LARGE_VALUE), jnp.ones(2)
    assert_float64_totals(transform(lambda x: x + x)(state), (2 * LARGE_VALUE, 2))
    assert_float64_totals(transform(jmae.merge)(*[state] * 10), (10 * LARGE_VALUE, 10))
    assert_float64_totals(transform(jmae.update)(state, ones, 0 * ones), (LARGE_VALUE + 2, 3))
    assert_float64_totals(
        transform(lambda x: jmae.update(x, [LARGE_VALUE], [0]))(state), (2 * LARGE_VALUE, 2)
    )
    assert_float64_totals(transform(jmae.reset)(state), (0, 0))
    assert transform(jmae.compute)(state).item() == LARGE_VALUE


def test_named_float64_state_stays_float64():
    state = make_named_state([*"ab"])
    updated, values = jmae.forward(state, [LARGE_VALUE], [0], groups={"store": ["a"]})
    assert_float64_totals(updated, ([2 * LARGE_VALUE, LARGE_VALUE], [2, 1]))
    assert np.asarray(values)[0] == LARGE_VALUE
    assert_float64_totals(
        state + make_named_state([*"bc"]), (np.array([1, 2, 1]) * LARGE_VALUE, [1, 2, 1])
    )
    assert_float64_totals(jmae.select(state, {"store": "b"}), (LARGE_VALUE, 1))
    assert_float64_totals(jmae.merge(state, axis="store"), (2 * LARGE_VALUE, 2))
    assert list(jmae.table(state).to_dict().values()) == [LARGE_VALUE, LARGE_VALUE]
    resampled = jmae.bootstrap.resample(state, "store", 20)
    assert_float64_totals(resampled.estimate, (2 * LARGE_VALUE, 2))
    assert_close(jmae.bootstrap.interval(resampled), [LARGE_VALUE, LARGE_VALUE], rtol=1e-12)


def test_float64_state_merges_with_its_numpy_copies():
    state = make_float64_state(LARGE_VALUE)
    numpy_state = jax.device_get(state)
    assert_float64_totals(jmae.merge(numpy_state, numpy_state, state), (3 * LARGE_VALUE, 3))
    assert_float64_totals(numpy_state + state, (2 * LARGE_VALUE, 2))


def test_states_of_two_dtypes_keep_them_in_a_tree_and_cannot_be_merged():
    states = jmae.update({"wide": make_float64_state(LARGE_VALUE), "narrow": jmae.init()}, [1], [0])
    assert_float64_totals(states["wide"], (LARGE_VALUE + 1, 2))
    assert jmae.compute(states)["narrow"].dtype == np.float32
    with pytest.raises(ValueError, match="Can't merge a float64 state"):
        states["wide"] + states["narrow"]


def test_float64_state_as_a_scan_carry_with_a_gradient():
    def evaluate_batch(errors, state):
        state, _ = jax.lax.scan(lambda x, row: (jmae.update(x, row, 0 * row), None), state, errors)
        return jmae.compute(state), state

    gradient, state = jax.grad(evaluate_batch, has_aux=True)(
        jnp.ones((3, 1)), make_float64_state(LARGE_VALUE)
    )
    assert_float64_totals(state, (LARGE_VALUE + 3, 4))
    assert_close(gradient, np.full((3, 1), 0.25))


def test_float64_state_merges_across_devices():
    @jax.shard_map(mesh=make_mesh(d=4), in_specs=jax.P("d"), out_specs=jax.P())
    def merge_devices(stacked):
        return jmae.merge(stacked, axis=0, axis_name="d")

    merged = jax.jit(merge_devices)(make_float64_state(np.full(4, LARGE_VALUE)))
    assert_float64_totals(merged, (4 * LARGE_VALUE, 4))


@pytest.mark.parametrize("clusters", [None, [0, 1]], ids=["rows", "clusters"])
def test_float64_bootstrap_stays_float64(clusters):
    with jax.enable_x64():
        state = jmae.bootstrap.init(4)
    state = jmae.bootstrap.update(
        state, jax.random.key(0), [LARGE_VALUE] * 2, [0, 0], clusters=clusters
    )
    assert_float64_totals(state.estimate, (2 * LARGE_VALUE, 2))
    total, count = state.replicates.totals()
    assert_close(total, LARGE_VALUE * count, rtol=1e-14)


def test_bootstrap_has_the_same_draws_for_numpy_and_jax_float64():
    bootstrap_and_key = (jmae.bootstrap.init(4), jax.random.key(0))
    target = LARGE_VALUE + np.arange(4)
    expected = jmae.bootstrap.update(*bootstrap_and_key, jnp.full(4, 1e9), target)
    actual = jmae.bootstrap.update(*bootstrap_and_key, jnp.full(4, 1e9), put_64_bit(target))
    assert_totals(actual.estimate, (10, 4))
    assert_totals(actual.replicates, expected.replicates.totals())


def test_pad_batch_keeps_a_64_bit_dtype():
    padded, _ = jmae.pad_batch(put_64_bit(np.array([LARGE_VALUE])), 2)
    assert padded.tolist() == [LARGE_VALUE, 0]
