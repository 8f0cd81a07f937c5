"""Tests of `jmae.plot`, and of the labels that it shares with tables."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_close
from matplotlib import pyplot
from view_helpers import (
    BY_LEAD,
    BY_STORE,
    get_texts,
    make_bootstrap,
    make_state,
    score_backtest,
    score_three_statistics,
)

import jmae


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def test_labels_are_escaped_in_html_and_plots():
    label = "<script>$_{$ & co"
    html = jmae.table({"<b>": make_state([1, 2])}, {"<b>": [label, "x"]})._repr_html_()
    assert "&lt;b&gt;, &lt;script&gt;$_{$ &amp; co" in html
    assert "<script>" not in html
    for states in (make_state([1, 2]), [make_state([1, 2])] * 2):
        figure, ax = jmae.plot(states, labels=[label, "_x"])
        figure.canvas.draw()  # This raises an error if `label` is parsed as mathtext.
        assert get_texts(ax.get_legend().texts if ax.get_legend() else ax.get_xticklabels()) == [
            label,
            "_x",
        ]


def test_bars_are_drawn_on_the_provided_axes_with_nan_annotated():
    figure, ax = pyplot.subplots()
    assert jmae.plot(make_state([1, np.nan, 3]), ax) == (figure, ax)
    assert [bar.get_height() for bar in ax.patches] == [1, 0, 3]
    assert get_texts(ax.texts) == ["nan"]


def test_two_dimensional_state_is_drawn_as_a_heat_map():
    _, ax = jmae.plot(make_state([[1, 2, 3], [4, 5, 6]]), labels=(["a", "b"], None))
    assert_close(ax.images[0].get_array(), [[1, 2, 3], [4, 5, 6]])
    assert get_texts(ax.get_yticklabels()) == ["a", "b"]


def test_tree_of_states_is_drawn_as_bars():
    _, ax = jmae.plot(
        {"energy": make_state(1), "forces": make_state([2, 3])}, labels={"forces": ["H", "O"]}
    )
    assert get_texts(ax.get_xticklabels()) == ["energy", "forces, H", "forces, O"]
    assert [bar.get_height() for bar in ax.patches] == [1, 2, 3]
    _, ax = jmae.plot({"new": make_state([1, 2]), "old": make_state([3, 4])}, labels=["x", "y"])
    assert (get_texts(ax.get_legend().texts), get_texts(ax.get_xticklabels())) == (
        ["new", "old"],
        ["x", "y"],
    )


def test_list_of_states_is_drawn_as_curves():
    _, ax = jmae.plot(
        [{"train": make_state(step), "valid": make_state(2 * step)} for step in (3, 1)]
    )
    assert [list(line.get_ydata()) for line in ax.lines] == [[3, 1], [6, 2]]


@pytest.mark.parametrize("make_container", [pd.Index, pd.Series, xr.DataArray, np.array])
def test_labels_may_be_pandas_xarray_or_numpy_objects(make_container):
    assert list(jmae.table(make_state([1, 2]), make_container(["a", "b"])).to_dict()) == [
        "mae/a",
        "mae/b",
    ]
    days = make_container(np.array(["2026-01-01", "2026-01-02"], "M8[ns]"))
    assert (
        get_texts(jmae.plot(make_state([1, 2]), labels=days)[1].get_xticklabels())[1]
        == "2026-01-02"
    )


def test_ordered_numeric_axis_is_drawn_as_a_line():
    _, ax = BY_LEAD.plot(make_state([[1, 2], [3, 4], [5, 6]]))
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [[6, 1], [12, 3], [48, 5]],
        [[6, 2], [12, 4], [48, 6]],
    ]
    assert (ax.get_xlabel(), ax.get_legend().get_title().get_text()) == ("lead", "level")
    assert get_texts(ax.get_legend().texts) == ["500", "850"]


def test_heat_map_is_labelled_with_the_axis_names():
    _, ax = BY_STORE.plot(make_state([[1, 2], [3, 4]]))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("kind", "store")


@pytest.mark.parametrize("shape", [(45,), (120,), (45, 2)])
def test_all_tick_labels_are_drawn_without_overlap(shape):
    names = [f"store {index}" for index in range(shape[0])]
    figure, ax = jmae.Metric(shape[1:], groups={"store": names}).plot(make_state(np.ones(shape)))
    figure.canvas.draw()
    tick_labels = ax.get_yticklabels() if shape[1:] else ax.get_xticklabels()
    assert get_texts(tick_labels) == names
    boxes = [label.get_window_extent() for label in tick_labels]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_too_many_tick_labels_are_all_omitted():
    _, ax = jmae.plot(make_state(np.ones((401, 2))), labels=([f"n{x}" for x in range(401)], None))
    assert (ax.get_yticklabels(), ax.get_ylabel()) == ([], "(401, too many to name)")


def test_bootstrap_is_drawn_with_error_bars_or_a_band():
    state = make_bootstrap()
    _, ax = jmae.plot(state, confidence=0.8)
    drawn_bounds = np.array(ax.collections[0].get_segments())[:, :, 1].T
    assert_close(drawn_bounds, jmae.bootstrap.interval(state, 0.8))
    assert len(jmae.plot([state, make_bootstrap(2)])[1].collections) == 2


@pytest.mark.parametrize(("state", "labels", "message"), [
    (make_state([1, 2]), ["a"], r"labels don't fit.*\(2,\)"),
    (make_state([1, 2]), "ab", "labels don't fit"),
    (make_state([[1, 2]]), ["a", "b"], "labels don't fit"),
    ({"a": make_state([1, 2])}, {"b": None}, r"keys \['b'\], but .* keys of the states, \['a'\]"),
    ([], None, "at least one state"),
    ([make_state(1), make_state([1, 2])], None, "one layout"),
])  # fmt: skip
def test_invalid_plot_arguments_raise(state, labels, message):
    with pytest.raises(ValueError, match=message):
        jmae.plot(state, labels=labels)


def test_state_displays_its_labels_and_statistic():
    states = score_three_statistics()
    assert repr(states["bias"]) == "State(bias=[-0.5, 1], count=[2, 2])"
    html = states["rmse"]._repr_html_()
    assert "<th>store</th><th>RMSE</th>" in html
    assert "<th>&lt;a&gt;</th><td>3.53553</td>" in html
    _, ax = jmae.plot(states)
    assert (ax.get_xlabel(), get_texts(ax.get_xticklabels())) == ("store", ["<a>", "b"])
    assert get_texts(ax.get_legend().texts) == ["mae", "rmse", "bias"]
    assert jmae.plot(states["rmse"])[1].get_ylabel() == "RMSE"


def test_heat_map_of_bias_is_centred_on_zero():
    state = jmae.update(jmae.init((2, 2), statistic="bias"), [[1, -3], [0, 2]], np.zeros((2, 2)))
    assert jmae.plot(state)[1].images[0].get_clim() == (-3, 3)


def test_lists_in_a_dict_are_drawn_as_curves():
    history = {"train": list(map(make_state, [3, 2, 1])), "val": [make_state(4), make_state(5)]}
    _, ax = jmae.plot(history | {"naive": make_state(9)})
    assert get_texts(ax.get_legend().texts) == ["naive", "train", "val"]
    assert [list(line.get_ydata()) for line in ax.lines] == [[9, 9, 9], [3, 2, 1], [4, 5]]
    other_order = jmae.Metric(groups={"store": ["b", "<a>"]}).init()
    with pytest.raises(ValueError, match="one layout"):
        jmae.plot([score_three_statistics()["mae"], other_order])


def test_nan_in_a_line_is_annotated():
    _, ax = jmae.plot(list(map(make_state, [3, 2, np.nan, np.nan])))
    assert (get_texts(ax.texts), list(ax.lines[1].get_xdata())) == (["nan"], [2, 3])
    assert ax.get_xlim()[1] >= 3
    assert ax.get_ylim()[0] > 1


@pytest.mark.parametrize("axes_count", [0, 1, 3])
def test_statistics_never_share_a_colour_scale(axes_count):
    frame = pd.DataFrame({"store": [*"aabb"], "kind": [*"xyxy"]})
    states = jmae.score([1, -2, 3, 40], [0] * 4, by=frame, statistic=("bias", "mae", "rmse"))
    provided_axes = pyplot.subplots(1, axes_count)[1] if axes_count else None
    figure, panels = jmae.plot(states, provided_axes)
    figure.canvas.draw()
    assert [ax.images[0].get_clim() for ax in panels] == [(1, 40), (1, 40), (-40, 40)]
    assert [ax.images[0].colorbar.ax.get_ylabel() for ax in panels] == ["MAE", "RMSE", "bias"]
    assert get_texts(panels[0].get_yticklabels()) == ["a", "b"]
    with pytest.raises(ValueError, match="3 panels, but ax has 2"):
        jmae.plot(states, pyplot.subplots(2)[1])


def test_too_many_lines_are_split_into_one_panel_per_statistic():
    _, panels = jmae.plot(score_backtest())
    assert [ax.get_ylabel() for ax in panels] == ["MAE", "RMSE", "bias"]
    assert get_texts(panels[0].get_legend().texts) == ["new, a", "new, b", "old, a", "old, b"]


@pytest.mark.parametrize("labels", [[12, 48, 6], pd.to_datetime(["2026-02", "2026-03", "2026-01"])])
def test_numbers_and_dates_are_drawn_in_ascending_order(labels):
    _, ax = jmae.Metric({"x": labels}).plot(make_state([2, 3, 1]))
    assert list(ax.lines[0].get_ydata()) == [1, 2, 3]
    assert list(ax.lines[0].get_xdata()) == sorted(labels)
    _, ax = jmae.Metric({"x": labels, "y": [*"abcdefghijk"]}).plot(
        make_state([[2] * 11, [3] * 11, [1] * 11])
    )
    assert ax.images[0].get_array()[0].tolist() == [1, 2, 3]


def test_line_ends_at_its_last_data_and_only_nonempty_nan_is_annotated():
    by = {"kind": [*"aaabbccc"], "horizon": [1, 2, 3, 1, 2, 1, 2, 3]}
    _, ax = jmae.plot(jmae.score([0, 0, 9, 1, 2, 3, np.nan, 4], np.zeros(8), by=by))
    *_, nan_markers = ax.lines
    assert (len(ax.lines), list(nan_markers.get_xdata()), get_texts(ax.texts)) == (4, [2], ["nan"])
    _, marker_y = nan_markers.get_transform().transform(nan_markers.get_xydata()[0])
    assert marker_y + 10 < ax.transData.transform((1, 0))[1]


def test_isolated_point_has_a_marker():
    errors = np.where(np.isin(np.arange(60), [0, 20, 40, 41]), 1, np.nan)
    state = jmae.score(0 * np.arange(60), errors, by={"day": range(60)}, skip_missing=True)
    assert np.flatnonzero(jmae.plot(state)[1].lines[0].get_markevery()).tolist() == [0, 20]


def get_pixels_near(ax, x, y):
    """Returns the RGB values within two pixels of the data coordinates (`x`, `y`)."""
    ax.figure.canvas.draw()
    column, row = np.round(ax.transData.transform((x, y))).astype(int)
    image = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3]
    return image[row - 2 : row + 3, column - 2 : column + 3].reshape(-1, 3).astype(int)


def test_every_peak_is_visible_among_thousands_of_results():
    peaks, errors = [0, 701, 1502, 2203, 3002], np.ones((3003, 2))
    errors[peaks], errors[9] = 14417, np.nan
    names = [f"series {number:04}" for number in range(3003)]
    _, ax = jmae.plot(jmae.score(errors, 0 * errors, by={"series": names}))
    for peak in peaks:
        assert any(blue - red > 80 for red, _, blue in get_pixels_near(ax, peak, 14000))
    assert list(ax.lines[0].get_xdata()) == [9]

    _, ax = jmae.plot(make_state(errors), labels=(names, ["x", "y"]))
    for peak in peaks:  # The top of the colour scale is yellow.
        assert any(red - blue > 150 for red, _, blue in get_pixels_near(ax, 0, peak))


def test_plot_with_a_baseline_matches_the_table():
    rng = np.random.default_rng(0)
    by = {"series": np.arange(90) // 3, "horizon": np.arange(90) % 3}
    states = jmae.score({x: rng.random(90) for x in ("new", "old")}, np.zeros(90), by=by)
    bootstraps = jmae.bootstrap.resample(states, "series")
    expected = (
        jmae.table(bootstraps, baseline=bootstraps["old"], confidence=0.8).to_pandas().loc["new"]
    )
    _, ax = jmae.plot(bootstraps, baseline=bootstraps["old"], confidence=0.8)
    new, old, zero = (line.get_ydata() for line in ax.lines)
    assert_close(new, expected.mae)
    assert not any([*old, *zero])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {*expected.low, *expected.high}
    assert ax.get_ylabel() == "MAE minus the baseline's"

    _, ax = jmae.plot(make_state([[1, 2], [3, 9]]), baseline=make_state([[2, 2], [2, 2]]))
    assert ax.images[0].get_clim() == (-7, 7)


def test_curve_baseline_is_one_state_or_one_per_step():
    curve = list(map(make_state, [5, 3]))
    assert list(jmae.plot(curve, baseline=make_state(1))[1].lines[0].get_ydata()) == [4, 2]
    assert list(jmae.Metric().plot(curve, baseline=curve[::-1])[1].lines[0].get_ydata()) == [2, -2]
    with pytest.raises(ValueError, match="one state for each step"):
        jmae.plot(curve, baseline=curve[:1])
