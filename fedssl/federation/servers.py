"""The server's optimisers, whose gradient is the negated mean update (arXiv 2003.00295).

In their formulas, w is the global weights, and the update is the change that the round asks for.
"""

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
    """The step that the server takes after each round, and the base class of all such steps.

    The algorithm combines the clients' updates into one change. The server gives the negated change
    to a torch optimiser as the gradient of the trained parameters (arXiv 2003.00295). Buffers, such
    as BatchNorm's statistics, never pass through it.

    A subclass overrides `optimizer`, and may override `rate`. Its typed arguments become flags
    under `--server.`. It runs only at the server, and its optimiser's state is saved in
    checkpoints.

    Args:
        lr: The server's learning rate.
        schedule: How that rate falls over the rounds.
        warmup: Rounds over which it first rises.
        hold: The share of the later rounds for which it stays at its height, before it falls.

    Example:
        >>> import torch
        >>> import fedssl
        >>> class FedRMSprop(fedssl.Server):
        ...     def optimizer(self, parameters):
        ...         return torch.optim.RMSprop(parameters, self.lr)
        >>> server = FedRMSprop(lr=0.001, schedule="cosine")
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
        """Returns a torch optimiser for the global model's trained parameters.

        It is called once, when training starts or resumes. Before each step, the `lr` of all its
        groups is set to `rate`. A parameter that the round has no change for has a `grad` of None.
        """
        raise NotImplementedError(f"{type(self).__name__} must override optimizer")

    @property
    def only_averages(self) -> bool:
        """Whether the step just adds the mean update, as `FedAvg` does at a constant rate of 1."""
        return type(self) is FedAvg and (self.lr, self.schedule, self.warmup) == (1, "constant", 0)

    def rate(self, progress: Progress) -> float:
        """Returns the learning rate for the round after `progress.done` finished ones."""
        return self.lr * rate_factor(self.schedule, progress, self.warmup, self.hold)


class FedAvg(Server):
    """Adds the update to the weights: w += lr x update (arXiv 1602.05629).

    At the default rate of 1, the new weights are the mean of the clients'.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(method, data, partition=clients, server=fedssl.FedAvg())
    """

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        return torch.optim.SGD(parameters, self.lr)


class FedAvgM(Server):
    """Steps with momentum: m = momentum x m + update, and w += lr x m (arXiv 1909.06335).

    Args:
        momentum: The share of the past step that is kept.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, server=fedssl.FedAvgM(momentum=0.5)
        ... )
    """

    def __init__(self, lr: float = 1.0, momentum: BelowOne[float] = 0.9, **kwargs: Any) -> None:
        super().__init__(lr=lr, **kwargs)
        self.momentum = momentum

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        return torch.optim.SGD(parameters, self.lr, self.momentum)


class FedAdam(Server):
    """Steps with Adam (arXiv 2003.00295).

    This is torch's Adam, which corrects the bias of its moments. The paper's does not.

    Args:
        beta1: The decay of the running mean of the updates.
        beta2: The decay of the running mean of their squares.
        eps: Added to the square root of that mean.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, server=fedssl.FedAdam(lr=0.003)
        ... )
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
    """Steps with Yogi (arXiv 2003.00295).

    It is like Adam, but its second moment moves by bounded steps, and it corrects no bias.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(method, data, partition=clients, server=fedssl.FedYogi())
    """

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
    """Steps with Adagrad (arXiv 2003.00295).

    That is v += update², and w += lr x update / (sqrt(v) + eps).

    Args:
        eps: Added to the square root of the sum of squares.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, server=fedssl.FedAdagrad()
        ... )
    """

    def __init__(self, lr: float = 1e-2, eps: Positive[float] = 1e-3, **kwargs: Any) -> None:
        super().__init__(lr=lr, **kwargs)
        self.eps = eps

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        return torch.optim.Adagrad(parameters, self.lr, eps=self.eps)


class Yogi(Optimizer):
    """The optimiser of `FedYogi`, which torch lacks.

    With g the gradient, m = beta1 m + (1 - beta1) g and v -= (1 - beta2) g² sign(v - g²). Both
    start at zero, and w -= lr m / (sqrt(v) + eps).
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            parameters = [p for p in group["params"] if p.grad is not None]
            if not parameters:
                continue
            for new in (p for p in parameters if not self.state[p]):
                self.state[new].update(m=torch.zeros_like(new), v=torch.zeros_like(new))
            m, v = (
                [self.state[p]["m"] for p in parameters],
                [self.state[p]["v"] for p in parameters],
            )
            gradients = [p.grad for p in parameters]
            squares = torch._foreach_mul(gradients, gradients)
            torch._foreach_lerp_(m, gradients, 1 - beta1)
            signs = torch._foreach_sign(torch._foreach_sub(v, squares))
            torch._foreach_addcmul_(v, squares, signs, beta2 - 1)
            denominators = torch._foreach_add(torch._foreach_sqrt(v), group["eps"])
            torch._foreach_addcdiv_(parameters, m, denominators, -group["lr"])
        return loss
