"""`sites.csv`: what each site gained by joining, and the means of that over the sites.

Each site scores several kinds of classifier on its own test images:

| Kind | Encoder | Head |
|---|---|---|
| untouched | as the run began | from the site's own labels |
| alone | trained on the site's own images | from the site's own labels |
| frozen | as the run began | from all sites' labels |
| federated | the shipped classifier's | from all sites' labels |
| own | the shipped classifier's | the site's own blend of the shared head and its labels |

A gain is the difference between two kinds on the same images. The shipped classifier is the one
that the run saves. A left-out label is one that is scored by a head that was fitted without its
group of images, as in cross-validation.
"""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedssl.errors import UsageError
from fedssl.runtime.intervals import wilson_interval
from fedssl.runtime.tables import write_table

KINDS = ("untouched", "alone", "frozen", "federated", "own")
# Each gain is the first kind's score less that of the next kind that the site has.
GAINS = {
    "joining": ("federated", "alone", "untouched"),
    "adapting": ("federated", "frozen"),
    "own_gain": ("own", "federated"),
}
# Stands before the names of the figures that cover only the test labels that a site's gate, its
# disclosure filter, has let into sums.
ADMITTED = "admitted/"

_COLUMNS = [
    *("site", "images", *KINDS, *GAINS),
    *(f"{name}_{end}" for name in (*KINDS, *GAINS) for end in ("low", "high")),
    *("labels", "test_images", "left_out_labels"),
]
_Z_95 = 1.96
# With more test images, a site's score is sure enough to count in full in a mean over the sites.
_FULL_WEIGHT = 100

Figures = Mapping[str, Sequence[float]]


class SiteRow(NamedTuple):
    """What one site reports for the table.

    Attributes:
        site: Its name.
        images: The number of its training images.
        figures: Lists of numbers under these names, as far as the site has them:

            - `labels`: the number of its labels.
            - a kind: its score, and the effective number of test images behind it.
            - a gain: its size, its variance, and 1 if other sites were scored on the same images.
            - `KIND/targets`, `KIND/scores` and `KIND/variances`: the indices of the targets that
              could be scored, and those figures for each.
            - `scored`: where test images are few, their number and that of the left-out labels.
            - any of these after `ADMITTED`: the same figure on the admitted test labels alone.
    """

    site: str
    images: int
    figures: Figures


class _Totals(NamedTuple):
    """What sites add up for the mean of one kind or gain. A kind has only the first two.

    Attributes:
        weight: The sum of the sites' weights.
        weighted_sum: The sum of their weighted scores or gains.
        independent_variance: The sum of the weighted variances of sites with their own test images.
        shared_std: The sum of the weighted standard deviations of sites that share test images.
        losers: The number of sites whose gain is negative.
    """

    weight: float = 0.0
    weighted_sum: float = 0.0
    independent_variance: float = 0.0
    shared_std: float = 0.0
    losers: float = 0.0


def write_sites(rows: Sequence[SiteRow], targets: Sequence[str], path: Path) -> None:
    """Writes the table, with a 95% interval for each score and gain.

    Args:
        rows: One for each site.
        targets: The names of the classes or targets, which the figures refer to by index.
        path: The file.
    """
    lines = [_overall_cells(row) | _cells_by_target(row.figures, targets) for row in rows]
    columns = list(dict.fromkeys([*_COLUMNS, *(name for line in lines for name in line)]))
    write_table(path, [columns, *([line.get(name, "") for name in columns] for line in lines)])


def totals_of(figures: Figures) -> np.ndarray:
    """Returns what one site adds to the secure sum from which `means_of` takes the means.

    The array has a row of `_Totals` for each kind and gain. That sum needs no consent of the site,
    so if it has `ADMITTED` figures, only those are used.
    """
    admitted = {k.removeprefix(ADMITTED): v for k, v in figures.items() if k.startswith(ADMITTED)}
    return _site_totals(admitted or figures)


def summed(rows: Sequence[SiteRow]) -> np.ndarray:
    """Returns the totals for `means_of`, from rows that are known in the clear."""
    return sum((_site_totals(row.figures) for row in rows), _site_totals({}))


def means_of(totals: np.ndarray) -> dict[str, float]:
    """Returns the mean of each kind and gain over the sites, from the sum of their totals.

    A gain also gets its 95% interval as `_low` and `_high`, and the number of its `_losers`.
    """
    means = {}
    for name, row in zip((*KINDS, *GAINS), totals, strict=True):
        total = _Totals(*row)
        if total.weight <= 0.5:  # no site has it; a secure sum is not exactly 0
            continue
        means[name] = mean = total.weighted_sum / total.weight
        if name in GAINS:
            variance = total.independent_variance + total.shared_std**2
            margin = _Z_95 * math.sqrt(variance) / total.weight
            means |= {f"{name}_low": mean - margin, f"{name}_high": mean + margin}
            means[f"{name}_losers"] = round(total.losers)
    return means


