"""Federated averaging, and the hooks through which every other algorithm departs from it."""

from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Protocol

from fedssl.errors import UsageError
from fedssl.exchange.privacy.settings import Privacy
from fedssl.exchange.steps.base import UpdateStep
from fedssl.exchange.steps.sums import WeightedMean
from fedssl.exchange.uploads import Uploads
from fedssl.federation.round import Round
from fedssl.federation.servers import Server
from fedssl.methods import Method
from fedssl.options.declaring import Configurable
from fedssl.options.marks import Needs
from fedssl.site.messages import Client, Message, Update
from fedssl.site.site import Site
from fedssl.site.weights import Weights

Weighting = Literal["images", "equal"]


class FederationView(Protocol):
    """What the hooks `check` and `scored_models` may use of their `Federation`.

    Attributes:
        method: The global model.
        data: What is known of the images, such as `classes`; in a simulation the images too.
        server: The server's optimiser.
        privacy: The options of differential privacy, or None.
        server_state: What `round.state` is within a round. It is not yet there in `check`.
        clients: All clients.
        clients_per_round: The size of a cohort.
    """

    method: Method
    data: Any
    server: Server
    privacy: Privacy | None
    server_state: Weights
    clients: list[Client]
    clients_per_round: int

    def model_with(self, weights: Weights, client: int = 0) -> Method:
        """Returns a copy of this client's kind of model, with these tensors loaded into it."""
        ...

    def client_model(self, client: Client) -> Method:
        """Returns a copy of the model with what this client keeps. Only a simulation can."""
        ...


