"""A step has a half that each client runs on its update, and one for the server, on the sum."""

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

Reply = tuple[Update, TrainingLog]
Replies = Iterator[Reply]


@dataclass(frozen=True)
class Total:
    """The sum of the deltas, each times its weight; that of the weights; each client's extras.

    Once `WeightedMean` has run, the first is their mean. Masked extras come as one sum.
    """

    delta: Weights
    weight: float
    extras: dict[Client, Weights]


@dataclass(eq=False)
class ServerSide:
    """What a step sees of the round.

    Attributes:
        progress: How many rounds are done, of how many.
        state: Tensors that last on the server: empty at first, and checkpointed.
        ranks: The processes of the run.
        secret: For draws that nobody may learn. Privacy gives all ranks the same.
        asked: The clients that the present query is for.
    """

    progress: Progress
    state: Weights
    ranks: Ranks
    report: RoundMetrics
    secret: np.random.Generator = field(default_factory=np.random.default_rng)
    asked: Sequence[Client] = ()

    def log(self, name: str, value: Scalar) -> None:
        self.report.means.add({name: value}, 1)


class UpdateStep:
    """Clients run the steps in order, and the server in reverse. A step holds only its settings."""

    # The flag that asks for this step, if the server's algorithm may then see nothing but the sum.
    hides_updates: str | None = None
    # Whether its client half keeps tensors in `site.carried`.
    keeps_state = False

    def fewest(self, asked: int) -> int:
        """How many of so many clients must reply, or else the exchange counts as empty."""
        return 0

    def send(self, round: ServerSide) -> Weights:
        """What the client's half needs. It arrives in `site.received.extras`."""
        return {}

    def at_client(self, update: Update, site: Site) -> Update:
        return update

    def receive(self, replies: Replies) -> Replies:
        """Turn what travelled into updates that can be added."""
        return replies

    def sent(self, like: Weights) -> Weights:
        """The names and shapes of a delta after `at_client` and `receive`, from those before."""
        return like

    def at_server(self, total: Total, round: ServerSide) -> Total:
        return total
