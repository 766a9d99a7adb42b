"""What a loss knows of the round's other clients. `Method.cohort_mean` asks one of these."""

from collections.abc import Mapping

from torch import Tensor

from fedssl.errors import UsageError
from fedssl.losses.numerics import refilled


class Cohort:
    """Nobody else: under a plain Trainer, and in the plain ones among several local steps."""

    is_alone = True
    # Whether the means carry the noise of --privacy.
    is_noised = False

    def mean(self, name: str, value: Tensor, bound: float | None) -> Tensor:
        return value

    def images(self, own: int) -> Tensor | int:
        return own


class Recording(Cohort):
    """For a first pass over a batch. It notes what the loss asks for."""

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
    """For the pass that trains. It has the means of what all clients recorded."""

    is_alone = False

    def __init__(self) -> None:
        self._means: dict[str, Tensor] = {}
        self._images: Tensor | None = None

    def fill(self, means: Mapping[str, Tensor], images: Tensor) -> None:
        self._means = {name: refilled(self._means.get(name), t) for name, t in means.items()}
        self._images = refilled(self._images, images)

    def mean(self, name: str, value: Tensor, bound: float | None) -> Tensor:
        if name not in self._means:
            raise UsageError(
                f"no client sent cohort_mean({name!r}), as the loss did not call it when it was "
                "tried on a made-up batch: call it in every step, before anything that could fail "
                "on such a batch"
            )
        # The server weighs each client's gradient as the mean weighed its value.
        return self._means[name] + (value - value.detach())

    def images(self, own: int) -> Tensor | int:
        return own if self._images is None else self._images
