"""Writes `report.html`: one page on a run, which loads nothing and runs no script.

The page shows only what applies to the run. One that trains nothing, such as a head on a frozen
encoder, has no curves, views or diagnostics, and they are not drawn. `page.html` is the template.
"""

import base64
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from fedssl.reporting import curves, headline, page_tables, pictures
from fedssl.reporting.drawing import as_file, styled
from fedssl.reporting.symptoms import has_trained
from fedssl.reporting.templates import template
from fedssl.reporting.verdict import about_best, verdict
from fedssl.runtime.files import replacing
from fedssl.runtime.text import printable
from fedssl.storage import RunRecord
from fedssl.storage.report_data import ReportData
from fedssl.storage.scores import Scores
from fedssl.storage.site_table import read_sites

# How to read a curve. The hint is given only if that metric is drawn.
_CURVE_HINTS = {
    "probe/accuracy": "The band is the 95% interval of the probe's accuracy.",
    "mi/ceiling": "A bound near its ceiling is held back by the batch size.",
    "geometry/uniformity": "A uniformity near 0 means collapse.",
    "drift/agreement": (
        "A drift near the updates' length, with an agreement near 0, means that clients pull apart."
    ),
    "temperature/entropy": "A low entropy means that a few negatives take all the push.",
}


class _Section(NamedTuple):
    """A figure of the page.

    Attributes:
        name: Its anchor in the page, and its name among the returned figures.
        heading: Its heading.
        hint: How to read it.
        figure: The figure, or None if the run has nothing to show in it.
    """

    name: str
    heading: str
    hint: str
    figure: Figure | None


def write_report(run: RunRecord, with_images: bool = True) -> dict[str, Figure]:
    """Writes the run's report into its folder, and returns the page's figures by name.

    Args:
        run: The run.
        with_images: Whether the page may show any of the run's images. Without them it gets another
            file name, so that both versions can exist.
    """
    data, scores = ReportData.read(run.folder.report_data), Scores.read(run.folder.scores)
    with styled():
        sections = [
            (section, base64.b64encode(as_file(section.figure, "svg")).decode())
            for section in _sections(run, data, with_images)
            if section.figure
        ]
    page = template("page.html", finalize=_printable).render(
        sections=sections,
        classes=scores.names if scores else data.classes,
        **_words_and_tables(run, scores),
    )
    with replacing(run.folder.report if with_images else run.folder.bare_report) as file:
        file.write(page.encode())
    return {section.name: section.figure for section, _ in sections if section.figure}


def _words_and_tables(run: RunRecord, scores: Scores | None) -> dict[str, Any]:
    """Returns the template's variables for all but the figures and the list of classes."""
    sites, last_round = read_sites(run.folder.site_table), run.summary["round"]
    # Without training all rounds are the same, so none is the best.
    best = about_best(run.folder.read_choice(), last_round) if has_trained(run.rows) else ()
    return {
        "name": run.folder.path.resolve().name,
        "description": headline.describe_run(run),
        "score": headline.main_score(run, scores),
        "verdict": [*headline.describe_privacy(run), *verdict(run.summary, sites)],
        "warnings": headline.warnings(run, scores),
        "sites": page_tables.site_table(run, sites, scores),
        "scores": scores and page_tables.score_table(scores),
        "confusion": scores and page_tables.confusion_rows(scores),
        "metrics": page_tables.metric_rows(run),
        "best": " ".join(best),
        "config": run.config,
    }


def _sections(run: RunRecord, data: ReportData, with_images: bool) -> Iterator[_Section]:
    """Draws the figures that apply to the run, in the order of the page."""
    is_trained, is_pooled = has_trained(run.rows), run.config.get("centralized")
    if with_images:
        yield from _sections_on_predictions(data)
    if is_trained:
        start = "Round 0 is the encoder before this run's training."
        yield _curves_section(run, "learning", "Did it learn?", curves.LEARNING, start)
    if not is_pooled and _clients_differ(data):
        hint = "Each column is a client."
        yield _Section("holdings", "Who holds what", hint, pictures.images_per_client(data))
    if is_trained and with_images:
        hint = "Both views should still show what matters in the image."
        yield _Section("views", "Sample views", hint, pictures.views(data))
    if is_trained:
        yield _curves_section(run, "diagnostics", "Diagnostics", curves.DIAGNOSTICS)
        hint = (
            "Eigenvalues that rise one after another are stepwise learning. Those that fall away "
            "are dimensions that collapse."
        )
        yield _Section("spectrum", "Spectrum", hint, curves.spectra(run))
        yield _curves_section(run, "temperatures", "Temperatures", curves.TEMPERATURES)
    hint = "How the values spread at the last evaluation."
    histograms = pictures.histograms(data, of_clients=not is_pooled, of_training=is_trained)
    yield _Section("distributions", "Distributions", hint, histograms)
    hint = "t-SNE of a sample of the training images. Only nearness has a meaning."
    yield _Section("map", "Map of the features", hint, pictures.embedding_map(data, not is_pooled))
    if with_images:
        hint = "Each test image is above the training images whose features are most like its own."
        yield _Section("neighbours", "Nearest neighbours", hint, pictures.neighbours(data))


def _sections_on_predictions(data: ReportData) -> Iterator[_Section]:
    """Yields the figures of test images with their predictions. At most one applies to a run."""
    yield _Section(
        "mistakes",
        "The most confident mistakes",
        "These test images are where the classifier is surest and yet wrong. Check their labels.",
        pictures.mistakes(data),
    )
    yield _Section(
        "outlines",
        "The best and the worst outlines",
        "Test images, from the highest IoU on the left to the lowest. Black is not labelled.",
        pictures.outlines(data),
    )
    yield _Section(
        "heat",
        "Where the defects are",
        "The test defects with the highest and the lowest scores, and then the good images with "
        "the highest. A score above 1 is called a defect. Yellow is near 1, and red far above it.",
        pictures.heat_maps(data),
    )


def _curves_section(
    run: RunRecord, name: str, heading: str, wanted: curves.Panels, start: str = ""
) -> _Section:
    """Draws the wanted panels that the run has, with the hints for their metrics.

    `start` is a further hint, which is given only if some curve begins at round 0.
    """
    panels = curves.panels_of(run, wanted)
    metrics = [metric for panel in panels.values() for metric in panel]
    hints = [_CURVE_HINTS[metric] for metric in metrics if metric in _CURVE_HINTS]
    if any(run.curve(metric)[0][0] == 0 for metric in metrics):
        hints.insert(0, start)
    return _Section(name, heading, " ".join(hints).strip(), curves.curves(run, panels))


def _clients_differ(data: ReportData) -> bool:
    """Returns whether two clients differ by more than one image, in any class or rotation."""
    counts = (data.arrays[name] for name in ("classes", "rotations") if name in data.arrays)
    return any(np.ptp(by_client, axis=0).max() > 1 for by_client in counts)


def _printable(value: object) -> str:
    """Returns `printable(value)`, but quickly for the megabytes of a picture."""
    text = str(value)
    return text if text.isprintable() else printable(text)
