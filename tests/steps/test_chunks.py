"""dask arrays are summed chunk by chunk."""

import threading
import tracemalloc
from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import (
    STATISTICS,
    assert_agrees,
    assert_close,
    assert_totals,
    compute_reference,
    make_batch_with_all_options,
    make_normal_array,
)

import jmae


@pytest.mark.parametrize("chunks", [
    [(6, -1, -1)] * 5,
    [(-1, 2, 2), (6, -1, 2), (6, 2), (12, 1, 2), (6,)],
    [None, (-1, 3, -1), None, None, (7,)],
], ids=["rows", "all differ", "mixed with NumPy"])  # fmt: skip
def test_every_option_works_with_any_chunking(chunks, x64):
    sizes, arrays, static_options = make_batch_with_all_options(12)
    dask_arrays = {
        name: x if chunk_shape is None else da.from_array(x, chunk_shape[: x.ndim])
        for (name, x), chunk_shape in zip(arrays.items(), chunks, strict=True)
    }
    empty_states = jmae.init(**sizes, statistic=STATISTICS, dtype="float32")
    states, values = jmae.forward(empty_states, **dask_arrays, **static_options)
    assert_agrees(states, **arrays, **sizes, **static_options)
    assert_close(
        values["rmse"], compute_reference(**arrays, **sizes, **static_options, statistic="rmse")
    )
    assert_close(jmae.mean_absolute_error(**dask_arrays, **sizes, **static_options), values["mae"])


def test_edge_cases_work_in_chunks():
    mae = jmae.mean_absolute_error
    assert mae(da.from_array(np.array([1e8 + 1, 359]), 1), [1e8, 0], period=360) == 1
    assert mae(da.ma.masked_equal(da.from_array(np.array([1, 99, 3]), 2), 99), np.zeros(3)) == 2
    assert mae(da.ones(()), 3) == 2
    assert np.isnan(mae(da.ones(0), []))
    ones = da.ones(4, chunks=2)
    assert mae(ones[ones > 0], np.zeros(4)) == 1
    assert jax.jit(lambda preds: mae(preds, ones))(np.zeros(4)) == 1
    with dask.config.set(scheduler="synchronous"):
        assert jax.jit(lambda: mae(ones, 0 * ones))() == 1


MASKED_ONES = np.ma.masked_equal([1, 1, -999, 1], -999)


@pytest.mark.parametrize("argument", ["target", "weights", "mask", "groups"])
def test_masked_array_combined_with_dask_arrays_keeps_its_mask(argument):
    batch = {"preds": da.zeros(4, chunks=2), "target": np.ones(4), "groups": np.ones(4, int)}
    state = jmae.update(jmae.init(num_groups=2), **batch | {argument: MASKED_ONES})
    assert_totals(state, ([0, 3], [0, 3]))


def test_mask_is_kept_for_a_sibling_state_and_for_fully_loaded_arrays():
    states = {"lazy": jmae.init(), "masked": jmae.init()}
    states = jmae.update(states, np.zeros(4), {"lazy": da.ones(4), "masked": MASKED_ONES})
    assert_totals(states["masked"], (3, 3))
    dask_target = da.from_array(MASKED_ONES, 2, asarray=False)
    assert jax.jit(lambda preds: jmae.mean_absolute_error(preds, dask_target))(np.zeros(4)) == 1
    resampled = jmae.bootstrap.update(
        jmae.bootstrap.init(2), jax.random.key(0), np.zeros(4), dask_target
    )
    assert_totals(resampled.estimate, (3, 3))


@pytest.mark.parametrize("chunks", [((2,), (3, 0)), ((0, 2, 0), (0, 1, 2))])
def test_empty_chunks_add_nothing(chunks):
    preds = da.from_array(np.arange(6).reshape(2, 3), chunks)
    assert_close(jmae.mean_absolute_error(preds, np.zeros((2, 3)), 3), [1.5, 2.5, 3.5])
    assert jmae.mean_absolute_error(da.ones(1, chunks=((0, 1, 0),)), [0]) == 1


def test_dask_frame_is_aligned_by_label():
    frame = pd.DataFrame({"rain": [1, 2], "temp": [21, 22]}, [5, 7])
    dask_frame, swapped = dd.from_pandas(frame, 2), frame[["temp", "rain"]]
    assert jmae.mean_absolute_error(dask_frame, swapped) == 0
    np.testing.assert_array_equal(*jmae.pad_batch([dask_frame, swapped], 2)[0])
    with pytest.raises(ValueError, match="row index"):
        jmae.mean_absolute_error(dask_frame.rain, frame.rain[::-1])
    metric = jmae.Metric(groups={"rain": [2, 1]})
    state = metric.update(metric.init(), dask_frame.temp, dask_frame.rain, groups=dask_frame)
    assert_totals(state, ([20, 20], [1, 1]))


