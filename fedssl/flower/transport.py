"""The transport of a deployment: it carries each query to the sites' own machines."""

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
from fedssl.storage.migrations.splits import site_must_redraw_split

# The type of the Flower message that carries each type of query.
_MESSAGE_TYPES = {UpdateQuery: VISIT, StatisticsQuery: VISIT, HeadQuery: SUMS, SiteRowQuery: ROW}
# Stands in for the facts of a reply that has none, since they are masked among its tensors, or
# withheld under privacy.
_NO_FACTS: dict[str, Any] = {"weight": 1, "images": 0, "logged": {}}
# The run stops after this many rounds in a row whose sum could not be unmasked.
_MAX_MASKED_ROUNDS = 3


@dataclass(eq=False)
class FlowerTransport:
    """Sends queries over a `Link`, under secure aggregation where the run asks for that.

    A site that does not reply counts as one that dropped out, unless too few are then left. Under
    secure aggregation each reply is masked with random numbers, and the server can unmask only the
    sum of the replies.

    Attributes:
        link: Reaches the sites.
        run: The federation whose queries it carries.
        roster: The sites that the run began with.
        terms: What the run asks of a site, which goes with every query.
        opened: Records which sites are in each sum that the server has begun to unmask.
    """

    link: Link
    run: Federated
    roster: Roster
    terms: Terms
    opened: Opened
    _have_frozen: set[str] = field(default_factory=set)
    _masked_rounds: int = 0

    def deliver(self, delivery: Delivery) -> tuple[Sequence[Client], Fetch]:
        """Sends a query to the sites, and waits for their replies.

        Returns the clients that replied, and a function that yields the (update, training log)
        pairs of any of them, each once.
        """
        query, names = delivery.query, self.run.data.site_names
        round, title = query.round_number(delivery.progress), query.title(delivery.progress)
        exchange = secrets.token_hex(8)  # a site that is asked again gives the answer that it kept
        payloads = self._payloads(delivery, {"round": round, "exchange": exchange})
        # A query that the sites noise comes several times, and may lose sites in between.
        sum_name = self.opened.name_of(round, exchange if query.is_noised else query.name)
        kind = _MESSAGE_TYPES[type(query)]
        if query.is_protected:
            replies = self._gather(kind, payloads, title, sum_name, delivery.min_replies)
        else:
            replies = self._ask_plainly(kind, payloads, title, len(payloads))
        if query.is_needed_to_train and payloads and delivery.min_replies:
            self._count_masked_rounds(delivery, sum_name, is_open=bool(replies))

        def fetch(queue: Sequence[Client]) -> Replies:
            for client in queue:
                reply = replies.pop(names[client])
                facts = _NO_FACTS | reply.facts
                update = Update(client, reply.weights, facts["weight"], reply.extras)
                if self.run.privacy:
                    log = TrainingLog.withheld(client)
                else:
                    log = TrainingLog.of([client], facts["images"], facts["logged"])
                yield update if query.stays_on_host else update.to(self.run.device), log

        return [client for client in delivery.clients if names[client] in replies], fetch

    def _payloads(self, delivery: Delivery, about: dict[str, Any]) -> dict[str, Payload]:
        """Returns the message for each site, by its name. `about` is added to each one's fields."""
        about, payloads = about | {"terms": asdict(self.terms)}, {}
        halved: dict[int, Weights] = {}  # by the identity of the weights, which clients share
        for client in delivery.clients:
            message, request = delivery.messages[client], self._request(client, delivery)
            if id(message.weights) not in halved:
                halved[id(message.weights)] = as_halves(message.weights, delivery.float16_names)
            weights = {} if request.is_held else halved[id(message.weights)]
            site = self.run.data.site_names[client]
            payloads[site] = Payload(asdict(request) | about, weights, message.extras)
        return payloads

    def _request(self, client: Client, delivery: Delivery) -> VisitRequest:
        """Returns the fields of one client's message: the task, the round, its index and so on."""
        run, query, progress = self.run, delivery.query, delivery.progress
        return VisitRequest(
            scaling=getattr(run.method.encoder, "scaling", {}),
            run=self.roster.run,
            client=client.id,
            clients=len(run.clients),
            done=progress.done,
            rounds=progress.total,
            task=query.name,
            state=run.states.rounds.get(client.id) if run.states else None,
            checkpointed=run.states.checkpointed.get(client.id) if run.states else None,
            is_held=client.id in delivery.have_weights,
            redraws_split=site_must_redraw_split(self.roster.checksums, client.id),
        )

    def _ask(
        self, kind: str, payloads: Mapping[str, Payload], enough: int, replies: Spool | None = None
    ) -> BySite:
        """Sends one message to each site, and returns the replies by site name.

        With a query, a site also gets the frozen tensors: once, and again if it has failed since.

        Args:
            kind: The type of the Flower message.
            payloads: The message for each site, by name.
            enough: The number of replies with which the wait may end at the deadline.
            replies: Earlier replies to a query, to which the new ones are added.
        """
        if kind not in (VISIT, SUMS, ROW):
            return self.link.ask(kind, payloads, enough)
        frozen = frozen_tensors(self.run.method)
        with_frozen = {
            name: payload if name in self._have_frozen else replace(payload, frozen=frozen)
            for name, payload in payloads.items()
        }
        self._have_frozen -= payloads.keys()
        replies = self.link.ask(kind, with_frozen, enough, replies)
        self._have_frozen |= set(replies)
        return replies

    def _ask_plainly(
        self, kind: str, payloads: Mapping[str, Payload], title: str, enough: int
    ) -> BySite:
        """Returns the replies by site name, without secure aggregation.

        It asks the silent sites again until `enough` have replied, or until the link gives up, so
        there may be fewer. `title` names the query in messages to the user.
        """
        replies = Spool()

        def needs() -> Needs:
            return Needs([site for site in payloads if site not in replies], enough - len(replies))

        def attempt() -> bool:
            sites, count = needs()
            self._ask(kind, {site: payloads[site] for site in sites}, count, replies)
            return len(replies) >= enough

        self.link.insist(title, attempt, needs)
        return replies

    def _ask_masked(
        self,
        kind: str,
        payloads: Mapping[str, Payload],
        title: str,
        sum_name: str,
        min_replies: int,
        quorum: int,
    ) -> BySite:
        """Returns the replies by site name under secure aggregation, or `{}` if unmasking fails.

        Each attempt runs the whole protocol anew. Once the server has begun to unmask the sum,
        every further attempt is over the same sites.

        Args:
            title: Names the query in messages to the user.
            sum_name: Identifies the sum in `opened`.
            min_replies: The fewest sites with which the protocol can unmask a sum.
            quorum: The fewest sites with which the run's settings let it go on.
        """
        replies: BySite = {}

        def needs() -> Needs:
            if not (members := self.opened.members.get(sum_name)):
                return Needs(list(payloads), max(min_replies, quorum))
            return Needs(
                [site for site in payloads if site in members], max(min_replies, len(members))
            )

        def attempt() -> bool:
            nonlocal replies
            (sites, count), note_members = needs(), partial(self.opened.note, sum_name)
            asked = {site: payloads[site] for site in sites}
            replies = (
                ask_masked(self._ask, kind, asked, min_replies, count, note_members)
                if asked
                else {}
            )
            return bool(replies)

        self.link.insist(title, attempt, needs)
        return replies

    def _gather(
        self,
        kind: str,
        payloads: Mapping[str, Payload],
        title: str,
        sum_name: str,
        min_replies: int,
    ) -> BySite:
        """Returns the replies by site name, and prints which sites are missing.

        It raises an error if fewer sites reply than the quorum, which is the share that the run's
        settings require. If `min_replies` is above 0, the replies are masked, and there are none
        unless at least that many sites are in their sum. The arguments are as for `_ask_masked`.
        """
        if not payloads:
            return {}
        quorum = math.ceil(self.link.rules.quorum * len(payloads) - 1e-9)
        needed = max(min_replies, quorum)
        if min_replies:
            replies = self._ask_masked(kind, payloads, title, sum_name, min_replies, quorum)
        else:
            replies = self._ask_plainly(kind, payloads, title, max(quorum, 1))
        if not replies and (gone := self._gone_from_sum(sum_name, payloads, needed)):
            print(f"{title} stays masked, as it was begun with {listed(gone)}.", flush=True)
            return {}

        absent = [site for site in payloads if site not in replies]
        stays_masked = bool(min_replies and not replies)
        cause = (
            f"as fewer than {needed} sites replied" if stays_masked else f"without {listed(absent)}"
        )
        # An evaluation's sums need all of their sites, so one that leaves voids every reply.
        is_skipped = stays_masked and kind == SUMS and quorum < len(payloads)
        is_short = (stays_masked or not min_replies) and len(replies) < quorum
        if is_short and not is_skipped:
            problem = f"{title} is short of its quorum of {needed}, {cause}"
            otherwise = " or lower quorum in run.toml" if quorum > min_replies else ""
            if failing := self.link.struck_out(payloads):
                raise SitesKeepFailing(
                    f"{problem}: mend what {listed(failing)} reports{otherwise}, and then resume"
                )
            raise UsageError(f"{problem}: bring the sites back{otherwise}, and then resume")
        if absent:
            print(f"{title} {'stays masked,' if stays_masked else 'goes on'} {cause}.", flush=True)
        return replies

    def _gone_from_sum(self, sum_name: str, asked: Collection[str], enough: int) -> list[str]:
        """Returns the sites that left after the server began to unmask a sum that includes them.

        A site has left if it is offline, refuses or keeps failing. That sum can never be unmasked,
        but the run can go on if `enough` of the `asked` sites remain. If fewer do, this returns
        `[]`.
        """
        available = set(asked) - {*self.link.absent(asked), *self.link.struck_out(asked)}
        members = self.opened.members.get(sum_name, []) if len(available) >= enough else []
        return [site for site in members if site not in available]

    def _count_masked_rounds(self, delivery: Delivery, sum_name: str, is_open: bool) -> None:
        """Counts the rounds in a row whose sum stayed masked, and stops the run at the limit.

        `is_open` says whether this query's sum was unmasked.
        """
        if is_open:
            if delivery.query.is_update:  # statistics alone have trained nothing yet
                self._masked_rounds = 0
            return
        # A sum that was begun with a site that has since left says nothing of the next round's.
        if sum_name in self.opened.members and self.link.rules.quorum:
            return
        self._masked_rounds += 1
        if self._masked_rounds == _MAX_MASKED_ROUNDS:
            raise UsageError(
                f"{_MAX_MASKED_ROUNDS} rounds in a row stayed masked, as fewer than "
                f"{delivery.min_replies} sites replied: bring the sites back, and then resume"
            )


def cannot_carry(algorithm: Average, reason: str) -> UsageError:
    """Returns the error for an algorithm that a deployment cannot run for this reason."""
    name = type(algorithm).__name__
    return UsageError(f"Flower cannot carry --algorithm {name}, as {reason}: simulate it instead")
