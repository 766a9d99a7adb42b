"""Aggregates that a minority of faulty clients cannot drag away (arXiv 1803.01498)."""

from typing import Annotated, Any

import torch
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.exchange.uploads import Uploads
from fedssl.federation.algorithms.average import Average, FederationView
from fedssl.federation.round import Round
from fedssl.options.limits import Range
from fedssl.site.weights import Weights


class Median(Average):
    """Combines the updates by the median of each coordinate (arXiv 1803.01498).

    Fewer than half of a cohort cannot drag that away, whatever they send. All of a round's updates
    are in memory at once, and all count the same.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, algorithm=fedssl.Median()
        ... )
    """

    needs_single_updates = True
    default_weighting = "equal"

    def cut(self, count: int) -> int:
        """Returns how many of a coordinate's `count` values are left out at each end."""
        return (count - 1) // 2

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        deltas = [update.delta for update in uploads if update.weight]
        names = deltas[0] if deltas else ()
        return {
            name: self._trimmed_mean(torch.stack([delta[name] for delta in deltas]))
            for name in names
        }

    def check(self, federation: FederationView) -> None:
        super().check(federation)
        if self.weighting != "equal":
            raise UsageError(
                f"--algorithm {type(self).__name__} lets no client claim more weight than another: "
                "drop --algorithm.weighting"
            )

    def _trimmed_mean(self, values: Tensor) -> Tensor:
        """Returns the mean, over the first dimension, of the values that are not cut."""
        if not values.is_floating_point():
            return values.amax(dim=0)  # a counter, as in a mean
        cut = self.cut(len(values))
        return values.sort(dim=0).values[cut : len(values) - cut].mean(dim=0)


class TrimmedMean(Median):
    """Combines the updates by the trimmed mean of each coordinate (arXiv 1803.01498).

    That is the mean without the highest and the lowest values.

    Args:
        trim: The share of the round's updates that is left out at each end, rounded down.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, algorithm=fedssl.TrimmedMean(trim=0.25)
        ... )
    """

    def __init__(
        self, trim: Annotated[float, Range(at_least=0, below=0.5)] = 0.2, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.trim = trim

    def cut(self, count: int) -> int:
        return min(int(self.trim * count + 1e-9), super().cut(count))
