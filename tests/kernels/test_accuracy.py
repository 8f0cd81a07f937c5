"""Tests that the kernels' sums do not accumulate rounding error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    STATISTICS,
    assert_close,
    assert_totals,
    compute_reference,
    compute_reference_totals,
    make_mesh,
    make_normal_array,
)
from jax.sharding import NamedSharding, PartitionSpec

import jmae


@pytest.mark.parametrize("option", [None, "mask", "groups"])
@pytest.mark.slow
def test_one_batch_of_more_than_2_to_the_31_elements(option):
    row_count, column_count = 2**16 + 1, 2**15 + 1

    @jax.jit
    def update_broadcast_batch(row, option_values):
        preds = jnp.broadcast_to(row, (row_count, column_count))
        options = {option: option_values} if option else {}
        state = jmae.init(num_groups=2 if option == "groups" else None)
        return jmae.update(state, preds, jnp.zeros_like(preds), **options)

    total, count = update_broadcast_batch(
        jnp.ones(column_count, jnp.uint8), jnp.ones(row_count, jnp.int8)
    ).totals()
    assert count.sum() == row_count * column_count
    assert_close(total.sum(), row_count * column_count, rtol=1e-5)


@pytest.mark.parametrize(
    ("num_outputs", "num_groups"), [(1, None), (3, None), (1, 2), (1, 5000), (3, 2)]
)
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("xp", [jnp, np], ids=["device", "host"])
@pytest.mark.slow
def test_large_batch_of_equal_values_does_not_drift(num_outputs, num_groups, is_weighted, xp):
    shape = (2**23 + 1, 3)
    sharding = NamedSharding(make_mesh(d=1), PartitionSpec()) if xp is jnp else None
    preds = xp.full(shape, 0.1, np.float32, device=sharding)
    state = jmae.update(
        jmae.init(num_outputs, num_groups=num_groups),
        preds,
        xp.zeros_like(preds),
        weights=preds * 7 if is_weighted else None,
        groups=num_groups and xp.zeros(shape, jnp.int8),
    )
    if num_groups:
        state = jmae.merge(state, axis=0)
    np.testing.assert_allclose(jmae.compute(state), 0.1, rtol=1e-5)
    assert is_weighted or state.totals()[1].sum() == preds.size


@pytest.mark.parametrize("shape", [(1000,), (8000,), (2700, 3), (10**5,), (10**4, 3), (99, 509)])
@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
@pytest.mark.slow
def test_equal_weights_do_not_drift(shape, rank, to_array):
    preds = make_normal_array(*shape)
    for weight in (0.1, 0.7, 2.4472213):
        weights = np.full(shape[:rank], weight, np.float32)
        for num_outputs in {(), shape[1:]}:
            state = jmae.update(jmae.init(num_outputs), to_array(preds), 0 * preds, weights=weights)
            assert_totals(
                state, compute_reference_totals(preds, 0 * preds, num_outputs, weights=weights)
            )


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("shape", [(8, 24, 20), (32, 12, 8), (7, 32, 32), (5, 5, 5, 7, 9)])
def test_small_batches_with_several_short_axes(shape, to_array):
    tenths, errors = np.full(shape, 0.1, np.float32), make_normal_array(*shape)
    assert_close(jmae.mean_absolute_error(to_array(tenths), to_array(0 * tenths)), 0.1)
    weights = np.where(make_normal_array(*shape, seed=1) < 0, 0.1, 0.9).astype(np.float32)
    state = jmae.update(
        jmae.init(), to_array(errors), to_array(0 * errors), weights=to_array(weights)
    )
    assert_totals(state, compute_reference_totals(errors, 0 * errors, weights=weights))


# On a CPU, these shapes lie on both sides of the sizes at which a fold's slices widen.
@pytest.mark.parametrize(
    "shape", [(50, 63, 3), (50, 64, 3), (20, 191, 3), (20, 192, 3), (5, 1027, 3), (2, 131, 129)]
)
@pytest.mark.parametrize("statistics", [("mae",), STATISTICS])
def test_vmap_with_outputs_matches_float64(shape, statistics):
    errors, mask = make_normal_array(*shape) + 3, make_normal_array(*shape[:2], seed=1) < 1
    state = jmae.init(shape[-1], statistic=statistics)
    update_members = jax.vmap(lambda preds, mask: jmae.update(state, preds, 0 * preds, mask=mask))
    actual = jmae.compute(update_members(errors, mask))
    options = {"num_outputs": (shape[0], shape[2]), "output_axes": (0, 2), "mask": mask}
    for statistic in statistics:
        expected = compute_reference(errors, 0 * errors, statistic=statistic, **options)
        assert_close(actual[statistic], expected)
