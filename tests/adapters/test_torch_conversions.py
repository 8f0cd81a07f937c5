"""Tests the conversions of tensors and of torchmetrics states, and `assert_matches`."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, assert_totals, compute_reference_totals
from torch_cases import (
    BATCHES,
    NUMERIC_DTYPES,
    convert_to_tensors,
    make_sample,
    parametrize_devices,
)

import jmae

torch = pytest.importorskip("torch")
torchmetrics = pytest.importorskip("torchmetrics")


def accumulate_batches(num_outputs, batches=BATCHES):
    state = jmae.init(num_outputs)
    for preds, target, *mask in batches:
        state = jmae.update(state, preds, target, mask=mask[0] if mask else None)
    return state


@parametrize_devices
@pytest.mark.parametrize(
    "dtype_name", ["bool", "uint8", "int32", "float8_e5m2", "bfloat16", "float32", "complex64"]
)
def test_conversions_keep_values_and_share_no_memory(dtype_name, device):
    base_tensor = (
        torch.arange(256, device=device).remainder(5).reshape(16, 16).to(getattr(torch, dtype_name))
    )
    for tensor in (
        base_tensor.clone(),
        base_tensor.clone().T,
        base_tensor.clone()[1:, ::2],
        base_tensor.clone()[0, 1],
        base_tensor[:0],
    ):
        original = tensor.clone()
        array = jmae.torch.from_torch(tensor)
        tensor.copy_(torch.zeros_like(tensor))
        assert array.dtype == jnp.dtype(dtype_name)
        jmae.torch.to_torch(array).zero_()
        round_tripped = jmae.torch.to_torch(array).to(device)
        assert (round_tripped.dtype, round_tripped.shape, round_tripped.tolist()) == (
            base_tensor.dtype,
            tensor.shape,
            original.tolist(),
        )


def test_from_torch_with_gradients_lazy_views_and_64_bit_data():
    assert_close(jmae.torch.from_torch(torch.ones(2, requires_grad=True) * 2), [2, 2])
    assert jmae.torch.from_torch(torch.tensor([1j]).conj())[0] == -1j
    assert jmae.torch.from_torch(torch.tensor([7])[:, None].expand(1, 2)).tolist() == [[7, 7]]
    assert jmae.torch.from_torch(torch.arange(6.0).reshape(2, 3)[:1, 1]).tolist() == [1]
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jmae.torch.from_torch(torch.tensor([2**40]))
    with pytest.raises(TypeError, match=r"torch\.Tensor"):
        jmae.torch.from_torch(np.ones(2))


@pytest.mark.parametrize("num_outputs", [1, 3])
def test_state_round_trips_through_torchmetrics(num_outputs):
    metric = jmae.torch.to_torchmetrics(accumulate_batches(num_outputs, BATCHES[:1]))
    metric.update(*convert_to_tensors(BATCHES[1]))
    state = jmae.update(jmae.torch.from_torchmetrics(metric), *BATCHES[3])
    assert_totals(
        state,
        compute_reference_totals(*map(np.concatenate, zip(*BATCHES, strict=True)), num_outputs),
    )


def test_large_count_is_converted_exactly():
    metric = jmae.torch.to_torchmetrics(jmae.State.from_totals(2**39 + 0.5, 2**40 + 1))
    assert metric.total.item() == 2**40 + 1
    assert_close(metric.compute(), 0.5)
    assert_totals(jmae.torch.from_torchmetrics(metric), (2**39 + 0.5, 2**40 + 1), rtol=0)


@pytest.mark.parametrize("totals", [(1, 2.5), ([1, 1], [2, 3]), (np.ones((2, 2)), 1), (1, np.nan)])
def test_state_that_torchmetrics_cannot_represent_raises(totals):
    with pytest.raises(ValueError, match="torchmetrics"):
        jmae.torch.to_torchmetrics(jmae.State.from_totals(*totals))


def test_from_torchmetrics_rejects_another_metric_class():
    with pytest.raises(TypeError, match="MeanAbsoluteError"):
        jmae.torch.from_torchmetrics(torchmetrics.MeanSquaredError())


@pytest.mark.parametrize("num_outputs", [1, 3])
@pytest.mark.parametrize(
    "make_mask", [None, lambda p: p[:, 0] > 0, lambda p: p > 0], ids=["none", "rows", "full"]
)
def test_assert_matches(num_outputs, make_mask):
    batches = [(p, t, make_mask(p)) if make_mask else (p, t) for p, t in BATCHES]
    state = accumulate_batches(num_outputs, batches)
    jmae.torch.assert_matches(state, batches)
    jmae.torch.assert_matches(state, (tuple(convert_to_tensors(batch)) for batch in batches))
    with pytest.raises(AssertionError, match=r"jmae: +MAE.*\ntorchmetrics: MAE"):
        jmae.torch.assert_matches(state._replace(sum=state.sum * 1.0001), batches)
    with pytest.raises(AssertionError, match="count"):
        jmae.torch.assert_matches(state + state, batches)
    with pytest.raises(AssertionError, match="count"):
        jmae.torch.assert_matches(state, [])


def test_assert_matches_with_dtypes_that_torchmetrics_mishandles():
    batch = jnp.array([[3, 9], [1, 2]], jnp.uint8).T, jnp.full((2, 2), 5, jnp.bfloat16)
    jmae.torch.assert_matches(jmae.update(jmae.init(), *batch), [batch])
    with pytest.raises(ValueError, match=r"\[\(preds, target\)\]"):
        jmae.torch.assert_matches(jmae.init(), batch)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("dtype", NUMERIC_DTYPES, ids=str)
def test_every_numeric_dtype_is_converted_and_checked(dtype):
    tensor, value = make_sample(dtype)
    assert jmae.torch.to_torch(jmae.torch.from_torch(tensor)).tolist() == [value]
    jmae.torch.assert_matches(jmae.State.from_totals(abs(value), 1), [(tensor, torch.zeros(1))])


def test_dtype_that_torch_lacks_raises_and_is_named():
    with pytest.raises(TypeError, match=r"float8_e3m4.*astype"):
        jmae.torch.to_torch(np.ones(2, jnp.float8_e3m4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.float64, torch.int64])
def test_jmae_update_accepts_tensors(dtype):
    preds = torch.tensor([2**40 + 1 if dtype.itemsize == 8 else 1], dtype=torch.double).to(dtype)
    target = torch.tensor([2.0**40 if dtype.itemsize == 8 else 0.0], requires_grad=True)
    assert_totals(jmae.update(jmae.init(), preds, target, mask=torch.tensor([True])), (1, 1))
    assert_close(jmae.mean_absolute_error([preds, preds], [target, target]), 1)
    with pytest.raises(TypeError, match="to_dense"):
        jmae.mean_absolute_error(target.to_sparse(), target)


def test_assert_matches_reads_masked_arrays():
    batch = np.zeros(4), np.ma.masked_equal([1, 1, -999, 1], -999)
    jmae.torch.assert_matches(jmae.State.from_totals(3, 3), [batch])


def test_assert_matches_reads_labels():
    frame = pd.DataFrame({"rain": [1, 2], "temp": [21, 22]})
    batch = frame, frame[["temp", "rain"]]
    jmae.torch.assert_matches(jmae.State.from_totals([0, 0], 2), [batch])


@pytest.mark.parametrize("num_outputs", [1, 3])
def test_rmse_agrees_with_torchmetrics_and_cannot_be_converted(num_outputs):
    torchmetrics_metric = torchmetrics.MeanSquaredError(squared=False, num_outputs=num_outputs)
    state = jmae.init(num_outputs, statistic="rmse")
    for batch in BATCHES:
        torchmetrics_metric.update(*convert_to_tensors(batch))
        state = jmae.update(state, *batch)
    assert_close(jmae.compute(state), torchmetrics_metric.compute())
    with pytest.raises(ValueError, match="must be an MAE"):
        jmae.torch.to_torchmetrics(state)
    with pytest.raises(ValueError, match="must be an MAE"):
        jmae.torch.assert_matches(state, BATCHES)
