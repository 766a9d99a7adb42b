"""SimSiam, which needs neither negatives nor a target network."""

import torch
from torch import Tensor

from fedssl import losses
from fedssl.data import UNLABELLED, DataSpec
from fedssl.losses.numerics import unit
from fedssl.methods.base import Method
from fedssl.models import mlp


class SimSiam(Method):
    """Simple Siamese representation learning (Chen and He, arXiv 2011.10566).

    A predictor maps the N x D projections of each view to those of the other view, which get no
    gradient. The loss is their negative cosine, averaged over both directions.

    Example:
        >>> import fedssl
        >>> method = fedssl.SimSiam(encoder="tiny_cnn", hidden_dim=256, projection_dim=256)
    """

    default_projection_dim = 2048
    default_head_norm = "batch"
    has_output_norm = True

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        width = self.projection_dim
        self.predictor = mlp(width, self.hidden_dim // 4, width, norm=self.head_norm)

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        p1, p2 = self._predict(torch.cat([z1, z2])).chunk(2)
        return losses.simsiam(p1, p2, z1, z2)

    def many_view_objective(self, views: Tensor) -> Tensor:
        return losses.many_view_simsiam(self._predict(views.flatten(0, 1)).view_as(views), views)

    def objective_within_labels(self, z1: Tensor, z2: Tensor, labels: Tensor) -> Tensor:
        """Returns the usual loss on the labelled images, as there are no negatives to restrict."""
        p1, p2 = self.predictor(torch.cat([z1, z2])).chunk(2)
        return losses.simsiam(p1, p2, z1, z2, anchors=labels != UNLABELLED)

    def _predict(self, projections: Tensor) -> Tensor:
        """Returns the predictor's outputs, and logs how far the projections are from collapse."""
        # Collapse also scores the best loss. This is near 1 when healthy, and 0 when collapsed.
        spread = unit(projections.detach()).std(dim=0).mean() * self.projection_dim**0.5
        self.track("train/spread", spread)
        return self.predictor(projections)
