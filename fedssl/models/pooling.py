"""The pooling by which the small CNNs turn their last feature map into features."""

import torch.nn.functional as F
from torch import Tensor, nn


class Quarters(nn.AdaptiveAvgPool2d):
    """Averages N x C x H x W maps to N x C x 2 x 2. The halves of an odd side share its middle.

    `AdaptiveAvgPool2d(2)` gives the same, but it is slow on a CPU, and MPS cannot do it for an odd
    side.
    """

    def forward(self, maps: Tensor) -> Tensor:
        sides = maps.shape[2:]
        if 1 in sides:
            return super().forward(maps)
        if sides == (2, 2):
            return maps
        return F.avg_pool2d(maps, [(side + 1) // 2 for side in sides], [s // 2 for s in sides])
