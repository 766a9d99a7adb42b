"""SogCLR (arXiv 2202.12387)."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from fedssl.data import DataSpec
from fedssl.errors import UsageError
from fedssl.losses.global_contrastive import global_contrast
from fedssl.methods.simclr import SimCLR
from fedssl.options.limits import PositiveShare


class SogCLR(SimCLR):
    """SimCLR with a running mean of each image's denominator, so that small batches suffice.

    Args:
        temperature: Divides the logits. The first value, where it moves.
        gamma: The weight of the new value in that mean.
    """

    per_image: ClassVar[tuple[str, ...]] = ("log_u", "seen")
    log_u: Tensor
    seen: Tensor

    def __init__(
        self, temperature: float = 0.1, gamma: PositiveShare[float] = 0.9, **kwargs: Any
    ) -> None:
        super().__init__(temperature=temperature, **kwargs)
        if self.tau.schedule == "learned":
            raise UsageError(
                "--method.temperature_schedule learned gets no gradient from SogCLR: "
                "use --method ISogCLR, which learns one for each image"
            )
        self.gamma = gamma

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        self.register_buffer("log_u", torch.zeros(spec.images))
        self.register_buffer("seen", torch.zeros(spec.images, dtype=torch.bool))

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        if self.batch is None:  # outside a step, no image is known
            return super().objective(z1, z2)
        rows = self.batch.indices
        log_u = self.log_u[rows].masked_fill(~self.seen[rows], -torch.inf)
        step = global_contrast(z1, z2, self.temperatures_of(rows), log_u, self.gamma)
        self.log_u[rows] = step.log_u
        self.seen.index_fill_(0, rows, True)
        self.move_temperatures(rows, step.slope)
        return step.surrogate

    def temperatures_of(self, rows: Tensor) -> Tensor:
        return self.temperature.expand(len(rows))

    def move_temperatures(self, rows: Tensor, slope: Tensor) -> None:
        """They stay as they are."""
