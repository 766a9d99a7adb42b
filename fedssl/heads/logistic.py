"""Fits a logistic regression from the sites' summed gradients.

Each step takes one query to all sites. It beats ridge regression only with many labels.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.evaluation.probe import WhitenedSolver
from fedssl.heads.balancing import Balance
from fedssl.heads.class_losses import ABSENT_LOGIT, best_scale
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted, Head
from fedssl.heads.ridge import Ridge
from fedssl.heads.sums import Ask, Sums

# With fewer labelled groups for each feature, ridge regression was better on every set tried.
MIN_GROUPS_PER_FEATURE = 20
_L2 = 1e-3
# The logits are first shrunk by this, so that their best scale is within `losses_by_scale`'s grid.
_INITIAL_SCALE = 0.05


def logistic_if_better(
    fitted: Fitted, ridge: Ridge, balance: Balance, ask: Ask, steps: int
) -> Fitted:
    """Returns a logistic head if it gets more validation images right, and otherwise `fitted`.

    Args:
        fitted: The ridge head to beat. The result keeps its left-out loss.
        ridge: The regression behind `fitted`, whose covariance preconditions the steps.
        balance: The class weights.
        ask: Sends a query to all sites.
        steps: The largest number of gradients to ask for.
    """

    def validate(head: Head) -> Sums:
        return ask("validation", head._asdict() | balance.loss_args)

    head = _fit_logistic(ask, ridge, balance, steps)
    if balance.is_corrected:  # it was fitted to the real shares of the classes
        head = Head(head.weight, head.bias - balance.prior_shift)
    head = head.times(_INITIAL_SCALE)
    validation = validate(head)
    if validation["right"] <= validate(fitted.head)["right"]:
        return fitted
    head = head.times(best_scale(validation["losses"]).scale)
    return Fitted(head, fitted.loss, head._asdict() | balance.loss_args, moments=fitted.moments)


def logistic_gradient(examples: Examples, args: Sums) -> Sums:
    """Returns a chunk's summed cross-entropy as `loss`, and its gradient as `weight` and `bias`.

    Args:
        examples: A chunk of labelled images.
        args: The head's `weight` and `bias`, and the prior `mix`, which is 0 for a class without
            labels.
    """
    has_labels, weights = args["mix"] > 0, examples.weights
    log_probabilities = F.linear(examples.features, args["weight"], args["bias"]).log_softmax(dim=1)
    targets = examples.targets * has_labels
    # Jittered targets must add up to 1 again, or the errors below would not be the loss's gradient.
    targets = targets + (1 - targets.sum(1, keepdim=True)) / has_labels.sum() * has_labels
    errors = (log_probabilities.exp() - targets) * weights[:, None]
    loss = -weights @ (log_probabilities * targets).sum(1)
    return {"loss": loss, "weight": errors.T @ examples.features, "bias": errors.sum(0)}


def _fit_logistic(ask: Ask, ridge: Ridge, balance: Balance, steps: int) -> Head:
    """Returns the L2-regularised logistic head after at most `steps` gradients of L-BFGS.

    The objective is that of the linear probe. The features are whitened, so few steps are needed.
    """
    mean, covariance = ridge.mean, ridge.scatter / ridge.mass
    std = covariance.diagonal().clamp(min=0).sqrt()
    std = std.masked_fill(std < 1e-6, 1.0)
    solver = WhitenedSolver(covariance / std.outer(std), int(balance.has_labels.sum()), _L2)
    whitening = solver.basis / std[:, None]
    absent_logits = ABSENT_LOGIT * ~balance.has_labels
    step_numbers = itertools.count()

    def as_head(solution: Tensor) -> Head:
        """Turns (D + 1) x C coefficients of the whitened features into a head on the raw ones."""
        weight = (whitening @ solution[:-1]).T
        return Head(weight, absent_logits + solver.constant * solution[-1] - weight @ mean)

    def loss_and_gradient(solution: Tensor) -> tuple[Tensor, Tensor]:
        args = {"mix": balance.prior, "step": torch.tensor(next(step_numbers))}
        sums = ask("gradient", as_head(solution)._asdict() | balance.fit_args | args)
        weight_gradient = (sums["weight"] - sums["bias"].outer(mean)) @ whitening
        gradient = torch.cat([weight_gradient.T, solver.constant * sums["bias"][None]])
        return sums["loss"] / ridge.mass, gradient / ridge.mass

    classes = len(absent_logits)
    return as_head(solver.minimise(loss_and_gradient, classes, max_iter=steps, max_eval=steps))
