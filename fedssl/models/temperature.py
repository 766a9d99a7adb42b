"""The temperature of a contrastive loss: fixed, scheduled over rounds, or learned."""

from typing import Literal

import torch
from torch import Tensor, nn

from fedssl.runtime.schedules import Progress, interpolate

TemperatureSchedule = Literal["constant", "cosine", "linear", "learned"]


class Temperature(nn.Module):
    """Returns the current temperature as a scalar tensor."""

    scheduled: Tensor

    def __init__(self, first: float, schedule: TemperatureSchedule, last: float) -> None:
        super().__init__()
        self.first, self.schedule, self.last = first, schedule, last
        # It follows from the round alone, so it is neither averaged nor saved.
        self.register_buffer("scheduled", torch.tensor(float(first)), persistent=False)
        self.log_scale = nn.Parameter(torch.zeros(())) if schedule == "learned" else None

    def start_round(self, progress: Progress) -> None:
        if self.schedule != "learned":
            self.scheduled.fill_(interpolate(self.schedule, progress, self.first, self.last))

    def forward(self) -> Tensor:
        if self.log_scale is None:
            return self.scheduled
        # InfoNCE rewards an ever lower temperature. A clamp would stop the gradient for good,
        # so the floor is added instead.
        floor = min(0.01, self.first / 2)
        return floor + (self.first - floor) * self.log_scale.exp()
