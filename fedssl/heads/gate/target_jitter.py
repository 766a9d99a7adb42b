"""Adds the gate's secret noise to the targets of a chunk of images, at each intake's own size.

An intake's targets carry one *lasting* draw from when it joined, and one more for each time that it
was corrected. Lasting draws are the same in every query and every run. Other draws last only until
a ledger changes. `jitter.py` makes the noise itself.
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
    """One of a series of like queries, each with another head, as in gradient descent.

    Attributes:
        number: Its position in the series.
        logits: That head's N x C logits for the chunk's images.
    """

    number: int
    logits: Tensor


class OutputName(NamedTuple):
    """How a ledger knows one of the head's outputs, whose position can change between runs.

    Attributes:
        column: The column of labels that it comes from. All classes share one.
        name: The name of its class, finding or number.
    """

    column: str
    name: str


class _IntakeRows(NamedTuple):
    """The rows of a chunk that belong to one intake, with their images' and groups' hashes."""

    intake: Intake
    rows: Tensor
    keys: Tensor
    group_keys: Tensor


class TargetJitter:
    """The noise for one chunk of examples.

    Args:
        examples: The chunk, without jitter. All its images must be in the ledger.
        split: Either `train` or `unlabelled`.
        ledger: That split's ledger.
        entries: The ledger's row for each of the examples.
        outputs: The name of each of the C outputs.
        secret: The site's secret key.
        revision: The sum of all sites' ledger revisions, on which the draws that do not last
            depend.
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
        """Returns the examples with jittered targets, and with the functions that draw more.

        Args:
            step: The query's place in a series, if it is in one. It then gets a further draw, as
                like queries about different heads must not share all their noise.
            fills_empty_cells: Whether the targets are findings and numbers, whose empty cells get
                their intake's mean.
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
        """Returns another N x C draw, as large as the first lasting one."""
        noise = torch.zeros_like(self.examples.targets)
        for part in self._parts:
            noise[part.rows] = self._noise(part, ("more", purpose, self.revision))
        return noise

    def jitter_field(
        self, output: int, count: int, purpose: object, class_share: ClassShare
    ) -> Tensor:
        """Returns N x count draws for one output, such as one for each block of a mask.

        Args:
            output: The index of the output.
            count: How many values each image gets.
            purpose: What the draw is for. None gives the sum of the lasting draws.
            class_share: A function from an image's index to how much of the class it has.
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
        """Returns the targets with the intake's means in their empty cells.

        A column that the whole intake lacks stays empty, which singles out nobody within it.
        """
        fills = [intake.fills.get(output.column, math.nan) for output in self.outputs]
        return targets.where(~targets.isnan(), targets.new_tensor(fills))

    def _scales(self, intake: Intake) -> list[list[float]]:
        """Returns, for each output, the size of each of the intake's lasting draws."""
        if self.split != "train":  # pseudo-labels are probabilities, and are never corrected
            return [[1.0]] * len(self.outputs)
        return [intake.scales.get(output.column, []) for output in self.outputs]

    def _noise(
        self, part: _IntakeRows, draw: object, logits: Tensor | None = None, sized_as: int = 0
    ) -> Tensor:
        """Returns one draw of noise for the rows of one intake, with a column for each output.

        Args:
            part: Those rows.
            draw: What names the draw.
            logits: A head's logits for the rows, if the noise must change with the head.
            sized_as: The number of the lasting draw whose size it takes. An output that has no such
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
