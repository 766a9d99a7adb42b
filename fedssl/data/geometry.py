"""Spatial changes to a batch of float images, each image with its own parameters."""

import torch
import torch.nn.functional as F
from torch import Tensor


def resized_crop(images: Tensor, boxes: Tensor, flips: Tensor, size: int | None = None) -> Tensor:
    """Stretch each (top, left, height, width) box to a square, mirrored where `flips`.

    The square's side is `size`, or that of the images.
    """
    side = images.shape[-1]
    size = size or side
    top, left, height, width = boxes.unbind(dim=1)
    rows, columns = _resampling(top, height, side, size), _resampling(left, width, side, size)
    columns = torch.where(flips[:, None, None], columns.flip(1), columns)
    # Bilinear resizing is separable: two small matrix products, far quicker than grid_sample.
    across = (images.flatten(1, 2) @ columns.mT).unflatten(1, images.shape[1:3])
    return rows[:, None] @ across


def _resampling(start: Tensor, length: Tensor, side: int, size: int) -> Tensor:
    """N x size x side bilinear weights from source pixels to output pixels, along one axis."""
    pixels, outputs = (
        torch.arange(n, device=start.device, dtype=start.dtype) for n in (side, size)
    )
    start, length = start[:, None], length[:, None]
    inside = (outputs + 0.5) * length / size - 0.5
    if size >= side:
        source = start + inside.clamp(min=0).minimum(length - 1)
        return (source[:, :, None] - pixels).abs_().neg_().add_(1).clamp_(min=0)
    # Where a box shrinks, each output averages more pixels, or fine detail would alias.
    reach, in_box = (length / size).clamp(min=1), (pixels >= start) & (pixels < start + length)
    distances = ((start + inside)[:, :, None] - pixels).abs_() / reach[:, None]
    weights = (1 - distances).clamp_(min=0) * in_box[:, None]
    return weights / weights.sum(dim=2, keepdim=True)


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Turn each image anticlockwise about its centre. The corners fill with black."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    zero = torch.zeros_like(cos)
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def blur(images: Tensor, sigmas: Tensor, radius: int) -> Tensor:
    """Gaussian blur over 2 x radius + 1 pixels, with the edges reflected."""
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigmas[:, None]).square()).softmax(dim=1)
    kernels = kernels.repeat_interleave(images.shape[1], dim=0)
    planes = F.pad(images, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    planes = F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    return planes.view_as(images)
