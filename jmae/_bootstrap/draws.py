"""The draws: how many times each replicate counts each sample, or each cluster.

For the replicates `4 * n` to `4 * n + 3`, the draws of a sample are

    _convert_to_poisson(_split_into_uniforms(key_data(fold_in(fold_in(key, n), sample_id))))

Restored bootstraps continue with these draws, so they must never change.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmae._base.arrays import HostArray

# The CDF of Poisson(1), scaled to 16 bits. A draw is the number of entries <= a uniform sample.
_POISSON_CDF = np.round(np.cumsum([2**16 / math.e / math.factorial(k) for k in range(8)]))
_DRAWS_PER_KEY = 4  # Random bits are most of the cost, so each 64 bits give four draws.
_MAX_VALUES_IN_MEMORY = 2**21  # On a device.
_IDS_PER_BLOCK, _KEYS_PER_BLOCK = 512, 256  # The host's draws are computed in this fixed shape.
_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_THREEFRY_PARITY = 0x1BD11BDA


def convert_to_threefry(key: Array) -> Array:
    """Derives a Threefry key from any `key`, because the draws are a Threefry key's raw bits."""
    words = jax.random.key_data(jax.random.fold_in(key, 0))[:2]
    threefry_key: Array = jax.random.wrap_key_data(words, impl="threefry2x32")
    return threefry_key


def make_cluster_key() -> Array:
    """Returns a constant key, as a cluster must have the same draws in every call."""
    return convert_to_threefry(jax.random.key(0, impl="threefry2x32"))


def map_over_draws(
    function: Callable[[Array], Array],
    key: Array,
    ids: Array,
    num_replicates: int,
    size_per_replicate: int,
) -> Array:
    """Applies `function` to the draws of a few replicates at a time.

    Args:
        function: Maps draws of shape `(len(ids), k)` to an array with `k` rows.
        key: A Threefry key.
        ids: The uint32 id of each sample or cluster.
        num_replicates: The number of rows to return.
        size_per_replicate: The number of values that `function` holds in memory per replicate.

    Returns:
        The results of `function`, concatenated along axis 0.
    """

    def apply_to_key(key: Array) -> Array:
        words = jax.random.key_data(_fold_in_integers(key, ids))
        return function(_convert_to_poisson(jnp.concatenate(_split_into_uniforms(words), axis=-1)))

    key_count = math.ceil(num_replicates / _DRAWS_PER_KEY)
    keys = _fold_in_integers(key, jnp.arange(key_count, dtype=jnp.uint32))
    keys_per_step = max(1, _MAX_VALUES_IN_MEMORY // (_DRAWS_PER_KEY * size_per_replicate))
    rows_per_key: Array = lax.map(apply_to_key, keys, batch_size=keys_per_step)
    return rows_per_key.reshape(-1, *rows_per_key.shape[2:])[:num_replicates]


def apply_draws(rows: Array, draws: Array) -> Array:
    """Returns, for each replicate, the sum of `rows` weighted by that replicate's `draws`."""
    return jnp.tensordot(draws.astype(rows.dtype), rows, (0, 0), precision="highest")


def apply_cluster_draws[ArrayT: (Array, HostArray)](
    rows: ArrayT, cluster_ids: ArrayT, num_replicates: int
) -> ArrayT:
    """Computes `apply_draws` for a matrix with one row per cluster, and those clusters' draws."""
    if isinstance(rows, np.ndarray):
        return _apply_draws_on_host(rows, cluster_ids, num_replicates)
    compute_replicates = functools.partial(apply_draws, rows)
    key = make_cluster_key()
    return map_over_draws(compute_replicates, key, cluster_ids, num_replicates, len(rows))


def _apply_draws_on_host(rows: HostArray, cluster_ids: HostArray, num_replicates: int) -> HostArray:
    """Multiplies with NumPy, but gets the draws from JAX, which is ten times as fast at that."""
    totals = np.zeros((rows.shape[1], num_replicates))
    replicates_per_block = _KEYS_PER_BLOCK * _DRAWS_PER_KEY
    for first_row in range(0, len(cluster_ids), _IDS_PER_BLOCK):
        row_slice = slice(first_row, first_row + _IDS_PER_BLOCK)
        block_rows, block_ids = rows[row_slice], np.resize(cluster_ids[row_slice], _IDS_PER_BLOCK)
        for first_replicate in range(0, num_replicates, replicates_per_block):
            first_key_index = np.uint32(first_replicate // _DRAWS_PER_KEY)
            with jax.transfer_guard("allow"):
                packed = np.asarray(_compute_draw_block(first_key_index, block_ids), "<i4")
            draws = packed.view(np.uint8)[: len(block_rows), : num_replicates - first_replicate]
            replicate_slice = slice(first_replicate, first_replicate + replicates_per_block)
            totals[:, replicate_slice] += block_rows.T @ draws.astype(float)
    return totals.T


@jax.jit
def _compute_draw_block(first_key_index: Array, ids: Array) -> Array:
    """Returns four draws for each id and key, packed into an int32 so that XLA hashes only once."""
    key_indices = first_key_index + jnp.arange(_KEYS_PER_BLOCK, dtype=jnp.uint32)
    words = jax.random.key_data(_fold_in_integers(make_cluster_key(), key_indices))
    uniforms = _split_into_uniforms(*_fold_in_ids_unrolled(words.T[:, None], ids[:, None]))
    shifted_draws = [
        _convert_to_poisson(uniform) << (8 * byte_index)
        for byte_index, uniform in enumerate(uniforms)
    ]
    return functools.reduce(jnp.add, shifted_draws)


def _split_into_uniforms(*words: Array) -> list[Array]:
    """Splits a key's two words into 16-bit halves. `words` is two arrays, or one stacked array."""
    return [word >> 16 for word in words] + [word & 0xFFFF for word in words]


def _convert_to_poisson(uniform: Array) -> Array:
    indicators = [(uniform >= int(threshold)).astype(jnp.int32) for threshold in _POISSON_CDF]
    return functools.reduce(jnp.add, indicators)


def _fold_in_integers(key: Array, integers: Array) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, integers)


def _fold_in_ids_unrolled(words: Array, ids: Array) -> tuple[Array, Array]:
    """Returns the words of `jax.random.fold_in`, by Threefry-2x32 (Salmon and others, 2011).

    On a CPU, JAX's implementation is a loop, which makes a block three times as slow.
    """
    key_schedule = words[0], words[1], words[0] ^ words[1] ^ _THREEFRY_PARITY
    x0, x1 = key_schedule[0], ids + key_schedule[1]
    for step in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(step - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << rotation) | (x1 >> (32 - rotation))) ^ x0
        x0, x1 = x0 + key_schedule[step % 3], x1 + key_schedule[(step + 1) % 3] + step
    return x0, x1
