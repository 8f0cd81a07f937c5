"""Detects double counting, which results from summing copies of a state.

Summing the devices' states is correct only if each holds different data. The common usage error is
to give every device a copy of a state, add local data, and sum. The earlier data is then counted
once for each device. Three rules detect that:

1. A state records whether its data is per-device or shared. Shared data could be on every device,
   because it was added outside a device map (`pmap` or `shard_map`) or has been summed already.
2. A device that adds per-device data to shared data tags the state as mixed, and any sum of two
   mixed states is NaN.
3. jmae's own merge is also NaN when two or more devices hold data that was already merged over the
   same axes.

Each result element stores two numbers, its provenance tags. Their values are chosen so that an
ordinary sum, such as `lax.psum`, produces the correct tags. For the usage error above, on four
devices:

                                   local     merged
    update, outside a device map   SHARED    0
    update, on each device         SHARED    MIXED
    psum                           8         4 * MIXED, which `is_double_counted` detects

The tags never depend on the values of the totals, because different data can have equal totals.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jmae._base import mesh
from jmae._base.arguments import Axes
from jmae._base.arrays import get_array_namespace, where
from jmae._base.batch import extend_shape
from jmae._totals import merge_scope

# The values of `local`. The tags of two devices' per-device data sum to SHARED or more.
PER_DEVICE = 1.0  # Data that was added inside a device map.
UNMERGED = 1.5  # Per-device data that has not been summed across devices. The repr reports it.
SHARED = 2.0  # Data that could be on every device.

# The values of `merged` other than a merge scope id. Their magnitude exceeds any sum of ids.
MIXED = -(2.0**100)
DOUBLE_COUNTED = 2 * MIXED

_FORMAT_2_MIXED = -(2.0**20)  # Format 2 stored it in `local`, for every result element.


class ProvenanceTags(NamedTuple):
    """The provenance tags of a state. Each has the result's shape, and is 0 without such data.

    Attributes:
        local: The origin of the data that has not been merged over named axes.
        merged: The merge scope id of the last such merge, or MIXED. Only a state's first result
            element is tagged as mixed. So a sum over its groups holds one MIXED, and a sum over
            devices holds one from each device.
    """

    local: Array
    merged: Array


def read_tags(local: Array, merged: Array) -> ProvenanceTags:
    """Converts the `local` and `merged` tags of any released format to the current format."""
    was_double_counted = (local < 1.5 * _FORMAT_2_MIXED) | (merged == math.inf)
    local = where(local < 0, SHARED, local)
    return ProvenanceTags(local, where(was_double_counted, DOUBLE_COUNTED, merged))


def recover_summed_tags(residue: Array, count: Array) -> ProvenanceTags:
    """Returns the tags of a state whose `residue` was summed to a scalar.

    Only MIXED is large enough to be recovered from that sum.
    """
    zero = get_array_namespace(residue).zeros_like(residue)
    return ProvenanceTags(
        where(count != 0, SHARED, zero), where(residue < MIXED / 2, residue, zero)
    )


def make_batch_tags(count: Array) -> ProvenanceTags:
    """Returns the tags of one batch's totals, by rule 1."""
    zeros = get_array_namespace(count).zeros_like(count)
    if (axes := mesh.get_device_axes()) and mesh.get_partitioning_axes(count, axes):
        # A device with no data is tagged too. Otherwise a sum could be mistaken for per-device
        # data.
        return ProvenanceTags(zeros + UNMERGED, zeros)
    return ProvenanceTags(where(count != 0, SHARED, zeros), zeros)


def make_merge_tags(
    count: Array, scope_id: float, is_mixed: Array, has_double_count: Array
) -> ProvenanceTags:
    """Returns the tags of the result of a merge over named axes or processes."""
    zeros = jnp.zeros_like(count)
    merged = _tag_as_mixed(jnp.where(count != 0, scope_id, zeros), is_mixed)
    return ProvenanceTags(zeros, jnp.where(has_double_count, DOUBLE_COUNTED, merged))


def join_tags(a: ProvenanceTags, b: ProvenanceTags) -> ProvenanceTags:
    """Returns the tags of the sum of two states whose tags are `a` and `b`."""
    joined = join_tags_elementwise(a, b)
    return tag_mixed_provenance(joined, [a, b]) if mesh.get_device_axes() else joined


def join_tags_elementwise(a: ProvenanceTags, b: ProvenanceTags) -> ProvenanceTags:
    """Computes the elementwise step of `join_tags`, which omits rule 2."""
    xp = get_array_namespace(a.merged)
    mixed_sum = xp.minimum(a.merged, 0) + xp.minimum(b.merged, 0)
    merged = where(mixed_sum < 0, mixed_sum, xp.maximum(a.merged, b.merged))
    if mesh.get_device_axes():
        return ProvenanceTags(xp.maximum(a.local, b.local), merged)
    # Outside a device map, the sum of two per-device states is shared.
    return ProvenanceTags(xp.minimum(a.local + b.local, SHARED), merged)


