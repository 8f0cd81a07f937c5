"""Tests of `jmae.bootstrap.update`, and of the confidence intervals that it produces."""

import pickle
import subprocess
import sys

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.signal
import scipy.stats
import xarray as xr
from helpers import (
    MAP_KINDS,
    assert_close,
    assert_totals,
    compute_reference_totals,
    get_last_member,
    make_batch_with_all_options,
    make_mesh,
    run_on_devices,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jmae
from jmae import bootstrap

KEY = jax.random.key(0)


def make_exponential_errors(*shape, seed=0):
    return np.random.default_rng(seed).exponential(size=shape).astype(np.float32)


def run_bootstrap(errors, num_replicates=4000, batch_count=1, **options):
    """Every batch has the same key and zero targets: the worst case for independent draws."""
    state = bootstrap.init(num_replicates)
    for batch in jnp.split(errors, batch_count):
        state = bootstrap.update(state, KEY, batch, jnp.zeros_like(batch), **options)
    return state


def assert_agrees_with_scipy(bounds, samples, statistic=np.mean, confidence=0.95):
    expected = scipy.stats.bootstrap(
        samples, statistic, paired=True, method="percentile", confidence_level=confidence, rng=0
    ).confidence_interval
    np.testing.assert_allclose(bounds, expected, atol=0.06 * (expected.high - expected.low))


def test_95_percent_intervals_have_nominal_coverage():
    def run_trial(key, errors):
        def update_state(state, batch):
            return bootstrap.update(state, key, batch, jnp.zeros_like(batch)), None

        return bootstrap.interval(jax.lax.scan(update_state, bootstrap.init(500), errors)[0])

    trials = jax.random.split(KEY, 1000), make_exponential_errors(1000, 8, 64)
    low, high = jax.lax.map(lambda x: run_trial(*x), trials)
    assert 0.93 <= np.mean((low < 1) & (high > 1)) <= 0.97


@pytest.mark.parametrize(("batch_count", "confidence"), [(1, 0.95), (50, 0.95), (50, 0.8)])
def test_interval_agrees_with_scipy_when_the_key_is_reused(batch_count, confidence):
    errors = make_exponential_errors(500)
    bounds = bootstrap.interval(run_bootstrap(errors, batch_count=batch_count), confidence)
    assert_agrees_with_scipy(bounds, (errors,), confidence=confidence)


def test_whole_samples_are_resampled_with_their_weights():
    errors, weights = make_exponential_errors(300), make_exponential_errors(300, seed=1)
    bounds = bootstrap.interval(run_bootstrap(np.repeat(errors[:, None], 20, 1), weights=weights))
    assert_agrees_with_scipy(
        bounds,
        (errors, weights),
        lambda sample_errors, sample_weights: np.average(sample_errors, weights=sample_weights),
    )


# `update` cannot detect a vmap axis without `axis_name`, so that case is omitted.
@pytest.mark.parametrize(
    ("map_kind", "merges_in_update"),
    [(x, True) for x in MAP_KINDS] + [(x, False) for x in MAP_KINDS[1:]],
)
@pytest.mark.slow
def test_each_device_draws_independent_weights(map_kind, merges_in_update):
    errors = make_exponential_errors(100)

    def run_on_shard(errors):
        return (
            run_bootstrap(errors, axis_name="d")
            if merges_in_update
            else jmae.merge(run_bootstrap(errors), axis_name="d")
        )

    # Equal shards with equal draws would give the interval of one shard, which is twice as wide.
    state = get_last_member(run_on_devices(map_kind, run_on_shard, np.tile(errors, 4)))
    assert_agrees_with_scipy(bootstrap.interval(state), (np.tile(errors, 4),))


def test_independent_bootstraps_merge():
    target = make_exponential_errors(8, 50)
    bootstraps = [bootstrap.update(bootstrap.init(4000), KEY, 0 * batch, batch) for batch in target]
    assert_agrees_with_scipy(bootstrap.interval(jmae.merge(*bootstraps)), (target.ravel(),))


@pytest.mark.parametrize("column_count", [2, 4], ids=["tables", "members"])
@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_update_accepts_every_option(axis_type, column_count):
    sizes, arrays, static_options = make_batch_with_all_options(200, column_count)
    data = (
        arrays
        if axis_type is None
        else jax.device_put(arrays, NamedSharding(make_mesh(axis_type, d=4), P("d")))
    )
    state = bootstrap.update(bootstrap.init(2000, **sizes), KEY, **data, **static_options)
    total, count = compute_reference_totals(**arrays, **sizes, **static_options)
    assert_totals(state.estimate, (total, count))
    assert_close(state.replicates.count.mean(0), count, rtol=0.02)
    low, high = bootstrap.interval(state)
    assert np.all((low < total / count) & (total / count < high))


def test_paired_interval_agrees_with_scipy_and_requires_equal_draws():
    errors = make_exponential_errors(500)
    smaller_errors = errors * np.random.default_rng(1).uniform(0.9, 1.05, 500).astype(np.float32)
    state, baseline = (
        run_bootstrap(smaller_errors, batch_count=5),
        run_bootstrap(errors, batch_count=5),
    )
    low, high = bootstrap.interval(state, baseline=baseline)
    assert_agrees_with_scipy((low, high), (smaller_errors - errors,))
    assert high < 0 < bootstrap.interval(state)[1] - bootstrap.interval(baseline)[0]

    unpaired = run_bootstrap(errors, batch_count=4)
    with pytest.raises(ValueError, match="same keys"):
        bootstrap.interval(state, baseline=unpaired)
    assert np.isnan(
        jax.jit(lambda first, second: bootstrap.interval(first, baseline=second))(state, unpaired)
    ).all()


def test_host_and_device_data_pair_and_keep_64_bit_precision():
    host = bootstrap.update(bootstrap.init(99), KEY, [1e8 + 1] * 9, [1e8] * 9)
    device = bootstrap.update(bootstrap.init(99), KEY, jnp.full(9, 1e8), jnp.full(9, 1e8))
    assert_close(bootstrap.interval(host, baseline=device), [1, 1])


def test_empty_replicates_are_excluded_and_nan_propagates():
    state = run_bootstrap(np.array([1.0, 3.0]))
    assert (state.replicates.count == 0).any()
    # With two samples it is Student's interval, to within the noise of the draws, clipped at 0.
    assert_close(bootstrap.interval(state), [0, 2 + scipy.stats.t.isf(0.025, 1)], rtol=0.1)
    assert np.isnan(bootstrap.interval(run_bootstrap(np.array([1.0, np.nan] * 4)))).all()
    assert np.isnan(bootstrap.interval(run_bootstrap(np.zeros(0)))).all()


@pytest.mark.parametrize("ids_shape", [(300,), (300, 2), (300, 1, 3)])
@pytest.mark.slow
def test_replicates_are_independent_of_num_groups(ids_shape):
    errors = make_exponential_errors(300, 2, 3)
    ids = np.random.default_rng(0).integers(-1, 4, ids_shape)

    def compute_replicate_totals(num_groups):
        state = bootstrap.init(10, 3, num_groups=num_groups)
        state = bootstrap.update(state, KEY, errors, 0 * errors, groups=ids, clusters=range(300))
        return [x[:, :4] for x in state.replicates.totals()]

    for num_groups in (10, 50):
        assert_close(compute_replicate_totals(num_groups), compute_replicate_totals(4), rtol=1e-5)


@pytest.mark.parametrize("size", [8192, 65536])
def test_memory_grows_with_samples_plus_groups(size):
    values, ids = (jax.ShapeDtypeStruct((size,), dtype) for dtype in ("float32", "int32"))
    state = bootstrap.init(1000, num_groups=1000)
    step = jax.jit(bootstrap.update).lower(state, KEY, values, values, groups=ids)
    assert step.compile().memory_analysis().temp_size_in_bytes < 200 * 2**20


def test_reducing_over_groups_keeps_the_replicates():
    errors, ids = make_exponential_errors(400), np.arange(400) % 4
    state = bootstrap.update(
        bootstrap.init(4000, num_groups=4), KEY, errors, 0 * errors, groups=ids
    )
    for axis in (0, -1):
        assert_agrees_with_scipy(bootstrap.interval(jmae.merge(state, axis=axis)), (errors,))
    with pytest.raises(ValueError, match="num_replicates that differs"):
        jmae.merge(bootstrap.init(4, num_groups=4), axis=0)


def test_stacked_bootstraps_merge_over_the_stack_axis():
    errors = make_exponential_errors(400)
    stacked = run_on_devices("pmap", run_bootstrap, errors)
    assert_agrees_with_scipy(bootstrap.interval(jmae.merge(stacked, axis=0)), (errors,))
    with pytest.raises(ValueError, match="stack of bootstraps"):
        bootstrap.interval(stacked)


def test_one_sample_gives_no_interval():
    errors, ids = np.float32([[1, 5], [2, 2], [2, 2], [7, 8], [9, 9]]), [0, 1, 1, 2, 2]
    state = bootstrap.update(
        bootstrap.init(200, num_groups=3), KEY, errors, 0 * errors,
        groups=ids, weights=[0.3, 1, 1, 1, 2], clusters=[0, 1, 2, 3, 3],
    )  # fmt: skip
    assert_close(bootstrap.interval(state), [[np.nan, 2, np.nan]] * 2)


def test_clusters_restore_coverage_for_correlated_errors():
    noise = np.random.default_rng(0).normal(size=(200, 8192))
    errors = np.float32(100 + scipy.signal.lfilter([1], [1, -0.9], noise))

    def measure_coverage(clusters):
        def run_trial(key, errors):
            state = bootstrap.update(
                bootstrap.init(200), key, errors, 0 * errors, clusters=clusters
            )
            return bootstrap.interval(state)

        low, high = jax.lax.map(lambda x: run_trial(*x), (jax.random.split(KEY, 200), errors))
        return np.mean((low < 100) & (high > 100))

    assert measure_coverage(jnp.arange(8192) // 128) >= 0.9
    assert measure_coverage(None) < 0.6


@pytest.mark.parametrize("map_kind", MAP_KINDS[1:3])
def test_cluster_draws_are_independent_of_batch_and_device(map_kind):
    errors, ids = make_exponential_errors(96), np.arange(96) % 7 - 3
    single_batch = bootstrap.update(bootstrap.init(50), KEY, errors, 0 * errors, clusters=ids)

    def update_in_batches(errors, ids):
        state = bootstrap.init(50)
        for rows in (slice(5, None), slice(5)):
            batch = errors[rows]
            state = bootstrap.update(
                state, KEY, batch, 0 * batch, clusters=ids[rows], axis_name="d"
            )
        return state

    across_devices = get_last_member(run_on_devices(map_kind, update_in_batches, errors, ids))
    assert_totals(across_devices.replicates, single_batch.replicates.totals(), rtol=1e-5)
    int64_clusters = bootstrap.update(bootstrap.init(50), KEY, [1, 3], [0, 0], clusters=[0, 2**32])
    assert {1, 3} <= set(jmae.compute(int64_clusters.replicates).tolist())


def test_bootstrap_inherits_the_labels_and_settings_of_its_metric():
    metric = jmae.Metric({"part": ["x", "y"]}, groups={"a": ["u", "v"], "b": [7]}, period=10)
    frame = pd.DataFrame({"y": 9.0, "x": 2.0, "a": ["v"] * 6, "b": 7})
    state = bootstrap.update(
        bootstrap.init(99, metric), KEY, frame[["y", "x"]], 0 * frame[["x", "y"]], groups=frame
    )
    restored = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    for equivalent_state in (
        state,
        pickle.loads(pickle.dumps(state)),
        restored,
        state + jmae.reset(state),
    ):
        assert type(equivalent_state) is type(state)
        rows = metric.table(equivalent_state).to_pandas().loc["v", 7]
        assert rows.to_dict("list") == {
            "mae": [2, 1],
            "count": [6, 6],
            "low": [2, 1],
            "high": [2, 1],
        }
    with pytest.raises(ValueError, match=r"period=1\.0 contradicts"):
        bootstrap.update(state, KEY, frame[["x", "y"]], frame[["x", "y"]], groups=frame, period=1)


def test_memory_does_not_grow_with_replicates_times_samples():
    samples = jax.ShapeDtypeStruct((10**6,), jnp.float32)
    step = jax.jit(bootstrap.update).lower(bootstrap.init(1000), KEY, samples, samples)
    assert step.compile().memory_analysis().temp_size_in_bytes < 200e6


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: bootstrap.init(1), ValueError, "at least 2"),
        (lambda: bootstrap.init(10**9), ValueError, "limit"),
        (lambda: bootstrap.update(jmae.init(), KEY, [1], [1]), TypeError, "bootstrap.init"),
        (lambda: bootstrap.update(bootstrap.init(9), 0, [1], [1]), TypeError, "jax.random.key"),
        (lambda: bootstrap.update(bootstrap.init(9, 2), KEY, [1, 2], [1, 2]), ValueError, "axis 0"),
        (
            lambda: bootstrap.update(bootstrap.init(9), KEY, [1], [1], groups=[0]),
            ValueError,
            "num_groups",
        ),
        (lambda: bootstrap.interval(bootstrap.init(9), 95), ValueError, "0.95"),
        (
            lambda: bootstrap.interval(bootstrap.init(9), baseline=bootstrap.init(8)),
            ValueError,
            "shape",
        ),
        (lambda: jmae.update(bootstrap.init(9), [1], [1]), TypeError, "bootstrap.update"),
        (
            lambda: bootstrap.update(bootstrap.init(9), KEY, [1], [1], clusters=[None]),
            ValueError,
            "clusters: a label is missing",
        ),
        (
            lambda: bootstrap.update(bootstrap.init(9), KEY, [1], [1], clusters=[0, 1]),
            ValueError,
            "one id",
        ),
        (lambda: bootstrap.init(9) * 2, TypeError, "multiplied"),
    ],
)
def test_invalid_bootstrap_calls_raise(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()


@pytest.mark.parametrize("labelled_argument", ["target", "mask", "weights", "groups"])
def test_clusters_align_with_any_labelled_argument(labelled_argument):
    def label_by_station(values):
        return xr.DataArray(values, {"station": np.arange(12) * 2})

    errors, ids = np.arange(12.0) ** 2, np.arange(12) // 3
    unlabelled = {
        "target": 0 * errors,
        "mask": errors != 4,
        "weights": ids + 1.0,
        "groups": ids % 2,
    }
    arrays = unlabelled | {labelled_argument: label_by_station(unlabelled[labelled_argument])}
    shuffled = label_by_station(ids)[np.random.default_rng(0).permutation(12)]
    empty_bootstrap = bootstrap.init(8, jmae.Metric(groups={"half": [0, 1]}))

    expected = bootstrap.update(empty_bootstrap, KEY, errors, **unlabelled, clusters=ids)
    if labelled_argument != "target":  # The unlabelled `preds` could be in either label order.
        with pytest.raises(ValueError, match="preds has no labels to say"):
            bootstrap.update(empty_bootstrap, KEY, errors, **arrays, clusters=shuffled)
    clusters = shuffled if labelled_argument == "target" else label_by_station(ids)
    actual = bootstrap.update(empty_bootstrap, KEY, errors, **arrays, clusters=clusters)
    assert_close(actual.replicates.totals(), expected.replicates.totals())
    arrays[labelled_argument] = arrays[labelled_argument].to_series().rename_axis(None)
    with pytest.raises(ValueError, match="row index"):
        bootstrap.update(empty_bootstrap, KEY, errors, **arrays, clusters=shuffled.to_series())


def test_cluster_draws_are_consistent_with_a_new_key_per_batch():
    errors = make_exponential_errors(50)
    state = bootstrap.init(4000)
    for key in jax.random.split(KEY, 25):
        state = bootstrap.update(state, key, errors, 0 * errors, clusters=np.arange(50))
    assert_agrees_with_scipy(bootstrap.interval(state), (errors,))


@pytest.mark.parametrize("num_groups", [1, 50], ids=["tables", "rows"])
@pytest.mark.parametrize(
    ("statistic", "scipy_statistic"),
    [("rmse", lambda errors_sample: np.sqrt(np.mean(errors_sample**2))), ("bias", np.mean)],
)
@pytest.mark.slow
def test_rmse_and_bias_agree_with_scipy(statistic, scipy_statistic, num_groups):
    errors = np.random.default_rng(0).normal(-0.1, size=400)
    state = bootstrap.init(4000, num_groups=num_groups, statistic=statistic)
    state = bootstrap.update(state, KEY, errors, 0 * errors, groups=np.zeros(400, int))
    assert_agrees_with_scipy(
        bootstrap.interval(jmae.merge(state, axis=0)), (errors,), scipy_statistic
    )
    with pytest.raises(ValueError, match="one statistic"):
        bootstrap.interval(state, baseline=bootstrap.init(4000, num_groups=num_groups))


def test_bootstraps_merge_reduce_and_pair_by_label():
    def make_bootstrap(labels, scale):
        state = bootstrap.init(99, jmae.Metric(groups={"store": labels}, period=100))
        errors = scale * np.repeat([1.0, 9], 20)
        return bootstrap.update(state, KEY, errors, 0 * errors, groups=np.repeat(["a", "b"], 20))

    first, second = make_bootstrap(["a", "b"], 1), make_bootstrap(["b", "a"], 2)
    assert_close(bootstrap.interval(second, baseline=first), [[9, 1]] * 2)
    total = bootstrap.update(
        jmae.merge(first, make_bootstrap(["c", "b", "a"], 1)), KEY, [99], [0], groups=["c"]
    )
    assert jmae.table(total).to_dict() == {"mae/a": 1, "mae/b": 9, "mae/c": 1}
    assert jmae.merge(total, axis="store").replicates.sum.shape == (99,)


def test_ensemble_error_suggests_vmap():
    ensemble = jax.vmap(lambda errors: run_bootstrap(errors, 99))(np.float32([[1] * 9, [2] * 9]))
    with pytest.raises(ValueError, match=r"different models, use jax\.vmap.*axis=0"):
        bootstrap.interval(ensemble)
    assert_close(jax.vmap(bootstrap.interval)(ensemble), [[1, 2]] * 2)


@pytest.mark.parametrize("num_groups", [2, 8, 16, 17])
@pytest.mark.slow
def test_few_groups_use_no_more_memory_than_many(num_groups):
    values = jax.ShapeDtypeStruct((200_000, 48), "float32")
    ids = jax.ShapeDtypeStruct((200_000,), "int32")
    state = bootstrap.init(200, 48, num_groups=num_groups)
    step = jax.jit(bootstrap.update).lower(state, KEY, values, values, groups=ids)
    assert step.compile().memory_analysis().temp_size_in_bytes < 400 * 2**20


@pytest.mark.parametrize("num_groups", [3, 10, 50], ids=["tables", "members", "rows"])
@pytest.mark.slow
def test_nan_affects_only_its_group(num_groups):
    errors, ids = jnp.array([1, 1, np.nan, 2, np.inf, 3, np.nan]), jnp.array([0, 0, 1, 1, 2, 2, -1])
    state = bootstrap.init(99, 2, num_groups=num_groups, statistic="bias")
    state = bootstrap.update(
        state, KEY, jnp.zeros((7, 2)), jnp.tile(errors[:, None], 2), groups=ids
    )
    assert_close(np.array(bootstrap.interval(state))[:, :3, 0], [[-1, np.nan, np.nan]] * 2)
    assert np.isnan(jmae.compute(state.replicates)[:, 1]).all()


def compute_replicate_sums(clusters):
    state = bootstrap.update(bootstrap.init(20), KEY, [1, 2, 4], [0, 0, 0], clusters=clusters)
    return state.replicates.sum.tolist()


DAYS = pd.to_datetime(["2026-01-02", "2026-01-01", "2026-01-02"])


@pytest.mark.parametrize("representations", [
    [[*"bab"], np.array([*"bab"]), pd.Categorical([*"bab"], [*"zba"]), pl.Series([*"bab"])],
    [[7, -1, 7], [7.0, -1.0, 7.0], jnp.array([7, -1, 7]), pd.Categorical([7, -1, 7])],
    [[0.1, 2, 0.1], np.float32([0.1, 2, 0.1]), jnp.array([0.1, 2, 0.1])],
    [DAYS, DAYS.as_unit("ns"), list(DAYS.date), pa.array(DAYS)],
], ids=["text", "integers", "floats", "dates"])  # fmt: skip
def test_equal_cluster_labels_get_equal_draws_in_any_container(representations):
    first, *others = map(compute_replicate_sums, representations)
    assert all(other == first for other in others)
    # Samples 0 and 2 share a cluster, whose errors sum to 5. The error of sample 1 is 2.
    assert {total % 5 for total in first} > {0}
    assert not {1, 3} & set(first)
    in_batches = bootstrap.init(20)
    for row in (2, 1, 0):
        labels = representations[1][row : row + 1]
        in_batches = bootstrap.update(in_batches, KEY, [2**row], [0], clusters=labels)
    assert in_batches.replicates.sum.tolist() == first


def test_string_clusters_get_the_same_draws_in_another_process():
    code = """import jax, jmae
empty, key = jmae.bootstrap.init(20), jax.random.key(9)
state = jmae.bootstrap.update(empty, key, [1, 2, 4], [0, 0, 0], clusters=[*"bab"])
print(state.replicates.sum.tolist())"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output == f"{compute_replicate_sums([*'bab'])}\n"


@pytest.mark.parametrize("make_groups", [lambda x: x["store"], lambda x: x, pd.DataFrame])
def test_dict_of_bootstraps_accepts_a_dict_of_preds(make_groups):
    empty_bootstrap = bootstrap.init(20, jmae.Metric(groups={"store": ["a", "b"]}))
    preds = {"new": np.arange(6), "old": 2 * np.arange(6)}
    options = {"groups": make_groups({"store": [*"ababab"]}), "clusters": [*"uuvvww"]}
    states = bootstrap.update(
        dict.fromkeys(preds, empty_bootstrap), KEY, preds, np.zeros(6), **options
    )
    for name, state in states.items():
        expected = bootstrap.update(empty_bootstrap, KEY, preds[name], np.zeros(6), **options)
        assert_totals(state.replicates, expected.replicates.totals(), rtol=0)
    with pytest.raises(ValueError, match="same kind of tree"):
        bootstrap.update(states, KEY, {"new": preds["new"]}, np.zeros(6), **options)


@pytest.mark.parametrize("groups", [{"store": [0, 1, 2]}, 3], ids=["named", "numbered"])
def test_bootstrap_accepts_updates_after_its_group_axis_is_removed(groups):
    empty_bootstrap, errors = bootstrap.init(9, jmae.Metric(2, groups=groups)), np.ones((3, 2))
    state = bootstrap.update(empty_bootstrap, KEY, errors, 0 * errors, groups=[0, 1, 2])
    for ungrouped, count in [(jmae.merge(state, axis=0), 6), (jmae.select(state, {0: 1}), 4)]:
        assert type(ungrouped) is type(bootstrap.init(9, jmae.Metric(2)))
        assert_close(
            bootstrap.update(ungrouped, KEY, errors, 0 * errors).estimate.count, [count] * 2
        )
    stack = jax.tree.map(lambda leaf: leaf[None], state)
    for grouped in (
        jmae.merge(state, axis=1),
        jmae.select(state, {0: [1]}),
        jmae.merge(stack, axis=0),
    ):
        with pytest.raises(ValueError, match="has groups"):
            bootstrap.update(grouped, KEY, errors, 0 * errors)


def test_label_in_only_one_paired_bootstrap_gives_nan():
    def make_bootstrap(labels, error):
        empty_bootstrap = bootstrap.init(99, jmae.Metric(groups={"store": labels}))
        stores = np.repeat(labels, 9)
        clusters = [f"{store} {index % 9}" for index, store in enumerate(stores)]
        errors = np.full(len(stores), error)
        return bootstrap.update(
            empty_bootstrap, KEY, errors, 0 * errors, groups=stores, clusters=clusters
        )

    for labels, baseline_labels in [("bc", "b"), ("b", "ab"), ("bc", "ab")]:
        frame = jmae.table(
            make_bootstrap([*labels], 3), baseline=make_bootstrap([*baseline_labels], 1)
        ).to_pandas()
        assert list(frame.index) == sorted({*labels, *baseline_labels})
        assert frame.loc["b", ["mae", "low", "high"]].tolist() == [2, 2, 2]
        assert frame.drop("b")[["mae", "low", "high"]].isna().all(axis=None)
