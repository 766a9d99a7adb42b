"""Several CPU processes on loopback against one."""

import functools
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ranks_worker
import torch
from helpers import ROOT, identical, long, rows, saved_weights, summary
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.accelerators import MPSAccelerator
from ranks_worker import CASES, MAIN_CASES, OTHER_CASES

from fedssl.cli import main
from fedssl.exchange.uploads import share_out
from fedssl.federation import Client
from fedssl.run.hardware import Hardware
from fedssl.runtime.ranks import Ranks

TORCHRUN = ["-m", "torch.distributed.run"]
GENTLE = ["--server=FedAvgM", "--lr=0.003", "--rounds=4", "--clients_per_round=3"]

SIGNALLED = """
import os, time, smooth

class Signalled(smooth.SimCLR):
    def loss(self, batch):
        rank, number = os.environ.get("SIGNAL", "-1 0").split()
        if self.progress.done == 1 and os.environ.get("LOCAL_RANK", "0") == rank:
            if number == "nan":
                return super().loss(batch) * float("nan")
            if number == "slow":
                os.environ.pop("SIGNAL")
                time.sleep(4)
            else:
                os.kill(os.getpid(), int(number))
        return super().loss(batch)
"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def launch(*commands):
    """Runs (arguments, variables) pairs together. The pipes close only once all ranks end."""
    loopback = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen(
            arguments, env=os.environ | loopback | variables, start_new_session=True, **pipes
        )
        for arguments, variables in commands
    ]
    try:
        outputs = [process.communicate(timeout=300) for process in started]
    except subprocess.TimeoutExpired:
        for process in started:
            os.killpg(process.pid, signal.SIGKILL)
        raise
    return [(p.returncode, *output) for p, output in zip(started, outputs, strict=True)]


def script(*flags, **variables):
    return [sys.executable, ROOT / "train.py", *flags], variables


def assert_same_to_rounding(run, alone):
    torch.testing.assert_close(saved_weights(run), saved_weights(alone), atol=5e-6, rtol=2e-5)
    assert [row["round"] for row in rows(run)] == [0, 1, 2, 3, 4]
    for name in ("train/loss", "rank/effective", "train/images"):
        assert summary(run)[name] == pytest.approx(summary(alone)[name], rel=1e-3)


@pytest.fixture(scope="module")
def results_on(warm_python, image_folder, tmp_path_factory):
    """Each rank's results. One launch serves all tests of that many ranks and those cases."""

    @functools.cache
    def results(ranks, cases):
        out = tmp_path_factory.mktemp("ranks")
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        torchrun = [warm_python, *TORCHRUN, f"--nproc-per-node={ranks}", *meeting]
        worker = [ranks_worker.__file__, image_folder, out, json.dumps(cases)]
        ((status, _, errors),) = launch(([*torchrun, *worker], {}))
        assert status == 0, errors
        return [torch.load(out / f"{rank}.pt") for rank in range(ranks)]

    return results


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("ranks", "case"),
    [
        *[(2, case) for case in MAIN_CASES],
        *long(*[(2, case) for case in OTHER_CASES], *[(3, case) for case in CASES]),
    ],
    ids=str,
)
def test_several_ranks_give_one_processs_weights(results_on, data, ranks, case):
    """Three ranks split a batch unevenly, which two never do, as it has two views an image."""
    results = results_on(ranks, MAIN_CASES if case in MAIN_CASES else OTHER_CASES)
    alone, first = ranks_worker.fit(data, *case, ranks=1), results[0][case]
    torch.testing.assert_close(first["weights"], alone["weights"], atol=5e-6, rtol=2e-5)
    torch.testing.assert_close(first["metrics"], alone["metrics"], atol=1e-4, rtol=1e-3)
    assert all(identical(other[case]["weights"], first["weights"]) for other in results[1:])


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("ranks", [2, *long(3)])
def test_sharing_clients_reduces_the_update_once_a_round(results_on, ranks):
    assert results_on(ranks, MAIN_CASES)[0]["SimCLR", "clients"]["large_reductions"] == 3


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("ranks", [2, *long(3)])
@pytest.mark.parametrize("mode", ["clients", "batch"])
def test_ranks_share_one_secret_noise_of_the_right_scale(results_on, ranks, mode):
    results = results_on(ranks, MAIN_CASES)
    assert results[0][mode].std() == pytest.approx(3 * 0.1 / 2, rel=0.015)
    assert all(torch.equal(other[mode], results[0][mode]) for other in results[1:])


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("mode", ["clients", "pooled"])
def test_all_ranks_start_from_the_first_ranks_module_of_the_users_own(results_on, data, mode):
    alone = ranks_worker.with_own_module(data, mode, ranks=1, seed=0)
    for results in results_on(2, MAIN_CASES):
        torch.testing.assert_close(results["own", mode], alone, atol=5e-6, rtol=2e-5)


@given(st.lists(st.integers(1, 500), max_size=30), st.integers(1, 8))
def test_ranks_get_balanced_shares_of_the_cohort(sizes, ranks):
    cohort = [Client(number, np.empty(size)) for number, size in enumerate(sizes)]
    shares = share_out(cohort, lambda client: len(client.rows), ranks)
    assert sorted(client.id for share in shares for client in share) == list(range(len(sizes)))
    loads = [[len(client.rows) for client in share] for share in shares]
    # No rank could hand its smallest client to the idlest and finish the round sooner.
    assert all(sum(load) - min(load, default=0) <= min(map(sum, loads)) for load in loads)


