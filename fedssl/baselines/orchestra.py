"""Orchestra (arXiv 2205.11506), after the authors' code."""

import copy
from dataclasses import replace
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.data import Batch, DataSpec
from fedssl.errors import UsageError
from fedssl.federation import Average, Client, Message, Round, Site, Update, Uploads, Weights
from fedssl.losses.numerics import in_float32, unit
from fedssl.methods.memory import check_memory
from fedssl.methods.momentum import MomentumMethod
from fedssl.options.limits import NonNegative, Positive, Range
from fedssl.runtime.devices import to_device

# Multiplies the cosines before Sinkhorn's iterations. The higher, the harder the assignments.
_SINKHORN_SCALE = 25


class ClusterPrediction(MomentumMethod):
    """The method of `Orchestra`: predicting an image's cluster, and a view's rotation.

    The target network, a moving average of the online one, assigns the first view softly to fixed
    centroids. The online network must predict that assignment from the second view. It must also
    tell by how many quarter turns a copy of the first view was rotated, which prevents a collapse.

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
        if not spec.is_picture or spec.shape[1] != spec.shape[2]:
            raise UsageError(
                "Orchestra predicts quarter turns, which need square pictures: give one "
                "side as --data.image_size, or choose another method"
            )
        super().build(spec)
        self.rotation_head = nn.Linear(self.projection_dim, 4)
        centroids = unit(torch.randn(self.clusters, self.projection_dim))
        self.register_buffer("centroids", centroids, persistent=False)

    def loss(self, batch: Batch) -> Tensor:
        first, second = batch.views
        self.quarter_turns = torch.randint(4, (len(batch),), device=first.device)
        rotations = torch.stack([first.rot90(k, dims=(2, 3)) for k in range(4)])
        rotated = rotations[self.quarter_turns, torch.arange(len(batch), device=first.device)]
        features = self.encoder(torch.cat([second, rotated]))
        with torch.no_grad():
            self.target_outputs = self.target(first).float()
        objective = self.objective_of(features, batch)
        return objective + self.extra_terms(features[: len(batch)].repeat(2, 1), batch)

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        """Returns the two losses.

        `z1` projects the upright second view, and `z2` the rotated one.
        """
        assignments = _logits(self.target_outputs, self.centroids, self.temperature).softmax(dim=1)
        cluster_loss = F.cross_entropy(_logits(z1, self.centroids, self.temperature), assignments)
        with self.mixed_precision(z2):
            rotation_logits = self.rotation_head(z2)
        return cluster_loss + F.cross_entropy(rotation_logits.float(), self.quarter_turns)


class Orchestra(Average):
    """Unsupervised federated learning by globally consistent clustering (arXiv 2205.11506).

    Each client clusters projections of its images into equal parts, and sends the centroids with
    its update. The server clusters all of those into the global centroids, on which the clients
    train in the next round.

    Args:
        local_clusters: The number of centroids that a client sends.
        images: How many views it clusters.
        server_steps: Steps of SGD that refit the global centroids each round.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import ClusterPrediction, Orchestra
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = ClusterPrediction(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(method, data, partition=clients, algorithm=Orchestra())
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
            replies = round.exchange(round.cohort, lambda _: Message(round.weights), self.cluster)
            self.refit(round, replies.collect())
        return super().run_round(round)

    def send(self, round: Round, client: Client) -> Message:
        return Message(round.weights, round.state)

    def download(self, site: Site) -> None:
        site.model_as(ClusterPrediction).centroids.copy_(site.received.extras["centroids"])

    def upload(self, site: Site) -> Update:
        return replace(super().upload(site), extras=self.cluster(site).extras)

    def cluster(self, site: Site) -> Update:
        """Runs at a client, and reports the centroids of its target network's projections."""
        target = site.model_as(ClusterPrediction).target
        sample = site.some_images(self.images)
        # A copy, as its BatchNorm must see the batch as in training without keeping any of it.
        target = copy.deepcopy(target).train()
        points = unit(target(site.views(sample, site.rng)))
        centroids = balanced_kmeans(points, self.local_clusters)
        return Update(site.client, extras={"centroids": centroids})

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        mean = uploads.mean()
        self.refit(round, uploads.extras)
        return mean

    def refit(self, round: Round, received: dict[Client, Weights]) -> None:
        """Fits the global centroids to the clients' own, which are in the extras `received`.

        SGD turns them until the softmax over them agrees with an assignment in equal parts.
        """
        if not received:
            return
        assert isinstance(round.method, ClusterPrediction)
        points = torch.cat([extras["centroids"] for extras in received.values()])
        centroids = round.state["centroids"].clone().requires_grad_()
        optimizer = torch.optim.SGD([centroids], lr=0.01, momentum=0.9, weight_decay=1e-4)
        for _ in range(self.server_steps):
            cosines = points @ centroids.T
            probabilities = (cosines / round.method.temperature).softmax(dim=1)
            optimizer.zero_grad()
            (-torch.cosine_similarity(probabilities, sinkhorn(cosines)).mean()).backward()
            optimizer.step()
            centroids.data = unit(centroids.data)
        round.state["centroids"] = centroids.detach()


@torch.no_grad()
def sinkhorn(cosines: Tensor, iterations: int = 10) -> Tensor:
    """Returns N x K soft assignments of points to clusters of equal size, from their cosines.

    Each row sums to 1, and the columns' sums tend to N / K.
    """
    assignments = (_SINKHORN_SCALE * cosines).softmax(dim=1)
    for _ in range(iterations):
        assignments /= assignments.sum(dim=0)
        assignments /= assignments.sum(dim=1, keepdim=True)
    return assignments


def balanced_kmeans(points: Tensor, clusters: int, passes: int = 5) -> Tensor:
    """Returns K x D centroids of unit length for clusters of about equal size.

    The N x D points must have unit length. A cluster that is left empty starts again at a random
    point.
    """

    def random_points() -> Tensor:
        rows = torch.randperm(max(clusters, len(points)))[:clusters] % len(points)
        return points[to_device(rows, points.device)]

    centroids = random_points()
    for _ in range(passes):
        assigned = sinkhorn(points @ centroids.T).argmax(dim=1)
        members = F.one_hot(assigned, clusters).T.to(points)
        centroids = unit(members @ points).where(members.any(dim=1)[:, None], random_points())
    return centroids


@in_float32
def _logits(projections: Tensor, centroids: Tensor, temperature: float) -> Tensor:
    return unit(projections) @ centroids.T / temperature
