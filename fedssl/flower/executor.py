"""The program that a site runs. It answers the messages that its SuperNode fetches.

The SuperNode is Flower's client program, which holds the site's connection to the server.
"""

import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from flwr.app import Error, RecordDict

from fedssl.errors import UsageError
from fedssl.flower import records
from fedssl.flower.kit import SITE_KEY, read_settings
from fedssl.flower.node import Node, failure_of
from fedssl.flower.policy import Policy
from fedssl.flower.wire import facts_in
from fedssl.runtime.text import printable

_IDLE_SECONDS = 900  # after which the images and the model leave the memory
_SECONDS_BETWEEN_STARTS = 10


class Executor:
    """Answers the server's messages, with the key and the `site.toml` in the site's folder.

    It keeps the images and the model loaded between messages.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.settings = folder, folder / "site.toml"
        self.policy = Policy.of(read_settings(self.settings))
        if not Path(self.policy.source).expanduser().exists():
            raise UsageError(f"{self.policy.source} does not exist: set source in site.toml")
        self._node: tuple[object, Node] | None = None

    def run(self) -> None:
        """Answers messages until a signal, and starts a new SuperNode whenever the last one ends.

        A SuperNode ends when its server restarts. A lock keeps the site from running twice.
        """
        try:
            lock = FileLock(self.folder / ".lock", timeout=0).acquire()
        except Timeout:
            raise UsageError("this site is running already: stop that program first") from None
        with lock:
            while True:
                started = time.monotonic()
                self._run_supernode()
                time.sleep(max(started + _SECONDS_BETWEEN_STARTS - time.monotonic(), 0))

    def answer(self, run: int, kind: str, content: RecordDict) -> RecordDict | Error:
        """Returns the reply to one message of Flower's run `run`, or the error to send instead.

        A new run reads the images anew, and a change to site.toml counts from the next message.
        """
        try:
            if kind in (records.VISIT, records.SUMS, records.ROW):
                _announce(facts_in(content))
            key = run, (settings := read_settings(self.settings))
            if not self._node or self._node[0] != key:
                self._node = key, Node(settings)
            return self._node[1].answer(kind, content)
        except Exception as error:
            return failure_of(error)

    def _run_supernode(self) -> None:
        """Starts a SuperNode in a process of its own, and answers it until it ends."""
        keys = [(self.folder / name).read_bytes() for name in (SITE_KEY, "server.pem")]
        own_end, supernode_end = Pipe()
        with supernode_end:
            supernode = subprocess.Popen(
                [sys.executable, "-m", "fedssl.flower.supernode"], stdin=supernode_end.fileno()
            )
        with supernode, own_end, suppress(EOFError, OSError):
            own_end.send((self.policy.site, self.policy.server, *keys))
            self._serve(own_end)

    def _serve(self, supernode: Connection) -> None:
        """Answers each message from the SuperNode, and frees the images and the model when idle."""
        while True:
            if supernode.poll(_IDLE_SECONDS):
                supernode.send(self.answer(*supernode.recv()))
            else:
                self._node = None


def _announce(facts: dict[str, Any]) -> None:
    """Prints a message's run, round and query, so that a later error can be traced to them."""
    with suppress(OSError, KeyError):  # the disk under the output may be full
        line = f"Run {facts['run']:x}, round {facts['round']}: {facts['task']}"
        print(printable(line), flush=True)
