"""The temperature of a contrastive loss, which is fixed, follows a schedule, or is learned."""

from typing import Literal

import torch
from torch import Tensor, nn

from fedssl.runtime.schedules import Progress, interpolate

TemperatureSchedule = Literal["constant", "cosine", "linear", "learned"]


class Temperature(nn.Module):
    """Holds a loss's temperature. Calling it returns the current value as a scalar tensor.

    Args:
        first: The temperature at the start of training.
        schedule: `constant` keeps it, `cosine` and `linear` move it to `last` over the rounds, and
            `learned` makes it a parameter.
        last: The temperature that a schedule ends at.
    """

    scheduled: Tensor

    def __init__(self, first: float, schedule: TemperatureSchedule, last: float) -> None:
        super().__init__()
        self.first, self.schedule, self.last = first, schedule, last
        # It follows from the round alone, so it is neither averaged nor saved.
        self.register_buffer("scheduled", torch.tensor(float(first)), persistent=False)
        self.log_scale = nn.Parameter(torch.zeros(())) if schedule == "learned" else None

    def start_round(self, progress: Progress) -> None:
        """Sets a scheduled temperature to its value at this point of the run."""
        if self.schedule != "learned":
            self.scheduled.fill_(interpolate(self.schedule, progress, self.first, self.last))

    def forward(self) -> Tensor:
        if self.log_scale is None:
            return self.scheduled
        # InfoNCE rewards an ever lower temperature. A clamp would stop the gradient for good,
        # so the floor is added instead.
        floor = min(0.01, self.first / 2)
        return floor + (self.first - floor) * self.log_scale.exp()
