"""A fair score from the labels that `fedssl suggest` picked at random.

Its other picks are the hard images, so a score over all labels would be too low.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fedssl.data.sources.label_tables import ImageFinder
from fedssl.data.sources.sheets import file_named_in, read_sheet
from fedssl.errors import UsageError
from fedssl.heads.left_out_predictions import LeftOutPredictions
from fedssl.heads.site_images import SiteImages
from fedssl.heads.tallies import effective_sample_size, group_sizes
from fedssl.reporting.contact_sheet import AT_RANDOM, PICKED
from fedssl.runtime.intervals import wilson_interval


def fair_metrics(
    left_out: LeftOutPredictions,
    threshold_offset: Tensor,
    images: SiteImages,
    tables: Sequence[str],
    encoding: str | None,
) -> dict[str, float]:
    """Returns the cross-validated accuracy on the random picks, or nothing if there are none.

    The keys are `fair_accuracy`, the ends `fair_accuracy_low` and `fair_accuracy_high` of its
    confidence interval, and the count `fair_images`.

    Args:
        left_out: The head's prediction for each labelled image, with its group left out.
        threshold_offset: What the classifier adds to each class's logit before it decides.
        images: The images that `left_out` refers to.
        tables: The paths of the label tables, in which `suggest` marked its random picks.
        encoding: The text encoding of the tables, or None to detect it.
    """
    is_random = torch.isin(left_out.indices, _random_picks(images.names, tables, encoding))
    if not is_random.any():
        return {}
    is_right = left_out.predicted_classes(threshold_offset) == left_out.labels
    accuracy = float(is_right[is_random].double().mean())
    sample_size = effective_sample_size(group_sizes(images.groups[left_out.indices[is_random]]))
    low, high = wilson_interval(accuracy, sample_size)
    return {
        "fair_accuracy": accuracy,
        "fair_accuracy_low": low,
        "fair_accuracy_high": high,
        "fair_images": int(is_random.sum()),
    }


def _random_picks(names: Sequence[str], tables: Sequence[str], encoding: str | None) -> Tensor:
    """Returns the indices, among the names, of the images that the tables mark as random."""
    finder, indices = ImageFinder(names), []
    for path in (Path(table).expanduser() for table in tables):
        for row in read_sheet(path, encoding, [])[1]:
            if (row.get(PICKED) or "").lower() == AT_RANDOM:
                try:
                    indices += finder.rows(file_named_in(row), path.parent, row.place)
                except UsageError:  # a limit on the images has left this one out
                    continue
    return torch.tensor(indices, dtype=torch.int64)
