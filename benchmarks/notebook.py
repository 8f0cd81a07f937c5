"""Comparisons of typical notebook calls with pandas.

Each is timed from the input frame to the final result, with new lengths and labels on every call.
"""

import jax
import numpy as np
import pandas as pd
from timing import ColdSteps, generate_unique_integer

import jmae

RANDOM_KEY = jax.random.key(0)


def make_checked_steps(make_arguments, score_with_jmae, score_with_pandas):
    """Returns the two steps, after checking jmae's result against pandas'."""
    arguments = make_arguments()
    actual, expected = score_with_jmae(*arguments), score_with_pandas(*arguments)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    return ColdSteps(make_arguments, {"jmae": score_with_jmae, "pandas": score_with_pandas})


def compare_small_frame(operation, row_count=900):
    """Compares `operation` on a frame of about `row_count` rows, 20 to 60 stores and 6 months."""
    rng = np.random.default_rng(0)

    def make_arguments():
        first_id, length = generate_unique_integer(), row_count + rng.integers(-50, 50)
        labels = pd.Index([f"store {first_id + index}" for index in range(rng.integers(20, 60))])
        columns = {
            "store": labels[rng.integers(0, len(labels), length)],
            "month": np.arange(length) % 6,
            "forecast": rng.random(length),
            "sales": rng.random(length),
        }
        return [pd.DataFrame(columns)]

    def compute_errors(df):
        return (df.forecast - df.sales).abs()

    def reduce_months_with_jmae(df):
        state = jmae.score(df.forecast, df.sales, by=[df.store, df.month])
        return jmae.compute(jmae.merge(state, axis="month"))

    def reduce_months_with_pandas(df):
        totals = compute_errors(df).groupby([df.store, df.month]).agg(["sum", "count"])
        store_totals = totals.groupby(level="store").sum()
        return store_totals["sum"] / store_totals["count"]

    def average_by_store(df):
        return compute_errors(df).groupby(df.store).mean()

    score_with_jmae, score_with_pandas = {
        "compute": (
            lambda df: jmae.compute(jmae.score(df.forecast, df.sales, by=df.store)),
            average_by_store,
        ),
        "merge": (reduce_months_with_jmae, reduce_months_with_pandas),
        "merge, one groupby": (reduce_months_with_jmae, average_by_store),
        "to_pandas": (
            lambda df: jmae.table(jmae.score(df.forecast, df.sales, by=df.store)).to_pandas(),
            lambda df: compute_errors(df).groupby(df.store).agg(["mean", "count"]),
        ),
    }[operation]
    return make_checked_steps(make_arguments, score_with_jmae, score_with_pandas)


def _make_multi_index(ids):
    series = pd.Index([f"series {series_id}" for series_id in ids // 4])
    cutoffs = pd.to_datetime(ids // 4 % 999 + ids % 4, unit="D")
    return pd.MultiIndex.from_arrays([series, cutoffs], names=["series", "cutoff"])


# Each function converts an array of distinct integers to distinct labels.
LABEL_FACTORIES = {
    "integers": pd.Index,
    "hashed ids": lambda ids: pd.Index(pd.util.hash_array(ids).view(np.int64)),
    "texts": lambda ids: pd.Index([f"item {item_id}" for item_id in ids]),
    "dates": lambda ids: pd.to_datetime(ids % 100_000, unit="D"),
    "pairs": _make_multi_index,
}


def compare_large_frame(row_count, label_count, key_type, convert_key=pd.Series):
    """Compares the MAE by one key with `label_count` labels from `LABEL_FACTORIES[key_type]`.

    `convert_key` converts the key from a `pd.Index` to the container that both steps receive.
    """
    rng = np.random.default_rng(0)
    values = rng.random((2, row_count))

    def make_arguments():
        forecast, sales = map(pd.Series, values[:, generate_unique_integer() % (row_count // 50) :])
        labels = LABEL_FACTORIES[key_type](generate_unique_integer() + np.arange(label_count))
        return forecast, sales, convert_key(labels[rng.integers(0, label_count, len(sales))])

    def score_with_jmae(forecast, sales, key):
        return jmae.table(jmae.score(forecast, sales, by={"key": key})).to_pandas().mae

    def score_with_pandas(forecast, sales, key):
        errors = (forecast - sales).abs()
        if key_type == "pairs":
            return errors.set_axis(key).groupby(level=[0, 1]).mean()
        return errors.groupby(key).mean()

    return make_checked_steps(make_arguments, score_with_jmae, score_with_pandas)


def compare_paired_interval(method="resample", include_compilation=False, num_replicates=2000):
    """Compares the intervals of three models against a fourth, on about 3,003 series of 48 rows.

    `method` names the function of `jmae.bootstrap` to use: "resample" or "update". The peer sums
    each series with pandas, and resamples those sums with NumPy.
    """
    rng, model_names = np.random.default_rng(0), ["naive", "ets", "arima", "theta"]

    def make_arguments():
        first_id = generate_unique_integer()
        labels = [f"series {first_id + index}" for index in range(3003 - first_id % 50)]
        series = pd.Index(labels).repeat(48)
        sales = rng.random(len(series))
        preds = {name: sales + rng.normal(size=len(sales)) for name in model_names}
        return [pd.DataFrame({"series": series, "sales": sales, **preds})]

    def bootstrap_with_jmae(df):
        preds = dict(df[model_names])
        if method == "resample":
            states = jmae.score(preds, df.sales, by=df.series)
            bootstraps = jmae.bootstrap.resample(states, "series", num_replicates)
        else:
            bootstraps = dict.fromkeys(model_names, jmae.bootstrap.init(num_replicates))
            bootstraps = jmae.bootstrap.update(
                bootstraps, RANDOM_KEY, preds, df.sales, clusters=df.series
            )
        table = jmae.table(bootstraps, baseline=bootstraps["naive"])
        return table.to_pandas().loc[model_names, ["low", "high"]]

    def compile_and_bootstrap(df):
        jax.clear_caches()
        return bootstrap_with_jmae(df)

    def bootstrap_with_pandas(df):
        errors = df[model_names].sub(df.sales, axis=0).abs().groupby(df.series)
        sums, counts = errors.sum().to_numpy(), errors.size().to_numpy()
        indices = rng.integers(0, len(sums), (num_replicates, len(sums)))
        means = np.array([column[indices].sum(1) for column in sums.T]) / counts[indices].sum(1)
        return np.quantile(means - means[0], [0.025, 0.975], axis=1).T

    arguments = make_arguments()
    expected = bootstrap_with_pandas(*arguments)
    actual = bootstrap_with_jmae(*arguments)
    np.testing.assert_allclose(actual, expected, atol=0.1 * np.ptp(expected[1]))
    jmae_step = compile_and_bootstrap if include_compilation else bootstrap_with_jmae
    return ColdSteps(make_arguments, {"jmae": jmae_step, "pandas": bootstrap_with_pandas})
