"""iSogCLR, which learns a temperature for each image."""

from typing import Any

import torch
from torch import Tensor

from fedssl.data import DataSpec
from fedssl.errors import UsageError
from fedssl.methods.sogclr import SogCLR
from fedssl.options.limits import NonNegative, PositiveShare, Range


class ISogCLR(SogCLR):
    """SogCLR with a learned temperature for each image (Qiu et al., arXiv 2305.11965).

    Each temperature takes a step of gradient descent with momentum whenever its image is in a
    batch. A client keeps the temperatures of its own images, and never sends them.

    Args:
        rho: The KL divergence from uniform that the weights on an image's negatives should have.
        eta: The learning rate of the temperatures.
        beta: The weight of the new gradient in the temperatures' momentum.
        min_temperature: The lowest temperature that an image may have.
        max_temperature: The highest temperature that an image may have.

    Example:
        >>> import fedssl
        >>> method = fedssl.ISogCLR(encoder="tiny_cnn", rho=0.2)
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
        self.temperature_range = min_temperature, max_temperature

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        self.register_buffer("temperatures", torch.full((spec.images,), float(self.tau.first)))
        self.register_buffer("velocities", torch.zeros(spec.images))

    def temperatures_of(self, indices: Tensor) -> Tensor:
        return self.temperatures[indices]

    def move_temperatures(self, indices: Tensor, slope: Tensor) -> None:
        velocities = self.velocities[indices].lerp(slope + self.rho, self.beta)
        self.velocities[indices] = velocities
        new_temperatures = self.temperatures[indices] - self.eta * velocities
        self.temperatures[indices] = new_temperatures.clamp(*self.temperature_range)
