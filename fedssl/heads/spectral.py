"""Learns a linear map of frozen features from unlabelled images, in closed form from two sums.

The map minimises the spectral contrastive loss (arXiv 2106.04156). For a linear map, that loss is
lowest along the directions in which images differ most from each other, relative to how much an
image differs from its own augmented views. Those directions solve a generalised eigenproblem. A
head on the mapped features is still linear in the original ones.
"""

import scipy.linalg
import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.examples import Examples
from fedssl.heads.sums import Sums

# The largest number of directions that the map keeps.
DIRECTIONS = 256
# This multiple of the views' mean variance is added in every direction. Otherwise a direction in
# which no view moved would count most.
SHRINKAGE = 0.1
# Each direction is scaled by this power of its eigenvalue.
POWER = 0.35


def view_difference_sums(examples: Examples) -> Sums:
    """Returns `view_grams`, which measures how far each of V views moves the features.

    It is V x D x D: for each view, half the weighted sum over the images of d d^T, where d is the
    image's features less those of its view.
    """
    assert examples.views
    views = F.normalize(examples.views(examples.indices).double(), dim=2)
    differences = (examples.features[:, None] - views).transpose(0, 1)
    return {"view_grams": differences.mT @ (differences * examples.weights[:, None]) / 2}


def spectral_map(
    covariance: Tensor, view_covariance: Tensor, directions: int = DIRECTIONS
) -> Tensor:
    """Returns the D x K matrix that maps the features, with the most informative direction last.

    Args:
        covariance: The D x D covariance of the images' features.
        view_covariance: Half the D x D covariance of the differences between images and views.
        directions: The largest K.
    """
    width = len(covariance)
    shrinkage = (SHRINKAGE * view_covariance.diagonal().mean()).clamp(min=1e-12)
    shrunk = view_covariance + shrinkage * torch.eye(width)
    largest = max(width - directions, 0), width - 1
    solution = scipy.linalg.eigh(covariance.numpy(), shrunk.numpy(), subset_by_index=largest)
    eigenvalues, eigenvectors = map(torch.from_numpy, solution)
    return eigenvectors * eigenvalues.clamp(min=0) ** POWER
