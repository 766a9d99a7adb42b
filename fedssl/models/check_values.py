"""Tells whether a user's code rebuilds the very network that was trained.

A state dict does not hold a module's `forward`, nor any tensors that it draws and does not save. So
the file also keeps the first features of two fixed inputs, and they are computed again on loading.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedssl.runtime.seeding import seeded

_FEATURES_KEPT = 32
# A GPU may multiply in TF32, so its features differ from a CPU's by more than float32's rounding.
_TOLERANCE = 0.05


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Puts the module in eval mode without gradients, and then gives each layer its mode back."""
    modes = {layer: layer.training for layer in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for layer, is_training in modes.items():
            layer.training = is_training


def device_of(module: nn.Module) -> torch.device:
    tensors = [*module.parameters(), *module.buffers()]
    return tensors[0].device if tensors else torch.device("cpu")


def check_values(encoder: nn.Module, input_shape: Sequence[int]) -> list[float]:
    """Returns the features to store for that check, or none if they are random or not finite."""
    values = _features(encoder, input_shape, draw=0)
    is_repeatable = torch.allclose(values, _features(encoder, input_shape, draw=1))
    return values.tolist() if is_repeatable and values.isfinite().all() else []


def gives_values(encoder: nn.Module, input_shape: Sequence[int], stored: Sequence[float]) -> bool:
    """Returns whether the encoder gives what `check_values` stored, if that stored any."""
    if not stored:
        return True
    values, expected = _features(encoder, input_shape, draw=0), torch.tensor(stored)
    if values.shape != expected.shape:
        return False
    return bool((values - expected).norm() <= _TOLERANCE * expected.norm() + 1e-6)


def _features(encoder: nn.Module, input_shape: Sequence[int], draw: int) -> Tensor:
    """Returns the first features of two fixed inputs. `draw` seeds any randomness in the module."""
    device = device_of(encoder)
    inputs = torch.rand(2, *input_shape, generator=torch.Generator().manual_seed(0))
    with seeded(draw, "check values"), in_eval_mode(encoder):
        features = encoder(inputs.to(device))
    return features.flatten(1)[:, :_FEATURES_KEPT].flatten().float().cpu()
