"""Lets a run call the `RunGrid` in the SuperLink's process, which outlives any one run.

The SuperLink is Flower's server program, and a `RunGrid` sends messages to the sites through it.

The calls go through a Unix socket that only the owner of the server's folder can open.
"""

import socket
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from fedssl.errors import UsageError

SOCKET = "hub.socket"
_CALLS = ("begin", "names", "get_node_ids", "push_messages", "pull_messages", "report", "status")


def offer(grid: Any, folder: Path) -> None:
    """Serves the methods of a `RunGrid` on the folder's socket, in background threads."""
    (path := folder / SOCKET).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o600)
    listener.listen()

    def accept() -> None:
        while True:
            caller = Connection(listener.accept()[0].detach())
            threading.Thread(target=_answer, args=[grid, caller], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def _answer(grid: Any, caller: Connection) -> None:
    """Answers one caller until it hangs up, and refuses it once another run has begun."""
    own_run = None
    with caller, suppress(EOFError, OSError):
        while True:
            name, arguments = caller.recv()
            if name not in ("begin", "status") and own_run != grid.run:
                caller.send(UsageError("another run has taken the server: stop that, and resume"))
                continue
            result = getattr(grid, name)(*arguments)
            own_run = grid.run if name == "begin" else own_run
            caller.send(result)


class RemoteGrid:
    """Has the methods of a `RunGrid`, and calls them through the socket.

    If the SuperLink stops, a call waits for it to start again.

    Args:
        folder: The server's folder.
        timeout: The most seconds that a call then waits.
    """

    def __init__(self, folder: Path, timeout: float = 0) -> None:
        self.address, self.timeout = str(folder / SOCKET), timeout
        try:
            self._server = Client(self.address)
        except OSError as error:
            raise UsageError("the server is not listening: start it with ./start.sh") from error

    def __getattr__(self, name: str) -> Any:
        if name not in _CALLS:
            raise AttributeError(name)
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        """Makes one call, and tries again until the timeout if the SuperLink has stopped."""
        deadline = None
        while True:
            try:
                if deadline:  # the last try failed, so connect anew
                    self._server = Client(self.address)
                    self._exchange("begin")
                return self._exchange(name, *arguments)
            except (EOFError, OSError) as error:
                if not deadline and self.timeout:
                    print("The server has stopped. The run waits for it.", flush=True)
                deadline = deadline or time.monotonic() + self.timeout
                if time.monotonic() >= deadline:
                    raise UsageError("the server stopped: start it again, and resume") from error
                time.sleep(0.5)

    def _exchange(self, name: str, *arguments: Any) -> Any:
        """Sends one call over the socket, and returns its result or raises its `UsageError`."""
        self._server.send((name, arguments))
        if isinstance(result := self._server.recv(), UsageError):
            raise result
        return result
