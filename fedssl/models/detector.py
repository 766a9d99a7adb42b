"""The model that finds defects, by the patches of an image that are least like good ones.

The tokens of good patches are modelled by a mixture of Gaussians. Each of A *axes* cuts the space
of tokens in two, which gives 2^A components. All of it is stored as one linear head. For tokens of
D features, the head has D rows for each component, which centre and whiten a token by that
component's Gaussian. Then it has a row for each axis, which gives the token's position along it.

A token is the encoder's feature vector for one patch of an image.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.models.patch_classifier import PatchClassifier
from fedssl.models.patches import as_grid

# An image's score is over this share of its patches, those that lie farthest out.
_TOP_SHARE = 0.02
# At this slope a patch belongs almost wholly to one component. A hard choice would flip with
# rounding.
_SCORING_SHARPNESS = 30.0


class Detector(PatchClassifier):
    """Maps N x channels x S x S floats in 0..1 to N scores. A score above 1 is a defect.

    `outputs` gives that `score`, the decision as `defect`, and as `heat` an N x h x w map of each
    patch's distance on the same scale. `fedssl.load_classifier` returns one for a run with `--task
    defects`.
    """

    kind = "defects"

    def from_tokens(self, tokens: Tensor, images: Tensor) -> dict[str, Tensor]:
        squares = squared_distances(tokens, self.weight, self.bias)
        score, heat = image_score(squares), as_grid(squares.sqrt()[..., None])[:, 0]
        return {"score": score, "defect": score > 1, "heat": heat}

    def uncertainty(self, outputs: dict[str, Tensor]) -> Tensor:
        """Returns 1 for a score at the threshold, falling to about a third at 10% away from it."""
        return (-10 * outputs["score"].log().abs()).exp()


def whiten(tokens: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Applies the head to ... x D tokens, and splits its outputs.

    Returns:
        The tokens as each component whitens them, ... x components x D, and their positions along
            the axes, ... x A.
    """
    outputs, width = F.linear(tokens, weight, bias), weight.shape[1]
    whitening_rows = len(weight) // width * width
    return outputs[..., :whitening_rows].unflatten(-1, (-1, width)), outputs[..., whitening_rows:]


def memberships(positions: Tensor, sharpness: float = _SCORING_SHARPNESS) -> Tensor:
    """Returns each token's ... x 2^A shares in the components, from its positions along A axes.

    Each axis divides every component's share in two, by the sigmoid of `sharpness * position`.
    """
    shares = positions.new_ones(*positions.shape[:-1], 1)
    for axis in range(positions.shape[-1]):
        side = (sharpness * positions[..., axis, None]).sigmoid()
        shares = torch.cat([shares * side, shares * (1 - side)], dim=-1)
    return shares


def squared_distances(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Returns each token's squared Mahalanobis distance from the component that it falls in."""
    whitened, positions = whiten(tokens, weight, bias)
    return (whitened.square().sum(dim=-1) * memberships(positions)).sum(dim=-1)


def image_score(squares: Tensor) -> Tensor:
    """Returns each image's score, from the ... x patches squared distances of its patches.

    The score is the square root of the mean of the largest 2%.
    """
    count = max(round(_TOP_SHARE * squares.shape[-1]), 1)
    return squares.topk(count).values.mean(dim=-1).sqrt()
