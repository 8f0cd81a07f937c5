"""Tests random programs of updates, merges and checkpoints on four devices against an oracle.

The oracle is the list of batches that each state holds. A program is correct if its final state
holds no batch twice. Run this file as a script to count the outcomes of 20,000 programs.
"""

import functools
import pickle
import random
from collections import Counter
from typing import NamedTuple

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
from helpers import MAP_KINDS, add_errors, get_last_member, get_member, make_mesh
from jax import lax

import jmae

GROUP_COUNT = 2
SUM_METHODS = ["axis_name", "psum", "axis", "slices"]


class TrackedState(NamedTuple):
    state: jmae.State
    batch_ids: list  # Each id appears once for each time that its batch was counted.


def make_errors(batch_id):
    return np.float32(batch_id + 1) * np.float32([1, 3])


def add_grouped_errors(state, errors, **options):
    return add_errors(state, errors, groups=jnp.arange(errors.size) % GROUP_COUNT, **options)


def stack_states(states):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *states)


STEPS = {
    "local": lambda state, errors, axis_name: add_grouped_errors(state, errors),
    "running": lambda state, errors, axis_name: add_grouped_errors(
        state, errors, axis_name=axis_name
    ),
    "added after": lambda state, errors, axis_name: (
        state + jmae.merge(add_grouped_errors(jmae.reset(state), errors), axis_name=axis_name)
    ),
    "axis_name": lambda state, errors, axis_name: jmae.merge(state, axis_name=axis_name),
    "psum": lambda state, errors, axis_name: lax.psum(state, axis_name),
}


@functools.cache
def make_mapped_step(map_kind, axis_name, step_name):
    """Returns a function from four stacked states and four batches to four stacked states."""
    function = functools.partial(STEPS[step_name], axis_name=axis_name)
    if map_kind == "pmap":
        return jax.pmap(function, axis_name, backend="cpu")

    def run_on_shard(*stacks):
        result = function(*jax.tree.map(lambda x: x[0], stacks))
        return jax.tree.map(lambda x: x[None], result)

    shard_map_options = {
        "in_specs": jax.P(axis_name),
        "out_specs": jax.P(axis_name),
        "check_vma": map_kind == "shard_map",
    }
    return jax.jit(
        jax.shard_map(run_on_shard, mesh=make_mesh(**{axis_name: 4}), **shard_map_options)
    )


class RandomProgram:
    def __init__(self, seed):
        self.random, self.batch_count = random.Random(seed), 0
        self.empty_state = TrackedState(jax.device_get(jmae.init(num_groups=GROUP_COUNT)), [])

    def allocate_batch_ids(self, count):
        self.batch_count += count
        return list(range(self.batch_count - count, self.batch_count))

    def run_mapped_step(self, step_name, states, batch_ids=(0, 0, 0, 0)):
        mapped_step = make_mapped_step(
            self.random.choice(MAP_KINDS[1:]), self.random.choice("de"), step_name
        )
        return jax.device_get(
            mapped_step(states, np.stack([make_errors(batch_id) for batch_id in batch_ids]))
        )

    def build_state(self, depth):
        if depth == 0:
            return self.empty_state
        operations = [
            self.update_unmapped,
            self.update_running,
            self.update_per_device,
            self.add_another_run,
            self.round_trip_checkpoint,
        ]
        return self.random.choice(operations)(self.build_state(depth - 1), depth)

    def update_unmapped(self, previous, depth):
        (batch_id,) = self.allocate_batch_ids(1)
        return TrackedState(
            add_grouped_errors(previous.state, make_errors(batch_id)),
            [*previous.batch_ids, batch_id],
        )

    def update_running(self, previous, depth):
        step_name = self.random.choice(["running", "added after"])
        batch_ids = self.allocate_batch_ids(4)
        copies = self.run_mapped_step(step_name, stack_states([previous.state] * 4), batch_ids)
        return TrackedState(get_last_member(copies), previous.batch_ids + batch_ids)

    def update_per_device(self, previous, depth):
        """Puts `previous` on no device, on one, or on all four, which is a double count."""
        copy_count = self.random.choice([0, 0, 1, 1, 4])
        states = [previous.state] * copy_count + [self.empty_state.state] * (4 - copy_count)
        self.random.shuffle(states)
        stacked, batch_ids = stack_states(states), previous.batch_ids * copy_count
        for _ in range(self.random.randint(1, 2)):
            new_batch_ids = self.allocate_batch_ids(4)
            stacked = self.run_mapped_step("local", stacked, new_batch_ids)
            batch_ids = batch_ids + new_batch_ids
            if self.random.random() < 0.2:
                stacked = pickle.loads(pickle.dumps(stacked))

        sum_method = self.random.choice(SUM_METHODS)
        if sum_method == "axis":
            merged = jmae.merge(stacked, axis=0)
        elif sum_method == "slices":
            merged = jmae.merge(*(get_member(stacked, index) for index in range(4)))
        else:
            merged = get_last_member(self.run_mapped_step(sum_method, stacked))
        tracked = TrackedState(merged, batch_ids)
        return tracked if copy_count else self.add_states(previous, tracked)

    def add_another_run(self, previous, depth):
        return self.add_states(previous, self.build_state(self.random.randrange(depth)))

    def add_states(self, a, b):
        sum_method = self.random.choice([
            jmae.merge,
            lambda *states: jax.tree.map(np.add, *states),
            lambda *states: jmae.merge(stack_states(states), axis=0),
        ])  # fmt: skip
        return TrackedState(
            sum_method(*jax.device_get((a.state, b.state))), a.batch_ids + b.batch_ids
        )

    def round_trip_checkpoint(self, previous, depth):
        serialized = flax.serialization.to_bytes(previous.state)
        return previous._replace(
            state=flax.serialization.from_bytes(self.empty_state.state, serialized)
        )


def run_program(seed):
    """Runs the program that `seed` generates, and returns a description of its outcome."""
    program = RandomProgram(seed)
    state, batch_ids = program.build_state(depth=program.random.randint(2, 5))
    total, count = state.totals()
    is_reported = bool(np.isnan(total).all()) and "may be copies" in repr(state)
    if len(set(batch_ids)) < len(batch_ids):
        return "double count, detected" if is_reported else "double count, undetected"
    if is_reported:
        return "correct program, NaN"
    expected = sum(map(make_errors, batch_ids), np.zeros(GROUP_COUNT))
    is_exact = (total == expected).all() and (count == len(batch_ids)).all()
    return "correct" if is_exact else f"wrong result for seed {seed}"


def test_correct_programs_give_exact_totals_and_double_counts_give_nan():
    outcomes = Counter(map(run_program, range(2000)))
    allowed_outcomes = {"correct", "correct program, NaN", "double count, detected"}
    assert outcomes.keys() <= allowed_outcomes, outcomes
    assert outcomes["correct program, NaN"] < 0.002 * outcomes["correct"], outcomes
    assert outcomes["double count, detected"] > 100, outcomes


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    print(Counter(map(run_program, range(20_000))))
