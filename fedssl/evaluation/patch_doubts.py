"""What `suggest` chooses by, for a model of masks or defects."""

import torch
from torch import Tensor

from fedssl.evaluation.features import Features, evaluating
from fedssl.evaluation.patches import Patches, Sampling
from fedssl.models.patch_classifier import PatchClassifier
from fedssl.runtime.progress import progress_bar


def features_and_doubts(
    model: PatchClassifier, features: Features, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the mean token of each of these training images, and the model's doubt, up to 1."""
    patches, sampling = Patches.of(features), Sampling(model.token_depths)
    means, doubts = torch.zeros(len(rows), model.weight.shape[1]), torch.zeros(len(rows))
    with evaluating(model), progress_bar("Judging", len(rows), "images") as bar:
        for place, row in enumerate(rows.tolist()):
            tokens, image = patches.tokens(row, sampling), patches.image(row)
            inputs = (own[None].to(model.weight.device) for own in (tokens, image))
            means[place], doubts[place] = (
                tokens.mean(0),
                model.uncertainty(model.from_tokens(*inputs))[0],
            )
            bar.update()
    return means, doubts / doubts.max().clamp(min=1e-9) if len(rows) else doubts
