import ast
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from helpers import ROOT, summary

LAYERS = [
    {"losses", "models", "options"},
    {"data", "evaluation", "methods", "storage"},
    {"federation", "reporting"},
    {"baselines", "callbacks"},
    {"cli", "flower", "testing", "run"},
]


def build(source, target):
    command = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "-t",
        target,
        "-d",
        Path(target).resolve(),
    ]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    return next(Path(target).iterdir())


def test_a_wheel_from_the_sdist_trains_with_shipped_configs_outside_the_checkout(tiny):
    with tarfile.open(build(ROOT, "sdist")) as archive:
        archive.extractall("source", filter="data")
    with zipfile.ZipFile(build(next(Path("source").iterdir()), "wheel")) as wheel:
        wheel.extractall("site")
    package, metadata = sorted(Path("site").iterdir())
    assert package.name == "fedssl"
    assert "fedssl = fedssl.cli:main" in (metadata / "entry_points.txt").read_text()
    (package / "configs/cifar10/quick.yaml").rename(package / "configs/only_in_the_wheel.yaml")
    flags = ["--config=configs/only_in_the_wheel.yaml", *tiny, "--out=run"]
    environment = os.environ | {"PYTHONPATH": "site"}
    subprocess.run([sys.executable, "-m", "fedssl", "train", *flags], env=environment, check=True)
    assert summary("run")["round"] == 2


def test_imports_point_one_way():
    level = {package: index for index, layer in enumerate(LAYERS) for package in layer}
    for path in ROOT.glob("fedssl/*/**/*.py"):
        own = level[path.relative_to(ROOT).parts[1]]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fedssl"):
                for name in [*node.module.split(".")[1:2]] or [a.name for a in node.names]:
                    assert level.get(name, 0) <= own, f"{path} imports {name}"
