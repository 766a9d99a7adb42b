"""How well a client does with its own encoder and its own head, on images like its own."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from fedssl.data import UNLABELLED, Assignment, ImageData, Pixels
from fedssl.data.pixels import subset, turned
from fedssl.evaluation.fairness import ClientTest
from fedssl.evaluation.features import embed
from fedssl.evaluation.finetuning import FineTuning
from fedssl.evaluation.probe import fit_probe
from fedssl.runtime.seeding import stream


@dataclass(frozen=True)
class ClientTask:
    """One client's labelled images, and the test images that it is scored on."""

    pixels: Pixels
    labels: Tensor
    test_pixels: Pixels
    test_labels: Tensor
    test: ClientTest

    @classmethod
    def of(cls, client: int, data: ImageData, assignment: Assignment) -> "ClientTask | None":
        """None if it has no labels, or nothing to be scored on."""
        train, test, rows = data.train, data.test, assignment.members[client]
        rows = rows[train.labels.numpy()[rows] != UNLABELLED]
        own = ClientTest.of(client, data, assignment)
        if not len(rows) or not len(scored := own.rows):
            return None
        pixels, test_pixels = subset(train.pixels, rows), subset(test.pixels, scored)
        if assignment.angles is not None:
            angles = assignment.angles[rows]
            drawn = stream(0, "test angles", client).choice(angles, len(scored))
            pixels, test_pixels = turned(pixels, angles), turned(test_pixels, drawn)
        return cls(pixels, train.labels[rows], test_pixels, test.labels[scored], own)

    def accuracies(
        self, encoder: nn.Module, l2: float, tuning: FineTuning | None = None
    ) -> list[float]:
        """With a probe fitted on its labels, and then after `tuning` on them, if there is any."""
        classes, labels = self.labels.unique(return_inverse=True)
        if len(classes) == 1:
            return [self._accuracy(classes.expand(len(self.test_labels)))] * (2 if tuning else 1)
        features = embed(encoder, self.pixels)
        probe = fit_probe(features, labels.to(features.device), len(classes), l2)
        logits = [probe(embed(encoder, self.test_pixels))]
        if tuning:
            model = tuning.fit(encoder, probe, self.pixels, np.arange(len(labels)), labels)
            logits.append(embed(model, self.test_pixels))
        return [self._accuracy(classes[each.argmax(dim=1).cpu()]) for each in logits]

    def _accuracy(self, predicted: Tensor) -> float:
        return float(np.average((predicted == self.test_labels).numpy(), weights=self.test.weights))
