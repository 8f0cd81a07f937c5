"""The package's imports, public docstrings and metadata."""

import ast
import inspect
import re
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.version import Version
from public_api import PUBLIC_MODULES, list_public_objects

import jmae


def test_the_changelog_starts_with_this_version():
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert changelog.startswith(f"# Changelog\n\n## {jmae.__version__}\n")


def get_section(docstring, title):
    """Returns the indented body of a section of a Google-style docstring, or "" if it is absent."""
    match = re.search(rf"^{title}:\n((?:(?: {{4}}.*)?\n)*)", docstring + "\n", re.MULTILINE)
    return match[1] if match else ""


def find_docstring_omissions(value):
    """Lists what the docstring of a function or class lacks: parameter names, and "Example"."""
    docstring = inspect.cleandoc(value.__doc__ or "")  # `inspect.getdoc` would inherit one.
    is_class = inspect.isclass(value)
    signature = inspect.signature(vars(value).get("__init__", value) if is_class else value)
    entries = get_section(docstring, "Args") + get_section(docstring, "Attributes")
    documented_names = {"self", "cls", *re.findall(r"^ {4}\**(\w+): \S", entries, re.MULTILINE)}
    public_names = [name for name in signature.parameters if not name.startswith("_")]
    omissions = [name for name in public_names if name not in documented_names]
    if ">>> " not in get_section(docstring, "Example"):
        omissions.append("Example")
    return omissions


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_public_docstrings_have_every_parameter_and_an_example(module_name):
    public_objects = list_public_objects(module_name)
    omissions_by_name = {name: find_docstring_omissions(value) for name, value in public_objects}
    assert {name: omissions for name, omissions in omissions_by_name.items() if omissions} == {}


def test_the_docstring_check_finds_members_and_omissions():
    names = {name for name, _ in list_public_objects("jmae")}
    assert {"score", "State", "State.from_totals", "Metric.update", "Table.html"} <= names

    def scale_array(array, factor):
        """Multiplies `array` by `factor`.

        Args:
            array: The array to scale.
        """

    assert find_docstring_omissions(scale_array) == ["factor", "Example"]


# Each subpackage may import only from itself and from those after it.
SUBPACKAGES = [
    "_api", "_view", "_bootstrap", "_steps", "_inputs",
    "_state", "_kernels", "_totals", "_labels", "_base",
]  # fmt: skip


def find_jmae_imports(path):
    """Yields the name after "jmae." in each import, or "" for the package itself."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, name, *_ = f"{prefix}{alias.name}.".split(".")
                if package == "jmae":
                    yield name


def test_subpackages_import_only_from_lower_layers():
    assert {path.parent.name for path in ROOT.glob("jmae/_*/__init__.py")} == set(SUBPACKAGES)
    for index, subpackage in enumerate(SUBPACKAGES):
        for path in ROOT.glob(f"jmae/{subpackage}/*.py"):
            assert set(find_jmae_imports(path)) <= set(SUBPACKAGES[index:]), path
    assert "_base" in find_jmae_imports(ROOT / "jmae/_api/init.py")


def test_import_loads_no_optional_package():
    code = "import sys, jmae; print(*{name.split('.')[0] for name in sys.modules})"
    loaded_packages = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jax" in loaded_packages
    assert not {"torch", "flax", "clu", "matplotlib", "keras", "chex", "optax"} & set(
        loaded_packages
    )
    assert not {"pandas", "polars", "pyarrow", "xarray", "dask"} & set(loaded_packages)


@pytest.mark.parametrize(
    ("extra", "package"),
    [
        ("torch", "torch"),
        ("nnx", "flax"),
        ("clu", "clu"),
        ("keras", "keras"),
        ("plot", "matplotlib"),
    ],
)
@pytest.mark.slow
def test_the_import_error_names_the_missing_extra(extra, package):
    code = f"import sys, jmae; sys.modules['{package}'] = None; jmae.{extra}(jmae.init())"
    result = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True)
    assert f'pip install ".[{extra}]"' in result.stderr


def parse_versions(lines, operator):
    """Maps each package that has a specifier with `operator` to that specifier's version."""
    return {
        requirement.name: Version(specifier.version)
        for requirement in map(Requirement, lines)
        for specifier in requirement.specifier
        if specifier.operator == operator
    }


def test_ci_pins_every_minimum_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    pins = (ROOT / ".ci/oldest.txt").read_text("utf-8").splitlines()
    assert parse_versions(pins, "==") == parse_versions(project["dependencies"] + extras, ">=")


def test_run_py_prints_one_line_on_an_unsupported_python():
    ast.parse((ROOT / "run.py").read_text("utf-8"), feature_version=(3, 7))
    # No task is given, so a failure of the version check prints the usage and installs nothing.
    code = (
        "import runpy, sys; sys.version_info = 3, 13, 0; runpy.run_path('run.py', {}, '__main__')"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, text=True, capture_output=True)
    assert result.returncode == 1
    assert result.stderr == "jmae needs Python 3.14 or later, but this is Python 3.13.\n"
