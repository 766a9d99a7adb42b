"""SimCLR, the contrastive method on which several others here build."""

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
    """SimCLR (Chen et al., arXiv 2002.05709).

    N images give 2N views. Each view must pick out the other view of its image among all the
    others, by the cosine of their projections. With `user_verification` above 0, this is the
    Federated SimCLR of Louizos et al. (arXiv 2405.02081).

    Args:
        temperature: Divides the logits. If it is scheduled or learned, this is its first value.
        temperature_schedule: How the temperature changes over the rounds.
        final_temperature: The temperature at which a cosine or linear schedule ends.

    Example:
        >>> import fedssl
        >>> import torch
        >>> method = fedssl.SimCLR(encoder="tiny_cnn", temperature=0.1)
        >>> z = torch.eye(4)
        >>> round(method.objective(z, z).item(), 4)
        0.0003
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
        """Returns the 2N x 2N cosines among two N x D projections, divided by the temperature."""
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
        """Returns the InfoNCE loss on `logits`.

        Args:
            z1: N x D projections of the first views.
            z2: N x D projections of the second views.
            mask: N x N booleans that say which images may be negatives for which. By default all
                may.
            anchors: N booleans that say which images' losses count. By default all do.
        """
        return info_nce(self.logits(z1, z2), mask, anchors)
