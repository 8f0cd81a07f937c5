"""The benchmarked forms of MAE, and the `jnp` code that a user would write for each."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

import jmae


@dataclasses.dataclass(frozen=True)
class Case:
    """One form of MAE.

    The -1 in `shape` is replaced by the length that gives the requested number of elements.
    `mask_axes`, `weight_axes` and `group_axes` are the axes along which `mask`, `weights` and
    `groups` vary. None omits that argument.
    """

    name: str
    shape: tuple = (-1,)
    dtype: str = "float32"
    retained_axes: tuple = ()
    mask_axes: tuple | None = None
    weight_axes: tuple | None = None
    group_axes: tuple | None = None
    num_groups: int | None = None
    skip_missing: bool = False

    @property
    def output_shape(self):
        return tuple(self.shape[axis] for axis in self.retained_axes)

    @property
    def static_options(self):
        """The static keyword arguments of `update`, without those that a user would omit."""
        options = {"skip_missing": True} if self.skip_missing else {}
        rank = len(self.shape)
        is_trailing = self.retained_axes == tuple(range(rank - len(self.retained_axes), rank))
        return options if is_trailing else options | {"output_axes": self.retained_axes}

    def make_abstract_arrays(self, size, device_count=1):
        """Returns a `ShapeDtypeStruct` for each array argument, for about `size` elements.

        The length of axis 0 is a multiple of `device_count`.
        """
        row_count = max(1, size // -math.prod(self.shape))
        shape = [row_count if length == -1 else length for length in self.shape]
        shape[0] += -shape[0] % device_count
        all_axes = range(len(shape))
        axes_and_dtypes = {
            "preds": (all_axes, self.dtype),
            "target": (all_axes, self.dtype),
            "mask": (self.mask_axes, "bool"),
            "weights": (self.weight_axes, "float32"),
            "groups": (self.group_axes, "int32"),
        }
        return {
            name: jax.ShapeDtypeStruct([shape[i] if i in axes else 1 for i in all_axes], dtype)
            for name, (axes, dtype) in axes_and_dtypes.items()
            if axes
        }

    def make_arrays(self, size):
        """Returns seeded random arrays of about `size` elements, on the default device."""
        return _generate_arrays(self, size)

    def init_state(self, statistic="mae"):
        return jmae.init(self.output_shape, num_groups=self.num_groups, statistic=statistic)

    def compute_float64_mae(self, arrays):
        """Returns the MAE of `arrays` by `update_with_jnp` in float64.

        The arrays are processed in 16 slices, so that the float64 temporaries fit in memory.
        """
        axis = self.shape.index(-1)
        length, totals = arrays["preds"].shape[axis], (0, 0)
        slice_length = math.ceil(length / 16)
        with jax.enable_x64():
            update_totals = jax.jit(functools.partial(self.update_with_jnp, dtype=jnp.float64))
            for start in range(0, length, slice_length):
                index = (*[slice(None)] * axis, slice(start, start + slice_length))
                batch = {
                    name: array[index] if array.shape[axis] == length else array
                    for name, array in arrays.items()
                }
                totals = update_totals(totals, **batch)
            return jax.device_get(totals[0] / totals[1])

    def update_with_jnp(
        self,
        totals,
        preds,
        target,
        mask=None,
        weights=None,
        groups=None,
        dtype=jnp.float32,
        compute_terms=jnp.abs,
    ):
        """Adds a batch to `totals`, a (sum, count) pair, with `jnp` alone.

        As in jmae, a NaN in a masked or zero-weight element does not affect the result.
        """
        terms = compute_terms(preds.astype(dtype) - target.astype(dtype))
        summed_axes = tuple(axis for axis in range(terms.ndim) if axis not in self.retained_axes)
        if self.skip_missing:
            mask = ~jnp.isnan(target)
        if weights is not None:
            weights = weights if mask is None else jnp.where(mask, weights, 0)
            terms = jnp.where(weights != 0, terms * weights, 0)
        elif mask is not None:
            terms, weights = jnp.where(mask, terms, 0), mask
        weights = jnp.ones((1,) * terms.ndim) if weights is None else weights
        if groups is None:
            repeat_count = math.prod(terms.shape[i] for i in summed_axes if weights.shape[i] == 1)
            total, count = terms.sum(summed_axes), weights.sum(summed_axes, dtype) * repeat_count
        else:
            inner_axes = tuple(axis for axis in summed_axes if axis not in self.group_axes)
            group_ids, row_shape = groups.ravel(), (-1, *self.output_shape)
            total, count = (
                jax.ops.segment_sum(
                    array.sum(inner_axes, dtype).reshape(row_shape), group_ids, self.num_groups
                )
                for array in (terms, jnp.broadcast_to(weights, terms.shape))
            )
        return totals[0] + total, totals[1] + count


@jax.jit(static_argnums=(0, 1))
def _generate_arrays(case, size):
    arrays = {}
    for seed, (name, abstract_array) in enumerate(case.make_abstract_arrays(size).items()):
        uniform = jax.random.uniform(jax.random.key(seed, impl="rbg"), abstract_array.shape)
        scale = {"weights": 1, "groups": case.num_groups}.get(name, 200)
        values = uniform < 0.8 if name == "mask" else uniform * scale
        if name == "target" and case.skip_missing:
            values = jnp.where(values % 1 < 0.1, jnp.nan, values)
        arrays[name] = values.astype(abstract_array.dtype)
    return arrays


def make_grouped_case(num_groups):
    """Returns the case of a 1-D batch with a group id for each element."""
    return Case(f"{num_groups:,} groups", group_axes=(0,), num_groups=num_groups)


def make_multi_output_case(num_outputs):
    """Returns the case of a 2-D batch whose last axis, of length `num_outputs`, is retained."""
    return Case(f"{num_outputs:,} outputs", (-1, num_outputs), retained_axes=(1,))


STATISTICS = ("mae", "rmse", "bias")
NO_OPTIONS = Case("float32")
MASK = Case("mask", mask_axes=(0,))
OUTPUTS = make_multi_output_case(3)
GROUPS = make_grouped_case(16)
LATITUDE = Case("latitude weights", (-1, 6, 5, 91, 180), retained_axes=(1, 2), weight_axes=(3,))
FULL_WEIGHTS = Case("full weights", weight_axes=(0,))

FORMS = [
    NO_OPTIONS,
    Case("bfloat16", dtype="bfloat16"),
    Case("uint8", dtype="uint8"),
    Case("rank 3, narrow last axis", (-1, 211, 3)),
    Case("rank 5", (3, -1, 11, 29, 37)),
    *map(make_multi_output_case, (777, 50_021, 2, 3, 8, 31)),
    Case("3 outputs, bfloat16", (-1, 3), "bfloat16", retained_axes=(1,)),
    MASK,
    Case("mask, bfloat16", dtype="bfloat16", mask_axes=(0,)),
    Case("mask, uint8 images", (-1, 97, 131, 3), "uint8", mask_axes=(0, 1, 2)),
    Case("per-sample mask", (-1, 419), mask_axes=(0,)),
    Case("per-sample mask, 3 outputs", (-1, 3), retained_axes=(1,), mask_axes=(0,)),
    Case("padded sequences, 7 outputs", (-1, 150, 7), retained_axes=(2,), mask_axes=(0, 1)),
    Case("skip_missing", skip_missing=True),
    Case("per-sample weights", (-1, 419), weight_axes=(0,)),
    LATITUDE,
    FULL_WEIGHTS,
    Case("mask and full weights", mask_axes=(0,), weight_axes=(0,)),
    *map(make_grouped_case, (2, 16, 21, 32, 1024)),
    Case("16 groups and a mask", mask_axes=(0,), group_axes=(0,), num_groups=16),
    Case(
        "16 groups of rows, 3 outputs", (-1, 3), retained_axes=(1,), group_axes=(0,), num_groups=16
    ),
    Case("100 groups of long rows", (-1, 419), group_axes=(0,), num_groups=100),
]
