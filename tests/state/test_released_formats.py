"""Tests that objects saved in formats 1 to 4 are restored intact and accept another batch.

In tests/data, the save.py in a format's directory defines the contents of its files.
"""

import datetime
import pickle
import subprocess
import sys

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training import train_state
from helpers import (
    ROOT,
    add_errors,
    assert_close,
    assert_totals,
    get_last_member,
    make_mesh,
    run_on_devices,
)

import jmae

FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4 = (ROOT / f"tests/data/format-{x}" for x in (1, 2, 3, 4))
parametrize_serializers = pytest.mark.parametrize("serializer", ["pickle", "msgpack", "orbax"])

# Keys in the files marks.*, which hold states with different provenance tags.
VALID_STATE_KEYS = ["plain", "merged", "summed", "resumed"]
DOUBLE_COUNTED_KEYS = ["summed_copies", "pooled_copies"]


class TrainState(train_state.TrainState):
    metrics: dict


def load_pickle(path):
    return pickle.loads(path.read_bytes())


def load_checkpoint(path, template):
    if path.suffix == ".msgpack":
        return flax.serialization.from_bytes(template, path.read_bytes())
    with ocp.StandardCheckpointer() as checkpointer:
        return jax.device_get(checkpointer.restore(path, template))


def is_state(node):
    return isinstance(node, jmae.State)


def migrate_checkpoint(path, template):
    """Migrates a checkpoint from jmae 0.3 or earlier, as docs/checkpoints.md describes."""
    unnamed_template = jax.tree.map(
        lambda x: jmae.State(*x) if is_state(x) else x, template, is_leaf=is_state
    )
    return jax.tree.unflatten(
        jax.tree.structure(template), jax.tree.leaves(load_checkpoint(path, unnamed_template))
    )


def restore_tree(path, template, loader=load_checkpoint):
    restored = load_pickle(path) if path.suffix == ".pickle" else loader(path, template)
    assert jax.tree.structure(restored) == jax.tree.structure(template)
    return restored


@parametrize_serializers
def test_format_1_states(serializer):
    """Commit f4c3136 saved these states, each from the errors 1 to 8."""
    template = {
        "plain": jmae.init(),
        "grouped": jmae.init(2, num_groups=3),
        "merged": jmae.init(),
        "per_device": jmae.init(4),
        "bootstrap": jmae.bootstrap.init(50),
    }
    restored = restore_tree(FORMAT_1 / f"states.{serializer}", template)
    assert_totals(restored["grouped"], ([[4, 6], [0, 0], [5, 6]], [[2, 2], [0, 0], [1, 1]]))
    percentiles = np.nanquantile(jmae.compute(restored["bootstrap"].replicates), [0.025, 0.975])
    assert_close(percentiles, [3.0224998, 5.9357147])  # The interval that 0.1 reported.
    assert_close(jmae.bootstrap.interval(restored["bootstrap"]), [2.6715217, 6.2767668], rtol=1e-5)

    ones = np.ones(4, np.float32)
    per_device_states = jax.pmap(add_errors, backend="cpu")(restored["per_device"], ones[:, None])
    resumed_states = [
        add_errors(restored["plain"], ones),
        get_last_member(
            run_on_devices("pmap", lambda x: add_errors(restored["merged"], x, axis_name="d"), ones)
        ),
        jmae.merge(per_device_states, axis=0),
        jmae.bootstrap.update(restored["bootstrap"], jax.random.key(0), ones, 0 * ones).estimate,
    ]
    for state in resumed_states:
        assert_totals(state, (40, 12))
    double_counted = run_on_devices(
        "pmap", lambda x: jmae.merge(add_errors(restored["merged"], x), axis_name="d"), ones
    )
    assert np.isnan(jmae.compute(double_counted)).all()


