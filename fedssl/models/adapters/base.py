"""The base class of adapters, and those that only freeze some of an encoder's own tensors."""

from collections.abc import Iterator
from typing import ClassVar

from torch import nn

from fedssl.errors import UsageError
from fedssl.options.declaring import Configurable
from fedssl.options.limits import Count

_LISTS = nn.Sequential, nn.ModuleList


class Adapter(Configurable):
    """Decides which part of an encoder trains. A subclass overrides `adapt`.

    A frozen tensor is sent to each client once, and is in no later message.

    Attributes:
        trains: Whether any part of the encoder trains. If none does, no client is asked to train.

    Example:
        >>> import fedssl
        >>> class BiasesOnly(fedssl.Adapter):
        ...     def adapt(self, encoder):
        ...         for name, parameter in encoder.named_parameters():
        ...             parameter.requires_grad_(name.endswith("bias"))
        >>> method = fedssl.SimCLR(encoder="tiny_cnn", adapter=BiasesOnly())
    """

    flag_prefix = "adapter."

    trains: ClassVar[bool] = True

    def __init__(self) -> None:
        pass

    def adapt(self, encoder: nn.Module) -> None:
        """Changes the encoder in place. Each parameter that then needs no gradient is frozen."""
        raise NotImplementedError(f"{type(self).__name__} must override adapt")


class Full(Adapter):
    """Trains the whole encoder. This is the default."""

    def adapt(self, encoder: nn.Module) -> None:
        pass


class LastBlocks(Adapter):
    """Trains the last blocks of the encoder, with whatever layers follow them.

    Args:
        blocks: How many residual or transformer blocks train. In a plain CNN, each convolution is a
            block.

    Example:
        >>> import fedssl
        >>> method = fedssl.SimCLR(encoder="resnet18", adapter=fedssl.LastBlocks(blocks=2))
    """

    def __init__(self, blocks: Count[int] = 2) -> None:
        self.blocks = blocks

    def adapt(self, encoder: nn.Module) -> None:
        encoder.requires_grad_(False)
        for layer in last_layers(encoder, self.blocks):
            layer.requires_grad_()


class Frozen(Adapter):
    """Trains none of the encoder, so that the run only fits the classifier's head.

    Example:
        >>> import fedssl
        >>> method = fedssl.SimCLR(encoder="tiny_cnn", adapter=fedssl.Frozen())
    """

    trains = False

    def adapt(self, encoder: nn.Module) -> None:
        encoder.requires_grad_(False)


def has_weight_matrix(layer: nn.Module) -> bool:
    """Returns whether this is a linear layer, or a convolution over any number of axes."""
    if isinstance(layer, nn.Conv1d | nn.Conv3d):
        return layer.out_channels > 1  # timm's channel attention has a lone filter, and no matrix
    return isinstance(layer, nn.Linear | nn.Conv2d)


def last_layers(encoder: nn.Module, blocks: int) -> list[nn.Module]:
    """Returns every module from the start of that many last blocks to the end of the encoder."""
    all_blocks, layers = list(blocks_of(encoder)), list(encoder.modules())
    if blocks > len(all_blocks):
        raise UsageError(
            f"--adapter.blocks {blocks} is more than the encoder's {len(all_blocks)}: lower it, "
            "or use --adapter Full"
        )
    return layers[layers.index(all_blocks[-blocks]) :]


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the network's blocks in order, such as its residual or transformer blocks.

    A block is a member of a `Sequential` or `ModuleList` that has weights, unless it is a stage.
    Going by the structure, and not by names, finds the blocks of any family of timm.
    """
    for child in filter(_has_weights, module.children()):
        if isinstance(module, _LISTS) and not _is_stage(child):
            yield child
        else:
            yield from blocks_of(child)


def _is_stage(module: nn.Module) -> bool:
    """Returns whether the module holds a list of blocks itself, as `layer1` of a ResNet does."""
    lists = [each for each in module.modules() if isinstance(each, _LISTS)]
    members = (member for each in lists for member in each)
    return any(sum(map(has_weight_matrix, member.modules())) > 1 for member in members)


def _has_weights(module: nn.Module) -> bool:
    return any(map(has_weight_matrix, module.modules()))
