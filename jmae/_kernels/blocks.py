"""Chooses the blocks: the short runs of terms that CPUs and GPUs sum in float32.

float32 is too imprecise for a long sum, and float64 is too slow for every term. So each block is
summed as the batch is read, and only the blocks' sums are added in float64.
"""

from typing import NamedTuple

from jax import Array

from jmae._base.arguments import Axes, Shape


class Block(NamedTuple):
    """A block spans all of `whole_axes`, and `width` elements of any `split_axis`."""

    whole_axes: Axes
    split_axis: int | None = None
    width: int = 1

    def split_array(self, array: Array) -> Array:
        """Reshapes `split_axis` into two axes. `width` must divide its size, unless that is 1."""
        assert self.split_axis is not None
        size = array.shape[self.split_axis]
        sizes = (1, 1) if size == 1 else (size // self.width, self.width)
        return array.reshape(
            *array.shape[: self.split_axis], *sizes, *array.shape[self.split_axis + 1 :]
        )

    def renumber_axes(self, axes: Axes) -> Axes:
        """Returns `axes` as numbered after `split_array`. `split_axis` maps to its inner axis."""
        assert self.split_axis is not None
        return tuple(axis if axis < self.split_axis else axis + 1 for axis in axes)


def choose_block(shape: Shape, summed_axes: Axes, max_size: int) -> Block:
    """Returns the block of the innermost `max_size` or fewer elements of `summed_axes`."""
    whole_axes: Axes = ()
    remaining_size = max_size
    for axis in reversed(summed_axes):
        if shape[axis] > remaining_size:
            # A width that divides the axis leaves no partial block.
            divisors = (
                width
                for width in range(remaining_size, remaining_size // 2, -1)
                if shape[axis] % width == 0
            )
            return Block(whole_axes, axis, next(divisors, remaining_size))
        whole_axes += (axis,)
        remaining_size //= shape[axis]
    return Block(whole_axes)
