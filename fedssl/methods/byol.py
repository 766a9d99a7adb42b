"""BYOL, which learns from a target network and needs no negatives."""

import torch
from torch import Tensor

from fedssl import losses
from fedssl.data import DataSpec
from fedssl.methods.momentum import MomentumMethod
from fedssl.models import mlp


class BYOL(MomentumMethod):
    """Bootstrap Your Own Latent (Grill et al., arXiv 2006.07733).

    A predictor maps the N x D projections of each view to the target network's projections of the
    other view. The loss is their squared distance at unit length, summed over both directions. With
    `target_state="local"`, each client keeps its own target, as in FedBYOL.

    Example:
        >>> import fedssl
        >>> method = fedssl.BYOL(encoder="tiny_cnn", target_momentum=0.996)
    """

    default_projection_dim = 256
    default_head_norm = "batch"

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        width = self.projection_dim
        self.predictor = mlp(width, self.hidden_dim, width, norm=self.head_norm)

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        with self.mixed_precision(z1):
            predictions = self.predictor(torch.cat([z1, z2]))
        return losses.byol(*predictions.chunk(2), *self.target_outputs.chunk(2))

    def many_view_objective(self, views: Tensor) -> Tensor:
        """Returns the mean of the two-view loss over all pairs of V x N x D projections."""
        with self.mixed_precision(views):
            predictions = self.predictor(views.flatten(0, 1)).view_as(views)
        # Each direction's squared distance is 2 - 2 cos, and SimSiam's loss is the mean of -cos.
        return 4 + 4 * losses.many_view_simsiam(predictions, self.target_outputs.view_as(views))