@pytest.mark.parametrize("serializer", ["msgpack", "pickle"])
def test_format_1_keeps_digits_that_float32_cannot_hold(serializer):
    state = restore_tree(FORMAT_1 / f"wide.{serializer}", jmae.init(2))
    assert_totals(state, ([2**30 + 0.5, 3], [2**40 + 1, 2]), rtol=0)
    mixed = jmae.update(state, [1, 1], [0, 0])
    assert_totals(mixed, ([2**30 + 1.5, 4], [2**40 + 2, 3]), rtol=0)
    merged = run_on_devices("pmap", lambda _: jmae.merge(mixed, axis_name="d"), np.ones(4))
    assert np.isnan(jmae.compute(merged)).all()


@pytest.mark.parametrize("serializer", ["msgpack", "orbax"])
def test_format_2_checkpoint_migrates_to_a_named_template(serializer):
    metric = jmae.Metric({"part": ["x", "y"]})
    template = dict.fromkeys(VALID_STATE_KEYS + DOUBLE_COUNTED_KEYS, metric.init())
    for name, size in [("per_device", 4), ("merged_over_a", 2)]:
        template[name] = type(metric.init())(*jmae.init((size, 2)))
    restored = restore_tree(FORMAT_2 / f"marks.{serializer}", template, migrate_checkpoint)
    assert jmae.table(restored["merged"]).to_dict() == {"mae/x": 4.5, "mae/y": 4.5}
    assert_provenance_tags_restored(restored)


@parametrize_serializers
def test_format_2_provenance_tags(serializer):
    template = dict.fromkeys(VALID_STATE_KEYS + DOUBLE_COUNTED_KEYS, jmae.init(2))
    template |= {"per_device": jmae.init((4, 2)), "merged_over_a": jmae.init((2, 2))}
    assert_provenance_tags_restored(restore_tree(FORMAT_2 / f"marks.{serializer}", template))


def assert_provenance_tags_restored(restored):
    ones = np.ones((4, 2), np.float32)
    update_running_state = jax.pmap(
        lambda s, x: add_errors(s, x, axis_name="d"), "d", in_axes=(None, 0), backend="cpu"
    )
    update_copies = jax.pmap(add_errors, in_axes=(None, 0), backend="cpu")

    for state in map(restored.get, VALID_STATE_KEYS):
        assert_totals(state, ([36, 36], [8, 8]))
        assert_totals(jmae.merge(state, axis=0), (72, 16))
        for resumed in (
            add_errors(state, ones),
            get_last_member(update_running_state(state, ones)),
        ):
            assert_totals(resumed + resumed, ([80, 80], [24, 24]))
        assert np.isnan(jmae.compute(jmae.merge(update_copies(state, ones), axis=0))).all()

    for state in map(restored.get, DOUBLE_COUNTED_KEYS):
        for derived_state in (
            state,
            add_errors(state, ones),
            jmae.merge(state, axis=0),
            update_running_state(state, ones),
        ):
            assert np.isnan(jmae.compute(derived_state)).all()
            assert "update(..., axis_name=)" in repr(derived_state)

    per_device_states = jax.pmap(add_errors, backend="cpu")(restored["per_device"], ones)
    assert_totals(jmae.merge(per_device_states, axis=0), ([40, 40], [12, 12]))
    merge_over_b = jax.shard_map(
        lambda stack: jmae.merge(jax.tree.map(lambda x: x[0], stack), axis_name="b"),
        mesh=make_mesh(a=2, b=2),
        in_specs=jax.P("b"),
        out_specs=jax.P(),
    )
    assert_totals(jax.jit(merge_over_b)(restored["merged_over_a"]), ([36, 36], [8, 8]))


STORE_METRIC = jmae.Metric({"part": ["x", "y"]}, groups={"store": ["north", "south"]}, period=360)
NEXT_BATCH = {"preds": [[359, 1]], "target": [[0, 0]], "groups": ["south"]}
SAVED_AND_NEXT_BATCH = {
    "preds": [[1, 2], [3, 4], [5, 6], [7, 8], [359, 1]],
    "target": np.zeros((5, 2)),
    "groups": ["north"] * 2 + ["south"] * 3,
}
EXPECTED_MAE_TOTALS = [[4, 6], [13, 15]], [[2, 2], [3, 3]]


