"""The optimisers that train a method."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

OptimizerName = Literal["sgd", "adam", "adamw", "lars"]

LARS_TRUST = 0.001


def make_optimizer(
    name: OptimizerName,
    model: nn.Module,
    lr: float,
    momentum: float,
    weight_decay: float,
    trust: float | None = LARS_TRUST,
) -> torch.optim.Optimizer:
    """Only the weights of linear and convolutional layers decay, and only they get LARS's rate.

    Decay would move other clients' vectors and a learned temperature, and harms norms and biases.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    decays = {id(layer.weight) for layer in layers}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if id(p) in decays], "weight_decay": weight_decay},
        {"params": [p for p in trained if id(p) not in decays], "weight_decay": 0.0},
    ]
    if name == "lars" and (trust or weight_decay):
        return LARS(groups, {"lr": lr, "momentum": momentum, "trust": trust or LARS_TRUST})
    if name in ("sgd", "lars"):
        return torch.optim.SGD(groups, lr=lr, momentum=momentum)
    return (torch.optim.Adam if name == "adam" else torch.optim.AdamW)(groups, lr=lr)


class LARS(torch.optim.Optimizer):
    """SGD in which each tensor of the first group moves by a share of its own length.

    lightly's, which tests compare with, waits for the device and needs weight decay to adapt.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._move(weight, weight.grad, group)
        return loss

    @torch.no_grad()
    def _move(self, weight: Tensor, step: Tensor, group: dict[str, Any]) -> None:
        if group is self.param_groups[0]:
            length, slope, decay = weight.norm(), step.norm(), group["weight_decay"]
            rate = length / (slope + length * decay + 1e-8) * self.defaults["trust"]
            step = (step.add(weight, alpha=decay) * rate).where((length > 0) & (slope > 0), step)
        if group["momentum"]:
            state = self.state[weight]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(weight)
            step = state["momentum_buffer"].mul_(group["momentum"]).add_(step)
        weight.add_(step, alpha=-group["lr"])
