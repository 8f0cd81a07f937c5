"""Tests of `jmae.table`."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from view_helpers import (
    BY_LEAD,
    BY_STORE,
    make_bootstrap,
    make_state,
    score_backtest,
    score_three_statistics,
)

import jmae


def test_table_has_a_note_for_an_unmerged_state():
    stack = jax.pmap(lambda x: jmae.update(jmae.init(), x, 0 * x))(np.ones((2, 3), np.float32))
    unmerged, merged = jax.tree.map(lambda leaf: leaf[0], stack), jmae.merge(stack, axis=0)
    for table in (jmae.table(unmerged), jmae.table(merged, baseline=unmerged)):
        assert "one device's data" in repr(table)
        assert "jmae.merge(stack, axis=0)" in table.html
    assert "device" not in repr(jmae.table(merged))


def test_table_converts_to_text_dict_and_frame():
    table = BY_STORE.table(make_state([[1.5, 2], [3, 40]]))
    assert str(table).splitlines() == [
        "store, kind   MAE  count",
        "north, wind   1.5      2",
        "north, rain     2      2",
        "'a\\nb, wind'    3      2",
        "'a\\nb, rain'   40      2",
    ]
    assert table.to_dict("val")["val/north/wind"] == 1.5
    assert {type(value) for value in table.to_dict().values()} == {float}
    frame = table.to_pandas()
    assert (frame.index.names, list(frame)) == (["store", "kind"], ["mae", "count"])
    assert frame.mae["north", "rain"] == 2
    assert jmae.table(make_state(1.5)).to_dict() == {"mae": 1.5}
    assert jmae.table(make_state(1.5)).to_pandas().to_dict("list") == {"mae": [1.5], "count": [2]}


def test_frame_has_every_row_of_a_tree_and_a_bootstrap():
    frame = jmae.table(
        {"all": make_state(7), "each": make_state(range(100)), "b": make_bootstrap()}
    ).to_pandas()
    assert (len(frame), frame.mae["all", ""], frame.mae["each", 99]) == (103, 7, 99)
    assert_close(frame.loc["b", ["low", "high"]].T, jmae.bootstrap.interval(make_bootstrap()))
    assert BY_LEAD.table({"x": BY_LEAD.init()}).to_pandas().index.names == [None, "lead", "level"]


def test_frame_has_one_index_level_per_tree_depth():
    history = [{"train": make_state(step), "valid": make_state(2 * step)} for step in (3, 1)]
    frame = jmae.table(history).to_pandas()
    assert frame.mae.unstack().to_dict("list") == {"train": [3, 1], "valid": [6, 2]}
    assert list(frame.index.levels[0]) == [0, 1]
    ragged = jmae.table({"a": make_state([1]), "b": {"c": make_state([2])}}).to_pandas()
    assert ragged.mae.to_dict() == {("a", "", 0): 1, ("b", "c", 0): 2}


def test_duplicate_dict_keys_raise():
    with pytest.raises(ValueError, match="mae/a/b/c"):
        jmae.table(make_state([[1, 2], [3, 4]]), (["a/b", "a"], ["c", "b/c"])).to_dict()


def test_statistics_are_columns_of_one_table():
    table = jmae.table(score_three_statistics())
    assert str(table).splitlines() == [
        "store  MAE     RMSE  bias  count",
        "<a>    3.5  3.53553  -0.5      2",
        "b        1        1     1      2",
    ]
    frame = table.to_pandas()
    assert (frame.index.name, list(frame)) == ("store", ["mae", "rmse", "bias", "count"])
    assert list(table.to_dict())[::2] == ["mae/<a>", "rmse/<a>", "bias/<a>"]
    assert table.to_dict("val")["val/bias/<a>"] == -0.5
    nested = jmae.table({"old": score_three_statistics(), "new": score_three_statistics([1] * 4)})
    assert nested.to_pandas().bias.to_dict() == {
        ("new", "<a>"): 1, ("new", "b"): 1, ("old", "<a>"): -0.5, ("old", "b"): 1
    }  # fmt: skip
    assert nested.to_dict()["rmse/new/b"] == 1


def test_statistics_of_different_data_have_separate_rows():
    states = jmae.update(
        jmae.init(statistic=("mae", "bias")),
        [1, 3],
        [0, 0],
        mask={"mae": None, "bias": np.eye(2)[0]},
    )
    assert str(jmae.table(states)).splitlines() == [
        "  MAE  bias  count",
        "    2            2",
        "          1      1",
    ]
    assert jmae.table({"mae": states["mae"]}).to_dict() == {"mae/mae": 2}


def test_baseline_is_aligned_by_label():
    new = jmae.score([1, 5], [0, 0], by={"store": ["a", "b"]})
    old = jmae.score([2, 9, 9], [0, 0, 0], by={"store": pd.Categorical([*"bac"], [*"cba"])})
    table = jmae.table(new, baseline=old)
    assert table.to_dict() == pytest.approx({"mae/a": -8, "mae/b": 3, "mae/c": np.nan}, nan_ok=True)
    assert "difference from the baseline" in str(table)


def test_one_model_can_be_the_baseline_of_all_models():
    states = score_backtest(["store"])
    frame = jmae.table(states, baseline=states["old"]).to_pandas()
    assert frame.loc["new", ["mae", "bias"]].to_dict("list") == {
        "mae": [-0.5, -7.5],
        "bias": [-2.5, -7.5],
    }
    assert not frame.loc["old", ["mae", "rmse", "bias"]].any(axis=None)
    assert not any(jmae.table(states, baseline=states).to_dict().values())


def test_table_of_two_bootstraps_has_their_paired_interval():
    new, old = make_bootstrap(0.9), make_bootstrap()
    frame = jmae.table(new, baseline=old, confidence=0.8).to_pandas()
    assert_close(frame.mae, -0.1 * jmae.compute(old.estimate), rtol=1e-5)
    assert_close(frame[["low", "high"]].T, jmae.bootstrap.interval(new, 0.8, old))


@pytest.mark.parametrize(("baseline", "error_type", "message"), [
    (jmae.init(2, statistic="rmse"), ValueError, "one statistic"),
    (jmae.init(), ValueError, r"baseline has shape \(\)"),
    ({"b": jmae.init(2)}, ValueError, r"state\['a'\]: baseline has no state.*\['b'\]"),
    (jmae.bootstrap.init(3, 2), TypeError, "both be bootstraps"),
])  # fmt: skip
def test_incompatible_baseline_raises(baseline, error_type, message):
    with pytest.raises(error_type, match=message):
        jmae.table({"a": jmae.init(2)}, baseline=baseline)


def test_model_named_after_a_statistic_keeps_its_name():
    states = jmae.score({"mae": [1], "mse": [-2]}, [0], statistic=("mae", "bias"))
    assert jmae.table(states).to_pandas().to_dict("index") == {
        "mae": {"mae": 1, "bias": 1, "count": 1},
        "mse": {"mae": 2, "bias": -2, "count": 1},
    }


def test_to_pandas_does_not_share_the_column_index():
    table = jmae.table(jmae.score([1, 2], [0, 0], by={"store": ["a", "b"]}))
    table.to_pandas().columns.name = "statistic"
    assert table.to_pandas().columns.name is None


def make_cutoff_frame(num_series):
    """Returns two rows per series, each with a distinct cutoff date."""
    rows = np.arange(2 * num_series)
    return pd.DataFrame({"series": rows // 2, "cutoff": pd.to_datetime(rows, unit="D"), "e": rows})


def test_tuple_key_gives_one_index_level_per_element():
    df = make_cutoff_frame(2)
    pairs = pd.MultiIndex.from_frame(df[["series", "cutoff"]])
    table = jmae.table(jmae.score(df.e, 0 * df.e, by={"pair": pairs}))
    pd.testing.assert_index_equal(
        table.to_pandas().index, pairs.set_names(["pair_0", "pair_1"]), exact=False
    )
    assert repr(table).splitlines()[2].split("  ")[0] == "0, 1970-01-02"
    two_key_frame = jmae.table(jmae.score(df.e, 0 * df.e, by=[pairs, df.e > 1])).to_pandas()
    assert two_key_frame.mae.dropna().index.tolist()[-1] == (1, df.cutoff[3], True)


def test_truncated_table_shows_nonempty_results():
    df = make_cutoff_frame(20)
    state = jmae.score(df.e, 0 * df.e, by=df[["series", "cutoff"]])
    _, *lines, footer = repr(jmae.table(state)).splitlines()
    assert [line.split()[-2:] for line in lines] == [[str(row), "1"] for row in range(24)]
    assert lines[-1].startswith("11, 1970-01-24")
    assert footer == "and 776 more (760 empty)"
    assert footer in state._repr_html_()
    assert "nan" in repr(jmae.table(jmae.select(state, {0: [0, 1], 1: [0, 1]})))
