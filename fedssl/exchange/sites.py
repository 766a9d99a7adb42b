"""The server's way to the sites: `Sites.sum` for what may be hidden, `Sites.each` for the rest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from fedssl.exchange.answers import Answers, Receiving
from fedssl.exchange.protection import Protection
from fedssl.exchange.query import GIVEN, Delivery, Query, Question, Transport
from fedssl.exchange.steps import ServerSide, Total
from fedssl.runtime.seeding import stream
from fedssl.site.messages import Client, Message, Update, nest, size_in_bytes
from fedssl.site.weights import Weights

Given = Callable[[Client], Message]


@dataclass(eq=False)
class Sites:
    """The sites in one round, over either transport.

    Attributes:
        dropout: The chance that a site is silent for the whole round.
        told: For each site, by its id, what joins every later message to it.
    """

    transport: Transport
    protection: Protection
    receiving: Receiving
    round: ServerSide
    dropout: float
    seed: int
    told: dict[int, Weights] = field(default_factory=dict)
    _held: dict[int, Weights] = field(default_factory=dict)
    _lost: set[int] = field(default_factory=set)

    def sum(self, query: Query, given: Given, among: Sequence[Client]) -> Total:
        """The weighted mean of the answers: clipped, rounded, masked and noised as the run asks."""
        return self.ask(query, given, among).sum()

    def each(
        self, query: Query | Question, given: Given, among: Sequence[Client]
    ) -> Iterator[Update]:
        """The single answers, which secure aggregation and privacy refuse."""
        return self.ask(query, given, among).each()

    def ask(self, query: Query, given: Given, among: Sequence[Client]) -> Answers:
        """The first half of both, for who must know which sites reply before choosing."""
        round, ids = self.round, [client.id for client in among]
        if self.protection.account:
            self.protection.account.admit(query, ids)
        steps, for_steps, fewest = self._protect(query, among)
        messages, holding = {}, set()
        for client in (client for client in among if client.id not in self._lost):
            message = given(client)
            own = nest(GIVEN, message.extras) if isinstance(query, Question) else message.extras
            extras = own | for_steps | self.told.get(client.id, {})
            messages[client.id] = replace(message, extras=extras)
            if message.weights and self._held.get(client.id) is message.weights:
                holding.add(client.id)
            else:
                round.report.totals["comm/bytes_down"] += size_in_bytes(message.weights)
            round.report.totals["comm/bytes_down"] += size_in_bytes(extras)
        willing = [c for c in among if c.id in messages and not self._drops_out(c)]
        fewest = max((step.fewest(len(among)) for step in steps), default=0)
        fewest = max(fewest, len(among) * needs_all) if fewest else 0
        willing = willing if len(willing) >= fewest else []
        delivery = Delivery(query, steps, willing, messages, holding, fewest, round.progress)
        replying, fetch = self.transport.deliver(delivery)
        if not query.is_update:
            # A site that misses the preparation has no part in what follows from it.
            self._held = {client.id: messages[client.id].weights for client in replying}
            self._lost |= set(ids) - self._held.keys()
        return Answers(query, steps, replying, fetch, round, self.receiving)

    def _drops_out(self, client: Client) -> bool:
        keys = self.round.progress.done, client.id
        return self.dropout > 0 and stream(self.seed, "dropout", *keys).random() < self.dropout
