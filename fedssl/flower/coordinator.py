"""A federation whose clients are played by their own machines."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedssl.data.sources.listing import name_key
from fedssl.errors import UsageError
from fedssl.exchange.query import Delivery, Fetch, Transport
from fedssl.exchange.steps import Replies
from fedssl.federation import Average, Client, Federation, Update, Weights
from fedssl.federation.overriding import overrides
from fedssl.flower.link import Link
from fedssl.flower.masked_exchange import MOST_SITES, BySite, ask_masked
from fedssl.flower.records import COUNT, SUMS, VISIT, WORTH
from fedssl.flower.roster import Roster
from fedssl.flower.wire import Payload, VisitRequest
from fedssl.methods import Method
from fedssl.models import UserVerification
from fedssl.models.freezing import frozen_tensors
from fedssl.options.layers import Layer
from fedssl.runtime.schedules import Progress
from fedssl.runtime.text import listed, printable
from fedssl.site.client_states import ClientStates
from fedssl.site.messages import TrainingLog

# A masked reply has these figures among its tensors.
_MASKED: dict[str, Any] = {"weight": 1, "images": 0, "logged": {}}
_MOST_MASKED_ROUNDS = 3  # in a row


class Coordinator(Federation):
    """A site that does not reply counts as one that dropped out.

    Args:
        flags: What configures the sites.
        quorum: The share of the sites that must reply to a message, or else the run stops.
        roster_file: Where to note the sites that join. With None, none may.
    """

    def __init__(
        self,
        link: Link,
        roster: Roster,
        flags: Layer,
        quorum: float = 0.0,
        roster_file: Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.link, self.roster, self.flags = link, roster, flags
        self.quorum, self.roster_file = quorum, roster_file
        self._have_frozen: set[str] = set()
        self._turned_away: set[int] = set()
        self._masked_rounds = 0

    def on_train_epoch_start(self) -> None:
        """Take in the sites that have come. A resumed run takes each in at the same round."""
        # Or the rounds would run out with too few there.
        self.link.wait_for(max(self._fewest_of(self.clients_per_round), 1))
        self.link.greet()
        known = set(map(name_key, self.roster.names))
        for node, name in self.link.online().items():
            if name_key(name) not in known and node not in self._turned_away:
                known.add(name_key(name))
                self._consider(node, name)
        for id in range(len(self.clients), self.roster.count_at(self.current_epoch)):
            self.clients_per_round += self.clients_per_round == len(self.clients)
            kept = math.ceil(self.data.keep * self.roster.images[id])
            self.clients.append(Client(id, np.arange(kept)))

    def ask(self, kind: str, payloads: Mapping[str, Payload], enough: int | None = None) -> BySite:
        """The frozen tensors go to a site once, and again if it has failed since."""
        if kind not in (VISIT, SUMS, WORTH):
            return self.link.ask(kind, payloads, enough)
        frozen = frozen_tensors(self.method)
        whole = {
            name: payload if name in self._have_frozen else replace(payload, frozen=frozen)
            for name, payload in payloads.items()
        }
        replies = self.link.ask(kind, whole, enough)
        self._have_frozen = (self._have_frozen - payloads.keys()) | set(replies)
        return replies

    def gather(
        self, kind: str, payloads: Mapping[str, Payload], what: str, fewest: int | None = None
    ) -> BySite:
        """The replies to one exchange. Under secure aggregation, only their sum has a meaning.

        Args:
            what: Names the exchange to the user.
            fewest: How many sites a masked sum must hold; by default the threshold's share.
        """
        if not payloads:
            return {}
        quorum = math.ceil(self.quorum * len(payloads) - 1e-9)
        if self.secure_threshold:
            fewest = max(fewest or 0, self._fewest_of(len(payloads)))
            replies = ask_masked(self.ask, kind, payloads, fewest, max(quorum, fewest))
        else:
            replies = self.ask(kind, payloads, max(quorum, 1))
        absent = [name for name in payloads if name not in replies]
        stays_masked = bool(self.secure_threshold and not replies)
        cause = (
            f"as fewer than {fewest} sites replied" if stays_masked else f"without {listed(absent)}"
        )
        if len(replies) < quorum:
            raise UsageError(
                f"{what} is short of its quorum of {quorum}, {cause}"
                f"{' to open the sum' * stays_masked}: bring the sites back or lower quorum in "
                "the run config, and then resume"
            )
        if absent:
            print(f"{what} {'stays masked,' if stays_masked else 'goes on'} {cause}.", flush=True)
        return replies

    def questions(
        self, names: Collection[str], task: str, at: Progress, weights: Weights, given: Weights
    ) -> dict[str, Payload]:
        """One message about the classifier for each site of these names."""
        sites = zip(self.roster.names, self.clients, strict=False)
        return {
            name: _of_round(at.done, self._request(client, task, at).payload(weights, given))
            for name, client in sites
            if name in names
        }

    def transport(self) -> Transport:
        return self

    def deliver(self, delivery: Delivery) -> tuple[Sequence[Client], Fetch]:
        query, at, names = delivery.query, delivery.progress, self.roster.names
        known = self.query_named(query.name)
        if known is None or known.answer != query.answer:
            raise UsageError(self._refusal(f"its task {query.name} is no method of its class"))
        payloads, round = {}, at.done + 1
        for client in delivery.clients:
            message, is_held = delivery.messages[client.id], client.id in delivery.holding
            request = replace(self._request(client, query.name, at), is_held=is_held)
            payload = request.payload({} if is_held else message.weights, message.extras)
            payloads[names[client.id]] = _of_round(round, payload)
        replies = self.gather(VISIT, payloads, f"Round {round}", delivery.fewest)
        if payloads and self.secure_threshold and (query.is_update or not replies):
            self._count_masked_rounds(not replies, delivery.fewest)

        def fetch(queue: Sequence[Client]) -> Replies:
            for client in queue:
                reply = replies.pop(names[client.id])
                facts = _MASKED | reply.facts
                update = Update(client.id, reply.weights, facts["weight"], reply.extras)
                yield (
                    update.to(self.device),
                    TrainingLog.of(client, facts["images"], facts["logged"]),
                )

        return [client for client in delivery.clients if names[client.id] in replies], fetch

    def make_states(self) -> ClientStates:
        return RemoteStates(None, self.ranks)

    def client_model(self, client: Client) -> Method:
        raise UsageError(self._refusal("the models that it saves stay at the sites"))

    def _count_masked_rounds(self, stays_masked: bool, fewest: int) -> None:
        self._masked_rounds = self._masked_rounds + 1 if stays_masked else 0
        if self._masked_rounds == _MOST_MASKED_ROUNDS:
            raise UsageError(
                f"{_MOST_MASKED_ROUNDS} rounds in a row stayed masked, as fewer than {fewest} "
                "sites replied: bring the sites back, and then resume"
            )

    def _consider(self, node: int, name: str) -> None:
        obstacle, site = self._against_joining(), printable(name)
        if obstacle:
            self._turned_away.add(node)
            print(f"Site {site} cannot join, as {obstacle}.", flush=True)
        elif reply := self.link.ask(COUNT, {name: Payload({"flags": self.flags})}, 0).get(name):
            assert self.roster_file is not None
            self.roster = self.roster.joined_by(name, reply.facts, self.current_epoch)
            self.roster.write(self.roster_file)
            print(f"Site {site} joins in round {self.current_epoch + 1}.", flush=True)
        else:  # reading its images may take longer than a round's deadline
            print(f"Site {site} is not ready, and is asked again in the next round.", flush=True)

    def _against_joining(self) -> str | None:
        obstacles = {
            "join is false in the run config": self.roster_file is None,
            "--privacy counts on a fixed number of clients": self.privacy,
            "the --algorithm counts on a fixed set of clients": overrides(
                self.algorithm, Average, "run_round", "send", "aggregate"
            ),
            "each client has a learned vector; use --method.user_vectors moments": isinstance(
                getattr(self.method, "verifier", None), UserVerification
            ),
            f"--secure_aggregation takes {MOST_SITES} sites at most": (
                self.secure_threshold and len(self.roster.names) >= MOST_SITES
            ),
        }
        return next((reason for reason, applies in obstacles.items() if applies), None)

    def _fewest_of(self, asked: int) -> int:
        return max(step.fewest(asked) for step in self.update_steps())

    def _request(self, client: Client, task: str, at: Progress) -> VisitRequest:
        return VisitRequest(
            flags=self.flags,
            scaling=getattr(self.method.encoder, "scaling", {}),
            run=self.roster.run,
            client=client.id,
            clients=len(self.clients),
            checksum=self.roster.checksums[client.id],
            done=at.done,
            rounds=at.total,
            task=task,
            state=self.states.rounds.get(client.id) if self.states else None,
            checkpointed=self.states.checkpointed.get(client.id) if self.states else None,
        )

    def _refusal(self, reason: str) -> str:
        name = type(self.algorithm).__name__
        return f"Flower cannot carry --algorithm {name}, as {reason}: simulate it instead"


def _of_round(round: int, payload: Payload) -> Payload:
    """For the site's log."""
    return replace(payload, facts=payload.facts | {"round": round})


class RemoteStates(ClientStates):
    """Which round's state each client has. The files are at the sites."""

    def load(self, client: int) -> Weights | None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": dict(self.rounds)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.rounds, self.checkpointed = dict(saved["rounds"]), dict(saved["rounds"])
