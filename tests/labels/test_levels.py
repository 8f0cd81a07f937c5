"""Each level of a MultiIndex follows the rules of a flat index."""

import datetime
import itertools
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_close

import jmae
from jmae import mean_absolute_error as mae

SALES = pd.DataFrame({"store": [*"abab"], "sales": [1.0, 100, 1, 100]})
STACKED = pd.Series([1, 2, 5, 6], pd.MultiIndex.from_product([[0, 1]] * 2, names=["store", "day"]))
DAY = pd.Timestamp("2026-01-05")
MONTHS = ["Jan", "Feb", "Mar", "Apr"]


def get_labels(state):
    return list(jmae.table(state).to_pandas().index)


def score_errors(errors, by, **options):
    return jmae.score(np.asarray(errors, float), np.zeros(len(errors)), by=by, **options)


def make_index(**levels):
    return pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))


def test_grouped_mean_pairs_only_if_a_level_equals_the_index():
    preds = SALES.groupby("store").sales.expanding().mean()
    fix = r"to_numpy.*preds.droplevel\(\[0\]\).reindex\(target.index\)"
    with pytest.raises(ValueError, match=fix):
        mae(preds, SALES.sales)
    with pytest.raises(ValueError, match=r"target.droplevel\(\[0\]\).reindex\(preds.index\)"):
        mae(SALES.sales, preds)
    assert mae(preds.droplevel([0]).reindex(SALES.index), SALES.sales) == 0
    for ignore_index in (False, True):
        frame = SALES.sort_values("store", ignore_index=ignore_index)
        assert mae(frame.groupby("store").sales.expanding().mean(), frame.sales) == 0


def test_multi_index_without_a_unique_level_pairs_only_with_a_default_index():
    assert mae(STACKED, STACKED.reset_index(drop=True)) == 0
    assert mae(STACKED, STACKED.set_axis(STACKED.index.to_flat_index())) == 0
    with pytest.raises(ValueError, match="row index"):
        mae(STACKED, STACKED.droplevel("day"))


def test_flat_index_is_compared_with_the_level_of_the_same_name():
    preds = pd.Series([1, 5], make_index(store=[3, 4], day=[4, 3]))
    assert mae(preds, pd.Series([1, 5], pd.Index([3, 4], name="store"))) == 0
    with pytest.raises(ValueError, match="row index"):
        mae(preds, pd.Series([5, 1], pd.Index([3, 4], name="day")))


@pytest.mark.parametrize(("first", "second", "has_reindex"), [
    ([1, 2, 3], [3, 2, 1], True), ([1, 2, 3], [2, 3, 4], False), ([1, 1, 2], [1, 2, 1], False),
])  # fmt: skip
def test_reindex_is_suggested_only_for_the_same_unique_labels(first, second, has_reindex):
    with pytest.raises(ValueError, match="to_numpy") as exc_info:
        mae(pd.Series(0, first), pd.Series(0, second))
    assert ("reindex" in str(exc_info.value).partition("to_numpy")[2]) == has_reindex


def test_row_index_errors_name_the_fix():
    sales = SALES.groupby("store").sales.sum()
    with pytest.raises(ValueError, match=r"3 rows and target has 2: only preds has \['total'\]"):
        mae(pd.concat([sales, pd.Series({"total": 202})]), sales)
    assert mae(sales, 0 * sales, weights=sales[:1]) == 101  # One row broadcasts.
    dates = pd.Series([1, 2], pd.date_range("2026", periods=2))
    with pytest.raises(ValueError, match=r"preds.to_period\('D'\)") as exc_info:
        mae(dates, dates.to_period())
    assert "reindex" not in str(exc_info.value)
    assert mae(dates.to_period("D"), dates.to_period()) == 0
    with pytest.raises(ValueError, match=r"that of by\['store'\].*by\['store'\].to_numpy"):
        jmae.score(SALES.sales, SALES.sales, by=SALES.store[::-1])


def make_pivot(name, cities, values):
    return pd.DataFrame([values] * 2, columns=pd.MultiIndex.from_product([[name], cities]))


