"""Runs the SuperNode, Flower's client program, which holds a site's connection to the server.

It has a process of its own, opens no port, and needs no torch. Its standard input is a socket to
the site's main process (`executor.py`), which first sends the site's settings and then answers each
message. The app that the SuperNode fetches is never unpacked or run.
"""

import logging
import os
import queue
import signal
import threading
from base64 import b64encode
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import httpx
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from fedssl.flower import internals
from fedssl.flower.internals import InMemoryNodeState
from fedssl.flower.kit import NOT_ADMITTED
from fedssl.flower.records import content_in, reply_to
from fedssl.runtime.text import printable

_LONGEST_PAUSE = 2
_PIECE_BYTES = 1_000_000  # with its framing, a piece fits nginx's default limit of 1 MiB
# Flower waits 30 s for everything, and so would not notice for that long that a link is back.
_CONNECTING = httpx.Timeout(30, connect=5).as_dict()
_POLLING = httpx.Timeout(10, connect=5).as_dict()
_CLOCK_TOLERANCE = timedelta(seconds=2)


class Signer:
    """Signs each call to the server with the site's key and the server's time.

    Flower refuses a clock that is 5 seconds ahead, so the time comes from the server's last
    response. The signer also prints why the site waits, and has Flower try again where that would
    end the program.

    Attributes:
        offset: How far the server's clock is ahead of the site's.
    """

    def __init__(self, site: str, server: str, private_key: Any, public_key: Any) -> None:
        self.site, self.server, self.key = site, server, private_key
        self.public, self.offset = internals.public_key_to_bytes(public_key), timedelta()
        self._last_said = ""

    def intercept(self, context: Any, call_next: Any) -> httpx.Response:
        """Signs and makes one HTTP call, and repeats it if it was refused for a wrong clock."""
        is_poll = context.request.url.path.endswith("/pull-messages")
        context.request.extensions["timeout"] = _POLLING if is_poll else _CONNECTING
        try:
            offset, response = self.offset, self._signed(context, call_next)
            if response.status_code == 401 and abs(self.offset - offset) > _CLOCK_TOLERANCE:
                response = self._signed(context, call_next)
            if response.status_code == 401 and response.text == NOT_ADMITTED:
                raise httpx.ConnectError("it has not admitted this key: send it the .pub file")
        except httpx.TransportError as error:
            self._say(f"waits for {self.server}: {str(error) or type(error).__name__}")
            raise httpx.ConnectError("the server cannot be reached") from error
        if response.status_code == 413:
            self._say("cannot upload, as a proxy limits the size of a request: allow 1 MiB")
        elif response.status_code in (502, 504):
            self._say(f"waits for {self.server}: its proxy answered {response.status_code}")
        elif response.is_success:
            self._say(f"is connected to {self.server}")
        return response

    def _signed(self, context: Any, call_next: Any) -> httpx.Response:
        """Signs and makes the call, and learns the server's time from the response."""
        now = (datetime.now(UTC) + self.offset).isoformat()
        signature = internals.sign_message(self.key, now.encode())
        context.request.headers.update(
            {
                internals.FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(self.public).decode(),
                internals.FLEET_HTTP_SIGNATURE_HEADER: b64encode(signature).decode(),
                internals.TIMESTAMP_HEADER: now,
            }
        )
        response: httpx.Response = call_next(context)
        if date := response.headers.get("date"):
            self.offset = parsedate_to_datetime(date) - datetime.now(UTC)
        return response

    def _say(self, what: str) -> None:
        """Prints the state of the connection, if that has changed."""
        if what != self._last_said:
            with suppress(OSError):  # the disk under the log may be full
                print(printable(f"{self.site} {what}."), flush=True)
        self._last_said = what


class Answering(InMemoryNodeState):
    """A SuperNode's state that gets each reply from the executor when the SuperNode looks for it.

    With Flower's own executor, that takes a port, a new process, and pauses of half a second.
    """

    def __init__(self, object_store: Any, executor: Connection) -> None:
        super().__init__(object_store)
        self._executor, self._answers = executor, queue.SimpleQueue[Any]()
        threading.Thread(target=self._listen, daemon=True).start()

    def create_task(self, *args: Any, **kwargs: Any) -> int:
        """Returns an id without storing a task, as none would ever be claimed."""
        return 1

    def get_messages_legacy(self, **filters: Any) -> Any:
        """Has the executor answer every waiting message, before the SuperNode collects replies."""
        for message in super().get_messages_legacy(is_reply=False):
            about, store = message.metadata, self.object_store
            self.record_message_processing_start(about.message_id)
            content = content_in(store, about.message_id)
            store.delete(about.message_id)
            self._executor.send((about.run_id, about.message_type, content))
            internals._insert_message(reply_to(message, self._answers.get()), self, store)
            self.record_message_processing_end(about.message_id)
        return super().get_messages_legacy(**filters)

    def _listen(self) -> None:
        """Queues the executor's answers, and ends this process when the executor has gone."""
        with suppress(EOFError, OSError):
            while True:
                self._answers.put(self._executor.recv())
        os.kill(os.getpid(), signal.SIGTERM)  # Flower then tells the server that the site has left


def main() -> None:
    """Reads the site's settings from the executor, and runs the SuperNode until a signal."""
    executor = Connection(os.dup(0))
    site, server, private_key, authority = executor.recv()
    key = load_ssh_private_key(private_key, None)
    internals.configure_supernode(partial(Signer, site, server), _LONGEST_PAUSE, _PIECE_BYTES)
    logging.getLogger("flwr").setLevel(logging.ERROR)
    states = internals.NodeStateFactory(stores := internals.ObjectStoreFactory())
    states.state_instance = Answering(stores.store(), executor)
    internals.start_client_internal(
        state_factory=states,
        server_address=server,
        node_config={},
        root_certificates=authority,
        authentication_keys=(key, key.public_key()),
        isolation=internals.ISOLATION_MODE_PROCESS,
    )


if __name__ == "__main__":
    main()
