"""Computes, at a site, the attention over each group's images for the `Groups` task.

A group, such as a patient, has one label and several images. Its output is a mean of its images'
outputs, weighted by attention. The regression and the attention are refined in turn over a few
*stages*. A group's attention always comes from the regression that lacks that group, so its own
label never steers it.

A *variant* is one pair of a ridge penalty and a sharpness of attention. The server tries all
variants at once. The *sharpness* multiplies the images' outputs before the softmax. A *left-out*
output comes from the regression without the image's group. In shapes, N counts a chunk's images, G
its groups, D the features and C the outputs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.examples import Examples
from fedssl.heads.leaving_out import left_out_errors, rows_by_group_size
from fedssl.heads.sums import Sums
from fedssl.models.classifier import attention_pool


class AttentionResult(NamedTuple):
    """The outputs and sums of one variant (a penalty and a sharpness) after the stages so far.

    Attributes:
        outputs: The G x C left-out outputs, pooled by the latest stage's attention.
        cross_products: The C x (D + 1) sum of each group's target times its pooled features, from
            which the next stage's regression follows. The features are centred, rotated onto the
            eigenvectors of their covariance, and end in a constant 1.
    """

    outputs: Tensor
    cross_products: Tensor


def group_examples(
    images: Examples, takes_any: Tensor, fill: Tensor | None = None
) -> tuple[Examples, Tensor]:
    """Merges the labels of each group's images into one row, which has no features.

    Args:
        images: The examples, with a row for each image.
        takes_any: C booleans. Where true, as for a finding, a group's label is 1 if any of its
            images' is. Otherwise it is the mean over the images that have that label.
        fill: The C values that stand for an empty cell in the targets; by default zeros.

    Returns:
        The examples with a row for each group, and for each image the row of its group.
    """
    groups, group_of_row = images.groups.unique(return_inverse=True)
    if fill is None:
        fill = images.truths.new_zeros(len(takes_any))

    def sum_by_group(values: Tensor) -> Tensor:
        zeros = values.new_zeros(len(groups), values.shape[1])
        return zeros.index_add(0, group_of_row, values * images.weights[:, None])

    is_assessed = ~images.truths.isnan()
    means = sum_by_group(images.truths.nan_to_num()) / sum_by_group(is_assessed.double())
    # The round trip through float32 makes a weighted mean of equal labels exact again.
    truths = torch.where(takes_any, means.ceil().clamp(max=1), means.float().double())
    image_jitter = (images.targets - images.truths.where(is_assessed, fill)).nan_to_num()
    targets = truths.where(~truths.isnan(), fill) + sum_by_group(image_jitter)
    no_features, weights = targets[:, :0], targets.new_ones(len(groups))
    return Examples(no_features, targets, weights, groups, truths, groups), group_of_row


def output_stds(cross_products: Tensor, gains: Tensor, args: Sums) -> Tensor:
    """Returns the standard deviation over all images of each of the regression's C outputs.

    Args:
        cross_products: C x (D + 1), as in `AttentionResult`.
        gains: 1 / (eigenvalue + penalty) for each of the D eigenvectors, or a row of those for each
            output.
        args: The `eigenvalues` of the features' scatter matrix, and the images' total weight,
            `mass`.
    """
    coefficients = cross_products[:, :-1] * gains
    variances = coefficients.square() @ args["eigenvalues"] / args["mass"]
    return variances.sqrt().clamp(min=1e-9)


def attend(
    images: Examples, targets: Tensor, group_of_row: Tensor, args: Sums
) -> Iterator[AttentionResult]:
    """Replays the stages so far, starting from equal attention, and yields each variant's result.

    Args:
        images: The examples, with a row for each image.
        targets: The G x C targets of the groups, less their mean over all sites.
        group_of_row: For each image, its group's row in `targets`.
        args: `Ridge.left_out_args` with a row of `gains` for each penalty, the `eigenvalues`, each
            variant's entry in `sharpnesses`, and the stages x variants x C x (D + 1)
            `cross_products` that all sites have summed so far.
    """
    inputs = F.pad((images.features - args["mean"]) @ args["eigenvectors"], (0, 1), value=1)
    image_targets = targets[group_of_row]
    variants_by_penalty = torch.arange(len(args["sharpnesses"])).view(len(args["gains"]), -1)
    for gains, variants in zip(args["gains"], variants_by_penalty.tolist(), strict=True):
        root_gains = F.pad(gains, (0, 1), value=1 / float(args["mass"])).sqrt()
        factors = inputs * root_gains
        # Each row is an image's inputs times the inverse of the Gram matrix that lacks its group.
        solved = left_out_errors(factors, factors, images.weights, images.groups) * root_gains
        blocks = [
            _Block(rows, solved[rows], inputs[rows]) for rows in rows_by_group_size(group_of_row)
        ]
        for variant in variants:
            attention = images.weights[:, None].expand(-1, targets.shape[1])
            outputs = torch.zeros_like(targets)
            for cross_products in args["cross_products"][:, variant]:
                own_part = _own_group_outputs(blocks, attention * image_targets)
                logits = solved @ cross_products.T - own_part
                sharpness = args["sharpnesses"][variant] / output_stds(cross_products, gains, args)
                outputs, attention = attention_pool(logits, sharpness, group_of_row)
            yield AttentionResult(outputs, (attention * image_targets).T @ inputs)


class _Block(NamedTuple):
    """All groups of one size: their rows, and those rows of `solved` and `inputs` in `attend`."""

    rows: Tensor
    solved: Tensor
    inputs: Tensor


def _own_group_outputs(blocks: list[_Block], attended_targets: Tensor) -> Tensor:
    """Returns the part of each image's N x C outputs that is due to its own group's label."""
    outputs = torch.empty_like(attended_targets)
    for rows, solved, inputs in blocks:
        outputs[rows] = solved @ (inputs.mT @ attended_targets[rows])
    return outputs
