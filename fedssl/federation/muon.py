"""A server that orthogonalises each layer's step, after Muon (arXiv 2502.16982)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedssl.federation.servers import FedAdam
from fedssl.options.limits import Range

# Five steps of this quintic take all but the smallest singular values to between 0.68 and 1.21.
_QUINTIC = 3.4445, -4.7750, 2.0315
# A Gram matrix's rounding grows twelvefold with each step, so it is made anew after three.
_STAGES = 3, 2
# The root mean square of a typical Adam step at rate 1, so that one rate serves both.
_ADAM_SIZE = 0.2


class FedMuon(FedAdam):
    """Steps with Muon, which orthogonalises the step of each weight matrix (arXiv 2502.16982).

    Each matrix or convolution moves about equally far along every singular direction of its
    Nesterov momentum. The few directions that dominate a contrastive gradient then no longer crowd
    out the rest. Biases and the parameters of normalisation layers take Adam's step.

    Args:
        weight_decay: Each round shrinks the matrices and convolutions by this times the rate.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(method, data, partition=clients, server=fedssl.FedMuon())
    """

    def __init__(self, lr: float = 1e-2, weight_decay: float = 0.0, **kwargs: Any) -> None:
        super().__init__(lr=lr, **kwargs)
        Range(at_least=0, below=1 / (lr or 1)).check("server.weight_decay", weight_decay)
        self.weight_decay = weight_decay

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        defaults = {"lr": self.lr, "betas": self.betas, "eps": self.eps}
        return Muon(parameters, defaults, self.weight_decay)


class Muon(Optimizer):
    """The optimiser of `FedMuon`: Muon for matrices and convolutions, and Adam for the rest.

    torch's own Muon takes only matrices, and works in bf16, which most CPUs only emulate.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], defaults: dict[str, Any], weight_decay: float
    ) -> None:
        super().__init__(parameters, defaults)
        self.weight_decay = weight_decay

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if matrices := [p for p in parameters if p.ndim > 1]:
                self._step_matrices(matrices, group)
            if vectors := [p for p in parameters if p.ndim <= 1]:
                self._step_vectors(vectors, group)
        return loss

    def _step_matrices(self, matrices: list[Any], group: dict[str, Any]) -> None:
        """Takes Muon's step, with each convolution flattened to a row for each output channel."""
        for new in (p for p in matrices if not self.state[p]):
            self.state[new].update(m=torch.zeros_like(new.grad))
        beta, rate = group["betas"][0], group["lr"]
        gradients, momenta = [p.grad for p in matrices], [self.state[p]["m"] for p in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - beta)
        if self.weight_decay:
            torch._foreach_mul_(matrices, 1 - rate * self.weight_decay)
        for p, nesterov in zip(
            matrices, torch._foreach_lerp(gradients, momenta, beta), strict=True
        ):
            step = orthogonalised(nesterov.flatten(1))
            p.add_(step.reshape_as(p), alpha=-rate * _ADAM_SIZE * max(step.shape) ** 0.5)

    def _step_vectors(self, vectors: list[Any], group: dict[str, Any]) -> None:
        """Takes Adam's step."""
        for new in (p for p in vectors if not self.state[p]):
            self.state[new].update(step=0, m=torch.zeros_like(new), v=torch.zeros_like(new))
        (beta1, beta2), states = group["betas"], [self.state[p] for p in vectors]
        for state in states:
            state["step"] += 1
        gradients, steps = [p.grad for p in vectors], [state["step"] for state in states]
        m, v = [state["m"] for state in states], [state["v"] for state in states]
        torch._foreach_lerp_(m, gradients, 1 - beta1)
        torch._foreach_lerp_(v, torch._foreach_mul(gradients, gradients), 1 - beta2)
        denominators = torch._foreach_sqrt(
            torch._foreach_div(v, [1 - beta2**step for step in steps])
        )
        torch._foreach_add_(denominators, group["eps"])
        rates = [-group["lr"] / (1 - beta1**step) for step in steps]
        torch._foreach_addcdiv_(vectors, m, denominators, rates)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Returns a matrix with the same singular vectors, and singular values near 1.

    It takes five steps of the Newton-Schulz iteration.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    is_wide = matrix.shape[1] > 2 * len(matrix)
    stages = _STAGES if is_wide else (1,) * sum(_STAGES)
    for steps in stages:
        matrix = _factor_of_steps(matrix @ matrix.T, steps) @ matrix
    return matrix


def _factor_of_steps(gram: Tensor, steps: int) -> Tensor:
    """Returns the factor that `steps` iterations multiply a matrix by, from its Gram matrix.

    For a wide matrix, these square products cost far less than products with the matrix itself.
    """
    a, b, c = _QUINTIC
    factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal().add_(a)
    if steps == 1:
        return factor
    return _factor_of_steps(factor @ gram @ factor, steps - 1) @ factor
