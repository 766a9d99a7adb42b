"""Multinomial logistic regression by L-BFGS, on standardised features wherever they are."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The mean cross-entropy of a solution, and its gradient.
Slope = Callable[[Tensor], tuple[Tensor, Tensor]]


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
