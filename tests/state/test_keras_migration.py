"""The migration in docs/checkpoints.md restores the totals of 0.5's Keras `OrbaxCheckpoint`."""

import re
import shutil

import keras
import numpy as np
import pytest
from helpers import ROOT, assert_totals

import jmae

# The checkpoint has the errors 1 to 8, in two columns. See tests/data/format-5/save.py.
SAVED_TOTALS = [84, 120], [4, 4]


@pytest.fixture(scope="module")
def restore_keras_totals():
    """The function as the manual prints it."""
    page = (ROOT / "docs/checkpoints.md").read_text("utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    (source,) = [example for example in examples if "def restore_keras_totals" in example]
    namespace = {}
    exec(source, namespace)
    return namespace["restore_keras_totals"]


@pytest.fixture
def checkpoint_directory(tmp_path):
    return shutil.copytree(ROOT / "tests/data/format-5/keras.orbax", tmp_path / "checkpoint")


def make_model_and_metric():
    by_part = jmae.Metric({"part": ["x", "y"]}, statistic="rmse", period=360)
    metric = jmae.keras.MeanAbsoluteError(by_part, name="turn")
    dense = keras.layers.Dense(2, use_bias=False, name="dense")
    model = keras.Sequential([keras.Input((2,)), dense], name="model")
    model.compile("sgd", "mse", metrics=[metric])
    return model, metric


def test_the_restored_totals_accept_another_batch(restore_keras_totals, checkpoint_directory):
    model, metric = make_model_and_metric()
    model.load_weights(checkpoint_directory)
    assert_totals(metric.state, ([0, 0], [0, 0]))

    restore_keras_totals(metric, checkpoint_directory / "0")
    assert_totals(metric.state, SAVED_TOTALS)

    metric.update_state(np.array([[0.0, 359]]), model(np.array([[1.0, 0]])))  # Predicts [1, 2].
    assert_totals(metric.state, ([85, 129], [5, 5]))
