"""The chunk of a site's images that a task's queries compute their sums over."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fedssl.data.masks import MaskSet
from fedssl.evaluation.patches import Patches, cached

# Maps an image's index to the share of its pixels that one class covers.
ClassShare = Callable[[int], float]

# The fields of `Examples` that always have a row for each image.
_ROW_FIELDS = ("features", "targets", "weights", "groups", "truths", "indices")


class ImageMasks(NamedTuple):
    """The segmentation masks of a chunk's images, looked up by an image's index at the site.

    Behind a gate, these are the masks that the gate has admitted. A corrected mask that is still
    waiting is not among them.

    Attributes:
        mask_set: All of the site's masks, each of which is known by an integer code.
        codes: The code of each image's mask, by the image's index.
    """

    mask_set: MaskSet
    codes: dict[int, int]

    def classes(self, index: int) -> Tensor:
        """Returns the S x S class of each pixel of an image, which is -1 where it is unlabelled."""
        return self.mask_set.classes_in(self.codes[index])

    def shares(self, index: int) -> Tensor:
        """Returns the share of an image's pixels that each of the C classes covers."""
        values = self.mask_set.values

        def compute() -> Tensor:
            # The first bin counts the unlabelled pixels.
            counts = (self.classes(index) + 1).flatten().bincount(minlength=len(values) + 1)
            return counts[1:] / counts.sum()

        return cached((self.codes[index], tuple(values)), compute)


class Examples(NamedTuple):
    """A chunk of a site's images, with one row for each image. A task's queries receive it.

    A chunk holds whole groups, where a group is the images of one patient, slide or scene. It can
    be empty. Its floating-point tensors are float64, on the CPU.

    A *gate* protects a site whose server is not trusted. It adds secret noise, called *jitter*, to
    the targets. So use `targets` in any sum that involves features, and `truths` only for counts
    and scores.

    Attributes:
        features: The N x D features, each row scaled to unit length. D is 0 for a task that reads
            patches.
        targets: The N x C labels, with jitter behind a gate. Classes are one-hot. A finding or
            number that nobody assessed is NaN. In the `unlabelled` split, and with masks, the
            labels are zeros.
        weights: How much each of the N rows counts. A group's weights add up to 1.
        groups: An integer for each of the N rows, which the images of one group share.
        truths: The N x C labels without jitter. In the `unlabelled` split it is N x 1 instead, and
            is 1 where another image of the same group has a label.
        indices: The index of each row's image at the site, which `views`, `patches` and `masks`
            take.
        more_jitter: Behind a gate, a function that returns another N x C draw of jitter. Its
            argument names the purpose, and the same purpose gives the same draw.
        views: A function from image indices to the N x V x D features of V views of each.
        shifts: If the query has the argument `even_shares`, the N x C offsets to the logits that
            make this site predict the classes in those shares (see `alignment.py`).
        patches: The tokens and pixels of the images, for a task that reads patches.
        masks: The segmentation masks of the images, if the data has any.
        jitter_field: Behind a gate, `jitter_field(output, count, purpose, class_share)` returns N x
            count draws of jitter for one output, such as one for each block of pixels. The purpose
            None gives the draw that is the same in every query. It is smaller where several groups
            have the class, which `class_share` tells for each image's index.

    Example:
        >>> import torch
        >>> import fedssl
        >>> labels, rows = torch.eye(3), torch.arange(3)
        >>> examples = fedssl.Examples(torch.eye(3), labels, torch.ones(3), rows, labels, rows)
        >>> examples.where(examples.groups > 0).features.shape
        torch.Size([2, 3])
    """

    features: Tensor
    targets: Tensor
    weights: Tensor
    groups: Tensor
    truths: Tensor
    indices: Tensor
    more_jitter: Callable[[object], Tensor] | None = None
    views: Callable[[Tensor], Tensor] | None = None
    shifts: Tensor | None = None
    patches: Patches | None = None
    masks: ImageMasks | None = None
    jitter_field: Callable[[int, int, object, ClassShare], Tensor] | None = None

    def where(self, is_kept: Tensor) -> "Examples":
        """Returns only the rows for which the N booleans are true."""
        if is_kept.all():
            return self
        more_jitter, jitter_field = self.more_jitter, self.jitter_field
        return self._replace(
            **{name: getattr(self, name)[is_kept] for name in _ROW_FIELDS},
            shifts=None if self.shifts is None else self.shifts[is_kept],
            more_jitter=(lambda purpose: more_jitter(purpose)[is_kept]) if more_jitter else None,
            jitter_field=(lambda *args: jitter_field(*args)[is_kept]) if jitter_field else None,
        )


def equal_group_weights(groups: Tensor) -> Tensor:
    """Returns 1 / (the size of its group) for each row, so that every group counts as one."""
    _, group_of_row, sizes = groups.unique(return_inverse=True, return_counts=True)
    return 1 / sizes[group_of_row].double()
