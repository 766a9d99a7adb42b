"""Arithmetic on all of a model's tensors at once, without leaving the device.

`Weights` maps the names of a `state_dict` to tensors. Integer tensors, such as BatchNorm's count of
batches, are called counters here. torch's `_foreach` functions do each operation in one call.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.methods import Method
from fedssl.models.freezing import frozen_ids
from fedssl.runtime.ranks import Ranks

Weights = dict[str, Tensor]


def weights_of(model: nn.Module) -> Weights:
    """Returns the model's parameters and saved buffers, without those that are frozen.

    They are live: changing one in place changes the model. A tensor with two names is listed once.
    """
    frozen = frozen_ids(model)
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in frozen:
            first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())


def split_weights(method: Method) -> tuple[Weights, Weights]:
    """Returns the tensors that all clients share, and those that each keeps to itself."""
    weights = weights_of(method)
    local: Weights = {}
    for part in dict.fromkeys(method.client_local + method.per_image):
        names = [name for name in weights if name == part or name.startswith(f"{part}.")]
        if not names:
            raise UsageError(
                f"{type(method).__name__}.client_local names {part!r}, which holds no parameter "
                "or saved buffer: give a tuple of attribute names"
            )
        local |= {name: weights.pop(name) for name in names}
    return weights, local


def trained_parameters(method: Method) -> Weights:
    """Returns the shared parameters that gradients move, by name."""
    shared = split_weights(method)[0]
    return {name: p for name, p in method.named_parameters() if p.requires_grad and name in shared}


def take_from_first_rank(model: nn.Module, ranks: Ranks) -> None:
    """Overwrites each parameter and buffer of the model with the first rank's. All must call it."""
    if ranks.size > 1:
        tensors = {
            name: t.detach() for name, t in (*model.named_parameters(), *model.named_buffers())
        }
        copy_into(tensors, ranks.of_first({name: t.cpu() for name, t in tensors.items()}))


def add_to_gradients(
    parameters: Iterable[Tensor], terms: Sequence[Tensor], scale: float = 1.0
) -> None:
    """Adds `scale` times each term to the gradient of its parameter."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    torch._foreach_add_(gradients, list(terms), alpha=scale)


def copy_into(target: Weights, source: Weights) -> None:
    """Copies each tensor of `source` into the one of the same name in `target`."""
    if source:
        torch._foreach_copy_([target[name] for name in source], list(source.values()))


def add_into(target: Weights, changes: Weights) -> None:
    """Adds each change to the tensor of the same name, in place.

    It goes through a copy, because torch cannot add integers to a boolean tensor in place.
    """
    if changes:
        sums = torch._foreach_add([target[name] for name in changes], list(changes.values()))
        copy_into(target, dict(zip(changes, sums, strict=True)))


def zeros_like(weights: Weights) -> Weights:
    zeros = {name: torch.empty_like(tensor) for name, tensor in weights.items()}
    if zeros:
        torch._foreach_zero_(list(zeros.values()))
    return zeros


def shapes_of(weights: Weights) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


def added(weights: Weights, others: Weights, scale: float = 1.0) -> Weights:
    """Returns `weights + scale x others`, under the names of `weights`."""
    terms = [others[name] for name in weights]
    terms = terms if scale == 1 else list(torch._foreach_mul(terms, scale))
    return dict(zip(weights, torch._foreach_add(list(weights.values()), terms), strict=True))


def divide(weights: Weights, divisor: float) -> None:
    """Divides the floating-point tensors in place. Counters stay as they are."""
    torch._foreach_div_([t for t in weights.values() if t.is_floating_point()], divisor)


def difference(after: Weights, before: Weights) -> Weights:
    """Returns `after - before` under the names of `before`, in float32 or for counters int64."""
    if not before:
        return {}
    changes = torch._foreach_sub(
        [_widen(after[name]) for name in before], [_widen(tensor) for tensor in before.values()]
    )
    return dict(zip(before, changes, strict=True))


def norm(weights: Weights) -> Tensor:
    """Returns the Euclidean norm of all floating-point tensors together, as a scalar."""
    return torch.nn.utils.get_total_norm([t for t in weights.values() if t.is_floating_point()])


class RunningMean:
    """A weighted mean of sets of tensors, which needs memory for only one set.

    Counters are not averaged, but take the largest value that was added.

    Args:
        like: Tensors with the names and shapes of those that will be added.
    """

    def __init__(self, like: Weights) -> None:
        self.sums = zeros_like({name: _widen(tensor) for name, tensor in like.items()})
        self.floats = [name for name, tensor in like.items() if tensor.is_floating_point()]
        self.counters = [name for name, tensor in like.items() if not tensor.is_floating_point()]
        self.total_weight = 0.0

    def add(self, weights: Weights, weight: float) -> None:
        """Adds one set of tensors, which counts by `weight`."""
        if self.floats:
            terms = [weights[name] for name in self.floats]
            torch._foreach_add_([self.sums[name] for name in self.floats], terms, alpha=weight)
        if self.counters:
            counts = [weights[name] for name in self.counters]
            torch._foreach_maximum_([self.sums[name] for name in self.counters], counts)
        self.total_weight += weight

    def result(self) -> Weights:
        """Returns the mean, or zeros if nothing was added. It uses up the sums, so call it once."""
        divide(self.sums, self.total_weight or 1)
        return self.sums

    def total(self, ranks: Ranks) -> Weights:
        """Returns the weighted sum of what all ranks added. `total_weight` then covers them too."""
        if ranks.size > 1:
            sums = [self.sums[name] for name in self.floats]
            weight = sums[0].new_full((), self.total_weight)
            ranks.sum_([*sums, weight])
            self.total_weight = float(weight)
        if self.counters and ranks.size > 1:
            of_each_rank = ranks.gather({name: self.sums[name].cpu() for name in self.counters})
            for name in self.counters:
                self.sums[name].copy_(
                    torch.stack([counters[name] for counters in of_each_rank]).amax(0)
                )
        return self.sums


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor.long()
