"""Flattens trees of states, and splits the arguments among them. One state is a one-leaf tree."""

import functools
from collections.abc import Callable, Hashable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef, keystr

from jmae._base.batch import Inputs
from jmae._base.errors import SINGLE_CALL_HINT, describe_value, prefix_errors
from jmae._base.third_party_types import ThirdPartyObject, is_table
from jmae._state.bootstrap import Bootstrap
from jmae._state.state import State, get_metadata

type PyTree = Any

_ARRAY_TYPES = np.ndarray, Array
_LEAF_STRUCTURE = jax.tree.structure(0)
_PYTHON_SCALAR_TYPES = int, float, complex, Decimal, str


class FlattenedStates(NamedTuple):
    """The states of a tree, in order."""

    paths: tuple[str, ...]  # Such as "['val']['energy']", or "" for a single state.
    states: list[State]
    structure: PyTreeDef


def flatten_states(tree: PyTree, tree_name: str = "state") -> FlattenedStates:
    """Flattens a `tree` of states, and raises TypeError if it has any other leaf, or none.

    `tree_name` is the public parameter that holds `tree`, for error messages.
    """
    if isinstance(tree, State):
        return FlattenedStates(("",), [tree], _LEAF_STRUCTURE)
    leaves, structure = jax.tree.flatten(tree, _is_state_or_state_dict)
    if not leaves:
        raise _make_not_state_error(tree_name, tree)
    paths = _get_key_paths(structure)
    for path, leaf in zip(paths, leaves, strict=True):
        if not isinstance(leaf, State):
            _reject_adapters(tree, tree_name)
            raise _make_not_state_error(tree_name + path, leaf)
    return FlattenedStates(paths, leaves, structure)


@functools.lru_cache
def _get_key_paths(structure: PyTreeDef) -> tuple[str, ...]:
    index_tree = structure.unflatten(range(structure.num_leaves))
    return tuple(keystr(path) for path, _ in jax.tree.leaves_with_path(index_tree))


def _is_state_or_state_dict(node: object) -> bool:
    if isinstance(node, dict) and len(node) == 3 and "sum" in node and "count" in node:
        has_residue = any(str(key).startswith("residue") for key in node)
        return has_residue and not isinstance(node["sum"], State)
    return isinstance(node, State)


def _reject_adapters(tree: PyTree, tree_name: str) -> None:
    def has_state(node: object) -> bool:
        return not isinstance(node, State) and isinstance(getattr(node, "state", None), State)

    for path, node in jax.tree.leaves_with_path(tree, has_state):
        if has_state(node) and not any(map(is_result, jax.tree.leaves(node, is_result))):
            raise TypeError(
                f"{tree_name}{keystr(path)} is a {type(node).__name__}, which holds a jmae.State. "
                "Pass its .state."
            )


def _make_not_state_error(argument: str, leaf: object) -> TypeError:
    if _is_state_or_state_dict(leaf):
        hint = (
            "A checkpoint restored with no template is a dict d. Pass jmae.State(**d) for an MAE "
            "with no names, or else metric.init()._replace(**d)."
        )
    else:
        hint = f"Start with jmae.init(). {SINGLE_CALL_HINT}"
    return TypeError(f"{argument} must be a jmae.State, but is {describe_value(leaf)}. {hint}")


def map_states(
    function: Callable[..., Any], tree: PyTree, *others: PyTree, tree_name: str = "state"
) -> PyTree:
    """Maps like `jax.tree.map`, with states as leaves. An error names the state's key path."""
    paths, states, structure = flatten_states(tree, tree_name)
    results = []
    for path, *leaves in zip(paths, states, *map(structure.flatten_up_to, others), strict=True):
        with prefix_errors(path, tree_name):
            results.append(function(*leaves))
    return structure.unflatten(results)


def is_result(node: object) -> bool:
    """Returns whether `node` is one result: a state, or a bootstrap, which holds two states."""
    return isinstance(node, State | Bootstrap)


def is_python_list(value: object) -> bool:
    """Returns whether `value` is a list or tuple of Python scalars: data, not a tree of arrays."""
    if not isinstance(value, list | tuple) or type(value) not in (list, tuple):
        return False
    return all(isinstance(x, _PYTHON_SCALAR_TYPES) or is_python_list(x) for x in value)


def split_inputs(inputs: Inputs, states: PyTree) -> list[Inputs]:
    """Returns one `Inputs` for each state in the tree `states`."""
    results = jax.tree.leaves(states, is_result)
    if any(isinstance(result, Bootstrap) for result in results):
        raise TypeError(
            "state must contain only jmae.State objects, but got a bootstrap. Add data to it with "
            "jmae.bootstrap.update."
        )
    values_per_field = []
    for name, value in zip(Inputs._fields, inputs, strict=True):
        is_one_array = value is None or isinstance(value, _ARRAY_TYPES)
        values_per_field.append(
            [value] * len(results) if is_one_array else _split_data(name, value, states)
        )
    return list(map(Inputs, *values_per_field))


