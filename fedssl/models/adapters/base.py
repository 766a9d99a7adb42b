"""The adapters that only choose among an encoder's own tensors."""

from typing import ClassVar

from torch import nn

from fedssl.models.adapters.blocks import last_layers
from fedssl.options.declaring import Configurable
from fedssl.options.limits import Count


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
