"""The server's way to the sites: `Sites.sum` for what may be hidden, `Sites.each` for the rest."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from fedssl.exchange.protection import Protection
from fedssl.exchange.query import Delivery, Query, Transport
from fedssl.exchange.steps.base import ServerSide, Total
from fedssl.exchange.uploads import Receiving, Uploads
from fedssl.runtime.seeding import stream
from fedssl.site.messages import Client, Message, Update, size_in_bytes
from fedssl.site.weights import Weights

Given = Callable[[Client], Message]


@dataclass(eq=False)
class Sites:
    """The sites in one round, or in one series of questions, over either transport.

    Attributes:
        dropout: The chance that a site is silent for the whole round.
        late: The ids of those that miss the simulated deadline, and are silent too.
        told: For each site, by its id, what joins every later message to it.
    """

    transport: Transport
    protection: Protection
    receiving: Receiving
    round: ServerSide
    dropout: float = 0.0
    seed: int = 0
    late: Collection[int] = ()
    told: dict[int, Weights] = field(default_factory=dict)
    _held: dict[int, Weights] = field(default_factory=dict)
    _lost: set[int] = field(default_factory=set)

    def sum(self, query: Query, given: Given, among: Sequence[Client]) -> Total:
        """The mean, or a question's sum: clipped, rounded, masked and noised as the run asks."""
        return self.ask(query, given, among).sum()

    def each(self, query: Query, given: Given, among: Sequence[Client]) -> Iterator[Update]:
        """The single answers, which secure aggregation and privacy refuse."""
        return iter(self.ask(query, given, among))

    def ask(
        self, query: Query, given: Given, among: Sequence[Client], needs_all: bool = False
    ) -> Uploads:
        """The first half of both, for who must know which sites reply before choosing.

        Args:
            needs_all: Whether a masked sum that lacks any of them must stay closed.
        """
        round, ids = self.round, [client.id for client in among]
        self.protection.admit(query, ids)
        steps, round.asked = self.protection.steps(query), among
        for_steps = {name: t for step in steps for name, t in step.send(round).items()}
        fewest = max((step.fewest(len(among)) for step in steps), default=0)
        fewest = max(fewest, len(among)) if fewest and needs_all else fewest
        messages, holding, halved = {}, set(), self.protection.float16_names(query)
        whole: dict[int, Weights] = {}
        rounded: dict[int, Weights] = {}  # by the identity of the weights, which clients share
        for client in (client for client in among if client.id not in self._lost):
            message = given(client)
            weights = whole[client.id] = message.weights
            if id(weights) not in rounded:
                rounded[id(weights)] = _as_float16_holds(weights, halved)
            extras = message.extras | for_steps | self.told.get(client.id, {})
            messages[client.id] = Message(rounded[id(weights)], extras)
            if weights and self._held.get(client.id) is weights:
                holding.add(client.id)
            else:
                round.report.totals["comm/bytes_down"] += _bytes_of(weights, halved)
            round.report.totals["comm/bytes_down"] += size_in_bytes(extras)
        willing = [c for c in among if c.id in messages and not self._drops_out(c)]
        willing = willing if len(willing) >= fewest else []
        delivery = Delivery(
            query, steps, willing, messages, holding, fewest, round.progress, halved
        )
        replying, fetch = self.transport.deliver(delivery)
        if not query.is_update:
            # A site that misses the preparation has no part in what follows from it.
            self._held = {client.id: whole[client.id] for client in replying}
            self._lost |= set(ids) - self._held.keys()
        return Uploads(delivery, replying, fetch, round, self.receiving)

    def _drops_out(self, client: Client) -> bool:
        if client.id in self.late:
            return True
        keys = self.round.progress.done, client.id
        return self.dropout > 0 and stream(self.seed, "dropout", *keys).random() < self.dropout


def _as_float16_holds(weights: Weights, names: Collection[str]) -> Weights:
    """Returns the weights with these rounded. The server steps on its own, so no error adds up."""
    if not names:
        return weights
    return {name: t.half().float() if name in names else t for name, t in weights.items()}


def _bytes_of(weights: Weights, halved: Collection[str]) -> int:
    return sum(2 * t.numel() if name in halved else t.nbytes for name, t in weights.items())
