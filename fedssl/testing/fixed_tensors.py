"""Finds the tensors that a loss reads from a new address each time that a client trains.

A CUDA graph holds the address of every tensor of the model, so each new address records a new
graph.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedssl.data import Batch
from fedssl.federation import Federation
from fedssl.methods import Method


class ReplacedTensors(Callback):
    """A callback that watches which of the method's tensors its loss reads, and where they lie.

    Attributes:
        names: After a run, the names of the tensors that were replaced, and not copied into.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Makes each method that trains call `_watched_loss` in place of its own `loss`."""
        models: list[Any] = [pl_module]
        if isinstance(pl_module, Federation):
            models = [each.model for each in pl_module.client_trainers]
        for model in models:
            model.use(replace(model.context, loss=partial(self._watched_loss, model, {})))

    def _watched_loss(self, model: Method, known: dict[str, Tensor], batch: Batch) -> Tensor:
        """Returns the model's loss, and notes each tensor that has left its `known` address."""
        # Holding each tensor stops its id and its address from being used again.
        held = {id(tensor): (name, tensor) for name, tensor in _tensors_of(model)}

        def note(tensor: Tensor) -> None:
            if id(tensor) in held:
                name = held[id(tensor)][0]
                first = known.setdefault(f"{name} {tensor.shape}", tensor.detach())
                if first.data_ptr() != tensor.data_ptr():
                    self.names.add(name)

        with _Reading(note):
            return model.loss(batch)


class _Reading(TorchFunctionMode):
    """Within this mode, `note` is called on each tensor that any torch function is given."""

    def __init__(self, note: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for _, tensor in _within("", [args, kwargs]):
            self.note(tensor)
        return func(*args, **kwargs or {})


def _tensors_of(model: Method) -> Iterator[tuple[str, Tensor]]:
    """Yields the model's parameters, its buffers and any tensors in plain attributes, by name."""
    yield from model.named_parameters()
    yield from model.named_buffers()
    for name, module in model.named_modules():
        attributes = {k: v for k, v in vars(module).items() if k not in ("_parameters", "_buffers")}
        yield from _within(name, attributes)


def _within(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor in a value of nested lists and dictionaries, with its dotted path."""
    if isinstance(value, Tensor):
        yield name.removeprefix("."), value
    elif isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _within(f"{name}.{key}", part)