def tag_mixed_provenance(
    joined: ProvenanceTags, operand_tags: Sequence[ProvenanceTags]
) -> ProvenanceTags:
    """Applies rule 2 to `joined`, the tags of a sum that was computed inside a device map."""
    origin_ids = list(map(_get_origin_id, operand_tags))
    max_origin_id = functools.reduce(jnp.maximum, origin_ids)
    origins_differ = functools.reduce(
        operator.or_, ((origin_id != 0) & (origin_id != max_origin_id) for origin_id in origin_ids)
    )
    return joined._replace(merged=_tag_as_mixed(joined.merged, origins_differ))


def reduce_tags(tags: ProvenanceTags, axes: Axes) -> ProvenanceTags:
    """Returns the tags of a state, or of a stack of states, that is summed over `axes`."""
    local = tags.local.max(axes, initial=0)
    scope_id = tags.merged.max(axes, initial=0)
    mixed_sum = get_array_namespace(scope_id).minimum(tags.merged, 0).sum(axes)
    if 0 in axes and mesh.get_device_axes():
        local = where(local == UNMERGED, PER_DEVICE, local)  # It may come from an `all_gather`.
    elif 0 in axes:
        # This sums the stacked states of the devices. A single mixed state is not a double count.
        local = where((local != 0) | (mixed_sum < 0), SHARED, local)
        mixed_sum = where(mixed_sum == MIXED, 0, mixed_sum)
    return ProvenanceTags(local, where(mixed_sum < 0, mixed_sum, scope_id))


def select_tags(tags: ProvenanceTags, axis: int, take: Callable[[Array], Array]) -> ProvenanceTags:
    """Returns the tags of the elements that `take` selects along `axis`, which it must retain."""
    local, merged = map(take, tags)
    xp = get_array_namespace(merged)
    # A mixed state stays mixed, even if the element that has the tag is not selected.
    was_mixed = tags.merged.min(axis, keepdims=True, initial=0) < 0
    is_tag_lost = was_mixed & (merged.min(axis, keepdims=True, initial=0) == 0)
    indices = xp.arange(merged.shape[axis]).reshape(extend_shape((1,) * axis + (-1,), merged.ndim))
    merged = where(is_tag_lost & (indices == 0), MIXED, merged)
    return ProvenanceTags(local, where(is_double_counted(tags), DOUBLE_COUNTED, merged))


def count_possible_duplicates(
    tags: ProvenanceTags, overlapping_scope_ids: Sequence[float]
) -> Array:
    """Returns 0, 1 or 2: how many possible copies the state contains, by rules 2 and 3.

    A merge is a double count if the sum of this over the devices exceeds 1.
    """
    may_be_duplicate = tags.merged < 0
    for scope_id in overlapping_scope_ids:
        may_be_duplicate |= tags.merged == scope_id
    return jnp.where(is_double_counted(tags), 2, may_be_duplicate.any().astype(tags.merged.dtype))


def is_double_counted(tags: ProvenanceTags) -> Array:
    """Returns whether mixed states were summed, by jmae or by any other code."""
    return (tags.merged < 1.5 * MIXED).any()


def is_unmerged(tags: ProvenanceTags) -> Array:
    """Returns whether the state holds only one device's data, or is a stack of such states."""
    return (tags.local == UNMERGED).any()


def _get_origin_id(tags: ProvenanceTags) -> Array:
    """Returns a scalar that identifies the origin of a state's data, or 0 if the state is empty.

    Per-device data has one id, and all data that is replicated on every device has another. Each
    higher merge scope id is an origin too: that data was merged over only some axes, or its copies
    were summed.
    """
    is_per_device = (tags.local > 0) & (tags.local < SHARED) & (tags.merged == 0)
    is_empty = (tags.local == 0) & (tags.merged == 0)
    shared_origin_id = jnp.maximum(tags.merged, merge_scope.get_all_devices_id())
    origin_ids = jnp.where(is_per_device, math.inf, shared_origin_id)
    return jnp.where(is_empty, 0, origin_ids).max(initial=0)


def _tag_as_mixed(merged: Array, condition: Array) -> Array:
    """Tags the first element of `merged` as MIXED if `condition` is True."""
    is_tagged = jnp.broadcast_to(condition, merged.shape)
    for axis in range(merged.ndim):
        is_tagged &= lax.broadcasted_iota(jnp.int32, merged.shape, axis) == 0
    return jnp.where(is_tagged, jnp.minimum(merged, MIXED), merged)