def test_format_2_metric_state_and_bootstrap():
    restored = load_pickle(FORMAT_2 / "metric.pickle")
    metric, key = restored["metric"], jax.random.key(0)
    assert (metric, hash(metric), metric.shape) == (STORE_METRIC, hash(STORE_METRIC), (2, 2))
    state = metric.update(restored["state"], **NEXT_BATCH)
    assert_totals(state, EXPECTED_MAE_TOTALS)
    assert metric.table(state).to_dict()["mae/south/y"] == 5

    resumed = jmae.bootstrap.update(restored["bootstrap"], key, **NEXT_BATCH, clusters=[3])
    empty_bootstrap = jmae.bootstrap.init(50, STORE_METRIC)
    recomputed = jmae.bootstrap.update(
        empty_bootstrap, key, **SAVED_AND_NEXT_BATCH, clusters=[0, 1, 2, 3, 3]
    )
    assert_totals(resumed.estimate, EXPECTED_MAE_TOTALS)
    assert_totals(resumed.replicates, recomputed.replicates.totals())
    assert jmae.table(resumed + recomputed).to_dict()["mae/south/y"] == 5


def test_format_2_nnx_metric():
    metric = load_pickle(FORMAT_2 / "nnx.pickle")
    metric.update(**NEXT_BATCH, valid=[1])
    assert_totals(metric.state, EXPECTED_MAE_TOTALS)


def test_format_2_clu_metric():
    metric = load_pickle(FORMAT_2 / "clu.pickle")
    assert type(metric) is jmae.clu.MeanAbsoluteError.configure(STORE_METRIC, mask="valid")
    assert_totals(
        metric.merge(metric.from_model_output(**NEXT_BATCH, valid=[1])).state, EXPECTED_MAE_TOTALS
    )


@pytest.mark.parametrize(
    "data_directory", [FORMAT_2, FORMAT_3, FORMAT_4], ids=lambda path: path.name
)
def test_saved_torch_metric_resumes(data_directory):
    torch = pytest.importorskip("torch")
    metric = load_pickle(data_directory / "torch.pickle")
    metric.update(torch.tensor([[4.0, 10.0]]), torch.zeros(1, 2))
    assert type(metric) is jmae.torch.MeanAbsoluteError
    assert metric.compute().tolist() == [4, 6]


@pytest.mark.parametrize(
    "data_directory", [FORMAT_2, FORMAT_3, FORMAT_4], ids=lambda path: path.name
)
def test_saved_keras_model_keeps_its_metric(data_directory):
    model = jmae.keras.keras.saving.load_model(data_directory / "model.keras")
    logs = model.evaluate(np.zeros((1, 2)), np.array([[359.0, 3]]), verbose=0, return_dict=True)
    assert_close(logs["turn"], [1, 3])


AXIS_LABELS = {"outputs": {"part": ["x", "y"]}, "groups": {"store": ["north", "south"]}}
NAMED_METRIC = jmae.Metric(**AXIS_LABELS, statistic=("mae", "rmse", "bias"))
NAMED_RMSE_METRIC = jmae.Metric(**AXIS_LABELS, statistic="rmse", period=360)
EXPECTED_RMSE_TOTALS = [[10, 20], [75, 101]], [[2, 2], [3, 3]]


def assert_named_states_resume(states):
    states = NAMED_METRIC.update(states, [[1, -1]], [[0, 0]], groups=["south"])
    assert_totals(states["mae"], EXPECTED_MAE_TOTALS)
    assert_totals(states["rmse"], EXPECTED_RMSE_TOTALS)
    assert jmae.table(states).to_dict()["bias/south/y"] == pytest.approx(13 / 3)


