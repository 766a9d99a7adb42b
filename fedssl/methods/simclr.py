"""SimCLR (arXiv 2002.05709); with user verification, Federated SimCLR (arXiv 2405.02081)."""

from typing import Annotated, Any

from torch import Tensor

from fedssl.losses.infonce import cosine_logits, info_nce, many_view_info_nce
from fedssl.losses.labels import same_label
from fedssl.losses.numerics import unit
from fedssl.methods.base import Method
from fedssl.models.temperature import Temperature, TemperatureSchedule
from fedssl.options.limits import Positive
from fedssl.options.marks import Needs
from fedssl.runtime.schedules import Progress


class SimCLR(Method):
    """Each view must pick out its image's other view among all views in the batch.

    Args:
        temperature: Divides the logits. The first value, where it is scheduled or learned.
        temperature_schedule: How the temperature moves over the rounds.
        final_temperature: Where a cosine or linear schedule ends.
    """

    two_view_hooks = (*Method.two_view_hooks, "logits", "contrast")

    def __init__(
        self,
        temperature: Positive[float] = 0.5,
        temperature_schedule: TemperatureSchedule = "constant",
        final_temperature: Annotated[
            Positive[float], Needs("method.temperature_schedule", "cosine", "linear")
        ] = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.tau = Temperature(temperature, temperature_schedule, final_temperature)

    @property
    def temperature(self) -> Tensor:
        return self.tau()

    def start_round(self, progress: Progress) -> None:
        self.tau.start_round(progress)

    def logits(self, z1: Tensor, z2: Tensor) -> Tensor:
        """How strongly each of the 2N views attracts each other one."""
        return cosine_logits(z1, z2, self.temperature)

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        return self.contrast(z1, z2)

    def many_view_objective(self, views: Tensor) -> Tensor:
        points = unit(views.flatten(0, 1))
        return many_view_info_nce(points @ points.T / self.temperature, len(views))

    def objective_within_labels(self, z1: Tensor, z2: Tensor, labels: Tensor) -> Tensor:
        same = same_label(labels)
        return self.contrast(z1, z2, same, anchors=same.any(dim=1))

    def contrast(
        self, z1: Tensor, z2: Tensor, mask: Tensor | None = None, anchors: Tensor | None = None
    ) -> Tensor:
        return info_nce(self.logits(z1, z2), mask, anchors)
