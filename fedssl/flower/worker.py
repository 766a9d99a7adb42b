"""The process that keeps a site's libraries, images and model loaded between messages.

`relay.py` starts it, with the socket to listen on as its standard input. It leaves when that
socket's file is gone, or after a while without a message. All that must last is on the disk.
"""

import json
import os
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

from fedssl.flower.node import Node
from fedssl.flower.records import from_bytes, to_bytes

_IDLE_SECONDS = 900


def work(listener: socket.socket, settings: dict[str, str]) -> None:
    path, last = Path(listener.getsockname()), time.monotonic()
    node = cache(lambda: Node(settings))
    while (is_called := select.select([listener], [], [], 1)[0]) or path.exists():
        if is_called:
            with Connection(listener.accept()[0].detach()) as relay:
                _answer(relay, node)
            last = time.monotonic()
        elif time.monotonic() - last > _IDLE_SECONDS:
            path.unlink(missing_ok=True)


def _answer(relay: Connection, node: Callable[[], Node]) -> None:
    kind, content = relay.recv_bytes().decode(), from_bytes(relay.recv_bytes())
    try:
        with _leaving_if_abandoned(relay):
            reply = to_bytes(node().answer(kind, content))
    except Exception as error:
        traceback.print_exc()
        relay.send_bytes(type(error).__name__.encode())
    else:
        relay.send_bytes(b"")
        relay.send_bytes(reply)
    sys.stdout.flush()


@contextmanager
def _leaving_if_abandoned(relay: Connection) -> Iterator[None]:
    """Or a run that was stopped would keep the site busy."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if relay.poll():  # it says nothing more, so it has hung up
                os._exit(1)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


if __name__ == "__main__":
    work(socket.socket(fileno=sys.stdin.fileno()), json.loads(sys.argv[1]))