@parametrize_serializers
def test_format_3_statistics_labels_and_bootstraps(serializer):
    periodic_metric, key = jmae.Metric(period=360), jax.random.key(0)
    template = jmae.init(statistic=("rmse", "bias"))
    template |= {
        "overflowed": template["rmse"],
        "named": NAMED_METRIC.init(),
        "period": periodic_metric.init(),
    }
    template |= {
        "bootstrap": jmae.bootstrap.init(50, NAMED_RMSE_METRIC),
        "drawn": jmae.bootstrap.init(50),
    }
    if serializer == "pickle":
        template["period"] = jmae.init()  # Format 3 pickled the period only in the Metric.
    else:
        with pytest.raises(ValueError, match="residue"):
            load_checkpoint(FORMAT_3 / f"states.{serializer}", template)
    restored = restore_tree(FORMAT_3 / f"states.{serializer}", template, migrate_checkpoint)

    assert_totals(add_errors(restored["rmse"], np.ones(4)), (208, 12))
    assert_totals(add_errors(restored["bias"], np.ones(4)), (-32, 12))
    assert np.isnan(jmae.compute(add_errors(restored["overflowed"], np.ones(4))))
    assert_named_states_resume(restored["named"])
    assert_totals(periodic_metric.update(restored["period"], [350], [10]), (56, 9))
    assert_totals(
        restored["period"] + periodic_metric.update(periodic_metric.init(), [350], [10]), (56, 9)
    )

    resumed = jmae.bootstrap.update(restored["bootstrap"], key, **NEXT_BATCH, clusters=[3])
    recomputed = jmae.bootstrap.update(
        template["bootstrap"], key, **SAVED_AND_NEXT_BATCH, clusters=[0, 1, 2, 3, 3]
    )
    assert_totals(resumed.estimate, EXPECTED_RMSE_TOTALS)
    assert_totals(resumed.replicates, recomputed.replicates.totals())

    bootstrap = template["drawn"]
    for errors in np.split(np.arange(1, 9, dtype=np.float32), [5]):
        bootstrap = jmae.bootstrap.update(bootstrap, key, 2 * errors, errors)
    assert_totals(bootstrap.replicates, restored["drawn"].replicates.totals(), rtol=0)


def test_format_3_metrics_equal_new_metrics():
    assert load_pickle(FORMAT_3 / "metrics.pickle") == [
        NAMED_METRIC,
        jmae.Metric(period=360),
        NAMED_RMSE_METRIC,
    ]


@pytest.mark.parametrize("serializer", ["msgpack", "orbax"])
def test_format_3_states_in_a_train_state(serializer):
    metrics = {"named": NAMED_METRIC.init(), **jmae.init(statistic=("mae", "rmse"))}
    params = {"w": np.zeros(8, np.float32)}
    template = TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1), metrics=metrics)
    restored = restore_tree(FORMAT_3 / f"train_state.{serializer}", template, migrate_checkpoint)
    assert_close(restored.params["w"], range(1, 9))
    assert_named_states_resume(restored.metrics["named"])
    assert_totals(restored.metrics["mae"], (36, 8))
    assert_close(jmae.compute(restored.metrics["rmse"]), 25.5**0.5)


@parametrize_serializers
def test_format_3_provenance_tags(serializer):
    template = dict.fromkeys([*VALID_STATE_KEYS, *DOUBLE_COUNTED_KEYS, "gathered"], jmae.init(2))
    template |= dict.fromkeys(["per_device", "mixed"], jmae.init((4, 2)))
    restored = restore_tree(
        FORMAT_3 / f"marks.{serializer}", template | {"merged_over_a": jmae.init((2, 2))}
    )
    assert np.isnan(jmae.compute(jmae.merge(restored.pop("mixed"), axis=0))).all()
    assert "one device's data" in repr(restored["per_device"])
    assert_totals(add_errors(restored.pop("gathered"), np.ones((4, 2))), ([40, 40], [12, 12]))
    assert_provenance_tags_restored(restored)


parametrize_formats_3_and_4 = pytest.mark.parametrize(
    "data_directory", [FORMAT_3, FORMAT_4], ids=lambda path: path.name
)


@parametrize_formats_3_and_4
@parametrize_serializers
def test_named_nnx_metric_resumes(data_directory, serializer):
    path = data_directory / f"nnx.{serializer}"
    metric = new_metric = jmae.nnx.MeanAbsoluteError(NAMED_RMSE_METRIC, mask="valid")
    if serializer == "pickle":
        metric = load_pickle(path)
        assert jax.tree.structure(nnx.state(metric)) == jax.tree.structure(nnx.state(new_metric))
    else:
        template = nnx.to_pure_dict(nnx.state(metric))
        unnamed_template = nnx.to_pure_dict(
            nnx.state(jmae.nnx.MeanAbsoluteError(NAMED_RMSE_METRIC.shape))
        )
        nnx.update(metric, migrate_adapter(path, template, unnamed_template))
    metric.update(**NEXT_BATCH, valid=[1])
    assert_totals(metric.state, EXPECTED_RMSE_TOTALS)


