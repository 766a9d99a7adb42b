"""Moving tensors between the host and a device, with as little waiting as can be."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor


def to_device(values: Tensor | np.ndarray | float, device: torch.device) -> Tensor:
    """Values of the host on the device, without waiting for the work that is queued there.

    Only CUDA can, from pinned memory. MPS would read the values later, when they may be gone.
    """
    tensor = torch.as_tensor(values)
    if tensor.device.type == "cpu" and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def all_to_device(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """A float64 scalar stays on the host, where it mixes with tensors of any device."""
    return {
        name: t if (t.ndim, t.dtype) == (0, torch.float64) else to_device(t, device)
        for name, t in tensors.items()
    }


def start_host_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Dense copies. Those from a CUDA device hold their values only after `wait_for` it."""
    dense = torch.contiguous_format
    return {
        name: t.to("cpu", non_blocking=t.device.type == "cuda", copy=True, memory_format=dense)
        for name, t in tensors.items()
    }


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def host_float64(tensor: Tensor) -> Tensor:
    """MPS has no float64, and most other GPUs are slow at it."""
    return tensor.cpu().double()


def read(values: list[Tensor | float]) -> list[float]:
    """The scalars as floats, with one wait for all those that are on a device."""
    away = [v for v in values if isinstance(v, Tensor) and v.device.type != "cpu"]
    fetched = iter(torch.stack([v.reshape(()).float() for v in away]).tolist() if away else ())
    is_away = set(map(id, away))
    return [float(next(fetched) if id(value) in is_away else value) for value in values]
