"""docs/guides/sites.md, command by command, with a real server and sites on loopback."""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_ssh_private_key, load_ssh_public_key
from helpers import ROOT, long, run_example, saved_weights, summary, write_classes

import fedssl
from fedssl.cli import main
from fedssl.flower.local import free_port

# A group starts early, so that these long tests do not end the suite on one worker.
pytestmark = pytest.mark.xdist_group("sites")

BLOCKS = re.findall(
    "```bash\n(.*?)```", (ROOT / "docs/guides/sites.md").read_text("utf-8"), re.DOTALL
)
MAKE, SIMULATE, LOCAL, KIT = BLOCKS


def run(block):
    for line in block.splitlines():
        assert main(shlex.split(line)[1:]) == 0


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture
def start(monkeypatch, warm_python, forks):
    """Starts a program that stays running. Each of fedssl's and Flower's is a fork."""
    Path("bin").mkdir()
    folder, started = Path(sysconfig.get_path("scripts")), []
    for program in [*folder.glob("fl[ow]*r*"), folder / "fedssl"]:
        Path("bin", program.name).write_text(f'#!/bin/sh\nexec "{warm_python}" "{program}" "$@"\n')
        Path("bin", program.name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("FLWR_DISABLE_UPDATE_CHECK", "1")
    monkeypatch.delenv("FLWR_HOME", raising=False)
    Path("configs").mkdir()
    Path("configs/sites.yaml").write_text(
        f"config: {ROOT}/configs/sites.yaml\nrounds: 2\nencoder: tiny_cnn\n"
        "server: FedAvgM\nbatch_size: 16\nwandb.mode: disabled\n"
    )

    def start(line):
        started.append(psutil.Popen(f"exec {line}", shell=True, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()


@pytest.mark.parametrize("has_classifier", [False, *long(True)])
def test_the_guide_goes_from_five_folders_to_a_deployment_that_matches(start, has_classifier):
    data = os.environ.get("FEDSSL_TEST_DATA")
    assert MAKE == "python examples/make_sites.py cifar10\n"
    run_example("make_sites", source=f"{data}/cifar10" if data else "demo", images=300)
    run(SIMULATE)
    assert summary("runs/sites")["train/clients"] == 5
    assert len(Path("site1.csv").read_text().splitlines()) == 1 + 60
    for site in ("site4", "site5"):
        shutil.rmtree(f"sites/{site}")
    # The classifier's masked queries take most of a deployment's time, and the kit's test has them.
    short = f" --rounds 1 --report false --classifier.enabled {has_classifier}"
    before = set(psutil.pids())
    run(LOCAL.strip() + short)
    same = LOCAL.replace("deploy --local", "train").replace("deployed", "same").strip()
    run(f"{same}{short} --secure_aggregation true")
    deployed, simulated = saved_weights("runs/deployed"), saved_weights("runs/same")
    torch.testing.assert_close(deployed, simulated, rtol=1e-4, atol=1e-5)
    for metric in ["train/loss", *["classifier/accuracy"] * has_classifier]:
        assert summary("runs/deployed")[metric] == pytest.approx(summary("runs/same")[metric])
    wait_until(lambda: not any(map(is_of_a_kit, set(psutil.pids()) - before)))


def is_of_a_kit(pid):
    with suppress(psutil.Error):
        return psutil.Process(pid).environ().get("HOME") == os.environ["HOME"]
    return False


def script(path, *arguments):
    return subprocess.run([path, *arguments], capture_output=True, text=True, timeout=300)


def test_a_kit_trains_and_classifies_under_masks_as_its_operators_run_it(start):
    port = free_port()
    run(KIT.replace("fl.example.org", f"127.0.0.1 --port {port}").strip() + " --report false")
    server, names = Path("kit/server"), ("north", "south", "east")
    for seed, name in enumerate(names):
        images = write_classes(Path("kit/sites", name, "images"), 2, per_class=10, seed=seed)
        (images / "class0").rename(images / "normal")
        (images / "class1").rename(images / "tumour")
    assert "not listening" in script(server / "run.sh").stderr
    start(server / "start.sh")
    for name in names:
        made = script(f"kit/sites/{name}/key.sh")
        admitted = script(server / "register.sh", f"../sites/{name}/{name}.pub")
        assert made.stdout.split()[-1] in admitted.stdout  # the fingerprint
        start(f"kit/sites/{name}/start.sh")
    reviewed = script("kit/sites/north/review.sh")
    assert (reviewed.returncode, "under masks" in reviewed.stdout) == (0, True)
    wait_until((server / "hub.socket").exists)
    assert script(server / "run.sh").returncode == 0
    assert summary(server / "run")["classifier/images"] == 12
    assert script(server / "status.sh").stdout.startswith("Online: east, north, south.\nNo run")
    assert "All 2 rounds of run are done" in script(server / "run.sh").stdout
    assert "running already" in script("kit/sites/north/start.sh").stderr
    assert fedssl.load_classifier(server / "run").classes == ["normal", "tumour"]
    sent = map(
        json.loads, (Path.home() / ".cache/fedssl/sent/north.jsonl").read_text().splitlines()
    )
    kinds = [entry["message"] for entry in sent]
    assert kinds.count("query.unmask") == kinds.count("train") + kinds.count("query.sums") > 2
    files = [file for file in Path("kit").rglob("*") if "images" not in file.parts]
    assert not [file for file in files if file.stat().st_mode & 0o077]

    # A site's own word counts at once, and the script then fails.
    settings = Path("kit/sites/east/site.toml")
    settings.write_text(settings.read_text().replace('"training", ', ""))
    shutil.rmtree(server / "run")
    failed = script(server / "run.sh")
    assert failed.returncode == 2
    assert "Site east refused, as the run puts training queries" in failed.stdout


def test_a_site_makes_its_own_key_and_the_server_gets_only_the_public_half(
    refused_command, monkeypatch, capsys
):
    run(KIT)
    monkeypatch.setattr(os, "umask", id)
    private = [f for f in Path("kit").rglob("*") if f.is_file() and b"PRIVATE" in f.read_bytes()]
    assert {f.as_posix() for f in private} == {"kit/server/server.key", "kit/server/authority.key"}
    monkeypatch.chdir("kit/sites/north")
    run("fedssl site key")
    key, printed = Path("site.key").read_bytes(), capsys.readouterr().out.split()[-1]
    run("fedssl site key")
    assert (Path("site.key").read_bytes(), Path("site.key").stat().st_mode & 0o077) == (key, 0)
    if shutil.which("ssh-keygen"):
        assert printed in script("ssh-keygen", "-lf", "north.pub").stdout
    shutil.copy("north.pub", "south.pub")
    shutil.copy("site.key", "east.pub")
    monkeypatch.chdir("../../server")
    run("fedssl server register ../sites/north/north.pub")
    public = load_ssh_public_key(Path("sites/north.pub").read_bytes())
    assert load_ssh_private_key(key, None).public_key() == public
    for file, words in {
        "north.pub": "there is a site north already",
        "south.pub": "is the key of north already",
        "east.pub": "is no public key",
        "site.key": "is no public key",
        "missing.pub": "is no public key",
    }.items():
        assert words in refused_command("server", "register", f"../sites/north/{file}")
    assert [file.name for file in Path("sites").iterdir()] == ["north.pub"]


def test_a_kit_can_add_a_site_or_renew_and_its_units_restart(refused_command, monkeypatch):
    run(KIT)
    assert "is not empty" in refused_command(*shlex.split(KIT)[1:])
    monkeypatch.chdir("kit/server")
    monkeypatch.setattr(os, "umask", id)
    first = Path("server.pem").read_bytes()
    run("fedssl server renew\nfedssl server register west")
    assert "already" in refused_command("server", "register", "West")
    for folder in [*Path("../sites").iterdir(), Path("new-sites/west")]:
        assert {file.name for file in folder.iterdir()} == {
            *("key.sh", "site.toml", "server.pem", "terms.json"),
            *("start.sh", "review.sh", "fedssl-site.service"),
        }
        certificate = x509.load_pem_x509_certificate(Path("server.pem").read_bytes())
        trusted = x509.load_pem_x509_certificate((folder / "server.pem").read_bytes())
        certificate.verify_directly_issued_by(trusted)
    assert x509.DNSName("fl.example.org") in certificate.extensions[0].value
    assert Path("server.pem").read_bytes() != first
    unit = configparser.ConfigParser()
    assert unit.read("fedssl-run.service")
    assert (unit["Service"]["Restart"], "Install" in unit) == ("on-failure", True)
    assert unit.read("fedssl-server.service")
    assert unit["Service"]["ExecStart"].endswith("/server/start.sh")


@pytest.mark.parametrize(
    ("sites", "flag"),
    [("a,b", "--seed=0"), ("a,b,c", "--algorithm=Median"), ("a,b,c", "--compression=TopK")],
)
def test_a_kit_that_masks_cannot_cover_needs_them_switched_off_by_name(
    refused_command, sites, flag
):
    flags = ["deploy", "--kit=kit", f"--sites={sites}", "--config=configs/sites.yaml", flag]
    assert "--secure_aggregation false" in refused_command(*flags)
    assert main([*flags, "--secure_aggregation=false"]) == 0
    assert "--secure_aggregation false" in Path("kit/server/run.toml").read_text()
    assert "masking = true" in Path("kit/sites/a/site.toml").read_text()


def test_a_simulations_config_does_not_switch_masks_off(train):
    config = train("--rounds=1", "--clients_per_round=3") / "config.yaml"
    flags = [f"--config={config}", "--partition=Natural", "--kit=kit", "--sites=a,b,c"]
    assert main(["deploy", *flags]) == 0
    assert "secure_aggregation: true" in Path("kit/server/config.yaml").read_text()


def test_a_kit_takes_no_folders_for_classes_that_only_one_site_has():
    for name in ("a", "b", "c"):
        write_classes(Path("sites", name), classes=2, per_class=2)
    for number in range(2):
        Path(f"sites/c/class{number}").rename(f"sites/c/Patient{number}")
    assert main(["deploy", "--kit=kit", "--data.source=sites", "--config=configs/sites.yaml"]) == 0
    texts = b"".join(file.read_bytes() for file in Path("kit").rglob("*") if file.is_file())
    assert (b"class1" in texts, b"Patient" in texts) == (True, False)


def test_names_in_a_kit_stay_text(refused_command):
    names = ["../up", 'a"b $(touch x)', "Zürich"]
    flags = ["deploy", "--kit=kit", f"--sites={','.join(names)}", "--config=configs/sites.yaml"]
    assert "is no host" in refused_command(*flags, "--host=a;b")
    assert main(flags) == 0
    stored = [
        tomllib.loads(file.read_text("utf-8")) for file in Path("kit/sites").glob("*/site.toml")
    ]
    assert {settings["name"] for settings in stored} == set(names)
    assert not any("touch" in script.read_text() for script in Path("kit").rglob("*.sh"))


@pytest.mark.long
def test_the_two_apps_train_on_a_flower_that_is_already_there(start):
    shutil.copytree(ROOT / "examples", "examples")
    port = free_port()
    Path.home().joinpath(".flwr").mkdir(parents=True)
    connection = f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    Path.home().joinpath(".flwr/config.toml").write_text(connection)
    start(f"flower-superlink --insecure --port {port} --disable-runtime-dependency-installation")
    wait_until(lambda: any(c.laddr.port == port for c in psutil.net_connections() if c.laddr))
    write_classes(Path("sites/site1"), classes=2, per_class=10)
    start(
        f"flower-supernode --insecure --superlink 127.0.0.1:{port} --port {free_port()} "
        """--node-config 'source="sites/site1" masking=false'"""
    )
    flags = "--config configs/sites.yaml --secure_aggregation false --out run"
    command = f"flwr run examples/flower own --stream --run-config 'sites=1 flags=\"{flags}\"'"
    subprocess.run(command, shell=True, check=True, timeout=400)
    assert summary("run")["round"] == 2


@pytest.mark.long
def test_a_kits_site_serves_flowers_own_superlink_and_never_runs_its_app(start):
    shutil.copytree(ROOT / "examples", "examples")
    Path("examples/flower/site_app.py").write_text("raise SystemExit\napp = None\n")
    port = free_port()
    flags = "--config configs/sites.yaml --secure_aggregation false"
    run(f"fedssl deploy --kit kit --sites north --port {port} {flags}")
    write_classes(Path("kit/sites/north/images"), classes=2, per_class=10)
    settings = Path("kit/sites/north/site.toml")
    settings.write_text(settings.read_text().replace("masking = true", "masking = false"))
    authority = Path("kit/server/authority.pem").resolve()
    Path.home().joinpath(".flwr").mkdir(parents=True)
    Path.home().joinpath(".flwr/config.toml").write_text(
        f'[superlink.own]\naddress = "127.0.0.1:{port}"\nroot-certificates = "{authority}"\n'
    )
    start(
        f"flower-superlink --port {port} --enable-supernode-auth --ssl-ca-certfile {authority} "
        "--ssl-certfile kit/server/server.pem --ssl-keyfile kit/server/server.key "
        "--disable-runtime-dependency-installation"
    )
    wait_until(lambda: any(c.laddr.port == port for c in psutil.net_connections() if c.laddr))
    script("kit/sites/north/key.sh")
    assert (
        script("flwr", "supernode", "register", "kit/sites/north/north.pub", "own").returncode == 0
    )
    start("kit/sites/north/start.sh")
    config = f'sites=1 flags="{flags} --out run"'
    command = ["flwr", "run", "examples/flower", "own", "--stream", "--run-config", config]
    subprocess.run(command, check=True, timeout=400)
    assert summary("run")["round"] == 2
