"""Trains a small network on several devices, and accumulates its MAE with jmae.

The data is scikit-learn's copy of the diabetes study by Efron, Hastie, Johnstone and
Tibshirani (2004). At the end, the validation MAE is checked against torchmetrics.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_diabetes
from tqdm import tqdm

import jmae

EPOCH_COUNT = 20
ROWS_PER_DEVICE = 8

jax.config.update("jax_num_cpu_devices", 4)  # An accelerator's devices are used if there are any.
mesh = jax.make_mesh((jax.device_count(),), ("data",))
jax.set_mesh(mesh)
batch_size = ROWS_PER_DEVICE * mesh.size

rng = np.random.default_rng(0)
features, target = load_diabetes(return_X_y=True, scaled=False)
train_indices, valid_indices = np.split(rng.permutation(len(target)), [350])
features = (features - features[train_indices].mean(0)) / features[train_indices].std(0)
target_median = float(np.median(target[train_indices]))
target_std = float(target[train_indices].std())
optimizer = optax.adam(3e-3)


def iterate_batches(indices):
    """Yields sharded `((x, y), mask)`. `mask` is False for the padding of the last batch."""
    for batch_indices in np.split(indices, range(batch_size, len(indices), batch_size)):
        batch = features[batch_indices], target[batch_indices]
        yield jax.device_put(jmae.pad_batch(batch, batch_size), P("data"))


def apply_model(params, x):
    output = jnp.tanh(x @ params["hidden"]) @ params["output"] + params["bias"]
    return target_median + target_std * output


@jax.jit(donate_argnums=0)
@jax.shard_map(in_specs=(P(), P("data"), P("data")), out_specs=P())
def train_step(carry, batch, mask):
    params, optimizer_state, mae_state = carry
    x, y = batch

    def compute_loss(params):
        preds = apply_model(params, x)
        # axis_name sums the batch's totals over all devices, so batch_mae is the global MAE.
        new_state, batch_mae = jmae.forward(mae_state, preds, y, mask=mask, axis_name="data")
        return batch_mae, new_state

    gradients, mae_state = jax.grad(compute_loss, has_aux=True)(params)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state, mae_state


@jax.jit
@jax.shard_map(in_specs=(P(), P(), P("data"), P("data")), out_specs=(P(), P("data")))
def evaluate_batch(params, mae_state, batch, mask):
    x, y = batch
    preds = apply_model(params, x)
    return jmae.update(mae_state, preds, y, mask=mask, axis_name="data"), preds


def train_model():
    """Returns the last epoch's validation state, and its batches as `(preds, target, mask)`."""
    hidden = jnp.asarray(rng.normal(0, 0.1, (features.shape[1], 16)))
    params = {"hidden": hidden, "output": jnp.zeros(16), "bias": jnp.zeros(())}
    optimizer_state = optimizer.init(params)
    print(f"Training on {mesh.size} {jax.default_backend()} devices")

    for epoch in tqdm(range(1, EPOCH_COUNT + 1), unit="epoch", leave=False, disable=None):
        carry = params, optimizer_state, jmae.init()
        for batch, mask in iterate_batches(rng.permutation(train_indices)):
            carry = train_step(carry, batch, mask)
        params, optimizer_state, train_state = carry

        valid_state, valid_batches = jmae.init(), []
        for batch, mask in iterate_batches(valid_indices):
            valid_state, preds = evaluate_batch(params, valid_state, batch, mask)
            valid_batches.append((preds, batch[1], mask))
        train_mae, valid_mae = jmae.compute((train_state, valid_state))
        tqdm.write(f"epoch {epoch:2}  train MAE {train_mae:.2f}  validation MAE {valid_mae:.2f}")
    return valid_state, valid_batches


if __name__ == "__main__":
    valid_state, valid_batches = train_model()
    jmae.torch.assert_matches(valid_state, valid_batches)
    print(f"torchmetrics agrees: {valid_state}")