class Average(Configurable):
    """Federated averaging (arXiv 1602.05629), and the base class of every algorithm.

    Clients start from the global weights and train, and the server gets the weighted mean of their
    changes. A subclass overrides some of the hooks. They are called in this order in each round:

    1. At the server, `run_round` calls `send` for each client of the cohort.
    2. At each client, `visit` calls `download`, `train` and `upload`.
    3. At the server, `aggregate` combines the updates into one change for the `Server` to step on.

    Server hooks get a `Round`, and client hooks a `Site`. A real site has its own copy of the
    algorithm, so the object should hold only settings. What must last goes in `round.state` or
    `site.state`. The typed arguments of a subclass's constructor become flags under `--algorithm.`.

    Args:
        weighting: Whether a client counts by its number of images, or all count the same. By
            default the algorithm's own.

    Attributes:
        default_weighting: The `weighting` of the class, where none is given.
        keeps_state: Whether each client keeps `site.state` until its next visit.
        keeps_weights: Whether each client keeps its whole model until its next visit. It then does
            not start from the weights that it receives, unless `download` loads them.
        needs_horizon: Whether the algorithm depends on the number of rounds, which then cannot
            change on resume.
        needs_method: The class that the method must be an instance of.
        needs_plain_server: Whether the server must be `FedAvg` at a constant rate of 1.
        needs_public_images: Whether the run must have public images.
        needs_single_updates: Whether the server hooks need more than `uploads.mean()`. Secure
            aggregation and privacy then refuse the algorithm before training, and not only when it
            reads an update.
        is_asynchronous: Whether `run_round` chooses its own cohort and `round.ends_at` by the
            simulated `round.clock`, as `FedBuff` does.
        site_tasks: The names of the methods that it gives to `round.exchange`. A real site runs no
            other.

    Example:
        >>> import fedssl
        >>> class SignVote(fedssl.Average):
        ...     needs_single_updates = True
        ...
        ...     def aggregate(self, round, uploads):
        ...         deltas = [update.delta for update in uploads]
        ...         votes = {name: sum(d[name].sign() for d in deltas) for name in round.weights}
        ...         return {name: 1e-3 * vote.sign() for name, vote in votes.items()}
    """

    flag_prefix = "algorithm."

    default_weighting: ClassVar[Weighting] = "images"
    keeps_state = False
    keeps_weights = False
    needs_horizon = False
    needs_method: ClassVar[type[Method]] = Method
    needs_plain_server: ClassVar[bool] = False
    needs_public_images: ClassVar[bool] = False
    needs_single_updates: ClassVar[bool] = False
    is_asynchronous: ClassVar[bool] = False
    site_tasks: ClassVar[tuple[str, ...]] = ("visit",)

    def __init__(
        self,
        *,
        weighting: Annotated[
            Weighting | None,
            Needs("privacy.epsilon", None),
            Needs("privacy.noise_multiplier", None),
        ] = None,
    ) -> None:
        self.weighting = weighting or self.default_weighting

    # On the server.

    def run_round(self, round: Round) -> Weights:
        """Holds the round's exchanges at the server, and returns the change to step on.

        The change has a tensor for some or all of the names in `round.weights`, in their shapes. An
        empty one leaves the model as it is. Override this to hold more than one exchange.
        """
        uploads = round.exchange(round.cohort, partial(self.send, round), self.visit)
        return self.aggregate(round, uploads) if uploads else {}

    def send(self, round: Round, client: Client) -> Message:
        """Runs at the server, and returns the message for one client: by default the weights."""
        return Message(round.weights)

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        """Runs at the server, and returns the change to step on: by default the weighted mean.

        It is not called if every client has dropped out. Loop over `uploads` to see each update.
        """
        return uploads.mean()

    # On a client.

    def visit(self, site: Site) -> Update:
        """Runs at a client, and returns its update. It is the client's whole part of a round."""
        self.download(site)
        self.train(site)
        return self.upload(site)

    def download(self, site: Site) -> None:
        """Runs at a client before it trains, to prepare the model from `site.received`."""

    def train(self, site: Site) -> None:
        """Runs at a client, and trains `site.model`: by default with one `site.fit()`."""
        site.fit()

    def upload(self, site: Site) -> Update:
        """Runs at a client after it has trained, and returns what it sends.

        By default that is its change to the weights, which counts by `weigh`, or not at all if it
        took no step.
        """
        return Update(site.client, site.change(), self.weigh(site.client) if site.steps else 0)

    def weigh(self, client: Client) -> int:
        """Returns how much a client counts: its number of images, or 1. Both sides may call it."""
        return len(client.rows) if self.weighting == "images" else 1

    # Outside the rounds.

    def update_steps(self, method: Method) -> list[UpdateStep]:
        """Returns the steps that each update goes through, from `upload` to `uploads.mean()`.

        Put your own before those of `super()`, whose `WeightedMean` turns the sum into the mean.
        """
        return [WeightedMean()]

    def client_methods(self, method: Method) -> list[Method]:
        """Returns the kinds of model, not yet built, which are dealt out to the clients in turn.

        The first must be `method`. By default all clients have that one.
        """
        return [method]

    def scored_models(self, federation: FederationView) -> dict[str, Method]:
        """Returns the models to measure and save, by name. Each measure is the mean over them."""
        return {"global": federation.method}

    def check(self, federation: FederationView) -> None:
        """Raises `UsageError`, before training, for settings that the algorithm cannot work with.

        This checks `needs_method`, `needs_plain_server` and `needs_public_images`, so call it from
        an override.
        """
        name, server = f"--algorithm {type(self).__name__}", federation.server
        if not isinstance(federation.method, self.needs_method):
            raise UsageError(
                f"{name} cannot train --method {type(federation.method).__name__}: "
                f"use --method {self.needs_method.__name__} or a subclass"
            )
        if self.needs_plain_server and not server.only_averages:
            raise UsageError(
                f"{name} leaves no step to --server {type(server).__name__}: "
                "use --server FedAvg, at a constant --server.lr of 1"
            )
        if self.needs_public_images and len(federation.data.public) < 2:
            raise UsageError(
                f"{name} needs public images: set --data.public_fraction or --data.public_source"
            )
