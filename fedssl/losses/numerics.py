"""What keeps the losses finite and exact under mixed precision."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Held = TypeVar("Held", Tensor, Tensor | None)


def in_float32(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function with autocast off and its floating-point tensors cast to float32."""

    def cast(value: object) -> object:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        call: Callable[..., Result] = function
        with torch.autocast(first.device.type, enabled=False):
            return call(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})

    return wrapper


def mean_over(values: Tensor, chosen: Tensor | None) -> Tensor:
    """The mean of the chosen values, or zero. Unlike indexing, it never waits for the device."""
    if chosen is None:
        return values.mean()
    return values.masked_fill(~chosen, 0).sum() / chosen.sum().clamp(min=1)


def unit(rows: Tensor) -> Tensor:
    """Rows at unit norm. A zero row stays zero, with a gradient that half precision can hold."""
    norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return rows / norms.masked_fill(norms < 1e-12, 1.0)


def refilled(held: Tensor | None, new: Held) -> Held:
    """The new values, in the held tensor if they fit: a CUDA graph is bound to its address."""
    if new is None:
        return new
    return new.clone() if held is None or held.shape != new.shape else held.copy_(new)
