"""Runs a kit's server and sites on this machine, and stops them all afterwards."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from fedssl.errors import UsageError
from fedssl.flower.grid_socket import SOCKET
from fedssl.flower.kit import Kit


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextmanager
def running(kit: Kit, sites: Sequence[str], logs: Path) -> Iterator[None]:
    """Within the block, the kit's server and these sites run as processes on this machine.

    Each one's output goes to a file in `logs`.
    """
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // len(sites), 1))}
    logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:

        def start(role: str, folder: Path, log: str) -> subprocess.Popen[bytes]:
            with (logs / log).open("ab") as file:
                process = subprocess.Popen(
                    [sys.executable, "-m", "fedssl", role, "start", "--attached"],
                    cwd=folder,
                    env=threads | os.environ | {"no_proxy": kit.host},
                    stdin=subprocess.PIPE,
                    stdout=file,
                    stderr=file,
                    process_group=0,  # Ctrl-C is for the run, which may finish its round
                )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        server = start("server", kit.server, "server.log")
        for folder in map(kit.site, sites):
            start("site", folder, f"site-{folder.name}.log")
        while not (kit.server / SOCKET).exists():
            if server.poll() is not None:
                raise UsageError(f"the server did not start: see {logs / 'server.log'}")
            time.sleep(0.1)
        yield
