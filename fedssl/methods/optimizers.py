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
    trust: float = LARS_TRUST,
    fused: bool | None = None,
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
    if name == "lars":
        return LARS(groups, {"lr": lr, "momentum": momentum, "trust": trust})
    if name == "sgd":
        return torch.optim.SGD(groups, lr=lr, momentum=momentum)
    return (torch.optim.Adam if name == "adam" else torch.optim.AdamW)(groups, lr=lr, fused=fused)


def align_gradients(optimizer: torch.optim.Optimizer) -> None:
    """A fused step takes for granted that a gradient lies in memory as its weight does. One that
    a hook has replaced may not."""
    for group in optimizer.param_groups:
        for weight in group["params"] if group.get("fused") else ():
            if weight.grad is not None and weight.grad.stride() != weight.stride():
                weight.grad = torch.empty_like(weight).copy_(weight.grad)


class LARS(torch.optim.Optimizer):
    """SGD in which each tensor of the first group moves by a share of its own length.

    lightly's, which tests compare with, waits for the device and needs weight decay to adapt.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._move(weights, [weight.grad for weight in weights], group)
        return loss

    @torch.no_grad()
    def _move(self, weights: list[Tensor], steps: list[Tensor], group: dict[str, Any]) -> None:
        if group is self.param_groups[0]:
            lengths, slopes = (torch.stack(torch._foreach_norm(each)) for each in (weights, steps))
            decay = group["weight_decay"]
            rates = lengths / (slopes + lengths * decay + 1e-8) * self.defaults["trust"]
            # A tensor of zeros takes its gradient whole, and one without a gradient stays.
            rates = (rates * (slopes > 0)).masked_fill(lengths == 0, 1)
            decayed = torch._foreach_add(steps, weights, alpha=decay)
            steps = [step.mul_(rate) for step, rate in zip(decayed, rates, strict=True)]
        if group["momentum"]:
            for new in (weight for weight in weights if not self.state[weight]):
                self.state[new]["momentum_buffer"] = torch.zeros_like(new)
            kept = [self.state[weight]["momentum_buffer"] for weight in weights]
            torch._foreach_mul_(kept, group["momentum"])
            torch._foreach_add_(kept, steps)
            steps = kept
        torch._foreach_add_(weights, steps, alpha=-group["lr"])
