"""MoCo (arXiv 1911.05722), with the kernels of arXiv 2303.15103 as an option."""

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
    """Each view must pick out the target's key of the other view among a queue of older keys.

    Each visit fills the queue with the keys of its first batch, as stale ones cause a collapse.

    Args:
        temperature: Divides the logits.
        queue_size: How many keys the queue holds.
        gamma: If set, the logits are -distance^gamma in place of the cosine and, as in the
            kernel paper's code, the denominator holds only the queue.
        mixture_weight: The share of that kernel's loss; a Gaussian's has the rest.
        gaussian_temperature: The Gaussian's own temperature.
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
        return self.queue

    def contrast(self, queries: Tensor, keys: Tensor, negatives: Tensor) -> Tensor:
        """The mean loss of unit queries, each with its positive key in the same row."""
        if self.gamma is None:
            positives = (queries * keys).sum(dim=1)
            cosines = torch.cat([positives[:, None], queries @ negatives.T], dim=1)
            return -(cosines / self.temperature).log_softmax(dim=1)[:, 0].mean()

        def with_kernel(temperature: float, gamma: float) -> Tensor:
            logits = kernel_logits(queries, temperature, gamma, torch.cat([keys, negatives]))
            return (logits[:, len(keys) :].logsumexp(dim=1) - logits.diagonal()).mean()

        loss, share = with_kernel(self.temperature, self.gamma), self.mixture_weight
        if share == 1:
            return loss
        return share * loss + (1 - share) * with_kernel(self.gaussian_temperature, 2.0)

    @torch.no_grad()
    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if self.global_step == 0:
            keys = unit(self.target(batch.views[0]))
            self.queue.copy_(keys.repeat(self.queue_size // len(keys) + 1, 1)[: self.queue_size])

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        self.queue.copy_(torch.cat([self.queue, unit(self.target_outputs)])[-self.queue_size :])
