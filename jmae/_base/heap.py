"""Prevents glibc from releasing the memory of NumPy's temporaries.

glibc returns freed memory at the top of its heap to the operating system. Each tile of a batch
would then incur page faults, and take up to ten times as long.
"""

import functools

import numpy as np

_BLOCK_BYTES = 2**15  # glibc allocates a block this small from its heap.
_RESERVED_BYTES = 5 * 2**20  # Enough for the temporaries of one tile.


@functools.cache
def retain_freed_memory() -> None:
    """Frees one large block, which raises glibc's dynamic trim threshold to at least its size."""
    np.empty(2**24, np.uint8)


def reserve_heap_memory() -> object:
    """Returns an allocation that keeps glibc from trimming the free heap below it while it lives.

    dask's workers need this, because they set MALLOC_TRIM_THRESHOLD_, which disables the dynamic
    threshold.
    """
    blocks = [np.empty(_BLOCK_BYTES, np.uint8) for _ in range(_RESERVED_BYTES // _BLOCK_BYTES)]
    return blocks[-1]
