"""One state's batch, with the properties of the state that are needed to read it."""

import functools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jmae._base.arguments import Options, Shape
from jmae._base.arrays import DType
from jmae._base.batch import Inputs
from jmae._base.errors import prefix_errors
from jmae._base.tiling import LazyArray
from jmae._labels.axes import has_labels
from jmae._state.layout import UNNAMED_LAYOUT, Layout
from jmae._state.metadata import DEFAULT_METADATA, Settings, StateMetadata
from jmae._state.state import State, get_metadata
from jmae._totals.unpacked_state import check_leaves

# The label indices of keys already looked up, by `id(key)`, as alignment may replace a key.
type KnownIndices = Mapping[int, LazyArray]
NO_KNOWN_INDICES: KnownIndices = {}


class UpdateRequest(NamedTuple):
    inputs: Inputs
    options: Options
    shape: Shape
    dtype: DType
    layout: Layout = UNNAMED_LAYOUT
    path: str = ""  # The state's key path, for errors.
    known_indices: KnownIndices = NO_KNOWN_INDICES

    def get_batch_key(self) -> Hashable:
        """Returns a key that is equal for requests that differ only in their statistic or path."""
        *options, _statistic = self.options
        return *map(id, self.inputs), *options, self.shape, self.dtype, self.layout


def make_request(
    state: State,
    inputs: Inputs,
    options: Options,
    path: str = "",
    known_indices: KnownIndices = NO_KNOWN_INDICES,
) -> UpdateRequest:
    """Combines `inputs` and `options` with the statistic, settings and layout of `state`.

    The layout is used only if its shape is exactly that of the state.
    """
    metadata, shape, dtype = get_metadata(state), state.sum.shape, state.sum.dtype
    layout = metadata.layout if metadata.layout.shape == shape else UNNAMED_LAYOUT
    if dtype != np.float32:  # The state may have been cast, or restored to NumPy.
        with prefix_errors(path):
            check_leaves(state)
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if layout is not metadata.layout and shape and any(map(has_labels, inputs[:2])):
        raise ValueError(
            f"Can't match labelled data to state{path}, as its shape {shape} is not that of its "
            f"names, {metadata.layout.shape}. Use jmae.select instead of indexing its leaves."
        )
    if metadata is not DEFAULT_METADATA:
        options = _resolve_options(
            metadata.statistic, metadata.settings, options, len(layout.groups), path
        )
    return UpdateRequest(inputs, options, shape, dtype, layout, path, known_indices)


@functools.lru_cache(maxsize=1024)  # No argument holds labels, which the cache would keep alive.
def _resolve_options(
    statistic: str, settings: Settings, options: Options, group_axis_count: int, path: str
) -> Options:
    with prefix_errors(path):
        resolved_options = StateMetadata(statistic, settings=settings).resolve_options(options)
    return resolved_options._replace(group_rank=group_axis_count or 1)
