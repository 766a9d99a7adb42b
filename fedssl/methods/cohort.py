"""The objects that answer `Method.cohort_mean`, the mean of a tensor over a round's clients.

Those clients are the cohort. A loss that needs such a mean is computed twice on a batch. In the
first pass a `Recording` collects the client's own values, which the server averages. In the second
pass an `Averaged` gives the loss those means.
"""

from collections.abc import Mapping

from torch import Tensor

from fedssl.errors import UsageError
from fedssl.losses.numerics import refilled


class Cohort:
    """A cohort of this client alone, in which each mean is the client's own value.

    It serves under a plain Trainer, and where a client takes several local steps, as the exchanged
    means are out of date after the first.
    """

    is_alone = True
    # Whether the means carry the noise of --privacy.
    is_noised = False

    def mean(self, name: str, value: Tensor, bound: float | None) -> Tensor:
        """Returns the cohort's mean of `value`, in the same shape.

        Args:
            name: Tells this mean from the others that the loss asks for.
            value: This client's own mean over its batch.
            bound: The largest norm that `value` can have, if known. Differential privacy needs it.
        """
        return value

    def images(self, own: int) -> Tensor | int:
        """Returns the number of images in all the cohort's batches, given that in this client's."""
        return own


class Recording(Cohort):
    """The cohort of the first pass, which keeps each value and its bound under its name."""

    is_alone = False

    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self.bounds: dict[str, float | None] = {}

    def mean(self, name: str, value: Tensor, bound: float | None) -> Tensor:
        if name in self.values:
            raise UsageError(f"the loss calls cohort_mean({name!r}) twice: give each its own name")
        self.values[name], self.bounds[name] = value.detach().float(), bound
        return value


class Averaged(Cohort):
    """The cohort of the second pass, which trains. It has the means of all clients' values."""

    is_alone = False

    def __init__(self) -> None:
        self._means: dict[str, Tensor] = {}
        self._images: Tensor | None = None

    def fill(self, means: Mapping[str, Tensor], images: Tensor) -> None:
        """Stores the server's means by name, and the number of images in all the cohort's batches.

        It overwrites the earlier tensors in place, as a CUDA graph reads from fixed addresses.
        """
        self._means = {name: refilled(self._means.get(name), t) for name, t in means.items()}
        self._images = refilled(self._images, images)

    def mean(self, name: str, value: Tensor, bound: float | None) -> Tensor:
        if name not in self._means:
            raise UsageError(
                f"no client sent cohort_mean({name!r}), as the loss did not call it when it was "
                "tried on a made-up batch: call it in every step, before anything that could fail "
                "on such a batch"
            )
        # The result has the cohort's value and this client's own gradient. The server averages the
        # gradients with the same weights as the values, which gives the gradient of the mean.
        return self._means[name] + (value - value.detach())

    def images(self, own: int) -> Tensor | int:
        return own if self._images is None else self._images
