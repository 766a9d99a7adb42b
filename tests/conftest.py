import functools
import gc
import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import forking
import pytest
import speedups  # noqa: F401
import torch
from helpers import TINY_FLAGS, write_classes
from hypothesis import settings

from fedssl.cli import main

_HUB_CACHE = os.environ.get("HF_HUB_CACHE", str(Path.home() / ".cache/huggingface/hub"))

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# One thread: tiny tensors gain nothing from more, and subprocesses must round as this one does.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# Without AVX-512 no CPU has bf16, so `--precision auto` gives the same numbers on every machine.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"


def pytest_configure(config):
    if not hasattr(config, "workerinput") and hasattr(os, "fork"):  # one serves all workers
        stack = ExitStack()
        config.add_cleanup(stack.close)
        os.environ["WARM_PYTHON"] = stack.enter_context(forking.serving())


def pytest_collection_modifyitems(items):
    for item in items:
        if {"warm_python", "real_data", "hub", "sites"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # or each collection of garbage would go through every library's objects


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's W&B login or writes outside its own folder."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / ".wandb"))
    monkeypatch.setenv("HOME", str(tmp_path / ".home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)
    monkeypatch.setattr("fedssl.heads.gate.ledger.token_bytes", bytes)  # the same jitter each time
    known = set(sys.modules)
    yield
    for name in set(sys.modules) - known:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]  # another test may write its own module of that name


@pytest.fixture(scope="session")
def warm_python():
    """The path of a `python` that need not import torch anew."""
    return os.environ["WARM_PYTHON"]


@pytest.fixture
def forks(warm_python, monkeypatch):
    """Whatever starts `sys.executable` gets a fork."""
    monkeypatch.setattr(sys, "executable", warm_python)


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("images"), classes=3, per_class=30)


@pytest.fixture(scope="session")
def data(image_folder):
    """65 training, 7 validation and 18 test images of 16 pixels."""
    from fedssl import ImageData

    return ImageData(str(image_folder))


@pytest.fixture
def tiny(image_folder):
    """Flags for a run that takes a fraction of a second."""
    return [f"--data.source={image_folder}", *TINY_FLAGS]


@pytest.fixture
def train(tiny):
    """Runs the command line in this process, and returns the run folder."""

    def run(*flags, out="run", status=0):
        assert main(["train", *tiny, f"--out={out}", *map(str, flags)]) == status
        return Path(out)

    return run


@pytest.fixture
def unmeasured(monkeypatch):
    """The command line's runs in this process skip the probe, the classifier and all measures."""
    monkeypatch.setattr("fedssl.run.run.make_measures", lambda config: [])


@pytest.fixture
def sweeps_in_process(monkeypatch):
    """A sweep trains in this process. Holds the names of the folders that it has started."""
    from fedssl.sweeps import jobs

    started = []

    def at_once(command, **streams):
        started.append(Path(command[-1].partition("=")[2]).name)
        status = main(command[3:])
        return SimpleNamespace(poll=lambda: status, returncode=status)

    monkeypatch.setattr(jobs, "subprocess", SimpleNamespace(Popen=at_once))
    return started


@pytest.fixture
def refused(refused_command):
    return functools.partial(refused_command, "train")


@pytest.fixture
def refused_command(capsys):
    """Runs the command line, checks that it is refused in one line, and returns that line."""

    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 2
        lines = capsys.readouterr().err.splitlines()
        assert len(lines) == 1
        return lines[0]

    return run


@pytest.fixture
def real_data():
    folder = os.environ.get("FEDSSL_TEST_DATA")
    if not folder:
        pytest.skip("set FEDSSL_TEST_DATA to a folder with cifar10/ and cifar100/ as Parquet")
    return Path(folder)


@pytest.fixture
def hub(monkeypatch):
    if not os.environ.get("FEDSSL_TEST_HUB"):
        pytest.skip("set FEDSSL_TEST_HUB=1 to download pretrained encoders")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", _HUB_CACHE)


@pytest.fixture
def sites(monkeypatch):
    """A grid of three sites, of other sizes and classes. site2 has no labels."""
    from flwr.supercore.task_identity import TaskIdentity
    from grid import Grid

    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    write_classes(Path("sites/site1"), classes=3, per_class=8, seed=1)
    write_classes(Path("sites/site10"), classes=3, per_class=11, seed=2)
    shutil.rmtree("sites/site10/class0")
    write_classes(Path("flat"), classes=1, per_class=13, seed=3)
    Path("flat/class0").rename("sites/site2")
    return Grid("site10", "site1", "site2")
