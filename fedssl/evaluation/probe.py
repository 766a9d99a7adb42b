"""The linear probe: multinomial logistic regression on frozen features, solved to convergence."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_accuracy

from fedssl.runtime.devices import host_float64, to_device

_GRADIENT_TOLERANCE = 1e-5
_MAX_ITERATIONS = 2000

# The mean cross-entropy of a solution, and its gradient.
Slope = Callable[[Tensor], tuple[Tensor, Tensor]]


class Probe(nn.Module):
    """A linear classifier on standardised features."""

    def __init__(self, mean: Tensor, std: Tensor, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.mean, self.std = mean, std
        self.weight, self.bias = (nn.Parameter(t, requires_grad=False) for t in (weight, bias))

    def forward(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, (features - self.mean) / self.std, self.weight)


class Whitened:
    """Solving in this basis keeps the optimum, and takes several times fewer iterations.

    A solution has a column for each class. Its rows go with the `basis`, and its last with a
    constant input of `constant`, which is not penalised.
    """

    def __init__(self, correlation: Tensor, classes: int, l2: float) -> None:
        variances, axes = torch.linalg.eigh(correlation)
        scales = (variances.clamp(min=0) / classes + l2 + 1e-6).rsqrt()
        self.basis, self.constant = axes * scales, classes**0.5
        self._penalty = F.pad(l2 * scales.square(), (0, 1))[:, None]

    def minimise(self, slope: Slope, columns: int, **limits: Any) -> Tensor:
        """The cross-entropy + l2 / 2 x |weight|^2, in float64. `grad` has the last gradient."""
        solution = torch.zeros(len(self._penalty), columns, dtype=torch.float64)

        def objective() -> Tensor:
            loss, gradient = slope(solution)
            solution.grad = (gradient + self._penalty * solution).contiguous()
            return loss + (self._penalty * solution.square()).sum() / 2

        search = torch.optim.LBFGS(
            [solution], history_size=20, line_search_fn="strong_wolfe", **limits
        )
        search.step(objective)
        return solution


@torch.no_grad()
def fit_probe(features: Tensor, labels: Tensor, classes: int, l2: float) -> Probe:
    """Minimise mean cross-entropy + l2 / 2 x |weight|^2 with L-BFGS. The bias is not penalised."""
    std, mean = torch.std_mean(features, dim=0, correction=0)
    std = std.masked_fill(std <= 1e-6 * mean.abs() + 1e-12, 1.0)  # constant up to rounding
    inputs = (features - mean) / std
    space = Whitened(host_float64(inputs.T @ inputs) / len(inputs), classes, l2)
    basis = to_device(space.basis.float(), inputs.device)
    inputs = F.pad(inputs @ basis, (0, 1), value=space.constant)
    rows = torch.arange(len(labels), device=labels.device)

    def slope(solution: Tensor) -> tuple[Tensor, Tensor]:
        """L-BFGS decides on the host, so the device is read once for each objective."""
        log_probabilities = (inputs @ to_device(solution.float(), inputs.device)).log_softmax(dim=1)
        of_labels = log_probabilities[rows, labels]
        residuals = log_probabilities.exp_()
        residuals[rows, labels] -= 1
        both = torch.cat([of_labels, (residuals.T @ inputs).T.flatten()]).cpu()
        loss = -both[: len(labels)].mean(dtype=torch.float64)
        return loss, both[len(labels) :].view_as(solution) / len(labels)

    tolerances = {"tolerance_grad": _GRADIENT_TOLERANCE, "tolerance_change": 1e-10}
    solution = space.minimise(slope, classes, max_iter=_MAX_ITERATIONS, **tolerances)
    assert solution.grad is not None
    if solution.grad.abs().max() > 100 * _GRADIENT_TOLERANCE:
        warnings.warn("the linear probe did not converge: raise --probe.l2", stacklevel=3)
    solution = to_device(solution.float(), inputs.device)
    return Probe(mean, std, basis @ solution[:-1], space.constant * solution[-1])


def top_k_accuracy(scores: Tensor, labels: Tensor, k: int = 1) -> float:
    """The share of rows whose label is among their k highest scores."""
    classes = scores.shape[1]
    return multiclass_accuracy(scores, labels, classes, average="micro", top_k=k).item()
