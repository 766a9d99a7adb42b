"""What fitting gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.sums import Sums

_STORED_KEYS = {
    "loss": "loss",
    "left_out_args": "held_out",
    "extras": "more",
    "tallies": "tallies",
    "moments": "moments",
    "facts": "facts",
}


class Head(NamedTuple):
    """A linear map from features, which it first scales to unit length, to C outputs."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features.to(self.weight)), self.weight, self.bias)

    def times(self, factor: float) -> "Head":
        return Head(self.weight * factor, self.bias * factor)


class Moments(NamedTuple):
    """The weighted sums of some images' features, and of their outer products.

    Attributes:
        arguments: Those with which the sites chose and weighted the labelled images.
        has_unlabelled: Whether the images without a label are among them.
    """

    mass: Tensor
    total: Tensor
    gram: Tensor
    arguments: Sums
    has_unlabelled: bool = False


@dataclass
class Fitted:
    """A head, with all else that the classifier's file and the sites need.

    Attributes:
        loss: The labels' mean loss, each under the head that lacks its group. Candidates, rounds
            and encoders are chosen by it.
        held_out: What a site needs to find those left-out outputs again.
        more: `lean`, which joins the logits to decide; `shift`, which joins them to give
            probabilities; and the test for unfamiliar images.
        tallies: The sums for the scores, under `test/`, `val/` and, for the labels left out, `cv/`.
        moments: Those that the fit has asked for already, until that test is made from them.
        facts: Metrics that say what the labels chose.
    """

    head: Head
    loss: float = torch.nan
    left_out_args: Sums = field(default_factory=dict)
    extras: Sums = field(default_factory=dict)
    tallies: Sums = field(default_factory=dict)
    moments: Moments | None = None
    facts: dict[str, float] = field(default_factory=dict)

    @property
    def decision_tensors(self) -> Sums:
        """The head's `weight` and `bias`, with its `lean` and `shift`, and any `sharpness`."""
        zeros = torch.zeros_like(self.head.bias)
        known = {name: self.extras.get(name, zeros) for name in ("lean", "shift")}
        pooling = {name: own for name, own in self.extras.items() if name == "sharpness"}
        return self.head._asdict() | known | pooling

    @property
    def threshold_offset(self) -> Tensor:
        return self.decision_tensors["lean"]

    def state_dict(self) -> dict[str, Any]:
        state = {key: getattr(self, name) for name, key in _STORED_KEYS.items()}
        return {"head": list(self.head)} | state

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Fitted":
        return cls(Head(*state["head"]), **{name: state[key] for name, key in _STORED_KEYS.items()})

    @classmethod
    def from_tensors(cls, tensors: Sums) -> "Fitted":
        """Returns the head that these tensors, such as `deciding`, describe."""
        more = {name: t for name, t in tensors.items() if name not in Head._fields}
        return cls(Head(tensors["weight"], tensors["bias"]), extras=more)
