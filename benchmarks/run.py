"""Benchmarks jmae against its peers on JAX's default device, and prints Markdown tables."""

import argparse
import importlib.metadata
import os
import re
import statistics
import subprocess
import sys
from functools import partial

# JAX must not preallocate the GPU's memory, because torch needs some of it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import comparisons
import host
import jax
import labelled
import notebook
import numpy as np
from cases import (
    FORMS,
    FULL_WEIGHTS,
    GROUPS,
    LATITUDE,
    MASK,
    NO_OPTIONS,
    OUTPUTS,
    STATISTICS,
    make_grouped_case,
    make_multi_output_case,
)
from timing import run_benchmark, time_calls
from tqdm import tqdm

import jmae

IS_CPU = jax.default_backend() == "cpu"
HOST_SECTIONS = ("host", "labelled", "notebook", "keys", "compiling")
MAX_HOST_POWER = 24  # An accelerator makes host data no faster to generate or to transfer.
ODD_OFFSET = 59  # Subtracted from a power of two, to give a size that no block size divides.


def make_form_rows(power):
    size = 2**power
    rows = {
        case.name: partial(comparisons.compare_eager_update, case, size - ODD_OFFSET)
        for case in FORMS
    }
    return rows | {"a tree: mask, outputs, groups": partial(comparisons.compare_tree_update, size)}


def make_size_rows(power):
    exponents = [*(n for n in (8, 12, 16, 20, 24) if n < power), power, power + 2]
    sizes = {f"2^{n}": 2**n for n in exponents}
    if IS_CPU:  # On a GPU, this size and the peers' temporaries would exceed the memory.
        sizes[f"10 x 2^{power}"] = 10 * 2**power
    return {
        f"{case.name}, {size_name}": partial(comparisons.compare_eager_update, case, size)
        for case in (NO_OPTIONS, MASK, GROUPS)
        for size_name, size in sizes.items()
    }


def make_interface_rows(power):
    size, host_power = 2**power, min(power, MAX_HOST_POWER)
    odd_size = size - ODD_OFFSET
    return {
        "scan, 1,000 x 256": partial(comparisons.compare_scan, NO_OPTIONS, 256),
        "scan, 1,000 x 256, mask": partial(comparisons.compare_scan, MASK, 256),
        "jvp, 6M values": partial(comparisons.compare_jvp, NO_OPTIONS, 6_000_011),
        "jvp, 6M values, mask": partial(comparisons.compare_jvp, MASK, 6_000_011),
        "train step": comparisons.compare_train_step,
        "a tree, 2^8": partial(comparisons.compare_tree_update, 256),
        f"period, 2^{power}": partial(comparisons.compare_periodic_error, odd_size),
        f"a cast to bfloat16, 2^{power}": partial(comparisons.compare_narrowing_cast, odd_size),
        f"NumPy float64 target, 2^{host_power}": partial(
            comparisons.compare_float64_target, 2**host_power
        ),
        **{
            f"grad, {case.name}, 2^{power}": partial(comparisons.compare_gradient, case, size)
            for case in (NO_OPTIONS, MASK, OUTPUTS, GROUPS)
        },
        **{
            f"Metric, two keys, 2^{n}": partial(comparisons.compare_named_groups, 2**n)
            for n in (8, power)
        },
    }


def make_sweep_rows():
    return {
        f"vmap, {case.name}, {member_count:,} x {size:,}": partial(
            comparisons.compare_vmap, case, member_count, size
        )
        for case in (NO_OPTIONS, MASK, OUTPUTS, GROUPS)
        for member_count, size in [(30_000, 48), (10_000, 300), (2_000, 3_000)]
    }


def make_torch_rows(power):
    if not comparisons.torchmetrics:
        return {}
    compare_metric = comparisons.compare_torch_metric
    return {
        **{f"torch Metric, 2^{n}": partial(compare_metric, 2**n) for n in (8, 20, power)},
        **{
            f"torch Metric, {size:,}": partial(compare_metric, size) for size in (300, 10**6, 10**7)
        },
        **{
            f"torch Metric, {dtype}, {size:,}": partial(compare_metric, size, dtype=dtype)
            for dtype in ("float32", "bfloat16", "float16", "int32")
            for size in (2_400_001, 16_000_001)
        },
        "torch Metric, bfloat16, 60,000,001": partial(compare_metric, 60_000_001, dtype="bfloat16"),
        "torch Metric, forward, 2^8": partial(compare_metric, 256, "forward"),
        "bootstrap, 1,000 x 1,024": partial(comparisons.compare_bootstrap, 1000, 1024),
    }


