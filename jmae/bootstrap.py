"""A Poisson bootstrap over samples, for confidence intervals of any statistic.

Each replicate counts each sample (an index of axis 0) a Poisson(1) number of times. That
approximates resampling with replacement, without knowing the size of the data in advance.

`resample` creates a bootstrap from a state that has a result for each cluster. `init` and `update`
accumulate one from a stream of batches. `interval` computes the confidence interval of either.
"""

import itertools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr
from jax.typing import DTypeLike

from jmae._api.init import make_empty_states
from jmae._api.metric import Metric, get_single_state_class
from jmae._api.resample import resample
from jmae._base.arguments import Axes, Shape, get_result_shape, make_options
from jmae._base.batch import Inputs
from jmae._base.errors import describe_value, reject_array_arguments
from jmae._base.statistics import DEFAULT_STATISTIC, StatisticName
from jmae._base.x64 import enable_x64_for
from jmae._bootstrap.add import update_bootstraps
from jmae._bootstrap.interval import interval
from jmae._inputs.shared import read_shared_inputs
from jmae._inputs.trees import PyTree, is_result, split_inputs
from jmae._state.bootstrap import Bootstrap, check_bootstrap, check_num_replicates
from jmae._state.state import State

__all__ = ["Bootstrap", "init", "interval", "resample", "update"]


@reject_array_arguments
def init(
    num_replicates: int,
    num_outputs: int | Shape | Metric = 1,
    *,
    num_groups: int | None = None,
    statistic: StatisticName = DEFAULT_STATISTIC,
    dtype: DTypeLike | None = None,
    like: PyTree = None,
) -> Bootstrap:
    """Creates an empty bootstrap, to which `bootstrap.update` adds batches.

    Args:
        num_replicates: The number of replicates, at least 2. 1000 suits a 95% interval.
        num_outputs: 1 for one result over all elements, `n` for one result for each index of the
            data's last axis, or a tuple with the sizes of several last axes. Or a `jmae.Metric` of
            one statistic, whose labels and settings then apply to every update.
        num_groups: The size of a leading axis of groups, which `update(groups=)` indexes.
        statistic: "mae", "rmse" or "bias".
        dtype: The dtype of the totals: float32, or float64 if x64 is on. The default is float64
            with x64 on, and float32 otherwise.
        like: A JAX array or a `jax.ShapeDtypeStruct`, or a pytree of those. The states are
            replicated on the same devices and, inside `shard_map`, vary over the same mesh axes.

    Returns:
        A `Bootstrap` of two empty states. `estimate` has the shape of the result: the groups, then
        the outputs. `replicates` has one more leading axis, of size `num_replicates`.

    Raises:
        TypeError: If a size is not an int, or if a Metric is passed together with `num_groups`,
            `statistic` or `dtype`.
        ValueError: If `num_replicates` is below 2, another size is below 1, `statistic` is unknown
            or a tuple, `dtype` is not supported, or `replicates` would have more than 2**26 result
            elements.

    Example:
        >>> jmae.bootstrap.init(1000, num_outputs=3).replicates.sum.shape
        (1000, 3)
    """
    check_num_replicates(num_replicates)
    if not isinstance(num_outputs, Metric):
        metric = Metric(get_result_shape(num_outputs, num_groups), statistic=statistic, dtype=dtype)
    elif num_groups is None and statistic == DEFAULT_STATISTIC and dtype is None:
        metric = num_outputs
    else:
        raise TypeError(
            "With a Metric as num_outputs, num_groups, statistic and dtype must keep their "
            f"defaults, but got {num_groups=}, {statistic=} and {dtype=}. Pass them to "
            "jmae.Metric, where num_groups is called groups."
        )
    shapes = metric.shape, get_result_shape((num_replicates, *metric.shape))
    state_classes = [get_single_state_class(metric)]
    states = [make_empty_states(state_classes, shape, metric.dtype, like)[0] for shape in shapes]
    return _restore(metric, *states) if metric is num_outputs else Bootstrap(*states)


def _restore(metric: Metric, *states: State) -> Bootstrap:
    """Creates a bootstrap of `states`, with the labels and settings of `metric`.

    Pickles of format 2 call this function, so its module, name and argument order must not change.
    """
    bootstrap_class = Bootstrap._type(metric.axis_name, metric.groups is not None)
    return bootstrap_class(*map(get_single_state_class(metric)._make, states))


