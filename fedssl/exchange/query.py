"""The queries that the server puts to the sites, and what a transport must do to carry them.

A query is anything that the server asks of the sites. Each of the four subclasses of `Query`
declares how its answers are computed and protected. The code that carries a query reads those
declarations, and so needs no change for a new subclass.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol

from fedssl.exchange.steps.base import Replies, UpdateStep
from fedssl.exchange.steps.sums import ExactSum, WeightedMean
from fedssl.runtime.schedules import Progress
from fedssl.site.messages import Client, Message
from fedssl.site.site import SiteTask
from fedssl.site.weights import Weights

# The words by which a site's policy allows queries.
Kind = Literal["training", "statistics", "classifier"]


@dataclass(frozen=True)
class Query:
    """One thing that the server asks of the sites. Use one of the subclasses.

    A site on another machine is sent only the name, and looks up the rest in its own code.

    Attributes:
        name: Identifies the query to a real site.
        answer: The function that computes the answer at a site.
        like: Tensors with the names and shapes that the `delta` of each answer has.
        steps: The `UpdateStep`s that are applied to each answer. The run adds its own for privacy,
            compression and secure aggregation, which together are its protection.
        bound: The largest Euclidean norm that an answer can have, which privacy needs to know.
        at_once: Whether a simulation may call `answer` once for all the clients, and not once for
            each.
        is_noised: Whether `answer` itself adds noise under a privacy budget of its own. The sum is
            then allowed in a private run, and need not include every site.
    """

    name: str
    answer: SiteTask
    like: Weights = field(default_factory=dict)
    steps: Sequence[UpdateStep] = (WeightedMean(),)
    bound: float | None = None
    at_once: bool = False
    is_noised: bool = False

    # The word that a site's policy must list for the site to answer.
    kind: ClassVar[Kind]
    # Whether the answers are updates: they come from training, which may change a client's state.
    is_update: ClassVar[bool] = False
    # Whether the client's model and stored state are loaded before `answer` runs.
    uses_client_model: ClassVar[bool] = True
    # Whether the answers go through the run's protection. If not, a site may send an empty one.
    is_protected: ClassVar[bool] = True
    # Whether the run's privacy account clips and noises the answers, and charges its budget.
    spends_run_budget: ClassVar[bool] = True
    # Whether trained weights may be rounded to float16 on their way to the sites.
    allows_float16: ClassVar[bool] = True
    # Whether answers stay on the CPU, because they are float64, which not every device has.
    stays_on_host: ClassVar[bool] = False
    # Whether a round trains nothing if this query gets no answers.
    is_needed_to_train: ClassVar[bool] = True

    def round_number(self, progress: Progress) -> int:
        """Returns the number, from 1, of the round that this query belongs to."""
        return progress.done + 1

    def title(self, progress: Progress) -> str:
        """Returns what a message to the user calls this query, at the start of a sentence."""
        return f"Round {self.round_number(progress)}"


class UpdateQuery(Query):
    """Asks the clients to run one of the algorithm's tasks, usually to train and send an update."""

    kind = "training"
    is_update = True


class StatisticsQuery(Query):
    """Asks a round's clients, before they train, for the values that their loss shares.

    Those are the values that it gives to `Method.cohort_mean`, or each client's mean embedding.
    Answering changes no stored state. A site keeps the weights that came with the query, so the
    `UpdateQuery` that follows need not send them again.
    """

    kind = "statistics"


@dataclass(frozen=True)
class HeadQuery(Query):
    """Asks for sums over the sites' features after a round, to fit or to score a head.

    A head is a model that is fitted on the encoder's features. Each site answers with float64
    `extras`, and the server gets their plain sum as the `delta` of the total.
    """

    steps: Sequence[UpdateStep] = (ExactSum(),)

    kind = "classifier"
    uses_client_model = False
    spends_run_budget = False
    allows_float16 = False  # the head must fit the very encoder that is saved
    stays_on_host = True
    is_needed_to_train = False

    def round_number(self, progress: Progress) -> int:
        return progress.done

    def title(self, progress: Progress) -> str:
        return f"The evaluation of round {self.round_number(progress)}"


class SiteRowQuery(HeadQuery):
    """Asks each site for its own scores, for `sites.csv`. They are not summed, and not masked."""

    is_protected = False

    def title(self, progress: Progress) -> str:
        return "The table of sites"


@dataclass(frozen=True)
class Delivery:
    """A query with all that a transport needs to put it to some clients.

    Attributes:
        query: What is asked.
        steps: Every `UpdateStep` that is applied to an answer, the run's own included.
        clients: The clients to ask.
        messages: The message for each of those clients.
        have_weights: The clients that already have their message's weights.
        min_replies: How many clients must reply for the server to unmask their sum. It is 0 without
            secure aggregation.
        progress: How many rounds are done, of how many.
        float16_names: The weights that may travel as float16, as they are rounded to it already.
    """

    query: Query
    steps: Sequence[UpdateStep]
    clients: Sequence[Client]
    messages: Mapping[Client, Message]
    have_weights: Collection[int]
    min_replies: int
    progress: Progress
    float16_names: Collection[str] = ()


# Yields the replies of the given clients. In a simulation, a client works when its reply is read.
Fetch = Callable[[Sequence[Client]], Replies]


class Transport(Protocol):
    """Carries queries to the sites: `Simulator` in one process, or Flower between machines."""

    def deliver(self, delivery: Delivery) -> tuple[Sequence[Client], Fetch]:
        """Returns the clients that reply, and a function that yields the replies of any of them."""
        ...
