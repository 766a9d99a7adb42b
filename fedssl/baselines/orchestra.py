"""Orchestra (arXiv 2205.11506), after the authors' code."""

import copy
from dataclasses import replace
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.data import Batch, DataSpec
from fedssl.federation import Average, Client, Message, Round, Site, Update, Uploads, Weights
from fedssl.losses.numerics import in_float32, unit
from fedssl.methods.memory import check_memory
from fedssl.methods.momentum import MomentumMethod
from fedssl.options.limits import NonNegative, Positive, Range
from fedssl.runtime.devices import to_device

_SHARPNESS = 25


class ClusterPrediction(MomentumMethod):
    """One view predicts the cluster that the target gives the other; a third tells its rotation.

    Args:
        clusters: The number of centroids. They stay random unless Orchestra fits them.
        temperature: Divides the cosines with the centroids.
        target_momentum: The share of the target that each step keeps.
    """

    client_local, default_target_state = (), "shared"
    default_projection_dim = 512
    default_head_norm = "batch"
    centroids: Tensor

    def __init__(
        self,
        clusters: Annotated[int, Range(at_least=1, at_most=65_536)] = 128,
        temperature: Positive[float] = 0.1,
        target_momentum: float = 0.996,
        **kwargs: Any,
    ) -> None:
        super().__init__(target_momentum=target_momentum, **kwargs)
        check_memory("method.clusters", 4 * clusters * self.projection_dim)
        self.clusters, self.temperature = clusters, temperature

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        self.rotation_head = nn.Linear(self.projection_dim, 4)
        centroids = unit(torch.randn(self.clusters, self.projection_dim))
        self.register_buffer("centroids", centroids, persistent=False)

    def loss(self, batch: Batch) -> Tensor:
        first, second = batch.views
        self.turns = torch.randint(4, (len(batch),), device=first.device)
        rotations = torch.stack([first.rot90(k, dims=(2, 3)) for k in range(4)])
        turned = rotations[self.turns, torch.arange(len(batch), device=first.device)]
        features = self.encoder(torch.cat([second, turned]))
        with torch.no_grad():
            self.target_outputs = self.target(first).float()
        objective = self.objective_of(features, batch)
        return objective + self.extra_terms(features[: len(batch)].repeat(2, 1), batch)

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        """`z1` is of an upright view, and `z2` of the other, which was turned."""
        wanted = _logits(self.target_outputs, self.centroids, self.temperature).softmax(dim=1)
        clusters = F.cross_entropy(_logits(z1, self.centroids, self.temperature), wanted)
        with self.mixed_precision(z2):
            guesses = self.rotation_head(z2)
        return clusters + F.cross_entropy(guesses.float(), self.turns)


class Orchestra(Average):
    """Clients send centroids of their images, and the server clusters those into the global ones.

    Args:
        local_clusters: Centroids that a client sends.
        images: How many views it clusters.
        server_steps: Steps of SGD that refit the global centroids each round.
    """

    needs_single_updates = True
    site_tasks = ("visit", "cluster")
    needs_method = ClusterPrediction

    def __init__(
        self,
        local_clusters: int = 16,
        images: int = 128,
        server_steps: NonNegative[int] = 500,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        Range(at_least=1, at_most=images).check("algorithm.local_clusters", local_clusters)
        self.local_clusters, self.images, self.server_steps = local_clusters, images, server_steps

    def run_round(self, round: Round) -> Weights:
        if not round.state:
            round.state["centroids"] = round.method.get_buffer("centroids").clone()
            first = round.exchange(round.cohort, lambda _: Message(round.weights), self.cluster)
            self.refit(round, first.collect())
        return super().run_round(round)

    def send(self, round: Round, client: Client) -> Message:
        return Message(round.weights, round.state)

    def download(self, site: Site) -> None:
        site.model_as(ClusterPrediction).centroids.copy_(site.received.extras["centroids"])

    def upload(self, site: Site) -> Update:
        return replace(super().upload(site), extras=self.cluster(site).extras)

    def cluster(self, site: Site) -> Update:
        target = site.model_as(ClusterPrediction).target
        sample = site.some_images(self.images)
        # A copy, as its BatchNorm must see the batch as in training without keeping any of it.
        points = unit(copy.deepcopy(target).train()(site.views(sample, site.rng)))
        centroids = balanced_kmeans(points, self.local_clusters)
        return Update(site.client, extras={"centroids": centroids})

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        mean = uploads.mean()
        self.refit(round, uploads.extras)
        return mean

    def refit(self, round: Round, received: dict[Client, Weights]) -> None:
        """Turn the centroids until the softmax over them agrees with a balanced assignment."""
        if not received:
            return
        assert isinstance(round.method, ClusterPrediction)
        points = torch.cat([extras["centroids"] for extras in received.values()])
        centroids = round.state["centroids"].clone().requires_grad_()
        optimizer = torch.optim.SGD([centroids], lr=0.01, momentum=0.9, weight_decay=1e-4)
        for _ in range(self.server_steps):
            cosines = points @ centroids.T
            soft = (cosines / round.method.temperature).softmax(dim=1)
            optimizer.zero_grad()
            (-torch.cosine_similarity(soft, sinkhorn(cosines)).mean()).backward()
            optimizer.step()
            centroids.data = unit(centroids.data)
        round.state["centroids"] = centroids.detach()


@torch.no_grad()
def sinkhorn(cosines: Tensor, iterations: int = 10) -> Tensor:
    """Soft assignments of N points to K clusters. Rows sum to 1, and columns tend to N / K."""
    assignments = (_SHARPNESS * cosines).softmax(dim=1)
    for _ in range(iterations):
        assignments /= assignments.sum(dim=0)
        assignments /= assignments.sum(dim=1, keepdim=True)
    return assignments


def balanced_kmeans(points: Tensor, clusters: int, passes: int = 5) -> Tensor:
    """Unit centroids of unit points. One that is left empty starts again at a random point."""

    def random_points() -> Tensor:
        rows = torch.randperm(max(clusters, len(points)))[:clusters] % len(points)
        return points[to_device(rows, points.device)]

    centroids = random_points()
    for _ in range(passes):
        members = F.one_hot(sinkhorn(points @ centroids.T).argmax(dim=1), clusters).T.to(points)
        centroids = unit(members @ points).where(members.any(dim=1)[:, None], random_points())
    return centroids


@in_float32
def _logits(projections: Tensor, centroids: Tensor, temperature: float) -> Tensor:
    return unit(projections) @ centroids.T / temperature
