"""A wide convolution of a tiny map, as one matrix product.

The last stage of a ResNet at 64 pixels has 2 x 2 places. A CPU's convolution works row by row, and
there spends its time loading weights, so that stage takes longer than all the others together.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEWEST_CHANNELS, _LONGEST_SIDE = 256, 3


class SmallMapConv2d(nn.Conv2d):
    """3 x 3, with a border of zeros. It is torch's own on a GPU, under autocast, and for whatever
    records a graph: the compiler, ONNX, TorchScript and torch.fx."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and self._suits(input):
            return self._as_product(input)
        return self._conv_forward(input, self.weight, self.bias)

    @torch.jit.unused
    def _suits(self, input: Tensor) -> bool:
        if type(input) is not Tensor or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return False
        if not input.is_cpu or input.ndim != 4 or torch.is_autocast_enabled("cpu"):
            return False
        sides = zip(input.shape[2:], self.stride, strict=True)
        return all(side <= _LONGEST_SIDE * stride for side, stride in sides)

    @torch.jit.unused
    def _as_product(self, input: Tensor) -> Tensor:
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
    """In place, and with the same tensors under the same names."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.in_channels >= _FEWEST_CHANNELS:
            form = layer.kernel_size, layer.padding, layer.padding_mode, layer.dilation
            if form == ((3, 3), (1, 1), "zeros", (1, 1)) and layer.groups == 1:
                layer.__class__ = SmallMapConv2d
