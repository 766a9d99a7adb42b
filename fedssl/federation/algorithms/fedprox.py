"""FedProx (arXiv 1812.06127)."""

from typing import Any

import torch

from fedssl.federation.algorithms.average import Average
from fedssl.options.limits import NonNegative
from fedssl.site.site import Site
from fedssl.site.weights import add_to_gradients, trained_parameters


class FedProx(Average):
    """Federated averaging with a proximal term that limits the clients' drift (arXiv 1812.06127).

    Each client's loss gains mu / 2 x the squared distance of its weights from the global ones.

    Args:
        mu: How strongly clients are held near the global weights.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, algorithm=fedssl.FedProx(mu=0.1)
        ... )
    """

    def __init__(self, mu: NonNegative[float] = 0.01, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mu = mu

    def train(self, site: Site) -> None:
        parameters = trained_parameters(site.model)
        global_weights = [site.received.weights[name] for name in parameters]

        def add_proximal_gradient() -> None:
            differences = torch._foreach_sub(list(parameters.values()), global_weights)
            add_to_gradients(parameters.values(), differences, self.mu)

        site.fit(before_step=add_proximal_gradient if self.mu else None)
