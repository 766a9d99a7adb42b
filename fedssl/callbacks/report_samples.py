"""Collects the images, features and counts that a run's report shows.

They are stored in the run folder as `ReportData`, so that `fedssl.reporting.pictures` can draw them
without the data set or the model.
"""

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

_SHOWN_CLIENTS, _ANGLE_BINS = 100, 10  # in the picture of who holds what
_MAPPED_CLIENTS, _MAPPED_IMAGES = 20, 800  # in the map of the features
_NEIGHBOURS, _SEARCHED_IMAGES = 5, 5000  # in the picture of nearest neighbours
_COLUMNS = 12  # images in a row
_THUMBNAIL_SIDE = 64


class ReportSamples(Measure):
    """Writes the report's data to `path` at each evaluation, and logs no metric.

    If a run has several models, each overwrites the file, so the last one's data remains.
    """

    def __init__(self, path: Path, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.path = path

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        if snapshot.is_private:  # they all show training images, or a client's holdings
            return {}
        run = snapshot.experiment
        report = samples_of_data(run.data, run.assignment, run.pixels, run.views)
        if not run.data.has_pictures:
            report.arrays.update(_map(snapshot))
        # Masks and defects use tokens. Their pooled features would need a second pass.
        elif not (run.data.has_masks or run.data.has_good_class):
            report.arrays.update(_map(snapshot) | _neighbours(snapshot) | _mistakes(snapshot))
        elif isinstance(model := snapshot.classifier, PatchClassifier):
            report.arrays.update(overlays(model, snapshot.cache))
        for name, values in snapshot.distributions.items():
            report.arrays[name] = values.float().cpu().numpy()
        if snapshot.is_first_rank:
            report.write(self.path)
        return {}


def samples_of_data(
    data: ImageData, assignment: Assignment, held: Pixels, views: Views
) -> ReportData:
    """Returns the report's data that needs no model: each client's counts, and sample views.

    The arrays are `classes` (clients x (classes + 1), the last column for images without a label),
    `rotations` (clients x bins of the angle) if clients' images are rotated, and `views` for
    pictures.

    Args:
        data: The data.
        assignment: Which client holds which training images.
        held: The training images as the clients hold them, which may be rotated.
        views: The run's augmentations.
    """
    members, labels = assignment.members[:_SHOWN_CLIENTS], data.train.labels.numpy()
    classes = data.classes
    if data.has_masks and data.train.values is not None:
        classes, labels = ["with a mask"], data.train.values[:, 0].isnan().long().numpy()
    columns = len(classes) + 1  # the last counts the images without a label, which is -1
    counts = [np.bincount(labels[rows] % columns, minlength=columns) for rows in members]
    arrays = {"classes": np.stack(counts)}
    if (angles := assignment.angles) is not None:
        counts = [np.histogram(angles[rows], _ANGLE_BINS, (0, 360))[0] for rows in members]
        arrays["rotations"] = np.stack(counts)
    if data.has_pictures:
        arrays["views"] = _sample_views(held[:_COLUMNS], views)
    names = data.site_names if assignment.is_natural else list(map(str, range(len(members))))
    return ReportData(arrays, classes, names[:_SHOWN_CLIENTS])


def _sample_views(images: Tensor, views: Views) -> np.ndarray:
    """Returns three rows of thumbnails: the uint8 images, and two views of each."""
    rng = stream(0, "exhibits")
    drawn = (views.one_of_each(images, rng).clamp(0, 1) for _ in range(2))
    rows = [images / 255, *(F.interpolate(view, images.shape[2:]) for view in drawn)]
    return np.stack([_thumbnails(row) for row in rows])


def _map(snapshot: Snapshot) -> dict[str, np.ndarray]:
    """Returns the `map/features`, `map/classes` and `map/clients` of some training images.

    The report draws its t-SNE map from them. Images are rotated as their clients hold them.
    """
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
    """Returns `neighbours`: thumbnails of test images, above their nearest training images."""
    data = snapshot.data
    if not len(data.test):
        return {}
    queries, bank = (
        snapshot.features("test", _COLUMNS),
        snapshot.features("train", _SEARCHED_IMAGES),
    )
    nearest = (unit(queries) @ unit(bank).T).topk(min(_NEIGHBOURS, len(bank))).indices.cpu()
    rows = [data.test.pixels[:_COLUMNS], *(data.train.pixels[ranked] for ranked in nearest.T)]
    return {"neighbours": np.stack([_thumbnails(row / 255) for row in rows])}


def _mistakes(snapshot: Snapshot) -> dict[str, np.ndarray]:
    """Returns the test images about which a classifier of classes is most confidently wrong.

    For N such images, `mistakes/images` has the thumbnails, `mistakes/classes` the 2 x N labels and
    predictions, and `mistakes/confidence` the predictions' probabilities.
    """
    classifier = snapshot.classifier
    # A classifier of whole groups, which has a sharpness, is not judged on single images.
    if not classifier or snapshot.data.targets or classifier.sharpness is not None:
        return {}
    rows, test = snapshot.labelled_rows("test"), snapshot.data.test
    predicted = classifier.predict_from_features(snapshot.cache.of("test", rows).cpu())
    guesses = predicted.choices
    confidence = predicted.probabilities.gather(1, guesses[:, None])[:, 0]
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
    """Returns N x C x H x W images in 0..1 as uint8, shrunk to at most `_THUMBNAIL_SIDE` pixels."""
    size = as_size(images.shape[-2:])
    size = scaled(size, min(_THUMBNAIL_SIDE / longer_side(size), 1))
    small = F.interpolate(images, size, mode="area")
    return small.mul(255).round().to(torch.uint8).cpu().numpy()