def _split_data(name: str, value: PyTree, states: PyTree) -> list[Any]:
    """Returns the array argument `value` for each state. A non-tree applies to every state."""
    if states is None:
        return []
    if name == "groups" and _holds_named_groups(value, states):
        return [value if _get_group_names(x) else None for x in flatten_states(states).states]
    if isinstance(value, list | tuple):
        _reject_ambiguous_list(name, value, states)
    is_tree = type(value) is type(states) or isinstance(value, Mapping)
    pairs = (
        _pair_with_children(name, value, states)
        if is_tree
        else _broadcast_to_children(value, states)
    )
    value_per_state = []
    for subtree, child in pairs:
        value_per_state += (
            [subtree] if isinstance(child, State) else _split_data(name, subtree, child)
        )
    return value_per_state


def _get_group_names(state: State) -> set[Hashable]:
    return {axis.name for axis in get_metadata(state).layout.groups} - {None}


def _holds_named_groups(value: ThirdPartyObject, states: PyTree) -> bool:
    """Returns whether `value` is one table of group labels for all `states`, not a tree."""
    if not is_table(value):
        return False
    names_per_state = list(map(_get_group_names, jax.tree.leaves(states, is_result)))
    expected_names = set[Hashable]().union(*names_per_state)
    if not expected_names:
        return False
    if not isinstance(value, Mapping):  # A frame is never a tree.
        return True
    has_every_name = all(name in value and not is_table(value[name]) for name in expected_names)
    if not has_every_name:
        return False
    # A state with no named groups may have its own entry, which it receives only from a tree.
    has_keys_of_states = isinstance(states, Mapping) and set(value) == set(states)
    return all(names_per_state) or not has_keys_of_states


def split_setting(name: str, value: PyTree, states: PyTree) -> list[Any]:
    """Returns the static argument `value` for each result in `states`.

    Only a mapping is treated as a tree, because a tuple may be a value, such as `output_axes`.
    """
    if is_result(states):
        return [value]
    if states is None:
        return []
    is_tree = isinstance(value, Mapping)
    pairs = (
        _pair_with_children(name, value, states)
        if is_tree
        else _broadcast_to_children(value, states)
    )
    return [setting for subtree, child in pairs for setting in split_setting(name, subtree, child)]


def _flatten_one_level(node: PyTree) -> tuple[list[PyTree], PyTreeDef]:
    """Returns the direct children of `node`, and their structure."""
    return jax.tree.flatten(node, lambda child: child is not node)


def _broadcast_to_children(value: object, states: PyTree) -> list[tuple[PyTree, PyTree]]:
    children, _ = _flatten_one_level(states)
    return [(value, child) for child in children]


def _pair_with_children(name: str, value: PyTree, states: PyTree) -> list[tuple[PyTree, PyTree]]:
    """Returns `(subtree of value, child)` for each direct child of `states`."""
    if type(states) is type(value) is dict and states.keys() == value.keys():
        return [(value[key], states[key]) for key in sorted(states)]  # A fast path, in JAX's order.
    children, structure = _flatten_one_level(states)
    if isinstance(value, Mapping) and type(states) is dict:
        value = dict(value)  # Such as an xarray Dataset.
    try:
        return list(zip(structure.flatten_up_to(value), children, strict=True))
    except (TypeError, ValueError):
        expected = ", ".join(name + path for path in flatten_states(states).paths)
        keys = value if isinstance(value, Mapping) else ()
        actual = ", ".join(f"{name}[{key!r}]" for key in keys) or describe_value(value)
        raise ValueError(
            f"{name} must be the same kind of tree as the state, or one value for all of it. "
            f"Expected {expected}, but got {actual}."
        ) from None


def _reject_ambiguous_list(name: str, value: list[Any] | tuple[Any, ...], states: PyTree) -> None:
    """Raises TypeError if `value` could be one array for all `states`, or one entry for each."""
    if type(value) is type(states):
        # As in `weights=[1, 3]` for a list of states.
        is_ambiguous = name not in ("preds", "target") and is_python_list(value)
    else:
        # As in a list of two masks for a dict or tuple of two states.
        holds_arrays = not is_python_list(value)
        holds_lists = isinstance(states, list | tuple) and any(map(is_python_list, value))
        is_ambiguous = len(value) == len(_flatten_one_level(states)[0]) and (
            holds_arrays or holds_lists
        )
    if is_ambiguous:
        raise TypeError(
            f"{name} is a {type(value).__name__}, which could be one array or one entry per state. "
            f"Wrap one array in np.asarray, or give a {type(states).__name__} of arrays."
        )
