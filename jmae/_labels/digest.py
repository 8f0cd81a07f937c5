"""Serializes labels as JSON that is the same for every container, process and release.

Checkpoint keys and cluster draws are derived from digests of this JSON, so any change to it changes
the saved format.
"""

import datetime
import decimal
import enum
import hashlib
import json
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jmae._base.third_party_types import is_library_instance
from jmae._labels.values import EPOCH, MICROSECOND, widen_float

_NANOSECONDS_PER_UNIT = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}


def compute_digest(value: object) -> bytes:
    """Returns the SHA-256 of `value`: lists of canonicalized labels and axes."""
    return hashlib.sha256(json.dumps(value).encode()).digest()


def canonicalize_axis(labels: Sequence[Hashable]) -> object:
    """Returns the JSON value of `labels`.

    Evenly spaced integers are written as a range, because they may be too many to list.
    """
    values: Any = labels if isinstance(labels, range) else list(map(canonicalize_label, labels))
    if isinstance(values, range) or all(type(value) is int for value in values):
        first, step = values[0], values[1] - values[0] if len(values) > 1 else 1
        evenly_spaced = range(first, first + step * len(values), step or 1)
        if isinstance(values, range) or values == list(evenly_spaced):
            return {"range": [first, step, len(values)]}
    return values


def canonicalize_label(label: Any) -> object:
    """Returns the JSON value of `label`, an output of `convert_labels_to_python`."""
    if label is None or type(label) in (str, int):
        return label
    if type(label) is datetime.datetime and label.tzinfo is None:  # Next most common type.
        return {"time": (label - EPOCH) // MICROSECOND * 1000}
    if isinstance(label, str):
        return str.__str__(label)
    if isinstance(label, datetime.datetime | np.datetime64):
        has_zone = getattr(label, "tzinfo", None) is not None
        return {"instant" if has_zone else "time": _convert_to_nanoseconds(label)}
    if isinstance(label, datetime.timedelta | np.timedelta64):
        return {"duration": _convert_to_nanoseconds(label)}
    if isinstance(label, int | float | np.number | decimal.Decimal):
        return _canonicalize_number(label)
    if isinstance(label, tuple):
        return list(map(canonicalize_label, label))
    if isinstance(label, frozenset):
        return {"set": sorted(json.dumps(canonicalize_label(item)) for item in label)}
    if is_library_instance(label, "pandas", "Interval"):
        return {
            "interval": [
                canonicalize_label(label.left),
                canonicalize_label(label.right),
                label.closed,
            ]
        }
    if isinstance(label, enum.Enum):
        return {"member": label.name}
    return {"text": re.sub(r" at 0x\w+", "", str(label))}  # Addresses differ between processes.


def _canonicalize_number(label: Any) -> int | float:
    if abs(label) != np.inf and label == int(label):
        return int(label)
    # The float32 nearest to 0.1 is the label 0.1, even after it has been widened.
    if isinstance(label, np.float16):
        return widen_float(label)
    if abs(label) < 2**24 and float(np.float32(label)) == float(label):
        return widen_float(np.float32(label))
    return float(label)


def _convert_to_nanoseconds(time: Any) -> int:
    """Returns the length of a duration, or a time's offset from the Unix epoch in UTC."""
    time = getattr(time, "asm8", time)  # pandas' times may have nanoseconds.
    if isinstance(time, np.datetime64 | np.timedelta64):
        unit, _ = np.datetime_data(time.dtype)
        unit = unit if unit in _NANOSECONDS_PER_UNIT else "s"
        tick_count = int(time.astype(f"{time.dtype.kind}8[{unit}]").astype(int))
        return tick_count * _NANOSECONDS_PER_UNIT[unit]
    if isinstance(time, datetime.datetime):
        time = time - EPOCH.replace(tzinfo=time.tzinfo and datetime.UTC)
    return int(time // MICROSECOND) * 1000
