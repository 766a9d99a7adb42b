"""Runs a kit's server and sites on this machine, and stops them all afterwards."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fedssl.errors import UsageError
from fedssl.flower.kit import Kit

_SECONDS_TO_START = 300


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def run_here(kit: Kit, sites: Sequence[str], logs: Path) -> bool:
    """Whether the run ended well. Each program's output goes to a file in `logs`."""
    environment = os.environ | {
        "PATH": os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)]),
        "TMPDIR": str(kit.folder),  # the sites' workers leave when their sockets there are gone
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
    }
    # They all share this machine's cores.
    environment.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // len(sites), 1)))
    logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        log = logs / "server.log"
        server = stack.enter_context(_running(kit.server / "start.sh", log, environment))
        _wait_for_port(kit.port, server, log)
        with _running(kit.server / "register.sh", logs / "register.log", environment) as process:
            if process.wait():
                raise UsageError(f"the sites could not be registered: see {logs / 'register.log'}")
        for folder in map(kit.site, sites):
            log = logs / f"site-{folder.name}.log"
            stack.enter_context(_running(folder / "start.sh", log, environment))
        subprocess.run([kit.server / "run.sh"], env=environment)
        # flwr run ends with 0 even if the run failed.
        listing = subprocess.run(
            ["flwr", "ls", "sites", "--format", "json"],
            env=environment | {"FLWR_HOME": str(kit.server / ".flwr")},
            capture_output=True,
        )
        runs = json.loads(listing.stdout).get("runs", [])
        return [run["status"] for run in runs] == ["finished:completed"]


@contextmanager
def _running(
    script: Path, log: Path, environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as file:
        process = subprocess.Popen(
            [script], env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_for_port(port: int, server: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.1)
    raise UsageError(f"Flower's SuperLink did not start: see {log}")
