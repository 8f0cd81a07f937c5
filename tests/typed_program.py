"""A user's program, which `run.py lint` checks with `mypy --strict`.

mypy reports an unused `type: ignore`, so each line of `make_usage_errors` must be a type error.
"""

from typing import assert_type

import jax
import torch

import jmae


def evaluate_batch(metric: jmae.Metric, preds: jax.Array, target: jax.Array) -> jmae.State:
    state: jmae.State = metric.update(metric.init(), preds, target)
    return state


def use_api_correctly(preds: jax.Array, target: jax.Array) -> None:
    state = jmae.update(jmae.init(statistic="rmse"), preds, target, period=360)
    assert_type(jmae.compute(jmae.merge(state, state + state)), jax.Array)
    assert_type(jmae.compute([state]), list[jax.Array])
    assert_type(jmae.forward(state, preds, target)[0], jmae.State)
    assert_type(jmae.compute(jmae.init(statistic=("mae", "bias"))), dict[str, jax.Array])

    by_store = jmae.Metric(groups={"store": ["oslo", "rome"]})
    assert_type(jmae.select(by_store.init(), {"store": "oslo"}), jmae.State)
    multi_statistic = jmae.Metric(statistic=("mae", "rmse"))
    assert_type(
        multi_statistic.update(multi_statistic.init(), preds, target), dict[str, jmae.State]
    )
    assert_type(jmae.table(evaluate_batch(by_store, preds, target)).to_dict(), dict[str, float])

    assert_type(jmae.compute(jmae.score(preds, target, by={"store": [1, 2]})), jax.Array)
    assert_type(jmae.score(preds, target, statistic=("mae", "bias")), dict[str, jmae.State])

    resampled = jmae.bootstrap.init(1000, by_store)
    resampled = jmae.bootstrap.update(resampled, jax.random.key(0), preds, target)
    assert_type(jmae.bootstrap.interval(resampled), tuple[jax.Array, jax.Array])

    assert_type(jmae.bootstrap.resample(by_store.init(), "store"), jmae.bootstrap.Bootstrap)

    assert_type(jmae.torch.MeanAbsoluteError().compute(), torch.Tensor)
    jmae.torch.assert_matches(state, [(preds, target)])


def make_usage_errors(state: jmae.State) -> None:
    jmae.comptue(state)  # type: ignore[attr-defined]
    jmae.torch.assert_match(state, [])  # type: ignore[attr-defined]
    jmae.init(statistic="rsme")  # type: ignore[call-overload]
    jmae.Metric(statistic=("mae", "bais"))  # type: ignore[arg-type]
    jmae.bootstrap.init(1000, statistic="mse")  # type: ignore[arg-type]
    jmae.update(state, [1], [0], weight=[1])  # type: ignore[call-arg]
    jmae.compute(state).to_dict()  # type: ignore[attr-defined]
    jmae.Metric().init().summ()  # type: ignore[attr-defined]
