"""Views that depend on an image's pixels alone, so that every run and site makes the same ones."""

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
# One keeps the image upright, and the other also turns and mirrors it.
KINDS = _UPRIGHT, replace(_UPRIGHT, flip=0.5, turn=1)
# A ViT takes a fifth of the time on this side that it takes on 224 pixels.
LONGEST_SIDE = 112


def fixed_views(pixels: Tensor, size: Size) -> Tensor:
    """Returns N x V x C x H x W floats in 0..1: a view of each kind of each uint8 image."""
    keys, made = digests(pixels, 8).view(">u8").tolist(), []
    for place, views in enumerate(KINDS):
        each = (views.draw((1, *pixels.shape[1:]), stream(key, "view", place)) for key in keys)
        draws = Draws.joined(each)
        made.append(views.apply(pixels, draws, size))
    return torch.stack(made, dim=1)
