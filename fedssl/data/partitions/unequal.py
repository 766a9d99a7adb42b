"""Partitions whose clients hold different numbers of images."""

from typing import Annotated, Any

import numpy as np
from scipy.special import softmax

from fedssl.data.holding_out import rows_by_site
from fedssl.data.partitions.base import Assignment, Partition, log_dirichlet
from fedssl.options.limits import Positive, Range


class QuantitySkew(Partition):
    """Deals the images at random, in shares that are drawn from Dirichlet(alpha, ..., alpha).

    Args:
        alpha: The concentration for each client. Small gives a few clients nearly everything.
        min_size: Smaller clients are filled up to this, or to the mean size if that is less.

    Example:
        >>> partition = QuantitySkew(alpha=0.5, clients=20)
    """

    def __init__(
        self,
        alpha: Positive[float] = 0.5,
        min_size: Annotated[int, Range(at_least=2)] = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.alpha, self.min_size = alpha, min_size

    def pools(self, labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Returns sets of image indices, each to be split by its own Dirichlet draw.

        Here there is one set, with all the images. `ClassDirichlet` has one for each class.
        """
        return [rng.permutation(len(labels))]

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        owners = np.empty(len(labels), dtype=np.int64)
        for rows in self.pools(labels, rng):
            shares = softmax(log_dirichlet(self.alpha, np.ones(self.clients), rng))
            owners[rows] = np.searchsorted(
                shares.cumsum()[:-1] * len(rows), np.arange(len(rows)) + 0.5
            )
        shuffled = rng.permutation(len(labels))
        members = [shuffled[rows] for rows in rows_by_site(owners[shuffled], self.clients)[:-1]]
        return Assignment(_fill_up(members, min(self.min_size, len(labels) // self.clients), rng))


class ClassDirichlet(QuantitySkew):
    """Cuts each class among the clients by a draw from Dirichlet(alpha, ..., alpha).

    This is what Flower's `DirichletPartitioner` does. Clients differ in classes and in size.

    Example:
        >>> partition = ClassDirichlet(alpha=0.5, clients=20)
    """

    def pools(self, labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        return self.rows_by_class(labels, rng)


def _fill_up(members: list[np.ndarray], least: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns each client's image indices, after raising every client to `least` images.

    The added images are taken at random from the clients that have more than `least`.
    Drawing the whole partition again until no client is too small might never end.
    """
    lacking = np.array([max(least - len(rows), 0) for rows in members])
    moved = rng.choice(
        np.concatenate([rows[least:] for rows in members]), lacking.sum(), replace=False
    )
    stays = np.ones(sum(map(len, members)), dtype=bool)
    stays[moved] = False
    additions = np.split(moved, lacking.cumsum()[:-1])
    return [
        np.append(rows[stays[rows]], added) for rows, added in zip(members, additions, strict=True)
    ]
