"""Tests of a state's text and HTML representations."""

import jax
import jax.numpy as jnp
from view_helpers import make_state

import jmae


def test_state_repr_shows_mae_and_count():
    assert repr(make_state([0.5, 3])) == "State(mae=[0.5, 3], count=[2, 2])"
    assert str(jmae.State.from_totals(2**39, 2**40 + 1)) == "State(mae=0.5, count=1099511627777)"
    assert "<th>1</th><td>3</td><td>2</td>" in make_state([0.5, 3])._repr_html_()


def test_large_state_repr_is_truncated():
    state = jmae.init(1000, num_groups=1000)
    assert len(repr(state)) < 1000
    assert "and 999,976 more" in state._repr_html_()


def test_repr_falls_back_for_states_without_concrete_values():
    representations = []

    def record_repr(state):
        representations.append((repr(state), state._repr_html_()))

    donated = jmae.init()
    donated.sum.delete()
    jax.jit(record_repr)(jmae.init())
    jax.vmap(record_repr)(jmae.init(2))
    record_repr(donated)
    record_repr(jax.eval_shape(jmae.init))
    for transform_leaf in (jnp.shape, jnp.ravel, jnp.isnan, lambda _: None, lambda _: jax.P()):
        record_repr(jax.tree.map(transform_leaf, jmae.init()))
    assert len(representations) == 9
    assert all(text.startswith("State(sum=") and html is None for text, html in representations)
