import ast
import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from types import FunctionType

import pytest
from helpers import ROOT, summary
from lightning.pytorch import Trainer

from fedssl.cli import main

# From the ground up. A part imports only from the floors below its own.
FLOORS = [
    {"version", "errors"},
    {"runtime", "options"},
    {"losses"},
    {"models", "data"},
    {"evaluation", "storage"},
    {"methods"},
    {"site"},
    {"exchange"},
    {"federation", "reporting", "heads"},
    {"baselines", "callbacks"},
    {"run"},
    {"flower", "testing", "sweeps"},
    {"checking"},
    {"cli"},
    {"public"},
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


@pytest.mark.slow
def test_a_wheel_trains_outside_the_checkout_and_loads_no_library_that_it_does_not_use(tiny):
    with tarfile.open(build(ROOT, "sdist")) as archive:
        archive.extractall("source", filter="data")
    with zipfile.ZipFile(build(next(Path("source").iterdir()), "wheel")) as wheel:
        wheel.extractall("site")
    package, metadata = sorted(Path("site").iterdir())
    assert package.name == "fedssl"
    assert "fedssl = fedssl.cli:main" in (metadata / "entry_points.txt").read_text()
    (package / "configs/cifar10/quick.yaml").rename(package / "configs/only_in_the_wheel.yaml")
    flags = ["--config=configs/only_in_the_wheel.yaml", *tiny, "--out=run"]
    loaded = modules_loaded_by("train", *flags, package="site")
    assert summary("run")["round"] == 2
    unused = {"opacus", "imagehash", "pillow_heif", "pi_heif", "lightly", "timm", "sklearn", "flwr"}
    assert not (unused | {"pandas", "pyarrow", "onnx", "optuna"}) & loaded


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{start}{alias.name}".split(".") for alias in node.names]
            # The migrations know every floor's past, so any floor may ask them.
            names = [name for name in names if name[1:3] != ["storage", "migrations"]]
            yield from (name[1] for name in names if name[0] == "fedssl" and name[1:])


def test_imports_point_down():
    floor = {part: number for number, parts in enumerate(FLOORS) for part in parts}
    upward = [
        f"{path.relative_to(ROOT)} imports {part}"
        for path in ROOT.glob("fedssl/**/*.py")
        if not (own := path.relative_to(ROOT).parts[1].removesuffix(".py")).startswith("__")
        for part in imported_parts(path)
        if part != own and floor[part] >= floor[own]
    ]
    assert upward == []


def test_the_heads_and_training_meet_only_in_the_classifiers_callback():
    for path in ROOT.glob("fedssl/heads/**/*.py"):
        assert not {"methods", "federation"} & set(imported_parts(path)), path
        assert not re.search(r"^\s*(from|import) lightning", path.read_text("utf-8"), re.M), path
    of_the_core = (ROOT.glob(f"fedssl/{part}/*.py") for part in ("callbacks", "baselines"))
    meeting = {p.stem for paths in of_the_core for p in paths if "heads" in imported_parts(p)}
    queries, writers = {"head_fitter", "site_rows"}, {"site_table", "model_files"}
    assert meeting == {"federated_classifier", *queries, *writers}


def writes_to_libraries(source):
    """Returns what the code assigns to, or patches, in another library's modules or classes."""
    tree, imported = ast.parse(source), {"import_module"}
    for node in ast.walk(tree):
        module = node.module if isinstance(node, ast.ImportFrom) else ""
        is_own = module.startswith("fedssl") and module != "fedssl.flower.internals"
        if isinstance(node, ast.Import | ast.ImportFrom) and not is_own:
            imported |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    targets, patchers = [], re.compile(r"^(setattr|delattr)$|\bpatch\b")
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            targets.append(node)
        elif isinstance(node, ast.Call) and patchers.search(ast.unparse(node.func)):
            targets += node.args[:1]
    texts = {ast.unparse(target).strip("'") for target in targets}
    return {text for text in texts if re.match(r"\w+", text)[0] in imported}


@pytest.mark.parametrize(
    "patch",
    [
        "torch.nn.Module.train = mine",
        "Trainer.fit, own = mine, 1",
        "setattr(Trainer, 'fit', mine)",
        "setattr(import_module('torch'), 'save', mine)",
        "mock.patch.object(torch, 'save').start()",
        "mock.patch('torch.save').start()",
    ],
)
def test_the_search_for_patches_finds_them(patch):
    start = "import torch\nfrom lightning import Trainer\ntrainer = Trainer()\ntrainer.fit = mine\n"
    assert not writes_to_libraries(start)
    assert writes_to_libraries(start + patch)


def test_the_package_writes_to_other_libraries_only_where_it_must():
    found = {
        path.relative_to(ROOT / "fedssl").as_posix(): targets
        for path in ROOT.glob("fedssl/**/*.py")
        if (targets := writes_to_libraries(path.read_text("utf-8")))
    }
    assert found == {
        # Pillow's documented limit on an image's size, which is put back after each file.
        "data/decoding.py": {"Image.MAX_IMAGE_PIXELS"},
        # The three parts of Flower's SuperNode that have no option, in a site's own process.
        "flower/internals.py": {"import_module(module)"},
        # Flower keeps who is calling in class attributes, which its own programs set too.
        "flower/link.py": {f"TaskIdentity.{name}_id" for name in ("run", "task", "node")},
    }


def test_a_run_leaves_none_of_the_packages_code_in_another_library(train):
    def planted():
        found = []
        for name, module in list(sys.modules.items()):
            if "site-packages" not in str(vars(module).get("__file__")):
                continue
            classes = [each for each in list(vars(module).values()) if type(each) is type]
            for owner in (module, *(cls for cls in classes if cls.__module__ == name)):
                functions = [f for f in list(vars(owner).values()) if type(f) is FunctionType]
                files = {function.__code__.co_filename for function in functions}
                found += [owner for file in files if file.startswith(str(ROOT / "fedssl"))]
        return found

    train("--rounds=1", "--report=true")
    assert planted() == []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "fit", main)
        assert planted() == [Trainer]


def modules_loaded_by(*arguments, package=ROOT):
    program = (
        "import sys; from fedssl.cli import main; assert main(sys.argv[1:]) == 0; "
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments],
        env=os.environ | {"PYTHONPATH": str(package)},
        capture_output=True,
        text=True,
        check=True,
    )
    return set(done.stderr.split())


@pytest.mark.slow
def test_help_compare_and_report_start_without_torch(train):
    train("--report=true")
    assert not {"torch", "numpy", "jsonargparse"} & modules_loaded_by("train", "--help")
    for command in ("compare", "report"):
        assert "torch" not in modules_loaded_by(command, "run")
