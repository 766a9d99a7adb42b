"""What a head for classes says of each labelled image when that image's group is left out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.heads.site import HeadSite
from fedssl.heads.sums import Sums
from fedssl.heads.tasks import Classes


class LeftOutPredictions(NamedTuple):
    """A row for each labelled image that the head was fitted on.

    Attributes:
        images: Its place in the sites' holdings.
        logits: Those of the head that lacks its group.
    """

    indices: Tensor
    labels: Tensor
    logits: Tensor

    def predicted_classes(self, lean: Tensor) -> Tensor:
        return (self.logits + lean).argmax(dim=1)


def left_out_predictions(
    sites: Sequence[HeadSite], terms: Sums, held_out: Sums
) -> LeftOutPredictions | None:
    """Returns None unless the head is one for classes, and had groups to leave out."""
    task = sites[0].task
    if not (isinstance(task, Classes) and held_out):
        return None
    parts = []
    for site in sites:
        for examples in site.chunks("train", terms):
            logits = task.left_out_logits(examples, held_out)
            found = examples.images, examples.truths.argmax(dim=1), logits
            parts.append([each[examples.truths.any(dim=1)] for each in found])
    return LeftOutPredictions(*map(torch.cat, zip(*parts, strict=True)))
