"""Detects whether a call runs under a JAX transformation."""

import jax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import get_abstract_mesh, get_mesh

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()


def is_tracing() -> bool:
    # A callback under `shard_map` or `vmap` has their axes, but no active trace.
    if get_abstract_mesh().manual_axes or get_opaque_trace_state() != _NO_TRACE:
        return True
    try:
        get_mesh()
    except ValueError:  # `get_mesh` raises under those axes.
        return True
    return False
