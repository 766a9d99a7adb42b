"""A site's half of attention within groups. No group's own label ever steers its attention."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.examples import Examples
from fedssl.heads.leaving_out import blocks_of, left_out_errors
from fedssl.heads.sums import Sums
from fedssl.models.classifier import attention_pool


def group_examples(
    images: Examples, is_any: Tensor, fill: Tensor | None = None
) -> tuple[Examples, Tensor]:
    """Returns a row without features for each group, and the place of each image's group.

    Args:
        is_any: For each output, whether a group has it if any image does. Otherwise it has the
            mean of its images that were assessed.
        fill: What stands for an empty cell among the targets.
    """
    names, members = images.groups.unique(return_inverse=True)

    def totals(values: Tensor) -> Tensor:
        blank = values.new_zeros(len(names), values.shape[1])
        return blank.index_add(0, members, values * images.weights[:, None])

    is_known = ~images.truths.isnan()
    means = totals(images.truths.nan_to_num()) / totals(is_known.double())
    # Rounding undoes what the weights have made of equal classes.
    truths = means.ceil().clamp(max=1).where(is_any, means.float().double())
    fill = images.truths.new_zeros(len(is_any)) if fill is None else fill
    jitter = totals((images.targets - images.truths.where(is_known, fill)).nan_to_num())
    targets = truths.where(~truths.isnan(), fill) + jitter
    ones = targets.new_ones(len(names))
    return Examples(targets[:, :0], targets, ones, names, truths, names), members


def spreads_of(crosses: Tensor, gains: Tensor, given: Sums) -> Tensor:
    """Returns the standard deviation of each output over all images, for C x (D + 1) sums."""
    variances = (crosses[:, :-1] * gains).square() @ given["eigenvalues"] / given["mass"]
    return variances.sqrt().clamp(min=1e-9)


class Attending(NamedTuple):
    """One variant after the stages so far, each taken under the regression that lacks the group.

    Attributes:
        outputs: Groups x C, pooled by the last stage's attention.
        crosses: C x (D + 1): the sum of each group's target times its features so pooled. These
            lie along the covariance's eigenvectors, and end in a constant.
    """

    outputs: Tensor
    crosses: Tensor

    @classmethod
    def each(
        cls, images: Examples, targets: Tensor, members: Tensor, given: Sums
    ) -> Iterator["Attending"]:
        """Yields one for each penalty and sharpness.

        Args:
            targets: Groups x C, less their mean.
            given: `Ridge.for_sites`, with the `crosses` of each earlier stage and variant.
        """
        inputs = F.pad((images.features - given["mean"]) @ given["eigenvectors"], (0, 1), value=1)
        variants = torch.arange(len(given["sharpnesses"])).view(len(given["gains"]), -1)
        for gain, own in zip(given["gains"], variants.tolist(), strict=True):
            roots = F.pad(gain, (0, 1), value=1 / float(given["mass"])).sqrt()
            factors = inputs * roots
            # Each image times the inverse of the Gram matrix that lacks its group.
            solved = left_out_errors(factors, factors, images.weights, images.groups) * roots
            blocks = [(rows, solved[rows], inputs[rows]) for rows in blocks_of(members)]
            for variant in own:
                attention = images.weights[:, None].expand(-1, targets.shape[1])
                outputs = torch.zeros_like(targets)
                for crosses in given["crosses"][:, variant]:
                    labelled = attention * targets[members]
                    logits = solved @ crosses.T - _from_own_group(blocks, labelled)
                    sharpness = given["sharpnesses"][variant] / spreads_of(crosses, gain, given)
                    outputs, attention = attention_pool(logits, sharpness, members)
                yield cls(outputs, (attention * targets[members]).T @ inputs)


def _from_own_group(blocks: list[tuple[Tensor, Tensor, Tensor]], labelled: Tensor) -> Tensor:
    """Returns the part of each image's outputs that comes from the labels of its own group."""
    found = torch.empty_like(labelled)
    for rows, solved, inputs in blocks:
        found[rows] = solved @ (inputs.mT @ labelled[rows])
    return found
