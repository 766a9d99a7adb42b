"""Defines the segmentation model: a linear head on each patch, and an edge-following filter."""

import torch.nn.functional as F
from torch import Tensor

from fedssl.models.patch_classifier import PatchClassifier
from fedssl.models.patches import as_grid

# Each patch is divided into this many cells a side. The head has a logit for each class in each.
CELLS = 4

# The radius of the guided filter's window, in patches.
_RADIUS = 0.55
# The filter's regulariser. Where the brightness varies less than this, the filter only smooths.
_EPSILON = 1e-3


class Segmenter(PatchClassifier):
    """Maps N x channels x S x S floats in 0..1 to N x classes x S x S probabilities.

    `outputs` gives those as `chances`, and as `choices` the N x S x S index of each pixel's most
    probable class. Rare classes weighed more in the fit, so their probabilities are higher than
    calibrated ones would be. `fedssl.load_classifier` returns one for a run on masks.
    """

    kind = "masks"

    def from_tokens(self, tokens: Tensor, images: Tensor) -> dict[str, Tensor]:
        probabilities = pixel_probabilities(F.linear(tokens, self.weight, self.bias), images)
        return {"chances": probabilities, "choices": probabilities.max(dim=1).indices}

    def uncertainty(self, outputs: dict[str, Tensor]) -> Tensor:
        """Returns for each image 1 minus the mean probability of its pixels' chosen classes."""
        return 1 - outputs["chances"].amax(dim=1).mean(dim=(1, 2))


def pixel_probabilities(logits: Tensor, images: Tensor) -> Tensor:
    """Upsamples the cells' logits to N x C x S x S probabilities, with outlines that follow edges.

    This is the fast guided filter (He and Sun, arXiv 1505.00996). Within each window, it fits the
    probabilities as a linear function of the image's brightness. It does so at half the resolution.

    Args:
        logits: The head's N x patches x (C * CELLS * CELLS) outputs.
        images: The N x channels x S x S images.
    """
    grid, side = as_grid(logits), images.shape[-1]
    half_side, guide = (side + 1) // 2, images.mean(dim=1, keepdim=True)
    radius = max(round(_RADIUS * half_side / grid.shape[-1]), 1)
    probabilities = _resize(F.pixel_shuffle(grid, CELLS), half_side).softmax(dim=1)
    brightness = _resize(guide, half_side)

    mean_brightness = _window_means(brightness, radius)
    mean_probability = _window_means(probabilities, radius)
    covariance = (
        _window_means(brightness * probabilities, radius) - mean_brightness * mean_probability
    )
    variance = _window_means(brightness * brightness, radius) - mean_brightness**2
    slope = covariance / (variance + _EPSILON)
    offset = mean_probability - slope * mean_brightness

    slope, offset = _window_means(slope, radius), _window_means(offset, radius)
    return (_resize(slope, side) * guide + _resize(offset, side)).clamp(0, 1)


def _resize(planes: Tensor, side: int) -> Tensor:
    return F.interpolate(planes, side, mode="bilinear")


def _window_means(planes: Tensor, radius: int) -> Tensor:
    """Returns the mean of the square window around each pixel of square planes.

    It takes two matrix products, which a CPU does many times faster than average pooling.
    """
    positions = planes.new_ones(planes.shape[-1]).cumsum(0)
    window = ((positions[:, None] - positions).abs() <= radius).to(planes.dtype)
    window = window / window.sum(dim=1, keepdim=True)
    return window @ planes @ window.T
