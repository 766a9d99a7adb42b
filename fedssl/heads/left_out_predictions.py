"""Computes what a head for classes predicts for each training image when its group is left out.

A *group* is the images of one patient, slide or scene, so this is leave-one-group-out
cross-validation. The predictions are for single images, so they stay at the site. They show which
labels are doubtful, and score a site that has few test images.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.heads.site import HeadSite
from fedssl.heads.sums import Sums
from fedssl.heads.tasks import Classes


class LeftOutPredictions(NamedTuple):
    """The predictions for the N labelled images that a head was fitted on.

    Attributes:
        indices: Each image's index in `SiteImages`.
        labels: Each image's class.
        logits: The N x C logits, each row from the head fitted without that image's group.
    """

    indices: Tensor
    labels: Tensor
    logits: Tensor

    def predicted_classes(self, threshold_offset: Tensor) -> Tensor:
        """Returns each image's class: the argmax of its logits plus the C threshold offsets."""
        return (self.logits + threshold_offset).argmax(dim=1)


def left_out_predictions(
    sites: Sequence[HeadSite], terms: Sums, left_out_args: Sums
) -> LeftOutPredictions | None:
    """Returns the predictions, or None unless the head is for classes and had groups to leave out.

    Args:
        sites: The sites whose training images are predicted.
        terms: The tensors that tell a site which of its images the fit used. They are
            `Census.terms`, without `terms/` in their keys.
        left_out_args: The head's `Fitted.left_out_args`, from which a site computes the logits.
    """
    task = sites[0].task
    if not (isinstance(task, Classes) and left_out_args):
        return None
    indices, labels, logits = [], [], []
    for site in sites:
        for examples in site.chunks("train", terms):
            has_label = examples.truths.any(dim=1)  # a gate keeps an image that lost its label
            indices.append(examples.indices[has_label])
            labels.append(examples.truths.argmax(dim=1)[has_label])
            logits.append(task.left_out_logits(examples, left_out_args)[has_label])
    return LeftOutPredictions(torch.cat(indices), torch.cat(labels), torch.cat(logits))
