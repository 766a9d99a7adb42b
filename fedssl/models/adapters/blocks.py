"""An encoder's blocks, found from its structure, so that any family of timm has them."""

from collections.abc import Iterator

from torch import nn

from fedssl.errors import UsageError

WEIGHTED = nn.Linear, nn.Conv2d
_LISTS = nn.Sequential, nn.ModuleList


def last_layers(encoder: nn.Module, blocks: int) -> list[nn.Module]:
    """Every module from the start of that many last blocks to the end."""
    found, layers = list(blocks_of(encoder)), list(encoder.modules())
    if blocks > len(found):
        raise UsageError(
            f"--adapter.blocks {blocks} is more than the encoder's {len(found)}: lower it, or use "
            "--adapter Full"
        )
    return layers[layers.index(found[-blocks]) :]


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its lists that have weights, but for stages, which hold blocks themselves."""
    for child in filter(_has_weights, module.children()):
        if isinstance(module, _LISTS) and not _is_stage(child):
            yield child
        else:
            yield from blocks_of(child)


def _is_stage(module: nn.Module) -> bool:
    members = (member for each in module.modules() if isinstance(each, _LISTS) for member in each)
    return any(sum(isinstance(m, WEIGHTED) for m in member.modules()) > 1 for member in members)


def _has_weights(module: nn.Module) -> bool:
    return any(isinstance(layer, WEIGHTED) for layer in module.modules())
