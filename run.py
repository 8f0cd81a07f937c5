"""Installs a task's dependencies in a virtual environment, then runs the task.

Usage: python3 run.py TASK [ARGUMENTS]

The environment is named after the Python version, as in .venv-3.14 (.venv-3.14-h100 for that
task). Set JMAE_VENV to use another directory.
"""

# Old Pythons must parse this file to reach the version check, so it uses only 3.6's syntax.

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
MINIMUM_PYTHON = (3, 14)
PYTEST = ["-m", "pytest", "-n", "auto", "--maxprocesses", "4", "--strict-skips"]

# Each task has a dependency group of the same name in pyproject.toml.
TASKS = {
    "example": [["examples/train.py"]],
    "test": [[*PYTEST, "-m", "not slow"]],
    "test-all": [PYTEST],
    "h100": [["benchmarks/compiled.py"], [*PYTEST, "--confcutdir", "tests/h100", "tests/h100"]],
    "benchmark": [["benchmarks/run.py"]],
    "lint": [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
}


def main(task: str = "", *arguments: str) -> None:
    version = "{}.{}".format(*sys.version_info)
    if sys.version_info < MINIMUM_PYTHON:
        minimum = "{}.{}".format(*MINIMUM_PYTHON)
        sys.exit(f"jmae needs Python {minimum} or later, but this is Python {version}.")
    if task not in TASKS:
        sys.exit(f"{__doc__}\nTasks: {', '.join(TASKS)}")
    default_name = f".venv-{version}"
    if task == "h100":
        os.environ["JAX_PLATFORMS"] = "cpu"  # The CUDA plugin is used only to compile.
        default_name += "-h100"
    venv_directory = ROOT / os.environ.get("JMAE_VENV", default_name)
    python_path = venv_directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def run_python(*command: str) -> None:
        exit_code = subprocess.call([python_path, *command], cwd=ROOT)
        if exit_code:
            sys.exit(exit_code)

    if not python_path.exists():
        venv.create(venv_directory, with_pip=True)
    marker_path = venv_directory / f"{task}.installed"
    pyproject = (ROOT / "pyproject.toml").read_bytes()
    if not marker_path.exists() or marker_path.read_bytes() != pyproject:
        print(f"Installing the dependencies of '{task}' in {venv_directory.name} ...", flush=True)
        # --no-compile saves time, because most installed modules are never imported.
        run_python("-m", "pip", "install", "--no-compile", "--group", task, "--editable", ".")
        marker_path.write_bytes(pyproject)
    for command in TASKS[task]:
        run_python(*command, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
