"""Kernel-InfoNCE (arXiv 2303.15103)."""

from typing import Annotated, Any, Literal

from torch import Tensor

from fedssl.losses.infonce import info_nce, many_view_info_nce, stack_views
from fedssl.losses.kernels import add_kernels, kernel_logits
from fedssl.losses.numerics import unit
from fedssl.methods.simclr import SimCLR
from fedssl.options.limits import Positive, Share
from fedssl.options.marks import Needs

Mixture = Literal["none", "loss_sum", "kernel_sum", "concatenation"]


class KernelInfoNCE(SimCLR):
    """SimCLR with the kernel exp(-distance^gamma / temperature), alone or with a Gaussian.

    Args:
        temperature: Divides the logits. The first value, where it is scheduled or learned.
        gamma: The exponent: 1 is the Laplacian kernel, and 2 the Gaussian.
        mixture: How a Gaussian joins in. Simple Sum is loss_sum in the authors' code and
            kernel_sum in their paper; concatenation gives each kernel half of the projection.
        mixture_weight: The share of the first kernel; the Gaussian has the rest.
        gaussian_temperature: The Gaussian's own temperature. By default it shares the first's.
    """

    def __init__(
        self,
        temperature: float = 0.1,
        gamma: Positive[float] = 1.0,
        mixture: Mixture = "none",
        mixture_weight: Annotated[
            Share[float], Needs("method.mixture", other_than=("none",))
        ] = 0.5,
        gaussian_temperature: Annotated[
            Positive[float | None], Needs("method.mixture", other_than=("none",))
        ] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(temperature=temperature, **kwargs)
        self.gamma, self.gaussian_temperature = gamma, gaussian_temperature
        self.mixture, self.mixture_weight = mixture, mixture_weight
        if mixture == "concatenation" and kwargs.get("projection_dim") is None:
            self.projection_dim *= 2

    def logits(self, z1: Tensor, z2: Tensor) -> Tensor:
        return self._logits_among(stack_views(z1, z2))

    def contrast(
        self, z1: Tensor, z2: Tensor, mask: Tensor | None = None, anchors: Tensor | None = None
    ) -> Tensor:
        if self.mixture in ("none", "kernel_sum"):
            return super().contrast(z1, z2, mask, anchors)
        kernels = self._both_kernels(stack_views(z1, z2))
        return self._mixed(*(info_nce(logits, mask, anchors) for logits in kernels))

    def many_view_objective(self, views: Tensor) -> Tensor:
        points, count = unit(views.flatten(0, 1)), len(views)
        if self.mixture in ("none", "kernel_sum"):
            return many_view_info_nce(self._logits_among(points), count)
        kernels = self._both_kernels(points)
        return self._mixed(*(many_view_info_nce(logits, count) for logits in kernels))

    def _mixed(self, first: Tensor, gaussian: Tensor) -> Tensor:
        return self.mixture_weight * first + (1 - self.mixture_weight) * gaussian

    def _logits_among(self, views: Tensor) -> Tensor:
        if self.mixture == "none":
            return kernel_logits(views, self.temperature, self.gamma)
        return add_kernels(*self._both_kernels(views), self.mixture_weight)

    def _both_kernels(self, views: Tensor) -> tuple[Tensor, Tensor]:
        # As in the authors' code, the halves are not normalised again.
        first, second = views.chunk(2, dim=1) if self.mixture == "concatenation" else (views, views)
        return (
            kernel_logits(first, self.temperature, self.gamma),
            kernel_logits(second, self.gaussian_temperature or self.temperature, 2.0),
        )
