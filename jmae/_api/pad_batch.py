"""`pad_batch`, which pads a short batch to the size that a step was compiled for."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmae._base.arguments import check_positive_size
from jmae._base.arrays import AnyArray
from jmae._base.third_party_types import is_library_instance
from jmae._inputs.align import align_samples
from jmae._inputs.read import read_array
from jmae._inputs.trees import PyTree, is_python_list
from jmae._labels.axes import has_labels


def pad_batch(batch: PyTree, size: int) -> tuple[PyTree, AnyArray]:
    """Pads axis 0 of every array in a batch with zeros, so that a jitted step is not recompiled.

    Args:
        batch: An array, a list of numbers, a labelled container, or a pytree of those. All must
            have the same length on axis 0. Labelled data is aligned with the first array.
        size: The length of axis 0 after padding.

    Returns:
        A tuple `(padded_batch, mask)`. `padded_batch` has the structure of `batch`, with unlabelled
        arrays of length `size` and of the original dtypes. Host data stays on the host, and JAX
        arrays stay on their devices. `mask` is a boolean array of shape `(size,)` that is True for
        the original rows, to pass to `update`. It is a JAX array if all the arrays are.

    Raises:
        TypeError: If `size` is not an int that is known before tracing.
        ValueError: If `size` is below 1 or below the batch's length, or if the arrays differ in
            length or in labels.

    Example:
        >>> jmae.pad_batch({"y": np.array([5, 7])}, 3)
        ({'y': array([5, 7, 0])}, array([ True,  True, False]))
    """
    size = check_positive_size("size", size)
    batch = jax.tree.map(
        lambda leaf: dict(leaf) if _is_dataset(leaf) else leaf, batch, is_leaf=_is_leaf
    )
    leaves_with_paths, structure = jax.tree.flatten_with_path(batch, _is_leaf)
    leaves_by_name = align_samples(
        {"batch" + jax.tree_util.keystr(path): leaf for path, leaf in leaves_with_paths}
    )
    arrays = [read_array(name, leaf) for name, leaf in leaves_by_name.items()]
    leading_shapes = {array.shape[:1] for array in arrays}
    if len(leading_shapes) != 1 or leading_shapes == {()}:
        shapes = {name: array.shape for name, array in zip(leaves_by_name, arrays, strict=True)}
        raise ValueError(
            f"batch must hold arrays that share a first axis, but has the shapes {shapes}. Pass "
            "only the arrays that have one row per sample."
        )
    row_count = len(arrays[0])
    if row_count > size:
        raise ValueError(
            f"batch has {row_count} rows, more than size={size}. Split batch, or increase size."
        )

    mask: AnyArray = np.arange(size) < row_count
    if all(isinstance(array, Array) for array in arrays):
        mask = jax.device_put(mask)
    return jax.tree.unflatten(structure, [_pad_array(array, size) for array in arrays]), mask


def _is_dataset(value: object) -> bool:
    return is_library_instance(value, "xarray", "Dataset")


def _is_leaf(value: object) -> bool:
    # Some libraries register xarray's types as pytree nodes, and flattening would drop the labels.
    return is_python_list(value) or has_labels(value) or _is_dataset(value)


def _pad_array(array: AnyArray, size: int) -> AnyArray:
    padded_array: AnyArray
    if isinstance(array, Array):
        padded_array = _pad_on_device(array, size)
    else:
        zeros = np.zeros_like(array, shape=(size - len(array), *array.shape[1:]), subok=False)
        namespace = np.ma if np.ma.isMaskedArray(array) else np
        padded_array = namespace.concatenate([array, zeros])
    return padded_array


@jax.jit(static_argnums=1, inline=True)
def _pad_on_device(array: Array, size: int) -> Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):  # `jnp.pad` takes only numeric dtypes.
        key_data = _pad_on_device(jax.random.key_data(array), size)
        return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(array))
    return jnp.pad(array, [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1))
