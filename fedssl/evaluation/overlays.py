"""Picks for the report the test images where a model of masks or defects does best and worst."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data.mask_values import MOST_CLASSES
from fedssl.evaluation.features import Features, evaluating, labelled_rows
from fedssl.evaluation.patches import Patches, Sampling
from fedssl.models.patch_classifier import PatchClassifier

# How many test images are ranked at most, how many of those are shown, and their side in pixels.
_MAX_RANKED, _SHOWN, _SIDE = 200, 8, 128
_SHOWN_DEFECTS = 6

Arrays = dict[str, np.ndarray]


def overlays(model: PatchClassifier, features: Features) -> Arrays:
    """Returns the arrays of a `ReportData`: `outlines/...` for masks, or `heat/...` for defects."""
    rows = labelled_rows(features.data, "test")[:_MAX_RANKED].tolist()
    if not rows:
        return {}
    test = _TestImages(model, features)
    return _outlines(test, rows) if features.data.masks else _heat_maps(test, rows)


@dataclass
class _TestImages:
    """Runs the model on single test images, from their cached tokens."""

    model: PatchClassifier
    features: Features

    def outputs(self, row: int) -> dict[str, Tensor]:
        """Returns the model's outputs for this row of the test split, on the CPU."""
        data, patches = self.features.data, Patches.of(self.features)
        index, device = len(data.train) + len(data.val) + row, self.model.weight.device
        tokens, image = (
            patches.tokens(index, Sampling(self.model.token_depths)),
            patches.image(index),
        )
        with evaluating(self.model):
            outputs = self.model.from_tokens(tokens[None].to(device), image[None].to(device))
        return {name: batch[0].cpu() for name, batch in outputs.items()}

    def thumbnails(self, rows: list[int]) -> np.ndarray:
        pixels = self.features.data.test.pixels[torch.tensor(rows)].cpu()
        return _resize(pixels, "area").round().byte().numpy()


def _outlines(test: _TestImages, rows: list[int]) -> Arrays:
    """Returns the images of highest and lowest IoU, with their true and predicted masks.

    For N images, the keys under `outlines/` are `images`, `masks` (2 x N x S x S, true and then
    predicted), `scores` (each image's IoU) and `names` (the classes' names as bytes, separated by
    NUL).
    """
    masks, values = test.features.data.masks, test.features.data.test.values
    assert masks
    assert values is not None

    def truth_and_prediction(row: int) -> Tensor:
        return torch.stack([masks.classes_in(int(values[row, 0])), test.outputs(row)["choices"]])

    ious = {row: iou for row in rows if (iou := _mean_iou(*truth_and_prediction(row))) is not None}
    shown = _both_ends(sorted(ious, key=lambda row: -ious[row]), _SHOWN)
    if not shown:
        return {}
    pairs = torch.stack([truth_and_prediction(row) for row in shown], dim=1)
    return {
        "outlines/images": test.thumbnails(shown),
        "outlines/masks": _resize(pairs, "nearest-exact").char().numpy(),
        "outlines/scores": np.array([ious[row] for row in shown]),
        "outlines/names": np.frombuffer("\0".join(test.model.classes).encode(), np.uint8),
    }


def _heat_maps(test: _TestImages, rows: list[int]) -> Arrays:
    """Returns the highest- and lowest-scoring defects, and then the highest-scoring good images.

    The keys under `heat/` are `images`, `maps` (N x S x S), `scores` and `labels` (1 for a defect).
    """
    labels = test.features.data.test.labels
    scores = {row: float(test.outputs(row)["score"]) for row in rows}
    ranked = sorted(rows, key=lambda row: -scores[row])
    good, defects = ([row for row in ranked if labels[row] == label] for label in (0, 1))
    shown = _both_ends(defects, _SHOWN_DEFECTS)
    shown += good[: _SHOWN - len(shown)]
    heat = torch.stack([test.outputs(row)["heat"] for row in shown])
    return {
        "heat/images": test.thumbnails(shown),
        "heat/maps": _resize(heat[:, None], "bilinear")[:, 0].numpy(),
        "heat/scores": np.array([scores[row] for row in shown]),
        "heat/labels": labels[shown].numpy(),
    }


def _mean_iou(truth: Tensor, prediction: Tensor) -> float | None:
    """Returns one image's mean IoU over the classes in either mask, or None if there are none.

    A class that covers more than half of the true mask is the background, and does not count.
    """
    truth, prediction = truth[truth >= 0], prediction[truth >= 0]
    present = torch.cat([truth, prediction]).bincount().nonzero()[:, 0]
    is_background = 2 * truth.bincount(minlength=MOST_CLASSES)[present] > len(truth)
    ious = [
        ((truth == k) & (prediction == k)).sum() / ((truth == k) | (prediction == k)).sum()
        for k in present[~is_background]
    ]
    return float(torch.stack(ious).mean()) if ious else None


def _both_ends(ranked: list[int], count: int) -> list[int]:
    """Returns `count` of the rows: half from the start of the list, and half from its end."""
    return ranked if len(ranked) <= count else ranked[: count // 2] + ranked[-(count // 2) :]


def _resize(planes: Tensor, mode: str) -> Tensor:
    return F.interpolate(planes.float(), _SIDE, mode=mode)
