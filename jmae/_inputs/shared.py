"""Loads and checks the arguments that the batches of a tree of states share."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from jmae._base.batch import Inputs
from jmae._base.third_party_types import ThirdPartyObject, get_column_names, is_dask_frame, is_table
from jmae._inputs.align import Arguments, check_shared_arguments, load_frames
from jmae._inputs.layout_matching import get_keys_by_expression
from jmae._labels.axes import has_labels


def read_shared_inputs(
    inputs_per_state: Sequence[Inputs], paths: Sequence[str]
) -> Sequence[Inputs]:
    """Loads each dask frame once, and checks the unlabelled arguments that states share."""
    data = {id(array): array for inputs in inputs_per_state for array in inputs[:2]}
    if len(inputs_per_state) == 1 or not any(map(has_labels, data.values())):
        return inputs_per_state
    if any(map(is_dask_frame, data.values())):
        inputs_per_state = load_inputs(inputs_per_state)
    if len({(id(inputs.preds), id(inputs.target)) for inputs in inputs_per_state}) > 1:
        _check_arguments_across_states(dict(zip(paths, inputs_per_state, strict=True)))
    return inputs_per_state


def load_inputs(inputs_per_state: Sequence[Inputs]) -> Sequence[Inputs]:
    """Loads all dask frames in one pass. Arguments that were the same object remain so."""
    if "dask.dataframe" not in sys.modules:
        return inputs_per_state
    arguments = {id(argument): argument for inputs in inputs_per_state for argument in inputs}
    dask_frames = {
        id(x): x for value in arguments.values() for x in list_arrays(value) if is_dask_frame(x)
    }
    if not dask_frames:
        return inputs_per_state
    frames = load_frames(dask_frames)
    loaded = {key: map_arrays(lambda x: frames.get(id(x), x), x) for key, x in arguments.items()}
    return [
        Inputs._make(loaded[id(argument)] for argument in inputs) for inputs in inputs_per_state
    ]


def map_arrays(function: Callable[[object], object], data: object) -> ThirdPartyObject:
    """Maps `function` over nested mappings.

    Unlike `jax.tree.map`, it treats a list as one array, and preserves a dict's order.
    """
    if isinstance(data, Mapping):
        return {key: map_arrays(function, child) for key, child in data.items()}
    return function(data)


def list_arrays(data: object) -> list[object]:
    if isinstance(data, Mapping):
        return [array for child in data.values() for array in list_arrays(child)]
    return [data]


def _check_arguments_across_states(inputs_by_path: Mapping[str, Inputs]) -> None:
    """Checks each shared argument against the data of all the states that receive it."""
    arguments: dict[int, tuple[str, ThirdPartyObject]] = {}
    paths_by_id: dict[int, list[str]] = defaultdict(list)
    for path, inputs in inputs_by_path.items():
        for name, value in inputs._asdict().items():
            arguments[id(value)] = name, value
            paths_by_id[id(value)].append(path)

    shared_by_paths: dict[tuple[str, ...], Arguments] = defaultdict(dict)
    for value_id, (name, value) in arguments.items():
        if value is not None and len(paths_by_id[value_id]) > 1:
            shared_by_paths[tuple(paths_by_id[value_id])] |= _split_group_columns(name, value)
    for paths, shared in shared_by_paths.items():
        preds = {f"preds{path}": inputs_by_path[path].preds for path in paths}
        targets = {f"target{path}": inputs_by_path[path].target for path in paths}
        for data in (preds, targets):
            check_shared_arguments(data, shared)


def _split_group_columns(name: str, value: ThirdPartyObject) -> Arguments:
    if name != "groups" or not is_table(value):
        return {name: value}
    return get_keys_by_expression(
        value, value if isinstance(value, Mapping) else get_column_names(value)
    )
