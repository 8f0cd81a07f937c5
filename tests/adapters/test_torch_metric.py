"""Tests `MeanAbsoluteError` and `mean_absolute_error` of `jmae.torch` against torchmetrics."""

import functools
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_close, compute_reference, make_normal_array, mark_slow, run_workers
from torch_cases import (
    BATCHES,
    NUMERIC_DTYPES,
    STORAGE_DTYPES,
    convert_to_tensors,
    make_sample,
    parametrize_devices,
)

import jmae

torch = pytest.importorskip("torch")
torchmetrics = pytest.importorskip("torchmetrics")


LARGE_ROW_COUNT = 2**21 + 1001  # A batch of this size is summed in slices.
parametrize_sizes = pytest.mark.parametrize(
    "row_count", [7, LARGE_ROW_COUNT], ids=["small", "large"]
)


@functools.cache
def make_batches(size):
    """Returns `BATCHES`, with the first and last enlarged to at least `size` elements."""
    first, last = (
        (make_normal_array(size // 3 + 3, 3, seed=x), make_normal_array(size // 3 + 3, 3))
        for x in (1, 2)
    )
    return [first, *BATCHES[1:3], last]


@parametrize_devices
@parametrize_sizes
@pytest.mark.parametrize("num_outputs", [1, 3])
def test_metric_agrees_with_torchmetrics(num_outputs, row_count, device):
    jmae_metric = jmae.torch.MeanAbsoluteError(num_outputs).to(device)
    torchmetrics_metric = torchmetrics.MeanAbsoluteError(num_outputs).to(device)
    for _ in range(2):
        for batch in make_batches(row_count):
            batch = [tensor.to(device) for tensor in convert_to_tensors(batch)]
            torch.testing.assert_close(
                jmae_metric(*batch), torchmetrics_metric(*batch), equal_nan=True
            )
        copies = jmae_metric.clone(), pickle.loads(pickle.dumps(jmae_metric))
        jmae_metric.reset()
        for copy in copies:
            torch.testing.assert_close(copy.compute(), torchmetrics_metric.compute())
        torchmetrics_metric.reset()


@parametrize_sizes
def test_metric_in_a_collection_with_standard_keywords(row_count):
    jmae_metric = jmae.torch.MeanAbsoluteError(compute_with_cache=False, sync_on_compute=False)
    torchmetrics_metric, mse = torchmetrics.MeanAbsoluteError(), torchmetrics.MeanSquaredError()
    collection = torchmetrics.MetricCollection(
        {"a": jmae_metric, "b": torchmetrics_metric, "c": jmae_metric.clone(), "d": mse}
    )
    for batch in make_batches(row_count):
        collection.update(*convert_to_tensors(batch))
    values = collection.compute()
    for key in "abc":
        assert_close(
            values[key],
            compute_reference(*map(np.concatenate, zip(*make_batches(row_count), strict=True))),
        )
    _, ax = jmae_metric.plot()
    assert_close(ax.lines[0].get_ydata()[0], values["a"].item())


@parametrize_sizes
def test_metric_syncs_saves_and_sets_its_dtype(row_count):
    metric = jmae.torch.MeanAbsoluteError(
        dist_sync_fn=lambda x, group: [x, torch.ones_like(x)], distributed_available_fn=lambda: True
    )
    metric.update(torch.tensor([4.0]), torch.zeros(1))
    assert metric.compute() == 2.5
    metric.persistent(True)
    restored = jmae.torch.MeanAbsoluteError().set_dtype(torch.half)
    restored.persistent(True)
    restored.load_state_dict(metric.state_dict())
    restored.update(torch.full((row_count,), 4.0), torch.zeros(row_count))
    assert (restored.compute().dtype, restored.compute(), restored.total) == (
        torch.half,
        4,
        row_count + 1,
    )


def test_failed_call_leaves_the_metric_unchanged():
    class FailingMetric(jmae.torch.MeanAbsoluteError):
        def update(self, preds, target, should_fail=False):
            assert not should_fail
            super().update(preds, target)

    metric, x = FailingMetric(), torch.ones(2)
    metric.update(x, 0 * x)
    for call in (metric.update, metric):
        for error_type in (ValueError, RuntimeError):
            with pytest.raises(error_type, match=r"\(2, 1\).*\(2,\)"):
                call(x[:, None], x)
        with pytest.raises(TypeError, match="dense"):
            call(x.to_sparse(), x)
        with pytest.raises(AssertionError):
            call(x, x, should_fail=True)
    assert metric(4 * x, x) == 3
    assert (metric.compute(), metric.total) == (2, 4)
    with pytest.raises(TypeError, match="mean_absolute_error"):
        jmae.torch.MeanAbsoluteError(x, x)


@parametrize_devices
@parametrize_sizes
@pytest.mark.parametrize("num_outputs", [1, 2])
def test_values_and_gradients_agree_with_torchmetrics(row_count, num_outputs, device):
    operands = [
        torch.tensor(make_normal_array(row_count + 1, 2, seed=x), device=device) for x in (0, 1)
    ]
    operands[1][1] = operands[0][1]
    operands = [x[1:].requires_grad_() for x in operands]  # The views are not aligned in memory.

    def compute_value_and_gradients(function):
        value = function(*operands)
        loss = (value * torch.arange(1, num_outputs + 1, device=device)).sum() * row_count
        return value, torch.autograd.grad(loss + operands[0].square().mean(), operands)

    for library, functional_module in [
        (jmae.torch, jmae.torch),
        (torchmetrics, torchmetrics.functional),
    ]:
        metric = library.MeanAbsoluteError(num_outputs).to(device)
        results = (
            compute_value_and_gradients(metric),
            compute_value_and_gradients(
                lambda *x, f=functional_module: f.mean_absolute_error(*x, num_outputs)
            ),
        )
        assert not metric.compute().requires_grad
        if library is jmae.torch:
            jmae_results = results
    torch.testing.assert_close(jmae_results, results)


@parametrize_sizes
@pytest.mark.parametrize(("preds", "target", "expected"), [
    ((3, "uint8"), (5, "uint8"), 2),
    ((True, "bool"), (False, "bool"), 1),
    ((2**24 + 1, "int32"), (2**24, "float32"), 1),
    ((-(2**63), "int64"), (2**63 - 1, "int64"), 2.0**64),
    ((2**60 + 1, "int64"), (2**60, "float64"), 1),
    ((40000, "float16"), (-40000, "float16"), 80000),
    ((1, "bfloat16"), (0.1, "float32"), 0.9),
    ((1e8 + 1, "float64"), (1e8, "float64"), 1),
    ((3 + 4j, "complex64"), (0, "float32"), 5),
])  # fmt: skip
def test_metric_accepts_mixed_dtypes(row_count, preds, target, expected):
    operands = (
        torch.full((row_count,), x, dtype=getattr(torch, dtype)) for x, dtype in (preds, target)
    )
    assert_close(jmae.torch.MeanAbsoluteError()(*operands), expected)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("dtype", NUMERIC_DTYPES, ids=str)
def test_every_pair_of_numeric_dtypes(dtype):
    preds, preds_value = make_sample(dtype)
    for target, target_value in map(make_sample, NUMERIC_DTYPES):
        expected = abs(preds_value - target_value)
        assert_close(jmae.torch.MeanAbsoluteError()(preds, target), expected)
        result = jmae.torch.mean_absolute_error(preds, target)
        assert result.itemsize > 1
        assert_close(result.item(), expected, rtol=max(torch.finfo(result.dtype).eps, 1e-6))


@pytest.mark.parametrize("dtype", STORAGE_DTYPES, ids=str)
def test_storage_dtype_raises_and_is_named(dtype):
    tensor = torch.zeros(dtype.itemsize, dtype=torch.uint8).view(dtype)
    for compute_mae in (jmae.torch.mean_absolute_error, jmae.torch.MeanAbsoluteError()):
        with pytest.raises(RuntimeError, match=f"(?i){str(dtype).removeprefix('torch.')}"):
            compute_mae(tensor, torch.zeros(1))


@pytest.mark.parametrize(("preds_dtype", "target_dtype", "expected_dtype"), [
    ("float16", "float16", "float16"),
    ("float16", "bfloat16", "float32"),
    ("int64", "bfloat16", "bfloat16"),
    ("complex64", "float64", "float64"),
    ("uint16", "int32", "float32"),
    ("float8_e5m2", "float16", "float16"),
    ("float8_e5m2", "float8_e5m2", "float32"),
])  # fmt: skip
def test_result_dtype_of_the_function(preds_dtype, target_dtype, expected_dtype):
    operands = (torch.ones(1).to(getattr(torch, name)) for name in (preds_dtype, target_dtype))
    assert jmae.torch.mean_absolute_error(*operands).dtype == getattr(torch, expected_dtype)


@pytest.mark.parametrize("shape", [(2**21 - 1, 1), (699_000, 3), (8, 24, 20)])
def test_equal_values_do_not_drift(shape):
    tenths = torch.full(shape, 0.1)
    value = jmae.torch.mean_absolute_error(tenths, 0 * tenths, shape[-1])
    assert_close(value.reshape(-1), [0.1] * shape[-1])


@pytest.mark.parametrize(("row_count", "column_count", "preds_start", "target_start"), [
    (2**21, 1, 0, 0),
    (2**21 + 2**15, 1, 0, 0),
    (3_000_001, 1, 0, 0),
    (3_300_001, 1, 3, 3),
    mark_slow(2**22 + 2**21 + 70, 1, 0, 0),
    (2**21 + 5, 1, 1, 0),
    (1_000_003, 3, 1, 1),
    mark_slow(70_001, 32, 4, 4),
    mark_slow(331, 9_001, 0, 0),
    (3, 700_001, 0, 0),
])  # fmt: skip
def test_large_batch_counts_each_row_once(row_count, column_count, preds_start, target_start):
    size = row_count * column_count
    preds = torch.tensor(make_normal_array(size + 4, seed=1))[preds_start:][:size].view(
        row_count, column_count
    )
    target = torch.tensor(make_normal_array(size + 4, seed=2))[target_start:][:size].view(
        row_count, column_count
    )
    # Scale the rows, so that summing a wrong slice changes the result.
    preds *= torch.linspace(1, 100, row_count)[:, None]
    expected = (preds.double() - target.double()).abs().mean(0).squeeze()
    assert_close(jmae.torch.mean_absolute_error(preds, target, column_count), expected)
    for row in np.linspace(0, row_count - 1, 7).astype(int):
        original_value = preds[row, 0].item()
        preds[row, 0] = np.inf
        assert jmae.torch.mean_absolute_error(preds, target, column_count).flatten()[0] == np.inf
        preds[row, 0] = original_value


FORK_SCRIPT = """
import os, signal, jax, torch, jmae
torch.set_num_threads(1)  # torch's thread pool is not fork-safe either.
ones = torch.ones(2**22)
assert jmae.torch.MeanAbsoluteError()(ones, -ones) == 2
if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(int(jmae.torch.MeanAbsoluteError()(ones, -2 * ones)))
jax.config.update("jax_num_cpu_devices", 3)  # Raises if a JAX backend is initialized.
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_metric_never_initializes_jax_and_works_in_a_forked_child():
    assert subprocess.check_output([sys.executable, "-c", FORK_SCRIPT]) == b"3\n"


@parametrize_sizes
def test_forward_mode_reverse_mode_and_vmap(row_count):
    ones, zeros = torch.ones(row_count), torch.zeros(row_count)

    def compute_mae(preds):
        return jmae.torch.mean_absolute_error(preds, zeros)

    assert torch.func.jvp(compute_mae, (ones,), (ones,))[1] == 1
    with torch.autograd.forward_ad.dual_level():
        dual = compute_mae(torch.autograd.forward_ad.make_dual(ones, ones))
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent == 1
    expected = torch.func.grad(torchmetrics.functional.mean_absolute_error)(ones, zeros)
    torch.testing.assert_close(torch.func.grad(compute_mae)(ones) * row_count, expected * row_count)
    assert torch.func.vmap(compute_mae)(torch.stack([ones, 3 * ones])).tolist() == [1, 3]


@parametrize_sizes
def test_make_fx_graph_depends_on_its_inputs(row_count):
    from torch.fx.experimental.proxy_tensor import make_fx

    def compute_mae(preds, target):
        return jmae.torch.mean_absolute_error(preds, target)

    example_inputs = torch.ones(row_count), torch.zeros(row_count)
    assert make_fx(compute_mae)(*example_inputs)(3 * example_inputs[0], example_inputs[1]) == 3


@parametrize_sizes
def test_strided_conjugate_meta_and_parameter_tensors(row_count):
    compute_mae, values = jmae.torch.mean_absolute_error, torch.full((row_count, 2), 3.0)
    assert compute_mae(values.T, torch.ones(1, 1).expand(2, row_count)) == 2
    assert compute_mae(values.view(-1)[1:], torch.ones(2 * row_count - 1)) == 2
    assert compute_mae(torch.full((row_count,), 3j).conj(), torch.full((row_count,), 1j)) == 4
    assert compute_mae(values.to("meta"), values.to("meta")).is_meta
    with torch.inference_mode():
        assert compute_mae(torch.nn.Parameter(values), torch.ones(row_count, 2)) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("precision", "expected"), [("32-true", 2), ("bf16-mixed", 2), ("bf16-true", 1)]
)
def test_lightning_logs_the_metric(precision, expected):
    lightning = pytest.importorskip("pytorch_lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.mae = jmae.torch.MeanAbsoluteError()

        def validation_step(self, batch):
            self.mae(*batch)
            self.log("mae", self.mae)

    # bfloat16 rounds the target 1027 to 1024.
    dataset = torch.utils.data.TensorDataset(
        torch.tensor([0.0, 0, 1024]), torch.tensor([1.0, 2, 1027])
    )
    trainer = lightning.Trainer(
        accelerator="cpu", precision=precision, logger=False, enable_progress_bar=False
    )
    (logs,) = trainer.validate(Model(), torch.utils.data.DataLoader(dataset, 2))
    assert_close(logs["mae"], expected)


@pytest.mark.parametrize(
    "cast_module",
    [lambda m: m.to(torch.bfloat16), torch.nn.Module.half, lambda m: m[0].set_dtype(torch.half)],
)
def test_totals_are_not_narrowed_by_a_module_cast(cast_module):
    metric = jmae.torch.MeanAbsoluteError()
    metric(torch.full((70_001,), 1.0), torch.zeros(70_001))
    cast_module(torch.nn.ModuleList([metric]))
    for _ in range(600):
        metric.update(torch.ones(1), torch.zeros(1))
    assert (metric.sum_abs_error, metric.total, metric.compute()) == (70_601, 70_601, 1)
    metric.reset()
    assert metric(torch.ones(70_000), torch.zeros(70_000)) == 1 == metric.compute()


def test_function_passes_gradcheck():
    operands = [x.double().requires_grad_() for x in convert_to_tensors(BATCHES[0])]
    assert torch.autograd.gradcheck(jmae.torch.mean_absolute_error, (*operands, 3))
    assert jmae.torch.MeanAbsoluteError().is_differentiable


def test_device_transfer_keeps_the_result_dtype():
    metric = jmae.torch.MeanAbsoluteError().set_dtype(torch.float64).to("cpu")
    assert metric(torch.ones(1), torch.zeros(1)).dtype == torch.float64


def test_torchmetrics_state_dict_loads_and_accumulates():
    state_dict = {"sum_abs_error": torch.tensor([2.0**24]), "total": torch.tensor(2**24)}
    metric = jmae.torch.MeanAbsoluteError()
    metric.load_state_dict(state_dict)
    for _ in range(100):
        metric.update(torch.ones(1), torch.zeros(1))
    assert (metric.sum_abs_error.item(), metric.total, state_dict["total"]) == (
        2**24 + 100,
    ) * 2 + (2**24,)


@parametrize_sizes
def test_torch_compile(row_count):
    torch.compiler.reset()
    metric = jmae.torch.MeanAbsoluteError()
    preds = torch.full((row_count,), 3.0, requires_grad=True)
    run_step = torch.compile(lambda p, t: metric(p, t), backend="aot_eager", fullgraph=True)
    run_step(preds, torch.zeros(row_count)).backward()
    assert run_step(preds, torch.full((row_count,), 2.0)) == 1
    assert (metric.compute(), metric.total) == (2, 2 * row_count)
    assert_close(preds.grad[0], 1 / row_count)
    compiled_function = torch.compile(
        jmae.torch.mean_absolute_error, backend="aot_eager", fullgraph=True
    )
    assert compiled_function(preds, torch.zeros(row_count)) == 3


@pytest.mark.parametrize("make_wrapper", [
    lambda metric_class: torchmetrics.wrappers.MinMaxMetric(metric_class()),
    lambda metric_class: torchmetrics.wrappers.MultioutputWrapper(metric_class(), 3),
    lambda metric_class: torchmetrics.wrappers.ClasswiseWrapper(metric_class(3)),
    lambda metric_class: torchmetrics.wrappers.Running(metric_class(), window=2),
    lambda metric_class: torchmetrics.wrappers.BootStrapper(metric_class(), 5),
    lambda metric_class: 2 * metric_class() + metric_class(),
    lambda metric_class: torchmetrics.MetricCollection(
        {"a": metric_class(), "b": metric_class(), "c": metric_class(3)}
    ),
])  # fmt: skip
@pytest.mark.parametrize("row_count", [7, mark_slow(LARGE_ROW_COUNT)], ids=["small", "large"])
def test_wrappers_agree_with_torchmetrics(make_wrapper, row_count):
    first, *_, last = make_batches(row_count)

    def evaluate_wrapper(library):
        torch.manual_seed(0)
        metric = make_wrapper(library.MeanAbsoluteError)
        metric.update(*convert_to_tensors(first))
        return (
            metric(*convert_to_tensors(last)),
            metric.update(*convert_to_tensors(first)),
            metric.compute(),
        )

    torch.testing.assert_close(evaluate_wrapper(jmae.torch), evaluate_wrapper(torchmetrics))


@pytest.mark.slow
def test_two_ranks_one_of_which_has_no_data(tmp_path):
    run_workers(
        __file__, tmp_path / "store", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
    )


def run_worker(store_path, rank):
    torch.distributed.init_process_group("gloo", f"file://{store_path}", world_size=2, rank=rank)
    for library in (jmae.torch, torchmetrics):
        metric = library.MeanAbsoluteError(dist_sync_on_step=True)
        assert metric(torch.full((1 + rank,), 1.0 + 3 * rank), torch.zeros(1 + rank)) == 3
        assert metric.compute() == 3
    metric = jmae.torch.MeanAbsoluteError().set_dtype(torch.float32)
    if rank:
        metric.update(torch.tensor([1.0, 3.0]), torch.zeros(2))
    assert metric.compute() == 2
    torch.distributed.destroy_process_group()
    print("all checks passed")


if __name__ == "__main__":
    run_worker(sys.argv[1], int(sys.argv[2]))