@given(st.integers(0, 50), st.integers(1, 9))
def test_shares_of_a_batch_cover_it_once(count, size):
    parts = [range(count)[Ranks(rank, size).share(count)] for rank in range(size)]
    assert [row for part in parts for row in part] == list(range(count))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_lightnings_launch_resumes_across_rank_counts_with_one_writer(train, tiny, forks):
    flags = ["--method=smooth.BYOL", *GENTLE]
    train(*flags, "--stop_after=1")
    ((status, out, errors),) = launch(
        script("--resume=run", "--devices=2", "--stop_after=3", "--wandb.mode=offline")
    )
    assert (status, errors) == (0, "")
    assert out.count("Run folder") == 1
    assert "--resume run --devices=2" in out
    assert len(list(Path().rglob("run-*.wandb"))) == 1
    assert main(["train", "--resume=run", "--wandb.mode=disabled"]) == 0
    assert_same_to_rounding("run", train(*flags, out="alone"))


def test_two_torchrun_nodes(train, tiny, forks):
    flags, port = ["--method=smooth.BYOL", "--parallel=batch", *GENTLE], free_port()
    meeting = [
        "--nnodes=2",
        "--nproc-per-node=1",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    nodes = [
        (
            [
                sys.executable,
                *TORCHRUN,
                *meeting,
                f"--node-rank={n}",
                ROOT / "train.py",
                *tiny,
                *flags,
            ],
            {},
        )
        for n in (0, 1)
    ]
    first, second = launch(*nodes)
    assert (first[0], second[0], second[1]) == (0, 0, ""), first[2] + second[2]
    (run,) = Path("runs").iterdir()
    assert_same_to_rounding(run, train(*flags, out="alone"))


def test_centralized_on_two_slurm_tasks(train, tiny, forks):
    flags = ["--centralized", "--method=smooth.SimCLR", *GENTLE]
    job = {
        "SLURM_NTASKS": "2",
        "SLURM_NTASKS_PER_NODE": "2",
        "SLURM_NNODES": "1",
        "SLURM_NODEID": "0",
    }
    job |= {
        "SLURM_JOB_NAME": "fedssl",
        "SLURM_STEP_ID": "0",
        "SLURM_NODELIST": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    tasks = [
        script(*tiny, *flags, "--out=run", **job, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01"
    ]
    assert [(status, errors) for status, _, errors in launch(*tasks)] == [(0, "")] * 2
    assert_same_to_rounding("run", train(*flags, out="alone"))


def test_a_batch_norm_encoder_on_cpu_ranks_says_that_it_does_not_sync(tiny, forks):
    ((status, out, _),) = launch(script(*tiny, "--devices=2", "--parallel=batch", "--norm=batch"))
    assert (status, out.count("BatchNorm needs GPUs")) == (0, 1)


@pytest.mark.parametrize(
    ("rank", "event"), [(1, "15"), (0, "9"), (1, "nan"), *long((0, "15"), (1, "9"))], ids=str
)
def test_a_signalled_dead_or_diverged_rank_ends_the_run(train, tiny, forks, rank, event):
    Path("signalled.py").write_text(SIGNALLED)
    flags = [*tiny, *GENTLE, "--method=signalled.Signalled", "--devices=2", "--out=run"]
    ((status, out, errors),) = launch(script(*flags, SIGNAL=f"{rank} {event}"))
    assert status != 0
    assert "Traceback" not in errors
    if event == "15":
        assert (status, summary("run")["round"], out.count("To go on")) == (143, 2, 1)
    if event == "nan":
        assert errors.count("round 2: client") == 1
    assert main(["train", "--resume=run"]) == 0
    assert_same_to_rounding("run", train(*GENTLE, "--method=smooth.SimCLR", out="alone"))


def test_a_rank_waits_for_a_slow_client_only_as_long_as_the_flag_says(tiny, forks):
    Path("signalled.py").write_text(SIGNALLED)
    flags = [*tiny, *GENTLE, "--method=signalled.Signalled", "--devices=2", "--rank_timeout=3s"]
    ((status, _, errors),) = launch(script(*flags, SIGNAL="1 slow"))
    assert (status, errors) == (1, "error: a process waited too long: raise --rank_timeout\n")


def test_apples_gpu_is_picked_for_one_process_alone(tiny, refused, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(MPSAccelerator, "is_available", lambda: False)
    assert "no Apple GPU" in refused(*tiny, "--accelerator=mps")
    monkeypatch.setattr(MPSAccelerator, "is_available", lambda: True)
    assert (Hardware().device_type, Hardware(devices=2).device_type) == ("mps", "cpu")
    assert "one device" in refused(*tiny, "--accelerator=mps", "--devices=2")


def test_impossible_hardware_is_refused(tiny, refused, monkeypatch):
    assert "--devices" in refused(*tiny, "--devices=0")
    assert "--devices" in refused(*tiny, "--devices=[0,1]")
    assert "--rank_timeout" in refused(*tiny, "--rank_timeout=30")
    assert "needs a launcher" in refused(*tiny, "--num_nodes=2")
    torchrun = {"TORCHELASTIC_RUN_ID": "a", "RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0"}
    for name, value in (torchrun | {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}).items():
        monkeypatch.setenv(name, value)
    assert "--devices 2" in refused(*tiny, "--devices=2")
