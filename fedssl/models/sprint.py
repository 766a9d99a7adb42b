"""`sprint_cnn`, a small CNN that is designed to learn the most per second of training on a CPU."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from fedssl.models import winograd
from fedssl.models.pooling import Quarters
from fedssl.models.small_maps import SmallMapConv2d, is_plain_three_by_three, runs_eagerly_on_cpu
from fedssl.runtime.products import may_round_products

# The first layer's stride and the max-pool after it each halve the side.
_FIRST_REDUCTION = 4
# So many pixels go through the layers together, so that their maps stay in the processor's cache.
_CHUNK_PIXELS = 224 * 32 * 32
# Below this many images, transforming the kernels takes longer than it saves.
_FEWEST_IMAGES = 16
_QUARTERS = Quarters(2)


class WhitenedConv2d(nn.Conv2d):
    """A first layer, of 4 x 4 with stride 2, that sees each patch with its fine detail amplified.

    Brightness at low frequencies would otherwise dominate every gradient. The amplification follows
    the usual spectrum of photographs, so it needs no statistics of any client's images.
    """

    whitening: Tensor

    def __init__(self, bands: int, width: int) -> None:
        super().__init__(bands, width, kernel_size=4, stride=2, padding=1, bias=False)
        self.reset_whitening()

    def reset_whitening(self) -> None:
        """Makes the whitening matrix for as many bands as the weight has."""
        self.register_buffer("whitening", _whitening(self.weight.shape[1], 4), persistent=False)

    def filters(self) -> Tensor:
        """Returns the weights as they act on the plain pixels, K x bands x 4 x 4."""
        return (self.weight.flatten(1) @ self.whitening).view(self.weight.shape)

    def set_filters(self, filters: Tensor) -> None:
        """Sets the weights that give these `filters`, which may be for another number of bands."""
        self.weight = nn.Parameter(torch.empty_like(filters))
        self.reset_whitening()
        self.weight.data = (filters.flatten(1) @ self.whitening.inverse()).view(filters.shape)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.filters(), None)


def sprint_cnn(
    widths: Sequence[int], norm_layer: Callable[[int], nn.Module], read_layers: int = 1
) -> nn.Module:
    """Returns a network from N x 3 x H x W images to N x 4 sum(widths[-read_layers:]) features.

    The widths are those of a `WhitenedConv2d` and of the 3 x 3 convolutions after it. The first and
    the third layer end in a max-pool, so most weights work on maps of an eighth of the image's
    side. The features are the means of the quarters of the last `read_layers` maps.
    """
    convolutions: list[nn.Module] = [WhitenedConv2d(3, widths[0])]
    convolutions += [_near_identity(inputs, outputs) for inputs, outputs in pairwise(widths)]
    layers = []
    for depth, (convolution, width) in enumerate(zip(convolutions, widths, strict=True)):
        pools = [nn.MaxPool2d(2, ceil_mode=True)] if depth in (0, 2) else []
        layers += [convolution, *pools, norm_layer(width), nn.GELU()]
    network = WinogradSequential(*layers, Quarters(2), nn.Flatten())
    activations = [layer for layer in range(len(layers)) if isinstance(layers[layer], nn.GELU)]
    network.extra_feature_layers = tuple(activations[-read_layers:-1])
    return network


class WinogradSequential(nn.Sequential):
    """Runs the layers of `sprint_cnn` through `winograd` where that is quicker.

    That is in float32 on a CPU, for images of up to 32 pixels. The result is that of the plain
    layers to about four digits.

    Attributes:
        extra_feature_layers: The indices of the earlier layers whose pooled maps come first in the
            features. No gradient flows back through those, so they stay more general.
    """

    extra_feature_layers: tuple[int, ...] = ()

    def forward(self, input: Tensor) -> Tensor:
        if self._suits_winograd(input):
            return self._with_winograd(input)
        maps, earlier = input, []
        for index, layer in enumerate(self):
            maps = layer(maps)
            if index in self.extra_feature_layers:
                earlier.append(_QUARTERS(maps.detach()).flatten(1))
        return torch.cat([*earlier, maps], dim=1) if earlier else maps

    def _suits_winograd(self, images: Tensor) -> bool:
        """Returns whether the quick path applies. Tracing and hooks need the plain layers."""
        if not runs_eagerly_on_cpu(images):
            return False
        if images.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return False
        if may_round_products():  # interpolation would multiply that error many times over
            return False
        count, _, height, width = images.shape
        is_small = height == width <= _FIRST_REDUCTION * winograd.LONGEST_SIDE
        is_whole = isinstance(self[0], WhitenedConv2d) and isinstance(self[-1], nn.Flatten)
        return is_small and count >= _FEWEST_IMAGES and is_whole and all(map(_is_plain, self))

    def _with_winograd(self, images: Tensor) -> Tensor:
        """Computes the features in chunks that fit the cache, on H x W x N x C maps."""
        first, *others, _ = self
        assert isinstance(first, WhitenedConv2d)
        filters, kernels, features = first.filters().permute(0, 2, 3, 1).flatten(1), {}, []
        for chunk in images.tensor_split(math.ceil(images[:, 0].numel() / _CHUNK_PIXELS)):
            maps, earlier = F.linear(_patches(chunk), filters), []
            for index, layer in enumerate(others, start=1):
                if isinstance(layer, nn.Conv2d):
                    if layer not in kernels:
                        kernels[layer] = winograd.transformed_kernel(layer.weight, len(maps))
                    maps = winograd.convolve(maps, kernels[layer])
                else:
                    maps = _across_images(layer, maps)
                if index in self.extra_feature_layers:
                    earlier.append(_across_images(_QUARTERS, maps.detach()))
            pooled = [quarters.permute(2, 3, 0, 1).flatten(1) for quarters in (*earlier, maps)]
            features.append(torch.cat(pooled, dim=1))
        return torch.cat(features)


def _near_identity(inputs: int, outputs: int) -> nn.Conv2d:
    """Returns a convolution whose first channels pass its input on, which speeds up the start."""
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight.data[:inputs])
    return convolution


def _is_plain(layer: nn.Module) -> bool:
    """Returns whether the layer is as `sprint_cnn` made it, apart from its weights."""
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks:
        return False
    kind = type_before_parametrizations(layer)
    if kind in (nn.Conv2d, SmallMapConv2d):
        return is_plain_three_by_three(layer) and layer.stride == (1, 1) and layer.bias is None
    if kind is nn.GroupNorm:
        return bool(layer.affine)
    return kind in (WhitenedConv2d, nn.MaxPool2d, nn.GELU, Quarters, nn.Flatten)


def _patches(images: Tensor) -> Tensor:
    """Returns what the first layer sees at each position, as H x W x N x (4 x 4 x bands)."""
    bordered = F.pad(images.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    return bordered.unfold(1, 4, 2).unfold(2, 4, 2).permute(1, 2, 0, 4, 5, 3).flatten(3)


def _across_images(layer: nn.Module, maps: Tensor) -> Tensor:
    """Applies a layer that treats each image separately to H x W x N x C maps, in that layout.

    In memory those are one image of N x C channels in torch's channels-last format.
    """
    count = maps.shape[2]
    as_one = maps.flatten(2)[None].permute(0, 3, 1, 2)
    if isinstance(layer, nn.GroupNorm):
        scales, shifts = layer.weight.repeat(count), layer.bias.repeat(count)
        as_one = F.group_norm(as_one, count * layer.num_groups, scales, shifts, layer.eps)
    else:
        as_one = layer(as_one)
    return as_one.permute(0, 2, 3, 1).squeeze(0).unflatten(2, (count, -1))


def _whitening(bands: int, side: int) -> Tensor:
    """Returns the matrix that scales each cosine wave in a patch by its frequency and colour."""
    waves = torch.kron(_cosines(bands), torch.kron(_cosines(side), _cosines(side)))
    steps = torch.arange(side).float()
    frequencies = torch.hypot(steps[:, None], steps).flatten()
    # Brightness varies most, and each contrast between the bands far less.
    of_colour = (4 * torch.arange(bands).float()).clamp(1, 8)
    gains = torch.outer(of_colour, (0.5 + frequencies) ** 1.3).flatten().clamp(max=12)
    return waves.T @ (gains[:, None] * waves) / gains.mean()


def _cosines(length: int) -> Tensor:
    """Returns the orthonormal basis of the discrete cosine transform, a wave in each row."""
    steps = torch.arange(length).float()
    return F.normalize(torch.cos(math.pi * steps[:, None] * (steps + 0.5) / length), dim=1)
