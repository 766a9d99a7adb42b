"""Small tensor helpers that keep the losses finite, exact and free of waits for the GPU."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)


def in_float32(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a function to run with autocast off, and its float tensors cast to float32."""

    def cast(value: object) -> object:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        first_tensor = next(
            value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)
        )
        call: Callable[..., Result] = function
        with torch.autocast(first_tensor.device.type, enabled=False):
            return call(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})

    return wrapper


def mean_over(values: Tensor, chosen: Tensor | None) -> Tensor:
    """Returns the mean of the values where `chosen` is true, or of all if it is None.

    The mean of no values is zero. Unlike boolean indexing, this never waits for the device.
    """
    if chosen is None:
        return values.mean()
    return values.masked_fill(~chosen, 0).sum() / chosen.sum().clamp(min=1)


def unit(rows: Tensor) -> Tensor:
    """Returns the vectors along the last dimension, scaled to a Euclidean length of 1.

    A vector of zeros stays zero, with a gradient that half precision can hold.
    """
    norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows / norms.masked_fill(norms < 1e-12, 1.0)


def refilled(existing: Tensor | None, new: MaybeTensor) -> MaybeTensor:
    """Returns the new values in the `existing` tensor, or in a copy if that has another shape.

    A CUDA graph is bound to the addresses of the tensors that it reads. So a tensor that a compiled
    loss reads must be overwritten between clients, and not replaced. If `new` is None, so is the
    result.
    """
    if new is None:
        return new
    if existing is None or existing.shape != new.shape:
        return new.clone()
    return existing.copy_(new)
