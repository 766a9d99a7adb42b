"""Sums patch tokens into a mean and a covariance, for the tasks of masks and defects."""

import torch
from torch import Tensor

from fedssl.heads.examples import Examples
from fedssl.heads.queries import check_arguments
from fedssl.heads.sums import Sums


class PatchMoments:
    """Accumulates the weighted sums of tokens, and optionally of their targets.

    The products are taken in float32 for speed, and added up in float64.

    Args:
        width: The number of features of a token, D.
        outputs: The number of targets of a token, C, or 0 if there are none.

    Attributes:
        sums: The weighted sums so far. `mass` sums the weights, `total` the tokens (D), and `gram`
            their outer products (D x D). With targets, `targets` sums those (C), and `sums` the
            targets times the tokens (C x D).
    """

    def __init__(self, width: int, outputs: int = 0) -> None:
        shapes = {"mass": (), "total": (width,), "gram": (width, width)}
        shapes |= {"targets": (outputs,), "sums": (outputs, width)} if outputs else {}
        self.sums = {
            name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()
        }

    def add(self, tokens: Tensor, weights: Tensor, targets: Tensor | None = None) -> None:
        """Adds P x D tokens with their P weights, and their P x C targets if there are any."""
        weighted = tokens * weights[:, None]
        self.sums["mass"] += weights.double().sum()
        self.sums["total"] += weighted.sum(dim=0)
        self.sums["gram"] += tokens.T @ weighted
        if targets is not None:
            self.sums["targets"] += weights @ targets
            self.sums["sums"] += targets.T @ weighted


def damped_covariance(sums: Sums, damping: float) -> tuple[Tensor, Tensor]:
    """Returns the mean, and the covariance plus `damping` x mean variance on its diagonal.

    `sums` needs the `mass`, `total` and `gram` of `PatchMoments.sums`.
    """
    mean = sums["total"] / sums["mass"]
    covariance = sums["gram"] / sums["mass"] - mean.outer(mean)
    covariance.diagonal().add_(damping * covariance.diagonal().mean().clamp(min=1e-4))
    return mean, covariance


def damped_whitening(sums: Sums, damping: float) -> tuple[Tensor, Tensor]:
    """Returns the mean, and the D x D matrix W for which `W.T @ damped_covariance @ W` is I."""
    mean, covariance = damped_covariance(sums, damping)
    identity = torch.eye(len(mean), dtype=mean.dtype)
    upper = torch.linalg.cholesky(covariance, upper=True)
    return mean, torch.linalg.solve_triangular(upper, identity, upper=True)


def check_token_width(
    examples: Examples, depths: tuple[float, ...], args: Sums, outputs: int
) -> None:
    """Raises `BadQuery` if the server's head or whitening does not fit the site's tokens.

    Args:
        examples: A batch of the site's images, whose patch tokens have W features each.
        depths: The blocks that the tokens come from, as shares of the encoder's depth.
        args: The tensors that the server sent. Any `weight` must be K x W, `bias` K, `mean` W and
            `whitening` W x W.
        outputs: The number of rows that the head must have, K.
    """
    assert examples.patches
    shapes = {"weight": "KW", "bias": "K", "mean": "W", "whitening": "WW"}
    sizes = {"K": outputs, "W": examples.patches.shape(depths)[1]}
    check_arguments({name: args[name] for name in args.keys() & shapes}, shapes, sizes)
