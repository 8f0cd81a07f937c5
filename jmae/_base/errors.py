"""Helpers that format and annotate error messages."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from jax import Array

SINGLE_CALL_HINT = "To score data in one call, use jmae.mean_absolute_error(preds, target)."


def describe_value(value: object) -> str:
    """Describes `value` by its type and either its shape or its truncated repr."""
    if value is None:
        return "None"
    type_name = type(value).__name__
    if shape := getattr(value, "shape", None):
        type_name = "an array" if isinstance(value, Array) else type_name
        return f"{type_name} of shape {tuple(shape)}"
    return f"{type_name} {value!r:.60}"


def format_first_labels(labels: Iterable[object]) -> str:
    """Formats the first five `labels` as a list, with an ellipsis if there are more."""
    with np.printoptions(legacy="1.25"):  # Omit the type from a NumPy scalar's repr.
        label_reprs = [f"{label!r:.60}" for label in itertools.islice(labels, 6)]
    if len(label_reprs) == 6:
        label_reprs[-1] = "..."
    return f"[{', '.join(label_reprs)}]"


class prefix_errors:  # A class is several times faster to enter than a generator.
    """Prefixes a TypeError or ValueError with `argument`, or with a key `path` in `tree_name`."""

    def __init__(self, path: str = "", tree_name: str = "state", argument: str = "") -> None:
        self.subject = argument or (path and tree_name + path)

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, _: object) -> None:
        if error is None or not self.subject or error_type not in (TypeError, ValueError):
            return
        if not str(error).startswith(f"{self.subject} "):
            # Editing the exception in place keeps its traceback and its cause.
            error.args = (f"For {self.subject}: {error}",)


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Re-raises a ModuleNotFoundError from the block with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with the extra jmae[{extra}]. "
            f'In a clone of jmae, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error


def reject_array_arguments[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorates a constructor to raise TypeError if called like a loss: `init(y_true, y_pred)`."""
    parameter_names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call_checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for name, argument in zip(parameter_names, args, strict=False):
            is_array = hasattr(argument, "__array__") and getattr(argument, "shape", None)
            if is_array or isinstance(argument, list):
                raise TypeError(
                    f"{name} must be a size, but is {describe_value(argument)}. {SINGLE_CALL_HINT}"
                )
        return function(*args, **kwargs)

    return call_checked
