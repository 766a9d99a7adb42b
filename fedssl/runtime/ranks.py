"""The processes that share a run, and the few ways in which they talk."""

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
    """This process among `size` of them. The default, a lone process, never communicates."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @classmethod
    def of(cls, trainer: Trainer) -> "Ranks":
        return cls(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)

    def share(self, rows: int) -> slice:
        """This rank's part of that many rows. Parts differ by at most one, and may be empty."""
        return slice(rows * self.rank // self.size, rows * (self.rank + 1) // self.size)

    def gather_rows(self, part: Tensor, rows: int) -> Tensor:
        """The whole of which each rank holds its `share`. Gradients flow back to every part."""
        return part if self.size == 1 else _GatherRows.apply(part, rows, self)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in order."""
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
        if self.size == 1:
            return list(numbers)
        packed = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        dist.all_reduce(packed, dist.ReduceOp.MAX)
        return packed.tolist()

    def sum_(self, tensors: Sequence[Tensor], scale: float = 1.0) -> None:
        """Replace each tensor by `scale` times its sum over ranks, in a single all-reduce."""
        if self.size > 1 and tensors:
            packed = torch.cat([tensor.reshape(-1) for tensor in tensors])
            dist.all_reduce(packed)
            parts = packed.mul_(scale).split([tensor.numel() for tensor in tensors])
            shaped = [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
            torch._foreach_copy_(list(tensors), shaped)


class _GatherRows(torch.autograd.Function):
    """Each rank writes its part into zeros, and all add up: unlike all_gather, parts may differ."""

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
