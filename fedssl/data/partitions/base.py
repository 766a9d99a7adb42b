"""The base class of partitions, the two plainest ones, and a Dirichlet draw that others share."""

import warnings
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike

from fedssl.data.holding_out import rows_by_site
from fedssl.data.images import MAX_CLIENTS, UNLABELLED, ImageSet
from fedssl.data.pixels import Pixels, are_pictures, turned
from fedssl.errors import UsageError
from fedssl.options.declaring import Configurable
from fedssl.options.limits import Range, Seed
from fedssl.options.marks import Needs
from fedssl.runtime.seeding import stream


@dataclass(frozen=True)
class Assignment:
    """The result of a partition: which training images each client holds.

    Attributes:
        members: For each client, its rows of the training set.
        angles: The degrees by which each row of the training set is rotated, if any is.
        is_natural: Whether client k is the data's site k.
        first: The number of the first of these clients. A real site holds only itself.
        elsewhere: How many more clients the run has on other machines.

    Example:
        >>> halves = Assignment([np.arange(0, 50), np.arange(50, 100)])
        >>> len(halves.members)
        2
    """

    members: list[np.ndarray]
    angles: np.ndarray | None = None
    is_natural: bool = False
    first: int = 0
    elsewhere: int = 0

    def checksum(self) -> int:
        """Returns a checksum of the clients' rows, to check that a resumed run has the same."""
        return zlib.crc32(np.concatenate(self.members).tobytes())

    def apply(self, pixels: Pixels) -> Pixels:
        """Returns the training images as the clients hold them, each turned by its angle."""
        return pixels if self.angles is None else turned(pixels, self.angles)


_NEEDS_A_DRAW = Needs(
    "partition",
    test=lambda partition: partition is not Natural,
    words="a `--partition` other than Natural",
)


class Partition(Configurable):
    """Shares the training images among the clients. Subclasses override `assign`.

    Args:
        clients: The number of clients.
        seed: Fixes the partition. By default it follows the run's seed.

    Example:
        >>> class InTurn(Partition):
        ...     def assign(self, labels, rng):
        ...         return [range(k, len(labels), self.clients) for k in range(self.clients)]
    """

    flag_prefix = "partition."

    def __init__(
        self,
        *,
        clients: Annotated[int, Range(at_least=1, at_most=MAX_CLIENTS), _NEEDS_A_DRAW] = 100,
        seed: Annotated[Seed[int | None], _NEEDS_A_DRAW] = None,
    ) -> None:
        self.clients, self.seed = clients, seed

    def __call__(self, images: ImageSet, seed: int = 0) -> Assignment:
        """Returns who holds which of these training images, under the run's seed."""
        if len(images) < 2 * self.clients:
            raise UsageError(
                f"--partition.clients {self.clients} is too many for {len(images)} training "
                f"images, as each client needs 2: use at most {len(images) // 2}"
            )
        rng = stream(seed if self.seed is None else self.seed, "partition")
        given = self.assign(images.labels.numpy(), rng)
        assignment = given if isinstance(given, Assignment) else Assignment(given)  # type: ignore[arg-type]
        if assignment.angles is not None and not are_pictures(images.pixels):
            raise UsageError(
                f"--partition {type(self).__name__} rotates pictures, and these are arrays: choose "
                "another, such as LabelSkew"
            )
        members = _checked_members(assignment.members, len(images), type(self).__name__)
        return replace(assignment, members=members)

    def assign(
        self, labels: np.ndarray, rng: np.random.Generator
    ) -> Assignment | Iterable[ArrayLike]:
        """Returns each client's rows of the training set, as plain lists or in an `Assignment`.

        Args:
            labels: The class of each training image, or -1 where it has none.
            rng: The only source of randomness that it may use.
        """
        raise NotImplementedError(f"{type(self).__name__} must override assign")

    def rows_by_class(self, labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Returns each class's rows, shuffled. Images without a label count as one more class."""
        if (labels == UNLABELLED).all():
            raise UsageError(f"--partition {type(self).__name__} needs labels: use --partition IID")
        shuffled = rng.permutation(len(labels))
        ordered = shuffled[np.argsort(labels[shuffled], kind="stable")]
        return np.split(ordered, np.unique(labels, return_counts=True)[1].cumsum()[:-1])


class IID(Partition):
    """Gives each client an equal share of the images, drawn at random.

    Example:
        >>> partition = IID(clients=10)
    """

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        return Assignment(np.array_split(rng.permutation(len(labels)), self.clients))


class Natural(Partition):
    """Makes each site folder, or each value in the client column, a client.

    Their number and --partition.seed are not used. From Python, give `ImageData` sites=True.

    Example:
        >>> partition = Natural()
    """

    def __call__(self, images: ImageSet, seed: int = 0) -> Assignment:
        if images.sites is None:
            raise UsageError("--partition Natural needs sites: give ImageData sites=True")
        members = rows_by_site(images.sites, int(images.sites.max()) + 1)[:-1]
        if min(map(len, members)) < 2:
            raise UsageError("--data.skip_corrupt leaves a site under 2 training images: remove it")
        return Assignment(members, is_natural=True)


def _checked_members(given: Iterable[ArrayLike], images: int, name: str) -> list[np.ndarray]:
    """Returns what a user's `assign` gave as arrays of rows, and refuses anything else.

    Much federated code keeps the rows as sets, in a dictionary, so that is taken too.
    """
    lists = given.values() if isinstance(given, Mapping) else given
    lists = lists if isinstance(lists, Iterable) else []
    members = [np.asarray(sorted(rows) if isinstance(rows, set) else rows) for rows in lists]
    if not members or any(r.ndim != 1 or (r.size and r.dtype.kind not in "iu") for r in members):
        raise UsageError(f"{name}.assign must return a list of row numbers for each client")
    members = [rows.astype(np.int64, copy=False) for rows in members]
    all_rows = np.concatenate(members)
    if len(invalid := all_rows[(all_rows < 0) | (all_rows >= images)]):
        raise UsageError(f"{name}.assign gave row {invalid[0]}: use rows from 0 to {images - 1}")
    if shared := int((np.bincount(all_rows) > 1).sum()):
        warnings.warn(
            f"{name} gives {shared} images to several clients, or twice to one. They count more "
            "than once in training, and privacy for one client does not cover them",
            stacklevel=3,
        )
    return members


def log_dirichlet(alpha: float, prior: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the logarithm of a draw from Dirichlet(alpha x prior), up to a constant.

    Small concentrations underflow to exact zeros, which would leave a client no second choice when
    its class runs out. So this uses Gamma(a) = Gamma(a + 1) x Uniform^(1 / a), in logs.
    """
    concentration = np.clip(alpha * prior, 1e-100, 1e100)
    return np.log(rng.gamma(concentration + 1)) - rng.exponential(size=len(prior)) / concentration
