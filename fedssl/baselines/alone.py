"""The baseline without collaboration, in which each client trains a model of its own."""

from typing import Any

from fedssl.federation import Average, Client, FederationView, Message, Round, Uploads, Weights
from fedssl.methods import Method
from fedssl.options.limits import Count


class Alone(Average):
    """Each client trains its own model, and nothing is exchanged.

    All clients start from the same weights, and each trains in the rounds in which it is sampled.
    This is the lower bound against which federated methods are held.

    Args:
        scored: How many clients' models are measured and saved.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import Alone
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(method, data, partition=clients, algorithm=Alone())
    """

    needs_single_updates = True
    keeps_weights = True

    def __init__(self, scored: Count[int] = 5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scored = scored

    def send(self, round: Round, client: Client) -> Message:
        return Message()

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        uploads.collect()  # a simulated client trains only when its reply is read
        return {}

    def scored_models(self, federation: FederationView) -> dict[str, Method]:
        clients = federation.clients[: self.scored]
        return {f"client{client.id}": federation.client_model(client) for client in clients}
