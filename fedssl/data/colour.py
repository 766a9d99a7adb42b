"""Colour changes to a batch of N x C x H x W float images in 0..1, each by its own amount."""

import torch
from torch import Tensor


def grey(images: Tensor) -> Tensor:
    """Returns the N x 1 x H x W luminance by torchvision's weights, or the mean of other bands."""
    if images.shape[1] != 3:
        return images.mean(dim=1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def mix(images: Tensor, image_weight: Tensor, grey_weight: Tensor, mean_weight: Tensor) -> Tensor:
    """Returns a weighted sum of each image, its grey version and its mean grey level.

    Each weight has N values. For a factor f, the weights (f, 0, 0) change the brightness,
    (f, 1 - f, 0) the saturation, and (f, 0, 1 - f) the contrast.
    """
    greys = grey(images)
    means = greys.mean(dim=(2, 3), keepdim=True)
    base = greys.mul_(grey_weight.view(-1, 1, 1, 1)).add_(means.mul_(mean_weight.view(-1, 1, 1, 1)))
    return torch.addcmul(base, images, image_weight.view(-1, 1, 1, 1)).clamp_(0, 1)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Returns each RGB image with its hue shifted by `turns`, where 1 is the full colour wheel.

    Each pixel keeps its largest and its smallest channel value.
    """
    red, green, blue = images.split(1, dim=1)
    largest = red.maximum(green).maximum(blue)
    smallest = red.minimum(green).minimum(blue)
    chroma = largest - smallest
    # From red to cyan round the colour hexagon, green or blue rises, red falls, and the other
    # rises. The sum of the three moves finds the hue with no branch per pixel.
    travelled = (green - smallest).add_(largest - red).add_(blue - smallest)
    hue_in_sixths = travelled.div_(chroma.clamp(min=1e-12)).copysign_(green - blue)
    hue_in_sixths += 6 * turns.view(-1, 1, 1, 1)
    primaries = torch.arange(0, 6, 2, device=images.device).view(1, 3, 1, 1)
    turns_from_primary = (hue_in_sixths - primaries).div_(6)
    distance = turns_from_primary.sub_(turns_from_primary.round()).abs_().mul_(6)
    # A channel is largest within a sixth of its primary, and smallest from two sixths on.
    return torch.addcmul(largest, chroma, distance.sub_(1).clamp_(0, 1), value=-1)
