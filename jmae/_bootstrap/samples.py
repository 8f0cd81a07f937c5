"""A bootstrap's batch, and its padding.

JAX generates the draws, so host data must be passed to a jitted function. It is padded to one of
two lengths per power of two, so that batches of arbitrary lengths cause few compilations.
"""

from typing import Any, NamedTuple

import numpy as np

from jmae._base.arrays import AnyArray
from jmae._base.batch import JitInputs, extend_shape


class Samples(NamedTuple):
    """A batch, with the array that seeds its draws: either `cluster_ids` or `target`."""

    jit_inputs: JitInputs
    target: AnyArray | None
    cluster_ids: AnyArray | None
    is_valid: AnyArray | None = None  # False for a sample that is padding.


def pad_samples(samples: Samples) -> Samples:
    """Pads host data along axis 0. The padding is masked, and changes no other sample's draws."""
    jit_inputs, target, cluster_ids, _ = samples
    shape = jit_inputs.preds.shape
    if 0 in shape:
        return samples
    rank, length, padded_length = len(shape), shape[0], _get_padded_length(shape[0])

    def pad_array(array: Any) -> Any:
        if array is None or array.shape[:1] != (length,):  # It may broadcast along axis 0.
            return array
        return np.pad(array, [(0, padded_length - length)] + [(0, 0)] * (array.ndim - 1))

    *arrays, output_order = jit_inputs
    jit_inputs = JitInputs(*map(pad_array, arrays), order=output_order)  # type: ignore[misc]
    is_valid = (np.arange(padded_length) < length).reshape(extend_shape((padded_length,), rank))
    present = is_valid
    if jit_inputs.present is not None:
        present_shape = extend_shape(jit_inputs.present.shape, rank)
        present = is_valid & jit_inputs.present.reshape(present_shape)
    jit_inputs = jit_inputs._replace(present=present)
    return Samples(jit_inputs, pad_array(target), pad_array(cluster_ids), is_valid)


def _get_padded_length(length: int) -> int:
    """Rounds `length` up to the next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    power_of_two = 1 << (length - 1).bit_length()
    return 3 * power_of_two // 4 if 4 * length <= 3 * power_of_two else power_of_two
