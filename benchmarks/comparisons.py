"""Comparisons of jmae with its peers on device arrays.

Each `compare_*` function returns a dict of steps by name. The step "jmae" calls jmae, and "limit"
measures the memory bandwidth by summing the same number of bytes. The other steps are peers.
"""

import dataclasses
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
from cases import GROUPS, MASK, NO_OPTIONS, OUTPUTS, STATISTICS, make_grouped_case
from jax import lax
from timing import StatefulStep

import jmae

SCAN_LENGTH = 1000

# A peer that is not installed is None, and is omitted from the comparisons.
metrax, torchmetrics = (
    importlib.util.find_spec(name) and importlib.import_module(name)
    for name in ("metrax", "torchmetrics")
)


def make_zero_totals(case):
    """Returns the initial (sum, count) for `case.update_with_jnp`."""
    return jnp.zeros_like(case.init_state().sum), jnp.zeros_like(case.init_state().sum)


def make_limit_step(arrays):
    """Returns a step that sums a float32 array with as many bytes as the pytree `arrays`."""
    values = jnp.ones(sum(array.nbytes for array in jax.tree.leaves(arrays)) // 4)
    return functools.partial(jax.jit(jnp.sum), values)


def make_torch_step(metric, arrays, method_name="update"):
    # clone() moves the data into memory from torch's allocator, where a user's tensors are.
    preds, target = (
        jmae.torch.to_torch(jnp.asarray(arrays[name])).clone() for name in ("preds", "target")
    )
    return functools.partial(getattr(metric.to(preds.device), method_name), preds, target)


def make_metrax_step(arrays):
    @jax.jit
    def update_metric(metric, preds, target, mask=None, weights=None):
        if mask is not None:
            weights = mask if weights is None else mask * weights
        # metrax's result is incorrect for dtypes narrower than float32.
        preds, target = preds.astype(jnp.float32), target.astype(jnp.float32)
        return metric.merge(metrax.MAE.from_model_output(preds, target, weights))

    return StatefulStep(update_metric, update_metric(metrax.MAE.empty(), **arrays), **arrays)


def make_compile_step(function, *args):
    def compile_function():
        # A new lambda on each call prevents a hit in JAX's compilation cache.
        jax.jit(lambda *args: function(*args)).lower(*args).compile()

    return compile_function


def compute_jmae_loss(case, preds, arrays):
    return jmae.forward(case.init_state(), preds, **arrays)[1].sum()


def compute_jnp_loss(case, preds, arrays):
    return jnp.divide(*case.update_with_jnp(make_zero_totals(case), preds, **arrays)).sum()


def compare_eager_update(case, size):
    """Compares one `update` of about `size` elements, called outside `jit`."""
    arrays = case.make_arrays(size)
    steps = {
        "jmae": StatefulStep(jmae.update, case.init_state(), **arrays, **case.static_options),
        "jnp": StatefulStep(jax.jit(case.update_with_jnp), make_zero_totals(case), **arrays),
    }
    # Only jmae's result is checked, because the peers' float32 sums accumulate rounding error.
    actual = jmae.compute(steps["jmae"]())
    np.testing.assert_allclose(actual, case.compute_float64_mae(arrays), rtol=1e-6)

    if torchmetrics and len(arrays) == 2 and not case.static_options:
        metric = torchmetrics.MeanAbsoluteError(*case.output_shape)
        steps["torchmetrics"] = make_torch_step(metric, arrays)
    if metrax and not (case.retained_axes or case.group_axes or case.skip_missing):
        steps["metrax"] = make_metrax_step(arrays)
    return steps | {"limit": make_limit_step(arrays)}


def compare_tree_update(size):
    """Compares one `update` of a dict of three states, with `size` elements in total."""
    cases = {"a": MASK, "b": OUTPUTS, "c": GROUPS}
    batches = {key: case.make_arrays(size // 3) for key, case in cases.items()}
    arguments = {
        name: {key: batch.get(name) for key, batch in batches.items()}
        for name in ("preds", "target", "mask", "groups")
    }

    @jax.jit
    def update_with_jnp(totals, batches):
        return {
            key: case.update_with_jnp(totals[key], **batches[key]) for key, case in cases.items()
        }

    states = {key: case.init_state() for key, case in cases.items()}
    totals = {key: make_zero_totals(case) for key, case in cases.items()}
    return {
        "jmae": StatefulStep(jmae.update, states, **arguments),
        "jnp": StatefulStep(update_with_jnp, totals, batches),
        "limit": make_limit_step(batches),
    }


def compare_scan(case, size):
    """Compares `SCAN_LENGTH` updates of `size` elements each, in a `scan`."""
    arrays = case.make_arrays(size)
    batches = {name: jnp.stack([array] * SCAN_LENGTH) for name, array in arrays.items()}

    def make_scan_step(update, state):
        def add_batch(state, batch):
            return update(state, **batch), None

        scan_batches = jax.jit(lambda state, batches: lax.scan(add_batch, state, batches)[0])
        return StatefulStep(scan_batches, state, batches)

    steps = {
        "jmae": make_scan_step(jmae.update, case.init_state()),
        "jnp": make_scan_step(case.update_with_jnp, make_zero_totals(case)),
    }
    if torchmetrics and case is NO_OPTIONS:
        torch_step = make_torch_step(torchmetrics.MeanAbsoluteError(), arrays)
        steps["torchmetrics"] = lambda: [torch_step() for _ in range(SCAN_LENGTH)][-1]
    return steps


def compare_vmap(case, member_count, size):
    """Compares a `vmap` over `member_count` batches of `size` elements, as in an ensemble."""
    batched_axes = {
        field: (0, *(1 + axis for axis in axes))
        for field in ("mask_axes", "weight_axes", "group_axes")
        if (axes := getattr(case, field))
    }
    batched_case = dataclasses.replace(case, shape=(member_count, *case.shape), **batched_axes)
    arrays = batched_case.make_arrays(member_count * size)

    def make_vmap_step(update, state):
        states = jax.tree.map(lambda x: jnp.broadcast_to(x, (member_count, *x.shape)), state)
        update_members = jax.jit(jax.vmap(lambda state, batch: update(state, **batch)))
        return StatefulStep(update_members, states, arrays)

    return {
        "jmae": make_vmap_step(jmae.update, case.init_state()),
        "jnp": make_vmap_step(case.update_with_jnp, make_zero_totals(case)),
    }


def compare_jvp(case, size):
    """Compares the forward-mode derivative with respect to `preds`, for a tangent of ones."""
    arrays = case.make_arrays(size)
    preds = arrays.pop("preds")

    def make_jvp_step(compute_loss):
        def compute_jvp(preds, tangent, arrays):
            return jax.jvp(lambda preds: compute_loss(case, preds, arrays), (preds,), (tangent,))

        return functools.partial(jax.jit(compute_jvp), preds, jnp.ones_like(preds), arrays)

    return {"jmae": make_jvp_step(compute_jmae_loss), "jnp": make_jvp_step(compute_jnp_loss)}


def compare_gradient(case, size):
    """Compares `value_and_grad` with respect to `preds`."""
    arrays = case.make_arrays(size)
    preds = arrays.pop("preds")
    return {
        name: functools.partial(
            jax.jit(jax.value_and_grad(functools.partial(compute_loss, case))), preds, arrays
        )
        for name, compute_loss in {"jmae": compute_jmae_loss, "jnp": compute_jnp_loss}.items()
    }


def compare_train_step():
    """Compares a training step with and without a metric.

    The model is a 64-256-256-1 MLP, with Adam and a batch size of 256.
    """
    rng = np.random.default_rng(0)
    features, target, *params = (
        jnp.asarray(rng.normal(0, 0.1, shape), jnp.float32)
        for shape in [(256, 64), (256, 1), (64, 256), (256, 256), (256, 1)]
    )
    optimizer = optax.adam(1e-4)

    def compute_loss(params, features, target):
        hidden = functools.reduce(lambda x, kernel: jnp.tanh(x @ kernel), params[:-1], features)
        preds = hidden @ params[-1]
        return jnp.square(preds - target).mean(), preds

    @jax.jit
    def train_step(carry, features, target):
        params, optimizer_state, state = carry
        gradients, preds = jax.grad(compute_loss, has_aux=True)(params, features, target)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        state = None if state is None else jmae.update(state, preds, target)
        return optax.apply_updates(params, updates), optimizer_state, state

    return {
        name: StatefulStep(train_step, (params, optimizer.init(params), state), features, target)
        for name, state in {"jmae": jmae.init(), "no metric": None}.items()
    }


def compare_torch_metric(size, method_name="update", dtype="float32"):
    """Compares the method `method_name` of jmae's torch class and of torchmetrics'."""
    arrays = {name: array.astype(dtype) for name, array in NO_OPTIONS.make_arrays(size).items()}
    return {
        "jmae": make_torch_step(jmae.torch.MeanAbsoluteError(), arrays, method_name),
        "torchmetrics": make_torch_step(torchmetrics.MeanAbsoluteError(), arrays, method_name),
    }


def compare_bootstrap(num_replicates, size):
    """Compares `bootstrap.update` with torchmetrics' `BootStrapper`."""
    arrays = NO_OPTIONS.make_arrays(size)
    metric = torchmetrics.wrappers.BootStrapper(torchmetrics.MeanAbsoluteError(), num_replicates)
    bootstrap, key = jmae.bootstrap.init(num_replicates), jax.random.key(0)
    return {
        "jmae": StatefulStep(jmae.bootstrap.update, bootstrap, key, **arrays),
        "torchmetrics": make_torch_step(metric, arrays),
    }


def compare_named_groups(size):
    """Compares an eager `Metric.update` whose two numeric keys are device arrays."""
    case = make_grouped_case(7 * 12)
    arrays = case.make_arrays(size)
    day, month = jnp.divmod(arrays.pop("groups"), 12)
    keys = {"day": day, "month": month + 1}
    metric = jmae.Metric(groups={"day": range(7), "month": range(1, 13)})

    @jax.jit
    def update_with_jnp(totals, arrays, keys):
        return case.update_with_jnp(totals, **arrays, groups=keys["day"] * 12 + keys["month"] - 1)

    return {
        "jmae": StatefulStep(metric.update, metric.init(), **arrays, groups=keys),
        "jnp": StatefulStep(update_with_jnp, make_zero_totals(case), arrays, keys),
    }


def compare_update_compilation(update_count):
    """Compares the time to trace and compile `update_count` unrolled updates."""
    batches = [NO_OPTIONS.make_abstract_arrays(256)] * update_count

    def make_unrolled_step(update, state):
        def add_batches(state, batches):
            for batch in batches:
                state = update(state, **batch)
            return state

        return make_compile_step(add_batches, state, batches)

    return {
        "jmae": make_unrolled_step(jmae.update, NO_OPTIONS.init_state()),
        "jnp": make_unrolled_step(NO_OPTIONS.update_with_jnp, make_zero_totals(NO_OPTIONS)),
    }


def compare_merge_compilation(state_count):
    """Compares the time to trace and compile a merge of `state_count` states."""
    merge_with_jnp = functools.partial(jax.tree.map, lambda *leaves: sum(leaves))
    return {
        "jmae": make_compile_step(jmae.merge, *[NO_OPTIONS.init_state()] * state_count),
        "jnp": make_compile_step(merge_with_jnp, *[make_zero_totals(NO_OPTIONS)] * state_count),
    }


def compare_three_statistics(case, size):
    """Compares one `update` of MAE, RMSE and bias with a jitted function that sums all three."""
    arrays = case.make_arrays(size)

    @jax.jit
    def update_with_jnp(all_totals, **arrays):
        term_functions = jnp.abs, jnp.square, jnp.positive
        return [
            case.update_with_jnp(totals, **arrays, compute_terms=compute_terms)
            for totals, compute_terms in zip(all_totals, term_functions, strict=True)
        ]

    states = case.init_state(STATISTICS)
    return {
        "jmae": StatefulStep(jmae.update, states, **arrays, **case.static_options),
        "jnp": StatefulStep(update_with_jnp, [make_zero_totals(case)] * len(STATISTICS), **arrays),
        "limit": make_limit_step(arrays),
    }


def compare_with_mae_alone(case, size):
    """Compares one `update` of three statistics with one of the MAE, so the best ratio is 1."""
    arguments = case.make_arrays(size) | case.static_options
    return {
        "jmae": StatefulStep(jmae.update, case.init_state(STATISTICS), **arguments),
        "MAE alone": StatefulStep(jmae.update, case.init_state(), **arguments),
    }


def compare_narrowing_cast(size):
    """Compares the MAE between float32 values and their cast to bfloat16.

    The peer uses `reduce_precision`, because XLA may remove a cast.
    """
    values = NO_OPTIONS.make_arrays(size)["preds"]
    functions = {
        "jmae": lambda x: jmae.mean_absolute_error(x.astype(jnp.bfloat16), x),
        "jnp": lambda x: abs(lax.reduce_precision(x, 8, 7) - x).mean(),
    }
    steps = {
        name: functools.partial(jax.jit(function), values) for name, function in functions.items()
    }
    np.testing.assert_allclose(steps["jmae"](), steps["jnp"](), rtol=1e-3)
    return steps | {"limit": make_limit_step(values)}


def compare_with_unlabelled_state(label_count):
    """Compares an update of 512 rows into `label_count` groups, with and without text labels."""
    arrays = make_grouped_case(label_count).make_arrays(512)
    metric = jmae.Metric(groups={"item": [f"item {index}" for index in range(label_count)]})
    return {
        "jmae": StatefulStep(metric.update, metric.init(), **arrays),
        "unlabelled": StatefulStep(jmae.update, jmae.init(num_groups=label_count), **arrays),
    }


def compare_periodic_error(size):
    """Compares the MAE of angles in degrees."""

    def compute_with_jnp(preds, target):
        return abs((preds - target + 180) % 360 - 180).mean()

    preds, target = jnp.asarray(np.random.default_rng(0).uniform(0, 360, (2, size)))
    return {
        "jmae": functools.partial(jmae.mean_absolute_error, preds, target, period=360),
        "jnp": functools.partial(jax.jit(compute_with_jnp), preds, target),
    }


def compare_float64_target(size):
    """Compares an update with float32 `preds` on the device and a NumPy float64 `target`.

    In the peer, `jit` rounds `target` to float32.
    """
    arrays = NO_OPTIONS.make_arrays(size)
    arrays["target"] = np.asarray(arrays["target"], np.float64)
    update_with_jnp = jax.jit(NO_OPTIONS.update_with_jnp)
    return {
        "jmae": StatefulStep(jmae.update, jmae.init(), **arrays),
        "jnp": StatefulStep(update_with_jnp, make_zero_totals(NO_OPTIONS), **arrays),
    }
