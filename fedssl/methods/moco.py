"""MoCo, which contrasts each view with a queue of earlier keys."""

from typing import Annotated, Any

import torch
from torch import Tensor

from fedssl.data import Batch, DataSpec
from fedssl.errors import UsageError
from fedssl.losses.kernels import kernel_logits
from fedssl.losses.numerics import unit
from fedssl.methods.memory import check_memory
from fedssl.methods.momentum import MomentumMethod
from fedssl.options.limits import Positive, Range, Share
from fedssl.options.marks import Needs


class MoCo(MomentumMethod):
    """Momentum Contrast (He et al., arXiv 1911.05722).

    A query is a view's projection, and its key is the target network's projection of the image's
    other view. Each of the 2N queries must pick out its key from a queue of earlier keys. Each
    client keeps its own queue. In each round, a client first fills it with the keys of its first
    batch, because stale keys can make the projections collapse.

    Args:
        temperature: Divides the logits.
        queue_size: How many keys the queue holds.
        gamma: If it is set, the logits are -distance^gamma in place of the cosine, and the
            denominator holds only the queue, as in the code of arXiv 2303.15103.
        mixture_weight: The weight of the loss with that kernel. The loss with a Gaussian kernel
            gets 1 minus this.
        gaussian_temperature: The temperature of that Gaussian.

    Example:
        >>> import fedssl
        >>> method = fedssl.MoCo(encoder="tiny_cnn", queue_size=1024)
    """

    client_local = ("target", "queue")
    queue: Tensor

    def __init__(
        self,
        temperature: Positive[float] = 0.2,
        queue_size: Annotated[int, Range(at_least=1, at_most=2**20)] = 4096,
        gamma: Positive[float | None] = None,
        mixture_weight: Share[float] = 1.0,
        gaussian_temperature: Annotated[
            Positive[float], Needs("method.mixture_weight", other_than=(1,))
        ] = 0.3,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if gamma is None and mixture_weight < 1:
            raise UsageError("--method.mixture_weight mixes two kernels: set --method.gamma too")
        check_memory("method.queue_size", 3 * queue_size * self.projection_dim)
        self.temperature, self.queue_size, self.gamma = temperature, queue_size, gamma
        self.mixture_weight, self.gaussian_temperature = mixture_weight, gaussian_temperature

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        self.register_buffer("queue", unit(torch.randn(self.queue_size, self.projection_dim)))

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        keys = unit(self.target_outputs).roll(len(z1), dims=0)
        return self.contrast(unit(torch.cat([z1, z2])), keys, self.negatives())

    def negatives(self) -> Tensor:
        """Returns the K x D keys that every query is contrasted with. A subclass may add some."""
        return self.queue

    def contrast(self, queries: Tensor, keys: Tensor, negatives: Tensor) -> Tensor:
        """Returns the mean InfoNCE loss of the queries. All rows must have unit length.

        Args:
            queries: M x D projections.
            keys: M x D positives, each in the row of its query.
            negatives: K x D negatives, which all queries share.
        """
        if self.gamma is None:
            positives = (queries * keys).sum(dim=1)
            cosines = torch.cat([positives[:, None], queries @ negatives.T], dim=1)
            return -(cosines / self.temperature).log_softmax(dim=1)[:, 0].mean()

        def with_kernel(temperature: float, gamma: float) -> Tensor:
            logits = kernel_logits(queries, temperature, gamma, torch.cat([keys, negatives]))
            return (logits[:, len(keys) :].logsumexp(dim=1) - logits.diagonal()).mean()

        loss, weight = with_kernel(self.temperature, self.gamma), self.mixture_weight
        if weight == 1:
            return loss
        return weight * loss + (1 - weight) * with_kernel(self.gaussian_temperature, 2.0)

    @torch.no_grad()
    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Fills the queue with repeats of the keys of the fit's first batch."""
        if self.global_step == 0:
            keys = unit(self.target(batch.views[0]))
            self.queue.copy_(keys.repeat(self.queue_size // len(keys) + 1, 1)[: self.queue_size])

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        """Moves the target network, and replaces the oldest keys of the queue by this batch's."""
        super().on_train_batch_end(outputs, batch, batch_idx)
        self.queue.copy_(torch.cat([self.queue, unit(self.target_outputs)])[-self.queue_size :])
