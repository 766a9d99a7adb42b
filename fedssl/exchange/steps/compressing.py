"""Compression with error feedback (arXiv 1901.09847)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedssl.exchange.compression import Compression
from fedssl.exchange.steps.base import Replies, UpdateStep
from fedssl.site.messages import Update, nest, unnest
from fedssl.site.site import Site
from fedssl.site.weights import Weights

_CODE, _FACTOR, _RESIDUAL = "compressed", "factor", "residual"


@dataclass
class Compressing(UpdateStep):
    """Compresses the change to the trained tensors as one vector, and remembers what that loses.

    The client adds this residual to its next update, so nothing is lost for good. Buffers travel
    whole, as a late change could turn a running variance negative.

    Attributes:
        compression: Encodes and decodes the vector.
        trained: The trained tensors, for their names and shapes.
        is_clipped: Whether privacy bounds the update's norm, which the residual must not raise.
        is_noised: Whether the update has its noise already. A residual from updates without noise
            must then not join it.
    """

    compression: Compression
    trained: Weights
    is_clipped: bool = False
    is_noised: bool = False
    keeps_state = True

    def at_client(self, update: Update, site: Site) -> Update:
        """Replaces the change to the trained tensors, plus the last residual, by its code."""
        if not self.trained or self.trained.keys() - update.delta.keys():
            return update
        vector = torch.cat([update.delta[name].flatten() for name in self.trained])
        residual_name = f"noised_{_RESIDUAL}" if self.is_noised else _RESIDUAL
        if update.weight:  # or the server would throw the residual away
            vector = vector + site.step_state.get(residual_name, 0)
        code = self.compression.encode(vector)
        decoded = self._decode(code)
        if self.is_clipped and not self.is_noised:
            clip = float(site.received.extras["clip"])
            code[_FACTOR] = clip / decoded.norm().clamp(min=clip)[None]
            decoded = decoded * code[_FACTOR]
        if update.weight:
            site.step_state[residual_name] = vector - decoded
        buffers = {
            name: change for name, change in update.delta.items() if name not in self.trained
        }
        return replace(update, delta=buffers | nest(_CODE, code))

    def receive(self, replies: Replies) -> Replies:
        """Yields each reply with its code decoded into the trained tensors again."""
        for update, log in replies:
            if code := unnest(_CODE, update.delta):
                parts = self._decode(code).split([t.numel() for t in self.trained.values()])
                delta = {
                    name: t for name, t in update.delta.items() if not name.startswith(f"{_CODE}/")
                }
                for (name, like), part in zip(self.trained.items(), parts, strict=True):
                    delta[name] = part.view(like.shape)
                update = replace(update, delta=delta)
            yield update, log

    def _decode(self, code: Weights) -> Tensor:
        vector = self.compression.decode(code, sum(t.numel() for t in self.trained.values()))
        return vector * code[_FACTOR] if _FACTOR in code else vector
