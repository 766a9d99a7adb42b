"""docs/sites.md, command by command, with a real SuperLink and SuperNodes on loopback."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_ssh_private_key, load_ssh_public_key
from grid import deploy
from helpers import ROOT, rows, run_example, saved_weights, summary, write_classes

from fedssl.cli import main

# A group starts early, so that these long tests do not end the suite on one worker.
pytestmark = pytest.mark.xdist_group("sites")

BLOCKS = re.findall("```bash\n(.*?)```", (ROOT / "docs/sites.md").read_text("utf-8"), re.DOTALL)
MAKE, SIMULATE, LOCAL, KIT, SERVER, SITE, RUN = BLOCKS


class Shell:
    """Runs the guide's lines on free ports. One that ends in & stays running."""

    def __init__(self):
        sockets = {port: socket.create_server(("127.0.0.1", 0)) for port in (8000, 9094, 9095)}
        self.ports = {str(port): str(s.getsockname()[1]) for port, s in sockets.items()}
        for each in sockets.values():
            each.close()
        self.started = []

    def run(self, block):
        for line in re.sub("8000|9094|9095", lambda m: self.ports[m[0]], block).splitlines():
            if line.startswith("fedssl "):  # in this process, to save its start
                assert main(line.split()[1:]) == 0
            elif line.endswith("&"):
                self.start(line.removesuffix("&"))
            else:
                subprocess.run(line, shell=True, check=True, timeout=400)

    def start(self, line):
        self.started.append(psutil.Popen(f"exec {line}", shell=True, start_new_session=True))
        if "flower-superlink" in line:
            wait_until(self.is_listening)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(self.ports["8000"]))) == 0


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)


@pytest.fixture
def shell(monkeypatch, warm_python):
    """Flower starts a program for each message, and here each is a fork."""
    Path("bin").mkdir()
    for program in Path(sys.executable).parent.glob("fl[ow]*r*"):
        Path("bin", program.name).write_text(f'#!/bin/sh\nexec "{warm_python}" "{program}" "$@"\n')
        Path("bin", program.name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("FLWR_DISABLE_UPDATE_CHECK", "1")
    monkeypatch.delenv("FLWR_HOME", raising=False)
    shutil.copytree(ROOT / "examples", "examples")
    Path("configs").mkdir()
    Path("configs/sites.yaml").write_text(
        f"config: {ROOT}/configs/sites.yaml\nrounds: 2\nencoder: tiny_cnn\n"
        "server: FedAvgM\nbatch_size: 16\n"
    )
    yield (shell := Shell())
    for process in shell.started:
        kill(process)


def test_the_guide_goes_from_five_folders_to_a_deployment_that_matches(shell):
    data = os.environ.get("FEDSSL_TEST_DATA")
    assert MAKE == "python examples/make_sites.py cifar10\n"
    run_example("make_sites", source=f"{data}/cifar10" if data else "demo", images=300)
    shell.run(SIMULATE)
    assert summary("runs/sites")["train/clients"] == 5
    assert len(Path("site1.csv").read_text().splitlines()) == 1 + 60
    for site in ("site4", "site5"):
        shutil.rmtree(f"sites/{site}")
    # Flower starts a program for each message, and an evaluation takes a dozen.
    short = " --rounds 1 --classifier.enabled false"
    before = set(psutil.pids())
    shell.run(LOCAL.strip() + short)
    shell.run(LOCAL.replace("deploy --local", "train").replace("deployed", "same").strip() + short)
    deployed, simulated = saved_weights("runs/deployed"), saved_weights("runs/same")
    torch.testing.assert_close(deployed, simulated, rtol=1e-4, atol=1e-5)
    assert summary("runs/deployed")["train/loss"] == pytest.approx(
        summary("runs/same")["train/loss"]
    )
    wait_until(lambda: not any(map(works_here, set(psutil.pids()) - before)))


def works_here(pid):
    with suppress(psutil.Error):
        return Path(psutil.Process(pid).cwd()) == Path.cwd()
    return False


def test_a_kit_gives_each_site_its_own_key_and_the_server_a_config_that_trains(
    sites, refused_command
):
    assert main(KIT.split()[1:]) == 0
    keys = {name: Path("kit/sites", name, "site.key") for name in ("north", "south", "east")}
    for name, key in keys.items():
        assert key.stat().st_mode & 0o777 == 0o600
        public = load_ssh_public_key(Path("kit/server/sites", f"{name}.pub").read_bytes())
        assert load_ssh_private_key(key.read_bytes(), None).public_key() == public
        assert {file.name for file in key.parent.iterdir()} == {
            "site.key",
            "site.toml",
            "server.pem",
            "start.sh",
        }
    certificate = x509.load_pem_x509_certificate(Path("kit/sites/east/server.pem").read_bytes())
    assert x509.DNSName("fl.example.org") in certificate.extensions[0].value
    assert rows(deploy(sites, "--config=kit/server/config.yaml", "--rounds=1"))[-1]["server/lr"]
    assert "is not empty" in refused_command(*KIT.split()[1:])


def test_names_in_a_kit_stay_text(refused_command):
    names = ["../up", 'a"b $(touch x)', "Zürich"]
    flags = ["deploy", "--kit=kit", f"--sites={','.join(names)}", "--data.image_size=16"]
    assert "is no host" in refused_command(*flags, "--host=a;b")
    assert main(flags) == 0
    stored = [
        tomllib.loads(file.read_text("utf-8")) for file in Path("kit/sites").glob("*/site.toml")
    ]
    assert {settings["name"] for settings in stored} == set(names)
    assert not any("touch" in script.read_text() for script in Path("kit").rglob("*.sh"))


_STALLING = """
import os, pathlib, time, fedssl

class Stalling(fedssl.Average):
    def train(self, site):
        if (site.client.id, site.progress.done) == (1, 1):
            pathlib.Path("stalled").touch()
            time.sleep(600)
        site.fit()
"""


@pytest.mark.skipif(not all(map(shutil.which, ["openssl", "ssh-keygen"])), reason="makes keys")
@pytest.mark.long
def test_over_tls_a_killed_node_does_not_stop_the_run_and_the_server_resumes(shell):
    for site in (1, 2):
        write_classes(Path(f"sites/site{site}"), classes=2, per_class=10, seed=site)
    Path("examples/flower/mine.py").write_text(_STALLING)
    shell.run(SERVER + SITE)
    shell.run(SITE.replace("site1", "site2").replace("9094", "9095"))
    second = shell.started[-1]
    shell.start(
        RUN.replace(
            "--out", "--method BYOL --algorithm mine.Stalling --classifier.enabled false --out"
        ).strip()
    )
    wait_until(lambda: Path("stalled").exists() or shell.started[-1].poll() is not None)
    kill(second)
    assert shell.started[-1].wait(300) == 0  # Flower misses the node's heartbeat within a minute
    shell.run(re.sub("sites=.*", 'sites=1 flags="--resume run --rounds 3"\'', RUN))
    assert [row["train/clients"] for row in rows("run")[-3:]] == [2, 1, 1]
    assert summary("run")["round"] == 3
