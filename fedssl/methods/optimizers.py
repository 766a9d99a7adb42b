"""The optimisers with which a client trains its method."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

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
    """Returns an optimiser for the model's trainable parameters.

    Only the weights of linear and convolutional layers decay, and only they get LARS's layer-wise
    rate. Decay harms norms and biases, and would also shrink a learned temperature and the
    verification vectors of clients that are not training.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | _ConvNd)]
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
    if name == "adam":
        return torch.optim.Adam(groups, lr=lr, fused=fused)
    return torch.optim.AdamW(groups, lr=lr, fused=fused)


def align_gradients(optimizer: torch.optim.Optimizer) -> None:
    """Gives each gradient the memory layout of its weight, which a fused step takes for granted.

    A gradient that a hook has replaced may have another layout.
    """
    for group in optimizer.param_groups:
        if not group.get("fused"):
            continue
        for weight in group["params"]:
            if weight.grad is not None and weight.grad.stride() != weight.stride():
                weight.grad = torch.empty_like(weight).copy_(weight.grad)


class LARS(torch.optim.Optimizer):
    """Layer-wise adaptive rate scaling (You et al., arXiv 1708.03888).

    This is SGD in which the step of each tensor in the first parameter group is scaled to `trust`
    times that tensor's norm. lightly has a LARS too, which the tests compare with. It is not used
    because it makes the host wait for the GPU, and adapts no rate without weight decay.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._move(weights, [weight.grad for weight in weights], group)
        return loss

    @torch.no_grad()
    def _move(self, weights: list[Tensor], steps: list[Tensor], group: dict[str, Any]) -> None:
        """Takes one step on a parameter group's weights, given their gradients as `steps`."""
        if group is self.param_groups[0]:
            weight_norms, gradient_norms = (
                torch.stack(torch._foreach_norm(each)) for each in (weights, steps)
            )
            decay = group["weight_decay"]
            trust_ratios = (
                weight_norms
                / (gradient_norms + weight_norms * decay + 1e-8)
                * self.defaults["trust"]
            )
            # A tensor of zeros takes its gradient whole, and one without a gradient stays.
            trust_ratios = (trust_ratios * (gradient_norms > 0)).masked_fill(weight_norms == 0, 1)
            decayed = torch._foreach_add(steps, weights, alpha=decay)
            steps = [step.mul_(rate) for step, rate in zip(decayed, trust_ratios, strict=True)]
        if group["momentum"]:
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
            torch._foreach_mul_(buffers, group["momentum"])
            torch._foreach_add_(buffers, steps)
            steps = buffers
        torch._foreach_add_(weights, steps, alpha=-group["lr"])