def update[States](
    state: States,
    key: Array,
    preds: object,
    target: object,
    *,
    mask: object = None,
    weights: object = None,
    groups: object = None,
    clusters: object = None,
    output_axes: int | Axes | None = None,
    skip_missing: bool | None = None,
    period: float | None = None,
    axis_name: Hashable = None,
) -> States:
    """Adds a batch to a bootstrap's estimate and, resampled, to each of its replicates.

    A sample is one index of axis 0 of `preds`. Without `clusters`, the draws depend on `key`, the
    count so far, the device and `target`, but never on `preds`. So two models that see the same
    keys and batches get the same draws, as a paired interval requires.

    `mask`, `weights` and `groups` have either the leading axes of `preds`, or all of its axes,
    with size 1 where they broadcast. Labelled data is aligned by its labels. This function is pure,
    and works inside `jit` if its last four options are known before tracing.

    Args:
        state: A `Bootstrap` from `init` or `resample`, or a dict of them. For a dict, each array
            argument is one array for all the bootstraps, or a dict with the same keys.
        key: One PRNG key, from `jax.random.key` or `jax.random.PRNGKey`. It may be the same on
            every call and every device.
        preds: Predictions of any numeric or boolean dtype, with the samples on axis 0.
        target: True values, with exactly the shape of `preds`. The dtype may differ.
        mask: Booleans, integers, or floats that are all 0 or 1. An element counts where the mask
            is nonzero.
        weights: Non-negative weights. An element of weight 0 does not count.
        groups: Integer ids below the bootstrap's `num_groups`, or -1 for no group. For named
            groups, a dict or a frame that maps their names to labels.
        clusters: One label per sample, of shape `(len(preds),)`. The draws then depend on the label
            alone, so samples with the same label are resampled together, in any batch. Traced
            labels must be integers.
        output_axes: The axes of `preds` to retain, other than axis 0. The default is the
            bootstrap's setting, or else the last axes.
        skip_missing: Whether to exclude the elements whose target is NaN. The default is the
            bootstrap's setting, or else False.
        period: The period of circular data, such as 360 for degrees. The error is then the
            shortest distance modulo `period`. The default is the bootstrap's setting, if any.
        axis_name: The name of a mapped axis of `shard_map`, `pmap` or `vmap`, or a tuple of
            names. The batch's totals are summed over those axes before they are added.

    Returns:
        The updated bootstrap, with the structure, shapes and dtype of `state`, which is not
        modified.

    Raises:
        TypeError: If `state` contains anything but bootstraps, `key` is not one PRNG key, an array
            is not numeric, or an option has the wrong type.
        ValueError: If shapes or labels don't match, a label in `clusters` is missing, an option
            contradicts the bootstrap's setting, or `state` is a stack of bootstraps. Also if host
            data has an invalid mask value, weight or group id. In a JAX array, such a value makes
            the result NaN instead.

    Example:
        >>> errors = np.random.default_rng(0).exponential(size=1000)
        >>> state = jmae.bootstrap.init(1000)
        >>> state = jmae.bootstrap.update(state, jax.random.key(0), errors, np.zeros(1000))
        >>> low, high = jmae.bootstrap.interval(state)
        >>> bool(low < jmae.compute(state.estimate) < high)
        True
    """
    structure: PyTree
    nodes_with_paths, structure = jax.tree.flatten_with_path(state, is_result)
    for path, node in nodes_with_paths or [((), state)]:
        check_bootstrap(f"state{keystr(path)}", node)
    is_typed_key = isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not isinstance(key, Array | np.ndarray) or key.shape != (() if is_typed_key else (2,)):
        raise TypeError(
            f"key must be one PRNG key, but is {describe_value(key)}. Pass jax.random.key(seed)."
        )
    options = make_options(output_axes, skip_missing, period)
    bootstraps_by_path = {keystr(path): node for path, node in nodes_with_paths}
    inputs = Inputs(preds, target, mask, weights, groups)
    if isinstance(state, Bootstrap):
        inputs_per_state = [inputs]
    else:
        estimates = structure.unflatten(node.estimate for node in bootstraps_by_path.values())
        inputs_per_state = list(
            read_shared_inputs(split_inputs(inputs, estimates), list(bootstraps_by_path))
        )
    with enable_x64_for(itertools.chain(jax.tree.leaves(state), *inputs_per_state)):
        new_bootstraps = update_bootstraps(
            bootstraps_by_path, inputs_per_state, key, clusters, options, axis_name
        )
    new_state: States = structure.unflatten(new_bootstraps)
    return new_state
