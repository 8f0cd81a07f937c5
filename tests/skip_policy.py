"""A pytest plugin that decides which tests may be skipped.

A test or a module that imports a package which is not installed is skipped, so that the suite
runs in a partial environment. `run.py` installs every package and passes `--strict-skips`, which
turns each skip into a failure unless its reason is in `EXPECTED_REASONS`.
"""

import importlib.util
import sys

import pytest

EXPECTED_REASONS = [
    "no GPU",
    "needs fork",
    "With no mesh in the types, jmae plans for the default backend's devices",
    "jit would narrow the argument before jmae saw it",
]
if sys.version_info >= (3, 15):  # pyproject.toml omits Keras there.
    EXPECTED_REASONS.append("No module named 'keras'")


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on an unexpected skip")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    # pytest wraps a module's ImportError in its own exception.
    error = report.call.excinfo.value.__cause__ if report.failed else None
    return apply_skip_policy(report, collector, error)


@pytest.hookimpl(wrapper=True, tryfirst=True)  # Must receive the report after xfail marks it.
def pytest_runtest_makereport(item, call):
    report = yield
    return apply_skip_policy(
        report, item, call.excinfo.value if report.failed and call.excinfo else None
    )


def apply_skip_policy(report, node, error):
    if is_missing_package(error):
        report.outcome = "skipped"
        report.longrepr = str(node.path), None, f"Skipped: No module named {error.name!r}"
    if report.skipped and node.config.getoption("strict_skips") and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not reason.endswith(tuple(EXPECTED_REASONS)):
            report.outcome = "failed"
            report.longrepr = f"This skip is not in EXPECTED_REASONS of skip_policy.py. {reason}"
    return report


def is_missing_package(error):
    """Returns whether `error` is the import of a top-level package that is not installed.

    A missing submodule of an installed package, such as jmae, must remain a failure.
    """
    if not isinstance(error, ModuleNotFoundError) or not error.name:
        return False
    return importlib.util.find_spec(error.name.partition(".")[0]) is None
