"""Marks the tensors of a network that never change, so that they need reach a client only once."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

Module = TypeVar("Module", bound=nn.Module)

# Set on each layer, so that it holds in copies and under any name.
_FROZEN = "frozen_tensors"


def freeze(network: nn.Module, statistics: bool) -> None:
    """Marks as frozen each parameter that needs no gradient, and its layer's BatchNorm statistics.

    Args:
        network: The network, which is changed in place.
        statistics: Whether to freeze the BatchNorm statistics of the layers that train too.
    """
    for layer in network.modules():
        names = [name for name, p in layer.named_parameters(recurse=False) if not p.requires_grad]
        if isinstance(layer, _BatchNorm) and (statistics or names):
            names += [name for name, _ in layer.named_buffers(recurse=False)]
        if names:
            setattr(layer, _FROZEN, names)
    hold_statistics(network)


def hold_statistics(network: nn.Module) -> None:
    """Puts each BatchNorm layer with frozen statistics in eval mode, which `train()` undoes."""
    for layer in network.modules():
        if "running_mean" in vars(layer).get(_FROZEN, ()):
            layer.training = False


def frozen_ids(model: nn.Module) -> set[int]:
    """Returns the `id` of each tensor that `freeze` marked."""
    layers = model.modules()
    return {id(getattr(layer, name)) for layer in layers for name in vars(layer).get(_FROZEN, ())}


def frozen_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the frozen tensors by name, not as copies. A tied tensor is listed once."""
    frozen, named = frozen_ids(model), [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor.detach() for name, tensor in named if id(tensor) in frozen}


@contextmanager
def still_frozen(network: nn.Module) -> Iterator[None]:
    """Keeps the marks of `freeze` across a block that replaces layers, as SyncBatchNorm's does."""
    marks = {name: vars(layer).get(_FROZEN) for name, layer in network.named_modules()}
    yield
    for name, layer in network.named_modules():
        if marks.get(name):
            setattr(layer, _FROZEN, marks[name])
    hold_statistics(network)


def copy_beside(network: Module) -> Module:
    """Returns a deep copy that shares the frozen parameters with the original, to save memory."""
    frozen = frozen_ids(network)
    return copy.deepcopy(network, {id(p): p for p in network.parameters() if id(p) in frozen})
