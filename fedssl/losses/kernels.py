"""InfoNCE with exponential kernels in place of the cosine (arXiv 2303.15103)."""

import torch
from torch import Tensor

from fedssl.losses.infonce import info_nce, stack_views
from fedssl.losses.numerics import in_float32

# A power of the distance has no derivative at zero.
_SQUARED_DISTANCE_FLOOR = 1e-12


@in_float32
def kernel_logits(
    points: Tensor, temperature: float | Tensor, gamma: float, others: Tensor | None = None
) -> Tensor:
    """Returns the N x M logits -distance^gamma / temperature, from N points to M others.

    `points` is N x D and `others` is M x D. Without `others`, the points are compared with
    themselves.
    """
    squared = _squared_distances(points, others)
    return -squared.clamp(min=_SQUARED_DISTANCE_FLOOR).pow(gamma / 2) / temperature


def _squared_distances(points: Tensor, others: Tensor | None) -> Tensor:
    """Returns the N x M squared Euclidean distances, exact even for points that nearly coincide.

    A float32 matrix product would leave 1e-7 of noise, which gamma = 0.5 raises to 0.02.
    """
    if points.device.type != "cpu":  # float64 is slow on most GPUs, and Apple's have none
        others = points if others is None else others
        return torch.cdist(points, others, compute_mode="donot_use_mm_for_euclid_dist").square()
    points = points.double()
    others = points if others is None else others.double()
    squared_norms = points.square().sum(dim=1, keepdim=True) + others.square().sum(dim=1)
    return (squared_norms - 2 * points @ others.T).float()


@in_float32
def kernel_infonce(
    z1: Tensor,
    z2: Tensor,
    temperature: float | Tensor = 0.1,
    gamma: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns InfoNCE with the kernel exp(-distance^gamma / temperature) (arXiv 2303.15103).

    Args:
        z1: N x D projections of the first views. They are scaled to unit length here.
        z2: N x D projections of the second views.
        temperature: Divides the powers of the distances.
        gamma: The power of the distance: 1 for the Laplacian kernel, and 2 for the Gaussian.
        mask: N x N or 2N x 2N booleans, true for the negatives that are allowed; all by default.

    Example:
        >>> import torch
        >>> from fedssl.losses import kernel_infonce
        >>> z = torch.eye(4)
        >>> round(kernel_infonce(z, z, temperature=0.5, gamma=2).item(), 3)
        0.104
    """
    return info_nce(kernel_logits(stack_views(z1, z2), temperature, gamma), mask)


def add_kernels(first: Tensor, second: Tensor, weight: float) -> Tensor:
    """Returns the logits of a mixture of two kernels, from the logits of each.

    The first kernel counts by `weight`, and the second by `1 - weight`.
    """
    log_first, log_second = torch.tensor([weight, 1 - weight]).log()
    return torch.logaddexp(first + log_first, second + log_second)
