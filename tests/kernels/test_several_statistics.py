"""Tests that several statistics share one pass over a batch, without affecting each other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    STATISTICS,
    assert_agrees,
    assert_close,
    make_batch_with_all_options,
    make_mesh,
    make_normal_array,
    mark_slow,
    use_platform_kernels,
)

import jmae

PREDS, TARGET = make_normal_array(8, 3), make_normal_array(8, 3, seed=1)
STORES = jnp.array([3, 5, 3, 5, 5, 5, 3, 3])
parametrize_platforms = pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])


def count_passes(function, *args):
    """Counts the passes in `function`'s jaxpr. Each pass dispatches on the platform once."""
    jaxpr_text = jax.make_jaxpr(function)(*args).pretty_print(custom_pp_eqn_rules=False)
    return jaxpr_text.count("platform_index[")


def update_by_key(preds, target):
    metric = jmae.Metric(groups={"store": [3, 5]}, statistic=STATISTICS)
    return metric.update(metric.init(), preds, target, groups={"store": STORES})


def update_all_statistics(preds, target, **options):
    return jmae.update(jmae.init(statistic=STATISTICS), preds, target, **options)


INTERFACES = {
    "update": update_all_statistics,
    "forward": lambda *batch: jmae.forward(jmae.init(3, statistic=STATISTICS), *batch),
    "score": lambda *batch: jmae.score(*batch, by={"s": [1, 2] * 4}, statistic=STATISTICS),
    "Metric with device keys": update_by_key,
    "host target": lambda preds, _: update_all_statistics(
        preds, np.float64(TARGET), mask=TARGET > 0
    ),
    "jit": jax.jit(update_all_statistics),
    "shard_map": lambda *batch: jax.shard_map(
        lambda *batch: update_all_statistics(*batch, axis_name="d"),
        mesh=make_mesh(d=4),
        in_specs=jax.P("d"),
        out_specs=jax.P(),
    )(*batch),
    "vmap": jax.vmap(update_all_statistics),
}


@pytest.mark.parametrize("interface_name", INTERFACES)
def test_three_statistics_take_one_pass(interface_name):
    assert count_passes(INTERFACES[interface_name], PREDS, TARGET) == 1


def test_states_with_different_inputs_or_settings_take_one_pass_each():
    states = {
        "all": jmae.init(statistic=STATISTICS),
        "angles": jmae.Metric(statistic="bias", period=1).init(),
        "columns": jmae.init(3, statistic="rmse"),
        "masked": jmae.init(statistic=STATISTICS),
    }

    def update_states(preds, target):
        masks = dict.fromkeys(states) | {"masked": target > 0}
        return jmae.update(states, preds, target, mask=masks)

    assert count_passes(update_states, PREDS, TARGET) == 4
    updated = jax.jit(update_states)(PREDS, TARGET)
    assert_agrees(updated["all"], PREDS, TARGET)
    assert_agrees({"bias": updated["angles"]}, PREDS, TARGET, period=1)
    assert_agrees({"rmse": updated["columns"]}, PREDS, TARGET, 3)
    assert_agrees(updated["masked"], PREDS, TARGET, mask=TARGET > 0)


def test_two_states_of_one_statistic_can_be_donated():
    states = jmae.update([jmae.init(), jmae.init()], *jax.device_put((PREDS, TARGET)))
    states = jax.jit(jmae.update, donate_argnums=0)(states, PREDS, TARGET)
    assert [state.count for state in states] == [48, 48]


@parametrize_platforms
@pytest.mark.parametrize("output_count", [1, 3, mark_slow(40)])
@pytest.mark.parametrize("row_count", [mark_slow(31), mark_slow(33), mark_slow(200), 9001])
def test_extreme_error_affects_each_statistic_independently(platform, row_count, output_count):
    shape = (row_count, 2**13 // row_count + 1, output_count)
    output_shape = shape[1:] if output_count > 1 else ()
    with use_platform_kernels(platform):
        for error, expected_rmse in [(1e25, np.nan), (np.inf, np.inf), (np.nan, np.nan)]:
            preds = jnp.ones(shape).at[-1].set(-error)
            states = jmae.update(
                jmae.init(output_shape, statistic=STATISTICS), preds, jnp.zeros(shape)
            )
            results = {name: np.unique(value) for name, value in jmae.compute(states).items()}
            assert_close(results["rmse"], [expected_rmse])
            assert_close(results["mae"], [error / row_count])
            assert_close(results["bias"], [-error / row_count])


@pytest.mark.parametrize(
    ("platform", "row_count"),
    [("cpu", 50), mark_slow("cpu", 2051), mark_slow("cuda", 2051), mark_slow("tpu", 50)],
)
def test_joint_derivatives_equal_separate_derivatives(platform, row_count):
    init_kwargs, arrays, static_options = make_batch_with_all_options(row_count)
    arrays["preds"][~arrays["mask"]] = np.inf

    def compute_derivatives(statistics):
        def compute_results(preds, weights):
            batch = arrays | {"preds": preds, "weights": weights}
            states = jmae.update(
                jmae.init(**init_kwargs, statistic=statistics), **batch, **static_options
            )
            return jmae.compute(jmae.merge(states, axis=(0, 1)))

        primals = arrays["preds"], arrays["weights"]
        _, tangents = jax.jvp(
            compute_results, primals, (abs(make_normal_array(*primals[0].shape)), 0 * primals[1])
        )
        gradients = jax.jacrev(compute_results, (0, 1))(*primals)
        return {name: (tangents[name], *gradients[name]) for name in statistics}

    with use_platform_kernels(platform):
        joint_derivatives = jax.jit(lambda: compute_derivatives(STATISTICS))()
        separate_derivatives = jax.jit(
            lambda: {name: compute_derivatives((name,))[name] for name in STATISTICS}
        )()
    for actual, expected in zip(
        jax.tree.leaves(joint_derivatives), jax.tree.leaves(separate_derivatives), strict=True
    ):
        np.testing.assert_allclose(
            actual, expected, atol=2e-6 * abs(expected).max(), equal_nan=False
        )


@pytest.mark.parametrize("error", [1e25, np.inf])
def test_nonfinite_rmse_does_not_affect_the_gradient_of_the_mae(error):
    def compute_loss(preds):
        return jmae.forward(jmae.init(statistic=STATISTICS), preds, jnp.zeros(2))[1]["mae"]

    assert_close(jax.grad(compute_loss)(jnp.array([-1, error])), [-0.5, 0.5])


@pytest.mark.parametrize("row_count", [32_700, 33_400], ids=["rows", "flattened rows"])
@pytest.mark.parametrize("mask_shape", [(), (1,), (3,)], ids=["scalar", "per row", "full"])
def test_a_few_outputs_on_one_device(row_count, mask_shape):
    preds, target = (make_normal_array(row_count, 3, seed=seed) for seed in range(2))
    mask = make_normal_array(row_count, *mask_shape, seed=2) > 0 if mask_shape else np.True_
    arrays = {"preds": preds, "target": target, "mask": mask}
    on_one_device = jax.device_put(arrays, jax.NamedSharding(make_mesh(d=1), jax.P()))
    states = jmae.update(jmae.init(3, statistic=STATISTICS), **on_one_device)
    assert_agrees(states, **arrays, num_outputs=3)
