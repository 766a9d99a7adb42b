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
    """The median of each coordinate of the updates, which are all in memory at once."""

    needs_single_updates = True
    default_weighting = "equal"

    def cut(self, count: int) -> int:
        """How many of each coordinate's values are left out at each end."""
        return (count - 1) // 2

    def aggregate(self, round: Round, uploads: Uploads) -> Weights:
        deltas = [update.delta for update in uploads if update.weight]
        names = deltas[0] if deltas else ()
        return {name: self._middle(torch.stack([d[name] for d in deltas])) for name in names}

    def check(self, federation: FederationView) -> None:
        super().check(federation)
        if self.weighting != "equal":
            raise UsageError(
                f"--algorithm {type(self).__name__} lets no client claim more weight than another: "
                "drop --algorithm.weighting"
            )

    def _middle(self, values: Tensor) -> Tensor:
        if not values.is_floating_point():
            return values.amax(dim=0)  # a counter, as in a mean
        cut = self.cut(len(values))
        return values.sort(dim=0).values[cut : len(values) - cut].mean(dim=0)


class TrimmedMean(Median):
    """The mean of each coordinate of the updates, without its highest and lowest values.

    Args:
        trim: The share of the round's updates that is left out at each end, rounded down.
    """

    def __init__(
        self, trim: Annotated[float, Range(at_least=0, below=0.5)] = 0.2, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.trim = trim

    def cut(self, count: int) -> int:
        return min(int(self.trim * count + 1e-9), super().cut(count))
