"""Mean absolute error for JAX, as an immutable state and pure functions.

`init` creates an empty state, `update` adds a batch to it, `merge` sums states, and `compute`
returns the result. `mean_absolute_error` and `score` evaluate data in one call.

Example:
    >>> state = jmae.init()
    >>> for preds, target in [([2.5, 0], [3, -0.5]), ([2, 8], [2, 7])]:
    ...     state = jmae.update(state, preds, target)
    >>> float(jmae.compute(state))
    0.5
"""

import importlib
from typing import TYPE_CHECKING

from jmae import _old_paths, bootstrap  # noqa: F401
from jmae._api.compute import compute
from jmae._api.init import init, reset
from jmae._api.mean_absolute_error import mean_absolute_error
from jmae._api.merge import merge, merge_processes
from jmae._api.metric import Metric
from jmae._api.pad_batch import pad_batch
from jmae._api.score import score
from jmae._api.select import select
from jmae._api.update import forward, update
from jmae._state.state import State
from jmae._view.plot import plot
from jmae._view.table import Table, table

__version__ = "0.6.0"

__all__ = [
    "Metric",
    "State",
    "Table",
    "bootstrap",
    "compute",
    "forward",
    "init",
    "mean_absolute_error",
    "merge",
    "merge_processes",
    "pad_batch",
    "plot",
    "reset",
    "score",
    "select",
    "table",
    "update",
]

# The adapters are imported lazily, because their dependencies are optional and slow to import.
# A type checker must not see `__getattr__`, or it would accept any misspelled attribute.
if TYPE_CHECKING:
    from jmae import clu as clu
    from jmae import keras as keras
    from jmae import nnx as nnx
    from jmae import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name in ("clu", "keras", "nnx", "torch"):
            return importlib.import_module(f"jmae.{name}")
        raise AttributeError(f"module 'jmae' has no attribute {name!r}")
