"""The thin app at a site, and the worker behind it."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
from grid import deploy, simulate
from helpers import ROOT, rows, saved_weights

import fedssl
from fedssl.flower import relay

_CRASHING = """
import os, fedssl

class Crashing(fedssl.Average):
    def train(self, site):
        with open("visits", "a") as file:
            print(site.client.id, os.getpid(), file=file)
        if (site.client.id, site.progress.done) == (0, 1):
            os._exit(9)
        site.fit()
"""


@pytest.fixture
def sockets(monkeypatch):
    """A socket's path must be short."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder, f"fedssl-{os.getuid()}")


@pytest.fixture
def relayed(sites, sockets, forks):
    sites.app = relay.app
    return sites


def test_sites_behind_workers_give_the_simulations_weights(relayed, sockets):
    flags = ["--method=BYOL", "--secure_aggregation=true", "--clients_per_round=3", "--rounds=2"]
    deployed = deploy(relayed, *flags)
    torch.testing.assert_close(saved_weights(deployed), saved_weights(simulate(*flags)))
    assert (sockets.stat().st_mode & 0o777, len(list(sockets.iterdir()))) == (0o700, 3)


def test_a_worker_stays_is_replaced_after_a_crash_and_leaves_with_its_socket(
    relayed, sockets, capsys
):
    Path("mine.py").write_text(_CRASHING)
    run = deploy(relayed, "--algorithm=mine.Crashing", "--clients_per_round=3")
    assert [row["train/clients"] for row in rows(run)[-3:]] == [3, 2, 3]
    assert "site1 gave a crash of its worker" in capsys.readouterr().out
    visits = [tuple(map(int, line.split())) for line in Path("visits").read_text().splitlines()]
    assert [len({pid for site, pid in visits if site == own}) for own in range(3)] == [2, 1, 1]
    for path in sockets.iterdir():
        path.unlink()
    deadline = time.monotonic() + 60
    while any(psutil.pid_exists(pid) for _, pid in visits):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_folder_for_sockets_that_others_can_enter_is_refused(sockets):
    sockets.mkdir()
    sockets.chmod(0o755)
    with pytest.raises(fedssl.UsageError, match="not this user's alone"):
        relay.socket_path({"source": "images"}, 1)


def test_a_folder_too_deep_for_a_socket_is_refused(monkeypatch):
    (folder := Path("deep" * 30).absolute()).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with pytest.raises(fedssl.UsageError, match="set TMPDIR"):
        relay.socket_path({"source": "images"}, 1)


@pytest.mark.slow
def test_the_sites_app_imports_no_torch():
    program = "import sys, site_app; sys.exit('torch' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT / "examples/flower", env=environment, check=True
    )
