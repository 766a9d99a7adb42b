"""The steps that combine the answers: into their weighted mean, or into their exact sum."""

from fedssl.errors import UsageError
from fedssl.exchange.steps.base import Replies, ServerSide, Total, UpdateStep
from fedssl.site.messages import Client, TrainingLog, Update, nest, unnest
from fedssl.site.weights import Weights, divide, shapes_of


class WeightedMean(UpdateStep):
    """Divides the weighted sum of the updates by the sum of their weights.

    Each weight travels beside its update, and the server multiplies by it as it adds them up.
    """

    def at_server(self, total: Total, round: ServerSide) -> Total:
        divide(total.delta, total.weight or 1)
        return total


class ExactSum(UpdateStep):
    """Adds up answers that come as extras, in their own precision, and makes the sum the delta.

    Deltas would be summed in float32, which is too coarse for fitting a head.
    """

    def receive(self, replies: Replies) -> Replies:
        return add_up(replies)

    def at_server(self, total: Total, round: ServerSide) -> Total:
        return Total(next(iter(total.extras.values()), {}), total.weight, {})


def add_up(replies: Replies) -> Replies:
    """Yields one reply with the plain sums of all the replies' tensors, or nothing if none came.

    The sums overwrite the first reply's tensors. A reply that is not finite is yielded by itself,
    so that the error can name its sender.
    """
    first_sender: Client | None = None
    clients: list[int] = []
    sums: Weights = {}
    for update, log in replies:
        if not update.is_finite():
            yield update, log
            continue
        tensors = nest("delta", update.delta) | nest("extras", update.extras)
        if first_sender is None:
            first_sender, sums = update.client, tensors
        elif shapes_of(tensors) != shapes_of(sums):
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