def make_statistic_rows(power):
    sizes = {"2^8": 256, f"3 x 2^{power - 2}": 3 * 2**power // 4 - ODD_OFFSET}
    cases = (
        NO_OPTIONS,
        MASK,
        make_multi_output_case(11),
        make_multi_output_case(777),
        LATITUDE,
        FULL_WEIGHTS,
        GROUPS,
        make_grouped_case(53),
    )
    return {
        **{
            f"all three, {case.name}, {size_name}": partial(
                comparisons.compare_three_statistics, case, size
            )
            for case in (NO_OPTIONS, MASK)
            for size_name, size in sizes.items()
        },
        **{
            f"all three against one, {case.name}": partial(
                comparisons.compare_with_mae_alone, case, 5 * 2**power // 6
            )
            for case in cases
        },
        "30,000 labels": partial(comparisons.compare_with_unlabelled_state, 30_000),
    }


def make_host_rows(power):
    power = min(power, MAX_HOST_POWER)
    options_by_name = {
        "float32": {},
        "uint8": {"dtype": "uint8"},
        "3 outputs": {"num_outputs": 3},
        "mask": {"has_mask": True},
        "weights": {"has_weights": True},
        "three statistics": {"statistic": STATISTICS},
        "float64, period": {"dtype": "float64", "period": 90},
    }
    return {
        "one series": host.compare_short_series,
        "one series, 3 outputs": partial(host.compare_short_series, 3),
        "5M values, float64, mask": partial(
            host.compare_large_arrays, 5_000_000, "float64", has_mask=True
        ),
        **{
            f"2^{power}, {name}": partial(host.compare_large_arrays, 2**power, **options)
            for name, options in options_by_name.items()
        },
    }


def make_labelled_rows():
    compare_files = partial(labelled.compare_many_files, 1000)
    return {
        "1,000 files": partial(compare_files, "mae"),
        "1,000 files, three statistics": partial(compare_files, STATISTICS),
        "1,000 files, a Metric each": partial(compare_files, "mae", use_metric=True),
        "1,000 files, a Metric each, three statistics": partial(
            compare_files, STATISTICS, use_metric=True
        ),
        "xarray, 14M values": partial(labelled.compare_xarray, 10),
        "xarray, 14M values, latitude reversed": partial(
            labelled.compare_xarray, 10, reverse_latitude=True
        ),
        "xarray, 1.4M values": partial(labelled.compare_xarray, 1),
        "dask, 2 x 600 MB": partial(labelled.compare_dask, 600),
        **{
            f"{library}, {row_count:,} rows, {key_type} keys": partial(
                labelled.compare_two_keys, library, key_type, row_count
            )
            for row_count in (5_000_000, 5_000)
            for library in ("pandas", "polars")
            for key_type in (["category", "integer", "text"] if row_count > 5_000 else ["category"])
        },
    }


def make_notebook_rows():
    label_counts = {"integers": 200_000, "hashed ids": 200_000, "texts": 50_000, "dates": 50_000}
    return {
        "paired interval": notebook.compare_paired_interval,
        "paired interval, compiling": partial(
            notebook.compare_paired_interval, include_compilation=True
        ),
        "paired interval, by update": partial(notebook.compare_paired_interval, "update"),
        "900 rows, compute": partial(notebook.compare_small_frame, "compute"),
        "900 rows, merge and compute": partial(notebook.compare_small_frame, "merge"),
        "800 rows by two keys, against one groupby": partial(
            notebook.compare_small_frame, "merge, one groupby", 800
        ),
        "900 rows, to_pandas": partial(notebook.compare_small_frame, "to_pandas"),
        "3M rows, 200,000 integers in NumPy": partial(
            notebook.compare_large_frame, 3_000_000, 200_000, "integers", np.asarray
        ),
        **{
            f"3M rows, {label_count:,} {key_type}": partial(
                notebook.compare_large_frame, 3_000_000, label_count, key_type
            )
            for key_type, label_count in label_counts.items()
        },
        "240,000 rows, 120,000 pairs": partial(
            notebook.compare_large_frame, 240_000, 120_000, "pairs", lambda index: index
        ),
    }


def make_key_rows():
    return {
        **{
            f"{row_count:,} rows, {key_type}": partial(
                labelled.compare_one_key, key_type, row_count
            )
            for row_count in (2_000_000, 2_000)
            for key_type in labelled.LABEL_FACTORIES
            if row_count > 2_000 or not key_type.startswith("30,000")
        },
        **{
            f"{library}, 2,000,000 rows, {key_type}": partial(
                labelled.compare_one_key, key_type, 2_000_000, library
            )
            for library in ("polars", "Arrow")
            for key_type in ("700 dates with a zone", "30,000 texts", "30,000 categories")
        },
        **{
            f"the error for 1,000,000 rows of {dtype}": partial(
                labelled.compare_index_mismatch, dtype, 10**6
            )
            for dtype in ("int64", "str")
        },
    }


def make_compilation_rows():
    comparisons_by_name = {
        "update": comparisons.compare_update_compilation,
        "merge": comparisons.compare_merge_compilation,
    }
    return {
        f"{name} x {count}": partial(make_steps, count)
        for name, make_steps in comparisons_by_name.items()
        for count in (8, 32, 128)
    }


def make_sections(power):
    """Returns `{section name: {row name: function that makes the row's steps}}`.

    A large batch has about `2**power` elements.
    """
    return {
        "forms": make_form_rows(power),
        "sizes": make_size_rows(power),
        "interfaces": make_interface_rows(power),
        "sweeps": make_sweep_rows(),
        "torch": make_torch_rows(power),
        "statistics": make_statistic_rows(power),
        "host": make_host_rows(power),
        "labelled": make_labelled_rows(),
        "notebook": make_notebook_rows(),
        "keys": make_key_rows(),
        "compiling": make_compilation_rows(),
    }


def measure_first_call_seconds(step):
    jax.clear_caches()
    return time_calls(step)


def measure_temporary_ratio(step):
    """Returns the bytes of temporaries of a `StatefulStep` of `update`, over its input bytes."""
    static_names = ("output_axes", "skip_missing")
    arrays = {name: value for name, value in step.kwargs.items() if name not in static_names}
    update_state = jax.jit(lambda state, arrays: jmae.update(state, **step.kwargs | arrays))
    memory = update_state.lower(step.state, arrays).compile().memory_analysis()
    return memory.temp_size_in_bytes / sum(array.nbytes for array in jax.tree.leaves(arrays))


def measure_import_seconds():
    code = "import jax, time; t = time.perf_counter(); import jmae; print(time.perf_counter() - t)"
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)
    )


