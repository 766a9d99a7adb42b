"""Adds secret noise, called *jitter*, to the labels of a batch of images before they are summed.

It is part of the *gate*, a site's privacy filter. These terms recur:

- A *group* is the images of one patient, slide or scene.
- An *intake* is a set of at least ten groups that the gate admitted to the sums together. Each
  intake has its own noise scale.
- The *ledger* is the site's stored record of its intakes and their labels.
- A *draw* is one sample of noise for each image and output. `jitter.py` computes it from the site's
  secret and a name, so the same name gives the same draw.
- A *lasting* draw is the same in every query and every run. An intake has one from when it was
  admitted, and one more for each time that its labels were corrected. Other draws change whenever
  any site's ledger does.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.heads.examples import ClassShare, Examples, equal_group_weights
from fedssl.heads.gate.jitter import jitter, rotated_jitter
from fedssl.heads.gate.ledger import Intake, Ledger
from fedssl.heads.gate.rules import jitter_share_needed


class Step(NamedTuple):
    """One step of an iterative fit, in which the server repeats a query with a changing head.

    Attributes:
        number: The step's index.
        logits: The N x C logits of this step's head for the batch.
    """

    number: int
    logits: Tensor


class OutputName(NamedTuple):
    """Identifies one of the head's outputs by name, as its index can change between runs.

    Attributes:
        column: The column of labels that it comes from. All classes share one.
        name: The name of its class, finding or number.
    """

    column: str
    name: str


class _IntakeRows(NamedTuple):
    """The images of a batch that belong to one intake.

    Attributes:
        intake: That intake.
        rows: A boolean mask over the batch, which selects those images.
        keys: The hash of each selected image.
        group_keys: The hash of each selected image's group.
    """

    intake: Intake
    rows: Tensor
    keys: Tensor
    group_keys: Tensor


class TargetJitter:
    """Draws the jitter for one batch of N images with C outputs.

    Args:
        examples: The batch, without jitter. All its images must be in the ledger.
        split: Either `train` or `unlabelled`.
        ledger: That split's ledger.
        entries: The ledger's row for each of the examples.
        outputs: The name of each of the C outputs.
        secret: The site's secret key.
        revision: A counter that grows whenever any site's ledger changes. It is part of the name of
            every draw that is not lasting.
    """

    def __init__(
        self,
        examples: Examples,
        split: str,
        ledger: Ledger,
        entries: Tensor,
        outputs: Sequence[OutputName],
        secret: bytes,
        revision: int,
    ) -> None:
        self.examples, self.split, self.outputs = examples, split, outputs
        self.secret, self.revision = secret, revision
        # The images keep the weights that they joined with, however they are grouped today.
        self.weights = equal_group_weights(ledger.group_keys)[entries]
        self._parts = []
        intake_of_row = ledger.intake_of[entries]
        for index in intake_of_row.unique().tolist():
            rows = intake_of_row == index
            keys, group_keys = ledger.keys[entries[rows]], ledger.group_keys[entries[rows]]
            self._parts.append(_IntakeRows(ledger.intakes[index], rows, keys, group_keys))

    def apply(self, step: Step | None, fills_empty_cells: bool) -> Examples:
        """Returns the examples with the lasting draws added to their targets.

        The result also has the weights that the images were admitted with, and this object's
        `more_jitter` and `jitter_field`, for queries that need further noise.

        Args:
            step: The step, if the query is part of an iterative fit. Each step adds a draw of its
                own, or the noise would cancel in the difference of two steps' sums.
            fills_empty_cells: Whether to replace a missing (NaN) target by its intake's mean. That
                applies to binary labels and numbers, and not to classes.
        """
        targets = self.examples.targets.clone()
        for part in self._parts:
            rows = part.rows
            if fills_empty_cells:
                targets[rows] = self._fill(targets[rows], part.intake)
            lasting_draws = max(map(len, self._scales(part.intake)))
            for draw in range(lasting_draws):
                targets[rows] += self._noise(part, draw, sized_as=draw)
            if step:
                targets[rows] += self._noise(part, (step.number, self.revision), step.logits[rows])
        return self.examples._replace(
            targets=targets,
            weights=self.weights,
            more_jitter=self.more_jitter,
            jitter_field=self.jitter_field,
        )

    def more_jitter(self, purpose: object) -> Tensor:
        """Returns a further N x C draw, at the scale of the first lasting draw.

        `purpose` is any value that names the draw. The same purpose gives the same noise until a
        ledger changes.
        """
        noise = torch.zeros_like(self.examples.targets)
        for part in self._parts:
            noise[part.rows] = self._noise(part, ("more", purpose, self.revision))
        return noise

    def jitter_field(
        self, output: int, count: int, purpose: object, class_share: ClassShare
    ) -> Tensor:
        """Returns N x `count` noise for one output, such as a value for each block of a mask.

        Args:
            output: The index of the output.
            count: How many values each image gets.
            purpose: Any value that names the draw. None gives the sum of the lasting draws.
            class_share: A function from an image's index to the fraction of its pixels that this
                output's class covers. The first lasting draw is smaller where several groups have
                the class, since they already hide each other.
        """
        noise = self.examples.targets.new_zeros(len(self.weights), count)
        for part in self._parts:
            intake = part.intake
            draws: list[tuple[object, float]] = [((purpose, self.revision), 1.0)]
            if purpose is None:
                draws = list(enumerate(self._scales(intake)[output]))
            shares = [class_share(index) for index in self.examples.indices[part.rows].tolist()]
            amounts = self.weights[part.rows] * self.weights.new_tensor(shares)
            for draw, size in draws:
                # Only the first draw can shrink, as a correction may change the class in one group.
                if draw == 0:
                    size *= jitter_share_needed(amounts, part.group_keys)
                name = ascii((self.split, intake.images, draw, *self.outputs[output], count))
                purposes = [f"{name} {position}" for position in range(count)]
                values = jitter(self.secret, part.keys, part.group_keys, purposes)
                noise[part.rows] += values * math.sqrt(intake.variance) * size
        return noise

    def _fill(self, targets: Tensor, intake: Intake) -> Tensor:
        """Returns the targets with each missing (NaN) value replaced by the intake's mean.

        A column that the whole intake lacks stays NaN. That reveals nothing about any one group.
        """
        fills = [intake.fills.get(output.column, math.nan) for output in self.outputs]
        return targets.where(~targets.isnan(), targets.new_tensor(fills))

    def _scales(self, intake: Intake) -> list[list[float]]:
        """Returns `scales[output][draw]`, the factor on each of the intake's lasting draws."""
        if self.split != "train":  # pseudo-labels are probabilities, and are never corrected
            return [[1.0]] * len(self.outputs)
        return [intake.scales.get(output.column, []) for output in self.outputs]

    def _noise(
        self, part: _IntakeRows, draw: object, logits: Tensor | None = None, sized_as: int = 0
    ) -> Tensor:
        """Returns one draw of noise for the rows of one intake, with a column for each output.

        Args:
            part: The intake and its images.
            draw: Any value that names the draw. The same name gives the same noise.
            logits: A head's logits for the rows, if the noise must change with the head.
            sized_as: The index of the lasting draw whose scale to use. An output that has no such
                draw gets no noise.
        """
        intake = part.intake
        purposes = [(self.split, intake.images, draw, *output) for output in self.outputs]
        if logits is None:
            noise = jitter(self.secret, part.keys, part.group_keys, purposes)
        else:
            noise = rotated_jitter(self.secret, part.keys, part.group_keys, purposes, logits)
        sizes = [s[sized_as] if sized_as < len(s) else 0.0 for s in self._scales(intake)]
        return noise * math.sqrt(intake.variance) * noise.new_tensor(sizes)
