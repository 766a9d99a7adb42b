"""A site's one program. It only calls out, opens no port, and never fetches an app to run."""

import threading
import time
from base64 import b64encode
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, cast

import httpx
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, TIMESTAMP_HEADER
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node as Address
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfer
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedssl.errors import UsageError
from fedssl.flower.kit import read_settings
from fedssl.flower.node import Node, failure_of
from fedssl.flower.policy import Policy
from fedssl.flower.records import reply_to
from fedssl.runtime.text import printable

_IDLE_SECONDS = 900  # after which the images and the model leave the memory
_LONGEST_PAUSE = 2


class Signer:
    """Signs with the server's time, as Flower refuses a clock that is 5 seconds ahead."""

    def __init__(self, private_key: bytes) -> None:
        self.key = cast(Any, load_ssh_private_key(private_key, None))
        self.public, self.offset = public_key_to_bytes(self.key.public_key()), timedelta()

    def intercept(self, context: Any, call_next: Any) -> httpx.Response:
        now = (datetime.now(UTC) + self.offset).isoformat()
        context.request.headers.update(
            {
                FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(self.public).decode(),
                FLEET_HTTP_SIGNATURE_HEADER: b64encode(
                    sign_message(self.key, now.encode())
                ).decode(),
                TIMESTAMP_HEADER: now,
            }
        )
        response: httpx.Response = call_next(context)
        if date := response.headers.get("date"):
            self.offset = parsedate_to_datetime(date) - datetime.now(UTC)
        return response


class SiteClient:
    """Answers the server's messages, with the key and the settings in the site's folder."""

    def __init__(self, folder: Path) -> None:
        self.settings = folder / "site.toml"
        self.policy = Policy.of(read_settings(self.settings))
        if not Path(self.policy.source).expanduser().exists():
            raise UsageError(f"{self.policy.source} does not exist: set source in site.toml")
        self.signer, trusted = Signer((folder / "site.key").read_bytes()), folder / "server.pem"
        self.fleet = FleetHttpClient.from_server_address(
            self.policy.server, False, trusted.read_bytes(), interceptors=[self.signer]
        )
        self.address: Address | None = None
        self._node: tuple[object, Node] | None = None
        self._last_heard, self._said = time.monotonic(), ""

    def run(self) -> None:
        """Until a signal. It waits for a server that is not there, or that starts again."""
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            while True:
                try:
                    self.address = self.address or self._connect()
                    time.sleep(0 if self._answer_one(self.address) else self._pause())
                except (httpx.HTTPError, transfer.ObjectPullError) as error:
                    self._wait_after(error)
        finally:
            self._leave()

    def _connect(self) -> Address:
        asked = fleet.ActivateNodeRequest(
            public_key=self.signer.public, heartbeat_interval=HEARTBEAT_MIN_INTERVAL
        )
        node_id = self.fleet.ActivateNode(asked).node_id
        self._say(f"{self.policy.site} is connected to {self.policy.server}.")
        return Address(node_id=node_id)

    def _answer_one(self, address: Address) -> bool:
        found = self.fleet.PullMessages(fleet.PullMessagesRequest(node=address))
        if not found.messages_list:
            return False
        bare = message_from_proto(found.messages_list[0])
        run, id = bare.metadata.run_id, bare.metadata.message_id
        ids = [
            part.object_id for part in objects.iterate_object_tree(found.message_object_trees[0])
        ]
        pull = calls.make_pull_object_fn_protobuf(self.fleet.PullObject, address, run)
        whole = transfer.inflate_object_from_contents(id, transfer.pull_objects(ids, pull))
        try:
            content = cast(Message, whole).content
            reply = reply_to(bare, self._node_for(run).answer(bare.metadata.message_type, content))
        except Exception as error:
            reply = reply_to(bare, failure_of(error))
        self._push(reply, address)
        self._last_heard = time.monotonic()
        return True

    def _node_for(self, run: int) -> Node:
        """A new run reads the images anew, and a change to site.toml counts at once."""
        key = run, (settings := read_settings(self.settings))
        if not self._node or self._node[0] != key:
            self._node = key, Node(settings)
        return self._node[1]

    def _push(self, reply: Message, address: Address) -> None:
        with objects.no_object_id_recompute():
            vars(reply.metadata)["_message_id"] = reply.object_id
            request = fleet.PushMessagesRequest(
                node=address,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[objects.get_object_tree(reply)],
            )
            wanted = self.fleet.PushMessages(request)
            place = address, reply.metadata.run_id, wanted.session_id
            transfer.push_objects(
                objects.get_all_nested_objects(reply),
                calls.make_push_object_fn_protobuf(self.fleet.PushObject, *place),
                object_ids_to_push=set(wanted.objects_to_push),
            )

    def _pause(self) -> float:
        """Short while a run goes on."""
        idle = time.monotonic() - self._last_heard
        self._node = None if idle > _IDLE_SECONDS else self._node
        return min(0.05 + idle / 20, _LONGEST_PAUSE)

    def _wait_after(self, error: Exception) -> None:
        """Leaving tells the server not to wait for a reply that got lost."""
        cause = str(error)
        if isinstance(error, httpx.HTTPStatusError):
            cause = f"it answered {error.response.status_code}, {error.response.text[:200]}"
        self._say(f"{self.policy.site} waits for {self.policy.server}: {cause}")
        self._leave()
        time.sleep(_LONGEST_PAUSE)

    def _leave(self) -> None:
        address, self.address = self.address, None
        with suppress(httpx.HTTPError):
            if address:
                self.fleet.DeactivateNode(fleet.DeactivateNodeRequest(node_id=address.node_id))

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_MIN_INTERVAL / 2)
            # Twice this is how long a site may be silent.
            beat = SendNodeHeartbeatRequest(node=self.address, heartbeat_interval=20)
            with suppress(httpx.HTTPError):
                if self.address:
                    self.fleet.SendNodeHeartbeat(beat)

    def _say(self, line: str) -> None:
        if line != self._said:
            print(printable(line), flush=True)
        self._said = line
