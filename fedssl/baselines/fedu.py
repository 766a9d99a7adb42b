"""FedU (arXiv 2108.06492), as in the authors' library EasyFL."""

from typing import Any

import torch

from fedssl.federation import Average, Site, Update
from fedssl.methods import BYOL
from fedssl.options.limits import NonNegative


class FedU(Average):
    """Federated BYOL with a divergence-aware update of the predictor (arXiv 2108.06492).

    A client whose encoder drifted far in its last visit keeps its own predictor. Any other takes
    the global one. The drift is the mean, over the encoder's convolutions and matrices, of the
    Euclidean norm of the change that training made.

    Args:
        threshold: The drift from which a client keeps its own predictor.

    Example:
        >>> import fedssl
        >>> from fedssl.baselines import FedU
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.BYOL(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(method, data, partition=clients, algorithm=FedU())
    """

    keeps_state = True
    needs_method = BYOL

    def __init__(self, threshold: NonNegative[float] = 0.4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.threshold = threshold

    def download(self, site: Site) -> None:
        """Restores the client's own predictor if its last drift reached the threshold."""
        if site.state and site.state.pop("drift") >= self.threshold:
            site.load(site.state)  # without "drift", the state is the predictor's weights

    def upload(self, site: Site) -> Update:
        """Returns the usual update, and saves the predictor and the drift in `site.state`."""
        update = super().upload(site)
        encoder_changes = [t for name, t in update.delta.items() if name.startswith("encoder.")]
        site.state = {name: t for name, t in site.weights.items() if name.startswith("predictor.")}
        site.state["drift"] = torch.stack([t.norm() for t in encoder_changes if t.ndim > 1]).mean()
        return update
