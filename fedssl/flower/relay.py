"""A site's app that imports no torch. It passes each message to a worker that stays running.

Flower starts a process for every message, and torch alone takes seconds to import.
"""

import hashlib
import json
import os
import socket
import stat
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

from flwr.app import RecordDict

from fedssl.errors import UsageError
from fedssl.flower.records import from_bytes, to_bytes
from fedssl.flower.site_app import FailedElsewhere, site_app

_LONGEST_PATH = 103  # on macOS; Linux takes four more bytes


def pass_on(settings: dict[str, str], run: int, kind: str, content: RecordDict) -> RecordDict:
    with _connect(settings, run) as worker:
        try:
            worker.send_bytes(kind.encode())
            worker.send_bytes(to_bytes(content))
            if failure := worker.recv_bytes():
                raise FailedElsewhere(failure.decode())
            return from_bytes(worker.recv_bytes())
        except (EOFError, ConnectionError) as error:
            raise FailedElsewhere("a crash of its worker, perhaps for lack of memory") from error


def socket_path(settings: dict[str, str], run: int) -> Path:
    """In a folder that only this user can enter. Each run has its own, as its code may differ."""
    folder = Path(tempfile.gettempdir(), f"fedssl-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if (found.st_uid, found.st_mode & ~stat.S_ISGID) != (os.getuid(), stat.S_IFDIR | 0o700):
        raise UsageError(f"{folder} is not this user's alone: remove it, or set TMPDIR")
    site = hashlib.sha256(json.dumps([settings, str(Path.cwd())], sort_keys=True).encode())
    path = folder / f"{site.hexdigest()[:10]}-{run % 2**32:x}"
    if len(os.fsencode(path)) > _LONGEST_PATH:
        raise UsageError(f"{path} is too long for a socket: set TMPDIR to a shorter folder")
    return path


def _connect(settings: dict[str, str], run: int) -> Connection:
    path = socket_path(settings, run)
    with socket.socket(socket.AF_UNIX) as line:
        if line.connect_ex(str(path)):
            _start_worker(path, settings)
            line.connect(str(path))
        return Connection(line.detach())


def _start_worker(path: Path, settings: dict[str, str]) -> None:
    """Messages can queue at its socket while it starts."""
    for earlier in path.parent.glob(f"{path.name.partition('-')[0]}-*"):
        earlier.unlink()  # which tells that worker to leave
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        subprocess.Popen(
            [sys.executable, "-m", "fedssl.flower.worker", json.dumps(settings)],
            stdin=listener.fileno(),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # with the app's folder
        )


app = site_app(pass_on)
