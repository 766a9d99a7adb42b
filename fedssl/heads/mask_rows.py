"""Turns an image and its segmentation mask into rows for a regression, at a site.

Each patch of the image gives one row, whose inputs are the patch's tokens. A patch is divided into
`CELLS` x `CELLS` *cells*, and the row has a target for each class in each cell.

*Jitter* is the secret noise that a site's gate (see `fedssl.heads.gate`) adds to the targets. Its
*lasting* draw is the same in every query, and each gradient step adds smaller draws of its own.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.evaluation.patches import Sampling, apply_view, cached
from fedssl.heads.examples import Examples
from fedssl.models.segmenter import CELLS
from fedssl.runtime.progress import progress_bar

# Jitter is constant within square blocks. An image has at most this many blocks a side.
_MAX_BLOCKS = 16
# Whatever the server says, a block covers at least about 1 / this of the site's largest object.
_MAX_UNDERSTATEMENT = 4
# The size of the jitter that is drawn anew for each gradient, relative to the lasting jitter.
_STEP_JITTER = 0.3


class PatchRows(NamedTuple):
    """The rows of P patches of one view of one image.

    Attributes:
        image: The image's row in the `Examples`.
        tokens: The P x D tokens.
        targets: P x classes x cells: the share of each cell's pixels that has each class. The
            shares add up to less than 1 where some pixels are unlabelled.
        cell_centres: P x cells x 2: the vertical and horizontal position of each cell in the image,
            from 0 to 1.
        weight: How much each of these patches counts.
    """

    image: int
    tokens: Tensor
    targets: Tensor
    cell_centres: Tensor
    weight: float


def patch_rows(examples: Examples, samplings: list[Sampling], classes: int) -> Iterator[PatchRows]:
    """Yields the rows of each image under each sampling, with a group's images next to each other.

    A `Sampling` names a view of the image and how many of its patches to read. An image's weight is
    shared equally among all its rows.
    """
    assert examples.patches
    patches, _ = examples.patches.shape(samplings[0].depths)
    centres = _cell_centres(math.isqrt(patches))
    with progress_bar("Reading patches", len(examples.indices), "images") as bar:
        for image, index in enumerate(examples.indices.tolist()):
            for sampling in samplings:
                sampled = examples.patches.sampled_patches(index, patches, sampling.max_patches)
                tokens = examples.patches.tokens(index, sampling)
                targets = _targets(examples, index, sampling, sampled, patches, classes)
                weight = float(examples.weights[image]) / len(tokens) / len(samplings)
                yield PatchRows(image, tokens, targets, centres[sampled], weight)
            bar.update()


def cell_shares(mask: Tensor, side: int, classes: int) -> Tensor:
    """Returns patches x classes x cells: the share of each cell's pixels that has each class.

    Args:
        mask: The S x S class of each pixel, which is -1 where it is unlabelled.
        side: The number of patches along each side of the image.
        classes: The number of classes.
    """
    cells = side * CELLS  # along each side
    if len(mask) < cells:
        mask = F.interpolate(mask[None, None].float(), cells, mode="nearest-exact")[0, 0].long()
    cell_of_pixel = ((torch.arange(len(mask)) + 0.5) * cells / len(mask)).long()
    # There is a bin for each class in each cell. The unlabelled pixels take the first plane.
    bins = (mask + 1) * cells**2 + cell_of_pixel[:, None] * cells + cell_of_pixel
    counts = bins.flatten().bincount(minlength=(classes + 1) * cells**2).view(-1, cells, cells)
    shares = counts[1:] / counts.sum(0)
    return F.pixel_unshuffle(shares, CELLS).flatten(1).T.unflatten(1, (classes, -1))


class MaskJitter:
    """The gate's secret noise on mask targets, in blocks as large as each class's objects.

    The noise in a class's sum is as large as two more patients' objects. Noise on single pixels
    would average away, and noise on whole images would drown a small object. Without a gate, it
    adds nothing.

    Args:
        examples: The chunk whose targets get the noise.
        extents: For each class, the share of an image that it covers where it is present.
        step: The number of the gradient step, if the query is one of a series. Each step gets
            further noise of its own.
    """

    def __init__(self, examples: Examples, extents: Tensor, step: int | None = None) -> None:
        # For each class: its blocks a side, and its draws of images x blocks. The lasting draw
        # comes first, and a step adds two more.
        self._sides: list[int] = []
        self._draws: list[list[Tensor]] = []
        jitter_field, masks = examples.jitter_field, examples.masks
        if not jitter_field:
            return
        shares = {
            index: masks.shares(index) if masks else torch.zeros(len(extents))
            for index in examples.indices.tolist()
        }
        size_by_purpose: dict[object, float] = {None: 1.0}
        if step is not None:
            size_by_purpose |= {(step, "cos"): _STEP_JITTER, (step, "sin"): _STEP_JITTER}
        for output, extent in enumerate(extents.tolist()):
            class_shares = {index: float(row[output]) for index, row in shares.items()}
            # A class that fills most of an image is as telling as the hole in it.
            largest = max((min(share, 1 - share) for share in class_shares.values()), default=0)
            block_area = min(max(extent, largest / _MAX_UNDERSTATEMENT, _MAX_BLOCKS**-2), 1)
            side = 2 ** round(-math.log2(block_area) / 2)
            draws = [
                jitter_field(output, side**2, purpose, class_shares.__getitem__) * size
                for purpose, size in size_by_purpose.items()
            ]
            self._sides.append(side)
            self._draws.append([draw.float() / side for draw in draws])

    def jittered_targets(
        self, rows: PatchRows, class_weights: Tensor | None = None, logits: Tensor | None = None
    ) -> Tensor:
        """Returns the rows' weighted targets, with noise that sums to 0 over each cell's classes.

        Args:
            rows: Some patches of one of the examples.
            class_weights: The weight of each class. It applies before the noise is made to sum to
                0, or a rare class's weight would multiply the noise of the large classes.
            logits: The patches x classes x cells logits of this step's head. The step's noise
                rotates with their mean, so two heads that differ on one patient's object do not get
                the same noise.
        """
        scales = 1 if class_weights is None else class_weights[:, None]
        if not self._draws:
            return rows.targets * scales
        noise_by_class = []
        for output, (side, draws) in enumerate(zip(self._sides, self._draws, strict=True)):
            blocks, *step_draws = (draw[rows.image] for draw in draws)
            if logits is not None:
                angle = logits[:, output].mean() - logits.mean()
                blocks = blocks + step_draws[0] * angle.cos() + step_draws[1] * angle.sin()
            block_row, block_column = (rows.cell_centres * side).long().unbind(dim=-1)
            noise_by_class.append(blocks[block_row * side + block_column])
        labelled_share = rows.targets.sum(dim=1, keepdim=True)
        noise = torch.stack(noise_by_class, dim=1) * scales * labelled_share
        mean_of_others = (noise.sum(dim=1, keepdim=True) - noise) / (len(noise_by_class) - 1)
        return rows.targets * scales + noise - mean_of_others


def _targets(
    examples: Examples, index: int, sampling: Sampling, sampled: Tensor, patches: int, classes: int
) -> Tensor:
    """Returns the `cell_shares` of an image's `sampled` patches, in the sampling's view.

    `patches` is the number of patches in the whole image. Without masks, all shares are 0.
    """
    if not examples.masks:  # these images are unlabelled
        return torch.zeros(len(sampled), classes, CELLS**2)
    masks, code = examples.masks.mask_set, examples.masks.codes[index]

    def compute() -> Tensor:
        mask = apply_view(masks.classes_in(code)[None].float(), sampling.view, is_mask=True)
        return cell_shares(mask[0].long(), math.isqrt(patches), classes)[sampled].half()

    key = code, tuple(masks.values), sampling.view, patches, sampled.numpy().tobytes()
    return cached(key, compute).float()


def _cell_centres(side: int) -> Tensor:
    """Returns `PatchRows.cell_centres` for all patches of a grid with this many a side."""
    centres = (torch.arange(side * CELLS) + 0.5) / (side * CELLS)
    planes = torch.stack(torch.meshgrid(centres, centres, indexing="ij"))
    return F.pixel_unshuffle(planes, CELLS).flatten(1).T.unflatten(1, (2, -1)).mT
