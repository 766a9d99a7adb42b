"""SogCLR, a contrastive method for small batches."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from fedssl.data import DataSpec
from fedssl.errors import UsageError
from fedssl.losses.global_contrastive import global_contrast
from fedssl.methods.simclr import SimCLR
from fedssl.options.limits import PositiveShare


class SogCLR(SimCLR):
    """SimCLR with a global contrastive objective (Yuan et al., arXiv 2202.12387).

    Each image has a running mean of its InfoNCE denominator, so its negatives come from many
    batches and a small batch is enough. A client keeps the means of its own images. The logged loss
    is a surrogate, which has the objective's gradient but not its value.

    Args:
        temperature: Divides the logits. If it is scheduled, this is its first value.
        gamma: The weight of the new batch in each running mean.

    Attributes:
        log_u: The logarithm of each training image's running mean.
        seen: Whether each training image has been in a batch yet.

    Example:
        >>> import fedssl
        >>> method = fedssl.SogCLR(encoder="tiny_cnn", gamma=0.8)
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
        indices = self.batch.indices
        log_u = self.log_u[indices].masked_fill(~self.seen[indices], -torch.inf)
        step = global_contrast(z1, z2, self.temperatures_of(indices), log_u, self.gamma)
        self.log_u[indices] = step.log_u
        self.seen.index_fill_(0, indices, True)
        self.move_temperatures(indices, step.slope)
        return step.surrogate

    def temperatures_of(self, indices: Tensor) -> Tensor:
        """Returns the temperature of each of these training images. Here all share one."""
        return self.temperature.expand(len(indices))

    def move_temperatures(self, indices: Tensor, slope: Tensor) -> None:
        """Lets a subclass step these images' temperatures, given the loss's derivative in each."""
