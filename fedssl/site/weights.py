"""Arithmetic on all of a model's tensors at once, without leaving the device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.methods import Method
from fedssl.models.freezing import frozen_ids
from fedssl.runtime.ranks import Ranks

Weights = dict[str, Tensor]


def weights_of(model: nn.Module) -> Weights:
    """The live parameters and saved buffers that are not frozen, with a tied one listed once."""
    frozen = frozen_ids(model)
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in frozen:
            first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())


def split_weights(method: Method) -> tuple[Weights, Weights]:
    """The tensors that are shared, and those that each client keeps to itself."""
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
    """The shared parameters that gradients move."""
    shared = split_weights(method)[0]
    return {name: p for name, p in method.named_parameters() if p.requires_grad and name in shared}


def add_to_gradients(
    parameters: Iterable[Tensor], terms: Sequence[Tensor], scale: float = 1.0
) -> None:
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    torch._foreach_add_(gradients, list(terms), alpha=scale)


def copy_into(target: Weights, source: Weights) -> None:
    if source:
        torch._foreach_copy_([target[name] for name in source], list(source.values()))


def add_into(target: Weights, changes: Weights) -> None:
    """Flags included, which torch cannot add to in place."""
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
    """`weights + scale x others`, under the names of `weights`."""
    terms = [others[name] for name in weights]
    terms = terms if scale == 1 else list(torch._foreach_mul(terms, scale))
    return dict(zip(weights, torch._foreach_add(list(weights.values()), terms), strict=True))


def divide(weights: Weights, divisor: float) -> None:
    """In place; counters stay as they are."""
    torch._foreach_div_([t for t in weights.values() if t.is_floating_point()], divisor)


def difference(after: Weights, before: Weights) -> Weights:
    """`after - before`, in float32; counters and flags become int64."""
    if not before:
        return {}
    changes = torch._foreach_sub(
        [_widen(after[name]) for name in before], [_widen(tensor) for tensor in before.values()]
    )
    return dict(zip(before, changes, strict=True))


def norm(weights: Weights) -> Tensor:
    """The Euclidean norm over all floating-point tensors."""
    return torch.nn.utils.get_total_norm([t for t in weights.values() if t.is_floating_point()])


class RunningMean:
    """A weighted mean that holds one sum, however many are added. Counters take the maximum."""

    def __init__(self, like: Weights) -> None:
        self.sums = zeros_like({name: _widen(tensor) for name, tensor in like.items()})
        self.floats = [name for name, tensor in like.items() if tensor.is_floating_point()]
        self.counters = [name for name, tensor in like.items() if not tensor.is_floating_point()]
        self.total_weight = 0.0

    def add(self, weights: Weights, weight: float) -> None:
        sums, terms = ([source[name] for name in self.floats] for source in (self.sums, weights))
        if sums:
            torch._foreach_add_(sums, terms, alpha=weight)
        if self.counters:
            sums, terms = ([of[name] for name in self.counters] for of in (self.sums, weights))
            torch._foreach_maximum_(sums, terms)
        self.total_weight += weight

    def result(self) -> Weights:
        """The mean; zeros if nothing was added. It uses up the sums."""
        divide(self.sums, self.total_weight or 1)
        return self.sums

    def total(self, ranks: Ranks) -> Weights:
        """The weighted sum of what all ranks added. `total_weight` then covers them all, too."""
        if ranks.size > 1:
            sums = [self.sums[name] for name in self.floats]
            weight = sums[0].new_full((), self.total_weight)
            ranks.sum_([*sums, weight])
            self.total_weight = float(weight)
        if self.counters and ranks.size > 1:
            everyones = ranks.gather({name: self.sums[name].cpu() for name in self.counters})
            for name in self.counters:
                self.sums[name].copy_(torch.stack([theirs[name] for theirs in everyones]).amax(0))
        return self.sums


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor.long()
