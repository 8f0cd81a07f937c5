"""Converts cluster labels to the uint32 ids that seed their draws.

An id depends only on the label's value, so it is the same in every batch and process.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jmae._base.arguments import Shape
from jmae._base.arrays import AnyArray, HostArray
from jmae._base.errors import prefix_errors
from jmae._base.third_party_types import ThirdPartyObject
from jmae._inputs.groups import convert_key_to_array
from jmae._inputs.read import fetch_to_host
from jmae._labels.digest import canonicalize_label, compute_digest
from jmae._labels.distinct import factorize_column
from jmae._labels.keys import read_keys
from jmae._labels.levels import count_levels
from jmae._labels.values import convert_labels_to_python


class Clusters(NamedTuple):
    """The clusters of one batch."""

    ids: AnyArray  # One id for each cluster or, on a device, for each sample.
    indices: HostArray | None  # Each sample's index into `ids`. None on a device.

    def get_sample_ids(self) -> AnyArray:
        return self.ids if self.indices is None else self.ids[self.indices]


def read_clusters(clusters: ThirdPartyObject, preds_shape: Shape) -> Clusters:
    """Validates the caller's `clusters`, and converts them to ids."""
    labels = convert_key_to_array("clusters", clusters)
    shape = getattr(labels, "shape", None)
    shape = (len(labels),) if shape is None else shape  # An Arrow column has only a length.
    if shape[:1] != preds_shape[:1] or shape[1:] not in ((), (1,) * (len(preds_shape) - 1)):
        raise ValueError(
            f"clusters has shape {shape}, but must have one id for each index of axis 0 of preds, "
            f"which has shape {preds_shape}. Pass clusters of shape {preds_shape[:1]}."
        )
    if isinstance(labels, jax.Array) and labels.dtype.kind in "biu":
        return Clusters(_convert_integers_to_ids(labels.reshape(preds_shape[:1])), None)
    with prefix_errors(argument="clusters"):
        if isinstance(labels, jax.core.Tracer):
            raise TypeError(
                f"traced labels must be integers, but have dtype {labels.dtype}. Pass an integer "
                "id for each sample."
            )
        distinct_labels, codes = factorize_column(fetch_to_host(labels))
        indices = np.asarray(codes).reshape(preds_shape[:1])
        is_missing = indices == len(distinct_labels)
        if np.ma.is_masked(labels):
            is_missing |= np.ma.getmaskarray(labels).ravel()
        if is_missing.any():
            raise ValueError(
                f"a label is missing, at index {is_missing.argmax()}. Give every sample a cluster."
            )
        return Clusters(compute_cluster_ids(distinct_labels), indices)


def compute_cluster_ids(labels: ThirdPartyObject) -> HostArray:
    if isinstance(labels, list | tuple) and count_levels(labels):
        values = np.fromiter(labels, object, len(labels))
    else:
        values = read_keys(labels).expand_codes().values
    if values.dtype.kind in "biu":
        return _convert_integers_to_ids(values)
    integers = map(_convert_label_to_integer, convert_labels_to_python(values))
    return _convert_integers_to_ids(np.fromiter(integers, np.int64, len(values)))


def _convert_label_to_integer(label: Hashable) -> int:
    """Returns the value of `label` if it is a whole number that fits int64, or else its hash."""
    canonical_label = canonicalize_label(label)
    if isinstance(canonical_label, int) and abs(canonical_label) < 2**63:
        return canonical_label
    return int.from_bytes(compute_digest(canonical_label)[:4])


def _convert_integers_to_ids[ArrayT: (Array, HostArray)](integers: ArrayT) -> ArrayT:
    if integers.dtype.itemsize == 8:  # Mix in the high 32 bits, which the cast would discard.
        integers = integers + (abs(integers) >> 32) * 0x61C88647
    return integers.astype(np.uint32)
