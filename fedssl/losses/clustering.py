"""Clusters of equal size on the unit sphere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.losses.numerics import unit
from fedssl.runtime.devices import to_device

_SHARPNESS = 25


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
