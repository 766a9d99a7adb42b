"""Federated averaging, and the hooks through which every other algorithm departs from it."""

from functools import partial
from typing import Any, ClassVar, Literal, Protocol

from fedssl.errors import UsageError
from fedssl.exchange.privacy.settings import Privacy
from fedssl.exchange.steps.base import UpdateStep
from fedssl.exchange.steps.sums import WeightedMean
from fedssl.exchange.uploads import Uploads
from fedssl.federation.round import Round
from fedssl.federation.servers import Server
from fedssl.methods import Method
from fedssl.options.declaring import Configurable
from fedssl.site.messages import Client, Message, Update
from fedssl.site.site import Site
from fedssl.site.weights import Weights

Weighting = Literal["images", "equal"]


class FederationView(Protocol):
    """What an algorithm may ask of its `Federation` outside a round."""

    method: Method
    data: Any
    server: Server
    privacy: Privacy | None
    server_state: Weights
    clients: list[Client]
    clients_per_round: int

    def model_with(self, weights: Weights, client: int = 0) -> Method: ...

    def client_model(self, client: Client) -> Method: ...


class Average(Configurable):
    """Clients start from the global weights, and the server gets the mean of their changes.

    An algorithm holds only its settings. What lasts goes in `round.state` or `site.state`.

    Args:
        weighting: Whether a client counts by its number of images, or all count the same. By
            default the algorithm's own.
    """

    flag_prefix = "algorithm."

    default_weighting: ClassVar[Weighting] = "images"
    # What each client keeps until its next visit: `site.state`, and its whole model.
    keeps_state = False
    keeps_weights = False
    # Whether it depends on the number of rounds, which then cannot change on resume.
    needs_horizon = False
    needs_method: ClassVar[type[Method]] = Method
    needs_plain_server: ClassVar[bool] = False
    needs_public_images: ClassVar[bool] = False
    # Whether its server reads single updates. Saying so has secure aggregation and privacy refuse
    # it before the run starts, and not only when it reads one.
    needs_single_updates: ClassVar[bool] = False
    # Whether it chooses its own cohort and `round.ends_at` by the simulated `round.clock`.
    is_asynchronous: ClassVar[bool] = False
    # The methods that it gives to `round.exchange`. A real site runs no other on the server's word.
    site_tasks: ClassVar[tuple[str, ...]] = ("visit",)

    def __init__(self, *, weighting: Weighting | None = None) -> None:
        self.weighting = weighting or self.default_weighting

    # On the server.

    def run_round(self, round: Round) -> Weights:
        """The change for the server to step on. An empty one leaves the model whole."""
        uploads = round.exchange(round.cohort, partial(self.send, round), self.visit)
        return self.aggregate(round, uploads) if uploads else {}

    def send(self, round: Round, client: Client) -> Message:
        return Message(round.weights)

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        """Combine one update or more. Iterate over `uploads` to see each."""
        return uploads.mean()

    # On a client.

    def visit(self, site: Site) -> Update:
        self.download(site)
        self.train(site)
        return self.upload(site)

    def download(self, site: Site) -> None:
        """Use what was received to prepare the model."""

    def train(self, site: Site) -> None:
        site.fit()

    def upload(self, site: Site) -> Update:
        return Update(site.client, site.change(), self.weigh(site.client) if site.steps else 0)

    def weigh(self, client: Client) -> int:
        return len(client.rows) if self.weighting == "images" else 1

    # Around the simulation.

    def update_steps(self, method: Method) -> list[UpdateStep]:
        """What each update goes through between `upload` and the result of `uploads.mean`."""
        return [WeightedMean()]

    def client_methods(self, method: Method) -> list[Method]:
        """The kinds of model, not yet built, that clients take in turn. `method` is the first."""
        return [method]

    def scored_models(self, federation: FederationView) -> dict[str, Method]:
        """The models to save, by name. Each metric is the mean over them."""
        return {"global": federation.method}

    def check(self, federation: FederationView) -> None:
        """Refuse, before training, what this algorithm cannot work with."""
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
