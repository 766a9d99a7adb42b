"""Computes a wide convolution of a tiny feature map as one matrix product.

The last stage of a ResNet at 64 pixels works on maps of 2 x 2. torch's CPU convolution goes row by
row, and there spends its time loading weights, so that stage takes longer than all the others
together.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEWEST_CHANNELS = 128
# In float32, narrower layers and larger maps are quicker as convolutions.
_FEWEST_FLOAT32_CHANNELS, _LONGEST_SIDE = 256, 3
# Below this many maps, laying out the dense matrix takes longer than it saves.
_FEWEST_DENSE_MAPS = 32


class SmallMapConv2d(nn.Conv2d):
    """A 3 x 3 convolution with a border of zeros, which a CPU computes as a product on tiny maps.

    It uses torch's own convolution on a GPU, and under whatever records a graph: the compiler,
    ONNX, TorchScript and torch.fx.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and runs_eagerly_on_cpu(input):
            if self._suits_dense(input):
                return self._as_dense(input)
            if self._suits_product(input):
                return self._as_product(input)
        return self._conv_forward(input, self.weight, self.bias)

    @torch.jit.unused
    def _suits_dense(self, input: Tensor) -> bool:
        is_square_of_four = input.shape[2:] == (2, 2) and self.stride == (1, 1)
        is_many = len(input) >= _FEWEST_DENSE_MAPS
        return is_square_of_four and is_many and torch.is_autocast_enabled("cpu")

    @torch.jit.unused
    def _as_dense(self, input: Tensor) -> Tensor:
        """Convolves 2 x 2 maps by one linear layer, as each output sees all four inputs."""
        taps = self.weight.to(torch.get_autocast_dtype("cpu")).permute(0, 2, 3, 1)
        windows = [taps[:, top : top + 2, left : left + 2] for top in (1, 0) for left in (1, 0)]
        bias = None if self.bias is None else self.bias.repeat(4)
        output = F.linear(input.permute(0, 2, 3, 1).flatten(1), torch.cat(windows).flatten(1), bias)
        return output.unflatten(1, (2, 2, -1)).permute(0, 3, 1, 2)

    @torch.jit.unused
    def _suits_product(self, input: Tensor) -> bool:
        if input.ndim != 4 or torch.is_autocast_enabled("cpu"):
            return False
        sides = zip(input.shape[2:], self.stride, strict=True)
        is_small = all(side <= _LONGEST_SIDE * stride for side, stride in sides)
        return is_small and self.in_channels >= _FEWEST_FLOAT32_CHANNELS

    @torch.jit.unused
    def _as_product(self, input: Tensor) -> Tensor:
        """Convolves by joining nine shifted copies of the maps (im2col) for a linear layer."""
        (height, width), (down, across) = input.shape[2:], self.stride
        padded = F.pad(input.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        shifts = [
            padded[:, top : top + height : down, left : left + width : across]
            for top in range(3)
            for left in range(3)
        ]
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(torch.cat(shifts, dim=3), weight, self.bias).permute(0, 3, 1, 2)


def speed_up_small_maps(network: nn.Module) -> None:
    """Turns each wide 3 x 3 convolution into a `SmallMapConv2d`. The state dict stays the same."""
    for layer in network.modules():
        is_wide = type(layer) is nn.Conv2d and layer.in_channels >= _FEWEST_CHANNELS
        if is_wide and is_plain_three_by_three(layer):
            layer.__class__ = SmallMapConv2d


def is_plain_three_by_three(layer: nn.Module) -> bool:
    """Returns whether a convolution is 3 x 3 with zero padding, and no dilation or groups."""
    form = layer.kernel_size, layer.padding, layer.padding_mode, layer.dilation, layer.groups
    return form == ((3, 3), (1, 1), "zeros", (1, 1), 1)


@torch.jit.unused
def runs_eagerly_on_cpu(input: Tensor) -> bool:
    """Returns whether this is an ordinary CPU tensor, from which no graph is being recorded."""
    if type(input) is not Tensor or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return input.is_cpu
