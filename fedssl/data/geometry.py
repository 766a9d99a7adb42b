"""Crops, rotations and blurs of a batch of float images, with other parameters for each image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.options.sizes import Size, height_and_width


def resized_crop(images: Tensor, boxes: Tensor, flips: Tensor, size: Size | None = None) -> Tensor:
    """Returns a box of each image, scaled bilinearly to one size.

    Args:
        images: N x C x H x W.
        boxes: N x 4, each box's top, left, height and width in pixels.
        flips: N booleans, true where the crop is mirrored from left to right.
        size: The size of the result; by default that of the images.
    """
    source_height, source_width = images.shape[-2:]
    new_height, new_width = height_and_width(size or (source_height, source_width))
    top, left, height, width = boxes.unbind(dim=1)
    rows = _bilinear_weights(top, height, source_height, new_height)
    columns = _bilinear_weights(left, width, source_width, new_width)
    columns = torch.where(flips[:, None, None], columns.flip(1), columns)
    # Bilinear resizing is separable: two small matrix products, far quicker than grid_sample.
    at_new_width = (images.flatten(1, 2) @ columns.mT).unflatten(1, images.shape[1:3])
    return rows[:, None] @ at_new_width


def _bilinear_weights(start: Tensor, length: Tensor, source_side: int, new_side: int) -> Tensor:
    """Returns N x new_side x source_side weights that resample one axis of each of N boxes."""
    pixels = torch.arange(source_side, device=start.device, dtype=start.dtype)
    outputs = torch.arange(new_side, device=start.device, dtype=start.dtype)
    start, length = start[:, None], length[:, None]
    offsets = (outputs + 0.5) * length / new_side - 0.5  # of each output pixel within its box
    if new_side >= source_side:
        centres = start + offsets.clamp(min=0).minimum(length - 1)
        return (centres[:, :, None] - pixels).abs_().neg_().add_(1).clamp_(min=0)
    # Where a box shrinks, each output averages more pixels, or fine detail would alias.
    radius = (length / new_side).clamp(min=1)
    is_in_box = (pixels >= start) & (pixels < start + length)
    distances = ((start + offsets)[:, :, None] - pixels).abs_() / radius[:, None]
    weights = (1 - distances).clamp_(min=0) * is_in_box[:, None]
    return weights / weights.sum(dim=2, keepdim=True)


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Returns each of N x C x H x W images turned anticlockwise, with black in the corners."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    zero = torch.zeros_like(cos)
    # The grid's coordinates run from -1 to 1 along both sides, however long they are.
    aspect = images.shape[-2] / images.shape[-1]
    matrices = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], dim=1)
    grid = F.affine_grid(matrices.view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def blur(images: Tensor, sigmas: Tensor, radius: int) -> Tensor:
    """Returns each image under a Gaussian of 2 x radius + 1 pixels, with the edges reflected."""
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigmas[:, None]).square()).softmax(dim=1)
    kernels = kernels.repeat_interleave(images.shape[1], dim=0)
    # Each channel of each image is one group of a single convolution.
    planes = F.pad(images, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    planes = F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    return planes.view_as(images)
