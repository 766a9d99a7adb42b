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
from fedssl.runtime.text import printable

_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
# Flower gives a message's process 30 s to start, and then starts another. If all sites start theirs
# together on a few cores, none ever makes it.
SITES_AT_ONCE = 3 * _CORES

_SECONDS_TO_START = 300
_LOWEST_PRIORITY = 19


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
    environment.setdefault("OMP_NUM_THREADS", str(max(_CORES // len(sites), 1)))
    seconds = min(max(0.1 * len(sites) / _CORES, 0.2), 1)  # or idle sites would take them all
    environment.setdefault("FLWR_SUPEREXEC_TASK_POLL_INTERVAL", str(seconds))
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
            site = stack.enter_context(_running(folder / "start.sh", log, environment))
            if len(sites) > SITES_AT_ONCE:  # Flower ends a run whose server misses its heartbeats
                os.setpriority(os.PRIO_PGRP, site.pid, _LOWEST_PRIORITY)
        subprocess.run([kit.server / "run.sh"], env=environment)
        # flwr run ends with 0 even if the run failed.
        listing = subprocess.run(
            ["flwr", "ls", "sites", "--format", "json"],
            env=environment | {"FLWR_HOME": str(kit.server / ".flwr")},
            capture_output=True,
        )
        runs = json.loads(listing.stdout).get("runs", [])
        if [run["status"] for run in runs] == ["finished:completed"]:
            return True
        causes = ", ".join(f"{run['status']} ({run['status-details']})" for run in runs)
        print(printable(f"Flower's run is {causes or 'missing'}: see {logs}"), file=sys.stderr)
        return False


@contextmanager
def _running(
    script: Path, log: Path, environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as file:
        # No session of its own, as Linux weighs priorities only within one.
        process = subprocess.Popen(
            [script],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            process_group=0,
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
