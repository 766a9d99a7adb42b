"""Features of stored images."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from fedssl.data.pixels import Pixels
from fedssl.runtime.devices import to_device

_CHUNK_PIXELS = 256 * 32 * 32


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode in float32 without gradients; afterwards each layer has its own mode back."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.autocast(next(model.parameters()).device.type, enabled=False):
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def embed(encoder: nn.Module, pixels: Pixels, rows: Tensor | np.ndarray | None = None) -> Tensor:
    """N x D features of uint8 images, or of some rows of them, on the encoder's device."""
    device = next(encoder.parameters()).device
    # Small chunks stay in a CPU's cache; a GPU needs large ones to be busy.
    chunk = max(_CHUNK_PIXELS // pixels.shape[-1] ** 2, 1) * (8 if device.type == "cuda" else 1)
    chosen = torch.arange(len(pixels)) if rows is None else torch.as_tensor(rows)
    if isinstance(pixels, Tensor):
        chosen = to_device(chosen, pixels.device)
    with evaluating(encoder):
        if not len(chosen):  # a ViT cannot take an empty batch
            return encoder(torch.zeros(1, *pixels.shape[1:], device=device))[:0]
        return torch.cat(
            [encoder(to_device(pixels[part], device) / 255) for part in chosen.split(chunk)]
        )
