"""What `predict` says about an image or a group, for each kind of model."""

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

# The level of a heat map at the score from which an image is a defect.
_LEVEL_AT_THRESHOLD = 128


class Answer(NamedTuple):
    """What a model makes of one image.

    Attributes:
        values: The numbers from which its cells, and those of its group, follow.
    """

    values: Tensor
    drawing: Drawing | None = None


class Cells(NamedTuple):
    """A row of the table, after the name of its image or group.

    Attributes:
        verdict: The word under which the summary counts it, if there is one.
    """

    texts: list[str]
    verdict: str = ""
    is_unfamiliar: bool = False


class Answers:
    """For classes, findings and numbers. An image's values are its logits and its distance."""

    def __init__(self, model: Classifier, with_probabilities: bool) -> None:
        self.model, self.with_probabilities = model, with_probabilities

    @property
    def header(self) -> list[str]:
        classes = self.model.classes
        if self.model.numbers:
            distance = "unfamiliar_distance" if "distance" in classes else "distance"
            return [*classes, "unfamiliar", distance]
        each = [f"p_{name}" for name in classes if self.with_probabilities]
        return ["label", "confidence", "unfamiliar", "distance", *each]

    def of(self, pixels: Tensor) -> Iterator[Answer]:
        with evaluating(self.model):
            found = self.model.predict_from_features(embed(self.model.encoder, pixels))
        return map(Answer, torch.cat([found.logits, found.distance[:, None]], dim=1))

    def pooled(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a group's values from those of its images, and how much each image counted."""
        group, counted = self.model.pool(
            self.model.predict_from_logits(values[:, :-1], values[:, -1])
        )
        return torch.cat([group.logits[0], group.distance]), counted

    def cells(self, values: Tensor) -> Cells:
        """A classifier from before the test for unfamiliar images leaves its cells empty."""
        found = self.model.predict_from_logits(values[None, :-1], values[-1:])
        chances, is_far = found.probabilities[0].tolist(), bool(found.unfamiliar)
        distance = float(found.distance)
        has_test = self.model.centre is not None
        marks = [str(is_far).lower(), f"{distance:.6f}"] if has_test else ["", ""]
        if self.model.numbers:
            return Cells([*(f"{value:.6g}" for value in chances), *marks], "", is_far)
        each = [f"{value:.6f}" for value in chances if self.with_probabilities]
        label = self.model.classes[choice := int(found.choices)]
        return Cells([label, f"{chances[choice]:.6f}", *marks, *each], label, is_far)


class MaskAnswers(Answers):
    """An image's values are the share of its pixels that each class has."""

    model: PatchClassifier

    @property
    def header(self) -> list[str]:
        return [f"share_{name}" for name in self.model.classes]

    def of(self, pixels: Tensor) -> Iterator[Answer]:
        for image in pixels:
            found = outputs_for(self.model, image / 255)
            counts = found["choices"].flatten().bincount(minlength=len(self.model.classes))
            yield Answer(counts / counts.sum(), partial(self._mask, found["chances"]))

    def pooled(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The images that count most have the least of the class that covers most."""
        shares = values.mean(dim=0)
        return shares, 1 - values[:, shares.argmax()]

    def cells(self, values: Tensor) -> Cells:
        return Cells([f"{share:.6f}" for share in values.tolist()])

    def _mask(self, chances: Tensor, width: int, height: int) -> np.ndarray:
        """Chances are scaled and classes never are. One class at a time keeps the memory small."""
        best, choices = torch.zeros(height, width), torch.zeros(height, width, dtype=torch.uint8)
        for place, own in enumerate(chances):
            scaled = _scaled(own, width, height)
            choices.masked_fill_(scaled > best, place)
            best = best.maximum(scaled)
        return as_stored(self.model.classes)[choices.numpy()]


class DefectAnswers(Answers):
    """An image's only value is its score, which is 1 at the threshold."""

    model: PatchClassifier

    @property
    def header(self) -> list[str]:
        return ["score", "defect"]

    def of(self, pixels: Tensor) -> Iterator[Answer]:
        for image in pixels:
            found = outputs_for(self.model, image / 255)
            yield Answer(found["score"][None], partial(_heat_map, found["heat"]))

    def pooled(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return values.amax(dim=0), values[:, 0]

    def cells(self, values: Tensor) -> Cells:
        is_defect = bool(values > 1)
        verdict = self.model.classes[is_defect]
        return Cells([f"{float(values):.6f}", str(is_defect).lower()], verdict)


def answers_of(model: Classifier, with_probabilities: bool) -> Answers:
    kinds = {Segmenter.kind: MaskAnswers, Detector.kind: DefectAnswers}
    return kinds.get(model.kind, Answers)(model, with_probabilities)


def _heat_map(heat: Tensor, width: int, height: int) -> np.ndarray:
    levels = _scaled(heat, width, height) * _LEVEL_AT_THRESHOLD
    return levels.round().clamp(0, 255).byte().numpy()


def _scaled(plane: Tensor, width: int, height: int) -> Tensor:
    return F.interpolate(plane[None, None], (height, width), mode="bilinear", antialias=True)[0, 0]
