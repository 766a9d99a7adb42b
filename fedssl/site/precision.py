"""Chooses the floating-point precision in which clients train, by Lightning's names for it."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision, Precision

from fedssl.errors import UsageError
from fedssl.options.limits import check_choice
from fedssl.runtime.products import cpu_has_bf16
from fedssl.site.weights import Weights

PrecisionName = Literal["auto", "32-true", "bf16-mixed", "16-mixed", "32", "bf16", "16"]

_FULL_NAMES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
# torch starts at 2^16 and comes down by skipping steps, of which a client has too few.
_FIRST_CLIENT_SCALE = 2.0**10


def resolve_precision(name: str, device_type: str) -> str:
    """Returns the full name. `auto` is bf16 on a GPU or CPU that has it, and otherwise float32."""
    check_choice("precision", str(name), get_args(PrecisionName))
    if name == "auto":
        return "bf16-mixed" if _has_bf16(device_type) else "32-true"
    return _FULL_NAMES.get(str(name), name)


def _has_bf16(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and cpu_has_bf16()


def precision_plugin(name: str, device_type: str) -> Precision:
    """Returns Lightning's plugin for this precision.

    Given only the name, Lightning would turn fp16 on a CPU into bf16.
    """
    if device_type not in ("cpu", "cuda", "mps"):
        raise UsageError(f"fedssl runs on cpu, cuda or mps, not {device_type}: set the accelerator")
    name = resolve_precision(name, device_type)
    if name == "32-true":
        return Precision()
    if name == "bf16-mixed":
        return MixedPrecision("bf16-mixed", device_type)
    return ScaledHalf(device_type)


class ScaledHalf(MixedPrecision):
    """Mixed precision in fp16, with a loss scale that each client can have to itself.

    The loss is multiplied by that scale so that small gradients do not round to zero. If a gradient
    then overflows, torch skips the step and lowers the scale.

    Attributes:
        skipped: The number of steps that have been skipped.
    """

    scaler: torch.amp.GradScaler

    def __init__(self, device_type: str) -> None:
        super().__init__("16-mixed", device_type, torch.amp.GradScaler(device_type))
        self.skipped, self._scale = 0, self.scaler.get_scale()

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        result = super().optimizer_step(optimizer, model, closure, **kwargs)
        before, self._scale = self._scale, self.scaler.get_scale()
        self.skipped += self._scale < before
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._scale = state_dict["scale"]

    def client_state(self) -> Weights:
        """Returns the loss scale, and the steps since it last changed, for a client to keep."""
        state = self.state_dict()
        return {
            key: torch.tensor(state[key], dtype=torch.float64)
            for key in ("scale", "_growth_tracker")
        }

    def load_client_state(self, state: Weights) -> None:
        """Takes a client's `client_state`, which is empty on its first visit.

        With one scale for all, an overflow at one client would cost others steps, and so one
        client's data would change their updates.
        """
        scale, steps = state.get("scale", _FIRST_CLIENT_SCALE), state.get("_growth_tracker", 0)
        self.scaler = torch.amp.GradScaler(self.device)
        scaler_state = {"scale": float(scale), "_growth_tracker": int(steps)}
        self.load_state_dict(self.state_dict() | scaler_state)
