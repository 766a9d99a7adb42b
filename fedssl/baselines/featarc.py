"""FeatARC (arXiv 2210.10947), after the authors' code in the repository Dec-SSL."""

import copy
from typing import Annotated, Any

import torch
from torch import Tensor

from fedssl.data import Batch
from fedssl.evaluation import embed
from fedssl.federation import Average, Client, FederationView, Message, Round, Site, Update, Uploads
from fedssl.methods import Method, SimCLR
from fedssl.options.limits import Count, NonNegative, Range
from fedssl.options.marks import NEEDS_AN_ALGORITHM
from fedssl.site.messages import nest, unnest
from fedssl.site.weights import RunningMean, Weights, difference


class AlignedSimCLR(SimCLR):
    """The method of `FeatARC`: SimCLR whose features are drawn to those of a frozen encoder.

    That encoder, the anchor, is the one that the client received. The loss gains the negated mean
    cosine between the two encoders' features for each view.

    Args:
        alignment: The weight of the cosine with the anchor's features.
    """

    anchor: Any = None

    def __init__(
        self, alignment: Annotated[NonNegative[float], NEEDS_AN_ALGORITHM] = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.alignment = alignment

    def freeze_anchor(self) -> None:
        """Makes the anchor a frozen copy of the encoder as it is now.

        Only the copy's `forward` is stored, so that torch does not count it among the model's
        weights.
        """
        if self.anchor is None:
            self.anchor = copy.deepcopy(self.encoder).requires_grad_(False).eval().forward
        # Into the same tensors on each visit, as a CUDA graph is bound to their addresses.
        self.anchor.__self__.load_state_dict(self.encoder.state_dict())

    def extra_terms(self, features: Tensor, batch: Batch) -> Tensor:
        terms = super().extra_terms(features, batch)
        if self.anchor is None or not self.alignment:
            return terms
        anchor_features = self.anchor(batch.views.flatten(0, 1))
        return terms - self.alignment * _mean_cosine(features, anchor_features)


class FeatARC(Average):
    """Feature alignment and regularisation via clustering (arXiv 2210.10947).

    The server keeps one model for each cluster of clients, and sends them all. A client trains the
    one whose features are most like those of its own last model, or a random one on its first
    visit. Each model is then averaged over the clients that chose it. The first cluster's is the
    global model.

    Args:
        clusters: The number of models.
        images: On how many of its images a client compares the models.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import AlignedSimCLR, FeatARC
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = AlignedSimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, algorithm=FeatARC(), server=fedssl.FedAvg()
        ... )
    """

    needs_single_updates = True
    default_weighting = "equal"
    keeps_weights = True
    needs_method = AlignedSimCLR
    needs_plain_server = True

    def __init__(
        self,
        clusters: Annotated[int, Range(at_least=1, at_most=100)] = 2,
        images: Count[int] = 256,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.clusters, self.images = clusters, images

    def send(self, round: Round, client: Client) -> Message:
        if not round.state:
            for cluster in range(1, self.clusters):
                round.state |= nest(cluster, copy.deepcopy(round.weights))
        return Message(extras=nest(0, round.weights) | round.state)

    def visit(self, site: Site) -> Update:
        """Chooses a cluster, trains its model, and sends the change with the cluster's index."""
        models = [unnest(cluster, site.received.extras) for cluster in range(self.clusters)]
        if site.is_new:
            cluster = int(site.rng.integers(len(models)))
        else:
            cluster = self.closest_cluster(site, models)
        site.load(models[cluster])
        site.model_as(AlignedSimCLR).freeze_anchor()
        self.train(site)
        delta = difference(site.weights, models[cluster])
        extras = {"cluster": torch.tensor(cluster)}
        return Update(site.client, delta, self.weigh(site.client), extras)

    def closest_cluster(self, site: Site, models: list[Weights]) -> int:
        """Returns the index of the model whose features are most like the client's own model's.

        It overwrites the client's model.
        """
        images = site.some_images(self.images)
        own_features, cosines = embed(site.model.encoder, images), []
        for weights in models:
            site.load(weights)
            cosines.append(_mean_cosine(own_features, embed(site.model.encoder, images)))
        return int(torch.stack(cosines).argmax())

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        """Moves the other clusters' models in `round.state`, and returns the first's change."""
        means = [RunningMean(round.weights) for _ in range(self.clusters)]
        for update in uploads:
            means[int(update.extras["cluster"])].add(update.delta, update.weight)
        for cluster in range(1, self.clusters):
            for name, change in nest(cluster, means[cluster].result()).items():
                round.state[name].copy_(round.state[name] + change)
        return means[0].result()

    def scored_models(self, federation: FederationView) -> dict[str, Method]:
        state = federation.server_state
        return {
            f"cluster{cluster}": federation.model_with(unnest(cluster, state))
            for cluster in range(self.clusters)
        }


def _mean_cosine(first: Tensor, second: Tensor) -> Tensor:
    return torch.cosine_similarity(first.float(), second.float()).mean()
