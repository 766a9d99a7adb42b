"""A server that orthogonalises each layer's step, after Muon (arXiv 2502.16982)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedssl.federation.servers import FedAdam

# Five steps of this quintic take all but the smallest singular values to between 0.68 and 1.21.
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# The root mean square of a typical Adam step at rate 1, so that one rate serves both.
_ADAM_SIZE = 0.2


class FedMuon(FedAdam):
    """Each matrix or convolution moves equally far in every direction of its Nesterov momentum.

    The few directions that dominate a contrastive gradient then no longer crowd out the rest.
    Biases and norms take Adam's step.
    """

    def __init__(self, lr: float = 1e-2, **kwargs: Any) -> None:
        super().__init__(lr=lr, **kwargs)

    def optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        return Muon(parameters, {"lr": self.lr, "betas": self.betas, "eps": self.eps})


class Muon(Optimizer):
    """torch's own takes only matrices, and works in bf16, which most CPUs only emulate."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                direction = _matrix_step if parameter.ndim > 1 else _adam_step
                step = direction(parameter.grad, self.state[parameter], group)
                parameter.add_(step, alpha=-group["lr"])
        return loss


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


def _matrix_step(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    beta = group["betas"][0]
    if not state:
        state.update(m=torch.zeros_like(gradient))
    ahead = gradient.lerp(state["m"].lerp_(gradient, 1 - beta), beta).flatten(1)
    return orthogonalised(ahead).reshape_as(gradient) * (_ADAM_SIZE * max(ahead.shape) ** 0.5)


def _adam_step(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    beta1, beta2 = group["betas"]
    if not state:
        state.update(step=0, m=torch.zeros_like(gradient), v=torch.zeros_like(gradient))
    state["step"] += 1
    m = state["m"].lerp_(gradient, 1 - beta1) / (1 - beta1 ** state["step"])
    v = state["v"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2 ** state["step"])
    return m / (v.sqrt() + group["eps"])
