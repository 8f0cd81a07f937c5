"""Tests jmae under JAX's strict promotion rules, transfer guard and NaN checks."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, compute_reference, make_batch_with_all_options

import jmae
from jmae import mean_absolute_error as mae

parametrize_sizes = pytest.mark.parametrize("row_count", [100, 2051], ids=["small", "large"])


@contextlib.contextmanager
def enable_strict_modes():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
        jax.debug_nans(jax.default_backend() == "cpu"),  # Its checks transfer on other backends.
    ):
        yield


@parametrize_sizes
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "complex64"])
@pytest.mark.parametrize("omitted_arguments", [(), ("weights",), ("groups", "weights")])
@pytest.mark.slow
def test_update_and_forward_in_strict_modes(row_count, dtype, omitted_arguments, x64):
    init_kwargs, arrays, static_options = make_batch_with_all_options(row_count)
    arrays = {key: x for key, x in arrays.items() if key not in omitted_arguments}
    arrays["preds"] = (arrays["preds"] * 9).astype(jnp.dtype(dtype))
    init_kwargs["num_groups"] = 3 if "groups" in arrays else None
    device_arrays = jax.device_put(arrays)
    with enable_strict_modes():
        state = jmae.update(jmae.init(**init_kwargs), **arrays, **static_options)
        state, value = jmae.forward(jmae.reset(state), **device_arrays, **static_options)
        values = [
            value,
            jmae.compute(state + state),
            mae(**arrays, **init_kwargs, **static_options),
        ]
    for value in values:
        assert_close(value, compute_reference(**arrays, **init_kwargs, **static_options))


@pytest.mark.slow
def test_gradients_merges_padding_and_bootstrap_in_strict_modes(x64):
    init_kwargs, arrays, static_options = make_batch_with_all_options(64)
    device_arrays, key = jax.device_put(arrays), jax.random.key(0)

    def compute_loss(preds, arrays):
        state = jmae.update(jmae.init(**init_kwargs), **arrays | {"preds": preds}, **static_options)
        merged = jax.vmap(lambda s: jmae.merge(s, axis_name="d"), axis_name="d")(state)
        return jmae.compute(jmae.merge(merged, axis=(0, 1)))

    with enable_strict_modes():
        gradient = jax.jit(jax.grad(compute_loss))(device_arrays["preds"], device_arrays)
        infinite_state = jmae.update(jmae.init(), [np.inf], [0])
        assert repr(infinite_state + infinite_state).startswith(
            "State(mae=inf, count=2)  # inf because"
        )
        padded, _ = jmae.pad_batch(device_arrays["preds"], 65)
        state = jmae.bootstrap.update(
            jmae.bootstrap.init(9, **init_kwargs), key, **arrays, **static_options
        )
        low, high = jmae.bootstrap.interval(state, baseline=state)
    with jax.debug_nans():
        assert_close(jax.grad(compute_loss)(device_arrays["preds"], device_arrays), gradient)
    assert np.isfinite(gradient).all()
    assert len(padded) == 65
    assert not np.any([low, high])
