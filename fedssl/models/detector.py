"""A model of good images, which scores an image by its patches that are least like theirs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.models.patch_classifier import PatchClassifier
from fedssl.models.patches import as_grid

# An image's score is over this share of its patches, those that lie farthest out.
_TOP_SHARE = 0.02
# A patch is judged almost wholly by one component. A hard choice would flip with rounding.
_JUDGING_SHARPNESS = 30.0


class Detector(PatchClassifier):
    """Maps float images in 0..1 to N scores. One above 1 is a defect.

    `outputs` also gives that decision as `defect`, and each patch's distance as `heat`.

    It is a mixture of Gaussians. For tokens of D features, its head has D rows for each component,
    which whiten a token by that component, and then one row for each axis that tells them apart.
    """

    kind = "defects"

    def from_tokens(self, tokens: Tensor, images: Tensor) -> dict[str, Tensor]:
        squares = squared_distances(tokens, self.weight, self.bias)
        score, heat = image_score(squares), as_grid(squares.sqrt()[..., None])[:, 0]
        return {"score": score, "defect": score > 1, "heat": heat}

    def uncertainty(self, outputs: dict[str, Tensor]) -> Tensor:
        """A tenth away from the threshold, it has fallen to a third."""
        return (-10 * outputs["score"].log().abs()).exp()


def whitened(tokens: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Returns ... x components x D for ... x D tokens, and their places along the axes."""
    outputs, width = F.linear(tokens, weight, bias), weight.shape[1]
    rows = len(weight) // width * width
    return outputs[..., :rows].unflatten(-1, (-1, width)), outputs[..., rows:]


def memberships(places: Tensor, sharpness: float = _JUDGING_SHARPNESS) -> Tensor:
    """Returns ... x 2^A shares for places along A axes. Each axis halves every component softly."""
    shares = places.new_ones(*places.shape[:-1], 1)
    for axis in range(places.shape[-1]):
        side = (sharpness * places[..., axis, None]).sigmoid()
        shares = torch.cat([shares * side, shares * (1 - side)], dim=-1)
    return shares


def squared_distances(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Returns each patch's squared Mahalanobis distance from the component that it falls in."""
    offsets, places = whitened(tokens, weight, bias)
    return (offsets.square().sum(dim=-1) * memberships(places)).sum(dim=-1)


def image_score(squares: Tensor) -> Tensor:
    count = max(round(_TOP_SHARE * squares.shape[-1]), 1)
    return squares.topk(count).values.mean(dim=-1).sqrt()
