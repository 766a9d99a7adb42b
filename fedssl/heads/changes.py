"""Compares a refitted classifier with the earlier one on the same images, by site and by class.

The comparison is written to `changes.csv`, and put into words for the terminal and the report.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.runtime.tables import write_table
from fedssl.runtime.text import listed

_Z_95 = 1.96
_MAX_NAMED = 10
# Two fits of the same labels give mean errors that differ by less than this share, from rounding.
_ROUNDING = 1e-4


class PairedResults(NamedTuple):
    """How both classifiers did on each of N images, for each of C classes, findings or numbers.

    A cell is 1 if the prediction was right and 0 if not. For a number it is the absolute error. It
    is NaN if the image is of another class or was not assessed, or if that classifier lacks the
    column.

    Attributes:
        before: The N x C results of the earlier classifier.
        after: The N x C results of the new one.
        names: The name of each column.
        numbers: Whether each column is a number.
        sites: The name of each image's site, which is empty if it has none.
        groups: The group of each image, such as its patient.
    """

    before: Tensor
    after: Tensor
    names: Sequence[str]
    numbers: Sequence[bool]
    sites: Sequence[str]
    groups: Tensor


class Change(NamedTuple):
    """One row of `changes.csv`: both classifiers' mean result on some of the images.

    Attributes:
        site: The site whose images these are, or "" for all sites.
        target: The class, finding or number, or "" for all classes and findings together.
        images: How many images the means are over.
        measure: Either `accuracy` or `mean_error`.
        before: The earlier classifier's mean.
        after: The new classifier's mean.
        verdict: `same`, `better` or `worse`, with `maybe` in front if chance could explain it.
    """

    site: str
    target: str
    images: int
    measure: str
    before: float
    after: float
    verdict: str


def compare_results(paired: PairedResults) -> list[Change]:
    """Returns a row for each site and target, and for all sites and all targets together.

    Only cells that both classifiers predict count, so a new class cannot hide a loss on the old
    ones.
    """
    before = paired.before
    after = paired.after.where(~before.isnan(), torch.nan)
    is_accuracy = ~torch.tensor(paired.numbers, dtype=torch.bool)
    overall = "", False, before[:, is_accuracy].nanmean(1), after[:, is_accuracy].nanmean(1)
    columns = [overall, *zip(paired.names, paired.numbers, before.T, after.T, strict=True)]

    changes = []
    for site in ["", *sorted(set(paired.sites) - {""})]:
        is_at_site = torch.tensor([site in ("", name) for name in paired.sites], dtype=torch.bool)
        for target, is_number, old, new in columns:
            rows = is_at_site & ~new.isnan()
            if not rows.any():
                continue
            gains = (old - new if is_number else new - old)[rows]
            is_rounding = is_number and gains.sum().abs() < _ROUNDING * old[rows].sum()
            change = Change(
                site,
                target,
                images=len(gains),
                measure="mean_error" if is_number else "accuracy",
                before=float(old[rows].mean()),
                after=float(new[rows].mean()),
                verdict="same" if is_rounding else _verdict(gains, paired.groups[rows]),
            )
            changes.append(change)
    return changes


def write_changes(changes: Sequence[Change], path: Path) -> None:
    rounded = (c._replace(before=round(c.before, 6), after=round(c.after, 6)) for c in changes)
    write_table(path, [Change._fields, *rounded])


def describe_changes(changes: Sequence[Change]) -> Iterator[str]:
    """Yields sentences that give the overall change, and name the sites and targets that got worse.

    One target at one site is named only if its loss is beyond chance.
    """
    for change in changes:
        if not (change.site or change.target):
            yield (
                f"On the same {change.images} images, the earlier classifier scores "
                f"{change.before:.1%} and this one {change.after:.1%}."
            )
    worse = [change for change in changes if change.verdict == "worse"]
    maybe_worse = [c for c in changes if c.verdict == "maybe worse" and not (c.site and c.target)]
    for start, losses in {
        "Worse than before": worse,
        "Worse, perhaps by chance": maybe_worse,
    }.items():
        if losses:
            yield f"{start}: {listed(list(map(_describe_loss, losses)), _MAX_NAMED)}."
    if changes and not (worse or maybe_worse):
        yield "No site and no class got worse."


def _verdict(gains: Tensor, groups: Tensor) -> str:
    """Returns a `Change.verdict`, by McNemar's test over whole groups.

    `gains` says how much better the new classifier did on each image, and `groups` gives each
    image's group, such as its patient.
    """
    group_of_row = groups.unique(return_inverse=True)[1]
    group_gains = group_of_row.bincount(gains)
    total = group_gains.sum()
    if total.abs() < 1e-9:
        return "same"
    direction = "better" if total > 0 else "worse"
    is_significant = total.abs() > _Z_95 * group_gains.norm()
    return direction if is_significant else f"maybe {direction}"


def _describe_loss(change: Change) -> str:
    """Returns a phrase such as `cat at north (90.0% to 80.0% on 50 images)`."""
    style = ".1%" if change.measure == "accuracy" else ".4g"
    where = " at ".join(filter(None, [change.target, change.site])) or "all together"
    return f"{where} ({change.before:{style}} to {change.after:{style}} on {change.images} images)"
