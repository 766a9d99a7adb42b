"""Collects what a report will show, so that it can be drawn without the data."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.callbacks.measure import Measure
from fedssl.callbacks.snapshot import Snapshot
from fedssl.data import Assignment, ImageData, Pixels, Views
from fedssl.evaluation import embed
from fedssl.evaluation.overlays import overlays
from fedssl.losses.numerics import unit
from fedssl.models.patch_classifier import PatchClassifier
from fedssl.options.sizes import as_size, longer_side, scaled
from fedssl.runtime.seeding import stream
from fedssl.storage.report_data import ReportData

_SHOWN_CLIENTS, _MAPPED_CLIENTS, _MAPPED_IMAGES = 100, 20, 800
_ANGLE_BINS = 10
_COLUMNS, _NEIGHBOURS, _BANK = 12, 5, 5000
_THUMBNAIL = 64


class ReportSamples(Measure):
    """Writes the report's data at each evaluation. Of several models, the last one's stay."""

    def __init__(self, path: Path, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.path = path

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        if snapshot.is_private:  # they all show training images, or a client's holdings
            return {}
        run = snapshot.experiment
        shown = samples_of_data(run.data, run.assignment, run.pixels, run.views)
        if not run.data.has_pictures:
            shown.arrays.update(_map(snapshot))
        # Pooled features say little about a map, and would need a second pass over all images.
        elif not (run.data.has_masks or run.data.has_good_class):
            shown.arrays.update(_map(snapshot) | _neighbours(snapshot) | _mistakes(snapshot))
        elif isinstance(model := snapshot.classifier, PatchClassifier):
            shown.arrays.update(overlays(model, snapshot.cache))
        for name, values in snapshot.distributions.items():
            shown.arrays[name] = values.float().cpu().numpy()
        if snapshot.is_first_rank:
            shown.write(self.path)
        return {}


def samples_of_data(
    data: ImageData, assignment: Assignment, held: Pixels, views: Views
) -> ReportData:
    """Who holds which classes and rotations, and some images above two views of each."""
    members, labels = assignment.members[:_SHOWN_CLIENTS], data.train.labels.numpy()
    classes = data.classes
    if data.has_masks and data.train.values is not None:
        classes, labels = ["with a mask"], data.train.values[:, 0].isnan().long().numpy()
    columns = len(classes) + 1  # the last counts the images without a label
    arrays = {
        "classes": np.stack([np.bincount(labels[r] % columns, None, columns) for r in members])
    }
    if (angles := assignment.angles) is not None:
        counts = [np.histogram(angles[rows], _ANGLE_BINS, (0, 360))[0] for rows in members]
        arrays["rotations"] = np.stack(counts)
    if data.has_pictures:
        images, rng = held[:_COLUMNS], stream(0, "exhibits")
        drawn = (views.one_of_each(images, rng).clamp(0, 1) for _ in range(2))
        rows = [images / 255, *(F.interpolate(view, images.shape[2:]) for view in drawn)]
        arrays["views"] = np.stack([_thumbnails(row) for row in rows])
    names = data.site_names if assignment.is_natural else list(map(str, range(len(members))))
    return ReportData(arrays, classes, names[:_SHOWN_CLIENTS])


def _map(snapshot: Snapshot) -> dict[str, np.ndarray]:
    """Features of some clients' images, as they hold them."""
    run = snapshot.experiment
    members, rng = run.assignment.members[:_MAPPED_CLIENTS], stream(0, "exhibits")
    parts = [rng.permutation(rows)[: _MAPPED_IMAGES // len(members)] for rows in members]
    rows = np.concatenate(parts)
    if run.assignment.angles is None:
        features = snapshot.cache.of("train", torch.from_numpy(rows))
    else:
        features = embed(snapshot.method.encoder, run.pixels, rows)
    return {
        "map/features": unit(features).half().cpu().numpy(),
        "map/classes": run.data.train.labels.numpy()[rows],
        "map/clients": np.repeat(np.arange(len(parts)), list(map(len, parts))),
    }


def _neighbours(snapshot: Snapshot) -> dict[str, np.ndarray]:
    """Some test images, each above its nearest training images."""
    data = snapshot.data
    if not len(data.test):
        return {}
    queries, bank = snapshot.features("test", _COLUMNS), snapshot.features("train", _BANK)
    nearest = (unit(queries) @ unit(bank).T).topk(min(_NEIGHBOURS, len(bank))).indices.cpu()
    rows = [data.test.pixels[:_COLUMNS], *(data.train.pixels[ranked] for ranked in nearest.T)]
    return {"neighbours": np.stack([_thumbnails(row / 255) for row in rows])}


def _mistakes(snapshot: Snapshot) -> dict[str, np.ndarray]:
    """The test images about which the classifier is most confidently wrong."""
    if (
        not snapshot.classifier
        or snapshot.data.targets
        or snapshot.classifier.sharpness is not None
    ):
        return {}
    rows, test = snapshot.labelled_rows("test"), snapshot.data.test
    found = snapshot.classifier.predict_from_features(snapshot.cache.of("test", rows).cpu())
    guesses = found.choices
    confidence = found.probabilities.gather(1, guesses[:, None])[:, 0]
    order = confidence.argsort(descending=True, stable=True)
    wrong = order[guesses[order] != test.labels[rows[order]]][:_COLUMNS]
    if not len(wrong):
        return {}
    return {
        "mistakes/images": _thumbnails(test.pixels[rows[wrong]] / 255),
        "mistakes/classes": torch.stack([test.labels[rows[wrong]], guesses[wrong]]).numpy(),
        "mistakes/confidence": confidence[wrong].numpy(),
    }


def _thumbnails(images: Tensor) -> np.ndarray:
    size = as_size(images.shape[-2:])
    size = scaled(size, min(_THUMBNAIL / longer_side(size), 1))
    small = F.interpolate(images, size, mode="area")
    return small.mul(255).round().to(torch.uint8).cpu().numpy()
