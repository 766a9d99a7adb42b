"""Antialiased scaling as matrix products, whose backward pass every device has.

timm scales a ViT's position embeddings to each size of view with antialiased bicubic
interpolation. In torch 2.11, MPS lacks the backward pass of that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedssl.runtime.devices import to_device


def resampling_by_products() -> TorchFunctionMode:
    """Within the block, an antialiased `F.interpolate` to a given size is two matrix products."""
    return _Resampling()


class _Resampling(TorchFunctionMode):
    """Intercepts calls of torch functions, and replaces those of antialiased interpolation."""

    def __torch_function__(
        self, function: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        options = kwargs or {}
        if function is not F.interpolate or not options.get("antialias") or not options["size"]:
            return function(*args, **options)
        (maps,) = args
        down, across = (
            to_device(_weights(old, new, options["mode"], options["align_corners"]), maps.device)
            for old, new in zip(maps.shape[2:], options["size"], strict=True)
        )
        with torch.autocast(maps.device.type, enabled=False):
            return down.mT @ maps @ across


def _weights(old: int, new: int, mode: str, align_corners: bool | None) -> Tensor:
    """Returns the old x new weights along one axis, by scaling an identity matrix on the host."""
    identity = torch.eye(old)[None, None]
    return F.interpolate(identity, (old, new), None, mode, align_corners, antialias=True)[0, 0]
