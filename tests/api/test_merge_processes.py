"""Tests of `jmae.merge_processes`. Two processes on loopback each run this file as a script."""

import pickle
import socket
import sys

import jax
import numpy as np
import pytest
from helpers import (
    ROOT,
    add_errors,
    assert_totals,
    compute_reference_totals,
    get_last_member,
    make_batch_with_all_options,
    run_workers,
)
from jax.sharding import PartitionSpec as P

import jmae

PROCESS_COUNT = 2


def test_single_process_returns_the_same_state():
    state = jmae.update(jmae.init(), [1], [0])
    assert jmae.merge_processes(state) is state


def test_merge_across_two_processes():
    with socket.socket() as free_port_socket:
        free_port_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free_port_socket.getsockname()[1]}"
    run_workers(__file__, address, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


def run_worker(address, rank):
    jax.distributed.initialize(
        address,
        PROCESS_COUNT,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    sizes, arrays, static_options = make_batch_with_all_options(60)
    expected = compute_reference_totals(**arrays, **sizes, **static_options)

    def update_state(state, batch, **options):
        return jmae.update(state, **batch, **static_options, **options)

    # First rank 0 has no data. Then the two ranks have different row counts.
    empty_state = jmae.init(**sizes)
    assert_totals(
        jmae.merge_processes(update_state(empty_state, arrays) if rank else empty_state), expected
    )
    local_state = update_state(empty_state, jax.tree.map(lambda x: np.split(x, [7])[rank], arrays))
    merged = jmae.merge_processes(local_state)
    assert_totals(merged, expected)
    assert_totals(jmae.merge_processes(merged), expected)
    assert np.isnan(jmae.compute(jmae.merge_processes(update_state(merged, arrays)))).all()

    # A global state already covers every process, whether on the devices or fetched to the host.
    mesh = jax.make_mesh((2 * PROCESS_COUNT,), ("d",))
    local_batch = jax.tree.map(lambda x: np.split(x, PROCESS_COUNT)[rank], arrays)
    sharded = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, P("d")), local_batch)
    global_state = update_state(jmae.init(**sizes, like=sharded), sharded)
    update_across_devices = jax.shard_map(
        lambda batch: update_state(jmae.init(**sizes), batch, axis_name="d"),
        mesh=mesh,
        in_specs=P("d"),
        out_specs=P(),
    )
    fetched = jax.device_get(jax.jit(update_across_devices)(sharded))
    tree = jmae.merge_processes({"local": local_state, "global": global_state, "fetched": fetched})
    for state in tree.values():
        assert_totals(state, expected)
    assert "mae=" in repr(global_state)
    assert not jmae.reset(global_state).totals()[1].any()
    assert_totals(jmae.merge_processes(jmae.merge(fetched, axis=0)), [x.sum(0) for x in expected])
    check_merge_sequences(rank)
    check_named_states(rank)
    print("all checks passed")


def check_named_states(rank):
    def make_local_state(labels):
        metric = jmae.Metric(groups={"store": labels}, statistic=("rmse", "bias"))
        return metric.update(metric.init(), [[3, -4][rank]], [0], groups=["a"])

    values = jmae.table(jmae.merge_processes(make_local_state(["a"]))).to_dict()
    assert values == pytest.approx({"rmse/a": 12.5**0.5, "bias/a": -0.5})
    with pytest.raises(ValueError, match="differ in statistic, labels, period or shape"):
        jmae.merge_processes(make_local_state(["a", "b"] if rank else ["b", "a"]))
    with pytest.raises(ValueError, match="period"):
        jmae.merge_processes(jmae.Metric(period=[24, 360][rank]).init())
    optional_period_state = jmae.Metric(period=[None, 360][rank]).init()
    assert jmae.merge_processes(jmae.update(optional_period_state, [1], [0])).count == 2


def check_merge_sequences(rank):
    def update_on_local_devices(map_kind, state, errors):
        def update_state(state, errors):
            return add_errors(state, errors, axis_name="d")

        if map_kind == "pmap":
            mapped_update = jax.pmap(
                update_state, "d", in_axes=(None, 0), devices=jax.local_devices()
            )
            return get_last_member(mapped_update(state, errors.reshape(2, -1)))
        mesh = jax.sharding.Mesh(jax.local_devices(), "d")
        specs = {"in_specs": (P(), P("d")), "out_specs": P()}
        mapped_update = jax.shard_map(
            update_state, mesh=mesh, **specs, check_vma=map_kind == "checked"
        )
        return jax.device_get(jax.jit(mapped_update)(jax.device_get(state), errors))

    nines, ones = np.full(8, 9, np.float32), np.ones(8, np.float32)
    for map_kind in ("pmap", "checked", "unchecked"):
        local_state = update_on_local_devices(map_kind, jmae.init(), ones)
        total = jmae.merge_processes(local_state)
        assert_totals(total, (16, 16), rtol=0)
        assert_totals(jmae.merge_processes(add_errors(local_state, nines)), (160, 32), rtol=0)
        after_plain_update = update_on_local_devices(map_kind, add_errors(jmae.init(), nines), ones)
        assert_totals(jmae.merge_processes(after_plain_update), (160, 32), rtol=0)
        resumed = jmae.merge_processes(update_on_local_devices(map_kind, total, nines))
        assert np.isnan(jmae.compute(resumed))
        assert "may be copies" in repr(resumed)
        resumed_on_one_process = update_on_local_devices(
            map_kind, jmae.init() if rank else total, nines
        )
        assert_totals(jmae.merge_processes(resumed_on_one_process), (160, 32), rtol=0)

    saved = pickle.loads((ROOT / f"tests/data/format-2/process-{rank}.pickle").read_bytes())
    for state in jmae.merge_processes(saved).values():
        assert_totals(state, (36, 8))

    # Both processes restore one single-process checkpoint. It counts once, until it is updated.
    saved = pickle.loads((ROOT / "tests/data/format-1/states.pickle").read_bytes())["merged"]
    assert_totals(jmae.merge_processes(saved), (36, 8))
    assert np.isnan(jmae.compute(jmae.merge_processes(add_errors(saved, ones))))


if __name__ == "__main__":
    run_worker(sys.argv[1], int(sys.argv[2]))
