"""Computes each image's features and uncertainty for `fedssl suggest`, with masks or defects."""

import torch
from torch import Tensor

from fedssl.evaluation.features import Features, evaluating
from fedssl.evaluation.patches import Patches, Sampling
from fedssl.models.patch_classifier import PatchClassifier
from fedssl.runtime.progress import progress_bar


def features_and_doubts(
    model: PatchClassifier, features: Features, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the N x D mean tokens of these training images, and the model's uncertainty of each.

    An image's mean token is the mean of its patches' features. The uncertainties are scaled so that
    the largest is 1.
    """
    patches, sampling, device = (
        Patches.of(features),
        Sampling(model.token_depths),
        model.weight.device,
    )
    means, uncertainties = torch.zeros(len(rows), model.weight.shape[1]), torch.zeros(len(rows))
    with evaluating(model), progress_bar("Judging", len(rows), "images") as bar:
        for position, row in enumerate(rows.tolist()):
            tokens, image = patches.tokens(row, sampling), patches.image(row)
            outputs = model.from_tokens(tokens[None].to(device), image[None].to(device))
            means[position], uncertainties[position] = tokens.mean(0), model.uncertainty(outputs)[0]
            bar.update()
    if len(rows):
        uncertainties /= uncertainties.max().clamp(min=1e-9)
    return means, uncertainties
