"""What the server makes of the answers: their weighted mean, or their exact sum."""

from fedssl.errors import UsageError
from fedssl.exchange.steps.base import Replies, ServerSide, Total, UpdateStep
from fedssl.site.messages import Client, TrainingLog, Update, nest, unnest
from fedssl.site.weights import Weights, divide


class WeightedMean(UpdateStep):
    """An update's weight travels beside it, and multiplies it as it is added to the sum."""

    def at_server(self, total: Total, round: ServerSide) -> Total:
        divide(total.delta, total.weight or 1)
        return total


class ExactSum(UpdateStep):
    """For answers that are extras, and so keep double precision. Their sum becomes the delta."""

    def receive(self, replies: Replies) -> Replies:
        return add_up(replies)

    def at_server(self, total: Total, round: ServerSide) -> Total:
        return Total(next(iter(total.extras.values()), {}), total.weight, {})


def add_up(replies: Replies) -> Replies:
    """One reply for all, if any came, with the plain sums in the place of the first's tensors."""
    first_sender: Client | None = None
    clients: list[int] = []
    sums: Weights = {}
    for update, log in replies:
        if not update.is_finite():  # it goes on alone, so that the error can name its sender
            yield update, log
            continue
        tensors = nest("delta", update.delta) | nest("extras", update.extras)
        if first_sender is None:
            first_sender, sums = update.client, tensors
        elif {n: t.shape for n, t in tensors.items()} != {n: t.shape for n, t in sums.items()}:
            raise UsageError(
                "--secure_aggregation sums what the clients send, and this --algorithm has them "
                "send different tensors: give all the same names and shapes"
            )
        else:
            for name, total in sums.items():
                total += tensors[name]
        clients += log.clients
    if first_sender is not None:
        update = Update(first_sender, unnest("delta", sums), 1, unnest("extras", sums))
        yield update, TrainingLog(tuple(clients), is_sum=True)
