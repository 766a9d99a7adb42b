"""From a weighted sum to a mean."""

from dataclasses import dataclass, replace

from fedssl.exchange.steps.base import ServerSide, Total, UpdateStep
from fedssl.site.messages import Update
from fedssl.site.site import Site
from fedssl.site.weights import divide


@dataclass
class WeightedMean(UpdateStep):
    """An update's weight travels beside it, and multiplies it as it is added to the sum.

    Attributes:
        equal: Whether every update weighs 1, whatever the algorithm gave it.
    """

    equal: bool = False

    def at_client(self, update: Update, site: Site) -> Update:
        return replace(update, weight=1) if self.equal else update

    def at_server(self, total: Total, round: ServerSide) -> Total:
        divide(total.delta, total.weight or 1)
        return total
