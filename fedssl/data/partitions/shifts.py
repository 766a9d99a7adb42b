"""The three kinds of skew of Louizos et al. (arXiv 2405.02081). All give equal shares.

Under label skew the clients hold different classes, under covariate shift their images are rotated
differently, and under joint shift both hold.
"""

from typing import Annotated, Any

import numpy as np
from scipy.special import softmax

from fedssl.data.partitions.base import IID, Assignment, Partition, log_dirichlet
from fedssl.options.limits import Positive, Range

Bins = Annotated[int, Range(at_least=1, at_most=360)]


class LabelSkew(Partition):
    """Gives each client an equal share, with a mix of classes from Dirichlet(alpha x class prior).

    This is the label skew of Louizos et al. (arXiv 2405.02081).

    Args:
        alpha: The factor on the class prior. Small gives about one class a client; large approaches
            IID.

    Example:
        >>> partition = LabelSkew(alpha=0.1, clients=100)
    """

    def __init__(self, alpha: Positive[float] = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = alpha

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        classes = self.rows_by_class(labels, rng)
        remaining = np.array([len(rows) for rows in classes])
        prior = remaining / len(labels)
        sizes = [len(share) for share in np.array_split(labels, self.clients)]
        members = []
        for size in sizes:
            log_mix = log_dirichlet(self.alpha, prior, rng)
            counts = _draw_class_counts(size, log_mix, remaining, rng)
            taken = [classes[c][-remaining[c] :][: counts[c]] for c in np.flatnonzero(counts)]
            members.append(np.concatenate(taken))
            remaining = remaining - counts
        # The last clients to draw take what is left, so their place must not show in their id.
        return Assignment([members[client] for client in rng.permutation(self.clients)])


class CovariateShift(IID):
    """Deals the images at random, and rotates each client's by its own mix of angles.

    The full circle is cut into equal ranges of angle, called bins. A client's probabilities for the
    bins are drawn from Dirichlet(alpha / bins), as in Louizos et al. (arXiv 2405.02081). Each image
    keeps its angle throughout the run.

    Args:
        alpha: The factor on the uniform prior. Small gives about one bin a client.
        bins: The number of equal ranges of angle in the full circle.

    Example:
        >>> partition = CovariateShift(alpha=0.1, clients=100)
    """

    def __init__(self, alpha: Positive[float] = 0.1, bins: Bins = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha, self.bins = alpha, bins

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        return _with_rotations(super().assign(labels, rng), self.alpha, self.bins, rng)


class JointShift(LabelSkew):
    """Applies `LabelSkew` and `CovariateShift` together, with the same concentration.

    Args:
        bins: The number of equal ranges of angle in the full circle.

    Example:
        >>> partition = JointShift(alpha=0.1, clients=100)
    """

    def __init__(self, alpha: float = 0.1, bins: Bins = 10, **kwargs: Any) -> None:
        super().__init__(alpha=alpha, **kwargs)
        self.bins = bins

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        return _with_rotations(super().assign(labels, rng), self.alpha, self.bins, rng)


def _with_rotations(
    assignment: Assignment, alpha: float, bins: int, rng: np.random.Generator
) -> Assignment:
    """Returns the assignment with an angle for each image, from its client's mix of bins."""
    angles = np.empty(sum(map(len, assignment.members)))
    for rows in assignment.members:
        mix = softmax(log_dirichlet(alpha, np.full(bins, 1 / bins), rng))
        angles[rows] = (rng.choice(bins, len(rows), p=mix) + rng.random(len(rows))) * 360 / bins
    return Assignment(assignment.members, angles)


def _draw_class_counts(
    size: int, log_mix: np.ndarray, remaining: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns how many of one client's `size` images come from each class.

    The counts are a multinomial draw with the logits `log_mix`, capped at the number of images
    `remaining` in each class. Any excess is drawn again among the classes that still have images.
    """
    counts = np.zeros_like(remaining)
    while missing := size - counts.sum():
        mix = softmax(np.where(counts < remaining, log_mix, -np.inf))
        counts = np.minimum(counts + rng.multinomial(missing, mix), remaining)
    return counts
