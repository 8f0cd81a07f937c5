"""Aligns labelled arguments to one order, without dropping or inserting rows.

The first argument that has labels on an axis sets its order. An unlabelled argument is left
unchanged, unless it could follow either of two orders (`unlabelled_checks.py`). xarray dimensions
are aligned first (`dimensions.py`), then the columns of frames (`frames.py`). pandas rows are only
checked (`rows.py`).
"""

import sys

from jmae._base.third_party_types import (
    ThirdPartyObject,
    is_dask_frame,
    is_frame,
    is_library_instance,
    is_pandas,
    is_xarray,
)
from jmae._inputs.dimensions import DimensionAligner
from jmae._inputs.frames import ColumnAligner
from jmae._inputs.rows import check_index_keys, check_rows
from jmae._inputs.unlabelled_checks import check_unlabelled_arguments
from jmae._labels.axes import has_labels

type Arguments = dict[str, ThirdPartyObject]
_PAIR_NAMES = ("preds", "target")
_DATA_NAMES = (*_PAIR_NAMES, "mask", "weights")  # Any other argument is a key.


def align_arguments(arguments: Arguments) -> Arguments:
    """Aligns `preds`, `target` and the other `arguments`, which broadcast to them."""
    if not any(map(has_labels, arguments.values())):
        return arguments
    arguments = load_frames(arguments)
    aligned = dict(arguments)
    arrays, dimension_aligner = _convert_to_data_arrays(arguments), DimensionAligner()
    for name, array in arrays.items():
        first_name = next(iter(arrays))
        reference_name = (
            first_name if first_name in _PAIR_NAMES else max(arrays, key=lambda x: arrays[x].ndim)
        )
        dims = arrays[reference_name].dims
        if set(array.dims) - set(dims) or (name in _PAIR_NAMES and array.ndim != len(dims)):
            raise ValueError(
                f"{name} has the dimensions {array.dims}, but {reference_name} has {dims}. Use "
                "rename, sel or broadcast_like, so that they match by name."
            )
        aligned[name] = dimension_aligner.align_array(name, array, dims)

    has_frames = any(map(is_frame, aligned.values()))
    if has_frames:
        column_aligner = ColumnAligner()
        for name, value in aligned.items():
            if name in ("mask", "weights") and is_library_instance(value, "pandas", "Series"):
                aligned[name] = column_aligner.align_series(name, value, aligned)
            else:
                aligned[name] = column_aligner.align_frame(name, value)
    check_rows(aligned)
    index_keys = {
        name: key
        for name, key in aligned.items()
        if name not in _DATA_NAMES and is_library_instance(key, "pandas", "Index")
    }
    if index_keys:
        check_index_keys(index_keys, aligned)
    if arrays or has_frames:  # Only xarray arrays and frames are reordered.
        unaligned = arguments | arrays
        pair = {name: unaligned[name] for name in _PAIR_NAMES}
        references = _filter_labelled(pair) or _filter_labelled(unaligned)
        check_unlabelled_arguments(
            references, {name: x for name, x in unaligned.items() if name not in references}
        )
    return aligned


def check_shared_arguments(data: Arguments, shared: Arguments) -> None:
    """Checks that no unlabelled `shared` argument could follow two different orders in `data`.

    `data` holds the `preds` or `target` of several states, which all receive `shared`.
    """
    unaligned = data | shared
    unaligned |= _convert_to_data_arrays(unaligned)
    check_unlabelled_arguments(
        _filter_labelled({name: unaligned[name] for name in data}),
        {x: unaligned[x] for x in shared},
    )


def align_samples(arguments: Arguments) -> Arguments:
    """Aligns `arguments` that share a first axis. Other dimensions and columns may differ."""
    if not any(map(has_labels, arguments.values())):
        return arguments
    arguments = load_frames(arguments)
    aligned = dict(arguments)
    arrays, dimension_aligner = _convert_to_data_arrays(arguments), DimensionAligner()
    widest_first = sorted(arrays.values(), key=lambda array: -array.ndim)
    for name, array in arrays.items():
        sample_dims = next(iter(arrays.values())).dims[:1]
        reference = next(other for other in widest_first if set(array.dims) <= set(other.dims))
        aligned[name] = dimension_aligner.align_array(
            name, array, tuple(dict.fromkeys(sample_dims + reference.dims))
        )

    if any(map(is_frame, aligned.values())):
        aligner_by_width: dict[tuple[int, ...], ColumnAligner] = {}
        for name, value in aligned.items():
            if has_labels(value):
                column_aligner = aligner_by_width.setdefault(value.shape[1:2], ColumnAligner())
                aligned[name] = column_aligner.align_frame(name, value)
    check_rows(aligned)
    check_unlabelled_arguments(_filter_labelled(arguments | arrays), arguments | arrays)
    return aligned


def _filter_labelled(arguments: Arguments) -> Arguments:
    return {name: value for name, value in arguments.items() if has_labels(value)}


def load_frames[Key](arguments: dict[Key, ThirdPartyObject]) -> dict[Key, ThirdPartyObject]:
    """Computes all dask frames in `arguments` in one pass, to make their labels available."""
    if "dask.dataframe" not in sys.modules:
        return arguments
    dask_frames = {name: value for name, value in arguments.items() if is_dask_frame(value)}
    if not dask_frames:
        return arguments
    frames = sys.modules["dask"].compute(*dask_frames.values())
    return arguments | dict(zip(dask_frames, frames, strict=True))


def _convert_to_data_arrays(arguments: Arguments) -> Arguments:
    """Returns the xarray `arguments` as DataArrays.

    A pandas object is included if all of its axes are named after their dimensions.
    """
    if not any(map(is_xarray, arguments.values())):
        return {}
    xarray = sys.modules["xarray"]
    dims = {dim for x in arguments.values() if isinstance(x, xarray.DataArray) for dim in x.dims}
    arrays = {}
    for name, value in arguments.items():
        if isinstance(value, xarray.DataArray):
            arrays[name] = value
        elif is_xarray(value) or (is_pandas(value) and {x.name for x in value.axes} <= dims):
            arrays[name] = xarray.DataArray(value)
    return arrays
