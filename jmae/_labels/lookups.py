"""Lookup algorithms that find the indices of many keys among labels of the same dtype.

Each factory takes distinct `labels`, their `indices`, and the `unknown_index` to return for a key
that matches no label.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jmae._base.arrays import HostArray, get_array_namespace, where

type Lookup = Callable[[Any], Any]  # Maps keys to indices, in NumPy or in JAX.

_SMALL_TABLE_SIZE = 2**16
_SLOTS_PER_LABEL = 8  # Sizes the tables that exceed _SMALL_TABLE_SIZE.
_MAX_BISECTION_KEY_COUNT = 2**11  # Bisection finds these faster than a hash table is built.
_HASH_MULTIPLIERS = 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F  # Any odd numbers with well-mixed bits.


def make_dict_lookup(labels: HostArray, indices: HostArray, unknown_index: int) -> Lookup:
    index_by_label = dict(zip(labels[::-1].tolist(), indices[::-1].tolist(), strict=True))

    def find_indices(keys: HostArray) -> HostArray:
        key_indices = map(
            index_by_label.get, keys.ravel().tolist(), itertools.repeat(unknown_index)
        )
        return np.fromiter(key_indices, np.int32, keys.size).reshape(keys.shape)

    return find_indices


def make_table_lookup(labels: HostArray, indices: HostArray, unknown_index: int) -> Lookup | None:
    """Returns a direct-address lookup, or None unless `labels` are dense enough integers.

    `labels` must be sorted. The table has one entry for each multiple of their common step, so it
    suits months, or days in nanoseconds.
    """
    if labels.dtype.kind not in "iu" or not len(labels):
        return None
    # In an unsigned dtype, the offset of a key below the lowest label wraps to a large number.
    unsigned_dtype = np.dtype(f"u{labels.itemsize}")
    offsets = (labels - labels[0]).astype(unsigned_dtype)
    step = np.gcd.reduce(offsets) or unsigned_dtype.type(1)
    size = int(offsets[-1] // step) + 1
    max_size = max(_SMALL_TABLE_SIZE, _SLOTS_PER_LABEL * len(labels))
    if size > min(max_size, np.iinfo(unsigned_dtype).max):
        return None
    table = np.full(size + 1, unknown_index, np.int32)
    table[offsets // step] = indices
    is_identity = np.array_equal(table, np.arange(size + 1))

    def find_indices(keys: Any) -> Any:
        xp = get_array_namespace(keys)
        offset = (keys - labels[0]).view(unsigned_dtype)
        if step != 1:
            steps = offset // step
            offset = where(steps * step == offset, steps, size)
        offset = xp.minimum(offset, size)
        return offset if is_identity else xp.asarray(table).take(offset)

    return find_indices


def make_search_lookup(labels: HostArray, indices: HostArray, unknown_index: int) -> Lookup:
    """Returns a lookup by bisection or hashing, for any sorted numeric `labels`."""
    find_by_bisection = _make_bisection_lookup(labels, indices, unknown_index)
    get_hash_lookup = functools.cache(
        lambda: _make_hash_lookup(labels, indices, unknown_index, _HASH_MULTIPLIERS)
    )

    def find_indices(keys: Any) -> Any:
        if (
            get_array_namespace(keys) is np
            and keys.size > _MAX_BISECTION_KEY_COUNT
            and keys.itemsize <= 8
        ):
            return get_hash_lookup()(keys.ravel()).reshape(keys.shape)
        return find_by_bisection(keys)

    return find_indices


def _make_bisection_lookup(labels: HostArray, indices: HostArray, unknown_index: int) -> Lookup:
    # A key that is greater than every label indexes these appended entries.
    padded = np.append(labels, np.zeros(1, labels.dtype))
    indices = np.append(indices, np.array([unknown_index], np.int32))

    def find_indices(keys: Any) -> Any:
        xp = get_array_namespace(keys)
        ranks = xp.searchsorted(labels, keys)
        is_found = xp.asarray(padded)[ranks] == keys
        return xp.where(is_found, xp.asarray(indices)[ranks], unknown_index)

    return find_indices


def _make_hash_lookup(
    labels: HostArray, indices: HostArray, unknown_index: int, multipliers: Sequence[int]
) -> Lookup:
    """Returns a lookup that uses one hash table for each of `multipliers`, and then bisection.

    A key's slot holds one candidate label. If the key is unequal to it, the search continues in the
    next table, which holds the labels that were overwritten in a collision.
    """
    if not multipliers or not len(labels):
        return _make_bisection_lookup(labels, indices, unknown_index)
    bit_count = max(_SMALL_TABLE_SIZE // 2, _SLOTS_PER_LABEL * len(labels) // 2).bit_length()

    def compute_slots(keys: HostArray) -> HostArray:
        if keys.dtype.kind not in "biu":
            keys = keys + keys.dtype.type(0)  # This gives -0.0 the bits of 0.0.
        hashes = keys.view(f"u{keys.itemsize}") * np.uint64(multipliers[0])
        hashes >>= 64 - bit_count
        return np.asarray(hashes).view(np.int64)

    label_ranks, label_slots = np.arange(len(labels), dtype=np.int32), compute_slots(labels)
    table = np.zeros(2**bit_count, np.int32)
    table[label_slots] = label_ranks
    has_collided = table[label_slots] != label_ranks
    find_in_next_table = _make_hash_lookup(
        labels[has_collided], indices[has_collided], unknown_index, multipliers[1:]
    )
    is_identity = np.array_equal(indices, label_ranks)

    def find_indices(keys: HostArray) -> HostArray:
        candidates = table.take(compute_slots(keys)).astype(np.intp)
        misses = np.flatnonzero(labels.take(candidates) != keys)
        key_indices = candidates if is_identity else indices.take(candidates)
        key_indices[misses] = find_in_next_table(keys[misses])
        return key_indices

    return find_indices
