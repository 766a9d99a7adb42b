"""The linear probe: multinomial logistic regression on frozen features, solved to convergence."""

import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.runtime.devices import host_float64, to_device

_GRADIENT_TOLERANCE = 1e-5
_MAX_ITERATIONS = 2000


@dataclass(frozen=True)
class Probe:
    """A linear classifier on standardised features."""

    mean: Tensor
    std: Tensor
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, (features - self.mean) / self.std, self.weight)


@torch.no_grad()
def fit_probe(features: Tensor, labels: Tensor, classes: int, l2: float) -> Probe:
    """Minimise mean cross-entropy + l2 / 2 x |weight|^2 with L-BFGS. The bias is not penalised."""
    std, mean = torch.std_mean(features, dim=0, correction=0)
    std = std.masked_fill(std <= 1e-6 * mean.abs() + 1e-12, 1.0)  # constant up to rounding
    inputs = (features - mean) / std
    # Solving in a whitened basis keeps the optimum, and takes several times fewer iterations.
    variances, axes = torch.linalg.eigh(host_float64(inputs.T @ inputs) / len(inputs))
    scales = (variances.clamp(min=0) / classes + l2 + 1e-6).rsqrt()
    basis = to_device((axes * scales).float(), inputs.device)
    inputs = F.pad(inputs @ basis, (0, 1), value=classes**0.5)
    penalty = F.pad(l2 * scales.square(), (0, 1))[:, None]
    solution = to_device(_minimise(inputs, labels, classes, penalty).float(), inputs.device)
    return Probe(mean, std, basis @ solution[:-1], classes**0.5 * solution[-1])


def _minimise(inputs: Tensor, labels: Tensor, classes: int, penalty: Tensor) -> Tensor:
    """L-BFGS decides on the host, in float64, so the device is read once for each objective."""
    solution = torch.zeros(inputs.shape[1], classes, dtype=torch.float64)
    rows = torch.arange(len(labels), device=labels.device)

    def objective() -> Tensor:
        log_probabilities = (inputs @ to_device(solution.float(), inputs.device)).log_softmax(dim=1)
        of_labels = log_probabilities[rows, labels]
        residuals = log_probabilities.exp_()
        residuals[rows, labels] -= 1
        both = torch.cat([of_labels, (residuals.T @ inputs).T.flatten()]).cpu()
        loss = -both[: len(labels)].mean(dtype=torch.float64)
        solution.grad = both[len(labels) :].view_as(solution) / len(labels) + penalty * solution
        return loss + (penalty * solution.square()).sum() / 2

    torch.optim.LBFGS(
        [solution],
        max_iter=_MAX_ITERATIONS,
        tolerance_grad=_GRADIENT_TOLERANCE,
        tolerance_change=1e-10,
        history_size=20,
        line_search_fn="strong_wolfe",
    ).step(objective)
    assert solution.grad is not None
    if solution.grad.abs().max() > 100 * _GRADIENT_TOLERANCE:
        warnings.warn("the linear probe did not converge: raise --probe.l2", stacklevel=3)
    return solution
