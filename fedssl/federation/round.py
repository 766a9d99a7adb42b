"""The server's side of one round."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from fedssl.federation.messages import Client, Message, Update, size_in_bytes
from fedssl.federation.round_metrics import RoundMetrics
from fedssl.federation.site import Task
from fedssl.federation.uploads import Uploads
from fedssl.metrics import Scalar
from fedssl.schedules import Progress
from fedssl.seeding import stream

if TYPE_CHECKING:
    from fedssl.federation.federation import Federation


class Round:
    """All that an algorithm's server-side hooks can reach. Every rank runs them alike.

    Attributes:
        progress: How many rounds are done, of how many.
        method: The global model.
        weights: Its live shared tensors. Return a change for the server to step on instead.
        state: The algorithm's tensors on the server: empty at first, and checkpointed.
        clients: All clients.
        cohort: This round's sample of them: uniform, without replacement.
        public: The public images, as uint8.
        views: The run's augmentations.
        rng: For the algorithm's draws.
        ranks: The processes of the run.
    """

    def __init__(self, federation: "Federation", progress: Progress) -> None:
        self.progress, self.method, self.weights = progress, federation.method, federation.weights
        self.state, self.clients = federation.server_state, federation.clients
        self.cohort = federation.sample(progress)
        self.public, self.views = federation.sites.data.public, federation.views
        self.rng, self.ranks = stream(federation.seed, "server", progress.done), federation.ranks
        self.report = RoundMetrics(progress.done + 1, federation.sharing_clients)
        self._federation = federation
        self._have_weights: set[int] = set()

    def exchange(
        self, clients: Sequence[Client], send: Callable[[Client], Message], task: Task
    ) -> Uploads:
        """Send each client its message, and have those that do not drop out run the task."""
        federation = self._federation
        messages = {client.id: self._count(send(client), client) for client in clients}
        willing = [client for client in clients if not self._drops_out(client)]
        present, reply_of = federation.dispatch(willing, messages, task, self.progress)

        def visit(queue: Sequence[Client]) -> Iterator[Update]:
            for place, client in enumerate(queue):
                for upcoming in queue[place + 1 : place + 2]:
                    federation.sites.prefetch(upcoming)
                update, work = reply_of(client)
                self.report.add(client, update, work)
                yield update

        def cost(client: Client) -> int:
            return federation.plan.images_seen(len(client.rows))

        trained, ranks = federation.trained_names, federation.sharing_clients
        return Uploads(present, visit, self._settle, cost, self.weights, trained, self.log, ranks)

    def log(self, name: str, value: Scalar) -> None:
        self.report.means.add({name: value}, 1)

    def _count(self, message: Message, client: Client) -> Message:
        """A client that takes part twice in a round needs the global weights only once."""
        is_global = message.weights is self.weights
        weights = {} if is_global and client.id in self._have_weights else message.weights
        self._have_weights |= {client.id} if is_global else set()
        self.report.totals["comm/bytes_down"] += size_in_bytes(weights, message.extras)
        return message

    def _drops_out(self, client: Client) -> bool:
        seed, chance = self._federation.seed, self._federation.dropout
        return (
            chance > 0 and stream(seed, "dropout", self.progress.done, client.id).random() < chance
        )

    def _settle(self) -> None:
        visited = self.report.settle()
        if states := self._federation.states:
            states.adopt(self.report.round, visited)
