"""A model that outlines: a linear head on each patch, and a filter that follows the edges."""

import torch.nn.functional as F
from torch import Tensor

from fedssl.models.patch_classifier import PatchClassifier
from fedssl.models.patches import as_grid

# Each patch has so many cells a side, and a logit for each class in each.
CELLS = 4

_RADIUS = 0.55  # in patches
_FLAT = 1e-3  # a variance of brightness below which the filter only smooths


class Segmenter(PatchClassifier):
    """Maps float images in 0..1 to N x classes x S x S chances.

    The largest chance is its choice. Rare classes weighed more in the fit, so theirs are higher
    than calibrated ones would be. `outputs` also gives `choices`, the place of each pixel's class.
    """

    kind = "masks"

    def from_tokens(self, tokens: Tensor, images: Tensor) -> dict[str, Tensor]:
        chances = pixel_probabilities(F.linear(tokens, self.weight, self.bias), images)
        return {"chances": chances, "choices": chances.max(dim=1).indices}

    def uncertainty(self, outputs: dict[str, Tensor]) -> Tensor:
        return 1 - outputs["chances"].amax(dim=1).mean(dim=(1, 2))


def pixel_probabilities(logits: Tensor, images: Tensor) -> Tensor:
    """Returns N x C x S x S for N x patches x (C x CELLS x CELLS) logits of these images.

    This is the fast guided filter (He and Sun, arXiv 1505.00996). Within each window, it fits the
    chances as a linear function of the brightness, so an outline moves to the nearest edge.
    """
    grid, side = as_grid(logits), images.shape[-1]
    half, guide = (side + 1) // 2, images.mean(dim=1, keepdim=True)
    radius = max(round(_RADIUS * half / grid.shape[-1]), 1)
    chances = _resized(F.pixel_shuffle(grid, CELLS), half).softmax(dim=1)
    small = _resized(guide, half)
    brightness, chance = _window_means(small, radius), _window_means(chances, radius)
    covariance = _window_means(small * chances, radius) - brightness * chance
    slope = covariance / (_window_means(small * small, radius) - brightness**2 + _FLAT)
    slope, offset = (_window_means(each, radius) for each in (slope, chance - slope * brightness))
    return (_resized(slope, side) * guide + _resized(offset, side)).clamp(0, 1)


def _resized(planes: Tensor, side: int) -> Tensor:
    return F.interpolate(planes, side, mode="bilinear")


def _window_means(planes: Tensor, radius: int) -> Tensor:
    """As two matrix products, which a CPU does many times faster than it pools."""
    places = planes.new_ones(planes.shape[-1]).cumsum(0)
    window = ((places[:, None] - places).abs() <= radius).to(planes.dtype)
    window = window / window.sum(dim=1, keepdim=True)
    return window @ planes @ window.T
