"""The one way in which the server puts a query to the sites, simulated or real."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from fedssl.exchange.protection import Protection
from fedssl.exchange.query import Delivery, Query, Transport
from fedssl.exchange.steps.base import ServerSide, Total
from fedssl.exchange.uploads import Receiving, Uploads
from fedssl.runtime.seeding import stream
from fedssl.site.messages import Client, Message, Update, size_in_bytes
from fedssl.site.weights import Weights

# Returns the message for a client.
Send = Callable[[Client], Message]


@dataclass(eq=False)
class Sites:
    """Puts the queries of one round, or of one evaluation, to the sites, and counts the bytes sent.

    Each method takes the query, a function `send` that makes each client's message, and the clients
    to ask.

    Attributes:
        transport: Carries the messages and the replies.
        protection: Chooses the steps that each answer goes through.
        receiving: Says how the server takes the answers in.
        round: What the steps see of the round, with its metrics.
        dropout: The chance that a site is silent for the whole round.
        seed: Fixes which sites those are.
        late: The clients that miss the simulated deadline, and are silent too.
        standing_extras: For each client, tensors that join the extras of every later message to it.
    """

    transport: Transport
    protection: Protection
    receiving: Receiving
    round: ServerSide
    dropout: float = 0.0
    seed: int = 0
    late: Collection[Client] = ()
    standing_extras: dict[Client, Weights] = field(default_factory=dict)
    # The weights that each site kept from the last query that was not for an update.
    _weights_at_site: dict[Client, Weights] = field(default_factory=dict)
    # A site that misses such a query has no part in what follows from it.
    _lost: set[Client] = field(default_factory=set)

    def sum(self, query: Query, send: Send, clients: Sequence[Client]) -> Total:
        """Returns the combined answers: clipped, rounded, masked and noised as the run asks.

        That is their weighted mean, or for a `HeadQuery` their sum.
        """
        return self.ask(query, send, clients).sum()

    def each(self, query: Query, send: Send, clients: Sequence[Client]) -> Iterator[Update]:
        """Yields each client's own answer. Secure aggregation and privacy refuse that."""
        return iter(self.ask(query, send, clients))

    def ask(
        self, query: Query, send: Send, clients: Sequence[Client], needs_all: bool = False
    ) -> Uploads:
        """Delivers the query, and returns the answers before they are read or combined.

        With `needs_all`, secure aggregation unmasks the sum only if every client replies.
        """
        round = self.round
        self.protection.admit(query, clients)
        steps, round.asked = self.protection.steps(query), clients
        for_steps = {name: t for step in steps for name, t in step.send(round).items()}
        min_replies = max((step.min_replies(len(clients)) for step in steps), default=0)
        if min_replies and needs_all:
            min_replies = max(min_replies, len(clients))

        float16_names = self.protection.float16_names(query)
        reachable = [client for client in clients if client not in self._lost]
        messages, exact_weights, have_weights = {}, {}, set()
        rounded: dict[int, Weights] = {}  # by the identity of the weights, which clients share
        for client in reachable:
            message = send(client)
            weights = exact_weights[client] = message.weights
            if id(weights) not in rounded:
                rounded[id(weights)] = _round_to_float16(weights, float16_names)
            extras = message.extras | for_steps | self.standing_extras.get(client, {})
            messages[client] = Message(rounded[id(weights)], extras)
            round.metrics.totals["comm/bytes_down"] += size_in_bytes(extras)
            if weights and self._weights_at_site.get(client) is weights:
                have_weights.add(client)
            else:
                round.metrics.totals["comm/bytes_down"] += _bytes_on_wire(weights, float16_names)

        present = [client for client in reachable if not self._is_silent(client)]
        if len(present) < min_replies:
            present = []
        delivery = Delivery(
            query,
            steps,
            present,
            messages,
            have_weights,
            min_replies,
            round.progress,
            float16_names,
        )
        replying, fetch = self.transport.deliver(delivery)
        if not query.is_update:
            self._weights_at_site = {client: exact_weights[client] for client in replying}
            self._lost |= set(clients) - set(replying)
        return Uploads(delivery, replying, fetch, round, self.receiving)

    def _is_silent(self, client: Client) -> bool:
        """Returns whether the client misses the deadline, or drops out of this round by chance."""
        if client in self.late:
            return True
        keys = self.round.progress.done, client.id
        return self.dropout > 0 and stream(self.seed, "dropout", *keys).random() < self.dropout


def _round_to_float16(weights: Weights, names: Collection[str]) -> Weights:
    """Returns the weights, with the named ones rounded to float16 but still stored as float32.

    The server steps on its own exact weights, so the errors of this rounding do not add up.
    """
    if not names:
        return weights
    return {name: t.half().float() if name in names else t for name, t in weights.items()}


def _bytes_on_wire(weights: Weights, float16_names: Collection[str]) -> int:
    return sum(2 * t.numel() if name in float16_names else t.nbytes for name, t in weights.items())
