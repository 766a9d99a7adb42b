"""Keeps a pass through the encoder with its autograd graph, so that it need not be made again.

A loss that calls `cohort_mean` runs twice on the same batch: to record its values, and to train.
The encoder takes most of the time, and gives the same features both times.
"""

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
        nbytes: An upper bound on the memory that its graphs and copies hold.
    """

    def __init__(self, encoder: nn.Module, is_checked: bool = False) -> None:
        self.encoder, self.is_checked, self.nbytes = encoder, is_checked, 0
        # Each is by the number of the call. The last is set only by `deferring_backward`.
        self._outputs: dict[int, Tensor] = {}
        self._copies: dict[int, list[object]] = {}
        self._leaves: dict[int, Tensor] | None = None

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Within the block, the encoder's n-th call returns what its n-th call returned before.

        A call that has not been recorded yet is made, and recorded.
        """
        forward, calls = self.encoder.forward, itertools.count()

        def play(*inputs: Tensor) -> Tensor:
            call = next(calls)
            if not self._can_replay(call, inputs):
                if self.is_checked:
                    self._copies[call] = list(map(self._copy, self._sources(inputs)))
                # Under these hooks autograd does not object that a saved weight was written to.
                with torch.autograd.graph.saved_tensors_hooks(
                    self._count_bytes, lambda saved: saved
                ):
                    self._outputs[call] = forward(*inputs)
            output = self._outputs[call]
            if self._leaves is not None and output.requires_grad:
                output = self._leaves.setdefault(call, output.detach().requires_grad_())
            return output.clone()  # the loss may change it in place

        vars(self.encoder)["forward"] = play
        try:
            yield
        finally:
            del vars(self.encoder)["forward"]

    @contextmanager
    def deferring_backward(self) -> Iterator[None]:
        """Within the block, backward passes stop at the features.

        At its end, the sum of their gradients goes through the encoder in a single pass.
        """
        self._leaves = {}
        yield
        gradients = {
            call: leaf.grad for call, leaf in self._leaves.items() if leaf.grad is not None
        }
        torch.autograd.backward(
            [self._outputs[call] for call in gradients], list(gradients.values())
        )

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
        return (
            self._count_bytes(source).clone() if isinstance(source, Tensor) else copy.copy(source)
        )

    def _count_bytes(self, saved: Tensor) -> Tensor:
        """Adds the tensor's size to `nbytes`, and returns it for the graph to keep."""
        self.nbytes += saved.nbytes
        return saved.detach()


def _is_same(before: object, now: object) -> bool:
    if isinstance(before, Tensor) or isinstance(now, Tensor):
        return isinstance(before, Tensor) and isinstance(now, Tensor) and torch.equal(before, now)
    return before == now


_KNOWN_LIBRARIES = "torch", "torchvision", "timm", "fedssl"


def is_pure(encoder: nn.Module) -> bool:
    """Returns whether, in training, each image's features depend only on it and on the weights.

    BatchNorm and dropout are the usual reasons why they do not.
    """

    def is_impure(layer: nn.Module) -> bool:
        if type(layer).__module__.partition(".")[0] not in _KNOWN_LIBRARIES:
            return True  # its forward may draw random numbers, or mix the images
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            return layer.training
        chances = (getattr(layer, name, 0) for name in ("p", "drop_prob", "prob", "dropout"))
        return any(isinstance(chance, float) and chance > 0 for chance in chances)

    return not any(map(is_impure, encoder.modules()))
