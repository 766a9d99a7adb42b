"""The oldest version of each dependency that pyproject.toml allows really works."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT
from packaging.requirements import Requirement

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = {name: own for name, own in PROJECT["optional-dependencies"].items() if name != "dev"}
REQUIREMENTS = [
    Requirement(text) for own in (PROJECT["dependencies"], *EXTRAS.values()) for text in own
]
# These tests' own tools need newer versions than the package does.
LEFT_OUT = [
    "--ignore=tests/e2e/test_stand_in.py",  # it counts GroupNorm's backward pass as lacking on MPS
    # imagecodecs cannot write their files.
    "--deselect=tests/data/test_bands.py::test_each_file_keeps_its_range[true 1",
    "--deselect=tests/data/test_dicom.py::test_compressed_files_are_read[1.2.840.10008.1.2.4.51",
]


def lower_bound(requirement):
    (bound,) = (each.version for each in requirement.specifier if each.operator == ">=")
    return bound


def test_every_dependency_has_a_lower_bound():
    assert all(map(lower_bound, REQUIREMENTS))


@pytest.mark.long
@pytest.mark.skipif(
    not os.environ.get("FEDSSL_TEST_OLDEST"),
    reason="set FEDSSL_TEST_OLDEST=1 to download the oldest dependencies, which take several GB",
)
def test_the_tests_pass_with_the_oldest_dependencies():
    uv, python = [sys.executable, "-m", "uv", "--quiet"], Path("oldest/bin/python").absolute()
    extras = [f"--extra={name}" for name in EXTRAS]
    lowest = ["--resolution=lowest-direct", "--output-file=lowest.txt"]
    subprocess.run([*uv, "pip", "compile", ROOT / "pyproject.toml", *extras, *lowest], check=True)
    # Only our own dependencies are held back, so that the tools of the tests can be installed.
    direct = tuple(f"{requirement.name.lower()}==" for requirement in REQUIREMENTS)
    pins = [line for line in Path("lowest.txt").read_text().splitlines() if line.startswith(direct)]
    assert len(pins) == len(direct)
    subprocess.run([*uv, "venv", "oldest", f"--python={sys.executable}"], check=True)
    install = [*uv, "pip", "install", f"--python={python}", "--editable", f"{ROOT}[dev]", *pins]
    subprocess.run(install, check=True)
    # The variables of this pytest would make the inner one take itself for a worker.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "WARM_"))}
    tests = subprocess.run(
        [python, "-m", "pytest", "-q", "-n", "2", *LEFT_OUT], cwd=ROOT, env=variables
    )
    assert tests.returncode == 0
