"""What the user chose for the classifier, and what fitting it gives."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedssl.classifier.ridge import Head, Sums

STEPS = 30


@dataclass(frozen=True)
class Choices:
    """As the options of `FederatedClassifier` say.

    Attributes:
        positive: The place of the class whose sensitivity is fixed; by default the rarer.
        is_allowed: Whether the site lets its labels be used.
    """

    steps: int = STEPS
    self_training: int = 0
    balanced: bool = True
    sensitivity: float | None = None
    positive: int | None = None
    epsilon: float | None = None
    delta: float = 1e-5
    limit: float | None = None
    hidden_too: bool = False
    is_allowed: bool = True


@dataclass
class Fitted:
    """A head, with all else that the classifier's file and the sites need.

    Attributes:
        loss: The labels' mean loss, each under the head that lacks it.
        held_out: What a site needs to find those logits again.
        more: `lean`, which joins the logits to decide, and the test for unfamiliar images.
        tallies: The sums for the scores, under `test/`, `val/` and, for the labels left out, `cv/`.
    """

    head: Head
    loss: float = torch.nan
    held_out: Sums = field(default_factory=dict)
    more: Sums = field(default_factory=dict)
    tallies: Sums = field(default_factory=dict)

    @property
    def lean(self) -> Tensor:
        return self.more.get("lean", torch.zeros_like(self.head.bias))

    @property
    def deciding(self) -> Sums:
        return self.head._asdict() | {"lean": self.lean}
