"""Tests of `jmae.bootstrap.resample`, which bootstraps an axis of a state."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from helpers import (
    STATISTICS,
    assert_close,
    assert_totals,
    get_last_member,
    make_batch_with_all_options,
    make_mesh,
    mark_slow,
    parametrize_statistics,
    record_compilations,
    run_on_devices,
)
from jax.sharding import AxisType

import jmae
from jmae import bootstrap

KEY = jax.random.key(0)


def make_backtest_frame(num_series=40, seed=0):
    """Returns series of varying length and error scale. Some have no row at the last horizon."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, 9, num_series)
    series = np.repeat(np.arange(num_series), lengths)
    horizon = np.concatenate([np.arange(length) // 2 + 1 for length in lengths])
    noise = rng.normal(size=len(series)) * rng.exponential(size=num_series)[series]
    sales = rng.normal(size=len(series))
    columns = {"sales": sales, "old": sales + noise + 0.3, "new": sales + 0.9 * noise}
    return pd.DataFrame({"series": series, "horizon": horizon, **columns})


def assert_bootstraps_close(actual, expected):
    """Errors cancel in a bias, so the absolute tolerance scales with the largest total."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_state, expected_state in zip(actual, expected, strict=True):
        for actual_total, expected_total in zip(
            actual_state.totals(), expected_state.totals(), strict=True
        ):
            assert actual_total.shape == expected_total.shape
            np.testing.assert_allclose(
                actual_total, expected_total, rtol=1e-6, atol=1e-6 * np.nanmax(abs(expected_total))
            )


LABEL_FACTORIES = {
    "text": lambda numbers: np.char.add("series ", numbers.astype(str)),
    "integers": lambda numbers: (numbers - 7) * 2**31,
    "floats": lambda numbers: np.float32(numbers / 10),
    "timezone-aware": lambda x: pd.to_datetime(x, unit="D", utc=True).tz_convert("Asia/Tokyo"),
    "pairs": lambda x: pd.MultiIndex.from_arrays([x // 3, pd.to_datetime(x % 3, unit="D")]),
}


@pytest.mark.parametrize(
    ("statistic", "label_type"), [*zip([*STATISTICS, "mae", "mae"], LABEL_FACTORIES, strict=True)]
)
def test_resample_gives_the_draws_of_an_update_with_clusters(statistic, label_type):
    df = make_backtest_frame()
    clusters, weights = LABEL_FACTORIES[label_type](df.series.to_numpy()), abs(df.sales)
    by = {"horizon": df.horizon, "series": clusters}
    state = jmae.score(df.old, df.sales, by=by, weights=weights, statistic=statistic)
    resampled = bootstrap.resample(state, "series", 30)

    metric = jmae.Metric(groups={"horizon": [1, 2, 3, 4]}, statistic=statistic)
    options = {"groups": df, "weights": weights, "clusters": clusters}
    # NumPy sums the pandas column, and compiled code sums the JAX array.
    for preds in (df.old, jnp.asarray(df.old)):
        updated = bootstrap.update(bootstrap.init(30, metric), KEY, preds, df.sales, **options)
        assert_bootstraps_close(resampled, updated)
        assert_close(
            jmae.table(resampled + updated).to_pandas()["count"], 2 * resampled.estimate.count
        )
    np.testing.assert_allclose(bootstrap.interval(resampled, baseline=updated), 0, atol=1e-5)


@pytest.mark.parametrize(("num_clusters", "num_replicates"), [(511, 1025), (513, 1023), (1100, 2)])
def test_draws_are_consistent_across_block_boundaries(num_clusters, num_replicates):
    errors = np.random.default_rng(0).random(num_clusters, np.float32)
    state = jmae.update(jmae.init(num_clusters), errors, 0 * errors)
    empty_bootstrap, ids = bootstrap.init(num_replicates), jnp.arange(num_clusters)
    expected = bootstrap.update(empty_bootstrap, KEY, errors, 0 * errors, clusters=ids)
    assert_bootstraps_close(bootstrap.resample(state, 0, num_replicates), expected)


def test_numpy_jax_and_traced_states_give_equal_bootstraps(x64):
    df = make_backtest_frame()
    models = dict(df[["old", "new"]])
    states = jmae.score(models, df.sales, by=df[["series", "horizon"]], statistic=STATISTICS)
    states["by series"] = jmae.score(df.old[:50], df.sales[:50], by=df.series[:50])

    def resample_series(states):
        return bootstrap.resample(states, "series", 50)

    def list_bootstraps(bootstraps):
        return jax.tree.leaves(bootstraps, lambda node: isinstance(node, bootstrap.Bootstrap))

    numpy_bootstraps = resample_series(pickle.loads(pickle.dumps(states)))
    assert all(not leaf.flags.writeable for leaf in jax.tree.leaves(numpy_bootstraps))
    assert isinstance(bootstrap.interval(numpy_bootstraps["by series"])[0], np.floating)
    assert_bootstraps_close(numpy_bootstraps["new"]["rmse"], resample_series(states["new"]["rmse"]))
    for jax_bootstraps in (
        resample_series(jax.device_put(states)),
        jax.jit(resample_series)(states),
    ):
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(jax_bootstraps))
        for actual, expected in zip(
            list_bootstraps(jax_bootstraps), list_bootstraps(numpy_bootstraps), strict=True
        ):
            assert_bootstraps_close(actual, expected)
            bounds = bootstrap.interval(actual), bootstrap.interval(expected)
            np.testing.assert_allclose(*bounds, atol=1e-5)


@pytest.mark.parametrize("map_kind", ["pmap", "shard_map"])
def test_resample_inside_and_after_a_device_map(map_kind):
    errors, ids = np.random.default_rng(0).random(64, np.float32), np.arange(64) % 12

    def update_and_resample(errors, ids):
        state = jmae.update(jmae.init(num_groups=12), errors, 0 * errors, groups=ids)
        merged = jmae.merge(state, axis_name="d")
        return merged, jmae.merge(bootstrap.resample(state, 0, 40), axis_name="d")

    merged, resampled_on_devices = get_last_member(
        run_on_devices(map_kind, update_and_resample, errors, ids)
    )
    expected = bootstrap.update(bootstrap.init(40), KEY, errors, 0 * errors, clusters=ids)
    assert_bootstraps_close(bootstrap.resample(merged, 0, 40), expected)
    assert_bootstraps_close(resampled_on_devices, expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("partition_spec", [jax.P(), jax.P("d"), jax.P(None, "d")])
def test_resample_accepts_a_sharded_state(axis_type, partition_spec):
    errors = np.random.default_rng(0).random((12, 4))
    state = jmae.update(jmae.init((12, 4)), errors, 0 * errors)
    sharded = jax.device_put(state, jax.NamedSharding(make_mesh(axis_type, d=4), partition_spec))
    with jax.transfer_guard("disallow"):
        resampled = bootstrap.resample(sharded, 0, 40)
    assert_bootstraps_close(resampled, bootstrap.resample(state, -2, 40))
    assert len(resampled.replicates.sum.devices()) == 4
    assert_close(
        bootstrap.interval(resampled), jmae.table(resampled).to_pandas()[["low", "high"]].T
    )


@pytest.mark.parametrize("transfer", [jax.device_get, jax.device_put, None])
def test_empty_element_adds_nothing_and_nan_affects_only_its_result(transfer):
    by = {"series": [*"aabbccdd"], "part": [0, 1, 0, 1, 0, 2, 3, 3]}
    state = jmae.score([2, 1, 2, np.nan, 2, np.inf, 5, 5], np.zeros(8), by=by)
    if transfer is None:
        resampled = jax.jit(lambda state: bootstrap.resample(state, "series"))(state)
    else:
        resampled = bootstrap.resample(transfer(state), "series")
    assert_close(jmae.compute(resampled.estimate), [2, np.nan, np.inf, 5])
    assert_close(bootstrap.interval(resampled), [[2, np.nan, np.nan, np.nan]] * 2)


def test_resample_works_in_strict_modes():
    state = jmae.score(np.arange(40), np.zeros(40), by={"a": np.arange(40) // 2, "b": [0, 1] * 20})
    expected = bootstrap.interval(bootstrap.resample(state, "a", 9))
    jax.clear_caches()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        for function in (bootstrap.resample, jax.jit(bootstrap.resample, static_argnums=(1, 2))):
            assert_close(bootstrap.interval(function(state, "a", 9)), expected)


def test_resample_preserves_the_nan_cause():
    state = jmae.score([1, 2, 3], [0, 0, 0], by={"series": [1, 2, 3]})
    lost_residue = state._replace(residue=np.zeros((3, 4), np.float32))
    double_counted = state._replace(residue=state.residue - np.float32([0, 0, 0, 2.0**101]))
    for nan_state, cause in [(lost_residue, "checkpoint"), (double_counted, "copies")]:
        resampled = bootstrap.resample(nan_state, "series", 20)
        assert np.isnan(jmae.compute(resampled.replicates)).all()
        assert cause in repr(jmae.table(resampled))


def test_95_percent_intervals_have_nominal_coverage():
    rng = np.random.default_rng(0)
    errors = rng.exponential(size=(1, 400, 1000)) * rng.uniform(0.5, 1.5, (3, 400, 1000))
    state = jmae.update(jmae.init((400, 1000)), errors, 0 * errors)
    low, high = bootstrap.interval(bootstrap.resample(state, 0))
    assert 0.93 <= np.mean((low < 1) & (high > 1)) <= 0.97


@parametrize_statistics
def test_interval_agrees_with_scipy_resampling_whole_series(statistic):
    df = make_backtest_frame(600)
    states = jmae.score(dict(df[["old", "new"]]), df.sales, by=df.series, statistic=statistic)
    bootstraps = bootstrap.resample(states, "series", 4000)
    errors = df[["old", "new"]].sub(df.sales, axis=0)
    terms = {"mae": abs(errors), "rmse": errors**2, "bias": errors}[statistic]
    sums = terms.assign(count=1).groupby(df.series).sum().to_numpy().T

    def compute_statistic(total, count, axis):
        mean = total.sum(axis) / count.sum(axis)
        return np.sqrt(mean) if statistic == "rmse" else mean

    def compute_difference(old, new, count, axis):
        return compute_statistic(new, count, axis) - compute_statistic(old, count, axis)

    for samples, function, baseline in [
        (sums[1:], compute_statistic, None),
        (sums, compute_difference, bootstraps["old"]),
    ]:
        expected = scipy.stats.bootstrap(
            tuple(samples), function, paired=True, method="percentile", rng=0
        ).confidence_interval
        bounds = bootstrap.interval(bootstraps["new"], baseline=baseline)
        np.testing.assert_allclose(bounds, expected, atol=0.06 * (expected.high - expected.low))


def test_bounds_scale_the_quantiles_of_nonempty_replicates():
    resampled = bootstrap.resample(jmae.score([1, 2, 7], [0, 0, 0], by={"s": [1, 2, 3]}), "s", 77)
    values = jmae.compute(resampled.replicates)
    assert np.isnan(values).any()
    distances = np.nanquantile(values, [0.195, 0.805]) - 10 / 3
    for state in (resampled, jax.device_put(resampled)):
        low_factor, high_factor = (np.array(bootstrap.interval(state, 0.61)) - 10 / 3) / distances
        assert low_factor > 1
        assert_close(low_factor, high_factor, rtol=1e-5)


def test_pairing_compares_only_the_count_of_each_cluster():
    def resample_masked(mask):
        state = jmae.score([1, 3] * 3, [0] * 6, by={"series": [*"aabbcc"]}, mask=mask)
        return bootstrap.resample(state, "series", 50)

    baseline = resample_masked([1, 0] * 3)
    assert_close(bootstrap.interval(resample_masked([0, 1] * 3), baseline=baseline), [2, 2])
    with pytest.raises(ValueError, match="same rows, masks and weights"):
        bootstrap.interval(resample_masked([1, 1, 0, 0, 1, 0]), baseline=baseline)


def test_new_cluster_counts_compile_nothing():
    def check_paired_tables(num_series):
        df = make_backtest_frame(num_series)
        models, empty_bootstrap = dict(df[["old", "new"]]), bootstrap.init(20 + num_series)
        states = jmae.score(models, df.sales, by=df.series)
        for bootstraps in (
            bootstrap.resample(states, "series", num_series),
            bootstrap.resample(jax.device_put(states), "series", num_series),
            bootstrap.update(
                dict.fromkeys(models, empty_bootstrap), KEY, models, df.sales, clusters=df.series
            ),
        ):
            assert jmae.table(bootstraps, baseline=bootstraps["old"]).to_pandas().high["old"] == 0

    check_paired_tables(10)
    with record_compilations() as compiled:
        for num_series in (11, 600, 1500):
            check_paired_tables(num_series)
    assert compiled == []


@pytest.mark.parametrize("num_clusters", [50_000, mark_slow(10**6)])
def test_memory_does_not_grow_with_clusters_times_replicates(num_clusters):
    ids = np.arange(num_clusters)
    state = jmae.score(ids % 3, 0 * ids, by={"series": ids})
    bootstrap.resample(jmae.select(state, {0: [0, 1]}), "series")
    tracemalloc.start()
    resampled = bootstrap.resample(state, "series")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2**23 + 4 * sum(leaf.nbytes for leaf in state)
    assert_close(bootstrap.interval(resampled), [1, 1], rtol=0.01)


@pytest.mark.parametrize("num_groups", [3, 4369, 4370], ids=["few", "largest table", "compiled"])
def test_host_clusters_accept_every_option_in_both_execution_modes(num_groups):
    sizes, arrays, static_options = make_batch_with_all_options(120)
    empty_bootstrap = bootstrap.init(6, **sizes | {"num_groups": num_groups})
    clusters = np.arange(120) // 2
    expected = bootstrap.update(
        empty_bootstrap, KEY, **jax.device_put(arrays), **static_options, clusters=clusters
    )
    for initial_state in (empty_bootstrap, jax.device_get(empty_bootstrap)):
        updated = bootstrap.update(
            initial_state, KEY, **arrays, **static_options, clusters=clusters
        )
        assert_bootstraps_close(updated, expected)
    assert isinstance(updated.replicates.sum, np.ndarray) == (num_groups < 4370)
    updated_twice = bootstrap.update(updated, KEY, **arrays, **static_options, clusters=clusters)
    assert_totals(
        updated_twice.replicates, [2 * x for x in expected.replicates.totals()], rtol=1e-5
    )


def test_host_cluster_errors_report_the_original_group_ids():
    empty_bootstrap, data = bootstrap.init(9, num_groups=2), (KEY, [1, 1], [0, 0])
    with pytest.raises(ValueError, match="the id 2, but the state has num_groups=2"):
        bootstrap.update(empty_bootstrap, *data, groups=[0, 2], clusters=[0, 1])
    with pytest.raises(ValueError, match="negative"):
        bootstrap.update(empty_bootstrap, *data, groups=[0, 1], weights=[1, -1], clusters=[0, 1])
    state = bootstrap.update(empty_bootstrap, *data, groups=[1, 2], mask=[1, 0], clusters=[0, 1])
    assert state.estimate.count.tolist() == [0, 1]


def test_invalid_resample_calls_raise():
    state = jmae.score([1, 2], [0, 0], by={"series": [1, 2], "day": [3, 4]})
    with pytest.raises(ValueError, match=r"states\['b'\].*\['day'\].*'series'"):
        bootstrap.resample({"a": state, "b": jmae.merge(state, axis="series")}, "series")
    with pytest.raises(ValueError, match=r"number 2, but a state of shape \(2, 2\)"):
        bootstrap.resample(state, 2)
    with pytest.raises(TypeError, match="one of the names"):
        bootstrap.resample(state, ["series", "day"])
    with pytest.raises(ValueError, match="at least 2"):
        bootstrap.resample(state, "series", 1)
    with pytest.raises(ValueError, match="replicates of 4 results are more than the limit"):
        bootstrap.resample([state, state], "series", 2**24 + 1)
    with pytest.raises(TypeError, match="got a bootstrap"):
        bootstrap.resample(bootstrap.resample(state, "series"), "day")
