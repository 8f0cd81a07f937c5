"""Tests which tests are skipped and which fail, with and without `--strict-skips`."""

import os
import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest
import skip_policy

MODULE_SOURCES = {
    "test_missing_import.py": "import not_installed",
    "test_missing_submodule.py": "import json.not_a_module",
    "test_skipped_module.py": "import pytest; pytest.importorskip('not_installed')",
    "test_functions.py": """
import pytest
def test_passes(): pass
def test_expected_skip(): pytest.skip("no GPU")
def test_unexpected_skip(): pytest.skip("broken")
@pytest.mark.skip
def test_marked(): pass
def test_late_import(): import not_installed
""",
}


@pytest.mark.parametrize("is_strict", [False, True])
def test_outcome_of_each_type_of_skip(is_strict, tmp_path):
    for file_name, source in MODULE_SOURCES.items():
        (tmp_path / file_name).write_text(source)
    pytest_arguments = [
        "-p",
        "skip_policy",
        "--continue-on-collection-errors",
        "--junitxml=report.xml",
    ]
    environment = {"PYTHONPATH": os.path.dirname(skip_policy.__file__)}
    subprocess.run(
        [sys.executable, "-m", "pytest", *pytest_arguments, *["--strict-skips"] * is_strict],
        cwd=tmp_path,
        env=os.environ | environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    outcomes = {
        case.get("name"): [child.tag for child in case]
        for case in ET.parse(tmp_path / "report.xml").iter("testcase")
    }
    collection_outcome, run_outcome = (
        (["error"], ["failure"]) if is_strict else (["skipped"], ["skipped"])
    )
    assert outcomes == {
        "test_missing_import": collection_outcome,
        "test_missing_submodule": ["error"],
        "test_skipped_module": collection_outcome,
        "test_passes": [],
        "test_expected_skip": ["skipped"],
        "test_unexpected_skip": run_outcome,
        "test_marked": collection_outcome,
        "test_late_import": run_outcome,
    }
