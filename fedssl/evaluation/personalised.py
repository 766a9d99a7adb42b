"""Scores a head that one client fits on its own labels, on test images like its own."""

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
    """One client's labelled training images, and the test images that it is scored on.

    Attributes:
        pixels: Its uint8 training images, rotated if the partition rotates images.
        labels: Their classes.
        test_pixels: The test images. If the partition rotates images, each gets an angle that is
            drawn from those of the client's training images.
        test_labels: Their classes.
        test: The test images' rows in the test split, and the weight of each in the accuracy.
    """

    pixels: Pixels
    labels: Tensor
    test_pixels: Pixels
    test_labels: Tensor
    test: ClientTest

    @classmethod
    def of(cls, client_index: int, data: ImageData, assignment: Assignment) -> "ClientTask | None":
        """Returns the client's task, or None if it has no labels or no test images."""
        rows = assignment.members[client_index]
        rows = rows[data.train.labels.numpy()[rows] != UNLABELLED]
        test = ClientTest.of(client_index, data, assignment)
        if not len(rows) or not len(test.rows):
            return None
        pixels, test_pixels = subset(data.train.pixels, rows), subset(data.test.pixels, test.rows)
        if assignment.angles is not None:
            angles = assignment.angles[rows]
            test_angles = stream(0, "test angles", client_index).choice(angles, len(test.rows))
            pixels, test_pixels = turned(pixels, angles), turned(test_pixels, test_angles)
        return cls(pixels, data.train.labels[rows], test_pixels, data.test.labels[test.rows], test)

    def accuracies(
        self, encoder: nn.Module, l2: float, tuning: FineTuning | None = None
    ) -> list[float]:
        """Returns the client's test accuracies: `[probe]`, or with `tuning` `[probe, tuned]`.

        Args:
            encoder: The encoder on whose frozen features the linear probe is fitted.
            l2: The penalty on the probe's weights.
            tuning: How to fine-tune the encoder and the probe on the client's labels afterwards.
        """
        classes, labels = self.labels.unique(return_inverse=True)
        if len(classes) == 1:
            return [self._accuracy(classes.expand(len(self.test_labels)))] * (2 if tuning else 1)
        features = embed(encoder, self.pixels)
        probe = fit_probe(features, labels.to(features.device), len(classes), l2)
        logits = [probe(embed(encoder, self.test_pixels))]
        if tuning:
            model = tuning.fit(encoder, probe, self.pixels, np.arange(len(labels)), labels)
            logits.append(embed(model, self.test_pixels))
        return [self._accuracy(classes[scores.argmax(dim=1).cpu()]) for scores in logits]

    def _accuracy(self, predicted: Tensor) -> float:
        return float(np.average((predicted == self.test_labels).numpy(), weights=self.test.weights))
