"""FedU (arXiv 2108.06492), as in the authors' EasyFL."""

from typing import Any

import torch

from fedssl.federation import Average, Site, Update
from fedssl.methods import BYOL
from fedssl.options.limits import NonNegative


class FedU(Average):
    """Federated BYOL in which a client that drifted far last time keeps its own predictor.

    Args:
        threshold: The drift from which it does: the mean length of its change to a convolution.
    """

    keeps_state = True
    needs_method = BYOL

    def __init__(self, threshold: NonNegative[float] = 0.4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.threshold = threshold

    def download(self, site: Site) -> None:
        if site.state and site.state.pop("drift") >= self.threshold:
            site.load(site.state)

    def upload(self, site: Site) -> Update:
        update = super().upload(site)
        layers = [t for name, t in update.delta.items() if name.startswith("encoder.")]
        site.state = {name: t for name, t in site.weights.items() if name.startswith("predictor.")}
        site.state["drift"] = torch.stack([t.norm() for t in layers if t.ndim > 1]).mean()
        return update
