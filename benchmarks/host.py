"""Comparisons on NumPy arrays. The length changes on each call, so that no cache applies."""

import itertools

import numpy as np
import sklearn.metrics
from timing import ColdSteps, generate_unique_integer

import jmae


def compare_short_series(num_outputs=1):
    """Compares the MAE of 100 to 900 values. The lengths repeat after 800 calls."""
    rng, empty_state = np.random.default_rng(0), jmae.init(num_outputs)
    output_shape = (num_outputs,) if num_outputs > 1 else ()

    def make_arguments():
        row_count = (100 + generate_unique_integer() % 800) // num_outputs
        return list(rng.random((2, row_count, *output_shape)))

    def score_with_jmae(preds, target):
        return jmae.update(empty_state, preds, target)

    def score_with_scikit_learn(preds, target):
        return sklearn.metrics.mean_absolute_error(target, preds, multioutput="raw_values")

    steps = {"jmae": score_with_jmae, "scikit-learn": score_with_scikit_learn}
    return ColdSteps(make_arguments, steps)


def compare_large_arrays(
    size,
    dtype="float32",
    num_outputs=1,
    *,
    has_mask=False,
    has_weights=False,
    statistic="mae",
    period=None,
):
    """Compares one `update` of about `size` elements with the equivalent NumPy expression."""
    rng = np.random.default_rng(0)
    shape = (size // num_outputs, num_outputs) if num_outputs > 1 else (size,)
    arrays = {name: (rng.random(shape) * 250).astype(dtype) for name in ("preds", "target")}
    if has_mask:
        arrays["mask"] = rng.random(shape) < 0.8
    if has_weights:
        arrays["weights"] = rng.random(shape).astype(dtype)
    empty_state = jmae.init(num_outputs, statistic=statistic)
    start_indices = itertools.count(1)

    def make_arguments():
        start = next(start_indices)
        return [array[start:] for array in arrays.values()]

    def score_with_jmae(*arguments):
        return jmae.update(empty_state, **dict(zip(arrays, arguments, strict=True)), period=period)

    def score_with_numpy(preds, target, mask_or_weights=None):
        errors = preds.astype(np.float32) - target if preds.dtype.kind == "u" else preds - target
        if period:
            errors = (errors + period / 2) % period - period / 2
        if statistic != "mae":
            return abs(errors).mean(), np.sqrt(np.mean(errors**2)), errors.mean()
        if has_mask:
            mask = mask_or_weights
            return np.where(mask, abs(errors), 0).sum() / np.count_nonzero(mask)
        return np.average(abs(errors), 0, mask_or_weights)

    arguments = make_arguments()
    actual = jmae.compute(score_with_jmae(*arguments))
    if statistic != "mae":
        actual = [actual[name] for name in statistic]
    float64_arguments = [x if x.dtype == bool else x.astype(float) for x in arguments]
    np.testing.assert_allclose(actual, score_with_numpy(*float64_arguments), rtol=1e-6, atol=1e-4)
    return ColdSteps(make_arguments, {"jmae": score_with_jmae, "NumPy": score_with_numpy})
