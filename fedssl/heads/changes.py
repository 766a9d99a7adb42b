"""How a new classifier differs from an earlier one on the same images, by site and by class."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.runtime.tables import write_table
from fedssl.runtime.text import listed

_Z = 1.96
_MOST_NAMED = 10


class PairedResults(NamedTuple):
    """Both classifiers' results, with a row for each image and a column for each class or target.

    A cell is 1 if the image is right and 0 if not, or a number's error. It is NaN if the image is
    of another class or was not assessed, or if that classifier lacks the column.

    Attributes:
        numbers: Whether each column holds a number's errors.
        sites: The name of each image's site, which is empty if it has none.
    """

    before: Tensor
    after: Tensor
    names: Sequence[str]
    numbers: Sequence[bool]
    sites: Sequence[str]
    groups: Tensor


class Change(NamedTuple):
    """The mean result of some images. An empty `site` or `target` stands for all of them.

    Attributes:
        measure: Either `accuracy` or `mean_error`.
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
    """Only what both classifiers predict counts, so a new class cannot hide a loss on the old."""
    after = paired.after.where(~paired.before.isnan(), torch.nan)
    is_marked = ~torch.tensor(paired.numbers, dtype=torch.bool)
    columns = [("", False, paired.before[:, is_marked].nanmean(1), after[:, is_marked].nanmean(1))]
    columns += zip(paired.names, paired.numbers, paired.before.T, after.T, strict=True)
    changes = []
    for site in ["", *sorted(set(paired.sites) - {""})]:
        is_here = torch.tensor([site in ("", own) for own in paired.sites], dtype=torch.bool)
        for name, is_number, old, new in columns:
            if (rows := is_here & ~new.isnan()).any():
                gains = (new - old)[rows] * (-1 if is_number else 1)
                measure = "mean_error" if is_number else "accuracy"
                means = float(old[rows].mean()), float(new[rows].mean())
                verdict = _verdict(gains, paired.groups[rows])
                changes.append(Change(site, name, len(gains), measure, *means, verdict))
    return changes


def write_changes(changes: Sequence[Change], path: Path) -> None:
    rounded = (c._replace(before=round(c.before, 6), after=round(c.after, 6)) for c in changes)
    write_table(path, [Change._fields, *rounded])


def describe_changes(changes: Sequence[Change]) -> Iterator[str]:
    """Names each site and class that got worse, and a class at one site if that is no chance."""
    for change in changes:
        if not (change.site or change.target):
            yield (
                f"On the same {change.images} images, the earlier classifier scores "
                f"{change.before:.1%} and this one {change.after:.1%}."
            )
    worse = [change for change in changes if change.verdict == "worse"]
    maybe = [c for c in changes if c.verdict == "maybe worse" and not (c.site and c.target)]
    for start, own in {"Worse than before": worse, "Worse, perhaps by chance": maybe}.items():
        if own:
            yield f"{start}: {listed(list(map(_loss, own)), _MOST_NAMED)}."
    if changes and not (worse or maybe):
        yield "No site and no class got worse."


def _verdict(gains: Tensor, groups: Tensor) -> str:
    """By McNemar's test, in which the images of one group count together."""
    totals = groups.unique(return_inverse=True)[1].bincount(gains)
    if totals.sum().abs() < 1e-9:
        return "same"
    is_clear = totals.sum().abs() > _Z * totals.norm()
    return ("" if is_clear else "maybe ") + ("better" if totals.sum() > 0 else "worse")


def _loss(change: Change) -> str:
    style = ".1%" if change.measure == "accuracy" else ".4g"
    where = " at ".join(filter(None, [change.target, change.site])) or "all together"
    return f"{where} ({change.before:{style}} to {change.after:{style}} on {change.images} images)"
