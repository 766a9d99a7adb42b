"""Rounds tensors to integers, and measures whether they fit, for secure aggregation."""

import torch
from torch import Tensor

from fedssl.runtime.devices import read_scalars
from fedssl.site.weights import Weights


def to_integers(
    tensors: Weights, factor: float, dtype: torch.dtype, fits: bool, to_nearest: bool = False
) -> Weights:
    """Returns the tensors times `factor` as integers of `dtype`, or zeros if `fits` is False.

    They are rounded towards zero, which never raises their norm, unless `to_nearest` is set.
    """
    if not fits:
        return {name: torch.zeros_like(t, dtype=dtype) for name, t in tensors.items()}
    scaled = ((name, t * factor) for name, t in tensors.items())
    return {name: (t.round_() if to_nearest else t).to(dtype) for name, t in scaled}


def extremes(tensors: Weights) -> list[Tensor | float]:
    """Returns each tensor's least and greatest value, in one flat list.

    A CPU finds those two many times faster than the largest magnitude.
    """
    values: list[Tensor | float] = []
    for tensor in tensors.values():
        values += (tensor.amin(), tensor.amax()) if tensor.numel() else (0, 0)
    return values


def largest_magnitude(tensors: Weights) -> float:
    """Returns the largest absolute value in all the tensors, or NaN if they hold one."""
    values = torch.tensor([0, *read_scalars(extremes(tensors))], dtype=torch.float64)
    return float(values.abs().amax())
