"""iSogCLR (arXiv 2305.11965)."""

from typing import Any

import torch
from torch import Tensor

from fedssl.data import DataSpec
from fedssl.errors import UsageError
from fedssl.methods.sogclr import SogCLR
from fedssl.options.limits import NonNegative, PositiveShare, Range


class ISogCLR(SogCLR):
    """SogCLR that learns a temperature for each image.

    Args:
        rho: How far from uniform, in KL, the weights on an image's negatives should be.
        eta: The temperatures' learning rate.
        beta: The weight of the new gradient in their momentum.
        min_temperature: Their lower limit.
        max_temperature: Their upper limit.
    """

    per_image = (*SogCLR.per_image, "temperatures", "velocities")
    temperatures: Tensor
    velocities: Tensor

    def __init__(
        self,
        rho: NonNegative[float] = 0.3,
        eta: NonNegative[float] = 0.01,
        beta: PositiveShare[float] = 0.9,
        min_temperature: float = 0.05,
        max_temperature: float = 0.7,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        Range(above=0, at_most=self.tau.first).check("method.min_temperature", min_temperature)
        Range(at_least=self.tau.first).check("method.max_temperature", max_temperature)
        if self.tau.schedule != "constant":
            raise UsageError("ISogCLR learns its temperatures: drop --method.temperature_schedule")
        self.rho, self.eta, self.beta = rho, eta, beta
        self.limits = min_temperature, max_temperature

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        self.register_buffer("temperatures", torch.full((spec.images,), float(self.tau.first)))
        self.register_buffer("velocities", torch.zeros(spec.images))

    def temperatures_of(self, rows: Tensor) -> Tensor:
        return self.temperatures[rows]

    def move_temperatures(self, rows: Tensor, slope: Tensor) -> None:
        velocities = self.velocities[rows].lerp(slope + self.rho, self.beta)
        self.velocities[rows] = velocities
        moved = self.temperatures[rows] - self.eta * velocities
        self.temperatures[rows] = moved.clamp(*self.limits)
