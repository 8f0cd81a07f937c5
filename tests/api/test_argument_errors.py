"""Invalid input raises an error that names the argument, its value and the fix."""

import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

import jmae
from jmae import mean_absolute_error as mae

ONES = np.ones((4, 3), np.float32)

BAD_ARGUMENTS = [
    ({"preds": "abc"}, TypeError, "preds must hold numbers.*'abc'"),
    ({"target": [["1", "2", "3"]] * 4}, TypeError, "target must hold numbers"),
    ({"target": pd.DataFrame([["a", "b", "c"]] * 4)}, TypeError, "target must hold numbers"),
    ({"target": np.zeros((4, 3), "M8[s]")}, TypeError, "target.*datetime64"),
    ({"preds": None}, TypeError, "preds.*None"),
    ({"preds": [[1, None, 3]] * 4}, TypeError, "None to NaN"),
    ({"preds": {"a": ONES}}, TypeError, "preds.*dict"),
    ({"preds": [[1, 2], [3]]}, ValueError, "preds is ragged.*mask="),
    ({"preds": jax.random.split(jax.random.key(0), (4, 3))}, TypeError, "preds must hold numbers"),
    ({"target": ONES.T}, ValueError, r"\(4, 3\).*\(3, 4\).*never broadcast"),
    ({"mask": ONES / 2}, ValueError, "only 0 and 1.*0.5.*mask=m > 0.*weights=m"),
    ({"mask": ONES * 1j}, TypeError, "mask must hold booleans or real numbers"),
    (
        {"weights": np.ones(3)},
        ValueError,
        r"weights has shape \(3,\).*\(4, 3\).*weights\[None, :\]",
    ),
    ({"weights": np.ones(1)}, ValueError, "doesn't align"),
    ({"mask": np.ones((4, 3, 1), bool)}, ValueError, "mask has shape"),
    ({"weights": ONES * 1j}, TypeError, "weights must hold real"),
    ({"weights": [1, -2, 1, 1]}, ValueError, "weights must not be negative.*-2"),
    ({"groups": [0, 0, 0, 0]}, ValueError, "num_groups"),
    ({"output_axes": 2}, ValueError, r"output_axes has the number 2,.*\(4, 3\)"),
    ({"output_axes": (1, -1)}, ValueError, "distinct"),
    ({"output_axes": 1}, ValueError, "num_outputs"),
    ({"output_axes": 1.0}, TypeError, "output_axes must be an int"),
    ({"skip_missing": ONES > 0}, TypeError, "skip_missing must be True or False"),
    ({"axis_name": "nowhere"}, ValueError, "axis_name.*nowhere.*shard_map"),
]


@pytest.mark.parametrize(("arguments", "error_type", "message"), BAD_ARGUMENTS)
def test_invalid_argument_error_names_the_argument(arguments, error_type, message):
    arguments = {"preds": ONES, "target": ONES} | arguments
    for function, state_args in [
        (jmae.update, [jmae.init()]),
        (jmae.forward, [jmae.init()]),
        (mae, []),
    ]:
        with pytest.raises(error_type, match=message):
            function(*state_args, **arguments)


@pytest.mark.parametrize(("groups", "error_type", "message"), [
    ([0.0, 1, 0, 1], TypeError, "groups must hold integer ids.*float64"),
    (list("abab"), TypeError, "jmae.Metric"),
    ([0, 1, 2, 0], ValueError, "id 2.*num_groups=2"),
    ([0, -2, 1, 0], ValueError, "id -2.*or -1 for no group"),
    (np.array([0, -116, 0, 0], np.int8), ValueError, "id -116"),
])  # fmt: skip
def test_invalid_group_ids_raise(groups, error_type, message):
    with pytest.raises(error_type, match=message):
        jmae.update(jmae.init(num_groups=2), ONES, ONES, groups=groups)
    with pytest.raises(error_type, match=message):
        mae(ONES, ONES, num_groups=2, groups=groups)


