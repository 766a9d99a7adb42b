"""One pass through an encoder, kept with its graph so that a second need not be made."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Tape:
    """The encoder's weights may be overwritten in between, if they are back by the backward pass.

    Attributes:
        nbytes: The most memory that its graphs hold.
    """

    def __init__(self, encoder: nn.Module) -> None:
        self.encoder, self.nbytes = encoder, 0
        self._outputs: list[Tensor] = []
        self._ends: dict[int, Tensor] | None = None

    @contextmanager
    def playing(self) -> Iterator[None]:
        """The encoder's first call gives what its first call gave before, if any; and so on."""
        forward, calls = self.encoder.forward, itertools.count()

        def play(*inputs: Tensor) -> Tensor:
            if (call := next(calls)) == len(self._outputs):
                # Under these hooks autograd does not object that a saved weight was written to.
                with torch.autograd.graph.saved_tensors_hooks(self._count, lambda saved: saved):
                    self._outputs.append(forward(*inputs))
            output = self._outputs[call]
            if self._ends is not None and output.requires_grad:
                output = self._ends.setdefault(call, output.detach().requires_grad_())
            return output.clone()  # the loss may change it in place

        vars(self.encoder)["forward"] = play
        try:
            yield
        finally:
            del vars(self.encoder)["forward"]

    @contextmanager
    def deferring_backward(self) -> Iterator[None]:
        """Gradients stop at the features, and their sum goes through the encoder at the end."""
        self._ends = {}
        yield
        reached = {call: end.grad for call, end in self._ends.items() if end.grad is not None}
        torch.autograd.backward([self._outputs[call] for call in reached], list(reached.values()))

    def _count(self, saved: Tensor) -> Tensor:
        self.nbytes += saved.nbytes
        return saved.detach()


def is_pure(encoder: nn.Module) -> bool:
    """Whether in training each image's features follow from that image and the weights alone."""

    def is_impure(layer: nn.Module) -> bool:
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            return layer.training
        chances = (getattr(layer, name, 0) for name in ("p", "drop_prob", "prob", "dropout"))
        return any(isinstance(chance, float) and chance > 0 for chance in chances)

    return not any(map(is_impure, encoder.modules()))
