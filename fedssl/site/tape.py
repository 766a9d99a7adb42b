"""One pass through an encoder, kept with its graph so that a second need not be made."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Tape:
    """Records an encoder's calls, and gives their outputs again in place of a second pass.

    The encoder's weights may be overwritten in between, if they are back by the backward pass.

    Args:
        encoder: The network whose calls are recorded.
        is_checked: Whether other code may change the weights or the inputs before a replay. The
            tape then keeps a copy of both, and makes the pass anew if it finds other values.

    Attributes:
        nbytes: The most memory that its graphs and copies hold.
    """

    def __init__(self, encoder: nn.Module, is_checked: bool = False) -> None:
        self.encoder, self.is_checked, self.nbytes = encoder, is_checked, 0
        self._outputs: dict[int, Tensor] = {}
        self._copies: dict[int, list[object]] = {}
        self._ends: dict[int, Tensor] | None = None

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Within the block, the encoder's n-th call gives what its n-th call gave before."""
        forward, calls = self.encoder.forward, itertools.count()

        def play(*inputs: Tensor) -> Tensor:
            call = next(calls)
            if not self._can_replay(call, inputs):
                if self.is_checked:
                    self._copies[call] = list(map(self._copy, self._sources(inputs)))
                # Under these hooks autograd does not object that a saved weight was written to.
                with torch.autograd.graph.saved_tensors_hooks(self._count, lambda saved: saved):
                    self._outputs[call] = forward(*inputs)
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

    def _can_replay(self, call: int, inputs: Sequence[Tensor]) -> bool:
        if call not in self._outputs:
            return False
        if not self.is_checked:
            return True
        before, now = self._copies[call], self._sources(inputs)
        is_same = len(before) == len(now) and all(map(_is_same, before, now))
        return is_same and is_pure(self.encoder)

    def _sources(self, inputs: Sequence[Tensor]) -> list[object]:
        """Returns what a pass's output and gradients follow from.

        The graph reads the weights from the memory that they were in, so their addresses count too.
        """
        trained = [weight for weight in self.encoder.parameters() if weight.requires_grad]
        tensors = [*trained, *self.encoder.buffers()]
        return [*inputs, *tensors, [tensor.data_ptr() for tensor in tensors]]

    def _copy(self, source: object) -> object:
        return self._count(source).clone() if isinstance(source, Tensor) else copy.copy(source)

    def _count(self, saved: Tensor) -> Tensor:
        self.nbytes += saved.nbytes
        return saved.detach()


def _is_same(before: object, now: object) -> bool:
    if isinstance(before, Tensor) or isinstance(now, Tensor):
        return isinstance(before, Tensor) and isinstance(now, Tensor) and torch.equal(before, now)
    return before == now


_KNOWN_LIBRARIES = "torch", "torchvision", "timm", "fedssl"


def is_pure(encoder: nn.Module) -> bool:
    """Whether in training each image's features follow from that image and the weights alone."""

    def is_impure(layer: nn.Module) -> bool:
        if type(layer).__module__.partition(".")[0] not in _KNOWN_LIBRARIES:
            return True  # its forward may draw random numbers, or mix the images
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            return layer.training
        chances = (getattr(layer, name, 0) for name in ("p", "drop_prob", "prob", "dropout"))
        return any(isinstance(chance, float) and chance > 0 for chance in chances)

    return not any(map(is_impure, encoder.modules()))