def test_omitted_groups_argument_raises():
    """The last axis of `ONES` has size 3, so shapes alone cannot reveal 3 omitted groups."""
    metric = jmae.Metric(groups=3)
    with pytest.raises(ValueError, match="has groups, so pass groups="):
        metric.update(metric.init(), ONES, ONES)
    with pytest.raises(ValueError, match="has groups, so pass groups="):
        mae(ONES, ONES, num_groups=3)
    with pytest.raises(ValueError, match="If the state has num_groups, pass groups="):
        jmae.update(jmae.init(num_groups=2), ONES, ONES)


@pytest.mark.parametrize("shape", [(32,), (64,), (8, 64), (32, 64), (32, 1), (1,)])
def test_suggested_indexing_fixes_misaligned_weights(shape):
    preds, weights = np.ones((8, 8, 32, 64), np.float32), np.ones(shape)
    with pytest.raises(ValueError, match="doesn't align") as exc_info:
        mae(preds, 0 * preds, weights=weights)
    aligned_weights = eval(re.search(r"weights\[.*\]", str(exc_info.value))[0])
    assert_close(mae(preds, 0 * preds, weights=aligned_weights), 1)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int32])
def test_state_cast_to_another_dtype_raises(dtype):
    state = jmae.update(jmae.init(), ONES, 0 * ONES)
    for cast_state in (
        jax.tree.map(lambda x: x.astype(dtype), state),
        state._replace(sum=state.sum.astype(dtype)),
    ):
        for call in (
            lambda state: jmae.update(state, ONES, ONES),
            lambda state: jmae.forward({"a": state}, jnp.ones(2), jnp.ones(2)),
            lambda state: state + state,
            lambda state: jmae.merge(state, axis=()),
            lambda state: jax.vmap(
                lambda: jmae.merge(state, axis_name="d"), axis_name="d", axis_size=2
            )(),
            jmae.compute,
        ):
            with pytest.raises(TypeError, match="when you cast"):
                call(cast_state)
        assert repr(cast_state).startswith("State(sum=")


@pytest.mark.parametrize("compare", [min, max, operator.lt, operator.le, operator.gt, operator.ge])
def test_ordering_comparison_of_states_raises(compare):
    for empty_state in (jmae.init(), jmae.bootstrap.init(2)):
        with pytest.raises(TypeError, match=r"jmae\.compute"):
            compare(empty_state, empty_state)


