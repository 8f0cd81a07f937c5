"""Computes merge scope ids, which a merge stores in its result to record the devices it covered.

    below 1                The merge stayed within one of several processes.
    1 to 2^23              The hash of the axis names in an earlier format.
    ALL_DEVICES_ID         The merge covered every device.
    above ALL_DEVICES_ID   A hash of the axis names. The merge covered only some devices.

For a merge within one of several processes, the last three ranges are scaled into the first.
"""

import zlib

import jax
from jax.sharding import get_abstract_mesh

from jmae._base.arguments import AxisNames

ALL_DEVICES_ID = 2.0**24
_SINGLE_PROCESS_SCALE = 2.0**-48


def get_all_devices_id() -> float:
    """Returns the scope id of a merge over all the devices of the enclosing device map."""
    return ALL_DEVICES_ID * _get_scope_scale()


def get_scope_id(axis_names: AxisNames) -> float:
    """Returns the scope id of a merge that omits some devices. It is even, so exact in float32."""
    return (ALL_DEVICES_ID + 2 * _hash_axis_names(axis_names)) * _get_scope_scale()


def get_overlapping_scope_ids(axis_names: AxisNames) -> list[float]:
    """Returns the scope ids of data that a sum over `axis_names` would count twice."""
    scope_ids = [get_all_devices_id()] if has_device_axis(axis_names) else []
    for axes in dict.fromkeys([axis_names, *((name,) for name in axis_names)]):
        legacy_scope_id = _hash_axis_names(axes) * _get_scope_scale()
        scope_ids += [get_scope_id(axes), legacy_scope_id]
    return scope_ids


def has_device_axis(axis_names: AxisNames) -> bool:
    """Returns whether any of `axis_names` belongs to a `pmap` or `shard_map`, not to a `vmap`."""
    return any(name in get_abstract_mesh().manual_axes for name in axis_names)


def _hash_axis_names(axis_names: AxisNames) -> int:
    text = str(sorted(map(str, axis_names)))
    return 1 + zlib.crc32(text.encode()) % 2**23


def _get_scope_scale() -> float:
    fits_one_process = get_abstract_mesh().size <= jax.local_device_count()
    return _SINGLE_PROCESS_SCALE if jax.process_count() > 1 and fits_one_process else 1.0