@pytest.mark.parametrize(("arguments", "error_type", "message"), [
    ({"target": da.ones((4, 1))}, ValueError, "never broadcast"),
    ({"target": None}, TypeError, "target.*None"),
    ({"weights": da.ones(3)}, ValueError, "weights has shape"),
    ({"weights": -da.ones(4, chunks=2)}, ValueError, r"state\['a'\]: weights must not be negative"),
    ({"groups": da.arange(4, chunks=2)}, ValueError, "no group axis"),
    ({"output_axes": 0}, ValueError, "num_outputs"),
])  # fmt: skip
def test_invalid_arguments_with_dask_arrays_raise(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        jmae.update({"a": jmae.init()}, **{"preds": da.ones(4), "target": da.ones(4)} | arguments)


@pytest.mark.parametrize("make_column", [da.from_array, list, pd.Categorical, pd.Series])
def test_named_groups_work_with_dask_arrays(make_column):
    metric, errors = jmae.Metric(groups={"store": ["b", "a"]}), da.arange(4, chunks=2)
    state = metric.update(
        metric.init(), errors, 0 * errors, groups=make_column(np.array([*"abbb"]))
    )
    assert jmae.table(state).to_dict("") == {"b": 2, "a": 0}
    with pytest.raises(ValueError, match=r"groups\['store'\] holds \['c'\]"):
        metric.update(state, errors, errors, groups=make_column(np.array([*"abbc"])))


def make_weather_datasets():
    coords = {
        "time": pd.date_range("2026-01-30", periods=4),
        "lead": [6, 12],
        "lat": [-60.0, 0, 30, 60],
        "kind": ["u", "v"],
    }
    return [
        xr.Dataset(
            {
                name: xr.DataArray(make_normal_array(4, 2, 4, 2, seed=seed + i), coords)
                for i, name in enumerate("ab")
            }
        )
        for seed in (0, 2)
    ]


def score_weather(forecast, truth):
    metric = jmae.Metric(
        {"kind": ["v", "u"], "lead": [12, 6]}, groups={"month": [1, 2]}, statistic=STATISTICS
    )
    options = {"mask": truth.lat < 50, "weights": np.cos(np.deg2rad(truth.lat))}
    states = {name: metric.init() for name in truth}
    states = metric.update(
        states, forecast, truth, **options, groups={"month": truth.time.dt.month}
    )
    return jmae.table(states).to_dict()


@pytest.fixture
def zarr_datasets(tmp_path):
    """Returns the weather datasets from two Zarr stores with different chunks and label orders."""
    forecast, truth = make_weather_datasets()
    truth = truth.transpose("lat", "kind", "time", "lead").isel(lat=[2, 0, 3, 1])
    for name, data in [("forecast", forecast.chunk(time=2, lead=1)), ("truth", truth.chunk(lat=2))]:
        data.to_zarr(tmp_path / name, zarr_format=2)
    return [xr.open_zarr(tmp_path / name) for name in ("forecast", "truth")]


def test_zarr_store_agrees_with_xarray(zarr_datasets):
    forecast, truth = make_weather_datasets()
    scores = score_weather(*zarr_datasets)
    assert scores == pytest.approx(score_weather(forecast, truth), abs=1e-6)
    errors = (forecast - truth).b.sel(time="2026-02", kind="u", lead=12, lat=slice(None, 50))
    assert_close(
        scores["mae/b/2/u/12"], abs(errors).weighted(np.cos(np.deg2rad(errors.lat))).mean()
    )


@pytest.mark.slow
def test_distributed_workers_compute_chunks_without_initializing_jax(zarr_datasets):
    from dask.distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        assert score_weather(*zarr_datasets) == pytest.approx(
            score_weather(*make_weather_datasets()), abs=1e-6
        )
        assert any(client.run(lambda: "jmae" in __import__("sys").modules).values())
        # This update raises an error if the worker has initialized a JAX backend.
        client.run(lambda: __import__("jax").config.update("jax_num_cpu_devices", 3))


def test_each_chunk_is_computed_once_for_a_whole_tree():
    read_counts, lock = Counter(), threading.Lock()

    def make_counting_array(name, chunks):
        def record_read(block, block_id):
            with lock:
                read_counts[name, block_id] += 1
            return block

        return da.ones((8, 4), chunks=chunks).map_blocks(
            record_read, meta=np.empty((0, 0)), name=name
        )

    states = {"all": jmae.init(statistic=STATISTICS), "first": jmae.init(4)}
    masks = {"all": None, "first": np.arange(8) < 3}
    jmae.update(
        states,
        make_counting_array("preds", (2, 4)),
        make_counting_array("target", (4, 2)),
        mask=masks,
    )
    assert (len(read_counts), set(read_counts.values())) == (8, {1})


def test_peak_memory_is_independent_of_the_chunk_count():
    chunk_size = 2**20

    def measure_peak_bytes(num_chunks):
        rng = da.random.default_rng(0)
        preds, target = (
            xr.DataArray(rng.random(num_chunks * chunk_size, chunks=chunk_size)) for _ in range(2)
        )
        tracemalloc.start()
        with dask.config.set(scheduler="synchronous"):
            states = jmae.update(jmae.init(statistic=STATISTICS), preds, target)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert_close(jmae.compute(states["mae"]), 1 / 3, rtol=0.01)
        return peak_bytes

    small_peak_bytes, large_peak_bytes = measure_peak_bytes(3), measure_peak_bytes(30)
    assert large_peak_bytes < small_peak_bytes + 8 * chunk_size  # Under one float64 chunk more.
    assert large_peak_bytes < 10 * 8 * chunk_size
