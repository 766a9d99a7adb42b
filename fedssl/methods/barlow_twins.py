"""Barlow Twins (arXiv 2103.03230)."""

from typing import Any

from torch import Tensor

from fedssl.errors import check_range
from fedssl.methods.base import Method
from fedssl.methods.memory import check_memory


class BarlowTwins(Method):
    """Draws the cross-correlation of the two views' dimensions to the identity.

    Args:
        redundancy: Weight of the off-diagonal entries.
        scale: Multiplies the loss, which is a sum over dimensions. By default one over their
            number, so that the learning rates of other methods serve.
    """

    default_projection_dim = 2048
    default_head_norm = "batch"

    def __init__(self, redundancy: float = 5e-3, scale: float | None = None, **kwargs: Any) -> None:
        from lightly.loss import BarlowTwinsLoss

        super().__init__(**kwargs)
        check_range("method.redundancy", redundancy, at_least=0)
        check_range("method.scale", scale, above=0)
        check_memory("method.projection_dim", 4 * self.projection_dim**2)
        self.criterion, self.scale = BarlowTwinsLoss(redundancy), scale or 1 / self.projection_dim

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        return self.scale * self.criterion(z1, z2)
