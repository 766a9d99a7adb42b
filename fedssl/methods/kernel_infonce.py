"""Kernel-InfoNCE, which replaces SimCLR's cosine by a kernel of the distance."""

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
    """SimCLR with an exponential kernel (Tan et al., arXiv 2303.15103).

    The logit of two projections is -distance^gamma / temperature, with the distance taken on the
    unit sphere. This first kernel can be mixed with a Gaussian one.

    Args:
        temperature: Divides the logits. If it is scheduled or learned, this is its first value.
        gamma: The exponent of the distance. 1 gives the Laplacian kernel, and 2 the Gaussian.
        mixture: How a Gaussian kernel is mixed in. loss_sum adds the two losses, as the authors'
            code does. kernel_sum adds the two kernels, as their paper does. concatenation gives
            each kernel half of the projection.
        mixture_weight: The weight of the first kernel. The Gaussian gets 1 minus this.
        gaussian_temperature: The temperature of the Gaussian. By default it is the first kernel's.

    Example:
        >>> import fedssl
        >>> method = fedssl.KernelInfoNCE(encoder="tiny_cnn", gamma=0.5, mixture="loss_sum")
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
        """Returns the weighted mean of the first kernel's loss and the Gaussian's."""
        return self.mixture_weight * first + (1 - self.mixture_weight) * gaussian

    def _logits_among(self, views: Tensor) -> Tensor:
        """Returns the M x M logits among M x D projections of unit length."""
        if self.mixture == "none":
            return kernel_logits(views, self.temperature, self.gamma)
        return add_kernels(*self._both_kernels(views), self.mixture_weight)

    def _both_kernels(self, views: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the M x M logits of the first kernel, and those of the Gaussian."""
        # As in the authors' code, the halves are not normalised again.
        first, second = views.chunk(2, dim=1) if self.mixture == "concatenation" else (views, views)
        return (
            kernel_logits(first, self.temperature, self.gamma),
            kernel_logits(second, self.gaussian_temperature or self.temperature, 2.0),
        )
