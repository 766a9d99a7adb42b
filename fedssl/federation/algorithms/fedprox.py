"""FedProx (arXiv 1812.06127)."""

from typing import Any

import torch

from fedssl.federation.algorithms.average import Average
from fedssl.options.limits import NonNegative
from fedssl.site.site import Site
from fedssl.site.weights import add_to_gradients, trained_parameters


class FedProx(Average):
    """Each client's loss gains mu / 2 x the squared distance from the global weights.

    Args:
        mu: How strongly clients are held near the global weights.
    """

    def __init__(self, mu: NonNegative[float] = 0.01, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mu = mu

    def train(self, site: Site) -> None:
        parameters = trained_parameters(site.model)
        anchors = [site.received.weights[name] for name in parameters]

        def pull() -> None:
            gaps = torch._foreach_sub(list(parameters.values()), anchors)
            add_to_gradients(parameters.values(), gaps, self.mu)

        site.fit(before_step=pull if self.mu else None)
