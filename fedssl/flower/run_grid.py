"""The grid through which a run sends messages to its sites, and collects their replies.

It lives in the process of the SuperLink, Flower's server program, and works on that program's
state. A node is Flower's number for one connected site. Flower's own grid waits for an upload that
has begun, however long that takes, and never learns of a reply that got lost. No call of this one
waits for a site.
"""

import io
import threading
import time
import zipfile
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from flwr.app import Error, Message, Metadata

from fedssl.flower import internals
from fedssl.flower.internals import NOOP_FLWR_AID, ErrorCode
from fedssl.flower.records import UPLOAD_BROKE_OFF, content_in

# A SuperNode fetches each run's app. This one names the code that the site has installed.
_APP = """\
[project]
name = "fedssl"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedssl"
components = { serverapp = "fedssl.flower.server:app", clientapp = "fedssl.flower.node:app" }
"""


@dataclass
class _Sent:
    """A message whose reply the run has yet to take.

    Attributes:
        message: Without its content, as the SuperLink's state holds and marks it.
        reply: Without its content, once that has begun to arrive.
        is_finished: Whether the site has asked for its next message, so that no more will come.
    """

    message: Message
    reply: Message | None = None
    is_finished: bool = False


class RunGrid:
    """Offers what a `Link` needs of Flower's grid, and knows each node's name by its key.

    Args:
        state: The SuperLink's `LinkState`, which holds its nodes, runs and messages.
        keys: The folder with a NAME.pub for each site that is admitted.

    Attributes:
        admitted: The name of each admitted site, by its public key.
        run: Flower's id of the present run.
    """

    def __init__(self, state: Any, keys: Path) -> None:
        self.state, self.keys = state, keys
        self.admitted: dict[bytes, str] = {}
        self.run = self._task = 0
        self._sent: dict[str, _Sent] = {}
        self._polls: dict[int, Future[bool]] = {}
        self._progress: dict[str, Any] = {}
        self._lock = threading.Lock()

    def keep_house(self) -> None:
        """Reads the folder of keys again, and tells Flower that the run is alive.

        It is called every second, so a key that is added or deleted counts at once.
        """
        admitted = {}
        for file in sorted(self.keys.glob("*.pub")):
            with suppress(OSError, ValueError):  # it may be half written
                key = load_ssh_public_key(file.read_bytes())
                admitted[internals.public_key_to_bytes(key)] = unquote(file.stem)
        for public in admitted:
            if self.state.get_node_id_by_public_key(public) is None:
                self.state.create_node(NOOP_FLWR_AID, internals.NOOP_ACCOUNT_NAME, public, 0)
        self.admitted = admitted
        self.state.acknowledge_task_heartbeat(self._task)

    # For the run.

    def begin(self) -> None:
        """Starts a new run. All that is left of the last one is dropped."""
        state, app = self.state, self.state.store_fab(internals.Fab("", _app_bundle(), {}))
        with self._lock:
            state.finish_task(self._task, internals.SubStatus.STOPPED, "")
            self._forget(list(self._sent))
            state.object_store.delete_objects_in_run(self.run)
            owner = internals.NOOP_FEDERATION_ID, None, NOOP_FLWR_AID
            self.run = state.create_run("", "", app, {}, *owner, internals.TaskType.SERVER_APP)
            self._task = state.get_run_info(run_ids=[self.run])[0].primary_task_id
            state.claim_task(self._task)
            state.activate_task(self._task)

    def names(self) -> dict[int, str]:
        """Returns the name of each node that is online."""
        nodes = self.state.get_node_info(statuses=["online"])
        return {n.node_id: name for n in nodes if (name := self.admitted.get(n.public_key))}

    def get_node_ids(self) -> list[int]:
        return list(self.names())

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Stores the messages for their sites to fetch, and returns their ids."""
        with self._lock:
            self._forget([id for id, sent in self._sent.items() if _has_expired(sent.message)])
        return [self._push(message) for message in messages]

    def pull_messages(self, ids: list[str]) -> list[Message]:
        """Returns the replies that have arrived whole, and errors for those that never will."""
        with self._lock:
            answers = {id: answer for id in ids if (answer := self._answer_to(id)) is not None}
            self._forget(list(answers))
        return [_reply(id, answer) for id, answer in answers.items()]

    def report(self, progress: dict[str, Any]) -> None:
        """Stores the run's progress, for `status` to return."""
        self._progress = progress

    def status(self) -> dict[str, Any]:
        """Returns what the run last reported, with the sites that are online and offline."""
        online = set(self.names().values())
        offline = set(self.admitted.values()) - online
        return self._progress | {"online": sorted(online), "offline": sorted(offline)}

    # For front.py.

    def asks_for_more(self, node: int) -> Future[bool]:
        """Notes that a node asks for its next message, and so has finished with its earlier ones.

        The returned future becomes True once a message waits for the node, and False if the node
        asks again before then.
        """
        poll: Future[bool] = Future()
        with self._lock:
            self._wake(node, False)
            self._polls[node] = poll
            for sent in self._sent.values():
                if sent.message.metadata.dst_node_id != node:
                    continue
                if sent.message.metadata.delivered_at:
                    sent.is_finished = True
                else:
                    self._wake(node, True)
        return poll

    def _wake(self, node: int, has_message: bool) -> None:
        """Ends the node's waiting request for a message, if it has one."""
        if poll := self._polls.pop(node, None):
            poll.set_result(has_message)

    def _push(self, message: Message) -> str:
        """Stores one message, wakes its node's waiting request, and returns the message's id."""
        store = self.state.object_store
        internals.set_metadata(message, run_id=self.run)
        with internals.no_object_id_recompute():
            internals.set_metadata(message, message_id=(id := message.object_id))
            store.preregister(self.run, internals.get_object_tree(message))
            for name, part in internals.get_all_nested_objects(message).items():
                store.put(name, part.deflate())
        with self._lock:
            self._sent[id] = _Sent(bare := internals.remove_content_from_message(message))
            if self.state.store_message_ins(bare):
                self._wake(bare.metadata.dst_node_id, True)
            else:  # it is for a node from before the server last started
                self._forget([id])
        return id

    def _answer_to(self, id: str) -> Any:
        """Returns the reply's content or error, or None if it may still come."""
        if not (sent := self._sent.get(id)):
            return Error(ErrorCode.NODE_UNAVAILABLE, "")
        if _has_expired(sent.message):
            return Error(ErrorCode.MESSAGE_UNAVAILABLE, "")
        if not sent.reply:
            sent.reply = next(iter(self.state.get_message_res({id}, self.run)), None)
        if reply := sent.reply:
            store, reply_id = self.state.object_store, reply.metadata.message_id
            if reply.has_error() and (store.get(reply_id) or sent.is_finished):
                return reply.error
            if not reply.has_error() and (content := content_in(store, reply_id)) is not None:
                return content
        if sent.is_finished:
            return Error(
                UPLOAD_BROKE_OFF if sent.reply else ErrorCode.REPLY_MESSAGE_UNAVAILABLE, ""
            )
        is_online = sent.message.metadata.dst_node_id in self.names()
        return None if is_online else Error(ErrorCode.NODE_UNAVAILABLE, "")

    def _forget(self, ids: list[str]) -> None:
        """Deletes these messages and their replies."""
        self.state.delete_messages(set(ids))
        for id in ids:
            self.state.object_store.delete(id)
            if (sent := self._sent.pop(id, None)) and sent.reply:
                self.state.object_store.delete(sent.reply.metadata.message_id)


def _app_bundle() -> bytes:
    """Returns the zip file of the Flower app that each SuperNode insists on fetching."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as bundle:
        bundle.writestr(zipfile.ZipInfo("pyproject.toml"), _APP)
    return content.getvalue()


def _has_expired(message: Message) -> bool:
    """Returns whether Flower will delete the message within a second, or has done so."""
    return message.metadata.created_at + message.metadata.ttl < time.time() + 1


def _reply(id: str, answer: Any) -> Message:
    """Returns a reply to the message of this id. A `Link` reads none of its other metadata."""
    metadata = Metadata(0, "", 0, 0, id, "", time.time(), 0, "query")
    if isinstance(answer, Error):
        return internals.make_message(metadata, error=answer)
    return internals.make_message(metadata, answer)
