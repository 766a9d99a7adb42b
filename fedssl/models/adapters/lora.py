"""Low-rank adaptation, in the form that can be averaged across clients."""

from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from fedssl.errors import UsageError
from fedssl.models.adapters.base import Adapter, has_weight_matrix, last_layers
from fedssl.options.limits import Count

_ORIGINAL = "parametrizations.weight.original"
_FACTOR_B = "parametrizations.weight.0.B"


class LoRA(Adapter):
    """Low-rank adaptation (arXiv 2106.09685), with one factor frozen (arXiv 2403.12313).

    Each linear or convolutional weight W, seen as an outputs x inputs matrix, becomes W + B A, and
    only B trains. All clients have the same A, so the mean of their B gives exactly the mean of
    their weights.

    Args:
        rank: The number of rows of A. It is at most the smaller side of a weight.
        blocks: How many of the last blocks are adapted. By default every layer is.

    Example:
        >>> import fedssl
        >>> method = fedssl.SimCLR(encoder="resnet18", adapter=fedssl.LoRA(rank=8, blocks=2))
    """

    def __init__(self, rank: Count[int] = 16, blocks: Count[int | None] = None) -> None:
        self.rank, self.blocks = rank, blocks

    def adapt(self, encoder: nn.Module) -> None:
        encoder.requires_grad_(False)
        layers = last_layers(encoder, self.blocks) if self.blocks else list(encoder.modules())
        adapted = list(filter(has_weight_matrix, layers))
        _check_adaptable(encoder, adapted)
        for layer in adapted:
            low_rank = _LowRank(layer.get_parameter("weight"), self.rank)
            register_parametrization(layer, "weight", low_rank)


def _check_adaptable(encoder: nn.Module, layers: list[nn.Module]) -> None:
    """Refuses layers whose changes could not be merged back into one weight each."""
    uses = Counter(id(weight) for _, weight in encoder.named_parameters(remove_duplicate=False))
    if not layers:
        obstacle = "no linear or convolutional layer"
    elif not all(isinstance(layer.weight, nn.Parameter) for layer in layers):
        obstacle = "a weight that is computed, as by spectral or weight norm"
    elif any(uses[id(layer.weight)] > 1 for layer in layers):
        obstacle = "tied weights"
    else:
        return
    raise UsageError(
        f"--adapter LoRA cannot adapt an encoder with {obstacle}: use LastBlocks or Full"
    )


class _LowRank(nn.Module):
    """The parametrisation that adds B A to a weight. B starts at zero."""

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        matrix = weight.detach().flatten(1)
        rank = min(rank, *matrix.shape)
        # A randomised range finder: A's rows roughly span the weight's top right singular vectors.
        sketch = torch.randn(rank, len(matrix)) @ matrix @ matrix.T @ matrix
        # The rows are orthogonal. Their norm makes a step of Adam on B change the weight as much as
        # a step on the weight itself would, so that the same learning rate suits both.
        rows = torch.linalg.qr(sketch.T).Q.T * (matrix.shape[1] / rank) ** 0.5
        self.A = nn.Parameter(rows.contiguous(), requires_grad=False)
        self.B = nn.Parameter(torch.zeros(len(matrix), rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.B @ self.A).view(weight.shape)


def merged(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the state dict as it would be without LoRA, with each B A added to its weight."""
    weights = dict(weights)
    for layer in [name.removesuffix(_FACTOR_B) for name in weights if name.endswith(_FACTOR_B)]:
        b, a = (weights.pop(f"{layer}parametrizations.weight.0.{factor}") for factor in "BA")
        original = weights.pop(layer + _ORIGINAL)
        weights[f"{layer}weight"] = original + (b @ a).view(original.shape)
    return weights
