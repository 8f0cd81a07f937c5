"""Tests saving a state, restoring it, and resuming updates."""

import pickle

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training import checkpoints, train_state
from helpers import (
    STATISTICS,
    assert_agrees,
    assert_totals,
    make_batch_with_all_options,
    make_mesh,
    mark_slow,
    run_on_devices,
)
from jax.sharding import PartitionSpec as P
from orbax.checkpoint._src.metadata.pytree_metadata_options import PyTreeMetadataOptions

import jmae


class TrainState(train_state.TrainState):
    mae: jmae.State


def round_trip_pickle(state, template, checkpoint_directory):
    return pickle.loads(pickle.dumps(jax.device_get(state)))


def round_trip_flax(state, template, checkpoint_directory):
    return flax.serialization.from_bytes(template, flax.serialization.to_bytes(state))


def round_trip_train_state(state, template, checkpoint_directory):
    saved_train_state = TrainState.create(
        apply_fn=None, params={"w": np.ones(1)}, tx=optax.sgd(1), mae=state
    )
    return round_trip_flax(
        saved_train_state, saved_train_state.replace(mae=template), checkpoint_directory
    ).mae


def round_trip_orbax(state, template, checkpoint_directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(checkpoint_directory / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(checkpoint_directory / "state", template)


@pytest.mark.parametrize(
    "round_trip",
    [
        mark_slow(round_trip_pickle),
        mark_slow(round_trip_flax),
        mark_slow(round_trip_train_state),
        round_trip_orbax,
    ],
)
def test_resume_on_a_different_device_count(round_trip, tmp_path):
    init_kwargs, arrays, static_options = make_batch_with_all_options(64)
    metric = jmae.Metric({"part": [*"wxyz"]}, groups=3, statistic=STATISTICS)

    def run_sharded(function, device_count, state, row_slice):
        mapped_function = jax.shard_map(
            function, mesh=make_mesh(d=device_count), in_specs=(P(), P("d")), out_specs=P()
        )
        return jax.jit(mapped_function)(state, jax.tree.map(lambda x: x[row_slice], arrays))

    def update_running_state(state, batch):
        return jmae.update(state, **batch, **static_options, axis_name="d")

    def update_per_device(restored, batch):
        local_state = jmae.update(jmae.reset(restored), **batch, **static_options)
        return jmae.merge(restored, jmae.merge(local_state, axis_name="d"))

    def update_and_merge_again(restored, batch):
        return jmae.merge(jmae.update(restored, **batch, **static_options), axis_name="d")

    initial_state = run_sharded(update_running_state, 4, metric.init(), slice(40))
    array_on_mesh = jax.device_put(0, jax.NamedSharding(make_mesh(d=3), P()))
    restored = round_trip(initial_state, metric.init(like=array_on_mesh), tmp_path)
    assert jax.tree.structure(restored) == jax.tree.structure(metric.init())
    for resume in (update_running_state, update_per_device):
        resumed = run_sharded(resume, 3, restored, slice(40, None))
        assert_agrees(resumed, **arrays, **init_kwargs, **static_options)
    double_counted = jmae.compute(run_sharded(update_and_merge_again, 3, restored, slice(40, None)))
    assert np.isnan(list(double_counted.values())).all()


def test_template_supplies_the_metadata_of_a_restored_dict():
    metric = jmae.Metric(groups={"store": ["a", "b"]}, statistic="rmse")
    state = metric.update(metric.init(), [3, 4], [0, 0], groups=["a", "b"])
    state_dict = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
    assert jmae.table(metric.init()._replace(**state_dict)).to_dict() == {"rmse/a": 3, "rmse/b": 4}
    for wrong_constructor in (jmae.State, jmae.init(2, statistic="rmse")._replace):
        with pytest.raises((TypeError, ValueError), match="residue_rmse_store"):
            wrong_constructor(**state_dict)
    with pytest.raises(TypeError, match=r"metric.init\(\)._replace"):
        jmae.compute(state_dict)


def test_new_pickles_name_only_public_modules():
    metric = jmae.Metric({"part": ["x"]}, groups={"store": range(2)}, statistic="bias", period=9)
    objects = [metric, metric.init(), jmae.init(), jmae.bootstrap.init(2, metric)]
    pickled = pickle.dumps(jax.device_get(objects))
    assert b"jmae._" not in pickled
    assert jax.tree.structure(pickle.loads(pickled)) == jax.tree.structure(objects)


def test_orbax_with_rich_types_restores_every_state_class(tmp_path):
    metric = jmae.Metric(groups={"my store²": ["a"]}, statistic="rmse", period=9)
    templates = [jmae.init(statistic="rmse"), metric.init(), jmae.bootstrap.init(2, metric)]
    states = [jmae.update(templates[0], [5], [0]), *templates[1:]]
    options = PyTreeMetadataOptions(support_rich_types=True)
    with ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(pytree_metadata_options=options)
    ) as checkpointer:
        checkpointer.save(tmp_path / "states", states)
        restored = checkpointer.restore(tmp_path / "states", item=templates)
    assert jax.tree.structure(restored) == jax.tree.structure(templates)
    assert jmae.compute(restored[0]) == 5


def round_trip_flax_checkpoints(state, template, checkpoint_directory):
    checkpoints.save_checkpoint(checkpoint_directory, {"metric": state}, 0)
    return checkpoints.restore_checkpoint(checkpoint_directory, {"metric": template})["metric"]


def round_trip_partial_restore(state, template, checkpoint_directory):
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(checkpoint_directory / "state", jax.device_get(state))
        return checkpointer.restore(
            checkpoint_directory / "state",
            ocp.args.PyTreeRestore(jax.device_get(template), partial_restore=True),
        )


parametrize_lenient_restores = pytest.mark.parametrize(
    "round_trip", [round_trip_flax_checkpoints, round_trip_partial_restore]
)


def make_part_metric(labels, statistic="mae"):
    return jmae.Metric({"part": labels}, statistic=statistic)


def add_row(state, errors=(1, 5), **options):
    return jmae.update(state, np.float32([errors]), np.zeros((1, 2), np.float32), **options)


@parametrize_lenient_restores
@pytest.mark.parametrize(("saved_metric", "template_metric"), [
    (make_part_metric([*"ab"]), make_part_metric([*"ba"])),
    (jmae.Metric(2, statistic="rmse"), jmae.Metric(2)),
    (jmae.Metric(2), make_part_metric([*"ab"], "bias")),
])  # fmt: skip
def test_lenient_restore_into_a_wrong_template_gives_nan_until_reset(
    saved_metric, template_metric, round_trip, tmp_path
):
    saved = add_row(saved_metric.init())
    assert_totals(round_trip(saved, saved_metric.init(), tmp_path / "matching"), saved.totals())

    without_residue = round_trip(saved, template_metric.init(), tmp_path / "mismatched")
    derived_states = [
        without_residue,
        add_row(without_residue),
        jax.jit(add_row)(without_residue),
        add_row(template_metric.init()) + without_residue,
        jmae.merge(without_residue, axis=0),
        jmae.select(without_residue, {0: 1}),
        run_on_devices("pmap", lambda _: add_row(without_residue, axis_name="d"), np.ones(4)),
        run_on_devices("vmap", lambda _: jax.lax.psum(add_row(without_residue), "d"), np.ones(4)),
        run_on_devices("vmap", lambda _: jmae.merge(without_residue, axis_name="d"), np.ones(4)),
        pickle.loads(pickle.dumps(add_row(without_residue))),
        type(without_residue).from_totals(*without_residue.totals()),
    ]
    if template_metric.outputs != (2,):
        derived_states.append(
            jmae.select(
                without_residue + make_part_metric([*"ac"], template_metric.statistic).init(),
                {"part": "a"},
            )
        )
    for state in derived_states:
        assert np.isnan([jmae.compute(state), state.totals()[0]]).all()
        assert "without its third array" in repr(state)
        assert "'Opening an old checkpoint'" in str(jmae.table(state))
    assert_totals(add_row(jmae.reset(without_residue)), add_row(template_metric.init()).totals())


@parametrize_lenient_restores
def test_lenient_restore_of_a_bootstrap_gives_a_nan_interval(round_trip, tmp_path):
    empty_bootstrap, errors = jmae.bootstrap.init(9, statistic="rmse"), np.arange(9)
    saved = jmae.bootstrap.update(empty_bootstrap, jax.random.key(0), errors, 0 * errors)
    assert np.isnan(
        jmae.bootstrap.interval(round_trip(saved, jmae.bootstrap.init(9), tmp_path))
    ).all()


@pytest.mark.parametrize(
    "round_trip", [round_trip_flax, round_trip_orbax, round_trip_flax_checkpoints]
)
@pytest.mark.parametrize("library", ["nnx", "clu"])
def test_adapter_restores_only_into_a_matching_metric(library, round_trip, tmp_path):
    batch = {"preds": [[1, 100]], "target": [[0, 0]]}
    checkpoint_directories = map(tmp_path.joinpath, "abcd")

    def round_trip_clu(saved_metric, template_metric):
        saved = jmae.clu.MeanAbsoluteError.configure(saved_metric).from_model_output(**batch)
        template = jmae.clu.MeanAbsoluteError.configure(template_metric).empty()
        return round_trip(saved, template, next(checkpoint_directories)).compute()

    def round_trip_nnx(saved_metric, template_metric):
        from flax import nnx

        saved, metric = (
            nnx.MultiMetric(x=jmae.nnx.MeanAbsoluteError(x))
            for x in (saved_metric, template_metric)
        )
        saved.update(**batch)
        trees = (nnx.to_pure_dict(nnx.state(x)) for x in (saved, metric))
        nnx.update(metric, round_trip(*trees, next(checkpoint_directories)))
        return metric.compute()["x"]

    round_trip_adapter = {"nnx": round_trip_nnx, "clu": round_trip_clu}[library]
    saved_metric = make_part_metric(["temp", "rain"])
    assert round_trip_adapter(saved_metric, saved_metric).tolist() == [1, 100]
    for template_metric in (
        make_part_metric(["rain", "temp"]),
        make_part_metric(["temp", "rain"], "rmse"),
        jmae.Metric(2),
    ):
        if round_trip is round_trip_flax_checkpoints:
            assert np.isnan(round_trip_adapter(saved_metric, template_metric)).all()
        else:
            with pytest.raises(ValueError, match="residue"):
                round_trip_adapter(saved_metric, template_metric)
