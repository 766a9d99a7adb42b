"""Makes augmented views whose randomness is seeded by each image's own pixels.

Every run and every site thus makes the same views of an image, and their features can be stored.
The spectral map of `fedssl.heads` is learned from them.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedssl.data.pixels import digests
from fedssl.data.views import Draws, Views
from fedssl.options.sizes import Size
from fedssl.runtime.seeding import stream

_UPRIGHT = Views(
    crop_min=0.4, flip=0, jitter=1, brightness=0.3, contrast=0.3, saturation=0.3, hue=0, grey=0
)
# The kinds of view: one keeps the image upright, and the other also turns and mirrors it.
KINDS = _UPRIGHT, replace(_UPRIGHT, flip=0.5, turn=1)
# Views are at most this large. A ViT then takes a fifth of the time that it takes on 224 pixels.
LONGEST_SIDE = 112


def fixed_views(pixels: Tensor, size: Size) -> Tensor:
    """Returns N x V x C x H x W floats in 0..1: one view of each kind, of each uint8 image."""
    seeds, shape = digests(pixels, 8).view(">u8").tolist(), (1, *pixels.shape[1:])
    by_kind = []
    for index, views in enumerate(KINDS):
        draws = Draws.joined(views.draw(shape, stream(seed, "view", index)) for seed in seeds)
        by_kind.append(views.apply(pixels, draws, size))
    return torch.stack(by_kind, dim=1)
