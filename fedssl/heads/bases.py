"""Lists the linear maps of the features that a head for classes is tried on.

With few labels, a ridge regression is fitted on each, and the one with the lowest left-out loss
wins. A map can pick the features of one block of a vision transformer, or can be learned from the
unlabelled images (see `spectral.py`).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.heads.fitted import Moments
from fedssl.heads.spectral import spectral_map


class Basis(NamedTuple):
    """A linear map of the features, with the metrics that tell the user which one it is.

    Attributes:
        matrix: The D x K map, or None to leave the features as they are.
        metrics: `block` is the one transformer block that the map reads, or 0 for all. The others
            are 0 or 1: `class_token` if it reads only the class token, `spectral` if it is a
            spectral map, and `turned_views` if that map was also learned from turned views.
    """

    matrix: Tensor | None
    metrics: dict[str, float]


def bases_for(
    moments: Moments, view_grams: Tensor | None, blocks: Sequence[int]
) -> Iterator[Basis]:
    """Yields all features, each block alone, the last block's class token, and the spectral maps.

    Args:
        moments: The moments of the features of all images that the fit may use.
        view_grams: The 2 x D x D `view_difference_sums` of the upright and of the turned views,
            divided by the images' total weight. Without them there are no spectral maps.
        blocks: The numbers of the blocks whose features the encoder concatenates, each as a class
            token and then a mean of patches. It is empty for any other encoder.
    """
    mean = moments.total / moments.mass
    covariance = moments.gram / moments.mass - mean.outer(mean)
    # Each part is scaled to a total variance of 1. A class token varies far more than a mean of
    # patches, and would otherwise drown it out.
    part_count = max(2 * len(blocks), 1)
    variances = covariance.diagonal().view(part_count, -1)
    scales = variances.sum(1, keepdim=True).clamp(min=1e-12).rsqrt().expand_as(variances).flatten()
    defaults = dict.fromkeys(("block", "class_token", "spectral", "turned_views"), 0.0)

    yield Basis(scales.diag() if blocks else None, defaults)
    if blocks:
        parts = scales.diag().chunk(part_count, dim=1)
        class_tokens, patch_means = parts[::2], parts[1::2]
        if len(blocks) > 1:
            for block, class_token, patch_mean in zip(
                blocks, class_tokens, patch_means, strict=True
            ):
                yield Basis(
                    torch.cat([class_token, patch_mean], dim=1), defaults | {"block": block}
                )
        yield Basis(class_tokens[-1], defaults | {"block": blocks[-1], "class_token": 1.0})
    if view_grams is not None:
        pair_scales = scales.outer(scales)
        upright_only, with_turned = view_grams[0], view_grams.mean(0)
        for has_turned, gram in enumerate([upright_only, with_turned]):
            matrix = scales[:, None] * spectral_map(covariance * pair_scales, gram * pair_scales)
            yield Basis(matrix, defaults | {"spectral": 1.0, "turned_views": has_turned})
