"""Processes host arrays in tiles, so that NumPy's temporaries stay in the CPU cache.

As for `mask`, arrays of a lower rank align with the leading axes, and axes of size 1 broadcast.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jmae._base import heap
from jmae._base.arrays import HostArray

TILE_SIZE = 2**16  # The default number of elements in a tile.
_MAX_UNTRIMMED_SIZE = 2**13  # Up to this many elements, glibc doesn't release the temporaries.
_ALIGNMENT = 64  # On the CPU, JAX shares memory with this alignment instead of copying it.
_FULL_SLICE = slice(None)

type Tile = tuple[slice, ...]


class LazyArray:
    """An elementwise `function` of host `arrays`, which is evaluated one tile at a time."""

    def __init__(
        self, dtype: DTypeLike, function: Callable[..., HostArray], *arrays: "HostOrLazyArray"
    ) -> None:
        self.dtype, self.function, self.arrays = np.dtype(dtype), function, arrays
        self.shape: tuple[int, ...] = arrays[0].shape
        for array in arrays[1:]:
            if array.shape != self.shape:
                sizes = itertools.zip_longest(self.shape, array.shape, fillvalue=1)
                self.shape = tuple(b if a == 1 else a for a, b in sizes)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return copy_host_array(self.dtype if dtype is None else dtype, self)


type HostOrLazyArray = HostArray | LazyArray


def iterate_tiles(
    shape: Sequence[int], strides: Sequence[int] | None = None, max_size: int = TILE_SIZE
) -> Iterator[Tile]:
    """Yields tiles of at most `max_size` elements that cover `shape`.

    Each tile is contiguous in an array with `strides`, or in a C-ordered array if `strides` is
    None.
    """
    if math.prod(shape) > _MAX_UNTRIMMED_SIZE:
        heap.retain_freed_memory()
    if 0 < math.prod(shape) <= max_size:
        yield (_FULL_SLICE,) * len(shape)
        return
    innermost_first = list(reversed(range(len(shape))))
    if strides is not None:
        innermost_first.sort(key=lambda axis: abs(strides[axis]) or math.inf)
    slices_by_axis, remaining_size = {}, max_size
    for axis in innermost_first:
        size = shape[axis]
        width = max(1, min(size, remaining_size))
        slices_by_axis[axis] = [slice(start, start + width) for start in range(0, size, width)]
        remaining_size //= max(1, size)
    _reservation = heap.reserve_heap_memory()
    yield from itertools.product(*(slices_by_axis[axis] for axis in range(len(shape))))


def read_tile(array: HostOrLazyArray, tile: Tile) -> HostArray:
    """Returns the elements of `array` in `tile`, with one axis for each slice of `tile`."""
    if isinstance(array, LazyArray):
        return array.function(*[read_tile(operand, tile) for operand in array.arrays])
    if array.ndim == len(tile) and 1 not in array.shape:
        return array[tile] if tile else array
    index: list[Any] = [
        _FULL_SLICE if size == 1 else axis_slice
        for axis_slice, size in zip(tile, array.shape, strict=False)
    ]
    return array[*index, ..., *(np.newaxis,) * (len(tile) - array.ndim)]


def copy_host_array(dtype: DTypeLike, array: HostOrLazyArray) -> HostArray:
    """Returns a private copy of `array` in `dtype`, which JAX may read asynchronously."""
    shape = array.shape
    if math.prod(shape) <= TILE_SIZE:
        values = (
            read_tile(array, (_FULL_SLICE,) * len(shape)) if isinstance(array, LazyArray) else array
        )
        return np.array(values, dtype)
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    aligned_offset = -buffer.ctypes.data % _ALIGNMENT
    result: HostArray = np.ndarray(shape, dtype, buffer, offset=aligned_offset)
    for tile in iterate_tiles(shape):
        result[tile] = read_tile(array, tile)
    return result
