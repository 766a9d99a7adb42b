"""Scores segmentation masks by IoU and Dice from the sites' sums, with intervals over groups."""

from collections.abc import Sequence

import torch
from scipy import stats
from torch import Tensor

from fedssl.heads.sums import Sums
from fedssl.heads.tallies import finite_mean
from fedssl.storage.scores import Scores

# Areas are counted in units of this share of an image, so that the squares of small areas survive
# the rounding of secure aggregation.
_AREA_UNIT = 1 / 16


def overlap_sums(confusions: Tensor, groups: Tensor) -> Sums:
    """Returns the sums over groups from which `overlap_scores` are computed, each for C classes.

    A group is the images of one patient, slide or scene. `both` is the intersection of the labelled
    and the predicted area, `either` their union, and `labelled` the labelled area. `with_class`
    counts the groups whose union is not empty. `both_both`, `both_either` and `either_either` sum
    the products of a group's intersection and union, which give the variance.

    Args:
        confusions: N x C x C: for each image, the share of its pixels with each label (row) and
            each prediction (column).
        groups: The group of each image.
    """
    distinct, group_of_row = groups.unique(return_inverse=True)
    zeros = confusions.new_zeros(len(distinct), *confusions.shape[1:])
    by_group = zeros.index_add(0, group_of_row, confusions) / _AREA_UNIT
    intersection, labelled = by_group.diagonal(dim1=1, dim2=2), by_group.sum(dim=2)
    union = labelled + by_group.sum(dim=1) - intersection
    values = {
        "both": intersection,
        "either": union,
        "labelled": labelled,
        "with_class": union > 0,
        "both_both": intersection**2,
        "both_either": intersection * union,
        "either_either": union**2,
    }
    return {name: value.double().sum(dim=0) for name, value in values.items()}


def overlap_scores(sums: Sums, names: Sequence[str], is_background: Tensor) -> Scores:
    """Returns each class's IoU and Dice over all pixels, with 95% intervals, and their means.

    An IoU is a ratio of two sums over groups, so its interval follows by the delta method.

    Args:
        sums: The sum of the sites' `overlap_sums`.
        names: The names of the classes.
        is_background: For each class, 1 if the means leave it out, and otherwise 0.
    """
    iou, groups = sums["both"] / sums["either"], sums["with_class"].round()
    # This is the sum over groups of (intersection - iou * union)^2.
    squares = sums["both_both"] - 2 * iou * sums["both_either"] + iou**2 * sums["either_either"]
    standard_error = (squares.clamp(min=0) * groups / (groups - 1)).sqrt() / sums["either"]
    margin = standard_error * torch.from_numpy(stats.t.ppf(0.975, groups.numpy() - 1))
    ious = {"": iou, "_low": (iou - margin).clamp(min=0), "_high": (iou + margin).clamp(max=1)}

    columns = {"pixels": (sums["labelled"] / sums["labelled"].sum()).tolist()}
    columns |= {f"iou{suffix}": value.tolist() for suffix, value in ious.items()}
    columns |= {f"dice{suffix}": (2 * v / (1 + v)).tolist() for suffix, v in ious.items()}
    foreground = (is_background == 0).nonzero()[:, 0].tolist()
    overall = {
        name: finite_mean([columns[name][k] for k in foreground]) for name in ("iou", "dice")
    }
    return Scores(list(names), columns, overall)
