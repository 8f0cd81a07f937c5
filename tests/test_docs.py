"""Every example runs: docstrings, Markdown pages, notebooks, the script and the benchmark."""

import ast
import doctest
import importlib
import inspect
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import ROOT, require_packages
from public_api import PUBLIC_MODULES, list_public_objects

import jmae

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILES_WITH_EXAMPLES = [
    path for path in sorted(ROOT.glob("jmae/**/*.py")) if ">>> " in path.read_text("utf-8")
]


def run_python(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def find_doctests(path, namespace):
    """Yields a doctest for each docstring in the source file at `path`.

    `doctest.testmod` would skip State, Metric and Bootstrap, because they override `__module__`.
    """
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        can_have_docstring = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if can_have_docstring and (docstring := ast.get_docstring(node)):
            name, line_index = getattr(node, "name", path.name), node.body[0].lineno - 1
            yield doctest.DocTestParser().get_doctest(
                docstring, namespace, name, str(path), line_index
            )


@pytest.mark.parametrize("path", FILES_WITH_EXAMPLES, ids=get_module_name)
def test_the_examples_in_docstrings_pass(path):
    module = importlib.import_module(get_module_name(path))
    namespace = vars(module) | {"jmae": jmae, "jax": jax, "np": np}
    runner = doctest.DocTestRunner(verbose=False)
    results = [runner.run(test) for test in find_doctests(path, namespace)]
    assert not any(result.failed or getattr(result, "skipped", 0) for result in results)
    assert sum(result.attempted for result in results) == path.read_text("utf-8").count(">>> ")


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_all_public_docstrings_are_collected_as_doctests(module_name):
    collected = {test.docstring for path in FILES_WITH_EXAMPLES for test in find_doctests(path, {})}
    public_objects = list_public_objects(module_name)
    assert [name for name, value in public_objects if inspect.getdoc(value) not in collected] == []


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if CODE_BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_pages_print_the_output_in_their_comments(page, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    code = "\n".join(CODE_BLOCK.findall(page.read_text("utf-8")))
    require_packages(*re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE))
    # A print's expected output is a comment on the same line, or on the lines directly below it.
    comments = re.findall(r"^print\(.*\)(?:  |\n)((?:# .*\n)+)", code, re.MULTILINE)
    expected = [line.removeprefix("# ") for line in "".join(comments).splitlines()]
    assert run_python("-c", code).splitlines() == expected


def convert_heading_to_anchor(heading):
    return re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in list(map(convert_heading_to_anchor, headings))


def count_figures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run_and_are_stored_with_their_figures(path, monkeypatch):
    nbclient, nbformat = map(pytest.importorskip, ["nbclient", "nbformat"])
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    stored_figure_count = count_figures(notebook)
    executed_notebook = nbclient.NotebookClient(notebook, timeout=300).execute()
    assert count_figures(executed_notebook) == stored_figure_count > 0


def test_the_example_trains_and_matches_torchmetrics():
    require_packages("optax", "sklearn", "torchmetrics", "tqdm")
    output = run_python("examples/train.py")
    assert re.search(r"torchmetrics agrees: State\(mae=.*, count=92\)", output)
    first_mae, *_, last_mae = map(float, re.findall(r"validation MAE ([\d.]+)", output))
    # With fewer devices, the first epoch has more steps, so `first_mae` is already lower.
    assert last_mae < min(first_mae, 48)
    if jax.default_backend() == "cpu":
        assert last_mae < 0.9 * first_mae


@pytest.mark.slow
def test_the_benchmark_runs():
    require_packages("dask", "polars", "torchmetrics")
    row_filter = r"--only=3 outputs|5,000 rows|1\.4M|x 8"
    output = run_python("benchmarks/run.py", "--power=14", "--rounds=1", row_filter)
    for name in ("pandas, 5,000 rows, category keys", "xarray, 1.4M values", "update x 8"):
        assert f"| {name} |" in output
    assert "| 16 groups of rows, 3 outputs |" in output
    assert "| grad, 3 outputs, 2^14 |" in output
