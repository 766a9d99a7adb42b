"""The one program that the sites can reach. It holds their messages in memory, and runs no code.

It has Flower's Fleet API and nothing else of a SuperLink. A run reaches it by a socket in the
server's folder, which only that folder's owner can open.
"""

import logging
import socket
import threading
import time
from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

import uvicorn
from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from flwr.app import Error, Message
from flwr.app.message import make_message, remove_content_from_message
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, ErrorCode, SubStatus
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.superlink.main import create_app
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fedssl.errors import UsageError
from fedssl.flower.kit import SOCKET, Switchboard
from fedssl.flower.records import reply_to
from fedssl.runtime.text import printable

_CALLS = {
    *("activate-node", "deactivate-node", "send-node-heartbeat", "pull-messages", "push-messages"),
    *("pull-object", "push-object", "confirm-message-received"),
}
_LARGEST_CALL = 2**25  # Flower cuts tensors into pieces of 5 MiB


class Hub:
    """Offers what a `Link` needs of Flower's grid. No call waits for a site.

    Args:
        keys: The folder with a NAME.pub for each site that is admitted.
    """

    def __init__(self, keys: Path) -> None:
        self.keys, self.app = keys, create_app()
        self.app.state.enable_supernode_auth = True
        self.state = self.app.state.linkstate_factory.state()
        self.admitted: dict[bytes, str] = {}
        self._run = self._task = 0
        self._sent: dict[str, tuple[Message, str]] = {}
        self._arriving: dict[str, Message] = {}

    def keep_house(self) -> None:
        """A key that is added or deleted counts at once."""
        found = {}
        for file in sorted(self.keys.glob("*.pub")):
            with suppress(OSError, ValueError):  # it may be half written
                key: Any = load_ssh_public_key(file.read_bytes())
                found[public_key_to_bytes(key)] = unquote(file.stem)
        for key in found:
            if self.state.get_node_id_by_public_key(key) is None:
                self.state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, 0)
        self.admitted = found
        self.state.acknowledge_task_heartbeat(self._task)

    def begin(self) -> int:
        """A new run, whose id it returns. All that is left of the last one is dropped."""
        state = self.state
        state.finish_task(self._task, SubStatus.STOPPED, "")
        state.delete_messages(set(self._sent))
        state.object_store.delete_objects_in_run(self._run)
        self._sent, self._arriving = {}, {}
        self._run = state.create_run(
            "", "", "", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        self._task = state.get_run_info(run_ids=[self._run])[0].primary_task_id
        state.claim_task(self._task)
        state.activate_task(self._task)
        return self._run

    def names(self) -> dict[int, str]:
        """Of the nodes that are online, as their keys give them."""
        nodes = self.state.get_node_info(statuses=["online"])
        return {n.node_id: name for n in nodes if (name := self.admitted.get(n.public_key))}

    def get_node_ids(self) -> list[int]:
        return list(self.names())

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        self._forget([id for id, (m, _) in self._sent.items() if _expiry(m) < time.time()])
        for message in messages:
            with objects.no_object_id_recompute():
                vars(message.metadata)["_message_id"] = id = message.object_id
                self.state.object_store.preregister(self._run, objects.get_object_tree(message))
                for name, part in objects.get_all_nested_objects(message).items():
                    self.state.object_store.put(name, part.deflate())
            bare = remove_content_from_message(message)
            self._sent[id] = bare, self._start_of(message)
            if not self.state.store_message_ins(bare):
                raise UsageError("another run has taken over the server: stop that, and resume")
            ids.append(id)
        return ids

    def pull_messages(self, ids: list[str]) -> list[Message]:
        """The replies that have arrived whole."""
        replies = {id: reply for id in ids if (reply := self._reply_to(id))}
        self._forget(list(replies))
        return list(replies.values())

    def _reply_to(self, id: str) -> Message | None:
        message, started = self._sent[id]
        if _expiry(message) < time.time() + 1:
            return _failure(message, ErrorCode.MESSAGE_UNAVAILABLE)
        if id not in self._arriving and (found := self.state.get_message_res({id}, self._run)):
            self._arriving[id] = found[0]
        if reply := self._arriving.get(id):
            if reply.has_error():
                return reply
            parts = dict(self._parts(reply))
            if parts and all(parts.values()):
                whole = cast(
                    Message, inflate_object_from_contents(reply.metadata.message_id, parts)
                )
                return make_message(reply.metadata, whole.content)
        is_there = message.metadata.dst_node_id in self.names()
        if not is_there or (message.metadata.delivered_at and self._start_of(message) != started):
            return _failure(message, ErrorCode.NODE_UNAVAILABLE)
        return None

    def _parts(self, reply: Message) -> Iterator[tuple[str, bytes]]:
        """Those that are still on their way are empty."""
        store = self.state.object_store
        if reply.metadata.message_id in store:
            for part in objects.iterate_object_tree(
                store.get_object_tree(reply.metadata.message_id)
            ):
                yield part.object_id, store.get(part.object_id) or b""

    def _start_of(self, message: Message) -> str:
        """When its site last started."""
        (node,) = self.state.get_node_info(node_ids=[message.metadata.dst_node_id])
        return str(node.last_activated_at)

    def _forget(self, ids: list[str]) -> None:
        self.state.delete_messages(set(ids))
        for id in ids:
            del self._sent[id]
            self.state.object_store.delete(id)
            if reply := self._arriving.pop(id, None):
                self.state.object_store.delete(reply.metadata.message_id)


def _expiry(message: Message) -> float:
    return message.metadata.created_at + message.metadata.ttl


def _failure(message: Message, code: int) -> Message:
    return reply_to(message, Error(code, ""))


def for_sites_only(hub: Hub) -> ASGIApp:
    """Turns a stranger away before it reads the body. Flower then checks the key's signature."""

    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        headers, key = Headers(scope=scope), b""
        with suppress(ValueError):
            key = b64decode(headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, ""))
        length, app = headers.get("content-length", ""), cast(ASGIApp, hub.app)
        if scope.get("method") != "POST" or scope["path"].removeprefix("/v1/fleet/") not in _CALLS:
            app = PlainTextResponse("Not Found", 404)
        elif key not in hub.admitted:
            app = PlainTextResponse("this key is not admitted", 401)
        elif not length.isdigit() or int(length) > _LARGEST_CALL or "transfer-encoding" in headers:
            app = PlainTextResponse("too large", 413)
        await app(scope, receive, send)

    return gate


def listen(host: str, port: int) -> None:
    """In the server's folder, until a signal."""
    logging.getLogger("flwr").setLevel(logging.WARNING)
    hub = Hub(Path("sites"))
    hub.keep_house()
    tls: dict[str, Any] = {"ssl_certfile": "server.pem", "ssl_keyfile": "server.key"}
    quiet: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_level": "warning"}
    config = uvicorn.Config(for_sites_only(hub), host, port, **tls | quiet)
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise UsageError(f"cannot listen on port {port} ({error.strerror}): free it") from error
    Path(SOCKET).unlink(missing_ok=True)
    Switchboard.register("hub", lambda: hub)
    runs = Switchboard(SOCKET, b"").get_server()
    Path(SOCKET).chmod(0o600)

    def keep_house() -> None:
        while True:
            time.sleep(1)
            hub.keep_house()

    for job in (runs.serve_forever, keep_house):
        threading.Thread(target=job, daemon=True).start()
    names = printable(", ".join(hub.admitted.values()))
    print(f"Listening on port {port} for the sites {names}.", flush=True)
    uvicorn.Server(config).run([listener])
