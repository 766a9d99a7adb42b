import itertools
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import METHODS, SMALL, federation, long, state, trainer

import fedssl
from fedssl import SimCLR
from fedssl.data import Assignment
from fedssl.runtime.ranks import Ranks
from fedssl.site.loss_runners import choose_step

pytestmark = pytest.mark.slow

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


class Ragged(fedssl.Partition):
    """With batches of 8, these clients end on 2, 3, 4, 5 and 3 images."""

    def assign(self, labels, rng):
        return Assignment(np.split(np.arange(len(labels)), [10, 21, 33, 46]))


class Mine(SimCLR):
    def objective(self, z1, z2):
        return super().objective(z1, z2) + 0.1 * (z1 - z2).square().mean()


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """Traces as usual but skips code generation, which takes minutes. Lists the graphs made."""
    made, compile = [], torch.compile

    def backend(graph, inputs):
        made.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, mode, **rest: compile(f, backend=backend, **rest)
    )
    return made


def assert_compiling_changes_nothing(data, make_method, device="cpu", **options):
    results = []
    for compile in (True, False):
        settings = {"server": fedssl.FedAvg(), "precision": "32", "compile": compile} | options
        module, fitter = federation(data, make_method(), **settings), trainer(3, accelerator=device)
        fitter.fit(module)
        results.append((state(module), fitter.callback_metrics["train/objective"]))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.xdist_group("inductor")  # which sets itself up once in a process
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weight", [0, 1])  # at 0 the tracked objective is the loss itself
@pytest.mark.long
def test_real_compilation_follows_schedules_and_matches_eager(data, device, weight, capsys):
    scheduled = {"temperature_schedule": "linear", "schedule": "cosine", "lr": 0.02}
    small = SMALL | {"encoder": "tiny_cnn"}
    assert_compiling_changes_nothing(
        data, lambda: Mine(**small, **scheduled, user_verification=weight), device, local_steps=2
    )
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("cls", [*METHODS[:2], *long(*METHODS[2:])])
def test_every_method_is_one_graph(data, cls, graphs, capsys):
    options = {"user_verification": 1, "lr": 0.01, "norm": "batch"}
    assert_compiling_changes_nothing(data, lambda: cls(**SMALL, **options), local_steps=2)
    assert (len(graphs), capsys.readouterr().out) == (1, "")


def test_unequal_clients_cause_no_compile_storm(data, graphs, capsys):
    ragged = {"partition": Ragged(clients=5), "clients_per_round": 5}
    assert_compiling_changes_nothing(data, lambda: Mine(**SMALL, lr=0.01), **ragged)
    assert (len(graphs), capsys.readouterr().out) == (3, "")


class Logs(SimCLR):
    def objective(self, z1, z2):
        if z1.sum().item() < 1e9:
            self.log("mine/sum", z1.sum())
        return super().objective(z1, z2)


class Anneals(SimCLR):
    def start_round(self, progress):
        self.scale = 1 + progress.done

    def objective(self, z1, z2):
        return self.scale * super().objective(z1, z2)


@pytest.mark.parametrize(("cls", "reason"), [(Logs, "data-dependent"), (Anneals, "scale")])
def test_a_method_that_cannot_be_captured_runs_eagerly_with_one_notice(
    data, cls, reason, graphs, capsys
):
    assert_compiling_changes_nothing(data, lambda: cls(**SMALL, lr=0.01), local_steps=2)
    (notice,) = capsys.readouterr().out.splitlines()
    assert notice.startswith(f"{cls.__name__} runs without compiling")
    assert reason in notice
    assert len(graphs) <= 1


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("call", [1, 2, 3])
def test_a_failure_in_either_pass_gives_its_own_reason_and_changes_nothing(
    data, monkeypatch, capsys, backward, call
):
    calls = itertools.count(1)

    def fail_in_time(*_):
        if next(calls) == call:
            raise torch.OutOfMemoryError("no room for the graph\nand much more")

    def compile(loss, **options):
        def compiled(batch):
            value = loss(batch)
            value.register_hook(fail_in_time) if backward else fail_in_time()
            return value

        return compiled

    monkeypatch.setattr(torch, "compile", compile)
    options = {"lr": 0.01, "norm": "batch"}  # whose statistics a failed step has already moved
    assert_compiling_changes_nothing(data, lambda: SimCLR(**SMALL, **options), local_steps=1)
    expected = "SimCLR runs without compiling: OutOfMemoryError: no room for the graph\n"
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize(("accumulate", "expected_graphs"), [(1, 1), (2, 0)])
def test_pooled_training_compiles_unless_it_accumulates(data, graphs, accumulate, expected_graphs):
    methods = [SimCLR(**SMALL, temperature_schedule="cosine", lr=0.01) for _ in range(2)]
    for method, compile in zip(methods, (True, False), strict=True):
        trainer(3, accumulate_grad_batches=accumulate).fit(
            method, fedssl.Pooled(data, batch_size=13, compile=compile)
        )
    assert len(graphs) == expected_graphs
    torch.testing.assert_close(*map(state, methods))


def test_auto_compiles_only_the_sizes_that_repay_it():
    method, steps = SimCLR(**SMALL), Counter({128: 300_000, 116: 100_000, 7: 50})
    gpu = Ranks(device=torch.device("cuda"))
    assert choose_step(method, gpu, "auto", steps).sizes == {128, 116}
    assert choose_step(method, gpu, "auto", Counter({128: 2000})) is None
    assert choose_step(method, gpu, False, steps) is None
    assert choose_step(method, Ranks(), "auto", steps) is None
