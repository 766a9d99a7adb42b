"""Carries each query to the sites' own machines, and masks the answers where the run asks."""

import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from fedssl.errors import UsageError
from fedssl.exchange.query import (
    Delivery,
    Fetch,
    HeadQuery,
    SiteRowQuery,
    StatisticsQuery,
    UpdateQuery,
)
from fedssl.exchange.steps.base import Replies
from fedssl.federation import Average, Client, Federated, Update, Weights
from fedssl.flower.link import Link, Needs, SitesKeepFailing
from fedssl.flower.masked_exchange import BySite, ask_masked
from fedssl.flower.opened import Opened
from fedssl.flower.records import ROW, SUMS, VISIT
from fedssl.flower.roster import Roster
from fedssl.flower.spool import Spool
from fedssl.flower.terms import Terms
from fedssl.flower.wire import Payload, VisitRequest, as_halves
from fedssl.models.freezing import frozen_tensors
from fedssl.runtime.text import listed
from fedssl.site.messages import TrainingLog

# The type of the Flower message that carries each type of query.
_MESSAGE_TYPES = {UpdateQuery: VISIT, StatisticsQuery: VISIT, HeadQuery: SUMS, SiteRowQuery: ROW}
# A masked reply has these figures among its tensors.
_MASKED: dict[str, Any] = {"weight": 1, "images": 0, "logged": {}}
_MOST_MASKED_ROUNDS = 3  # in a row


