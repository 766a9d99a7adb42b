"""A federation whose clients are played by their own machines."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedssl.errors import UsageError
from fedssl.federation import Client, Federation, Message, Update, Weights
from fedssl.federation.client_states import ClientStates
from fedssl.federation.messages import Work
from fedssl.federation.simulator import Visit
from fedssl.federation.site import Task
from fedssl.flower.link import Link
from fedssl.flower.roster import Roster
from fedssl.flower.wire import VISIT, Payload, VisitRequest
from fedssl.methods import Method
from fedssl.models.freezing import frozen_tensors
from fedssl.options.layers import Layer
from fedssl.schedules import Progress
from fedssl.text import listed


class Coordinator(Federation):
    """A site that does not reply counts as one that dropped out. `flags` configure the sites."""

    def __init__(self, link: Link, roster: Roster, flags: Layer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.link, self.roster, self.flags = link, roster, flags
        self._have_frozen: set[str] = set()

    def ask(self, kind: str, payloads: Mapping[str, Payload]) -> dict[str, Payload]:
        """The frozen tensors go to a site once, and again if it has failed since."""
        self.link.wait_for(1)  # or the rounds would run out with nobody there
        self.link.greet()
        frozen = frozen_tensors(self.method)
        whole = {
            name: payload if name in self._have_frozen else replace(payload, frozen=frozen)
            for name, payload in payloads.items()
        }
        replies = self.link.ask(kind, whole)
        self._have_frozen = (self._have_frozen - payloads.keys()) | replies.keys()
        return replies

    def dispatch(
        self, clients: Sequence[Client], messages: Mapping[int, Message], task: Task, at: Progress
    ) -> tuple[Sequence[Client], Visit]:
        names, payloads = self.roster.names, {}
        for client in clients:
            request, message = self._request(client, task, at), messages[client.id]
            payloads[names[client.id]] = request.payload(message.weights, message.extras)
        replies = self.ask(VISIT, payloads)
        if absent := [name for name in payloads if name not in replies]:
            print(f"Round {at.done + 1} goes on without {listed(absent)}.", flush=True)

        def reply_of(client: Client) -> tuple[Update, Work]:
            reply = replies.pop(names[client.id])
            update = Update(client.id, reply.weights, reply.facts["weight"], reply.extras)
            return update.to(self.device), Work(reply.facts["images"], reply.facts["logged"])

        return [client for client in clients if names[client.id] in replies], reply_of

    def make_states(self) -> ClientStates:
        return RemoteStates(None, self.ranks)

    def client_model(self, client: Client) -> Method:
        raise UsageError(self._refusal("the models that it saves stay at the sites"))

    def _request(self, client: Client, task: Task, at: Progress) -> VisitRequest:
        name = getattr(task, "__name__", repr(task))
        if self.algorithm.task_named(name) != task:
            raise UsageError(self._refusal(f"its task {name} is no method of its class"))
        return VisitRequest(
            flags=self.flags,
            scaling=getattr(self.method.encoder, "scaling", {}),
            run=self.roster.run,
            client=client.id,
            clients=len(self.clients),
            checksum=self.roster.checksums[client.id],
            done=at.done,
            rounds=at.total,
            task=name,
            state=self.states.rounds.get(client.id) if self.states else None,
            checkpointed=self.states.checkpointed.get(client.id) if self.states else None,
        )

    def _refusal(self, reason: str) -> str:
        name = type(self.algorithm).__name__
        return f"Flower cannot carry --algorithm {name}, as {reason}: simulate it instead"


class RemoteStates(ClientStates):
    """Which round's state each client has. The files are at the sites."""

    def load(self, client: int) -> Weights | None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": dict(self.rounds)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.rounds, self.checkpointed = dict(saved["rounds"]), dict(saved["rounds"])


Ledger = RemoteStates  # as released
