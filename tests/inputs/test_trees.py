"""Tests of the public functions on pytrees of states."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_totals,
    compute_reference,
    compute_reference_totals,
    make_normal_array,
)

import jmae

PREDS = {"energy": make_normal_array(4), "atoms": {"forces": make_normal_array(4, 3)}}
TARGET = {
    "energy": make_normal_array(4, seed=1),
    "atoms": {"forces": make_normal_array(4, 3, seed=1)},
}
GROUPS = {"energy": None, "atoms": {"forces": [0, 1, 1, 0]}}


def make_empty_states():
    return {"energy": jmae.init(), "atoms": {"forces": jmae.init(num_groups=2)}}


def test_every_function_accepts_a_tree():
    mask = [1, 1, 0, 1]
    states, values = jmae.forward(make_empty_states(), PREDS, TARGET, mask=mask, groups=GROUPS)
    forces = PREDS["atoms"]["forces"], TARGET["atoms"]["forces"]
    expected = compute_reference_totals(*forces, num_groups=2, mask=mask, groups=[0, 1, 1, 0])
    assert_totals(states["atoms"]["forces"], expected)
    assert_close(values["energy"], compute_reference(PREDS["energy"], TARGET["energy"], mask=mask))
    merged = jmae.merge(
        states, jmae.update(make_empty_states(), PREDS, TARGET, mask=mask, groups=GROUPS)
    )
    assert merged["energy"].count == 6
    assert_close(jmae.compute(merged)["energy"], values["energy"])
    assert jmae.reset(merged)["energy"].count == 0


def test_static_options_can_differ_by_key():
    data = {"a": np.array([[1, 2], [3, np.nan]]), "b": np.array([[1, 2], [3, np.nan]])}
    states = jmae.update(
        {"a": jmae.init(2), "b": jmae.init(2)},
        {key: np.zeros((2, 2)) for key in data},
        data,
        output_axes={"a": 0, "b": None},
        skip_missing={"a": True, "b": False},
    )
    assert_close(jmae.compute(states["a"]), [1.5, 3])
    assert_close(jmae.compute(states["b"]), [2, np.nan])


def test_list_option_for_a_list_of_states_must_be_unambiguous():
    states, preds, target = [jmae.init()] * 2, [[1, 3], [1, 3]], [[0, 0], [0, 0]]
    with pytest.raises(TypeError, match=r"weights is a list.*np.asarray"):
        jmae.update(states, preds, target, weights=[1, 3])
    for weights, expected in [(np.array([1, 3]), [2.5, 2.5]), ([np.array([1, 3]), None], [2.5, 2])]:
        assert_close(jmae.forward(states, preds, target, weights=weights)[1], expected)


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_list_of_masks_for_a_different_tree_type_raises(to_array):
    square, masks = to_array([[1, 2], [3, 4]]), [to_array([1, 0]), to_array([0, 1])]
    for states in ((jmae.init(),) * 2, {"a": jmae.init(), "b": jmae.init()}):
        with pytest.raises(TypeError, match="one array or one entry per state"):
            jmae.update(states, square, 0 * square, mask=masks)
    state_pair = (jmae.init(),) * 2
    with pytest.raises(TypeError, match="one array or one entry per state"):
        jmae.update(state_pair, square, 0 * square, mask=[[1, 0], [0, 1]])
    assert_close(jmae.forward(state_pair, square, 0 * square, mask=tuple(masks))[1], [1.5, 3.5])


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray, lambda x: list(jnp.asarray(x))])
def test_one_array_pair_scores_overlapping_masks(to_array):
    states = {"all": jmae.init(), "parts": {"first": jmae.init(), "last": jmae.init()}}
    masks = {"all": None, "parts": {"first": jnp.array([1, 1, 0]), "last": jnp.array([0, 1, 1])}}
    _, values = jmae.forward(states, to_array([1, 2, 6]), to_array([0, 0, 0]), mask=masks)
    assert values == {"all": 3, "parts": {"first": 1.5, "last": 4}}


@pytest.mark.parametrize(("arguments", "message"), [
    ({"preds": {"energy": make_normal_array(4)}}, r"preds\['atoms'\]\['forces'\]"),
    ({"target": make_normal_array(4)}, r"For state\['atoms'\]\['forces'\]: preds has shape"),
    ({"mask": {"Energy": None, "atoms": None}}, r"mask\['Energy'\]"),
    ({"weights": np.ones((4, 3))}, r"For state\['energy'\]: weights has shape"),
    ({"groups": None}, r"For state\['atoms'\]\['forces'\]: .*groups="),
])  # fmt: skip
def test_errors_name_the_key_path(arguments, message):
    with pytest.raises(ValueError, match=message):
        jmae.update(
            make_empty_states(), **{"preds": PREDS, "target": TARGET, "groups": GROUPS} | arguments
        )


def test_merging_different_trees_raises():
    with pytest.raises(ValueError, match="different keys"):
        jmae.merge({"a": jmae.init()}, {"b": jmae.init()})
    with pytest.raises(ValueError, match=r"For states\['a'\]"):
        jmae.merge({"a": jmae.init()}, {"a": jmae.init(2)})


@pytest.mark.parametrize("device_argument", ["nothing", "mask", "preds"])
def test_states_that_share_a_batch_keep_their_periods(device_argument):
    batch = {"preds": np.array([350.0]), "target": np.array([10.0]), "mask": np.array([True])}
    batch = {name: jnp.asarray(x) if name == device_argument else x for name, x in batch.items()}
    states = {"a": jmae.init(), "b": jmae.init()}
    _, values = jmae.forward(states, **batch, period={"a": 360, "b": None})
    assert values == {"a": 20, "b": 340}


def test_states_of_a_tree_stay_on_their_devices():
    metric, devices = jmae.Metric({"part": ["x", "y"]}), jax.devices("cpu")[1:3]
    states = [metric.init(like=jax.device_put(0, device)) for device in devices]
    states, values = jmae.forward(states, np.ones(2), np.zeros(2))
    for state, value, device in zip(states, values, devices, strict=True):
        assert all(array.devices() == {device} for array in (*state, value))
