"""`UpdateStep`, the base class of all that happens to an update between client and server."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedssl.exchange.round_metrics import RoundMetrics
from fedssl.runtime.metrics import Scalar
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.schedules import Progress
from fedssl.site.messages import Client, TrainingLog, Update
from fedssl.site.site import Site
from fedssl.site.weights import Weights

# What one client sends: its update, and the counts and metrics of its training.
Reply = tuple[Update, TrainingLog]
Replies = Iterator[Reply]


@dataclass(frozen=True)
class Total:
    """The combined updates of one exchange, which `UpdateStep.at_server` takes and returns.

    Attributes:
        delta: The sum of the deltas, each times its weight. Once the step `WeightedMean` has run,
            it is their weighted mean.
        weight: The sum of the updates' weights.
        extras: Each client's extras, by client. Under secure aggregation there is one entry, with
            the sum of all.
    """

    delta: Weights
    weight: float
    extras: dict[Client, Weights]


@dataclass(eq=False)
class ServerSide:
    """The part of a round that `UpdateStep.send` and `at_server` are given. `Round` extends it.

    Attributes:
        progress: How many rounds are done, of how many.
        state: Tensors that the server keeps between rounds. It starts empty, and is saved in
            checkpoints.
        ranks: The processes of the run.
        metrics: What the round has logged and counted so far.
        secret: A generator for draws that nobody may learn. Under privacy all ranks have the same.
        asked: The clients that the present query is for.
    """

    progress: Progress
    state: Weights
    ranks: Ranks
    metrics: RoundMetrics
    secret: np.random.Generator = field(default_factory=np.random.default_rng)
    asked: Sequence[Client] = ()

    def log(self, name: str, value: Scalar) -> None:
        """Logs a metric for this round. Several values under one name are averaged."""
        self.metrics.means.add({name: value}, 1)


class UpdateStep:
    """One thing that happens to each update on its way, such as clipping or compression.

    An algorithm lists its steps in `Average.update_steps`, and the run adds its own after those for
    privacy, compression and secure aggregation. In each exchange:

    1. The server calls `send` of every step, and the results join each client's message.
    2. Each client calls `at_client` of every step, in order, on the update that it has made.
    3. The server passes the replies through `receive` of every step, in reverse order.
    4. It adds them up, and calls `at_server` of every step on the total, in reverse order.

    Every hook does nothing by default. A step holds only its settings, as a real site makes a step
    of its own. What must last goes in `round.state` or `site.step_state`.

    Attributes:
        hides_updates: If the algorithm may see only the sum after this step, the flag to name when
            it is refused a single update. Otherwise None.
        keeps_state: Whether `at_client` keeps tensors in `site.step_state`.

    Example:
        >>> from dataclasses import replace
        >>> import fedssl
        >>> class Clamp(fedssl.UpdateStep):
        ...     def at_client(self, update, site):
        ...         delta = {name: t.clamp(-0.01, 0.01) for name, t in update.delta.items()}
        ...         return replace(update, delta=delta)
        >>> class Clamped(fedssl.Average):
        ...     def update_steps(self, method):
        ...         return [Clamp(), *super().update_steps(method)]
    """

    hides_updates: str | None = None
    keeps_state = False

    def min_replies(self, asked: int) -> int:
        """Returns how many of `asked` clients must reply. With fewer, no reply is used."""
        return 0

    def send(self, round: ServerSide) -> Weights:
        """Runs at the server, and returns tensors for `site.received.extras` of every client."""
        return {}

    def at_client(self, update: Update, site: Site) -> Update:
        """Runs at each client, and returns the update to send in place of this one."""
        return update

    def receive(self, replies: Replies) -> Replies:
        """Runs at the server, and decodes what travelled into updates that can be added up.

        It takes and yields pairs of an `Update` and its `TrainingLog`.
        """
        return replies

    def received_like(self, like: Weights) -> Weights:
        """Returns tensors with the names and shapes of a delta after `at_client` and `receive`.

        `like` has those of a delta before. Override this if the step adds or removes tensors.
        """
        return like

    def at_server(self, total: Total, round: ServerSide) -> Total:
        """Runs at the server on the sum of all updates, and returns the total to go on with."""
        return total