@dataclass(eq=False)
class FlowerTransport:
    """A site that does not reply counts as one that dropped out, unless too few are then left."""

    link: Link
    run: Federated
    roster: Roster
    terms: Terms
    opened: Opened
    _have_frozen: set[str] = field(default_factory=set)
    _masked_rounds: int = 0

    def deliver(self, delivery: Delivery) -> tuple[Sequence[Client], Fetch]:
        query, names = delivery.query, self.run.data.site_names
        payloads, round = {}, query.round_number(delivery.progress)
        exchange = secrets.token_hex(8)  # a site that is asked again gives the answer that it kept
        about = {"round": round, "exchange": exchange, "terms": asdict(self.terms)}
        # A question that the sites noise comes several times, and may lose sites in between.
        name = self.opened.name_of(round, exchange if query.is_noised else query.name)
        halved: dict[int, Weights] = {}  # by the identity of the weights, which clients share
        for client in delivery.clients:
            message, request = delivery.messages[client], self._request(client, delivery)
            weights = message.weights
            if delivery.float16_names and id(weights) not in halved:
                halved[id(weights)] = as_halves(weights, delivery.float16_names)
            weights = {} if request.is_held else halved.get(id(weights), weights)
            payloads[names[client.id]] = Payload(asdict(request) | about, weights, message.extras)
        kind, title = _MESSAGE_TYPES[type(query)], query.title(delivery.progress)
        if query.is_protected:
            replies = self._gather(kind, payloads, title, name, delivery.min_replies)
        else:
            replies = self._ask_plainly(kind, payloads, title, len(payloads))
        if query.is_needed_to_train and payloads and delivery.min_replies:
            is_counted = replies or name not in self.opened.members or not self.link.rules.quorum
            if (query.is_update or not replies) and is_counted:
                self._count_masked_rounds(not replies, delivery.min_replies)

        def fetch(queue: Sequence[Client]) -> Replies:
            for client in queue:
                reply = replies.pop(names[client.id])
                facts = _MASKED | reply.facts
                update = Update(client, reply.weights, facts["weight"], reply.extras)
                log = TrainingLog.of([client], facts["images"], facts["logged"])
                log = TrainingLog.withheld(client) if self.run.privacy else log
                yield update if query.stays_on_host else update.to(self.run.device), log

        return [client for client in delivery.clients if names[client.id] in replies], fetch

    def _request(self, client: Client, delivery: Delivery) -> VisitRequest:
        run, query, at = self.run, delivery.query, delivery.progress
        return VisitRequest(
            scaling=getattr(run.method.encoder, "scaling", {}),
            run=self.roster.run,
            client=client.id,
            clients=len(run.clients),
            done=at.done,
            rounds=at.total,
            task=query.name,
            state=run.states.rounds.get(client.id) if run.states else None,
            checkpointed=run.states.checkpointed.get(client.id) if run.states else None,
            is_held=client.id in delivery.have_weights,
            has_first_split=client.id < len(self.roster.checksums),
        )

    def _ask(
        self, kind: str, payloads: Mapping[str, Payload], enough: int, replies: Spool | None = None
    ) -> BySite:
        """The frozen tensors go to a site once, and again if it has failed since."""
        if kind not in (VISIT, SUMS, ROW):
            return self.link.ask(kind, payloads, enough)
        frozen = frozen_tensors(self.run.method)
        whole = {
            name: payload if name in self._have_frozen else replace(payload, frozen=frozen)
            for name, payload in payloads.items()
        }
        self._have_frozen -= payloads.keys()
        replies = self.link.ask(kind, whole, enough, replies)
        self._have_frozen |= set(replies)
        return replies

    def _ask_plainly(
        self, kind: str, payloads: Mapping[str, Payload], what: str, enough: int
    ) -> BySite:
        """Asks those that have not replied again, until enough have."""
        replies = Spool()

        def needs() -> Needs:
            return Needs([site for site in payloads if site not in replies], enough - len(replies))

        def attempt() -> bool:
            sites, count = needs()
            self._ask(kind, {site: payloads[site] for site in sites}, count, replies)
            return len(replies) >= enough

        self.link.insist(what, attempt, needs)
        return replies

    def _ask_masked(
        self,
        kind: str,
        payloads: Mapping[str, Payload],
        what: str,
        name: str,
        fewest: int,
        quorum: int,
    ) -> BySite:
        """Once the server has begun to open a sum, each further try is over the same sites."""
        replies: BySite = {}

        def needs() -> Needs:
            if not (members := self.opened.members.get(name)):
                return Needs(list(payloads), max(fewest, quorum))
            return Needs([site for site in payloads if site in members], max(fewest, len(members)))

        def attempt() -> bool:
            nonlocal replies
            (sites, count), opening = needs(), partial(self.opened.note, name)
            asked = {site: payloads[site] for site in sites}
            replies = ask_masked(self._ask, kind, asked, fewest, count, opening) if asked else {}
            return bool(replies)

        self.link.insist(what, attempt, needs)
        return replies

    def _gather(
        self, kind: str, payloads: Mapping[str, Payload], what: str, name: str, fewest: int
    ) -> BySite:
        """With `fewest`, the replies are masked, and only a sum of so many has a meaning."""
        if not payloads:
            return {}
        quorum = math.ceil(self.link.rules.quorum * len(payloads) - 1e-9)
        if fewest:
            replies = self._ask_masked(kind, payloads, what, name, fewest, quorum)
        else:
            replies = self._ask_plainly(kind, payloads, what, max(quorum, 1))
        if not replies and (gone := self._gone_from_sum(name, payloads, max(fewest, quorum))):
            print(f"{what} stays masked, as it was begun with {listed(gone)}.", flush=True)
            return {}
        absent = [site for site in payloads if site not in replies]
        stays_masked = bool(fewest and not replies)
        cause = f"without {listed(absent)}"
        if stays_masked:
            cause = f"as fewer than {max(fewest, quorum)} sites replied"
        # An evaluation's sums need all of their sites, so one that leaves voids every reply.
        is_skipped = stays_masked and kind == SUMS and quorum < len(payloads)
        if (stays_masked or not fewest) and len(replies) < quorum and not is_skipped:
            short = f"{what} is short of its quorum of {max(fewest, quorum)}, {cause}"
            otherwise = " or lower quorum in run.toml" * (quorum > fewest)
            if failing := self.link.struck_out(payloads):
                raise SitesKeepFailing(
                    f"{short}: mend what {listed(failing)} reports{otherwise}, and then resume"
                )
            raise UsageError(f"{short}: bring the sites back{otherwise}, and then resume")
        if absent:
            print(f"{what} {'stays masked,' if stays_masked else 'goes on'} {cause}.", flush=True)
        return replies

    def _gone_from_sum(self, name: str, asked: Collection[str], enough: int) -> list[str]:
        """Returns the sites that a sum was begun with and that are gone, if the others are enough.

        A site that refuses or keeps failing counts as gone. The sum can never be opened,
        but it need not stop the run.
        """
        there = set(asked) - {*self.link.absent(asked), *self.link.struck_out(asked)}
        members = self.opened.members.get(name, []) if len(there) >= enough else []
        return [site for site in members if site not in there]

    def _count_masked_rounds(self, stays_masked: bool, fewest: int) -> None:
        self._masked_rounds = self._masked_rounds + 1 if stays_masked else 0
        if self._masked_rounds == _MOST_MASKED_ROUNDS:
            raise UsageError(
                f"{_MOST_MASKED_ROUNDS} rounds in a row stayed masked, as fewer than {fewest} "
                "sites replied: bring the sites back, and then resume"
            )


def cannot_carry(algorithm: Average, reason: str) -> UsageError:
    name = type(algorithm).__name__
    return UsageError(f"Flower cannot carry --algorithm {name}, as {reason}: simulate it instead")
