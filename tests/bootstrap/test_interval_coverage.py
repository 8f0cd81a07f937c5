"""Simulates the coverage probability of the bootstrap intervals.

`PYTHONPATH=tests python tests/bootstrap/test_interval_coverage.py` prints the table in
docs/analysis.md.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import STATISTICS, assert_close, make_mesh, record_compilations
from jax.sharding import AxisType

import jmae
from jmae import bootstrap

MINIMUM_COVERAGE = {2: 0.88, 3: 0.92, 5: 0.93, 10: 0.93, 40: 0.93}  # Keyed by cluster count.

# The distribution of a cluster's mean error. Each is positive, so its mean is the true MAE.
DISTRIBUTIONS = {
    "normal": scipy.stats.norm(10, 1),
    "exponential": scipy.stats.expon(),
    "lognormal": scipy.stats.lognorm(1),
}


def measure_coverage(
    cluster_count,
    statistic="mae",
    distribution="normal",
    *,
    size_sigma=0,
    is_paired=False,
    confidence=0.95,
    label_set_count=4,
):
    """Returns the fraction of trials whose interval contains the true value.

    Each trial is one output of a state. The draws depend on the labels, so the simulation uses
    `label_set_count` sets of them.
    """
    rng, population = np.random.default_rng(cluster_count), DISTRIBUTIONS[distribution]
    shape = cluster_count, 250
    true_value = np.sqrt(population.moment(2)) if statistic == "rmse" else population.mean()

    def resample_errors(sizes, labels):
        errors = population.rvs(shape, random_state=rng)
        metric = jmae.Metric(shape[1], groups={"cluster": labels}, statistic=statistic)
        empty_state = jax.device_get(metric.init())
        state = metric.update(empty_state, errors, 0 * errors, weights=sizes, groups=labels)
        return bootstrap.resample(state, "cluster")

    is_covered = []
    for labels in np.arange(label_set_count * cluster_count).reshape(-1, cluster_count):
        sizes = rng.lognormal(0, size_sigma, shape)
        baseline = resample_errors(sizes, labels) if is_paired else None
        low, high = bootstrap.interval(resample_errors(sizes, labels), confidence, baseline)
        expected = 0 if is_paired else true_value
        is_covered.append((low <= expected) & (expected <= high))
    return np.mean(is_covered)


def resample_values(errors, statistic="mae", weights=None):
    clusters = {"cluster": np.arange(len(errors))}
    state = jmae.score(errors, 0 * errors, by=clusters, statistic=statistic, weights=weights)
    return bootstrap.resample(state, "cluster")


@pytest.mark.parametrize("cluster_count", MINIMUM_COVERAGE)
@pytest.mark.parametrize(
    ("statistic", "is_paired"), [("mae", False), ("rmse", False), ("rmse", True), ("bias", True)]
)
def test_coverage_with_normal_errors(statistic, is_paired, cluster_count):
    coverage = measure_coverage(cluster_count, statistic, is_paired=is_paired)
    assert MINIMUM_COVERAGE[cluster_count] <= coverage <= 0.98


@pytest.mark.parametrize("cluster_count", MINIMUM_COVERAGE)
def test_coverage_with_unequal_cluster_sizes(cluster_count):
    assert MINIMUM_COVERAGE[cluster_count] <= measure_coverage(cluster_count, size_sigma=1) <= 0.99


@pytest.mark.parametrize("cluster_count", MINIMUM_COVERAGE)
def test_coverage_with_skewed_errors(cluster_count):
    assert measure_coverage(cluster_count, distribution="exponential") >= 0.86
    coverage = measure_coverage(cluster_count, distribution="exponential", is_paired=True)
    assert MINIMUM_COVERAGE[cluster_count] <= coverage <= 0.98


@pytest.mark.parametrize("cluster_count", [3, 10])
@pytest.mark.parametrize(
    ("confidence", "minimum", "maximum"),
    [(0.5, 0.47, 0.62), (0.8, 0.78, 0.88), (0.99, 0.97, 0.999)],
)
def test_coverage_at_other_confidence_levels(confidence, minimum, maximum, cluster_count):
    assert minimum <= measure_coverage(cluster_count, confidence=confidence) <= maximum


@pytest.mark.parametrize("confidence", [0.1, 0.61, 0.95, 0.9999])
@pytest.mark.parametrize("cluster_count", [2, 3, 7, 300])
def test_bounds_match_the_documented_formula(cluster_count, confidence):
    errors, weights = np.random.default_rng(0).uniform(1, 2, (2, cluster_count))
    resampled = resample_values(errors, "bias", weights)
    totals, counts = resampled.replicates.totals()
    estimate, tail = np.average(errors, weights=weights), (1 - confidence) / 2
    effective_cluster_count = max(weights.sum() ** 2 / np.mean((counts - weights.sum()) ** 2), 2)
    normal_quantile = min(
        scipy.stats.norm.isf(tail), np.sqrt(effective_cluster_count * (effective_cluster_count - 1))
    )
    factor = (
        scipy.stats.t.isf(tail, effective_cluster_count - 1)
        / normal_quantile
        * np.sqrt(effective_cluster_count / (effective_cluster_count - 1))
    )
    quantiles = np.quantile(totals[counts > 0] / counts[counts > 0], [tail, 1 - tail])
    distances = np.float64(bootstrap.interval(resampled, confidence)) - estimate
    np.testing.assert_allclose(distances, (quantiles - estimate) * factor, rtol=1e-3, atol=1e-6)


def test_thousands_of_clusters_keep_the_percentile_interval():
    resampled = resample_values(np.random.default_rng(0).exponential(size=2000))
    low, high = np.quantile(jmae.compute(resampled.replicates), [0.025, 0.975])
    np.testing.assert_allclose(bootstrap.interval(resampled), [low, high], atol=1e-3 * (high - low))


@pytest.mark.parametrize("statistic", STATISTICS)
def test_only_an_unpaired_mae_or_rmse_is_clipped_at_zero(statistic):
    resampled, baseline = (resample_values(np.array(x), statistic) for x in ([1.0, 3], [0.0, 0]))
    low, high = bootstrap.interval(resampled, baseline=baseline)
    assert low < 0
    assert_close(bootstrap.interval(resampled), [low if statistic == "bias" else 0, high])


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_interval_is_invariant_to_the_scale_of_the_weights(scale):
    errors, weights = np.random.default_rng(0).uniform(1, 2, (2, 4))
    expected = bootstrap.interval(resample_values(errors, weights=weights))
    actual = bootstrap.interval(resample_values(errors, weights=scale * weights))
    assert_close(actual, expected, rtol=1e-5)


def test_cluster_count_is_estimated_per_group():
    errors = np.random.default_rng(0).normal(10, size=(40, 4))
    cluster_counts = np.array([1, 2, 5, 40])
    mask = np.arange(40)[:, None] < cluster_counts
    state = jmae.update(jmae.init((40, 4)), errors, 0 * errors, mask=mask)
    low, high = bootstrap.interval(jax.device_get(bootstrap.resample(state, 0)))
    assert np.isnan([low[0], high[0]]).all()
    for group in (1, 2, 3):
        single_group = resample_values(errors[: cluster_counts[group], group])
        assert_close([low[group], high[group]], bootstrap.interval(single_group), rtol=1e-5)


@pytest.mark.parametrize("is_paired", [False, True], ids=["unpaired", "paired"])
def test_numpy_jit_vmap_shard_map_and_table_agree(is_paired, x64):
    def get_bounds(resampled, baseline):
        return jnp.stack(bootstrap.interval(resampled, 0.9, baseline if is_paired else None))

    bootstraps = [
        resample_values(x, "rmse") for x in np.random.default_rng(0).normal(9, size=(4, 3))
    ]
    baseline = bootstraps[0] if is_paired else None
    with record_compilations() as compiled:
        expected = [bootstrap.interval(resampled, 0.9, baseline) for resampled in bootstraps]
    assert compiled == []
    frame = jmae.table(bootstraps, confidence=0.9, baseline=baseline).to_pandas()
    assert_close(frame[["low", "high"]], expected)

    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *bootstraps)
    mapped = jax.vmap(get_bounds, (0, None))
    mesh, specs = make_mesh(AxisType.Auto, d=4), (jax.P("d"), jax.P())
    sharded = jax.shard_map(mapped, mesh=mesh, in_specs=specs, out_specs=jax.P("d"))
    for function in (mapped, jax.jit(sharded)):
        actual = function(stack, bootstraps[0])
        assert actual.dtype == bootstraps[0].estimate.sum.dtype
        np.testing.assert_allclose(actual, expected, atol=1e-4)


if __name__ == "__main__":
    ROWS = {
        "Normal errors": {},
        "Normal errors, RMSE": {"statistic": "rmse"},
        "Normal errors, paired": {"is_paired": True},
        "Unequal cluster sizes": {"size_sigma": 1},
        "Unequal cluster sizes, paired": {"size_sigma": 1, "is_paired": True},
        "Exponential errors": {"distribution": "exponential"},
        "Exponential errors, RMSE": {"distribution": "exponential", "statistic": "rmse"},
        "Exponential errors, paired": {"distribution": "exponential", "is_paired": True},
        "Lognormal errors": {"distribution": "lognormal"},
        "Lognormal errors, paired": {"distribution": "lognormal", "is_paired": True},
    } | {f"Normal errors, `confidence={x}`": {"confidence": x} for x in (0.5, 0.8, 0.99)}
    for title, options in ROWS.items():
        rates = [measure_coverage(n, label_set_count=16, **options) for n in MINIMUM_COVERAGE]
        print(f"| {title} |", *(f"{rate:.0%} |" for rate in rates))
