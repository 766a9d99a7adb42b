"""The adapters that only choose among an encoder's own tensors."""

from collections.abc import Iterator
from typing import ClassVar

from torch import nn

from fedssl.errors import UsageError
from fedssl.options.declaring import Configurable
from fedssl.options.limits import Count

WEIGHTED = nn.Linear, nn.Conv2d
_LISTS = nn.Sequential, nn.ModuleList


class Adapter(Configurable):
    """Decides what of an encoder trains. Subclasses override `adapt`."""

    flag_prefix = "adapter."

    trains: ClassVar[bool] = True

    def __init__(self) -> None:
        pass

    def adapt(self, encoder: nn.Module) -> None:
        """Change it in place. Each parameter that then needs no gradient is frozen."""
        raise NotImplementedError(f"{type(self).__name__} must override adapt")


class Full(Adapter):
    """The whole encoder trains."""

    def adapt(self, encoder: nn.Module) -> None:
        pass


class LastBlocks(Adapter):
    """The last blocks train, with whatever follows them.

    Args:
        blocks: How many residual or transformer blocks; in a plain CNN, convolutions.
    """

    def __init__(self, blocks: Count[int] = 2) -> None:
        self.blocks = blocks

    def adapt(self, encoder: nn.Module) -> None:
        encoder.requires_grad_(False)
        for layer in last_layers(encoder, self.blocks):
            layer.requires_grad_()


class Frozen(Adapter):
    """No client trains: the classifier's head is all that is learned."""

    trains = False

    def adapt(self, encoder: nn.Module) -> None:
        encoder.requires_grad_(False)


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
    """The members of its lists that have weights, but for stages, which hold blocks themselves.

    They are found from the structure, so that any family of timm has them.
    """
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
