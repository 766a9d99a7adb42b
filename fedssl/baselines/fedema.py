"""FedEMA (arXiv 2204.04385)."""

from typing import Annotated, Any, Literal

import torch

from fedssl.federation import Average, FederationView, Site, difference, norm, trained_parameters
from fedssl.methods import BYOL
from fedssl.options.limits import NonNegative, Share
from fedssl.options.marks import Needs


class FedEMA(Average):
    """Federated BYOL with a divergence-aware moving average at each client (arXiv 2204.04385).

    A returning client does not replace its online networks by the global ones. It keeps the share
    mu = min(lambda x d, 1) of its own, where d is the Euclidean distance of its encoder and
    projector from the global ones. So a client that has diverged further keeps more of what it
    learned.

    Args:
        scale: A fixed lambda. By default each client sets its own, on its first return.
        first_share: Without a fixed lambda, each client chooses its own so that mu has this value
            on its first return.
        reset_absent: Whether a client that missed the last round takes the global model whole.
            `auto` turns this on if fewer than half of the clients train in each round, as their own
            models are then stale.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import FedEMA
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.BYOL(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(method, data, partition=clients, algorithm=FedEMA())
    """

    keeps_state = True
    keeps_weights = True
    needs_method = BYOL

    def __init__(
        self,
        scale: NonNegative[float | None] = None,
        first_share: Annotated[Share[float], Needs("algorithm.scale", None)] = 0.7,
        reset_absent: bool | Literal["auto"] = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scale, self.first_share, self.reset_absent = scale, first_share, reset_absent

    def check(self, federation: FederationView) -> None:
        """Checks the federation's settings, and turns `reset_absent="auto"` into a boolean."""
        super().check(federation)
        if self.reset_absent == "auto":
            self.reset_absent = 2 * federation.clients_per_round < federation.method.spec.clients

    def download(self, site: Site) -> None:
        """Blends the client's last model, which `keeps_weights` has loaded, with the global one."""
        received, done = site.received.weights, site.progress.done
        was_absent = site.state.get("round") != done - 1
        site.state["round"] = torch.tensor(done)
        if site.is_new or (self.reset_absent and was_absent):
            site.load(received)
            site.model.on_first_visit()
            return
        own = {name: p.detach() for name, p in trained_parameters(site.model).items()}
        online = {name: t for name, t in own.items() if name.startswith(("encoder.", "projector."))}
        # The site's own tensors come first, so that the sum runs in the order of their layout.
        distance = norm(difference(online, {name: received[name] for name in online}))
        if self.scale is None and distance > 0:
            site.state.setdefault("scale", self.first_share / distance)
        own_share = (site.state.get("scale", self.scale or 0.0) * distance).clamp(max=1)
        blended_names = [name for name in own if name in online or name.startswith("predictor.")]
        site.load(
            received | {name: received[name].lerp(own[name], own_share) for name in blended_names}
        )
