"""Enumerates the public API, for the tests of its docstrings."""

import importlib
import inspect

PUBLIC_MODULES = ["jmae", "jmae.bootstrap", "jmae.clu", "jmae.keras", "jmae.nnx", "jmae.torch"]


def list_public_objects(module_name):
    """Returns `(name, value)` for each function and class in `__all__`, and for their members."""
    module = importlib.import_module(module_name)
    public_objects = []
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value):
            public_objects.append((name, value))
        if inspect.isclass(value):
            public_objects += [
                (f"{name}.{member_name}", function)
                for member_name, member in vars(value).items()
                if not member_name.startswith("_") and (function := get_jmae_function(member))
            ]
    return public_objects


def get_jmae_function(member):
    """Returns the function behind a method or property, or None unless jmae defines one."""
    for attribute in ("__func__", "fget", "func"):  # classmethod, property and cached_property.
        member = getattr(member, attribute, member)
    is_from_jmae = inspect.isfunction(member) and member.__module__.split(".")[0] == "jmae"
    return member if is_from_jmae else None