def test_column_matching_ignores_constant_levels():
    preds, target = make_pivot("p", [*"ab"], [1, 100]), make_pivot("y", [*"ba"], [100, 1])
    flat = target["y"]
    for other in (target, flat, pl.from_pandas(flat), target.swaplevel(axis=1)):
        assert mae(preds, other) == mae(other, preds) == 0
    assert mae(preds, make_pivot("y", [*"cd"], [1, 100])) == 0
    assert mae(make_pivot("p", [6, 12], [1, 9]), make_pivot("p", ["12", "6"], [9, 1])) == 0
    with pytest.raises(ValueError, match="columns"):
        mae(preds, make_pivot("y", [*"bc"], [100, 1]))
    errors = make_pivot("p", [*"ab"], [1, 3])
    assert mae(errors, 0 * errors, weights=pd.Series({"b": 3, "a": 1})) == 2.5
    metric = jmae.Metric({"city": [*"ba"]})
    assert_close(metric.forward(metric.init(), errors, 0 * errors)[1], [3, 1])


def test_columns_with_no_constant_level_pair_by_position_only_if_a_shared_level_agrees():
    def make_frame(names, cities):
        return pd.DataFrame([[1, 2, 3, 4]], columns=pd.MultiIndex.from_product([names, cities]))

    assert mae(make_frame([*"pq"], [*"ab"]), make_frame([*"yz"], [*"ab"])) == 0
    with pytest.raises(ValueError, match="columns"):
        mae(make_frame([*"pq"], [*"ab"]), make_frame([*"yz"], [*"ba"]))


def test_level_names_in_different_positions_raise():
    table = STACKED.unstack()
    swapped = STACKED.swaplevel().sort_index()
    for pair in [
        (STACKED, swapped),
        (table, table.T),
        (STACKED.to_frame().T, swapped.to_frame().T),
    ]:
        with pytest.raises(ValueError, match=r"'store'.*other positions"):
            mae(*pair)
    metric = jmae.Metric(groups={("store", "day"): STACKED.index})
    with pytest.raises(ValueError, match="reorder_levels"):
        metric.update(metric.init(), [1] * 4, [0] * 4, groups=swapped.index)


def test_index_name_of_a_weights_series_selects_its_axis():
    table = STACKED.unstack()
    assert mae(table, 0 * table, weights=pd.Series([1, 0]).rename_axis("day")) == 3
    assert mae(table, 0 * table, weights=pd.Series([1, 0]).rename_axis("store")) == 1.5
    with pytest.raises(ValueError, match="row index"):
        mae(table, 0 * table, weights=pd.Series([0, 1], pd.Index([1, 0], name="store")))


@pytest.mark.parametrize(("first", "second"), [
    ([DAY], [DAY.date()]), (np.float32([0.1]), [0.1]), ([1], [1.0]),
    ([DAY.tz_localize("UTC")], [DAY.tz_localize("UTC").tz_convert("Asia/Tokyo")]),
])  # fmt: skip
def test_equal_labels_on_a_level_are_one_group(first, second):
    for first_index, second_index in [(first, second), (second, first)]:
        first_index, second_index = (
            make_index(store=["a"], x=pd.Index(x, tupleize_cols=False))
            for x in (first_index, second_index)
        )
        state = score_errors([1], first_index)
        assert_close(jmae.compute(state + score_errors([3], second_index)), [2])
        assert_close(
            jmae.compute(jmae.update(state, [3], [0], groups={("store", "x"): second_index})), [2]
        )


def test_equal_tuples_in_one_key_are_one_group():
    key = pd.Series([("a", DAY), ("a", DAY.date())])
    assert_close(jmae.compute(score_errors([1, 3], {"pair": key})), [2])


def test_missing_label_or_mixed_timezone_awareness_in_a_level_raises():
    naive, aware = (make_index(store=["a"], day=[x]) for x in (DAY, DAY.tz_localize("UTC")))
    with pytest.raises(ValueError, match=r"with a zone.*00:00:00\+00:00"):
        score_errors([1], naive) + score_errors([3], aware)
    index = make_index(store=["a", "a"], day=[DAY, pd.NaT])
    for key in (index, pd.Series(list(index)), pd.Series([("a", DAY), ("a", None)])):
        with pytest.raises(ValueError, match="missing label"):
            score_errors([1, 3], {"pair": key})
        assert_close(jmae.compute(score_errors([1, 3], {"pair": key}, mask=[1, 0])), [1])


def make_ordered_arrow(months):
    indices = pa.array(list(map(MONTHS.index, months)))
    return pa.DictionaryArray.from_arrays(indices, MONTHS, ordered=True)


