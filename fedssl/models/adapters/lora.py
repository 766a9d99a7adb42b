"""Low-rank changes (arXiv 2106.09685), with one factor frozen (arXiv 2403.12313)."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from fedssl.models.adapters.base import WEIGHTED, Adapter, last_layers
from fedssl.options.limits import Count

_ORIGINAL = "parametrizations.weight.original"


class LoRA(Adapter):
    """Each linear or convolutional weight W becomes W + B A, and only B trains.

    All clients have the same A, so the mean of their B is exactly the mean of their weights.

    Args:
        rank: The rows of A, up to the smaller side of a weight.
        blocks: How many of the last blocks are adapted; by default every layer.
    """

    def __init__(self, rank: Count[int] = 16, blocks: Count[int | None] = None) -> None:
        self.rank, self.blocks = rank, blocks

    def adapt(self, encoder: nn.Module) -> None:
        encoder.requires_grad_(False)
        for layer in last_layers(encoder, self.blocks) if self.blocks else [*encoder.modules()]:
            if isinstance(layer, WEIGHTED):
                register_parametrization(layer, "weight", _LowRank(layer.weight, self.rank))


class _LowRank(nn.Module):
    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        matrix = weight.detach().flatten(1)
        rank = min(rank, *matrix.shape)
        # Random, but leaning to the inputs that the layer responds to most.
        sketch = torch.randn(rank, len(matrix)) @ matrix @ matrix.T @ matrix
        # At this length a step on B moves W as far as the same step of Adam on W would.
        rows = torch.linalg.qr(sketch.T).Q.T * (matrix.shape[1] / rank) ** 0.5
        self.A = nn.Parameter(rows.contiguous(), requires_grad=False)
        self.B = nn.Parameter(torch.zeros(len(matrix), rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.B @ self.A).view(weight.shape)


def merged(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict as it would be without LoRA, with each change added to its weight."""
    weights = dict(weights)
    for layer in [name.removesuffix(_ORIGINAL) for name in weights if name.endswith(_ORIGINAL)]:
        b, a = (weights.pop(f"{layer}parametrizations.weight.0.{factor}") for factor in "BA")
        original = weights.pop(layer + _ORIGINAL)
        weights[f"{layer}weight"] = original + (b @ a).view(original.shape)
    return weights
