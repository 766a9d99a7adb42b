"""The compact convolutional transformer (arXiv 2104.05704), without its dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.options.sizes import Size, height_and_width

WIDTH = 256
_HEADS, _DEPTH = 4, 7


class CCT(nn.Module):
    """CCT with 7 blocks, from N x 3 x H x W images to N x `WIDTH` features.

    Its tokenizer is 3 x 3 convolutions that each halve the sides, until no side has over 16 tokens.
    The features are a learned weighted mean of the tokens, which the paper calls sequence pooling.
    """

    def __init__(self, image_size: Size) -> None:
        super().__init__()
        self.tokenizer, channels = nn.Sequential(), 3
        rows, columns = height_and_width(image_size)
        while channels != WIDTH:
            rows, columns = (rows + 1) // 2, (columns + 1) // 2
            outputs = WIDTH if max(rows, columns) <= 16 else 64
            convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
            nn.init.kaiming_normal_(convolution.weight)
            self.tokenizer.extend([convolution, nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)])
            channels = outputs
        positions = nn.init.trunc_normal_(torch.empty(rows * columns, WIDTH), std=0.2)
        self.positions = nn.Parameter(positions)
        self.blocks = nn.Sequential(*(_Block() for _ in range(_DEPTH)), nn.LayerNorm(WIDTH))
        self.importance = _linear(WIDTH, 1)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.blocks(self.tokenizer(images).flatten(2).mT + self.positions)
        return (self.importance(tokens).softmax(dim=1) * tokens).sum(dim=1)


class _Block(nn.Module):
    """A transformer block, as the authors' code has it."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), _linear(WIDTH, 3 * WIDTH, bias=False))
        self.merge, self.norm = _linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(_linear(WIDTH, 2 * WIDTH), nn.GELU(), _linear(2 * WIDTH, WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        # As in the authors' code, the second norm lies on the residual path itself.
        tokens = self.norm(tokens + self.merge(attended))
        return tokens + self.mlp(tokens)


def _linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """Returns a linear layer with the paper's initialisation."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.trunc_normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