@pytest.mark.parametrize("make_key", [
    lambda months: pd.Categorical(months, MONTHS, ordered=True),
    lambda months: pl.Series(months, dtype=pl.Enum(MONTHS)),
    make_ordered_arrow,
])  # fmt: skip
def test_merged_states_keep_the_order_of_a_categorical(make_key):
    states = [score_errors([1], {"month": make_key([month])}) for month in MONTHS]
    all_rows_state = score_errors([1] * 4, {"month": make_key(MONTHS)})
    assert type(all_rows_state) is type(jmae.Metric(groups={"month": MONTHS}).init())
    for order in itertools.islice(
        itertools.permutations(pickle.loads(pickle.dumps(states))), 0, None, 5
    ):
        assert type(jmae.merge(*order)) is type(sum(order)) is type(all_rows_state)
    assert b"_labels" not in pickle.dumps(states)
    assert states[0]._fields == jmae.Metric(groups={"month": ["Jan"]}).init()._fields


def test_categorical_level_keeps_its_order():
    months = pd.Categorical(MONTHS[::-1] * 2, MONTHS, ordered=True)
    index = make_index(store=[*"bbbbaaaa"], month=months)
    all_rows_state = score_errors(range(8), index)
    assert get_labels(all_rows_state) == list(itertools.product("ab", MONTHS))
    assert type(sum(score_errors([row], index[row : row + 1]) for row in range(8))) is type(
        all_rows_state
    )
    assert get_labels(jmae.merge(all_rows_state, axis="store")) == MONTHS


def test_index_key_must_match_the_row_labels():
    errors = STACKED.sort_values(ascending=False)
    flat = pd.Series([1, 2, 5], pd.date_range("2026", periods=3, name="day"))
    for data, key in [
        (errors, STACKED.index),
        (errors, STACKED.index.get_level_values("store")),
        (flat[::-1], flat.index),
        (flat[1:], flat.index[:-1]),
    ]:
        with pytest.raises(ValueError, match=r"by\[.*An Index is its own row labels"):
            jmae.score(data, 0 * data, by=key)
    assert_close(jmae.compute(jmae.score(errors, 0 * errors, by=errors.index)), [1, 2, 5, 6])


def test_index_derived_from_the_row_labels_is_a_valid_key():
    hours = pd.Series([1, 3, 5, 7], pd.date_range("2026", periods=4, freq="12h", name="time"))
    for key in (hours.index.day, hours.index.normalize(), hours.index.to_period("D")):
        assert_close(jmae.compute(jmae.score(hours, 0 * hours, by=key)), [2, 6])
    for key, expected in [
        (STACKED.index.swaplevel(), [1, 5, 2, 6]),
        (STACKED.index.get_level_values("day"), [3, 4]),
    ]:
        assert_close(jmae.compute(jmae.score(STACKED, 0 * STACKED, by=key)), expected)
    errors = pd.Series([1, 2, 5])
    for key in (make_index(series=[2, 1, 0], cutoff=[*"aaa"]), pd.Index([3, 2, 1], name="id")):
        assert_close(jmae.compute(jmae.score(errors, 0 * errors, by=key)), [5, 2, 1])


@pytest.fixture(scope="module")
def error_frame():
    rng = np.random.default_rng(0)
    series = rng.integers(12, size=90)
    return pd.DataFrame({
        "series": [f"s{number}" for number in series],
        "cutoff": DAY + pd.to_timedelta(series // 2 + rng.integers(3, size=90), unit="D"),
        "lead": rng.integers(2, size=90),
        "fold": rng.integers(2, size=90),
        "error": rng.exponential(size=90),
    })  # fmt: skip


def score_levels(error_frame, levels, flat_keys=()):
    by = [*(error_frame[name] for name in flat_keys), pd.MultiIndex.from_frame(error_frame[levels])]
    return jmae.score(error_frame.error, 0 * error_frame.error, by=by)


@pytest.mark.parametrize(
    "reduced_levels", [["cutoff"], ["lead", "series"], ["fold", "cutoff", "lead"]]
)
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_reducing_levels_groups_by_the_remaining_levels(error_frame, reduced_levels, transform):
    state = score_levels(error_frame, ["series", "cutoff", "lead"], ["fold"])
    merged = transform(lambda state: jmae.merge(state, axis=reduced_levels))(state)
    retained_levels = [
        name for name in ["fold", "series", "cutoff", "lead"] if name not in reduced_levels
    ]
    actual, expected = (
        jmae.table(merged).to_pandas().mae.dropna(),
        error_frame.groupby(retained_levels).error.mean(),
    )
    assert (actual.index.names, list(actual.index)) == (retained_levels, list(expected.index))
    assert_close(actual.to_numpy(), expected.to_numpy())


def test_one_remaining_level_is_a_flat_axis(error_frame):
    state = score_levels(error_frame, ["series", "cutoff"])
    for retained_level, reduced_level in itertools.permutations(["series", "cutoff"]):
        assert type(jmae.merge(state, axis=reduced_level)) is type(
            score_errors(error_frame.error, error_frame[retained_level])
        )
    assert_close(
        jmae.compute(jmae.merge(state, axis=("series", "cutoff"))), error_frame.error.mean()
    )
    stack = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), state)
    assert_close(jmae.merge(stack, axis="cutoff").count[1], error_frame.groupby("series").size())
    with pytest.raises(ValueError, match=r"'series', 'cutoff'\].*'other'"):
        jmae.merge(state, axis="other")
    for axis in (["series", "series"], ["series", 0]):
        with pytest.raises(ValueError, match="must name"):
            jmae.merge(state, axis=axis)


