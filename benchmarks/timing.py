"""Times several implementations in interleaved rounds, so that system noise affects all equally.

A step is a callable that runs one implementation once.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax

MEASUREMENT_SECONDS = 0.03
MIN_ROUND_COUNT = 3

generate_unique_integer = itertools.count(1).__next__


class ColdSteps(NamedTuple):
    """Steps that receive new data on every call, so that no cache applies.

    `make_arguments` returns the positional arguments for one call, and is not timed.
    """

    make_arguments: Callable
    steps: dict


class StatefulStep:
    """A step that passes its state from call to call, as an evaluation loop does."""

    def __init__(self, update, state, *args, **kwargs):
        self.update, self.state, self.args, self.kwargs = update, state, args, kwargs

    def __call__(self):
        self.state = self.update(self.state, *self.args, **self.kwargs)
        return self.state


def time_calls(step, call_count=1):
    """Returns the mean seconds per call of `step`, including asynchronous work on the device."""
    start = time.perf_counter()
    for _ in range(call_count):
        result = step()
    jax.block_until_ready(result)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / call_count


def run_benchmark(steps, round_count, timeout_seconds):
    """Returns the median seconds per call of each step, by name.

    Args:
        steps: A dict of steps by name, or a `ColdSteps`.
        round_count: The maximum number of measurements of each step.
        timeout_seconds: After this time, no round starts other than the first `MIN_ROUND_COUNT`.
    """
    make_arguments, steps = steps if isinstance(steps, ColdSteps) else (tuple, steps)

    def measure_seconds(step, call_count):
        arguments = iter([make_arguments() for _ in range(call_count)])
        time.sleep(0.01)  # The previous step's worker threads busy-wait before they sleep.
        return time_calls(lambda: step(*next(arguments)), call_count)

    call_counts = {}
    for name, step in steps.items():
        measure_seconds(step, 1)
        # The second estimate uses enough calls to amortize the wake-up latency after the sleep.
        call_count = 2
        for _ in range(2):
            call_count = max(1, round(MEASUREMENT_SECONDS / measure_seconds(step, call_count)))
        call_counts[name] = call_count
    measurements = {name: [] for name in steps}
    deadline = time.perf_counter() + timeout_seconds
    for round_index in range(round_count):
        if round_index >= MIN_ROUND_COUNT and time.perf_counter() > deadline:
            break
        for name, step in steps.items():
            measurements[name].append(measure_seconds(step, call_counts[name]))
    return {name: statistics.median(seconds) for name, seconds in measurements.items()}
