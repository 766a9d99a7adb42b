"""The three kinds of skew of Louizos et al. (arXiv 2405.02081). All give equal shares."""

from typing import Annotated, Any

import numpy as np
from scipy.special import softmax

from fedssl.data.partitions.base import IID, Assignment, Partition, log_dirichlet
from fedssl.options.limits import Positive, Range

Bins = Annotated[int, Range(at_least=1, at_most=360)]


class LabelSkew(Partition):
    """Equal shares, each with its own mix of classes from Dirichlet(alpha x class prior).

    Args:
        alpha: The concentration, times the prior. Small gives about one class a client; large
            approaches IID.
    """

    def __init__(self, alpha: Positive[float] = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = alpha

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        classes = self.rows_by_class(labels, rng)
        by_class, stock = np.concatenate(classes), np.array([len(rows) for rows in classes])
        prior, ends = stock / len(labels), stock.cumsum()
        members = []
        for share in np.array_split(by_class, self.clients):
            counts = _draw_from_stock(len(share), log_dirichlet(self.alpha, prior, rng), stock, rng)
            starts = ends - stock
            members.append(
                np.concatenate([by_class[starts[c] :][: counts[c]] for c in counts.nonzero()[0]])
            )
            stock = stock - counts
        # The last clients to draw take what is left, so their place must not show in their id.
        return Assignment([members[client] for client in rng.permutation(self.clients)])


class CovariateShift(IID):
    """IID labels, but each client has its own mix of rotations, from Dirichlet(alpha / bins).

    Args:
        alpha: The concentration, times the uniform prior. Small gives about one bin a client.
        bins: The number of equal ranges of angle in the full circle.
    """

    def __init__(self, alpha: Positive[float] = 0.1, bins: Bins = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha, self.bins = alpha, bins

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        return _with_rotations(super().assign(labels, rng), self.alpha, self.bins, rng)


class JointShift(LabelSkew):
    """Label skew and covariate shift together, with the same concentration.

    Args:
        bins: The number of equal ranges of angle in the full circle.
    """

    def __init__(self, alpha: float = 0.1, bins: Bins = 10, **kwargs: Any) -> None:
        super().__init__(alpha=alpha, **kwargs)
        self.bins = bins

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        return _with_rotations(super().assign(labels, rng), self.alpha, self.bins, rng)


def _with_rotations(
    assignment: Assignment, alpha: float, bins: int, rng: np.random.Generator
) -> Assignment:
    angles = np.empty(sum(map(len, assignment.members)))
    for rows in assignment.members:
        mix = softmax(log_dirichlet(alpha, np.full(bins, 1 / bins), rng))
        angles[rows] = (rng.choice(bins, len(rows), p=mix) + rng.random(len(rows))) * 360 / bins
    return Assignment(assignment.members, angles)


def _draw_from_stock(
    size: int, log_mix: np.ndarray, stock: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Counts by class that follow the mix as far as stock lasts. Each repeat empties a class."""
    counts = np.zeros_like(stock)
    while missing := size - counts.sum():
        mix = softmax(np.where(counts < stock, log_mix, -np.inf))
        counts = np.minimum(counts + rng.multinomial(missing, mix), stock)
    return counts