def test_select_accepts_level_names():
    state = score_errors([1, 2, 3, 4, 5], make_index(store=[*"aabbc"], day=[1, 2, 1, 2, 2]))
    for where, labels, expected in [
        ({"store": "b"}, [1, 2], [3, 4]),
        ({"day": 1}, [*"ab"], [1, 3]),
        ({"store": [*"ca"]}, [("c", 2), ("a", 1), ("a", 2)], [5, 1, 2]),
        ({"day": [2, 1], "store": [*"ab"]}, [("a", 2), ("a", 1), ("b", 2), ("b", 1)], [2, 1, 4, 3]),
        ({"day": 2, "store": [*"ca"]}, [*"ca"], [5, 2]),
    ]:
        assert get_labels(jmae.select(state, where)) == labels
        assert_close(jmae.compute(jmae.select(state, where)), expected)
    assert jmae.compute(jmae.select(state, {"store": "b", "day": 2})) == 4
    for where in ({"store": "z"}, {"store": "c", "day": 1}):
        with pytest.raises(ValueError, match="has no label"):
            jmae.select(state, where)


@pytest.mark.parametrize("results_per_chunk", [2**22, 50])
@pytest.mark.parametrize("level", ["series", "cutoff"])
def test_resampling_a_level_gives_the_draws_of_a_separate_key(
    error_frame, level, results_per_chunk, monkeypatch
):
    monkeypatch.setattr("jmae._api.resample._RESULTS_PER_CHUNK", results_per_chunk)
    actual = jmae.bootstrap.resample(
        score_levels(error_frame, ["series", "cutoff"], ["fold"]), level, 20
    )
    separate = score_errors(error_frame.error, error_frame[["fold", "series", "cutoff"]])
    expected = jmae.bootstrap.resample(separate, level, 20)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(actual.replicates.sum, expected.replicates.sum)
    assert_close(actual.estimate.count, expected.estimate.count)


def test_bootstrap_supports_merge_and_select_by_level(error_frame):
    by_cutoff_and_lead = jmae.bootstrap.resample(
        score_levels(error_frame, ["series", "cutoff", "lead"]), "series", 20
    )
    by_lead = jmae.bootstrap.resample(
        score_errors(error_frame.error, error_frame[["series", "lead"]]), "series", 20
    )
    assert_close(
        jmae.merge(by_cutoff_and_lead, axis="cutoff").replicates.sum, by_lead.replicates.sum
    )
    selected = jmae.merge(jmae.select(by_cutoff_and_lead, {"lead": 1}), axis="cutoff")
    assert_close(selected.replicates.sum, by_lead.replicates.sum[:, 1])


def test_metric_pickled_with_a_missing_level_label_still_loads():
    metric = jmae.Metric.__new__(jmae.Metric)
    metric.__setstate__({"groups": {"pair": (("a", None), ("a", datetime.date(2026, 1, 5)))}})
    assert metric.init().sum.shape == (2,)


def test_float32_level_is_formatted_like_a_flat_float32_key():
    level = np.float32([0.1, 7.3])
    index = pd.MultiIndex.from_arrays([["a", "b"], level], names=["series", "level"])
    assert list(jmae.table(jmae.score([1, 2], [0, 0], by={"level": level})).to_dict()) == [
        "mae/0.1",
        "mae/7.3",
    ]
    table = jmae.table(jmae.score([1, 2], [0, 0], by=index))
    assert table.to_dict() == {"mae/a, 0.1": 1, "mae/b, 7.3": 2}
    assert "a, 0.1 " in repr(table)
