"""Starts a new run from a stored encoder, perhaps at another image size or number of bands."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.models.encoders import Encoder
from fedssl.models.export import load_encoder
from fedssl.models.own_encoder import OwnEncoder
from fedssl.models.sprint import WhitenedConv2d
from fedssl.options.sizes import Size, height_and_width, size_text


def encoder_from(
    path: str, image_size: Size, channels: int = 3, reading: Mapping[str, Any] | None = None
) -> Encoder:
    """Returns the encoder of a run or file, ready to train on inputs of this size and bands."""
    stored = load_encoder(path)
    if isinstance(stored, OwnEncoder):
        own = OwnEncoder(stored.code, stored.backbone, image_size, channels, reading)
        own.seed = stored.seed
        if channels == stored.channels:
            own.set_scaling(**stored.scaling)
        return own.train()
    mean, std = stored.scaling["mean"], stored.scaling["std"]
    encoder = Encoder(stored.architecture, stored.norm, image_size, mean, std, channels=channels)
    if channels != stored.channels:
        _change_bands(stored, channels)
    refusal = UsageError(
        f"--encoder {path} has other layers at {size_text(image_size)} pixels: "
        f"use --data.image_size {size_text(stored.image_size)}"
    )
    if _has_other_grid(stored, image_size):
        raise refusal
    try:
        encoder.load_state_dict(stored.state_dict())
    except RuntimeError as error:
        raise refusal from error
    return encoder


def _has_other_grid(stored: Encoder, image_size: Size) -> bool:
    """Returns whether the encoder learned position embeddings for another aspect ratio.

    Their number could still fit the new size, but they would stand for other places.
    """
    height, width = height_and_width(stored.image_size)
    new_height, new_width = height_and_width(image_size)
    has_positions = any(name.endswith(("pos_embed", "positions")) for name in stored.state_dict())
    return has_positions and height * new_width != width * new_height


def _change_bands(encoder: Encoder, channels: int) -> None:
    """Gives the encoder's first convolution weights for this many input bands."""
    first = next(layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d))
    if isinstance(first, WhitenedConv2d):
        first.set_filters(_filters_for(first.filters().detach(), channels))
    else:
        first.weight = nn.Parameter(_filters_for(first.weight.detach(), channels))


def _filters_for(weight: Tensor, channels: int) -> Tensor:
    """Returns K x `channels` x H x W filters that respond to a grey image as `weight` does.

    With more bands, each old band's filter is divided among the new bands that repeat it. With
    fewer, the filters of several old bands are added.
    """
    old_channels = weight.shape[1]
    filters = weight.new_zeros(len(weight), channels, *weight.shape[2:])
    for band in range(old_channels):
        new_bands = filters[:, band % channels :: old_channels]
        new_bands += weight[:, band, None] / new_bands.shape[1]
    return filters
