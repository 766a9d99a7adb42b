"""Turns a model's outputs into the cells of `fedssl predict`'s table, for each kind of model.

A predictor first gives each image a vector of values. Those of a group, such as the slices of one
patient, are pooled into one such vector, and any vector then becomes the cells of a row.

A finding is a label that is present or absent by itself, and a number is a regression target. An
image's distance is how far its features lie from those of the training images. Above 1 the image is
unfamiliar, that is, out of distribution.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data.maps import Drawing
from fedssl.data.mask_values import as_stored
from fedssl.evaluation.features import embed, evaluating
from fedssl.evaluation.patches import outputs_for
from fedssl.models.classifier import Classifier
from fedssl.models.detector import Detector
from fedssl.models.patch_classifier import PatchClassifier
from fedssl.models.segmenter import Segmenter

# The grey level of a heat map at the score from which an image is a defect.
_LEVEL_AT_THRESHOLD = 128


class ImageOutput(NamedTuple):
    """What a model makes of one image.

    Attributes:
        values: The V numbers from which its cells, and those of its group, follow.
        drawing: Draws its mask or heat map at a given width and height, if the model makes one.
    """

    values: Tensor
    drawing: Drawing | None = None


class Cells(NamedTuple):
    """A row of the table, after the name of its image or group.

    Attributes:
        texts: The cells, in the order of the predictor's `header`.
        verdict: The word under which the printed summary counts the row, if there is one.
        is_unfamiliar: Whether the image lies far from all that the model was fitted on.
    """

    texts: list[str]
    verdict: str = ""
    is_unfamiliar: bool = False


class Predictor:
    """Predicts classes, findings or numbers. An image's values are its logits and its distance.

    Args:
        model: The classifier.
        with_probabilities: Whether each class gets a column of its probability.
    """

    def __init__(self, model: Classifier, with_probabilities: bool) -> None:
        self.model, self.with_probabilities = model, with_probabilities

    @property
    def header(self) -> list[str]:
        """The names of the table's columns, after that of the image or group.

        A model of findings and numbers has a column for each of those, so one of them may already
        be called "distance".
        """
        classes = self.model.classes
        if self.model.numbers:
            distance = "unfamiliar_distance" if "distance" in classes else "distance"
            return [*classes, "unfamiliar", distance]
        by_class = [f"p_{name}" for name in classes if self.with_probabilities]
        return ["label", "confidence", "unfamiliar", "distance", *by_class]

    def predict(self, pixels: Tensor) -> Iterator[ImageOutput]:
        """Yields the output for each of N x C x H x W uint8 images."""
        with evaluating(self.model):
            prediction = self.model.predict_from_features(embed(self.model.encoder, pixels))
        return map(ImageOutput, torch.cat([prediction.logits, prediction.distance[:, None]], dim=1))

    def pool(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a group's V values from its images' N x V, and how much each image counted."""
        of_images = self.model.predict_from_logits(values[:, :-1], values[:, -1])
        of_group, weights = self.model.pool(of_images)
        return torch.cat([of_group.logits[0], of_group.distance]), weights

    def cells(self, values: Tensor) -> Cells:
        """Returns the row for the V values of an image or a group."""
        prediction = self.model.predict_from_logits(values[None, :-1], values[-1:])
        outputs, is_unfamiliar = prediction.probabilities[0].tolist(), bool(prediction.unfamiliar)
        familiarity = ["", ""]
        if self.model.centre is not None:  # or it has no test for unfamiliar images
            familiarity = [str(is_unfamiliar).lower(), f"{float(prediction.distance):.6f}"]
        if self.model.numbers:
            return Cells([*(f"{value:.6g}" for value in outputs), *familiarity], "", is_unfamiliar)
        by_class = [f"{value:.6f}" for value in outputs if self.with_probabilities]
        label = self.model.classes[choice := int(prediction.choices)]
        return Cells(
            [label, f"{outputs[choice]:.6f}", *familiarity, *by_class], label, is_unfamiliar
        )


class MaskPredictor(Predictor):
    """Predicts masks. An image's values are the share of its pixels that each class has."""

    model: PatchClassifier

    @property
    def header(self) -> list[str]:
        return [f"share_{name}" for name in self.model.classes]

    def predict(self, pixels: Tensor) -> Iterator[ImageOutput]:
        for image in pixels:
            outputs = outputs_for(self.model, image / 255)
            counts = outputs["choices"].flatten().bincount(minlength=len(self.model.classes))
            yield ImageOutput(counts / counts.sum(), partial(self._draw_mask, outputs["chances"]))

    def pool(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean shares. The images with least of the commonest class count most."""
        shares = values.mean(dim=0)
        return shares, 1 - values[:, shares.argmax()]

    def cells(self, values: Tensor) -> Cells:
        return Cells([f"{share:.6f}" for share in values.tolist()])

    def _draw_mask(self, probabilities: Tensor, width: int, height: int) -> np.ndarray:
        """Returns the mask at this size, from C x h x w probabilities.

        It resizes the probabilities and never the classes, one class at a time to save memory.
        """
        best, choices = torch.zeros(height, width), torch.zeros(height, width, dtype=torch.uint8)
        for index, plane in enumerate(probabilities):
            resized = _resize(plane, width, height)
            choices.masked_fill_(resized > best, index)
            best = best.maximum(resized)
        return as_stored(self.model.classes)[choices.numpy()]


class DefectPredictor(Predictor):
    """Predicts defects. An image's only value is its score, which is 1 at the threshold."""

    model: PatchClassifier

    @property
    def header(self) -> list[str]:
        return ["score", "defect"]

    def predict(self, pixels: Tensor) -> Iterator[ImageOutput]:
        for image in pixels:
            outputs = outputs_for(self.model, image / 255)
            yield ImageOutput(outputs["score"][None], partial(_draw_heat_map, outputs["heat"]))

    def pool(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the highest score, as one defect makes the whole group defective."""
        return values.amax(dim=0), values[:, 0]

    def cells(self, values: Tensor) -> Cells:
        is_defect = bool(values > 1)
        verdict = self.model.classes[is_defect]
        return Cells([f"{float(values):.6f}", str(is_defect).lower()], verdict)


def predictor_for(model: Classifier, with_probabilities: bool) -> Predictor:
    kinds = {Segmenter.kind: MaskPredictor, Detector.kind: DefectPredictor}
    return kinds.get(model.kind, Predictor)(model, with_probabilities)


def _draw_heat_map(heat: Tensor, width: int, height: int) -> np.ndarray:
    """Returns height x width uint8 grey levels, from h x w scores that are 1 at the threshold."""
    levels = _resize(heat, width, height) * _LEVEL_AT_THRESHOLD
    return levels.round().clamp(0, 255).byte().numpy()


def _resize(plane: Tensor, width: int, height: int) -> Tensor:
    return F.interpolate(plane[None, None], (height, width), mode="bilinear", antialias=True)[0, 0]
