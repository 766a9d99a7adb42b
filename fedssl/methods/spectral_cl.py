"""Spectral contrastive learning."""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from fedssl import losses
from fedssl.losses.spectral import into_ball
from fedssl.methods.moments import MomentMethod
from fedssl.options.limits import Positive


class SpectralCL(MomentMethod):
    """The spectral contrastive loss (HaoChen et al., arXiv 2106.04156).

    The loss on N x D projections is -2 times the mean product of an image's two views, plus the
    mean squared product of different images' views. Its minimum is made of the leading eigenvectors
    of the graph that joins the views of each image.

    Args:
        mu: The squared radius of the ball to which the projections are clipped.

    Example:
        >>> import fedssl
        >>> method = fedssl.SpectralCL(encoder="tiny_cnn", projection_dim=128, statistics="cohort")
    """

    default_projection_dim = 1000
    has_output_norm = True

    def __init__(self, mu: Positive[float] = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mu = mu

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        if self.statistics == "client":
            return losses.spectral(z1, z2, self.mu)
        views = torch.stack([into_ball(z, self.mu) for z in (z1, z2)])
        positives, count = (views[0] * views[1]).sum(dim=1), self.cohort_images(len(z1))
        second_moments = self.cohort_mean("second", views.mT @ views / len(z1), 2**0.5 * self.mu)
        return self._of_moments(positives, second_moments[0], second_moments[1], count)

    def many_view_objective(self, views: Tensor) -> Tensor:
        """Returns the mean of `objective` over the pairs, with one second moment for each view."""
        if self.statistics == "client":
            return self.mean_over_pairs(views)
        count, images = views.shape[:2]
        views = into_ball(views.flatten(0, 1), self.mu).view_as(views)
        second_moments = self.cohort_mean("second", views.mT @ views / images, count**0.5 * self.mu)
        cohort_images = self.cohort_images(images)
        terms = []
        for i, j in combinations(range(count), 2):
            positives = (views[i] * views[j]).sum(dim=1)
            terms.append(
                self._of_moments(positives, second_moments[i], second_moments[j], cohort_images)
            )
        return torch.stack(terms).mean()

    def objective_within_labels(self, z1: Tensor, z2: Tensor, labels: Tensor) -> Tensor:
        same = losses.same_label(labels)
        return losses.spectral(z1, z2, self.mu, same, anchors=same.any(dim=1))

    def _of_moments(
        self, positives: Tensor, moment1: Tensor, moment2: Tensor, images: Tensor | int
    ) -> Tensor:
        """Returns the loss of two views from their second moments.

        Args:
            positives: The N dot products between the two views of each image in this batch.
            moment1: The D x D second moment of the first view's projections.
            moment2: The same for the second view.
            images: The number of images that the moments were averaged over.
        """
        # The moments cover all pairs of images, of which an image with itself is no negative.
        of_all_pairs = (moment1 * moment2).sum()
        repulsion = (images * of_all_pairs - positives.square().mean()) / (images - 1)
        return (repulsion - 2 * positives.mean()) / self.mu
