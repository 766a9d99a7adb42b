"""What the server asks of the sites, and what a transport must do to carry it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from fedssl.exchange.steps import Replies, UpdateStep, WeightedMean
from fedssl.runtime.schedules import Progress
from fedssl.site.messages import Client, Message
from fedssl.site.site import Task
from fedssl.site.weights import Weights

# A question's own tensors travel under this name, beside those of the steps.
GIVEN = "given"


@dataclass(frozen=True)
class Query:
    """A site on another machine is told the name, and finds the rest in its own code.

    Attributes:
        answer: Runs at the site.
        like: The names and shapes of the tensors that a sum of the answers has.
        steps: What an answer goes through before it is protected.
        bound: The longest that an answer can be. Privacy needs that of all but updates.
        is_update: Whether it is an algorithm's, and so may change the site's state. Any other
            query prepares such a one, for which the site then holds on to the weights.
    """

    name: str
    answer: Task
    like: Weights = field(default_factory=dict)
    steps: Sequence[UpdateStep] = field(default_factory=lambda: [WeightedMean()])
    bound: float | None = None
    is_update: bool = False


@dataclass(frozen=True)
class Question:
    """A query between rounds, which trains nothing. Its answers keep double precision.

    Attributes:
        answer: The total over some clients: at a real site, over itself.
        is_summed: If not, each answer is seen, unmasked, and a site may decline with an empty one.
        at_once: Whether a simulation may answer for all clients together, to save time.
        is_noised: Whether the sites noise their answers. Such a sum needs no budget of the run's,
            and may lack some of them.
    """

    name: str
    answer: Callable[[Sequence[Client], Message], Weights]
    is_summed: bool = True
    at_once: bool = False
    is_noised: bool = False

    is_update: ClassVar[bool] = False


@dataclass(frozen=True)
class Delivery:
    """One query on its way.

    Attributes:
        steps: All that an answer goes through, its protection included.
        messages: For each of the `clients`, by its id.
        holding: The ids of those that have their message's weights already.
        fewest: How many must reply for a masked sum to be opened.
    """

    query: Query | Question
    steps: Sequence[UpdateStep]
    clients: Sequence[Client]
    messages: Mapping[int, Message]
    holding: Collection[int]
    fewest: int
    progress: Progress


Fetch = Callable[[Sequence[Client]], Replies]


class Transport(Protocol):
    def deliver(self, delivery: Delivery) -> tuple[Sequence[Client], Fetch]:
        """The clients that reply, and how to get what some of them send up."""
        ...