@pytest.mark.parametrize(("call", "error_type", "message"), [
    (lambda: jmae.merge([jmae.init()] * 2), TypeError, r"merge\(\*states\)"),
    (lambda: jmae.merge((jmae.init(),) * 2), TypeError, r"merge\(\*states\)"),
    (lambda: jmae.update(jmae.init()._asdict(), ONES, ONES), TypeError, r"State\(\*\*d\)"),
    (lambda: jmae.compute({"a": jmae.init()._asdict()}), TypeError, r"\['a'\].*State\(\*\*d\)"),
    (lambda: jmae.compute(jax.tree.map(lambda x: x.T, jmae.init(2))), ValueError, "jmae.merge"),
    (lambda: mae(ONES, ONES, period=0), ValueError, "period must be positive"),
    (lambda: mae(ONES, ONES, period=ONES), TypeError, "period must be one number"),
    (lambda: mae(ONES * 1j, ONES, period=1), TypeError, "period needs real data"),
    (lambda: jmae.init(ONES), TypeError, "mean_absolute_error"),
    (lambda: jmae.init(ONES, ONES), TypeError, "mean_absolute_error"),
    (lambda: jmae.init([3, 5]), TypeError, "mean_absolute_error"),
    (lambda: jmae.init(2.0), TypeError, "num_outputs must be an int"),
    (lambda: jmae.init(True), TypeError, "num_outputs must be an int"),
    (lambda: jmae.init(0), ValueError, "num_outputs must be at least 1"),
    (lambda: jmae.init(num_groups=-1), ValueError, "num_groups must be at least 1"),
    (lambda: jmae.init(10**6, num_groups=10**6), ValueError, "limit.*67,108,864"),
    (lambda: mae(ONES, ONES, num_groups=10**12, groups=ONES.astype(int)), ValueError, "limit"),
    (lambda: mae(ONES, ONES, ONES), TypeError, "num_outputs must be an int"),
    (lambda: jmae.init(dtype=jnp.bfloat16), ValueError, "float32"),
    (lambda: jmae.init(dtype="float64"), ValueError, "jax_enable_x64"),
    (lambda: jmae.update(ONES, ONES, ONES), TypeError, r"jmae.State.*\(4, 3\).*jmae.init\(\)"),
    (lambda: jmae.update(None, ONES, ONES), TypeError, "jmae.State.*None"),
    (lambda: jmae.update(jmae.forward(jmae.init(), ONES, ONES), ONES, ONES),
     TypeError, r"state\[1\]"),
    (lambda: jmae.compute(jmae.init), TypeError, "jmae.State"),
    (lambda: jmae.reset({"a": 1.0}), TypeError, r"state\['a'\]"),
    (jmae.merge, TypeError, "at least one"),
    (lambda: jmae.merge(jmae.init(), 0), TypeError, r"^states\[1\] must be a jmae.State"),
    (lambda: jmae.select({"a": 1}, {}), TypeError, r"^states\['a'\] must be"),
    (lambda: jmae.bootstrap.resample([1], 0), TypeError, r"^states\[0\] must be"),
    (lambda: jmae.plot([jmae.init(), 1]), TypeError, r"^state_or_list\[1\] must be"),
    (lambda: jmae.Metric().plot({"a": 1}), TypeError, r"^state_or_list\['a'\] must be"),
    (lambda: jmae.plot({"a": jmae.init(2)}, labels=["x"]),
     ValueError, r"^For state_or_list\['a'\]: labels"),
    (lambda: jmae.table(jmae.init(), baseline={"a": 1.0}), TypeError, r"^baseline\['a'\] must be"),
    (lambda: jmae.merge({"a": jmae.init()}, {"a": jmae.init(3)}),
     ValueError, r"^For states\['a'\]: Can't merge"),
    (lambda: jmae.select({"a": jmae.init(3)}, {-2: 0}),
     ValueError, r"^For states\['a'\]: where has the number -2,.*\(3,\).*from -1 to 0"),
    (lambda: jmae.merge(jmae.init(3), axis=[0, -1]), ValueError, r"distinct axes.*\[0, -1\]"),
    (lambda: jmae.merge(jmae.init(), jmae.init(3)), ValueError, r"\(\).*\(3,\)"),
    (lambda: jmae.merge(jmae.init(3), axis=1), ValueError, r"axis has the number 1,.*\(3,\)"),
])  # fmt: skip
def test_invalid_call_error_names_the_fix(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()


@pytest.mark.parametrize(("size", "num_groups"), [(4, 2), (2**15, 2), (2**15, 100)])
@pytest.mark.parametrize(
    ("argument", "invalid_value"), [("groups", 100), ("groups", -2), ("weights", -2e-6)]
)
def test_invalid_ids_and_weights_affect_only_included_elements(
    size, num_groups, argument, invalid_value
):
    ones, mask = np.ones(size, np.float32), np.arange(size) > 0
    options = {"groups": np.zeros(size, np.int32), "weights": ones.copy()}
    options[argument][0] = invalid_value

    def update_state(target=0 * ones, transfer=lambda x: x, **extra_options):
        return jmae.update(
            jmae.init(num_groups=num_groups), ones, target, **transfer(options), **extra_options
        )

    for state in (update_state(transfer=jax.device_put), update_state(mask=jnp.ones(size, bool))):
        assert np.isnan(jmae.compute(state)[0])
        assert np.isnan(jmae.compute(jmae.merge(state, axis=0)))
        assert "negative" in repr(state)
    for transfer in (jax.device_put, lambda x: x):
        target_with_nan = np.where(mask, 0, np.nan)
        assert_close(jmae.compute(update_state(transfer=transfer, mask=mask))[0], 1)
        assert_close(jmae.compute(update_state(target_with_nan, transfer, skip_missing=True))[0], 1)


@pytest.mark.parametrize("dtype", ["int8", "int32"])
@pytest.mark.parametrize("invalid_id", ["min", -2, 3, "max"])
def test_invalid_id_in_large_batch_with_few_groups_gives_nan(dtype, invalid_id):
    ones = jnp.ones(2**15)
    ids = (jnp.arange(2**15) % 4 - 1).astype(dtype)
    assert_close(mae(ones, 0 * ones, num_groups=3, groups=ids), [1, 1, 1])
    ids = ids.at[5].set(
        getattr(np.iinfo(dtype), invalid_id) if isinstance(invalid_id, str) else invalid_id
    )
    assert np.isnan(mae(ones, 0 * ones, num_groups=3, groups=ids)).all()


@pytest.mark.parametrize("row_count", [3, 2**14], ids=["small", "large"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("weights", [None, np.uint8([[1, 3]])], ids=["unweighted", "weighted"])
def test_float_mask_equals_boolean_mask_and_rejects_other_values(row_count, dtype, weights):
    boolean_mask = np.arange(row_count) > 0
    errors = np.where(boolean_mask[:, None], np.float32([1, 5]), np.nan)

    def update_with_mask(mask):
        return jmae.update(jmae.init(), errors, np.zeros_like(errors), mask=mask, weights=weights)

    mask = boolean_mask.astype(jnp.dtype(dtype))
    for update in (update_with_mask, jax.jit(update_with_mask)):
        np.testing.assert_array_equal(
            update(mask).totals(), update_with_mask(boolean_mask).totals()
        )
    for invalid_value in (0.5, 2, -1, np.nan):
        mask[1] = invalid_value
        assert np.isnan(jmae.compute(jax.jit(update_with_mask)(mask)))
        assert "float mask" in repr(jax.jit(update_with_mask)(mask))
        with pytest.raises(ValueError, match="only 0 and 1"):
            update_with_mask(mask)


MODELS = pd.DataFrame({"ets": [1, 2], "naive": [3, 4]})


def make_ref_state():
    return jax.tree.map(jax.new_ref, jmae.init(2))


@pytest.mark.parametrize(("call", "message"), [
    (lambda: jmae.score(MODELS, MODELS.ets), r"several models.*dict\(frame\)"),
    (lambda: jmae.table({"naive": jmae.init()}, baseline="naive"), r"states\['naive'\]"),
    (lambda: jmae.select(jmae.Metric({"h": 9}).init(), {"h": slice(1, 6)}), "List the labels"),
    (lambda: jmae.bootstrap.init(9, statistic=("mae", "rmse")), "^statistic must.*in a dict"),
    (lambda: jmae.mean_absolute_error([[1, 2]], [[0, 0]], 1, output_axes=0), r"=\(1,\)"),
    (lambda: jmae.update(jmae.init(), make_ref_state().sum, jnp.ones(2)), r"preds.*ref\[\.\.\.\]"),
    (lambda: jax.jit(jmae.mean_absolute_error)(jnp.ones(2), make_ref_state().sum),
     r"target.*ref\["),
    (lambda: jmae.score([1, 2], [0, 0], by={"key": make_ref_state().sum}), r"ref\[\.\.\.\]"),
    (lambda: jmae.update(make_ref_state(), jnp.ones(2), jnp.ones(2)), r"jax.Ref.*ref\[\.\.\.\]"),
    (lambda: jmae.update(make_ref_state(), [1, 2], [0, 0]), "jax.Ref"),
    (lambda: jmae.compute(make_ref_state()), "jax.Ref"),
    (lambda: make_ref_state() + jmae.init(2), "jax.Ref"),
    (lambda: jmae.table(make_ref_state()), "jax.Ref"),
    (lambda: jmae.select(make_ref_state(), {0: 0}), "jax.Ref"),
])  # fmt: skip
def test_common_usage_error_names_the_fix(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_suggested_dict_call_scores_a_frame_of_models():
    assert jmae.compute(jmae.score(dict(MODELS), MODELS.ets)) == {"ets": 0, "naive": 2}
