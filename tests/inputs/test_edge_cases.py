"""Edge cases that other implementations compute incorrectly, through every entry point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

import jmae

nan = np.nan


def make_error_batch(values, dtype=np.float32, **options):
    preds = np.array(values, dtype)
    return {"preds": preds, "target": np.zeros_like(preds), **options}


def make_batch(preds, target, **options):
    return {"preds": np.atleast_1d(preds), "target": np.atleast_1d(target), **options}


# case_name: (num_outputs, batches, expected MAE)
CASES = {
    "one row of outputs": (3, [make_error_batch([1, 2, 3])], [1, 2, 3]),
    "outputs at rank 3": (3, [make_error_batch(np.tile([1, 2, 3], (5, 2, 1)))], [1, 2, 3]),
    "uneven batches": (1, [make_error_batch([1, 1]), make_error_batch([4])], 2),
    "empty batch": (1, [make_error_batch([]), make_error_batch([2])], 2),
    "never updated": (1, [], nan),
    "all masked": (1, [make_error_batch([1, 2], mask=np.zeros(2, bool))], nan),
    "uint8": (1, [make_batch(np.uint8(3), np.uint8(5))], 2),
    "int8": (1, [make_batch(np.int8(127), np.int8(-128))], 255),
    "int32": (1, [make_batch(np.int32(2**24 + 1), np.int32(2**24))], 1),
    "int against float": (1, [make_batch(np.int32(1), np.float32(1.5))], 0.5),
    "float16": (1, [make_error_batch([40000, 40000], np.float16)], 40000),
    "bfloat16": (1, [make_error_batch(np.ones(100_000), jnp.bfloat16)], 1),
    "transposed": (
        1,
        [make_batch(np.arange(6, dtype="f").reshape(2, 3).T, np.ones((3, 2), "f"))],
        11 / 6,
    ),
    "broadcast mask": (1, [make_error_batch([[1, 2], [3, 6]], mask=np.array([[1], [0]]))], 1.5),
    "sample weights": (1, [make_error_batch([[1, 2], [3, 6]], weights=np.array([1, 3]))], 3.75),
    "NaN of weight 0": (1, [make_error_batch([1, nan, 3], weights=np.array([1, 0, 1]))], 2),
    "missing target": (
        1,
        [make_batch([1.0, 0, 3], [0, nan, 0], weights=np.array([1, 5, 3]), skip_missing=True)],
        2.5,
    ),
    "NaN prediction": (1, [make_error_batch([1, nan], skip_missing=True)], nan),
}


def call_in_mode(mode, function, *args, skip_missing=False, **arrays):
    def call_with_arrays(arrays):
        return function(*args, skip_missing=skip_missing, **arrays)

    if mode == "host":
        return call_with_arrays(arrays)
    return (jax.jit(call_with_arrays) if mode == "jit" else call_with_arrays)(
        jax.device_put(arrays)
    )


@pytest.mark.parametrize("mode", ["host", "device", "jit"])
@pytest.mark.parametrize("case_name", CASES)
def test_edge_case_gives_the_expected_result(case_name, mode):
    num_outputs, batches, expected = CASES[case_name]
    updated = forwarded = jmae.init(num_outputs)
    for batch in batches:
        updated = call_in_mode(mode, jmae.update, updated, **batch)
        forwarded, value = call_in_mode(mode, jmae.forward, forwarded, **batch)
        single_call_value = call_in_mode(
            mode, lambda **x: jmae.mean_absolute_error(**x, num_outputs=num_outputs), **batch
        )
        assert_close(single_call_value, value)
    assert_close(jmae.compute(updated), expected)
    assert_close(jmae.compute(forwarded), expected)


@pytest.mark.parametrize("mode", ["host", "device", "jit"])
def test_broadcastable_shapes_raise(mode):
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        call_in_mode(mode, jmae.update, jmae.init(), **make_batch([[1], [2], [3]], [1, 2, 3]))
    with pytest.raises(ValueError, match=r"\(3,\).*\(5, 1\)"):
        call_in_mode(mode, jmae.update, jmae.init(3), **make_error_batch(np.ones((5, 1))))