def read_sites(path: Path) -> list[dict[str, str]]:
    """Returns each row's cells by their columns; no rows if there is no file."""
    if not path.exists():
        return []
    rows = list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8-sig"))))
    try:
        for row in rows:
            row["site"] = row["site"].removeprefix("'")
            for name in row.keys() - {"site"}:
                float(row[name] or 0)
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is not as fedssl wrote it: restore it, or move it") from error
    return rows


def scored_on(row: Mapping[str, str]) -> str:
    """Returns how many test images and left-out labels are behind a site's scores."""
    counts = {"test": row.get("test_images"), "left out": row.get("left_out_labels")}
    return " + ".join(f"{n} {kind}" for kind, n in counts.items() if n and n != "0") or "-"


def sites_in_words(rows: Sequence[Mapping[str, str]]) -> list[list[str]]:
    """Returns the table to show, with its header, from the rows of `read_sites`; empty for none."""
    if not rows:
        return []
    targets = [name for name in rows[0] if name.startswith("federated:")]
    interval_ends = {name + end for name in targets for end in ("_low", "_high")}
    scores = [
        name
        for name in (*KINDS, *targets)
        if name not in interval_ends and any(row.get(name) for row in rows)
    ]
    counts = ["site", "images", "labels"]
    table = [[*counts, "scored on", *(name.removeprefix("federated:") for name in scores)]]
    for row in rows:
        figures = [_format_score(row, name) for name in scores]
        table.append([*(row[name] for name in counts), scored_on(row), *figures])
    return table


def _overall_cells(row: SiteRow) -> dict[str, object]:
    """Returns a site's cells of the table by column, apart from those for single targets."""
    figures = row.figures
    cells: dict[str, object] = {"site": row.site, "images": row.images}
    cells["labels"] = int(figures["labels"][0])
    for kind in filter(figures.get, KINDS):
        score, sample_size = figures[kind][:2]
        cells["test_images"] = count = max(round(sample_size), 1)
        cells |= _with_interval(kind, score, *wilson_interval(score, count))
    for gain in filter(figures.get, GAINS):
        size, variance = figures[gain][:2]
        margin = _Z_95 * variance**0.5
        cells |= _with_interval(gain, size, size - margin, size + margin)
    if scored := figures.get("scored"):
        cells["test_images"], cells["left_out_labels"] = map(round, scored)
    return cells


def _with_interval(name: str, value: float, low: float, high: float) -> dict[str, object]:
    ends = {"": value, "_low": min(low, value), "_high": max(high, value)}
    return {name + end: round(figure, 6) for end, figure in ends.items()}


def _cells_by_target(figures: Figures, targets: Sequence[str]) -> dict[str, object]:
    """Returns the cells `KIND:TARGET`, with an interval where the site gave a variance."""
    cells: dict[str, object] = {}
    for kind in KINDS:
        names = [f"{kind}:{targets[int(index)]}" for index in figures.get(f"{kind}/targets", ())]
        scores, variances = figures.get(f"{kind}/scores", ()), figures.get(f"{kind}/variances", ())
        cells |= {name: round(score, 6) for name, score in zip(names, scores, strict=True)}
        for name, score, variance in zip(names, scores, variances, strict=False):
            margin = _Z_95 * variance**0.5
            cells[f"{name}_low"] = round(max(score - margin, 0), 6)
            cells[f"{name}_high"] = round(min(score + margin, 1), 6)
    return cells


def _site_totals(figures: Figures) -> np.ndarray:
    """Returns one site's `_Totals` for each kind and gain, as the rows of an array.

    A site weighs by the test images behind its scores. One without labels has no `untouched`
    score, and counts in no mean, so that all the means are over the same sites.
    """
    rows = []
    for name in (*KINDS, *GAINS):
        if not (figures.get(name) and figures.get("untouched")):
            rows.append(_Totals())
        elif name in KINDS:
            weight = min(figures[name][1], _FULL_WEIGHT)
            rows.append(_Totals(weight, weight * figures[name][0]))
        else:
            weight = min(figures["untouched"][1], _FULL_WEIGHT)
            gain, variance, shares_images = figures[name]
            variance *= weight**2
            independent, shared = (0.0, variance**0.5) if shares_images else (variance, 0.0)
            rows.append(_Totals(weight, weight * gain, independent, shared, gain < 0))
    return np.array(rows, dtype=np.float64)


def _format_score(row: Mapping[str, str], name: str) -> str:
    if not row.get(name):
        return "-"
    if name not in KINDS:
        return f"{float(row[name]):.3f}"
    score, low, high = (100 * float(row[name + end]) for end in ("", "_low", "_high"))
    return f"{score:.1f}% ({low:.0f} to {high:.0f})"
