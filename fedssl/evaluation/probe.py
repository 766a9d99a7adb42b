"""Fits the linear probe: multinomial logistic regression on frozen features, to convergence."""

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

# Maps a solution to its mean cross-entropy, and to the gradient of that.
LossAndGradient = Callable[[Tensor], tuple[Tensor, Tensor]]


class Probe(nn.Module):
    """A linear classifier that maps N x D features to N x classes logits.

    Args:
        mean: The D means that it takes off the features.
        std: The D standard deviations that it then divides them by.
        weight: The D x classes weights.
        bias: The bias of each class.
    """

    def __init__(self, mean: Tensor, std: Tensor, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.mean, self.std = mean, std
        self.weight, self.bias = (nn.Parameter(t, requires_grad=False) for t in (weight, bias))

    def forward(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, (features - self.mean) / self.std, self.weight)


class WhitenedSolver:
    """Solves an L2-penalised logistic regression by L-BFGS, on whitened features.

    Whitening keeps the optimum, and takes several times fewer iterations. A *solution* is a (D + 1)
    x classes matrix. Its first D rows multiply `features @ basis`, and its last a constant input,
    which is not penalised.

    Args:
        correlation: The D x D correlation matrix of the features.
        classes: The number of classes.
        l2: The penalty on the weights of the standardised features.

    Attributes:
        basis: The D x D map from standardised to whitened features.
        constant: The value of the constant input.
    """

    def __init__(self, correlation: Tensor, classes: int, l2: float) -> None:
        eigenvalues, eigenvectors = torch.linalg.eigh(correlation)
        scales = (eigenvalues.clamp(min=0) / classes + l2 + 1e-6).rsqrt()
        self.basis, self.constant = eigenvectors * scales, classes**0.5
        self._penalty = F.pad(l2 * scales.square(), (0, 1))[:, None]

    def minimise(self, loss_and_gradient: LossAndGradient, columns: int, **limits: Any) -> Tensor:
        """Returns the float64 solution that minimises the cross-entropy + l2 / 2 * |weight|^2.

        Its `grad` holds the last gradient.

        Args:
            loss_and_gradient: A function from a solution to its mean cross-entropy and the gradient
                of that, both without the penalty.
            columns: The number of columns of the solution, one for each class.
            **limits: Options of `torch.optim.LBFGS`, such as `max_iter`.
        """
        solution = torch.zeros(len(self._penalty), columns, dtype=torch.float64)

        def objective() -> Tensor:
            loss, gradient = loss_and_gradient(solution)
            solution.grad = (gradient + self._penalty * solution).contiguous()
            return loss + (self._penalty * solution.square()).sum() / 2

        optimizer = torch.optim.LBFGS(
            [solution], history_size=20, line_search_fn="strong_wolfe", **limits
        )
        optimizer.step(objective)
        return solution


@torch.no_grad()
def fit_probe(features: Tensor, labels: Tensor, classes: int, l2: float) -> Probe:
    """Returns the probe that minimises the mean cross-entropy + l2 / 2 * |weight|^2.

    The N x D features are standardised first, and the bias is not penalised.
    """
    std, mean = torch.std_mean(features, dim=0, correction=0)
    std = std.masked_fill(std <= 1e-6 * mean.abs() + 1e-12, 1.0)  # constant up to rounding
    inputs = (features - mean) / std
    solver = WhitenedSolver(host_float64(inputs.T @ inputs) / len(inputs), classes, l2)
    basis = to_device(solver.basis.float(), inputs.device)
    inputs = F.pad(inputs @ basis, (0, 1), value=solver.constant)
    rows = torch.arange(len(labels), device=labels.device)

    def loss_and_gradient(solution: Tensor) -> tuple[Tensor, Tensor]:

        log_probabilities = (inputs @ to_device(solution.float(), inputs.device)).log_softmax(dim=1)
        of_labels = log_probabilities[rows, labels]
        residuals = log_probabilities.exp_()
        residuals[rows, labels] -= 1
        # Reading from a GPU makes it wait, so the loss and the gradient are read in one piece.
        both = torch.cat([of_labels, (residuals.T @ inputs).T.flatten()]).cpu()
        loss = -both[: len(labels)].mean(dtype=torch.float64)
        return loss, both[len(labels) :].view_as(solution) / len(labels)

    tolerances = {"tolerance_grad": _GRADIENT_TOLERANCE, "tolerance_change": 1e-10}
    solution = solver.minimise(loss_and_gradient, classes, max_iter=_MAX_ITERATIONS, **tolerances)
    assert solution.grad is not None
    if solution.grad.abs().max() > 100 * _GRADIENT_TOLERANCE:
        warnings.warn("the linear probe did not converge: raise --probe.l2", stacklevel=3)
    solution = to_device(solution.float(), inputs.device)
    return Probe(mean, std, basis @ solution[:-1], solver.constant * solution[-1])


def top_k_accuracy(scores: Tensor, labels: Tensor, k: int = 1) -> float:
    """Returns the share of the N x classes rows whose label is among their k highest scores."""
    classes = scores.shape[1]
    return multiclass_accuracy(scores, labels, classes, average="micro", top_k=k).item()
