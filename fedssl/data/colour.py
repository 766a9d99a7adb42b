"""Colour changes to a batch of float RGB images in 0..1, each image with its own amount."""

import torch
from torch import Tensor


def grey(images: Tensor) -> Tensor:
    """Luminance, N x 1 x H x W, by torchvision's weights. Of other bands than RGB, their mean."""
    if images.shape[1] != 3:
        return images.mean(dim=1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def mix(images: Tensor, own: Tensor, of_grey: Tensor, of_mean: Tensor) -> Tensor:
    """Shares of each image, its grey and its mean grey: any brightness, saturation or contrast."""
    own, of_grey, of_mean = (shares.view(-1, 1, 1, 1) for shares in (own, of_grey, of_mean))
    greys = grey(images)
    mean = greys.mean(dim=(2, 3), keepdim=True)
    return torch.addcmul(greys.mul_(of_grey).add_(mean.mul_(of_mean)), images, own).clamp_(0, 1)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Turn the colour wheel. Each pixel keeps its largest and smallest channel value."""
    red, green, blue = images.split(1, dim=1)
    largest = red.maximum(green).maximum(blue)
    smallest = red.minimum(green).minimum(blue)
    chroma = largest - smallest
    # From red to cyan round the colour hexagon, green or blue rises, red falls, and the other
    # rises. The sum of the three moves finds the hue with no branch per pixel.
    travelled = (green - smallest).add_(largest - red).add_(blue - smallest)
    sixths = travelled.div_(chroma.clamp(min=1e-12)).copysign_(green - blue)
    sixths += 6 * turns.view(-1, 1, 1, 1)
    primaries = torch.arange(0, 6, 2, device=images.device).view(1, 3, 1, 1)
    away = (sixths - primaries).div_(6)
    away = away.sub_(away.round()).abs_().mul_(6)
    return torch.addcmul(largest, chroma, away.sub_(1).clamp_(0, 1), value=-1)
