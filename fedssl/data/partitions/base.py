"""What a partition is, and the plainest one."""

from dataclasses import dataclass

import numpy as np

from fedssl.data.images import MAX_CLIENTS, UNLABELLED, ImageSet
from fedssl.data.pixels import Pixels, turned
from fedssl.errors import UsageError, check_range
from fedssl.options.declaring import Configurable
from fedssl.seeding import check_seed, stream


@dataclass(frozen=True)
class Assignment:
    """Each client's rows of the training set, and each row's rotation in degrees, if any.

    Attributes:
        is_natural: Whether client k is the data's site k.
    """

    members: list[np.ndarray]
    angles: np.ndarray | None = None
    is_natural: bool = False

    def apply(self, pixels: Pixels) -> Pixels:
        """The images as the clients hold them: each turned for good."""
        return pixels if self.angles is None else turned(pixels, self.angles)


class Partition(Configurable):
    """Gives each training image to exactly one client. Subclasses override `assign`.

    Args:
        clients: The number of clients.
        seed: Fixes the partition. By default it follows the run's seed.
    """

    def __init__(self, *, clients: int = 100, seed: int | None = None) -> None:
        check_range("partition.clients", clients, at_least=1, at_most=MAX_CLIENTS)
        check_seed("partition.seed", seed)
        self.clients, self.seed = clients, seed

    def __call__(self, images: ImageSet, seed: int = 0) -> Assignment:
        if len(images) < 2 * self.clients:
            raise UsageError(
                f"--partition.clients {self.clients} is too many for {len(images)} training "
                f"images, as each client needs 2: use at most {len(images) // 2}"
            )
        rng = stream(seed if self.seed is None else self.seed, "partition")
        return self.assign(images.labels.numpy(), rng)

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        raise NotImplementedError(f"{type(self).__name__} must override assign")

    def rows_by_class(self, labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Each class's rows, shuffled. Images without a label count as one more class."""
        if (labels == UNLABELLED).all():
            raise UsageError(f"--partition {type(self).__name__} needs labels: use --partition IID")
        shuffled = rng.permutation(len(labels))
        ordered = shuffled[np.argsort(labels[shuffled], kind="stable")]
        return np.split(ordered, np.unique(labels, return_counts=True)[1].cumsum()[:-1])


class IID(Partition):
    """Equal shares, drawn at random."""

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        return Assignment(np.array_split(rng.permutation(len(labels)), self.clients))