@parametrize_formats_3_and_4
@parametrize_serializers
def test_named_clu_metric_resumes(data_directory, serializer):
    metric_class = jmae.clu.MeanAbsoluteError.configure(NAMED_RMSE_METRIC, mask="valid")
    unnamed_template = jmae.clu.MeanAbsoluteError.configure(NAMED_RMSE_METRIC.shape).empty()
    path = data_directory / f"clu.{serializer}"
    metric = restore_tree(
        path,
        metric_class.empty(),
        lambda *load_arguments: migrate_adapter(*load_arguments, unnamed_template),
    )
    merged = metric.merge(metric_class.from_model_output(**NEXT_BATCH, valid=[1]))
    assert_totals(merged.state, EXPECTED_RMSE_TOTALS)


def migrate_adapter(path, template, unnamed_template):
    """Migrates an NNX or CLU checkpoint from 0.4 or earlier, as docs/checkpoints.md describes."""
    with pytest.raises(ValueError, match="residue"):
        load_checkpoint(path, template)
    return jax.tree.unflatten(
        jax.tree.structure(template), jax.tree.leaves(load_checkpoint(path, unnamed_template))
    )


def test_format_4_clu_state_has_the_ordinary_state_class():
    state, state_class = load_pickle(FORMAT_4 / "clu-state.pickle")
    assert type(state) is state_class is type(NAMED_RMSE_METRIC.init())
    assert_totals(NAMED_RMSE_METRIC.update(state, **NEXT_BATCH), EXPECTED_RMSE_TOTALS)


ERRORS = np.arange(1, 9, dtype=np.float32)
PERIODIC_METRIC = jmae.Metric(period=360, skip_missing=True)
CLUSTERS = {
    "text": [*"abcdabce"],
    "integers": [0, -1, 2**40, 7, 0, 3, 3, -(2**33)],
    "floats": [0.5, 0.1, 2.0, 0.5, 1e-3, 7.25, 0.1, 3.0],
    "dates": [datetime.date(2026, 1, 1 + day % 5) for day in range(8)],
}
GROUP_KEYS = {
    "dates": CLUSTERS["dates"],
    "flags": ERRORS > 4,
    "listed flags": (ERRORS > 4).tolist(),
    "pairs": np.fromiter(zip("aabbccdd", [1, 2] * 4, strict=True), object),
}


@parametrize_serializers
def test_format_4_states_and_bootstraps(serializer):
    key, unnamed_bootstrap = jax.random.key(0), jmae.bootstrap.init(50)
    new_states = {
        name: jmae.score(ERRORS, 0 * ERRORS, by={"key": x}) for name, x in GROUP_KEYS.items()
    }
    template = jmae.init(statistic=("mae", "rmse", "bias"))
    template |= {
        "merged": jmae.init(),
        "named": NAMED_METRIC.init(),
        "period": PERIODIC_METRIC.init(),
    }
    template |= {
        "bootstrap": jmae.bootstrap.init(50, NAMED_RMSE_METRIC),
        "drawn": unnamed_bootstrap,
    }
    template |= {
        "scored": jmae.reset(new_states),
        "clustered": dict.fromkeys(CLUSTERS, unnamed_bootstrap),
    }
    path = FORMAT_4 / f"states.{serializer}"
    restored = load_pickle(path) if serializer == "pickle" else load_checkpoint(path, template)

    for name, total in [("mae", 40), ("merged", 40), ("rmse", 208), ("bias", -32)]:
        assert type(restored[name]) is type(template[name])
        assert_totals(add_errors(restored[name], np.ones(4)), (total, 12))
    assert_named_states_resume(restored["named"])
    assert_totals(jmae.update(restored["period"], [350, 1], [10, np.nan]), (56, 9))
    for name, state in new_states.items():
        assert_totals(restored["scored"][name] + state, 2 * np.array(state.totals()))

    resumed = jmae.bootstrap.update(restored["bootstrap"], key, **NEXT_BATCH, clusters=[3])
    recomputed = jmae.bootstrap.update(
        template["bootstrap"], key, **SAVED_AND_NEXT_BATCH, clusters=[0, 1, 2, 3, 3]
    )
    assert type(resumed) is type(recomputed)
    assert_totals(resumed.replicates, recomputed.replicates.totals())


