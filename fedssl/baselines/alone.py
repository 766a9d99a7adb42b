"""The lower bound of every table: each client trains a model of its own."""

from typing import Any

from fedssl.federation import Average, Client, FederationView, Message, Round, Uploads, Weights
from fedssl.methods import Method
from fedssl.options.limits import Count


class Alone(Average):
    """Nothing is sent. All clients start from the same weights, and train when they are sampled.

    Args:
        scored: How many clients' models are measured and saved.
    """

    needs_single_updates = True
    keeps_weights = True

    def __init__(self, scored: Count[int] = 5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scored = scored

    def send(self, round: Round, client: Client) -> Message:
        return Message()

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        uploads.collect()
        return {}

    def scored_models(self, federation: FederationView) -> dict[str, Method]:
        clients = federation.clients[: self.scored]
        return {f"client{client.id}": federation.client_model(client) for client in clients}
