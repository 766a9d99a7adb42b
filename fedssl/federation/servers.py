"""The server's step: an optimiser whose gradient is the negated mean update (arXiv 2003.00295)."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

import torch
from torch import nn
from torch.optim import Optimizer

from fedssl.options.declaring import Configurable
from fedssl.options.limits import BelowOne, NonNegative, Positive, Range
from fedssl.options.marks import Needs
from fedssl.runtime.schedules import Progress, Schedule, rate_factor


class Server(Configurable):
    """A server optimiser and its schedule. Subclasses override `optimizer`.

    Args:
        lr: The server's learning rate.
        schedule: How that rate falls over the rounds.
        warmup: Rounds over which it first rises.
        hold: The share of the later rounds for which it stays at its height, before it falls.
    """

    flag_prefix = "server."

    def __init__(
        self,
        lr: Annotated[float, Range(at_least=0, at_most=1e30)] = 1.0,
        *,
        schedule: Schedule = "constant",
        warmup: NonNegative[int] = 0,
        hold: Annotated[BelowOne[float], Needs("server.schedule", "cosine", "linear")] = 0.0,
    ) -> None:
        self.lr, self.schedule, self.warmup, self.hold = lr, schedule, warmup, hold

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        raise NotImplementedError(f"{type(self).__name__} must override optimizer")

    @property
    def only_averages(self) -> bool:
        return type(self) is FedAvg and (self.lr, self.schedule, self.warmup) == (1, "constant", 0)

    def rate(self, progress: Progress) -> float:
        return self.lr * rate_factor(self.schedule, progress, self.warmup, self.hold)


class FedAvg(Server):
    """w += lr x update."""

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        return torch.optim.SGD(parameters, self.lr)


class FedAvgM(Server):
    """m = momentum x m + update; w += lr x m.

    Args:
        momentum: The share of the past step that is kept.
    """

    def __init__(self, lr: float = 1.0, momentum: BelowOne[float] = 0.9, **kwargs: Any) -> None:
        super().__init__(lr=lr, **kwargs)
        self.momentum = momentum

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        return torch.optim.SGD(parameters, self.lr, self.momentum)


class FedAdam(Server):
    """torch's Adam, which corrects the bias of its moments; Reddi et al. do not.

    Args:
        beta1: Decay of the mean of updates.
        beta2: Decay of the mean of their squares.
        eps: Added to the root of that mean.
    """

    def __init__(
        self,
        lr: float = 1e-3,
        beta1: BelowOne[float] = 0.9,
        beta2: BelowOne[float] = 0.999,
        eps: Positive[float] = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr=lr, **kwargs)
        self.betas, self.eps = (float(beta1), float(beta2)), eps

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        return torch.optim.Adam(parameters, self.lr, self.betas, self.eps)


class FedYogi(FedAdam):
    """Like Adam, but the second moment moves by bounded steps, and no bias is corrected."""

    def __init__(
        self,
        lr: float = 1e-2,
        beta1: float = 0.9,
        beta2: float = 0.99,
        eps: float = 1e-3,
        **kwargs: Any,
    ) -> None:
        super().__init__(lr=lr, beta1=beta1, beta2=beta2, eps=eps, **kwargs)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        return Yogi(parameters, {"lr": self.lr, "betas": self.betas, "eps": self.eps})


class FedAdagrad(Server):
    """v += update^2; w += lr x update / (sqrt(v) + eps).

    Args:
        eps: Added to the root of the sum of squares.
    """

    def __init__(self, lr: float = 1e-2, eps: Positive[float] = 1e-3, **kwargs: Any) -> None:
        super().__init__(lr=lr, **kwargs)
        self.eps = eps

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        return torch.optim.Adagrad(parameters, self.lr, eps=self.eps)


class Yogi(Optimizer):
    """The optimiser of `FedYogi`, which torch lacks. Both moments start at zero."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            moved = [p for p in group["params"] if p.grad is not None]
            if not moved:
                continue
            for new in (p for p in moved if not self.state[p]):
                self.state[new].update(m=torch.zeros_like(new), v=torch.zeros_like(new))
            m, v = ([self.state[p][moment] for p in moved] for moment in "mv")
            gradients = [p.grad for p in moved]
            squares = torch._foreach_mul(gradients, gradients)
            torch._foreach_lerp_(m, gradients, 1 - beta1)
            signs = torch._foreach_sign(torch._foreach_sub(v, squares))
            torch._foreach_addcmul_(v, squares, signs, beta2 - 1)
            roots = torch._foreach_add(torch._foreach_sqrt(v), group["eps"])
            torch._foreach_addcdiv_(moved, m, roots, -group["lr"])
        return loss
