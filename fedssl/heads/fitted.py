"""The results of fitting: a linear head, and all that is stored and sent along with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.sums import Sums
from fedssl.models.classifier import THRESHOLD_OFFSET

# The key under which a checkpoint holds each field of `Fitted`.
_STORED_KEYS = {
    "loss": "loss",
    "left_out_args": "held_out",
    "extras": "more",
    "tallies": "tallies",
    "moments": "moments",
    "metrics": "facts",
}


class Head(NamedTuple):
    """A linear map from features to outputs. Calling it scales each row to unit length first.

    Attributes:
        weight: The C x D weights.
        bias: The C biases.

    Example:
        >>> import torch
        >>> import fedssl
        >>> head = fedssl.Head(torch.eye(2), torch.zeros(2))
        >>> head.times(5)(torch.tensor([[30.0, 40.0]]))
        tensor([[3., 4.]])
    """

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        """Returns the N x C outputs for N x D features."""
        return F.linear(F.normalize(features.to(self.weight)), self.weight, self.bias)

    def times(self, factor: float) -> "Head":
        """Returns a copy of the head with its outputs multiplied by this factor."""
        return Head(self.weight * factor, self.bias * factor)


class Moments(NamedTuple):
    """The weighted sums from which the mean and covariance of some images' features follow.

    Attributes:
        mass: The sum of the images' weights.
        total: The weighted sum of their features, of length D.
        gram: The D x D weighted sum of their features' outer products.
        args: The query's arguments, with which the sites chose and weighted the labelled images. A
            later query needs them to sum over the same images.
        has_unlabelled: Whether the sums include the unlabelled images.
    """

    mass: Tensor
    total: Tensor
    gram: Tensor
    args: Sums
    has_unlabelled: bool = False


@dataclass
class Fitted:
    """What `Task.fit` returns: a head, and whatever else the stored model and the sites need.

    Only `head` is required.

    Attributes:
        head: The linear map from features to outputs.
        loss: The mean loss of the labels, each under the head fitted without its group. Rounds,
            candidates and encoders are chosen by it, and lower is better.
        left_out_args: The arguments with which a site can compute those left-out outputs again.
        extras: Further tensors, under the names that `Classifier` stores them by. Among them are
            the threshold offset, the prior `shift` and the test for unfamiliar images.
        tallies: The sums that `Task.scores` reads. Their keys start with `test/` or `val/`, or with
            `cv/` for the training labels with each group left out in turn.
        moments: The moments of the features, if the task has asked for them. `fit` makes the test
            for unfamiliar images from them, and then drops them.
        metrics: Figures that tell which variant of the head won, such as `self_trained`. They are
            logged under `classifier/`.

    Example:
        >>> import torch
        >>> import fedssl
        >>> fitted = fedssl.Fitted(fedssl.Head(torch.eye(2), torch.zeros(2)), loss=0.3)
        >>> fitted.threshold_offset
        tensor([0., 0.])
    """

    head: Head
    loss: float = torch.nan
    left_out_args: Sums = field(default_factory=dict)
    extras: Sums = field(default_factory=dict)
    tallies: Sums = field(default_factory=dict)
    moments: Moments | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def threshold_offset(self) -> Tensor:
        """The C values that are added to the logits before a class or finding is chosen."""
        return self.extras.get(THRESHOLD_OFFSET, torch.zeros_like(self.head.bias))

    @property
    def prior_shift(self) -> Tensor:
        """The C values that turn balanced logits into those for the real shares of the classes."""
        return self.extras.get("shift", torch.zeros_like(self.head.bias))

    @property
    def decision_tensors(self) -> Sums:
        """The tensors that a site needs to make and score predictions.

        They are the `weight`, the `bias`, the threshold offset and the prior `shift`. A head that
        pools groups adds the `sharpness` of its attention.
        """
        tensors = self.head._asdict()
        tensors |= {THRESHOLD_OFFSET: self.threshold_offset, "shift": self.prior_shift}
        if "sharpness" in self.extras:
            tensors["sharpness"] = self.extras["sharpness"]
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Sums) -> "Fitted":
        """Builds a `Fitted` from a head's `weight` and `bias`. Other tensors become `extras`."""
        extras = {name: tensor for name, tensor in tensors.items() if name not in Head._fields}
        return cls(Head(tensors["weight"], tensors["bias"]), extras=extras)

    def state_dict(self) -> dict[str, Any]:
        """Returns all fields as plain containers of tensors, for a checkpoint."""
        state = {key: getattr(self, name) for name, key in _STORED_KEYS.items()}
        return {"head": list(self.head)} | state

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Fitted":
        """Rebuilds a `Fitted` from the result of `state_dict`."""
        return cls(Head(*state["head"]), **{name: state[key] for name, key in _STORED_KEYS.items()})
