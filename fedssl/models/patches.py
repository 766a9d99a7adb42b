"""An encoder's features for each patch of an image, from several of its depths."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.models import timm_models
from fedssl.models.encoders import Encoder

# A convolutional network's stages are brought to one grid, with a patch for so many pixels.
_STRIDE, _FEWEST_A_SIDE, _MOST_A_SIDE = 8, 8, 32


def patch_tokens(encoder: Encoder, images: Tensor, depths: Sequence[float]) -> Tensor:
    """Returns the N x patches x D features of float images in 0..1, row by row of a square grid.

    The features from each depth are normalised to a mean of 0 and a variance of 1, so that they all
    count alike, and then concatenated.

    Args:
        depths: Shares of the whole network, such as 0.5 for block 6 of 12. An encoder that was cut
            short gives its last block for any that it lacks.
    """
    if encoder.architecture.startswith(timm_models.PREFIX):
        maps = _maps_of_timm(encoder, images, depths)
    else:
        stages = _stages(encoder, images)
        maps = [stages[index] for index in _indices(depths, len(stages), len(stages))]
    if len({output.shape[-1] for output in maps}) > 1:
        side = min(max(images.shape[-1] // _STRIDE, _FEWEST_A_SIDE), _MOST_A_SIDE)
        maps = [F.interpolate(output.float(), side, mode="bilinear") for output in maps]
    parts = [output.float().flatten(2).mT for output in maps]
    return torch.cat([F.layer_norm(part, part.shape[-1:]) for part in parts], dim=2)


def as_grid(values: Tensor) -> Tensor:
    """Reshapes N x patches x K values to N x K x side x side, for a square grid of patches."""
    side = math.isqrt(values.shape[1])
    return values.mT.unflatten(2, (side, side))


def _indices(depths: Sequence[float], all_blocks: int, kept_blocks: int) -> list[int]:
    """Returns the index of the block at each depth, or of the last block if that one is cut off."""
    return sorted({min(max(round(depth * all_blocks), 1), kept_blocks) - 1 for depth in depths})


def _maps_of_timm(encoder: Encoder, images: Tensor, depths: Sequence[float]) -> list[Tensor]:
    """Returns the N x C x H x W feature maps of a model of timm at these depths."""
    model: Any = encoder.backbone
    if not hasattr(model, "forward_intermediates"):
        raise UsageError(
            f"--encoder {encoder.architecture} gives no features for patches: choose a ViT or a "
            "ResNet"
        )
    whole = len(model.feature_info)
    indices = _indices(depths, whole, len(model.blocks) if encoder.is_cut else whole)
    scaled = (images.contiguous(memory_format=torch.channels_last) - encoder.mean) / encoder.std
    return model.forward_intermediates(scaled, indices, stop_early=True, intermediates_only=True)


def _stages(encoder: Encoder, images: Tensor) -> list[Tensor]:
    """Returns N x C x H x W maps: those after each transformer block, or a CNN's last per size."""
    outputs: list[Tensor] = []

    def keep_output(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            outputs.append(output)

    layers = getattr(encoder.backbone, "blocks", encoder.backbone)
    with ExitStack() as hooks:
        for layer in layers.children():
            if not isinstance(layer, nn.LayerNorm):
                hooks.enter_context(layer.register_forward_hook(keep_output))
        encoder(images)
    tokens = [output for output in outputs if output.ndim == 3]
    if tokens and all(math.isqrt(output.shape[1]) ** 2 == output.shape[1] for output in tokens):
        return list(map(as_grid, tokens))
    maps = {
        output.shape[-1]: output for output in outputs if output.ndim == 4 and output.shape[-1] > 2
    }
    if not maps:
        raise UsageError(
            f"--encoder {encoder.architecture} gives no features for patches at this size: choose "
            "a ViT or a ResNet, or raise --data.image_size"
        )
    return list(maps.values())
