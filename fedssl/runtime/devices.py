"""Moves tensors between the host (the CPU) and a device, with as little waiting as can be.

A GPU works through a queue while Python runs ahead. Each ordinary copy or read makes Python wait
until that queue is empty, after which the GPU stands idle.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor


def to_device(values: Tensor | np.ndarray | float, device: torch.device) -> Tensor:
    """Returns the values as a tensor on the device.

    With CUDA the copy is made from pinned memory, and does not wait for the work that is queued.
    With MPS it must wait, as the device would read the values later, when they may be gone.
    """
    tensor = torch.as_tensor(values)
    if tensor.device.type == "cpu" and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def all_to_device(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Returns the tensors on the device.

    A float64 scalar is left where it is. MPS could not hold it, and a scalar on the host mixes with
    the tensors of any device.
    """

    def moved(tensor: Tensor) -> Tensor:
        is_float64_scalar = tensor.ndim == 0 and tensor.dtype == torch.float64
        return tensor if is_float64_scalar else to_device(tensor, device)

    return {name: moved(tensor) for name, tensor in tensors.items()}


def start_host_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns contiguous copies of the tensors on the host.

    Copies from a CUDA device hold their values only after a call of `wait_for` with that device.
    """
    dense = torch.contiguous_format
    return {
        name: t.to("cpu", non_blocking=t.device.type == "cuda", copy=True, memory_format=dense)
        for name, t in tensors.items()
    }


def wait_for(device: torch.device) -> None:
    """Blocks until a CUDA device has finished its queued work. Other devices need no wait."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def host_float64(tensor: Tensor) -> Tensor:
    """Returns the tensor as float64 on the host, since GPUs lack that or are slow at it."""
    return tensor.cpu().double()


def read_scalars(values: list[Tensor | float]) -> list[float]:
    """Returns the scalars as floats, with a single wait for all those that are on a device."""
    on_device = [v for v in values if isinstance(v, Tensor) and v.device.type != "cpu"]
    fetched: dict[int, float] = {}
    if on_device:
        stacked = torch.stack([value.reshape(()).float() for value in on_device])
        fetched = dict(zip(map(id, on_device), stacked.tolist(), strict=True))
    return [float(fetched.get(id(value), value)) for value in values]
