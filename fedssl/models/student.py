"""`student_cnn`, the small CNN that learns by distillation to replace a large encoder."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.models.sprint import sprint_cnn

FEATURES = 128
_WIDTHS = 48, 96, 96, 192, 192
SIDE = 56


class Shrink(nn.Module):
    """Averages squares of pixels, so that an image of any size comes near `SIDE`."""

    def forward(self, images: Tensor) -> Tensor:
        factor = (min(images.shape[-2:]) + SIDE // 2) // SIDE
        return F.avg_pool2d(images, factor) if factor > 1 else images


def student_cnn(norm_layer: Callable[[int], nn.Module]) -> nn.Module:
    """Returns a narrow `sprint_cnn`, from N x 3 x H x W images of any size to N x `FEATURES`."""
    network = sprint_cnn(_WIDTHS, norm_layer)
    return nn.Sequential(Shrink(), network, nn.Linear(4 * _WIDTHS[-1], FEATURES))