def format_duration(seconds):
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def format_row(cells):
    return "| " + " | ".join(cells) + " |"


def run_section(section, rows, round_count, timeout_seconds):
    """Prints the table of `rows`, and returns the fastest peer's time over jmae's for each row."""
    extra_columns = ["Temporaries", "First call"] if section == "forms" else []
    header = [section.capitalize(), "jmae", "Peers", "Ratio", "Of limit", *extra_columns]
    print(f"\n{format_row(header)}\n{format_row(['---'] + ['--:'] * (len(header) - 1))}")
    ratios = {}
    for name, make_steps in tqdm(rows.items(), section, leave=False, disable=None):
        steps = make_steps()
        # The train steps differ by a few percent, and one call on the files takes seconds.
        multiplier = 10 if name == "train step" or "files" in name else 1
        seconds = run_benchmark(steps, round_count * multiplier, timeout_seconds * multiplier)
        jmae_seconds, limit_seconds = seconds.pop("jmae"), seconds.pop("limit", None)
        ratios[name] = min(seconds.values()) / jmae_seconds
        cells = [
            name,
            format_duration(jmae_seconds),
            ", ".join(f"{peer} {format_duration(seconds[peer])}" for peer in seconds),
            f"{ratios[name]:.2f}",
            f"{limit_seconds / jmae_seconds:.0%}" if limit_seconds else "",
        ]
        if extra_columns:
            first_call_seconds = measure_first_call_seconds(steps["jmae"])
            temporary_ratio = measure_temporary_ratio(steps["jmae"])
            cells += [f"{temporary_ratio:.1%}", f"{first_call_seconds:.2f} s"]
        tqdm.write(format_row(cells))
        del steps  # Free this row's arrays before the next row allocates.
    return ratios


def save_chart(ratios, title, path):
    from matplotlib import pyplot

    figure, ax = pyplot.subplots(figsize=(7, 7), layout="constrained")
    colours = ["C0" if ratio >= 1 else "C3" for ratio in ratios.values()]
    ax.bar_label(ax.barh(list(ratios), list(ratios.values()), color=colours), fmt="%.1f", padding=2)
    ax.axvline(1, color="k", linewidth=0.8)
    ax.set(xlabel="fastest peer's time / jmae's time", title=title, ylim=(len(ratios), -1))
    ax.margins(x=0.08)
    figure.savefig(path, dpi=100)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--power", type=int, default=24 if IS_CPU else 28, help="large batches have 2**POWER values"
    )
    parser.add_argument(
        "--rounds", type=int, default=15, help="maximum number of measurements per implementation"
    )
    parser.add_argument(
        "--seconds", type=float, default=4 if IS_CPU else 0.6, help="timeout for each row's rounds"
    )
    parser.add_argument("--only", default="", help="run the rows whose section or name matches")
    parser.add_argument("--chart", help="save a chart of the section 'forms' to this path")
    return parser.parse_args()


def main():
    options = parse_arguments()
    device_kind = jax.devices()[0].device_kind
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    peers = ["torch", "torchmetrics", "google_metrax", "xarray", "pandas", "polars", "dask"]
    versions = ", ".join(f"{name} {installed[name]}" for name in peers if name in installed)
    print(f"{device_kind}, {os.cpu_count()} cores, jax {jax.__version__}, {versions}")
    print(f"import jmae: {format_duration(measure_import_seconds())}")
    for section, rows in make_sections(options.power).items():
        if not (IS_CPU or options.only) and section in HOST_SECTIONS:
            continue
        selected_rows = {
            name: make_steps
            for name, make_steps in rows.items()
            if re.search(options.only, f"{section} {name}")
        }
        if not selected_rows:
            continue
        ratios = run_section(section, selected_rows, options.rounds, options.seconds)
        if options.chart and section == "forms":
            save_chart(ratios, f"About 2^{options.power} elements, {device_kind}", options.chart)


if __name__ == "__main__":
    main()
