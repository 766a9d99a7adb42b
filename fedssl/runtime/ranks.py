"""The processes that share a run, which torch calls ranks, and the ways in which they talk."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that share some work.

    Every one of them must call a method that communicates, or the others wait for ever. The default
    is a lone process, which never communicates.

    Attributes:
        rank: The index of this process, from 0.
        size: The number of processes.
        device: The device that this process computes on.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @classmethod
    def of(cls, trainer: Trainer) -> "Ranks":
        return cls(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)

    def share(self, rows: int) -> slice:
        """Returns this rank's slice of so many rows, perhaps empty. Sizes differ by at most 1."""
        return slice(rows * self.rank // self.size, rows * (self.rank + 1) // self.size)

    def gather_rows(self, part: Tensor, rows: int) -> Tensor:
        """Returns the whole tensor of `rows` rows, of which each rank gives its `share` as `part`.

        Gradients flow back to every rank's part.
        """
        return part if self.size == 1 else _GatherRows.apply(part, rows, self)

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, in the ranks' order. With None, it serves as a barrier."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def of_first(self, value: Value) -> Value:
        """Returns the value that the first rank gave."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def maximum(self, *numbers: int) -> list[int]:
        """Returns the maximum over the ranks of each of the numbers."""
        if self.size == 1:
            return list(numbers)
        packed = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        dist.all_reduce(packed, dist.ReduceOp.MAX)
        return packed.tolist()

    def sum_(self, tensors: Sequence[Tensor], scale: float = 1.0) -> None:
        """Replaces each tensor by `scale` times its sum over the ranks, in a single all-reduce.

        A lone process leaves its tensors as they are.
        """
        if self.size > 1 and tensors:
            packed = torch.cat([tensor.reshape(-1) for tensor in tensors])
            dist.all_reduce(packed)
            parts = packed.mul_(scale).split([tensor.numel() for tensor in tensors])
            shaped = [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
            torch._foreach_copy_(list(tensors), shaped)


class _GatherRows(torch.autograd.Function):
    """Gathers rows with a gradient: each rank writes its part into zeros, and all are added up.

    Unlike `all_gather`, this lets the parts differ in size.
    """

    @staticmethod
    def forward(context: Any, part: Tensor, rows: int, ranks: Ranks) -> Tensor:
        context.share = ranks.share(rows)
        whole = part.new_zeros(rows, *part.shape[1:])
        whole[context.share] = part
        dist.all_reduce(whole)
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[context.share], None, None