@pytest.mark.parametrize("to_array", [np.asarray, jax.device_put], ids=["host", "device"])
def test_bootstrap_draws_equal_those_of_format_4(to_array):
    restored = load_pickle(FORMAT_4 / "states.pickle")
    empty_bootstrap, key, errors = jmae.bootstrap.init(50), jax.random.key(0), to_array(ERRORS)
    bootstrap = jmae.bootstrap.update(empty_bootstrap, key, 2 * errors, errors)
    assert_totals(bootstrap.replicates, restored["drawn"].replicates.totals(), rtol=0)
    for name, clusters in CLUSTERS.items():
        bootstrap = jmae.bootstrap.update(
            empty_bootstrap, key, errors, 0 * errors, clusters=clusters
        )
        assert_totals(bootstrap.replicates, restored["clustered"][name].replicates.totals(), rtol=0)


def test_format_4_metrics_and_classes_equal_new_ones():
    assert load_pickle(FORMAT_4 / "metrics.pickle") == [
        NAMED_METRIC,
        PERIODIC_METRIC,
        NAMED_RMSE_METRIC,
    ]
    new_objects = [jmae.init(statistic="rmse"), PERIODIC_METRIC.init(), NAMED_METRIC.init()["bias"]]
    new_objects.append(jmae.bootstrap.init(50, NAMED_RMSE_METRIC))
    assert load_pickle(FORMAT_4 / "types.pickle") == list(map(type, new_objects))


@pytest.mark.parametrize("serializer", ["msgpack", "orbax"])
def test_format_4_states_in_a_train_state(serializer):
    metrics = {"named": NAMED_METRIC.init(), **jmae.init(statistic=("mae", "rmse"))}
    params = {"w": np.zeros(8, np.float32)}
    template = TrainState.create(apply_fn=None, params=params, tx=optax.sgd(1), metrics=metrics)
    restored = restore_tree(FORMAT_4 / f"train_state.{serializer}", template)
    assert_named_states_resume(restored.metrics["named"])
    assert_close(jmae.compute(restored.metrics["rmse"]), 25.5**0.5)


@parametrize_serializers
def test_format_4_adapters_with_an_unnamed_mae(serializer):
    metric_class = jmae.clu.MeanAbsoluteError.configure(2, mask="valid")
    metric = restore_tree(FORMAT_4 / f"clu-plain.{serializer}", metric_class.empty())
    merged = metric.merge(
        metric_class.from_model_output(preds=[[1, 1]], target=[[0, 0]], valid=[1])
    )
    assert_totals(merged.state, ([17, 21], [5, 5]))

    path = FORMAT_4 / f"nnx-plain.{serializer}"
    if serializer == "pickle":
        metric = load_pickle(path)
    else:
        metric = jmae.nnx.MeanAbsoluteError(2, mask="valid")
        nnx.update(metric, restore_tree(path, nnx.to_pure_dict(nnx.state(metric))))
    metric.update(preds=[[1, 1]], target=[[0, 0]], valid=[1])
    assert_totals(metric.state, ([17, 21], [5, 5]))


@pytest.mark.parametrize("module", ["_metric", "_host.names", "_core.arguments", "_keywords"])
@pytest.mark.slow
def test_pickled_module_path_resolves_before_jmae_is_imported(module):
    class_names = {"_metric": "Metric", "_host.names": "Axis", "_core.arguments": "Options"}
    pickled = f"cjmae.{module}\n{class_names.get(module, 'Keywords')}\n.".encode()
    subprocess.run([sys.executable, "-c", f"import pickle; pickle.loads({pickled})"], check=True)
