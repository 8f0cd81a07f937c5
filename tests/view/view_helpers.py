"""States and metrics that the repr, table and plot tests share."""

import jax
import numpy as np
import pandas as pd

import jmae

BY_LEAD = jmae.Metric({"lead": [6, 12, 48], "level": [500, 850]})
BY_STORE = jmae.Metric({"kind": ["wind", "rain"]}, groups={"store": ["north", "a\nb"]})


def make_state(values):
    return jmae.State.from_totals(2 * np.array(values, float), 2)


def make_bootstrap(scale=1):
    errors = scale * np.random.default_rng(0).exponential([1, 2], (99, 2))
    return jmae.bootstrap.update(jmae.bootstrap.init(200, 2), jax.random.key(0), errors, 0 * errors)


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def score_three_statistics(errors=(3, -4, 1, 1)):
    metric = jmae.Metric(groups={"store": ["<a>", "b"]}, statistic=("bias", "mae", "rmse"))
    return metric.update(metric.init(), errors, [0] * 4, groups=["<a>", "<a>", "b", "b"])


def score_backtest(by=("store", "horizon")):
    frame = pd.DataFrame({"store": [*"aabb"], "horizon": [2, 1, 2, 1], "sales": 0})
    models = {"new": [1, -2, 3, 4], "old": [2, 2, 2, 20]}
    return jmae.score(models, frame.sales, by=frame[list(by)], statistic=("mae", "rmse", "bias"))
