"""`sites.csv`: what each site gained by joining."""

import csv
import io
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fedssl.errors import UsageError
from fedssl.runtime.files import replacing
from fedssl.runtime.intervals import wilson_interval
from fedssl.runtime.text import for_spreadsheet

KINDS = ("untouched", "alone", "federated")

_COLUMNS = [
    *("site", "images", *KINDS),
    *(f"{kind}_{end}" for kind in KINDS for end in ("low", "high")),
    *("labels", "test_images"),
]


class SiteRow(NamedTuple):
    """`scores` has an accuracy and its number of test images for each kind that is known."""

    site: str
    images: int
    labels: int
    scores: Mapping[str, Sequence[float]]


def write_sites(rows: Sequence[SiteRow], path: Path) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    for site, images, labels, scores in rows:
        cells = {"site": for_spreadsheet(site), "images": images, "labels": labels}
        for kind, (accuracy, tested) in scores.items():
            cells["test_images"] = count = max(round(tested), 1)
            low, high = wilson_interval(accuracy, count)
            figures = {"": accuracy, "_low": min(low, accuracy), "_high": max(high, accuracy)}
            cells |= {kind + end: round(figure, 6) for end, figure in figures.items()}
        writer.writerow(cells)
    with replacing(path) as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))


def mean_accuracies(rows: Sequence[SiteRow]) -> dict[str, float]:
    """Over the sites that have every kind which any has, so that the means can be compared."""
    kinds = [kind for kind in KINDS if any(kind in row.scores for row in rows)]
    whole = [row.scores for row in rows if len(row.scores) == len(kinds)]
    return {kind: statistics.fmean(s[kind][0] for s in whole) for kind in kinds if whole}


def sites_in_words(path: Path) -> list[list[str]]:
    """The table to show, with its header; empty if the run has none."""

    def cell(row: dict[str, str], kind: str) -> str:
        if not row[kind]:
            return "-"
        accuracy, low, high = (100 * float(row[kind + end]) for end in ("", "_low", "_high"))
        return f"{accuracy:.1f}% ({low:.0f} to {high:.0f})"

    if not path.exists():
        return []
    try:
        rows = csv.DictReader(io.StringIO(path.read_text(encoding="utf-8-sig")))
        body = [
            [row["site"].removeprefix("'"), row["images"], row["labels"]]
            + [cell(row, kind) for kind in KINDS]
            for row in rows
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is not as fedssl wrote it: restore it, or move it") from error
    return [["site", "images", "labels", *KINDS], *body] if body else []
