"""Moving tensors between the host and a device, with as little waiting as can be."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Values of the host on the device, without waiting for the work that is queued there.

    Only CUDA sets the values aside at once. MPS would read them later, when they may be gone.
    """
    tensor = torch.as_tensor(values)
    return tensor.to(device, non_blocking=device.type == "cuda" and tensor.device.type == "cpu")


def all_to_device(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """A float64 scalar stays on the host, where it mixes with tensors of any device."""
    return {
        name: t if (t.ndim, t.dtype) == (0, torch.float64) else to_device(t, device)
        for name, t in tensors.items()
    }


def host_float64(tensor: Tensor) -> Tensor:
    """MPS has no float64, and most other GPUs are slow at it."""
    return tensor.cpu().double()


def read(values: list[Tensor | float]) -> list[float]:
    """The scalars as floats, with one wait for all those that are on a device."""
    away = [v for v in values if isinstance(v, Tensor) and v.device.type != "cpu"]
    fetched = iter(torch.stack([v.reshape(()) for v in away]).tolist() if away else ())
    is_away = set(map(id, away))
    return [float(next(fetched) if id(value) in is_away else value) for value in values]
