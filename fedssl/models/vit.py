"""A vision transformer (arXiv 2010.11929) that is small enough for a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedssl.options.sizes import Size, height_and_width, longer_side

WIDTH = 96
HEAD_WIDTH = 32
_DEPTH = 4


def patch_size(image_size: Size) -> int:
    """Returns the side of `TinyViT`'s patches, which grows with the image so that they stay few."""
    side = longer_side(image_size)
    return 4 if side <= 48 else 8 if side <= 96 else 16


class TinyViT(nn.Module):
    """A ViT of four blocks, from N x 3 x H x W images to the N x `WIDTH` means of their tokens.

    Its position embeddings are fixed waves, so it takes any multiple of its patch as a side.
    """

    def __init__(self, image_size: Size) -> None:
        super().__init__()
        patch = patch_size(image_size)
        self.embedding = nn.Conv2d(3, WIDTH, patch, stride=patch)
        self.blocks = transformer(WIDTH, _DEPTH)

    def tokens(self, images: Tensor, patches: Tensor | None = None) -> Tensor:
        """Returns the N x T x `WIDTH` output tokens, of all patches or only of these N x K ones."""
        grid = self.embedding(images)
        tokens = grid.flatten(2).mT + positions(grid.shape[-2:], WIDTH, images.device)
        return self.blocks(tokens if patches is None else select(tokens, patches))

    def forward(self, images: Tensor) -> Tensor:
        return self.tokens(images).mean(dim=1)


def select(tokens: Tensor, indices: Tensor) -> Tensor:
    """Returns, of N x T x D tokens, the N x K x D at each image's own N x K indices."""
    return tokens.gather(1, indices[:, :, None].expand(-1, -1, tokens.shape[2]))


def positions(grid: Size, width: int, device: torch.device) -> Tensor:
    """Returns patches x `width` sinusoidal position embeddings for a grid, row by row."""
    rows, columns = height_and_width(grid)
    frequencies = 100 ** -torch.linspace(0, 1, width // 4, device=device)
    angles = torch.arange(max(rows, columns), device=device)[:, None] * frequencies
    waves = torch.cat([angles.sin(), angles.cos()], dim=1)
    of_rows = waves[:rows].repeat_interleave(columns, dim=0)
    return torch.cat([of_rows, waves[:columns].repeat(rows, 1)], dim=1)


def transformer(width: int, depth: int) -> nn.Module:
    """Returns that many transformer blocks and a last norm, for N x T x `width` tokens."""
    return nn.Sequential(*(_Block(width) for _ in range(depth)), nn.LayerNorm(width))


class _Block(nn.Module):
    """A transformer block with the norm before its self-attention and before its MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        tokens = tokens + self.merge(attended)
        return tokens + self.mlp(tokens)
