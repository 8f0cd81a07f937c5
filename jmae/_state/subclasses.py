"""Subclasses of a named tuple that hold static data, such as a state's metadata.

JAX treats any named tuple as a pytree, and preserves its class through `jit`, `scan`, `pmap` and
`shard_map`. A class attribute therefore survives those transforms, at no cost per call.
"""

import copyreg
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

_LOCK = threading.Lock()  # Stops two threads from creating two classes for the same static data.
_SUBCLASS_CACHE: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


class _StaticDataMeta(type):
    """The subclasses' metaclass. pickle can't import them by name, so it uses `_reduce_class`."""

    _reduce_class: Callable[[], tuple[Callable[..., Any], tuple[Any, ...]]]

    def __repr__(cls) -> str:
        return f"<class '{cls.__module__}.{cls.__name__}'>"


copyreg.pickle(_StaticDataMeta, lambda subclass: subclass._reduce_class())


def make_subclass[TupleT](
    base: type[TupleT],
    static_data: Hashable,
    make_name_and_members: Callable[[], tuple[str, dict[str, Any]]],
) -> type[TupleT]:
    """Returns the subclass of `base` that holds `static_data`.

    Equal `static_data` gives the same class, and so the same pytree type, while that class is
    referenced. `make_name_and_members` is called only to create a new class.
    """
    key = base, static_data
    with _LOCK:
        subclass: type[TupleT] | None = _SUBCLASS_CACHE.get(key)
        if subclass is None:
            name, members = make_name_and_members()
            subclass = _SUBCLASS_CACHE[key] = _create_class(base, static_data, name, members)
    return subclass


def _create_class(base: type, static_data: Hashable, name: str, members: dict[str, Any]) -> Any:
    members |= {"__slots__": (), "__module__": base.__module__, "_static_data": static_data}
    members["__qualname__"] = base.__qualname__  # Orbax requires an identifier here.
    return _StaticDataMeta(name, (base,), members)


def get_static_data(instance_or_class: object, default: Any) -> Any:
    return getattr(instance_or_class, "_static_data", default)


def rename_last_field(get_field_name: Callable[[], str]) -> dict[str, Any]:
    """Returns class members that rename the last field. Its original name remains an alias."""
    return {
        "_fields": _LazyFields(get_field_name),
        "__new__": _create_instance,
        "_replace": _replace_fields,
        "__replace__": _replace_fields,
    }


class _LazyFields:
    """A descriptor that computes `_fields` on first access.

    The name contains a digest of all the labels, which is slow to compute, and only JAX and
    checkpoint libraries read it.
    """

    def __init__(self, get_field_name: Callable[[], str]) -> None:
        self._get_field_name = get_field_name

    def __get__(self, instance: object, subclass: Any) -> tuple[str, ...]:
        *leading_names, base_name = subclass.__base__._fields
        new_name = self._get_field_name()
        setattr(subclass, new_name, getattr(subclass.__base__, base_name))
        subclass._fields = fields = (*leading_names, new_name)  # Overwrites this descriptor.
        return fields


def _create_instance(cls: Any, *values: Any, **fields: Any) -> Any:
    # Without keywords, this must not trigger the computation of `_fields`.
    return cls.__base__.__new__(cls, *values, **(fields and _restore_field_names(cls, fields)))


def _replace_fields(self: Any, **fields: Any) -> Any:
    subclass: Any = type(self)
    return subclass.__base__._replace(self, **_restore_field_names(subclass, fields))


def _restore_field_names(subclass: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns `fields` keyed by the field names of the base class."""
    new_name, base_name = subclass._fields[-1], subclass.__base__._fields[-1]
    return {base_name if name == new_name else name: value for name, value in fields.items()}


def disable_tuple_operators[ClassT: type](cls: ClassT) -> ClassT:
    """Makes `*` and ordering comparisons raise. A tuple would repeat itself or compare fields."""

    def reject_multiplication(self: object, other: object) -> NoReturn:
        raise TypeError(
            f"A {cls.__name__} can't be multiplied. To weight data, use update(weights=)."
        )

    def reject_comparison(self: object, other: object) -> NoReturn:
        raise TypeError(
            "States have no order. To select the lowest result and ignore any NaN, use "
            "states[np.nanargmin(jmae.compute(states))]."
        )

    for name in ("__mul__", "__rmul__"):
        setattr(cls, name, reject_multiplication)
    for name in ("__lt__", "__le__", "__gt__", "__ge__"):
        setattr(cls, name, reject_comparison)
    return cls
